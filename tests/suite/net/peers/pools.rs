//! What a shared pool costs, and how its owner uses it.

use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rdma_kit::net::{Node, Page, SharedPool};
use rdma_kit::{MemoryOptions, Rights, registered_bytes};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::*;
use crate::net::rig::{eventually, faults, on_one_runtime, require_soft0};
use crate::support::{MIB, assert_mentions, iwarp, limit_locked_memory};

roles!(TESTS:
    it_is_registered_once_for_all_peers,
    the_defaults_fit_the_usual_limit_and_more_is_refused_clearly,
    a_pool_on_demand_is_not_limited,
    a_pool_that_peers_can_write_lends_no_slice,
    slices_and_reads_keep_each_other_away,
    a_forgotten_read_keeps_its_pages_until_it_has_ended,
    wrong_shapes_and_shares_are_refused,
    adopted_memory_moves_and_its_owner_goes_last,
    a_dma_buf_is_a_region_like_any_other,
);

fn it_is_registered_once_for_all_peers() {
    on_one_runtime(async || {
        let (owner, users) = (Node::new().unwrap(), Node::new().unwrap());
        let pool = filled(&owner, 1, 2 * MIB, Rights::READ);
        let target = zeroed(&users, PAGE, Rights::empty());
        let (mut peers, mut after_first) = (Vec::new(), 0);
        // The next queue pair would start at the one offset that siw's provider takes for an error.
        let count = if iwarp::is_used() { 4 } else { 8 };
        for index in 0..count {
            let (user, serving) = pair_on(&users, &owner, &options()).await;
            let page = [Page::new(index * PAGE, 0, PAGE)];
            let list = share(&serving, &pool, &user)
                .await
                .prepare_read(&target, page)
                .unwrap();
            complete(&list).await;
            assert!(contents(&target) == pattern(1, 2 * MIB)[index * PAGE..][..PAGE]);
            peers.push((user, serving));
            after_first = if index == 0 {
                registered_bytes()
            } else {
                after_first
            };
        }
        // Each has its receives at both ends.
        let each = (registered_bytes() - after_first) / (count - 1);
        assert!(each < MIB, "each further peer took {each} bytes");
    });
}

fn the_defaults_fit_the_usual_limit_and_more_is_refused_clearly() {
    limit_locked_memory(8 * MIB);
    on_one_runtime(async || {
        let (one, other) = pair_on(
            &Node::new().unwrap(),
            &Node::new().unwrap(),
            &Options::new(),
        )
        .await;
        let error = SharedPool::builder()
            .regions(64, 64 * MIB)
            .build(one.node())
            .unwrap_err();
        assert_mentions(error, "ulimit -l");
        let (source, target) = (
            filled(one.node(), 2, 2 * MIB, Rights::empty()),
            zeroed(other.node(), 2 * MIB, Rights::WRITE),
        );
        let list = share(&other, &target, &one)
            .await
            .prepare_write(&source, whole(2 * MIB))
            .unwrap();
        complete(&list).await;
        assert!(contents(&target) == contents(&source));
    });
}

fn a_pool_on_demand_is_not_limited() {
    limit_locked_memory(8 * MIB);
    on_one_runtime(async || {
        require_soft0();
        let (one, other) = pair().await;
        let [source, target] = [&one, &other].map(|peer| {
            SharedPool::builder()
                .regions(1, 16 * MIB)
                .rights(Rights::WRITE)
                .options(MemoryOptions::ON_DEMAND)
                .build(peer.node())
                .unwrap()
        });
        source.copy_in(15 * MIB, &pattern(1, MIB)).unwrap();
        let remote = share(&other, &target, &one).await;
        let list = remote.prepare_write(&source, whole(16 * MIB)).unwrap();
        complete(&list).await;
        assert!(contents(&target) == contents(&source));
    });
}

fn a_pool_that_peers_can_write_lends_no_slice() {
    on_one_runtime(async || {
        let node = Node::new().unwrap();
        for rights in [Rights::WRITE, Rights::READ_WRITE] {
            let pool = SharedPool::builder()
                .regions(3, 100)
                .rights(rights)
                .build(&node)
                .unwrap();
            assert_mentions(pool.slice(0..1).unwrap_err(), "lends no slice");
            assert_mentions(pool.slice_mut(0..1).unwrap_err(), "lends no slice");
            pool.copy_in(93, &pattern(3, 150)).unwrap();
            assert_mentions(
                pool.copy_in(299, b"xy").unwrap_err(),
                "outside a pool of 300",
            );
            assert_mentions(
                pool.copy_out(usize::MAX, &mut [0; 2]).unwrap_err(),
                "outside",
            );
            assert_eq!(
                contents(&pool),
                [&[0; 93][..], &pattern(3, 150), &[0; 57]].concat()
            );
        }
    });
}

fn slices_and_reads_keep_each_other_away() {
    require_soft0();
    on_one_runtime(async || {
        let (reader, owner) = pair().await;
        let source = filled(owner.node(), 4, 4 * PAGE, Rights::READ);
        let pool = SharedPool::builder()
            .regions(2, 2 * PAGE)
            .build(reader.node())
            .unwrap();
        let second_page = [Page::new(0, PAGE as u64, PAGE)];
        let list = share(&owner, &source, &reader)
            .await
            .prepare_read(&pool, second_page)
            .unwrap();
        assert_mentions(
            pool.slice(PAGE..3 * PAGE).unwrap_err(),
            "more than one region",
        );
        assert!(pool.slice(7..7).unwrap().is_empty());

        let (one, two) = (
            pool.slice(0..PAGE + 1).unwrap(),
            pool.slice(0..PAGE).unwrap(),
        );
        assert_mentions(pool.slice_mut(5..6).unwrap_err(), "in use by another slice");
        assert_mentions(
            pool.copy_in(5, b"x").unwrap_err(),
            "in use by another slice",
        );
        assert_mentions(list.start().unwrap_err(), "no read can fill them");
        drop((one, two));

        let mut first = pool.slice_mut(0..PAGE).unwrap();
        assert_mentions(pool.slice(PAGE - 1..PAGE).unwrap_err(), "in use");
        faults(owner.node()).hold_transfers(true);
        let read = list.start().unwrap();
        first.fill(9);
        assert_mentions(
            pool.slice(2 * PAGE - 1..2 * PAGE).unwrap_err(),
            "in use by a read",
        );
        assert!(pool.slice(2 * PAGE..3 * PAGE).is_ok());
        faults(owner.node()).hold_transfers(false);
        read.wait().await.unwrap();
        assert!(pool.slice(PAGE..2 * PAGE).unwrap()[..] == pattern(4, PAGE));
        assert!(first.iter().all(|&byte| byte == 9));
    });
}

fn a_forgotten_read_keeps_its_pages_until_it_has_ended() {
    require_soft0();
    on_one_runtime(async || {
        let patient = options().fence_timeout(NEVER);
        let (reader, owner) = pair_on(&Node::new().unwrap(), &Node::new().unwrap(), &patient).await;
        let (source, pool) = (
            filled(owner.node(), 5, PAGE, Rights::READ),
            zeroed(reader.node(), PAGE, Rights::empty()),
        );
        let list = share(&owner, &source, &reader)
            .await
            .prepare_read(&pool, whole(PAGE))
            .unwrap();
        complete(&list).await;
        faults(owner.node()).hold_transfers(true);
        drop(list.start().unwrap());
        assert_mentions(pool.slice(0..1).unwrap_err(), "in use by a read");
        faults(owner.node()).hold_transfers(false);
        eventually("the pages are free", || pool.slice(0..1).is_ok()).await;
    });
}

fn wrong_shapes_and_shares_are_refused() {
    on_one_runtime(async || {
        let (one, other) = pair().await;
        let node = one.node();
        for (builder, cause) in [
            (SharedPool::builder(), "1 to 4096 regions"),
            (
                SharedPool::builder().regions(usize::MAX, 1),
                "1 to 4096 regions",
            ),
            (SharedPool::builder().regions(1, 0), "empty"),
            (
                SharedPool::builder().regions(2, usize::MAX / 2),
                "longer than memory",
            ),
            (
                SharedPool::builder().regions(1, 8).rights(Rights::ATOMIC),
                "reading and writing only",
            ),
        ] {
            assert_mentions(builder.build(node).unwrap_err(), cause);
        }
        let (closed, open) = (
            zeroed(node, 8, Rights::empty()),
            zeroed(node, 8, Rights::READ),
        );
        assert_mentions(one.share(&closed, "a").unwrap_err(), "no rights");
        assert_mentions(other.share(&open, "a").unwrap_err(), "another node");
        assert_mentions(
            one.share(&open, &"x".repeat(1025)).unwrap_err(),
            "1024 bytes",
        );
        one.share(&open, "a").unwrap();
        assert_mentions(one.share(&open, "a").unwrap_err(), "already has");
        let remote = other.pool("a").await.unwrap();
        assert_eq!((remote.regions(), remote.rights()), (vec![8], Rights::READ));
        assert_mentions(
            remote.prepare_read(&open, whole(8)).unwrap_err(),
            "another node",
        );
        assert_mentions(
            Node::builder().rails([]).build().unwrap_err(),
            "1 to 16 rails",
        );
    });
}

#[allow(unsafe_code, reason = "adopts memory")]
fn adopted_memory_moves_and_its_owner_goes_last() {
    on_one_runtime(async || {
        let (reader, owner) = pair().await;
        let (mut bytes, witness) = (pattern(6, PAGE), Arc::new(()));
        // SAFETY: the pool owns the vector, and nothing else looks at it.
        let builder = unsafe {
            SharedPool::builder().adopt(bytes.as_mut_ptr(), PAGE, (bytes, witness.clone()))
        };
        let source = builder.rights(Rights::READ).build(owner.node()).unwrap();
        assert_mentions(source.slice(0..1).unwrap_err(), "has allocated");
        let target = zeroed(reader.node(), PAGE, Rights::empty());
        let remote = share(&owner, &source, &reader).await;
        drop(source);
        complete(&remote.prepare_read(&target, whole(PAGE)).unwrap()).await;
        assert!(contents(&target) == pattern(6, PAGE));
        assert_eq!(Arc::strong_count(&witness), 2);
        owner.close().await.unwrap();
        eventually("the owner is dropped", || Arc::strong_count(&witness) == 1).await;
    });
}

fn a_dma_buf_is_a_region_like_any_other() {
    require_soft0();
    on_one_runtime(async || {
        let file = std::fs::File::from(memfd_create("pool", MemfdFlags::ALLOW_SEALING).unwrap());
        file.set_len(3 * PAGE as u64).unwrap();
        fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
        let (writer, owner) = pair().await;
        let descriptor = file.as_fd().try_clone_to_owned().unwrap();
        let builder = SharedPool::builder()
            .regions(1, 100)
            .dma_buf(descriptor, PAGE as u64, PAGE);
        let target = builder.rights(Rights::WRITE).build(owner.node()).unwrap();
        let source = filled(writer.node(), 7, 300, Rights::empty());
        let list = share(&owner, &target, &writer)
            .await
            .prepare_write(&source, whole(300))
            .unwrap();
        complete(&list).await;
        let mut landed = [0; 300];
        target.copy_out(0, &mut landed[..100]).unwrap();
        file.read_exact_at(&mut landed[100..], PAGE as u64).unwrap();
        assert_eq!(landed[..], pattern(7, 300));
    });
}
