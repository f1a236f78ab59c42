//! Registration over a long life: churn, remapping and child processes.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rdma_kit::{Buffer, Error, MemoryOptions, Rights, Work};

use super::pair;
use crate::support::harness::skip;
use crate::support::{MIB, domain, pattern};

/// Their number and their bytes, because neighbours merge and would hide a leak from a count.
fn mappings() -> (usize, usize) {
    let read = |name| std::fs::read_to_string(name).unwrap();
    let pages: usize = read("/proc/self/statm")
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    (
        read("/proc/self/maps").lines().count(),
        pages * rustix::param::page_size(),
    )
}

fn a_hundred_thousand_registrations_leave_the_mappings_flat() {
    let domain = domain();
    let cycle = |round: usize| drop(Buffer::allocate(&domain, 1 << (round % 14)).unwrap());
    (0..100).for_each(cycle);
    let before = mappings();
    (0..100_000).for_each(cycle);
    // Other threads may map a stack or a heap meanwhile. A page lost per cycle would be 390 MiB.
    let after = mappings();
    assert!(
        after.0 < before.0 + 16 && after.1 < before.1 + 256 * MIB,
        "{before:?} became {after:?}"
    );
}

#[allow(unsafe_code, reason = "replaces pages at one address")]
fn new_pages_at_an_old_address_are_the_ones_that_are_sent() {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    let (mut sender, mut receiver) = pair();
    let mut mapping = memmap2::MmapMut::map_anon(65_536).unwrap();
    for seed in 0..3 {
        // SAFETY: it replaces exactly the pages that `mapping` owns, which nothing borrows.
        unsafe {
            mmap_anonymous(
                mapping.as_mut_ptr().cast(),
                65_536,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE | MapFlags::FIXED,
            )
        }
        .unwrap();
        mapping.copy_from_slice(&pattern(seed, 65_536));
        receiver.expect_message(65_536);
        let sent = sender.run(Work::send(
            Buffer::adopt(&sender.domain, mapping, MemoryOptions::empty()).unwrap(),
        ));
        mapping = sent.into_buffer().unwrap().into_owner().unwrap();
        assert!(receiver.next().into_buffer().unwrap()[..] == pattern(seed, 65_536));
    }
}

fn large_allocations_that_come_and_go_each_get_a_working_key() {
    const SIZE: usize = 44_000_000;
    let (mut owner, mut peer) = pair();
    for round in 0..4u8 {
        let buffer = Buffer::adopt(&owner.domain, vec![round; SIZE], MemoryOptions::empty())
            .map_err(Error::from);
        let grant = match buffer
            .and_then(|buffer| Ok(owner.queue_pair.grant(buffer, Rights::READ)?))
        {
            Err(Error::LockedMemory { .. }) => skip("the locked-memory limit is too low for 44 MB"),
            grant => grant.unwrap(),
        };
        assert_eq!(
            owner
                .run(Work::write_inline(b"", Default::default()).signaled())
                .result,
            Ok(())
        );
        for offset in [0, SIZE - MIB / 8] {
            let part = grant.remote().slice(offset as u64, MIB as u64 / 8).unwrap();
            assert!(
                peer.run(Work::read(peer.empty(MIB / 8), part))
                    .into_buffer()
                    .unwrap()[..]
                    == vec![round; MIB / 8]
            );
        }
    }
}

#[allow(unsafe_code, reason = "forces a real fork")]
fn a_child_process_disturbs_no_transfer() {
    let (mut sender, mut receiver) = pair();
    for forks in [false, true] {
        let mut incoming = receiver.empty(100_000);
        incoming.resize(100_000, 0).unwrap();
        let (mut neighbour, incoming) = incoming.split_at(100).unwrap();
        receiver.queue_pair.receive(incoming, 0).unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", "exit 7"]);
        if forks {
            // SAFETY: the closure does nothing.
            unsafe { command.pre_exec(|| Ok(())) };
        }
        sender
            .queue_pair
            .post(Work::write_inline(b"", Default::default()).signaled())
            .unwrap();
        let mut child = command.spawn().unwrap();
        // If the page were copied on this write, the device would fill the old one.
        neighbour.fill(1);
        assert_eq!(sender.next().result, Ok(()));
        assert_eq!(
            sender
                .run(Work::send(sender.holding(&pattern(3, 90_000))))
                .result,
            Ok(())
        );
        assert!(receiver.next().into_buffer().unwrap()[..] == pattern(3, 90_000));
        assert_eq!(child.wait().unwrap().code(), Some(7));
    }
}

roles!(TESTS:
    a_hundred_thousand_registrations_leave_the_mappings_flat,
    new_pages_at_an_old_address_are_the_ones_that_are_sent,
    large_allocations_that_come_and_go_each_get_a_working_key,
    a_child_process_disturbs_no_transfer,
);
