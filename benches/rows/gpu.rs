//! The baseline of staging: the driver's own copies between a GPU and pinned memory.

#![allow(unsafe_code, reason = "borrows pinned memory")]

use std::time::Duration;

use anyhow::Result;
use rdma_kit::cuda::{Gpu, GpuBuffer, Pinned};

use crate::probe::{Figures, Stopwatch};

const PAGE: usize = 32 << 10;
const PAGES: usize = 256;

/// Counts pages, which go in one copy.
pub fn measure_pinned_copy(is_to_gpu: bool, time: Duration) -> Result<Figures> {
    let gpu: Gpu = Gpu::open(0)?;
    let (buffer, pinned): (GpuBuffer, Pinned) = (
        gpu.allocate(PAGES * PAGE)?,
        Pinned::new(&gpu, PAGES * PAGE)?,
    );
    let start: *mut u8 = std::ptr::with_exposed_provenance_mut(pinned.address());
    // SAFETY: `pinned` has that many zeroed bytes, outlives the slice, and nothing else uses it.
    let host: &mut [u8] = unsafe { std::slice::from_raw_parts_mut(start, PAGES * PAGE) };
    let mut stopwatch: Stopwatch = Stopwatch::for_rate(time);
    loop {
        match is_to_gpu {
            true => buffer.copy_in(0, host)?,
            false => buffer.copy_out(0, host)?,
        }
        if let Some(mut figures) = stopwatch.tick() {
            figures.per_second *= PAGES as f64;
            return Ok(figures);
        }
    }
}
