//! Timing that stays out of the way of what it times.

use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;

/// The clock costs as much as some operations, so it is read about this often.
const READING_INTERVAL: Duration = Duration::from_micros(100);
const MOST_CONNECTIONS: usize = 32;

#[derive(Clone, Copy)]
pub struct Figures {
    pub per_second: f64,
    /// p50 and p99, in seconds.
    pub percentiles: Option<[f64; 2]>,
}

/// Times connections one by one, until the time is up. They stay open, so no closing is timed.
pub async fn time_connections<T>(
    time: Duration,
    mut connect: impl AsyncFnMut() -> Result<T>,
) -> Result<Figures> {
    let (start, mut times, mut open) = (Instant::now(), histogram(), Vec::new());
    while open.is_empty() || open.len() < MOST_CONNECTIONS && start.elapsed() < time {
        let before = Instant::now();
        let connection = connect().await?;
        times.saturating_record(before.elapsed().as_nanos() as u64);
        open.push(connection);
    }
    std::mem::forget(open);
    Ok(Figures {
        per_second: 1e9 / times.mean(),
        percentiles: Some(percentiles(&times)),
    })
}

#[derive(Clone, Copy)]
enum Phase {
    WarmUp,
    Counting,
    TimingEach { per_second: f64 },
}

/// Warms up for a quarter of its time, then counts operations for all of it.
pub struct Stopwatch {
    until_reading: u64,
    stride: u64,
    count: u64,
    phase: Phase,
    phase_start: Instant,
    last_reading: Instant,
    time: Duration,
    latencies: Option<Histogram<u64>>,
}

impl Stopwatch {
    pub fn for_rate(time: Duration) -> Self {
        let now = Instant::now();
        Self {
            until_reading: 1,
            stride: 1,
            count: 0,
            phase: Phase::WarmUp,
            phase_start: now,
            last_reading: now,
            time,
            latencies: None,
        }
    }

    /// Also times each operation, in a last phase, so that the clock's cost is not in the mean.
    pub fn for_latency(time: Duration) -> Self {
        Self {
            latencies: Some(histogram()),
            ..Self::for_rate(time)
        }
    }

    /// For latency if operations run one at a time, else for a rate.
    pub fn for_window(in_flight: usize, time: Duration) -> Self {
        match in_flight {
            1 => Self::for_latency(time),
            _ => Self::for_rate(time),
        }
    }

    /// Counts one operation, and gives the figures once the time is up.
    #[inline]
    pub fn tick(&mut self) -> Option<Figures> {
        self.until_reading -= 1;
        if self.until_reading == 0 {
            self.read_clock()
        } else {
            None
        }
    }

    #[cold]
    fn read_clock(&mut self) -> Option<Figures> {
        let now = Instant::now();
        let (lap, elapsed) = (now - self.last_reading, now - self.phase_start);
        self.last_reading = now;
        self.count += self.stride;
        let mut figures = None;
        match (self.phase, &mut self.latencies) {
            (Phase::WarmUp, _) if elapsed >= self.time / 4 => {
                (self.phase, self.phase_start, self.count) = (Phase::Counting, now, 0);
            }
            (Phase::Counting, latencies) if elapsed >= self.time => {
                let per_second = self.count as f64 / elapsed.as_secs_f64();
                figures = latencies.is_none().then_some(Figures {
                    per_second,
                    percentiles: None,
                });
                (self.phase, self.phase_start, self.stride) =
                    (Phase::TimingEach { per_second }, now, 1);
            }
            (Phase::TimingEach { per_second }, Some(latencies)) => {
                latencies.saturating_record(lap.as_nanos() as u64);
                figures = (elapsed >= self.time / 2).then(|| Figures {
                    per_second,
                    percentiles: Some(percentiles(latencies)),
                });
            }
            _ if lap < READING_INTERVAL => self.stride += self.stride.div_ceil(8),
            _ => {}
        }
        self.until_reading = self.stride;
        figures
    }
}

/// Nanoseconds, up to a minute.
fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(60_000_000_000, 3).expect("the bounds are valid")
}

fn percentiles(histogram: &Histogram<u64>) -> [f64; 2] {
    [0.5, 0.99].map(|quantile| histogram.value_at_quantile(quantile) as f64 / 1e9)
}
