//! What is due when: one timer for each channel, so that idle ones cost a busy one nothing.

use std::collections::BTreeSet;
use std::time::Instant;

use rdma_core::Pulse;

use super::channel::Line;
use super::{ChannelKey, Engine, find};

/// Bounds how long a turn can take when many channels fall due together.
const TIMERS_PER_TURN: usize = 64;

#[derive(Default)]
pub(super) struct Timers {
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
        let pulse = connection.liveness.check(now);
        let next_check = connection.liveness.next_check();
        self.timers.bring_forward(key, &mut channel.due, next_check);
        match pulse {
            Pulse::Alive => {}
            Pulse::HeartbeatDue => channel.session.protocol.borrow_mut().fell_idle(),
            Pulse::Dead => {
                let silence = self.settings.hello.peer_timeout;
                self.doom(key, format!("the peer was silent for {silence:?}"));
            }
        }
    }
}
