//! Buffers of many sizes. One operation returns a live one, chosen at random, and takes another.

#![allow(unsafe_code, reason = "calls mimalloc")]

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::ptr::NonNull;
use std::time::Duration;

use anyhow::{Context, Result};
use mimalloc::MiMalloc;
use rdma_kit::mempool::Allocator;
use rdma_kit::{Device, ProtectionDomain};

use super::rate_of;
use crate::probe::Figures;

const LIVE: usize = 1000;
/// Sizes are spread evenly over the powers of two from 64 B to 1 MiB.
const SIZE_BITS: std::ops::Range<f64> = 6.0..20.0;
/// Drawn beforehand, and too many for a branch predictor to learn.
const STEPS: usize = 1 << 16;
const BUDGET: usize = 1 << 30;

pub fn ours(time: Duration) -> Result<Figures> {
    let domain = ProtectionDomain::new(&Device::open_default()?)?;
    let allocator = Allocator::builder(&domain).budget(BUDGET).build()?;
    churn(time, |size| Ok(allocator.try_allocate(size)?))
}

pub fn mimalloc(time: Duration) -> Result<Figures> {
    churn(time, Block::new)
}

fn churn<T>(time: Duration, take: impl Fn(usize) -> Result<T>) -> Result<Figures> {
    let mut random = fastrand::Rng::with_seed(1);
    let steps: Vec<(u32, u32)> = std::iter::repeat_with(|| {
        let bits = SIZE_BITS.start + random.f64() * (SIZE_BITS.end - SIZE_BITS.start);
        (random.u32(..LIVE as u32), bits.exp2() as u32)
    })
    .take(STEPS)
    .collect();
    let mut live: Vec<Option<T>> = (0..LIVE).map(|_| None).collect();
    let mut next = 0;
    let mut replace_one = || {
        let (place, size) = steps[next % STEPS];
        next += 1;
        let place = &mut live[place as usize];
        *place = None;
        black_box(place.insert(take(size as usize)?));
        Ok(())
    };
    // Getting memory from the system can outlast the stopwatch's warm-up.
    (0..2 * STEPS).try_for_each(|_| replace_one())?;
    rate_of(time, replace_one)
}

struct Block {
    start: NonNull<u8>,
    layout: Layout,
}

impl Block {
    #[inline]
    fn new(size: usize) -> Result<Self> {
        let layout = Layout::array::<u8>(size)?;
        // SAFETY: no size is zero.
        let start = NonNull::new(unsafe { MiMalloc.alloc(layout) }).context("out of memory")?;
        Ok(Self { start, layout })
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it came from this allocator with this layout.
        unsafe { MiMalloc.dealloc(self.start.as_ptr(), self.layout) }
    }
}
