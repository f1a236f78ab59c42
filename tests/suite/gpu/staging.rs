//! The ring between a GPU and a device, while copies come late.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use rdma_kit::net::{Error, Options, Page, PageList, Peer, TransferOptions};
use rdma_kit::soft::Verb;

use super::*;
use crate::net::peers::whole;
use crate::net::rig::{MOMENT, eventually, faults, pause, within};
use crate::support::limit_locked_memory;

roles!(TESTS:
    a_large_pool_moves_through_a_bounded_ring_with_few_calls,
    no_staged_copy_lands_after_a_cancel,
    a_transfer_waits_for_its_event_and_no_other_does,
    a_failing_copy_is_tried_again_and_then_reported,
    a_frozen_peer_leaves_the_ring_to_the_others,
    a_lane_that_will_not_stop_keeps_its_slots,
);

const BYTES: usize = 3 * MIB;

pub struct Rig {
    mover: Peer,
    owner: Peer,
    source: Cache,
    target: Cache,
    pub list: PageList,
}

pub async fn rig(gpu: &Gpu, is_read: bool, options: &Options) -> Rig {
    let (mover, owner) =
        peers::pair_on(&Node::new().unwrap(), &Node::new().unwrap(), options).await;
    let ours = Cache::new(Some(gpu), mover.node(), &[BYTES], Rights::empty());
    let theirs = Cache::new(Some(gpu), owner.node(), &[BYTES], Rights::READ_WRITE);
    let remote = share(&owner, &theirs.0, &mover).await;
    let (list, source, target) = match is_read {
        true => (
            remote.prepare_read(&ours.0, whole(BYTES)).unwrap(),
            theirs,
            ours,
        ),
        false => (
            remote.prepare_write(&ours.0, whole(BYTES)).unwrap(),
            ours,
            theirs,
        ),
    };
    complete(&list).await;
    source.set(&pattern(1, BYTES));
    Rig {
        mover,
        owner,
        source,
        target,
        list,
    }
}

fn a_large_pool_moves_through_a_bounded_ring_with_few_calls() {
    const PAGE: usize = 32 << 10;
    const PAGES: usize = 512;
    let gpu = stand_in("");
    limit_locked_memory(8 * MIB);
    on_one_runtime(async || {
        let (reader, owner) = peers::pair().await;
        let source = Cache::new(Some(&gpu), owner.node(), &[PAGES * PAGE], Rights::READ);
        let target = Cache::new(Some(&gpu), reader.node(), &[PAGES * PAGE], Rights::empty());
        let bytes = pattern(1, PAGES * PAGE);
        source.set(&bytes);
        let pages = Vec::from_iter(
            (0..PAGES).map(|page| Page::new(page * 37 % PAGES * PAGE, (page * PAGE) as u64, PAGE)),
        );
        let list = share(&owner, &source.0, &reader)
            .await
            .prepare_read(&target.0, pages.clone())
            .unwrap();
        complete(&list).await;
        assert!(target.get() == after(vec![0; PAGES * PAGE], &bytes, &pages));
        // On each side, one for every eight pages.
        assert_eq!(
            control(c"STAND_IN_LAUNCHES").load(SeqCst),
            2 * PAGES as u64 / 8
        );
    });
}

fn no_staged_copy_lands_after_a_cancel() {
    let gpu = stand_in("");
    on_one_runtime(async || {
        let (delay, launches) = (
            control(c"STAND_IN_DELAY_MICROSECONDS"),
            control(c"STAND_IN_LAUNCHES"),
        );
        for case in 0..6 {
            // The fence is patient, or it is forced, or the receiver closes.
            let (is_read, patience) = (
                case % 2 == 0,
                [Duration::MAX, Duration::ZERO][usize::from(case >= 2)],
            );
            let rig = rig(&gpu, is_read, &options().fence_timeout(patience)).await;
            let (receiver, before) = (
                if is_read { &rig.mover } else { &rig.owner },
                launches.load(SeqCst),
            );
            delay.store(30_000, SeqCst);
            let transfer = rig.list.start().unwrap();
            // The source has at most eight chunks gathered ahead, so the target has begun to scatter.
            eventually("copies are under way", || {
                launches.load(SeqCst) > before + 8
            })
            .await;
            match case {
                ..4 => receiver.cancel(transfer.id()).await.unwrap(),
                _ => receiver.close().await.unwrap(),
            }
            delay.store(0, SeqCst);
            rig.target.set(&vec![0; BYTES]);
            pause(2 * MOMENT).await;
            assert!(rig.target.get() == vec![0; BYTES], "case {case}");
            if case < 4 {
                complete(&rig.list).await;
                assert!(rig.target.get() == pattern(1, BYTES));
            }
        }
    });
}

fn a_transfer_waits_for_its_event_and_no_other_does() {
    let gpu = stand_in("");
    on_one_runtime(async || {
        let rig = rig(&gpu, false, &options()).await;
        let words = [(); 3].map(|()| Arc::new(AtomicU32::new(0)));
        let [waiting, doomed, cancelled] = words.each_ref().map(|word| {
            // SAFETY: the clone keeps the stand-in's event.
            let event = unsafe { gpu.adopt_event(word.as_ptr().cast(), word.clone()) };
            rig.list
                .start_with(TransferOptions::new().after(event))
                .unwrap()
        });
        complete(&rig.list).await;
        assert!(within(MOMENT, waiting.wait()).await.is_none() && waiting.moved() == 0);
        cancelled.cancel().await.unwrap();
        eventually("the event is let go", || Arc::strong_count(&words[2]) == 1).await;
        words[1].store(2, SeqCst);
        assert_mentions(doomed.wait().await.unwrap_err(), "CUDA event");

        rig.source.set(&pattern(2, BYTES));
        words[0].store(1, SeqCst);
        waiting.wait().await.unwrap();
        assert!(rig.target.get() == pattern(2, BYTES));
    });
}

fn a_failing_copy_is_tried_again_and_then_reported() {
    let gpu = stand_in("");
    on_one_runtime(async || {
        for is_read in [false, true] {
            let (rig, failures) = (
                rig(&gpu, is_read, &options()).await,
                control(c"STAND_IN_FAILURES"),
            );
            failures.store(u64::MAX, SeqCst);
            let error = rig.list.start().unwrap().wait().await.unwrap_err();
            assert!(matches!(error, Error::TransferFailed(_)), "{error}");
            assert_mentions(error, "CUDA_ERROR_LAUNCH_FAILED");
            failures.store(2, SeqCst);
            complete(&rig.list).await;
            assert!(rig.target.get() == pattern(1, BYTES));
        }
    });
}

fn a_frozen_peer_leaves_the_ring_to_the_others() {
    require_soft0();
    let gpu = stand_in("");
    on_one_runtime(async || {
        let hub = Node::new().unwrap();
        let source = Cache::new(Some(&gpu), &hub, &[BYTES], Rights::READ);
        source.set(&pattern(1, BYTES));
        let join = async |_| {
            let (reader, served) = peers::pair_on(&Node::new().unwrap(), &hub, &options()).await;
            let target = Cache::new(Some(&gpu), reader.node(), &[BYTES], Rights::empty());
            let list = share(&served, &source.0, &reader)
                .await
                .prepare_read(&target.0, whole(BYTES))
                .unwrap();
            complete(&list).await;
            target.set(&vec![0; BYTES]);
            (reader, served, target, list)
        };
        let readers = join_all((0..3).map(join)).await;
        let (launches, delay) = (
            control(c"STAND_IN_LAUNCHES"),
            control(c"STAND_IN_DELAY_MICROSECONDS"),
        );
        let before = launches.load(SeqCst);
        delay.store(50_000, SeqCst);
        let stuck = readers[0].3.start().unwrap();
        eventually("it holds slots", || launches.load(SeqCst) > before).await;
        faults(readers[0].0.node()).hold_transfers(true);
        delay.store(100, SeqCst);
        try_join_all(
            readers[1..]
                .iter()
                .map(async |reader| reader.3.start()?.wait().await),
        )
        .await
        .unwrap();
        faults(readers[0].0.node()).hold_transfers(false);
        stuck.wait().await.unwrap();
        assert!(
            readers
                .iter()
                .all(|reader| reader.2.get() == pattern(1, BYTES))
        );
    });
}

fn a_lane_that_will_not_stop_keeps_its_slots() {
    const CHUNK: usize = 256 << 10;
    require_soft0();
    let gpu = stand_in("");
    rig::Executor::TokioOneThread.run(async {
        let hub = Node::new().unwrap();
        let own = Cache::new(Some(&gpu), &hub, &[CHUNK], Rights::empty());
        let join = async |seed| {
            let hasty = options().fence_timeout(Duration::ZERO);
            let (peer, far) = peers::pair_on(&hub, &Node::new().unwrap(), &hasty).await;
            let pool = peers::filled(far.node(), seed, CHUNK, Rights::READ_WRITE);
            let remote = share(&far, &pool, &peer).await;
            let read = remote.prepare_read(&own.0, whole(CHUNK)).unwrap();
            complete(&read).await;
            faults(far.node()).hold_transfers(true);
            (far, pool, remote, read)
        };
        let ((late, _, _, read), (other, target, remote, _)) = (join(1).await, join(2).await);
        let read = read.start().unwrap();
        for verb in [Verb::ModifyQp, Verb::DestroyQp] {
            faults(&hub).fail(verb, NonZeroU32::MIN, libc::EIO);
        }
        assert_mentions(read.cancel().await.unwrap_err(), "quarantined");

        // The read lands while another peer's pages wait in the ring. Nothing yields, so its owner knows no better.
        own.set(&pattern(3, CHUNK));
        let write = remote.prepare_write(&own.0, whole(CHUNK)).unwrap();
        let write = write.start().unwrap();
        for far in [&late, &other] {
            std::thread::sleep(MOMENT);
            faults(far.node()).hold_transfers(false);
        }
        write.wait().await.unwrap();
        assert!(peers::contents(&target) == pattern(3, CHUNK));
    });
    crate::support::harness::pass_with_leaks();
}
