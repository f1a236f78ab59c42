//! Counts and times operations that end in the order in which they start.

use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use indicatif::ProgressBar;
use serde::Serialize;

use super::plan::Plan;

#[derive(Serialize)]
pub struct Figures {
    pub operations: u64,
    pub operations_per_second: f64,
    pub bytes_per_second: f64,
    pub p50_microseconds: f64,
    pub p99_microseconds: f64,
    pub p999_microseconds: f64,
}

/// One operation is timed at a time, so a deep queue pays little for the clock.
pub struct Meter<'a> {
    plan: Plan,
    length: Duration,
    progress: &'a ProgressBar,
    started: u64,
    ended: u64,
    timed: Option<(u64, Instant)>,
    nanoseconds: Histogram<u64>,
    is_warm: bool,
    /// When the warm-up or the measurement began, and how many had ended by then.
    since: (Instant, u64),
    elapsed: Duration,
    shown: Duration,
}

impl<'a> Meter<'a> {
    pub fn new(plan: Plan, length: Duration, progress: &'a ProgressBar) -> Result<Self> {
        Ok(Self {
            plan,
            length,
            progress,
            started: 0,
            ended: 0,
            timed: None,
            nanoseconds: Histogram::new(3)?,
            is_warm: false,
            since: (Instant::now(), 0),
            elapsed: Duration::ZERO,
            shown: Duration::ZERO,
        })
    }

    /// How many more operations should start now.
    pub fn room(&self) -> u32 {
        u32::from(self.plan.depth) - (self.started - self.ended) as u32
    }

    /// Call it just before `count` operations start.
    pub fn start(&mut self, count: u32) {
        if count > 0 && self.timed.is_none() {
            self.timed = Some((self.started, Instant::now()));
        }
        self.started += u64::from(count);
    }

    /// Notes that the oldest operation has ended. Gives the figures once the time is up.
    pub fn end(&mut self) -> Option<Figures> {
        self.ended = self.started.min(self.ended + 1);
        let (_, start) = self.timed.take_if(|(number, _)| *number < self.ended)?;
        let now = Instant::now();
        self.elapsed = now - self.since.0;
        if !self.is_warm {
            if self.elapsed >= self.length / 10 {
                (self.is_warm, self.since) = (true, (now, self.ended));
            }
            return None;
        }
        let _grows_as_needed = self.nanoseconds.record((now - start).as_nanos() as u64);
        if self.elapsed >= self.shown + Duration::from_millis(100) {
            self.shown = self.elapsed;
            self.progress.set_position(self.elapsed.as_millis() as u64);
        }
        (self.elapsed >= self.length).then(|| self.figures())
    }

    fn figures(&self) -> Figures {
        let operations = self.ended - self.since.1;
        let per_second = operations as f64 / self.elapsed.as_secs_f64();
        let microseconds = |quantile| self.nanoseconds.value_at_quantile(quantile) as f64 / 1e3;
        Figures {
            operations,
            operations_per_second: per_second,
            bytes_per_second: per_second * self.plan.size as f64,
            p50_microseconds: microseconds(0.5),
            p99_microseconds: microseconds(0.99),
            p999_microseconds: microseconds(0.999),
        }
    }
}
