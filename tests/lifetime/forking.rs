//! Either side of a `fork`.

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use futures_util::FutureExt;
use rdma_kit::{Buffer, ProtectionDomain, Status, Work};

use crate::objects::*;
use crate::process::{exchange, fork, require_soft0};
use crate::support::harness::pass_with_leaks;
use crate::support::{PATIENCE, assert_mentions, loopback};

roles!(TESTS:
    a_child_drops_what_it_inherited_and_starts_anew,
    inherited_objects_refuse_work_and_say_why,
    no_lock_that_another_thread_holds_stops_a_child,
    a_child_can_start_threads_while_those_of_the_library_start_and_end,
    a_living_child_does_not_hide_that_its_parent_has_died,
);

const CAUSE: &str = "after a fork, the child must open the device again";

fn a_child_drops_what_it_inherited_and_starts_anew() {
    let mut objects = Some(Everything::exercised());
    let watched = watched_descriptors();
    let child = fork(|| {
        drop(objects.take());
        Everything::exercised();
    });
    child.succeeds();
    // The child shares the epoll sets, and what it took out of one the parent would never hear.
    assert_eq!(watched_descriptors(), watched);
    objects.unwrap().exercise();
    pass_with_leaks();
}

/// What this process's epoll sets hold, once connections that are closing have closed.
fn watched_descriptors() -> usize {
    let count = || {
        let descriptors = std::fs::read_dir("/proc/self/fdinfo").unwrap();
        let texts =
            descriptors.filter_map(|entry| std::fs::read_to_string(entry.ok()?.path()).ok());
        texts.map(|text| text.matches("tfd:").count()).sum()
    };
    let is_steady = |&before: &usize| {
        std::thread::sleep(Duration::from_millis(500));
        before == count()
    };
    (0..60).map(|_| count()).find(is_steady).unwrap()
}

fn inherited_objects_refuse_work_and_say_why() {
    crate::objects::require_inline();
    let mut objects = Everything::exercised();
    let Everything(verbs, pools, calls, connections) = &mut objects;
    let child = fork(|| {
        let Side {
            queue_pair,
            completions,
            domain,
        } = &mut verbs.left;
        assert_mentions(ProtectionDomain::new(domain.device()).unwrap_err(), CAUSE);
        assert_mentions(Buffer::allocate(domain, 8).unwrap_err(), CAUSE);
        assert_mentions(domain.device().port().unwrap_err(), CAUSE);
        assert_mentions(domain.device().next_event(PATIENCE).unwrap_err(), CAUSE);
        assert_mentions(completions.wait(PATIENCE).err().unwrap(), CAUSE);
        assert_mentions(queue_pair.post(Work::send_inline(b"x")).unwrap_err(), CAUSE);

        // What this thread had cached comes first.
        let refusal = (0..64).find_map(|_| pools.pool.try_take().map(std::mem::forget).err());
        assert_mentions(refusal.unwrap(), CAUSE);
        let waited = pools.allocator.allocate_timeout(1 << 20, PATIENCE);
        assert_mentions(waited.unwrap_err(), CAUSE);

        let call = calls.endpoint.block_on(calls.session.call(DOUBLE, &1));
        assert_mentions(call.unwrap_err(), CAUSE);
        let call = calls.client.call(DOUBLE, &1).now_or_never().unwrap();
        assert!(matches!(call, Err(rdma_kit::rpc::CallError::NotSent(_))));

        let accepted = connections.listener.accept().now_or_never().unwrap();
        assert_mentions(accepted.unwrap_err(), CAUSE);
        // It panics if the node's thread was at work during the fork.
        let receive = || connections.ends[0].receive().now_or_never().unwrap();
        match catch_unwind(AssertUnwindSafe(receive)) {
            Ok(received) => assert_mentions(received.unwrap_err(), CAUSE),
            Err(panic) => assert_mentions(panic.downcast::<String>().unwrap(), CAUSE),
        }
    });
    child.succeeds();
    objects.exercise();
    pass_with_leaks();
}

/// Repeats each of `works` on a thread during `forks`. None of these threads starts or ends meanwhile,
/// because `std` then holds a lock that a child's threads need.
fn beside<const N: usize>(works: [Box<dyn FnMut() + Send>; N], forks: impl FnOnce()) {
    let (stop, running) = (
        Arc::new(AtomicBool::new(false)),
        Arc::new(Barrier::new(N + 1)),
    );
    let threads = works.map(|mut work| {
        let (stop, running) = (stop.clone(), running.clone());
        std::thread::spawn(move || {
            running.wait();
            while !stop.load(Relaxed) {
                work();
            }
        })
    });
    running.wait();
    forks();
    stop.store(true, Relaxed);
    for thread in threads {
        thread.join().unwrap();
    }
}

fn no_lock_that_another_thread_holds_stops_a_child() {
    let mut objects = Some(Everything::exercised());
    let Everything(_, pools, _, connections) = objects.as_ref().unwrap();
    let (allocator, node) = (pools.allocator.clone(), connections.ends[0].node().clone());
    let mut verbs = Verbs::open();
    let works: [Box<dyn FnMut() + Send>; _] = [
        Box::new(move || drop(allocator.try_allocate(1 << 20))),
        Box::new(move || assert_ne!(node.connections(), 0)),
        Box::new(move || verbs.exercise()),
        Box::new(|| drop(crate::support::domain())),
    ];
    beside(works, || {
        for _ in 0..40 {
            let child = fork(|| {
                drop(objects.take());
                Verbs::exercised();
                Pools::exercised();
            });
            child.succeeds();
        }
    });
    objects.unwrap().exercise();
    pass_with_leaks();
}

fn a_child_can_start_threads_while_those_of_the_library_start_and_end() {
    require_soft0();
    let works: [fn(); _] = [
        || drop(Side::new()),
        || drop(rdma_kit::rpc::Listener::bind(loopback()).unwrap()),
    ];
    for work in works {
        beside([Box::new(work), Box::new(work)], || {
            for _ in 0..1000 {
                fork(|| std::thread::spawn(|| ()).join().unwrap()).succeeds();
            }
        });
    }
}

/// On `soft0` the end of a socket tells of a death, and a child has a copy of each socket.
fn a_living_child_does_not_hide_that_its_parent_has_died() {
    crate::objects::require_inline();
    require_soft0();
    let mut side = Side::new();
    let here = side.queue_pair.address(None).unwrap();
    let (mut ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    let parent = fork(|| {
        let mut peer = Side::new();
        let there = peer.queue_pair.address(None).unwrap();
        let here = exchange(&theirs, &there);
        peer.queue_pair.connect(&there, &here).unwrap();
        theirs.read_exact(&mut [0]).unwrap();
        let _orphan = fork(|| theirs.read_exact(&mut [0]).unwrap());
        std::mem::forget(peer);
    });
    let there = exchange(&ours, &here);
    side.queue_pair.connect(&here, &there).unwrap();
    ours.write_all(&[0]).unwrap();
    parent.succeeds();
    let probe = Work::send_inline(b"x").signaled();
    side.queue_pair.post(probe).unwrap();
    let completion = side.completions.wait(PATIENCE / 2).unwrap().next().unwrap();
    assert_eq!(completion.result, Err(Status::RetryExceeded));
    ours.write_all(&[0]).unwrap();
}
