//! Taking and returning memory.

pub mod fixed;
pub mod mixed;

use std::time::Duration;

use anyhow::Result;

use crate::probe::{Figures, Stopwatch};

/// Even counting would show beside operations this short, so they are counted in runs.
const RUN: u32 = 64;

/// How often `operation` runs in a second.
#[inline]
fn rate_of(time: Duration, mut operation: impl FnMut() -> Result<()>) -> Result<Figures> {
    let mut stopwatch = Stopwatch::for_rate(time);
    loop {
        for _ in 0..RUN {
            operation()?;
        }
        if let Some(mut figures) = stopwatch.tick() {
            figures.per_second *= f64::from(RUN);
            return Ok(figures);
        }
    }
}
