//! What is due when: one timer for each channel, so that idle ones cost a busy one nothing.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rdma_core::Pulse;

use super::channel::{Connection, Line};
use super::{ChannelKey, Engine, find};

/// Bounds how long a turn can take when many channels fall due together.
const TIMERS_PER_TURN: usize = 64;

/// Liveness checks up to this far apart are made together, so that many idle sessions wake the
/// endpoint and its peers a few times a second, not a thousand.
const MAX_HEADSTART: Duration = Duration::from_millis(50);

/// Granted memory is shared with other sessions, so a live peer may not keep it for ever. The answer
/// to a cancel may wait behind other calls, so it gets this many peer time-outs.
const CANCEL_TIMEOUTS: u32 = 4;

#[derive(Default)]
pub(super) struct Timers {
    /// When the liveness check that was last set is made.
    last_check: Option<Instant>,
    channels: BTreeSet<(Instant, ChannelKey)>,
    pub(super) door: Option<Instant>,
    /// Set while the endpoint shuts down.
    pub(super) shutdown: Option<Instant>,
}

impl Timers {
    pub(super) fn earliest(&self) -> Option<Instant> {
        let channel = self.channels.first().map(|(due, _)| *due);
        [channel, self.door, self.shutdown]
            .into_iter()
            .flatten()
            .min()
    }

    /// Makes sure that the channel whose timer is `due` is looked at by `deadline`.
    #[inline]
    pub(super) fn bring_forward(
        &mut self,
        key: ChannelKey,
        due: &mut Option<Instant>,
        deadline: Instant,
    ) {
        if due.is_none_or(|due| deadline < due) {
            self.cancel(key, due.replace(deadline));
            self.channels.insert((deadline, key));
        }
    }

    /// Sets a channel's timer for its next liveness check, or a little earlier to join another's.
    pub(super) fn set_check(
        &mut self,
        key: ChannelKey,
        due: &mut Option<Instant>,
        connection: &mut Connection,
        now: Instant,
    ) {
        let wanted = connection.liveness.next_check();
        let headstart = MAX_HEADSTART.min(wanted.saturating_duration_since(now) / 8);
        let joined =
            (self.last_check).filter(|&other| other <= wanted && wanted - other <= headstart);
        connection.check_due = *self.last_check.insert(joined.unwrap_or(wanted));
        self.bring_forward(key, due, connection.check_due);
    }

    pub(super) fn cancel(&mut self, key: ChannelKey, due: Option<Instant>) {
        if let Some(due) = due {
            self.channels.remove(&(due, key));
        }
    }
}

impl Engine {
    pub(super) fn check_timers(&mut self) -> bool {
        let now = Instant::now();
        let mut worked = self.timers.door.is_some_and(|due| due <= now);
        if worked {
            self.accept_sessions();
        }
        for _ in 0..TIMERS_PER_TURN {
            let Some(&(_, key)) = self.timers.channels.first().filter(|(due, _)| *due <= now)
            else {
                return worked;
            };
            self.timers.channels.pop_first();
            self.check_channel(key, now);
            worked = true;
        }
        self.events.tick_again();
        worked
    }

    fn check_channel(&mut self, key: ChannelKey, now: Instant) {
        let Some(channel) = find(&mut self.channels, key) else {
            return;
        };
        channel.due = None;
        channel.session.protocol.borrow_mut().expire(now);
        // The visit wakes what has expired, and sets the timer for the next deadline.
        channel.session.mark_busy();
        let Line::Open(connection) = &mut channel.line else {
            return self.advance_dial(key);
        };
        if now < connection.check_due {
            return (self.timers).bring_forward(key, &mut channel.due, connection.check_due);
        }
        let on_time = now.max(connection.liveness.next_check());
        let pulse = connection.liveness.check(on_time);
        self.timers
            .set_check(key, &mut channel.due, connection, now);
        // Counted by checks as silence is, so that our own stall is not held against the peer.
        let period = (connection.liveness.next_check()).saturating_duration_since(on_time);
        let mut protocol = channel.session.protocol.borrow_mut();
        let ignored_for = connection.grants.age_cancelled(&mut protocol, period);
        if pulse == Pulse::HeartbeatDue {
            protocol.fell_idle();
        }
        drop(protocol);
        let timeout = self.settings.hello.peer_timeout;
        if pulse == Pulse::Dead {
            self.doom(key, format!("the peer was silent for {timeout:?}"));
        } else if ignored_for > timeout.saturating_mul(CANCEL_TIMEOUTS) {
            self.doom(
                key,
                format!("the peer ignored a cancel for {ignored_for:?}"),
            );
        }
    }
}
