//! Pages both ways, notices and messages.

use futures_util::future::join_all;
use rdma_kit::net::{Error, TransferOptions};

use super::*;
use crate::net::rig::{MOMENT, eventually, on_each_runtime, on_one_runtime, within};
use crate::support::{MIB, assert_mentions};

roles!(TESTS:
    scattered_pages_move_both_ways_between_regions_of_any_size,
    a_list_is_prepared_once_and_started_many_times,
    both_sides_move_pages_at_once,
    wrong_pages_are_refused_before_any_moves,
    a_notice_has_the_identity_and_the_bytes_and_follows_the_pages,
    the_other_side_can_expect_a_transfer_and_follow_it,
    an_identity_may_overtake_its_record,
    messages_keep_their_order_and_unread_ones_hold_up_no_transfer,
);

fn scattered_pages_move_both_ways_between_regions_of_any_size() {
    const BYTES: usize = 1_200_000;
    on_each_runtime(async || {
        both_ways(async |mover, owner| {
            let builder = SharedPool::builder()
                .regions(4, 250_000)
                .regions(1, 199_999)
                .regions(1, 1);
            let theirs = builder
                .rights(Rights::READ_WRITE)
                .build(owner.node())
                .unwrap();
            let ours = SharedPool::builder()
                .regions(3, BYTES / 3)
                .build(mover.node())
                .unwrap();
            let remote = share(&owner, &theirs, &mover).await;
            assert_eq!(remote.regions(), theirs.regions());
            for (seed, longest) in [(1, 2000), (2, 40_000), (3, 500_000)] {
                let (here, there) = (pattern(seed, BYTES), pattern(seed + 10, BYTES));
                ours.copy_in(0, &here).unwrap();
                theirs.copy_in(0, &there).unwrap();
                let pages = scattered(seed, BYTES, longest);
                let write = remote
                    .prepare_write(&ours, pages.clone())
                    .unwrap()
                    .start()
                    .unwrap();
                write.wait().await.unwrap();
                let there = after(there, &here, &pages);
                assert!(contents(&theirs) == there);
                assert_eq!(
                    write.moved(),
                    pages.iter().map(|page| page.length as u64).sum::<u64>()
                );

                let pages = scattered(seed + 10, BYTES, longest);
                complete(&remote.prepare_read(&ours, pages.clone()).unwrap()).await;
                assert!(contents(&ours) == after(here, &there, &pages));
            }
        })
        .await;
    });
}

fn a_list_is_prepared_once_and_started_many_times() {
    on_one_runtime(async || {
        let (reader, owner) = pair().await;
        let (source, target) = (
            zeroed(owner.node(), 4 * PAGE, Rights::READ),
            zeroed(reader.node(), PAGE, Rights::empty()),
        );
        let pages = [Page::new(2 * PAGE, 0, PAGE)];
        let list = share(&owner, &source, &reader)
            .await
            .prepare_read(&target, pages)
            .unwrap();
        assert_eq!(list.bytes(), PAGE as u64);
        let mut identities = std::collections::HashSet::new();
        for round in 1..=10 {
            source.slice_mut(2 * PAGE..3 * PAGE).unwrap().fill(round);
            let transfers = Vec::from_iter((0..50).map(|_| list.start().unwrap()));
            for transfer in transfers.iter().rev() {
                transfer.wait().await.unwrap();
                assert!(identities.insert(transfer.id()) && transfer.id() < 1 << 53);
            }
            assert!(
                target
                    .slice(0..PAGE)
                    .unwrap()
                    .iter()
                    .all(|&byte| byte == round)
            );
        }
    });
}

fn both_sides_move_pages_at_once() {
    const BYTES: usize = MIB / 4;
    on_each_runtime(async || {
        let (one, other) = pair().await;
        let push = async |(seed, [from, to]): (u64, [&Peer; 2])| {
            let (source, target) = (
                filled(from.node(), seed, BYTES, Rights::empty()),
                zeroed(to.node(), BYTES, Rights::WRITE),
            );
            let list = share(to, &target, from)
                .await
                .prepare_write(&source, whole(BYTES))
                .unwrap();
            complete(&list).await;
            assert!(contents(&target) == pattern(seed, BYTES));
        };
        join_all(
            (0..)
                .zip([[&one, &other], [&other, &one]].repeat(2))
                .map(push),
        )
        .await;
    });
}

fn wrong_pages_are_refused_before_any_moves() {
    on_one_runtime(async || {
        let (mover, owner) = pair().await;
        let (theirs, ours) = (
            filled(owner.node(), 1, 100, Rights::READ_WRITE),
            filled(mover.node(), 2, 100, Rights::empty()),
        );
        let remote = share(&owner, &theirs, &mover).await;
        for (bad, cause) in [
            (Page::new(95, 50, 6), "outside"),
            (Page::new(0, 95, 6), "outside"),
            (Page::new(101, 50, 0), "outside"),
            (Page::new(usize::MAX, 50, 2), "outside"),
            (Page::new(0, u64::MAX, 2), "outside"),
            (Page::new(1, 50, usize::MAX), "outside"),
            (Page::new(50, 9, 5), "overlap"),
            (Page::new(0, 0, 10), "overlap"),
        ] {
            let pages = [Page::new(0, 0, 10), Page::new(0, 20, 10), bad];
            assert_mentions(remote.prepare_read(&ours, pages).unwrap_err(), cause);
            assert_mentions(remote.prepare_write(&ours, pages).unwrap_err(), cause);
        }
        let read_only = share(&owner, &zeroed(owner.node(), 8, Rights::READ), &mover).await;
        assert_mentions(
            read_only.prepare_write(&ours, whole(8)).unwrap_err(),
            "shared with",
        );
        let long = TransferOptions::new().notice(vec![0; MIB + 1]);
        let list = remote.prepare_write(&ours, whole(8)).unwrap();
        assert_mentions(list.start_with(long).unwrap_err(), "at most 1048576 bytes");
        assert_mentions(
            mover.send(&vec![0; MIB + 1]).await.unwrap_err(),
            "at most 1048576 bytes",
        );
        assert_go_on(&mover, &owner).await;
        assert_eq!(
            (contents(&theirs), contents(&ours)),
            (pattern(1, 100), pattern(2, 100))
        );
    });
}

fn a_notice_has_the_identity_and_the_bytes_and_follows_the_pages() {
    on_each_runtime(async || {
        both_ways(async |writer, owner| {
            let (source, target) = (
                filled(writer.node(), 1, MIB, Rights::empty()),
                zeroed(owner.node(), MIB, Rights::WRITE),
            );
            let remote = share(&owner, &target, &writer).await;
            complete(&remote.prepare_write(&source, whole(8)).unwrap()).await;
            for (bytes, text) in [(MIB, pattern(2, 10_000)), (0, Vec::new())] {
                let list = remote.prepare_write(&source, whole(bytes)).unwrap();
                let transfer = list
                    .start_with(TransferOptions::new().notice(text.clone()))
                    .unwrap();
                let notice = owner.receive().await.unwrap().unwrap();
                assert!(contents(&target) == pattern(1, MIB));
                assert_eq!(
                    (notice.transfer(), notice.written()),
                    (Some(transfer.id()), Some(bytes as u64))
                );
                assert_eq!(notice.into_vec(), text);
            }
            writer.send(b"plain").await.unwrap();
            assert_eq!(owner.receive().await.unwrap().unwrap().transfer(), None);
        })
        .await;
    });
}

fn the_other_side_can_expect_a_transfer_and_follow_it() {
    on_each_runtime(async || {
        both_ways(async |mover, owner| {
            let (theirs, ours) = (
                filled(owner.node(), 1, MIB, Rights::READ_WRITE),
                zeroed(mover.node(), MIB, Rights::empty()),
            );
            let remote = share(&owner, &theirs, &mover).await;
            for list in [
                remote.prepare_read(&ours, whole(MIB)),
                remote.prepare_write(&ours, whole(MIB)),
            ] {
                let (list, expected) = (list.unwrap(), owner.expect(NEVER).unwrap());
                assert!(within(MOMENT, expected.wait()).await.is_none());
                let start = |id| list.start_with(TransferOptions::new().expected_as(id));
                let transfer = start(expected.id()).unwrap();
                assert_mentions(start(expected.id()).unwrap_err(), "there already");
                expected.wait().await.unwrap();
                transfer.wait().await.unwrap();
                assert_eq!(
                    (transfer.id(), expected.moved()),
                    (expected.id(), MIB as u64)
                );
                drop(transfer);
                assert!(matches!(start(expected.id()), Err(Error::Cancelled)));
                for wrong in [
                    0,
                    u64::MAX,
                    mover.expect(NEVER).unwrap().id() + 4,
                    list.start().unwrap().id() + 4,
                ] {
                    assert!(start(wrong).is_err());
                }
            }
            assert!(contents(&theirs) == pattern(1, MIB));
        })
        .await;
    });
}

fn an_identity_may_overtake_its_record() {
    on_one_runtime(async || {
        let (writer, owner) = pair().await;
        let (source, target) = (
            filled(writer.node(), 1, PAGE, Rights::empty()),
            zeroed(owner.node(), PAGE, Rights::WRITE),
        );
        let list = share(&owner, &target, &writer)
            .await
            .prepare_write(&source, whole(PAGE))
            .unwrap();
        // On one thread, the writer's node does not run in between.
        let start = |id| {
            list.start_with(TransferOptions::new().expected_as(id))
                .unwrap()
        };
        let cancelled = owner.expect(NEVER).unwrap().id();
        let expected = owner.expect(NEVER).unwrap();
        let (too_late, transfer) = (start(cancelled), start(expected.id()));
        assert!(matches!(too_late.wait().await, Err(Error::Cancelled)));
        expected.wait().await.unwrap();
        transfer.wait().await.unwrap();
        assert_eq!(writer.rails()[0].moved, PAGE as u64);
    });
}

fn messages_keep_their_order_and_unread_ones_hold_up_no_transfer() {
    on_one_runtime(async || {
        let (writer, owner) = pair().await;
        let (source, target) = (
            filled(writer.node(), 1, PAGE, Rights::empty()),
            zeroed(owner.node(), PAGE, Rights::WRITE),
        );
        let list = share(&owner, &target, &writer)
            .await
            .prepare_write(&source, whole(PAGE))
            .unwrap();
        let lengths = [0, 1, 4080, 5000, 300_000, 7, MIB];
        for (seed, length) in (0..).zip(lengths) {
            writer.send(&pattern(seed, length)).await.unwrap();
        }
        assert!(within(MOMENT, writer.send(b"dropped")).await.is_none());
        complete(&list).await;
        let noticed = list
            .start_with(TransferOptions::new().notice("last"))
            .unwrap();
        eventually("the pages land", || noticed.moved() == PAGE as u64).await;
        assert!(within(MOMENT, noticed.wait()).await.is_none());
        for (seed, length) in (0..).zip(lengths) {
            assert!(owner.receive().await.unwrap().unwrap()[..] == pattern(seed, length));
        }
        noticed.wait().await.unwrap();
        assert_eq!(&owner.receive().await.unwrap().unwrap()[..], b"last");
    });
}
