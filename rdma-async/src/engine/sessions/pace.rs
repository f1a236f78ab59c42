//! How fast a lane has been lately.

use std::time::{Duration, Instant};

/// Less than this shows the round trip, and not the speed.
const LEAST_SAMPLE: usize = 32 << 10;
/// After this a lane counts as unknown again, so that one which was slow gets another chance.
const LIFE: Duration = Duration::from_secs(1);
/// What each sample leaves of the earlier ones.
const DECAY: f64 = 0.875;

#[derive(Default)]
pub(super) struct Pace {
    seconds: f64,
    bytes: f64,
    /// When the bytes of the next sample began to move.
    since: Option<Instant>,
    measured: Option<Instant>,
}

impl Pace {
    /// The lane was idle, and has been given work.
    pub(super) fn begin(&mut self, now: Instant) {
        self.since = Some(now);
    }

    pub(super) fn note(&mut self, bytes: usize, now: Instant) {
        if let Some(since) = self.since.replace(now).filter(|_| bytes >= LEAST_SAMPLE) {
            let kept: f64 = self.seconds_per_byte(now).map_or(0.0, |_| DECAY);
            self.seconds = kept * self.seconds + (now - since).as_secs_f64();
            self.bytes = kept * self.bytes + bytes as f64;
            self.measured = Some(now);
        }
    }

    pub(super) fn seconds_per_byte(&self, now: Instant) -> Option<f64> {
        (self.measured.filter(|&then| now < then + LIFE)).map(|_| self.seconds / self.bytes)
    }
}
