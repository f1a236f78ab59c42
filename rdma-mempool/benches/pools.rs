//! Pools, the allocator and leases, each beside its baseline. `RDMA_DEVICE` chooses the device.

#![allow(missing_docs, reason = "criterion's macros make public items")]

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use criterion::{Bencher, BenchmarkId, Criterion, criterion_group, criterion_main};
use crossbeam_queue::ArrayQueue;
use mimalloc::MiMalloc;
use rdma_core::{CompletionQueue, Device, MemoryOptions, ProtectionDomain, QueuePair, Rights};
use rdma_mempool::{Allocator, Backing, LeasePolicy, LeaseTerms, Leases, Pool};

const BUFFERS: usize = 1024;
const BUFFER_BYTES: usize = 4096;
const LIVE: usize = 1000;

fn domain() -> ProtectionDomain {
    ProtectionDomain::new(&Device::open_default().unwrap()).unwrap()
}

/// Pins nothing where the device allows that, so that no privilege is needed.
fn large_allocator(domain: &ProtectionDomain) -> Allocator {
    let mut options = MemoryOptions::empty();
    options.set(
        MemoryOptions::ON_DEMAND,
        domain.device().limits().on_demand_paging,
    );
    let builder = Allocator::builder(domain).backing(Backing::default().options(options));
    builder.budget(1 << 30).build().unwrap()
}

/// Times `round` while it runs on `threads` threads at once.
fn on_threads(bencher: &mut Bencher, threads: usize, round: impl Fn() + Sync) {
    bencher.iter_custom(|rounds| {
        let start = Barrier::new(threads);
        let run = || {
            round();
            start.wait();
            let started = Instant::now();
            (0..rounds).for_each(|_| round());
            started.elapsed()
        };
        std::thread::scope(|scope| {
            let runs: Vec<_> = (0..threads).map(|_| scope.spawn(run)).collect();
            runs.into_iter()
                .map(|run| run.join().unwrap())
                .max()
                .unwrap()
        })
    });
}

fn take_and_return(criterion: &mut Criterion) {
    let pool = Pool::new(&domain(), BUFFER_BYTES, BUFFERS).unwrap();
    let queue = Arc::new(ArrayQueue::new(BUFFERS));
    (0..BUFFERS).for_each(|_| queue.push(Box::new([0u8; BUFFER_BYTES])).unwrap());
    for (name, threads) in [("pool-fixed", 1), ("pool-threads", 2)] {
        let mut group = criterion.benchmark_group(name);
        group.bench_function("Pool", |bencher| {
            on_threads(bencher, threads, || {
                drop(black_box(pool.try_take().unwrap()))
            });
        });
        group.bench_function("ArrayQueue", |bencher| {
            on_threads(bencher, threads, || {
                let (buffer, home) = black_box((queue.pop().unwrap(), queue.clone()));
                home.push(buffer).unwrap();
            });
        });
    }
}

/// Takes several buffers before it returns them, as a batch of requests does.
fn bursts(criterion: &mut Criterion) {
    let pool = Pool::new(&domain(), BUFFER_BYTES, BUFFERS).unwrap();
    let mut group = criterion.benchmark_group("pool-burst");
    for burst in [16, 256] {
        let mut held = Vec::with_capacity(burst);
        group.bench_function(BenchmarkId::new("Pool", burst), |bencher| {
            bencher.iter(|| {
                held.extend((0..burst).map(|_| pool.try_take().unwrap()));
                black_box(&mut held).clear();
            });
        });
    }
}

struct Mimalloced(*mut u8, Layout);

#[allow(unsafe_code, reason = "calls an allocator")]
impl Mimalloced {
    fn new(size: usize) -> Self {
        let layout = Layout::array::<u8>(size.max(1)).unwrap();
        // SAFETY: the size is not zero.
        let start = unsafe { MiMalloc.alloc(layout) };
        assert!(!start.is_null());
        Self(start, layout)
    }
}

#[allow(unsafe_code, reason = "calls an allocator")]
impl Drop for Mimalloced {
    fn drop(&mut self) {
        // SAFETY: it came from this allocator with this layout.
        unsafe { MiMalloc.dealloc(self.0, self.1) }
    }
}

/// Each round replaces a random one of the live buffers.
fn churn<T>(bencher: &mut Bencher, steps: &[(usize, usize)], allocate: impl Fn(usize) -> T) {
    let mut live: Vec<T> = steps[..LIVE]
        .iter()
        .map(|&(_, size)| allocate(size))
        .collect();
    let mut steps = steps.iter().cycle();
    bencher.iter(|| {
        let &(slot, size) = steps.next().unwrap();
        live[slot] = allocate(size);
        black_box(&live[slot]);
    });
}

fn mixed_sizes(criterion: &mut Criterion) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut steps = |size: fn(f64) -> f64| -> Vec<(usize, usize)> {
        let step = |_| (random.usize(..LIVE), size(random.f64()) as usize);
        (0..1 << 16).map(step).collect()
    };
    let mut group = criterion.benchmark_group("pool-mixed");
    for (spread, steps) in [
        ("logarithmic", steps(|share| 64.0 * 16384f64.powf(share))),
        ("uniform", steps(|share| 64.0 + 1_048_512.0 * share)),
    ] {
        let allocator = large_allocator(&domain());
        group.bench_function(BenchmarkId::new("Allocator", spread), |bencher| {
            churn(bencher, &steps, |size| {
                allocator.try_allocate(size).unwrap()
            });
        });
        group.bench_function(BenchmarkId::new("mimalloc", spread), |bencher| {
            churn(bencher, &steps, Mimalloced::new);
        });
    }
}

/// One lease is granted and expires, among others that stay.
fn lease_expiry(criterion: &mut Criterion) {
    let domain = domain();
    let allocator = large_allocator(&domain);
    let mut completions = CompletionQueue::new(domain.device(), 256).unwrap();
    let builder = QueuePair::builder().memory_windows(false);
    let mut queue_pair = builder.build(&domain, &mut completions).unwrap();
    let mut group = criterion.benchmark_group("lease-expiry");
    for others in [100, 100_000] {
        let mut policy = LeasePolicy::default();
        policy.grace = Duration::ZERO;
        policy.max_leases_per_peer = usize::MAX;
        let mut leases = Leases::new(policy);
        let now = Instant::now();
        let mut grant = |leases: &mut Leases, duration| {
            let terms = LeaseTerms::new(0, Rights::WRITE, duration);
            leases
                .grant_zeroed(&mut queue_pair, &allocator, 64, terms, now)
                .unwrap();
        };
        (1..=others).for_each(|micros| grant(&mut leases, Duration::from_micros(micros)));
        group.bench_function(BenchmarkId::new("among", others), |bencher| {
            bencher.iter(|| {
                grant(&mut leases, Duration::ZERO);
                assert_eq!(leases.expire(now).len(), 1);
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    targets = take_and_return, bursts, mixed_sizes, lease_expiry
}
criterion_main!(benches);
