//! Buffers of one size, from one pool that all threads share.

use std::hint::black_box;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam_queue::ArrayQueue;
use rdma_kit::mempool::Pool;
use rdma_kit::{Device, ProtectionDomain};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::rate_of;
use crate::probe::Figures;

const BUFFER_BYTES: usize = 4096;
const BUFFERS: usize = 1024;

pub fn ours(threads: usize, time: Duration) -> Result<Figures> {
    let domain = ProtectionDomain::new(&Device::open_default()?)?;
    let pool = Pool::new(&domain, BUFFER_BYTES, BUFFERS)?;
    on_threads(threads, time, || {
        black_box(&mut pool.try_take()?);
        Ok(())
    })
}

/// The usual design: each buffer on loan holds a counted reference to its queue.
pub fn array_queue(threads: usize, time: Duration) -> Result<Figures> {
    let queue = Arc::new(ArrayQueue::new(BUFFERS));
    while queue.push(Box::new([0u8; BUFFER_BYTES])).is_ok() {}
    on_threads(threads, time, || {
        let mut loan = (queue.pop().context("no buffer")?, Arc::clone(&queue));
        black_box(&mut loan);
        let (buffer, home) = loan;
        ensure!(home.push(buffer).is_ok(), "no room");
        Ok(())
    })
}

/// The summed rate of threads that have a CPU each.
fn on_threads(
    threads: usize,
    time: Duration,
    operation: impl Fn() -> Result<()> + Sync,
) -> Result<Figures> {
    let allowed = sched_getaffinity(None)?;
    ensure!(allowed.count() as usize >= threads, "too few CPUs");
    let start = Barrier::new(threads);
    let work = |cpu: usize| {
        start.wait();
        let mut set = CpuSet::new();
        set.set(cpu);
        sched_setaffinity(None, &set)?;
        Ok(rate_of(time, &operation)?.per_second)
    };
    let per_second = std::thread::scope(|scope| {
        let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let workers: Vec<_> = (cpus.take(threads))
            .map(|cpu| scope.spawn(move || work(cpu)))
            .collect();
        (workers.into_iter())
            .map(|worker| worker.join().map_err(|_| anyhow!("a thread panicked"))?)
            .sum::<Result<f64>>()
    })?;
    Ok(Figures {
        per_second,
        percentiles: None,
    })
}
