//! What is measured, and how it is timed.

use std::time::{Duration, Instant};

pub const SMALL_BYTES: usize = 32;
pub const LARGE_BYTES: usize = 1 << 20;
/// The bound on every wait.
pub const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Workload {
    Latency,
    Rate,
    Bulk,
}

/// Operations per second.
#[derive(Clone, Copy)]
pub struct Rate(f64);

impl Workload {
    pub fn in_flight(self) -> usize {
        match self {
            Self::Latency => 1,
            Self::Rate => 64,
            Self::Bulk => 4,
        }
    }

    pub fn title_and_unit(self) -> (&'static str, &'static str) {
        match self {
            Self::Latency => ("32 B round trip", "µs"),
            Self::Rate => ("32 B rate, 64 in flight", "M/s"),
            Self::Bulk => ("1 MiB throughput", "GiB/s"),
        }
    }

    pub fn figure(self, Rate(per_second): Rate) -> f64 {
        match self {
            Self::Latency => 1e6 / per_second,
            Self::Rate => per_second / 1e6,
            Self::Bulk => per_second * LARGE_BYTES as f64 / f64::from(1 << 30),
        }
    }
}

/// The small payload with this number.
pub fn small_payload(number: u64) -> [u8; SMALL_BYTES] {
    let mut bytes = [0x5a; SMALL_BYTES];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes
}

/// The two ends of a large payload carry its number, so that both sides check it at little cost.
pub fn stamp(bytes: &mut [u8], number: u64) {
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes[LARGE_BYTES - 8..].copy_from_slice(&number.to_le_bytes());
}

pub fn stamp_of(bytes: &[u8]) -> Option<u64> {
    let (first, last) = (bytes.first_chunk()?, bytes.last_chunk()?);
    (bytes.len() == LARGE_BYTES && first == last).then(|| u64::from_le_bytes(*first))
}

/// Counts operations for a given time, after a warm-up of a quarter of that.
pub struct Stopwatch {
    phase_start: Instant,
    warm: bool,
    time: Duration,
    count: u64,
    /// The clock is read once in this many operations, plus one.
    skip_mask: u64,
}

impl Stopwatch {
    pub fn new(workload: Workload, time: Duration) -> Self {
        let skip_mask = if workload == Workload::Bulk {
            0xf
        } else {
            0xff
        };
        Self {
            phase_start: Instant::now(),
            warm: false,
            time,
            count: 0,
            skip_mask,
        }
    }

    /// Counts one operation, and gives the rate once the time is up.
    #[inline]
    pub fn tick(&mut self) -> Option<Rate> {
        self.count += 1;
        if self.count & self.skip_mask != 0 {
            return None;
        }
        let elapsed = self.phase_start.elapsed();
        if !self.warm && elapsed >= self.time / 4 {
            (self.warm, self.count, self.phase_start) = (true, 0, Instant::now());
            return None;
        }
        (self.warm && elapsed >= self.time).then(|| Rate(self.count as f64 / elapsed.as_secs_f64()))
    }
}
