//! The order between jobs and frames. `docs/async.md` has the table.
//!
//! The queue pair keeps the order in which requests are posted, and jobs are posted in the order in
//! which they started. So a frame follows a write if it waits until all of the write is posted.

use std::time::Duration;

use rdma_core::conn;

use super::shares::striped_writes_started;
use super::{Channel, RECHECK, Wakeups};
use crate::wire::Frame;

/// How long an earlier message that could go is waited for, while its future is not polled. Only
/// the future can send it, and the program may poll that only after what waits here has ended.
pub(super) const HEAD_START: Duration = Duration::from_millis(100);
/// A close fails the message that it passes, so it also outlasts the delays of an overloaded runtime.
const LONGEST_HEAD_START: Duration = Duration::from_secs(1);

/// The writes and atomics that had started at some moment.
#[derive(Clone, Copy)]
pub(super) struct EarlierWrites {
    /// The number of the channel's last one.
    last_job: u64,
    striped: u64,
}

impl Channel {
    /// Gives `None` if a frame that is posted now follows every write.
    #[inline]
    pub(super) fn earlier_writes(&mut self, wakeups: &mut Wakeups) -> Option<EarlierWrites> {
        if self.jobs.queue.is_empty() && self.jobs.posted_shares.is_empty() {
            return None;
        }
        let writes = EarlierWrites {
            last_job: self.jobs.last_write,
            striped: striped_writes_started(),
        };
        self.could_overtake(writes, wakeups).then_some(writes)
    }

    /// Whether a frame that is posted now could overtake one of `writes`. If so, the channel is
    /// pumped again when that may have changed.
    pub(super) fn could_overtake(&mut self, writes: EarlierWrites, wakeups: &mut Wakeups) -> bool {
        if (self.jobs.next()).is_some_and(|key| self.jobs.all[key].number <= writes.last_job) {
            return true;
        }
        let is_held = self.jobs.posted_shares.hold_back(writes.striped, None);
        if is_held {
            wakeups.schedule(&mut self.pipe, conn::now() + RECHECK);
        }
        is_held
    }

    /// Whether the first waiting message started before the job with this number, and is to go
    /// first. Otherwise notices, which need no future to send them, could take all of the window.
    pub(super) fn gives_way_to_message(
        &mut self,
        job: u64,
        head_start: Duration,
        wakeups: &mut Wakeups,
    ) -> bool {
        let outbox = &mut self.outbox;
        let Some(first) = outbox.senders.front().filter(|first| first.last_job < job) else {
            return false;
        };
        let now = conn::now();
        let since = match outbox.head_start {
            Some((waiter, since)) if waiter == first.waiter => since,
            _ => now,
        };
        outbox.head_start = Some((first.waiter, since));
        let end = since + head_start;
        if now < end {
            wakeups.schedule(&mut self.pipe, end);
        }
        now < end
    }

    /// It leaves most of the time that a close has to the delivery.
    pub(super) fn head_start_at_close(&self) -> Duration {
        (self.hello.peer_timeout / 4).clamp(HEAD_START, LONGEST_HEAD_START)
    }

    /// Tells the peer, once and behind the writes that have started.
    pub(crate) fn reach_barrier(&mut self, number: u64, wakeups: &mut Wakeups) {
        if number > self.outbox.barrier {
            self.outbox.barrier = number;
            self.outbox.barrier_follows = self.earlier_writes(wakeups);
            self.pump_barrier(wakeups);
        }
    }

    #[cold]
    pub(super) fn pump_barrier(&mut self, wakeups: &mut Wakeups) {
        if (self.outbox.barrier_follows).is_some_and(|writes| self.could_overtake(writes, wakeups))
        {
            return;
        }
        let outbox = &mut self.outbox;
        outbox.barrier_follows = None;
        // Only the latest matters, so a peer that has stalled cannot make them pile up.
        (outbox.control).retain(|frame| !matches!(frame, Frame::Barrier(_)));
        outbox.control.push_back(Frame::Barrier(outbox.barrier));
        self.news.raise(&mut wakeups.waiters);
        self.pump_control(wakeups);
    }
}
