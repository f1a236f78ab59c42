//! Once a transfer has an outcome, none of its bytes land.

use std::num::NonZeroU32;

use rdma_kit::net::{Error, PageList, Transfer, TransferOptions};
use rdma_kit::soft::Verb;

use super::*;
use crate::net::rig::{
    Executor, MOMENT, faults, on_each_runtime, on_one_runtime, pause, require_soft0,
};
use crate::support::harness::pass_with_leaks;
use crate::support::peer::{self as process, announce};
use crate::support::{MIB, PATIENCE, assert_mentions};

roles!(TESTS:
    either_side_cancels_a_read_or_a_write_midway,
    a_transfer_that_was_cancelled_before_its_start_never_starts,
    a_stalled_writer_lands_nothing_after_the_cancel_and_others_finish,
    a_stalled_owner_fills_nothing_after_a_read_times_out,
    a_reader_whose_source_was_taken_back_does_not_succeed,
    a_write_that_the_sender_gave_up_never_overtakes_a_later_one,
    a_frozen_process_lands_nothing_when_it_wakes,
    a_message_passes_a_transfer_that_is_stuck,
    a_device_that_will_not_stop_is_reported_and_keeps_the_pages,
);
roles!(PEERS: writes_what_is_expected);

const BYTES: usize = MIB;
/// A cancel may lose to its transfer. So many of [`small_pages`] take seconds, which outlasts a preemption.
const QUEUED: usize = 1000;

struct Rig {
    mover: Peer,
    owner: Peer,
    /// The one that receives the bytes.
    target: SharedPool,
    list: PageList,
    /// Fills the same target with [`small_pages`].
    slow: PageList,
}

/// Its lane is open, and its target is zeroed.
async fn rig((mover, owner): (Peer, Peer), is_read: bool) -> Rig {
    let (theirs, ours) = (
        filled(owner.node(), 1, BYTES, Rights::READ_WRITE),
        filled(mover.node(), 1, BYTES, Rights::empty()),
    );
    let remote = share(&owner, &theirs, &mover).await;
    let [list, slow] =
        [whole(BYTES).into(), Vec::from_iter(small_pages())].map(|pages| match is_read {
            true => remote.prepare_read(&ours, pages).unwrap(),
            false => remote.prepare_write(&ours, pages).unwrap(),
        });
    let target = if is_read { ours } else { theirs };
    complete(&list).await;
    wipe(&target);
    Rig {
        mover,
        owner,
        target,
        list,
        slow,
    }
}

/// In reverse order, so that none are merged and each takes a request.
fn small_pages() -> impl Iterator<Item = Page> {
    const LENGTH: usize = 256;
    (0..BYTES)
        .step_by(LENGTH)
        .map(|at| Page::new(BYTES - LENGTH - at, at as u64, LENGTH))
}

fn wipe(pool: &SharedPool) {
    pool.copy_in(0, &vec![0; pool.regions()[0] as usize])
        .unwrap();
}

fn is_wiped(pool: &SharedPool) -> bool {
    contents(pool) == vec![0; pool.regions()[0] as usize]
}

fn start_expected(rig: &Rig, timeout: Duration) -> (Transfer, Transfer) {
    let expected = rig.owner.expect(timeout).unwrap();
    let options = TransferOptions::new().expected_as(expected.id());
    (rig.list.start_with(options).unwrap(), expected)
}

fn either_side_cancels_a_read_or_a_write_midway() {
    on_each_runtime(async || {
        // Only the answer of the peer can end these cancels.
        let options = options().fence_timeout(NEVER).bytes_in_flight(1);
        for (is_read, by_mover) in [(false, false), (false, true), (true, false), (true, true)] {
            let rig = rig(
                pair_on(&Node::new().unwrap(), &Node::new().unwrap(), &options).await,
                is_read,
            )
            .await;
            let queued = Vec::from_iter((0..QUEUED).map(|_| rig.slow.start().unwrap()));
            let canceller = if by_mover { &rig.mover } else { &rig.owner };
            let cancels = queued
                .iter()
                .rev()
                .map(|transfer| canceller.cancel(transfer.id()));
            futures_util::future::try_join_all(cancels).await.unwrap();
            if is_read {
                futures_util::future::join_all(queued.iter().map(Transfer::wait)).await;
            }
            wipe(&rig.target);
            let last = &queued[QUEUED - 1];
            assert!(matches!(last.wait().await, Err(Error::Cancelled)));
            assert!(last.moved() < BYTES as u64);
            assert_go_on(&rig.mover, &rig.owner).await;
            assert!(is_wiped(&rig.target));
        }
    });
}

fn a_transfer_that_was_cancelled_before_its_start_never_starts() {
    on_one_runtime(async || {
        let rig = rig(pair().await, false).await;
        let (cancelled, late, declined) = [NEVER, Duration::from_millis(5), NEVER]
            .map(|it| rig.owner.expect(it).unwrap())
            .into();
        cancelled.cancel().await.unwrap();
        assert!(matches!(cancelled.wait().await, Err(Error::Cancelled)));
        assert_mentions(late.wait().await.unwrap_err(), "timed out");
        assert_go_on(&rig.mover, &rig.owner).await;
        rig.mover.cancel(declined.id()).await.unwrap();
        assert!(matches!(declined.wait().await, Err(Error::Cancelled)));
        for expected in [cancelled, late, declined] {
            let started = rig
                .list
                .start_with(TransferOptions::new().expected_as(expected.id()));
            assert!(matches!(started, Err(Error::Cancelled)));
        }
        assert!(is_wiped(&rig.target));
    });
}

fn a_stalled_writer_lands_nothing_after_the_cancel_and_others_finish() {
    require_soft0();
    on_each_runtime(async || {
        both_ways(async |mover, owner| {
            let rig = rig((mover, owner), false).await;
            let (source, beside) = (
                filled(rig.mover.node(), 2, PAGE, Rights::empty()),
                zeroed(rig.owner.node(), PAGE, Rights::WRITE),
            );
            let innocent = share(&rig.owner, &beside, &rig.mover)
                .await
                .prepare_write(&source, whole(PAGE))
                .unwrap();
            for times_out in [false, true] {
                complete(&innocent).await;
                wipe(&beside);
                let expected = rig
                    .owner
                    .expect(if times_out { 4 * MOMENT } else { NEVER })
                    .unwrap();
                rig.owner.send(b"go").await.unwrap();
                rig.mover.receive().await.unwrap();
                faults(rig.mover.node()).hold_transfers(true);
                let options = TransferOptions::new()
                    .expected_as(expected.id())
                    .notice("never");
                let (write, innocent) = (rig.list.start_with(options), innocent.start().unwrap());
                match times_out {
                    true => assert_mentions(expected.wait().await.unwrap_err(), "timed out"),
                    false => expected.cancel().await.unwrap(),
                }
                faults(rig.mover.node()).hold_transfers(false);
                assert!(matches!(
                    async { write?.wait().await }.await,
                    Err(Error::Cancelled)
                ));
                innocent.wait().await.unwrap();
                assert!(contents(&beside) == pattern(2, PAGE));
                assert_go_on(&rig.mover, &rig.owner).await;
                assert!(is_wiped(&rig.target));
                complete(&rig.list).await;
                wipe(&rig.target);
            }
        })
        .await;
    });
}

fn a_stalled_owner_fills_nothing_after_a_read_times_out() {
    require_soft0();
    on_each_runtime(async || {
        both_ways(async |mover, owner| {
            let rig = rig((mover, owner), true).await;
            faults(rig.owner.node()).hold_transfers(true);
            let read = rig
                .list
                .start_with(TransferOptions::new().timeout(MOMENT))
                .unwrap();
            assert_mentions(read.wait().await.unwrap_err(), "timed out");
            let pages = rig.target.slice(0..BYTES).unwrap();
            faults(rig.owner.node()).hold_transfers(false);
            assert_go_on(&rig.mover, &rig.owner).await;
            assert!(is_wiped(&rig.target));
            drop(pages);
            complete(&rig.list).await;
            assert!(contents(&rig.target) == pattern(1, BYTES));
        })
        .await;
    });
}

fn a_reader_whose_source_was_taken_back_does_not_succeed() {
    require_soft0();
    on_one_runtime(async || {
        let rig = rig(pair().await, true).await;
        faults(rig.mover.node()).hold_transfers(true);
        let read = rig.list.start().unwrap();
        rig.owner.cancel(read.id()).await.unwrap();
        faults(rig.mover.node()).hold_transfers(false);
        assert!(matches!(read.wait().await, Err(Error::Cancelled)));
        assert!(is_wiped(&rig.target));
    });
}

fn a_write_that_the_sender_gave_up_never_overtakes_a_later_one() {
    require_soft0();
    on_one_runtime(async || {
        let (mover, owner) = pair().await;
        let target = zeroed(owner.node(), PAGE, Rights::WRITE);
        let remote = share(&owner, &target, &mover).await;
        let list = |seed| {
            remote.prepare_write(
                &filled(mover.node(), seed, PAGE, Rights::empty()),
                whole(PAGE),
            )
        };
        let (old, new) = (list(1).unwrap(), list(2).unwrap());
        for list in [&new, &old] {
            complete(list).await;
        }
        for _ in 0..5 {
            faults(owner.node()).hold_transfers(true);
            let given_up = old.start().unwrap();
            given_up.cancel().await.unwrap();
            let later = new.start().unwrap();
            faults(owner.node()).hold_transfers(false);
            later.wait().await.unwrap();
            pause(MOMENT / 5).await;
            assert!(contents(&target) == pattern(2, PAGE));
            complete(&old).await;
        }
    });
}

fn writes_what_is_expected() {
    Executor::TokioOneThread.run(async {
        let node = Node::new().unwrap();
        let listener = node.listen_for_peers(loopback(), &options()).await.unwrap();
        announce(listener.local_address());
        let (peer, source) = (
            listener.accept().await.unwrap(),
            filled(&node, 1, BYTES, Rights::empty()),
        );
        let list = peer
            .pool("target")
            .await
            .unwrap()
            .prepare_write(&source, small_pages())
            .unwrap();
        while let Ok(Some(message)) = peer.receive().await {
            let ids = message
                .as_chunks()
                .0
                .iter()
                .map(|id| u64::from_le_bytes(*id));
            let started =
                ids.flat_map(|id| list.start_with(TransferOptions::new().expected_as(id)));
            futures_util::future::join_all(Vec::from_iter(started).iter().map(Transfer::wait))
                .await;
            peer.send(b"done").await.unwrap();
        }
    });
}

fn a_frozen_process_lands_nothing_when_it_wakes() {
    on_one_runtime(async || {
        let (writer, node) = (
            process::Peer::spawn("writes_what_is_expected"),
            Node::new().unwrap(),
        );
        let peer = node.add_peer(writer.address, &options()).await.unwrap();
        let target = zeroed(&node, BYTES, Rights::WRITE);
        peer.share(&target, "target").unwrap();
        for _ in 0..3 {
            let expected = Vec::from_iter((0..QUEUED).map(|_| peer.expect(NEVER).unwrap()));
            peer.send(&Vec::from_iter(
                expected.iter().flat_map(|it| it.id().to_le_bytes()),
            ))
            .await
            .unwrap();
            expected[0].wait().await.unwrap();
            writer.freeze();
            futures_util::future::try_join_all(expected.iter().map(Transfer::cancel))
                .await
                .unwrap();
            let last = &expected[QUEUED - 1];
            assert!(matches!(last.wait().await, Err(Error::Cancelled)));
            wipe(&target);
            writer.thaw();
            assert_eq!(&peer.receive().await.unwrap().unwrap()[..], b"done");
            assert!(is_wiped(&target));
        }
    });
}

fn a_message_passes_a_transfer_that_is_stuck() {
    on_one_runtime(async || {
        let rig = rig(pair().await, false).await;
        let queued = Vec::from_iter((0..200).map(|_| rig.list.start().unwrap()));
        rig.mover.send(b"urgent").await.unwrap();
        assert_eq!(&rig.owner.receive().await.unwrap().unwrap()[..], b"urgent");
        assert_eq!(queued[199].moved(), 0);
    });
}

fn a_device_that_will_not_stop_is_reported_and_keeps_the_pages() {
    require_soft0();
    Executor::TokioOneThread.run(async {
        let rig = rig(pair().await, true).await;
        faults(rig.owner.node()).hold_transfers(true);
        let (read, _expected) = (rig.list.start().unwrap(), start_expected(&rig, PATIENCE));
        for verb in [Verb::ModifyQp, Verb::DestroyQp] {
            faults(rig.mover.node()).fail(verb, NonZeroU32::MIN, libc::EIO);
        }
        assert_mentions(read.cancel().await.unwrap_err(), "quarantined");
        assert_mentions(rig.target.slice(0..1).unwrap_err(), "in use by a read");
        assert_mentions(rig.mover.closed().await.unwrap_err(), "quarantined");
    });
    pass_with_leaks();
}
