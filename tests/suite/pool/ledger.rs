//! Pools, buffers and grants under one limit of locked memory.

use std::fs::File;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use rdma_kit::mempool::{Allocation, Allocator, Error, Pool};
use rdma_kit::{
    Buffer, CompletionQueue, Device, Frozen, MemoryOptions, ProtectionDomain, QueuePair, Rights,
    SharedReceiveQueue, ledger, registered_bytes, soft,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::allocator_with;
use super::waiting::{Wakes, poll, poll_with};
use crate::rpc;
use crate::support::harness::skip;
use crate::support::{
    MIB, PATIENCE, assert_mentions, domain, limit_locked_memory, namespace, pattern,
};

const KIB: usize = 1 << 10;

fn counted_waker() -> (Arc<Wakes>, Waker) {
    let wakes = Arc::new(Wakes::default());
    (wakes.clone(), wakes.into())
}

/// Whether the device goes past a limit of 1 MiB. The ledger must foresee it.
fn is_exempt() -> bool {
    let (domain, usual) = (domain(), getrlimit(Resource::Memlock));
    let current = Some(MIB as u64);
    setrlimit(Resource::Memlock, Rlimit { current, ..usual }).unwrap();
    let budget = Allocator::new(&domain).unwrap().budget();
    let foreseen = (ledger::limit(), budget);
    let is_exempt = Buffer::allocate(&domain, 2 * MIB).is_ok();
    let expected = [(MIB, MIB / 2), (usize::MAX, 1 << 30)];
    assert_eq!(foreseen, expected[usize::from(is_exempt)]);
    is_exempt
}

fn the_limit_and_the_default_budget_agree_with_the_device() {
    is_exempt();
}

fn with_cap_ipc_lock_a_default_endpoint_is_not_held_to_the_limit() {
    if !is_exempt() {
        skip("the account lacks CAP_IPC_LOCK");
    }
    let local = rpc::Local::new(rpc::server(), rpc::client());
    let reply = local.run(local.session.call(rpc::ECHO, vec![1; 2 * MIB]));
    assert_eq!(reply.unwrap().into_buffer().unwrap().len(), 2 * MIB);
}

fn what_can_never_fit_is_refused_at_once_with_the_limit_and_the_holders() {
    limit_locked_memory(MIB);
    let (domain, len): (ProtectionDomain, usize) = (domain(), 2 * MIB);
    let _held: Buffer = Buffer::allocate(&domain, 64 * KIB).unwrap();
    let file: File = tempfile::tempfile().unwrap();
    file.set_len(len as u64).unwrap();
    let refusal = |mut waiting: Allocation| -> String {
        let outcome = poll_with(&mut waiting, Waker::noop()).expect("it does not wait");
        outcome.unwrap_err().to_string()
    };
    let roomy: Allocator = allocator_with(4 * MIB);
    let _could_come_back: Buffer = roomy.try_allocate(64).unwrap();
    let mapped = Frozen::map_file(&domain, &file, 0..len as u64, MemoryOptions::empty());
    for message in [
        Buffer::allocate(&domain, len).unwrap_err().to_string(),
        mapped.unwrap_err().to_string(),
        refusal(roomy.allocate(len)),
        // It is within the limit, but not beside what no allocator will give back.
        refusal(roomy.allocate(MIB)),
        refusal(Pool::new(&domain, len, 1).unwrap().take()),
    ] {
        assert_mentions(&message, "the locked-memory limit is 1 MiB");
        assert_mentions(message, "the program's buffers (64 KiB)");
    }
    let usual: Allocator = Allocator::new(&domain).unwrap();
    assert_mentions(refusal(usual.allocate(len)), "`ulimit -l`");
}

fn root_of_a_user_namespace_is_held_to_the_limit() {
    namespace::enter();
    assert!(!is_exempt());
}

fn whole_pages_count_and_a_refusal_names_those_who_held_them() {
    limit_locked_memory(MIB);
    let (domain, page) = (domain(), rustix::param::page_size());
    let pool = Pool::new(&domain, 512 * KIB, 1).unwrap();
    let message = pool.held_by("messages").try_take().unwrap();
    let allocate = || ledger::on_behalf_of("inner", || Buffer::allocate(&domain, 256 * KIB));
    let bulk = ledger::on_behalf_of("bulk", allocate).unwrap();
    let mut own = Buffer::allocate(&domain, 128 * KIB).unwrap();
    own.set_len(1).unwrap();
    let grant = domain.grant(own, Rights::READ).unwrap();
    assert_eq!(ledger::locked(), 896 * KIB + page);
    assert_eq!(ledger::available(), 128 * KIB - page);
    let refusal = Buffer::allocate(&domain, 128 * KIB).unwrap_err();
    drop((message, bulk, grant));
    assert_eq!(ledger::available(), MIB);
    assert_mentions(
        refusal,
        "or register less; it is held by messages (512 KiB), bulk (256 KiB), \
         the program's buffers (128 KiB), grants (",
    );
}

fn every_kind_of_registration_takes_what_idle_pools_hold() {
    limit_locked_memory(MIB);
    let idle = Pool::new(&domain(), 16 * KIB, 48).unwrap();
    let fill = || {
        let take_all = || drop(Vec::from_iter((0..48).map(|_| idle.try_take().unwrap())));
        std::thread::scope(|scope| scope.spawn(take_all).join()).unwrap();
        assert_eq!(idle.registered_buffers(), 48);
    };
    let (domain, len) = (domain(), 512 * KIB);
    let pool = || Pool::new(&domain, len, 1).unwrap();
    let registrations: [&dyn Fn(); 7] = [
        &|| drop(Buffer::allocate(&domain, len).unwrap()),
        &|| drop(allocator_with(MIB).try_allocate(len).unwrap()),
        &|| drop(poll(&mut allocator_with(MIB).allocate(len)).unwrap()),
        &|| drop(Allocator::builder(&domain).build_in(vec![0; len]).unwrap()),
        &|| drop(pool().try_take().unwrap()),
        &|| pool().reserve(1).unwrap(),
        &|| {
            let mut buffer = Buffer::allocate(&domain, 192 * KIB).unwrap();
            buffer.set_len(192 * KIB).unwrap();
            drop(domain.grant(buffer, Rights::READ).unwrap());
        },
    ];
    for register in registrations {
        fill();
        register();
        assert_eq!(registered_bytes(), 0);
    }
}

fn what_the_user_reserved_or_supplied_stays_theirs() {
    limit_locked_memory(MIB);
    let domain = domain();
    let reserved = Pool::new(&domain, 64 * KIB, 8).unwrap();
    reserved.reserve(4).unwrap();
    drop(Vec::from_iter((0..8).map(|_| reserved.try_take().unwrap())));
    let engines = Pool::new(&domain, 64 * KIB, 2).unwrap().held_by("engine");
    engines.reserve(2).unwrap();
    let supplied = Allocator::builder(&domain).build_in(vec![0; 256 * KIB]);
    assert!(Buffer::allocate(&domain, 640 * KIB).is_err());
    assert_eq!(supplied.unwrap().statistics().pinned, 256 * KIB);
    let left = [&reserved, &engines].map(Pool::registered_buffers);
    assert_eq!(left, [4, 0]);
    assert_eq!(reserved.trim(), 256 * KIB);
}

/// Any one request fits, but the idle regions of all would not.
fn allocators_on_many_threads_trim_each_other_without_deadlock() {
    limit_locked_memory(MIB);
    let allocators = [(); 4].map(|()| allocator_with(MIB));
    let churn = |allocator: &Allocator| {
        let attempts = (0..100).map(|round| {
            let _gives_a_reason_to_wait = allocator.try_allocate(64);
            allocator.allocate_timeout((300 + round) * KIB, Duration::from_millis(1))
        });
        attempts.flatten().count()
    };
    let met: usize = std::thread::scope(|scope| {
        let threads = allocators.each_ref().map(|it| scope.spawn(|| churn(it)));
        threads.map(|thread| thread.join().unwrap()).iter().sum()
    });
    assert!(met > 0);
    for allocator in &allocators {
        allocator.try_allocate(MIB).unwrap();
    }
}

fn a_waiter_is_woken_once_by_a_release_or_by_a_return_to_any_cache() {
    let (domain, (wakes, waker)) = (domain(), counted_waker());
    let (pool, allocator) = (Pool::new(&domain, 64, 64).unwrap(), allocator_with(MIB));
    let buffers = [
        pool.try_take().unwrap(),
        allocator.try_allocate(64).unwrap(),
        Buffer::allocate(&domain, 64).unwrap(),
    ];
    for (earlier, buffer) in buffers.into_iter().enumerate() {
        ledger::wake_on_release(&waker);
        ledger::wake_on_release(&waker);
        assert_eq!(wakes.count(), earlier);
        drop(buffer);
        assert_eq!(wakes.count(), earlier + 1);
    }
    ledger::wake_on_release(&waker);
    let younger = allocator_with(MIB);
    let mut many = Vec::from_iter((0..200).map(|_| younger.try_allocate(64).unwrap()));
    many.pop();
    assert_eq!(wakes.count(), 4);
}

fn a_wait_at_the_limit_ends_when_memory_comes_back_elsewhere() {
    limit_locked_memory(MIB);
    let (allocator, other, len) = (allocator_with(MIB), allocator_with(MIB), 512 * KIB);
    let _own = allocator.try_allocate(len).unwrap();
    let holders: [&dyn Fn() -> Buffer; 2] = [&|| other.try_allocate(len).unwrap(), &|| {
        Buffer::allocate(other.domain(), len).unwrap()
    }];
    for hold in holders {
        let (elsewhere, (wakes, waker)) = (hold(), counted_waker());
        let mut waiting = allocator.allocate(len);
        assert!(poll_with(&mut waiting, &waker).is_none());
        drop(elsewhere);
        assert_eq!(wakes.count(), 1);
        assert!(poll(&mut waiting).is_some());
    }
}

fn nothing_waits_for_a_buffer_that_is_kept() {
    let allocator = allocator_with(MIB);
    let (receive, small) = [MIB / 2, 64]
        .map(|len| allocator.try_allocate(len).unwrap())
        .into();
    let mut waiting = allocator.allocate(MIB);
    assert!(poll(&mut waiting).is_none());
    let kept = allocator.mark_kept(&receive);
    let refusal = poll_with(&mut waiting, Waker::noop()).unwrap().unwrap_err();
    assert!(matches!(refusal, Error::Reserved { reserved, .. } if reserved == MIB / 2));
    let mut waiting = allocator.allocate(MIB / 2);
    assert!(poll(&mut waiting).is_none());
    drop(small);
    assert!(poll(&mut waiting).is_some());
    drop(kept);
    assert!(poll(&mut allocator.allocate(MIB)).is_none());
}

fn at_the_limit_a_kept_buffer_is_no_reason_to_wait_either() {
    limit_locked_memory(MIB);
    let allocator = allocator_with(4 * MIB).held_by("receives");
    let receive = allocator.try_allocate(MIB).unwrap();
    let _kept = allocator.mark_kept(&receive);
    let refusal = poll_with(&mut allocator.allocate(1), Waker::noop()).unwrap();
    assert_mentions(refusal.unwrap_err(), "held by receives (1 MiB)");
}

fn small_buffers_pin_little_more_than_they_use() {
    limit_locked_memory(8 * MIB);
    let allocator = Allocator::new(&domain()).unwrap();
    let take = |_| allocator.allocate_timeout(KIB, PATIENCE).unwrap();
    let first = take(0);
    assert!(registered_bytes() <= 64 * KIB);
    let burst = Vec::from_iter((0..4000).map(take));
    let survivors = Vec::from_iter(burst.into_iter().step_by(500));
    Buffer::allocate(allocator.domain(), 7 * MIB).unwrap();
    drop((first, survivors));
}

fn headroom_is_left_after_reclaiming_and_free_blocks_need_none() {
    limit_locked_memory(MIB);
    let (allocator, idle) = (allocator_with(MIB), allocator_with(MIB));
    drop(idle.try_allocate(MIB).unwrap());
    let (len, headroom) = (16 * KIB, MIB - 80 * KIB);
    let take = |_| allocator.try_allocate_leaving(len, headroom);
    let mut held = Vec::from_iter((0..64).map_while(|index| take(index).ok()));
    assert_eq!((held.len(), ledger::available()), (5, headroom));
    assert_mentions(take(0).unwrap_err(), "held by allocators (80 KiB)");
    held.swap_remove(0);
    held.push(allocator.try_allocate_leaving(len, usize::MAX).unwrap());
    allocator.try_allocate(len).unwrap();
}

fn a_domain_that_pins_queues() -> ProtectionDomain {
    let device = soft::with_profile("pinned-queues", || Device::open("soft0"));
    ProtectionDomain::new(&device.unwrap()).unwrap()
}

fn a_nics_queues_count_take_idle_memory_and_are_named() {
    limit_locked_memory(MIB);
    let domain = a_domain_that_pins_queues();
    let idle = Allocator::builder(&domain).budget(MIB).build().unwrap();
    let fill = || drop(idle.try_allocate(ledger::available()).unwrap());
    fill();
    let mut completions = CompletionQueue::new(domain.device(), 4095).unwrap();
    assert_eq!((ledger::locked(), registered_bytes()), (256 * KIB, 0));
    fill();
    let shared = SharedReceiveQueue::builder(1000).build(&domain, &mut completions);
    fill();
    let settings = QueuePair::builder().send_depth(500).max_inline(0);
    let pair = settings.build(&domain, &mut completions).unwrap();
    let rest = Buffer::allocate(&domain, ledger::available()).unwrap();
    assert!(Buffer::allocate(&domain, 1).is_err(), "the device agrees");
    let refusals = [
        CompletionQueue::new(domain.device(), 1).unwrap_err(),
        (SharedReceiveQueue::builder(1).build(&domain, &mut completions)).unwrap_err(),
        (QueuePair::builder().build(&domain, &mut completions)).unwrap_err(),
    ];
    for refusal in refusals {
        assert_mentions(
            &refusal,
            "the locked-memory limit is 1 MiB and 1 MiB are in use",
        );
        assert_mentions(refusal, "the device's queues (4");
    }
    drop((pair, shared.unwrap(), completions, rest));
    assert_eq!(ledger::locked(), 0);
}

fn default_endpoints_carry_bulk_under_the_usual_limit_beside_a_nics_queues() {
    limit_locked_memory(8 * MIB);
    let [server, client] =
        [rpc::server(), rpc::client()].map(|it| it.domain(&a_domain_that_pins_queues()));
    let local = rpc::Local::new(server, client);
    let _others = [(); 30].map(|()| local.connect(&local.client));
    assert!(ledger::locked() > registered_bytes() + MIB / 2);
    assert_eq!(local.call(rpc::ECHO, pattern(1, MIB)), Ok(pattern(1, MIB)));
}

roles!(TESTS:
    a_nics_queues_count_take_idle_memory_and_are_named,
    default_endpoints_carry_bulk_under_the_usual_limit_beside_a_nics_queues,
    headroom_is_left_after_reclaiming_and_free_blocks_need_none,
    the_limit_and_the_default_budget_agree_with_the_device,
    with_cap_ipc_lock_a_default_endpoint_is_not_held_to_the_limit,
    what_can_never_fit_is_refused_at_once_with_the_limit_and_the_holders,
    root_of_a_user_namespace_is_held_to_the_limit,
    whole_pages_count_and_a_refusal_names_those_who_held_them,
    every_kind_of_registration_takes_what_idle_pools_hold,
    what_the_user_reserved_or_supplied_stays_theirs,
    allocators_on_many_threads_trim_each_other_without_deadlock,
    a_waiter_is_woken_once_by_a_release_or_by_a_return_to_any_cache,
    a_wait_at_the_limit_ends_when_memory_comes_back_elsewhere,
    nothing_waits_for_a_buffer_that_is_kept,
    at_the_limit_a_kept_buffer_is_no_reason_to_wait_either,
    small_buffers_pin_little_more_than_they_use,
);
