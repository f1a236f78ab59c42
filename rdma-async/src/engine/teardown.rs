//! Ending channels, and the engine.

use std::fmt::Display;
use std::time::{Duration, Instant};

use rdma_core::Device;
use rdma_core::conn::{self, PipeState};

use super::borrowing::MAX_LEASES;
use super::channel::Ending;
use super::{ChannelKey, Engine, RECHECK};
use crate::handoff::Machine;

/// Other connections may keep the queues from ever being empty.
const MAX_DRAIN_POLLS: usize = 256;
/// How long a runtime's shutdown waits for the last messages of dropped connections.
const LINGER: Duration = Duration::from_millis(100);
/// A queue pair that shares its receives is only stopped when its pipe closes. The device then
/// flushes its requests, or else it is destroyed well within this time.
const FLUSH_TIME: Duration = Duration::from_secs(1);

impl Engine {
    /// The channel's last handle is gone. It closes in the background, but a lane has nothing to deliver
    /// and keeps a pool open, so that ends at once.
    pub(crate) fn release(&mut self, key: ChannelKey) {
        let is_over: bool = self.on(key, |channel, wakeups| {
            channel.is_orphan = true;
            match channel.lane_of {
                Some(_) => channel.fail("the lane is not wanted", wakeups),
                None => channel.close(wakeups),
            }
            channel.lane_of.is_some()
                || matches!(channel.state(), Some(PipeState::Connecting) | None)
        });
        if is_over {
            self.destroy(&[key]);
        }
    }

    /// The node's last handle is gone.
    pub(crate) fn orphan(&mut self) {
        self.is_orphan = true;
        self.wakeups.waiters.wake_driver();
    }

    pub(super) fn is_spent(&self) -> bool {
        self.stopped.is_some() || (self.is_orphan && self.channels.is_empty())
    }

    pub(super) fn shut_down(&mut self) {
        let deadline = conn::now() + LINGER;
        while (self.sessions.any_is_closing()
            || self.channels.values().any(|channel| channel.is_closing()))
            && conn::now() < deadline
        {
            if !self.turn() {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        self.stop(&"the node's runtime has shut down, or its driver has failed");
        while !self.draining.is_empty() {
            std::thread::sleep(RECHECK);
            self.finish_drained();
        }
        self.end_sessions();
    }

    /// A device cannot be polled. Gives `true`, because that is news.
    #[cold]
    pub(super) fn fail(&mut self, error: &dyn Display) -> bool {
        if self.has_rails && self.go_on_without_a_device(error) {
            return true;
        }
        let queues = self.queues.take_all();
        self.stop(error);
        let now = conn::now();
        (self.draining.iter_mut()).for_each(|(_, deadline)| *deadline = now);
        self.finish_drained();
        self.wakeups.waiters.discard(queues);
        true
    }

    /// Ends the channels of the device that has failed, and tells whether it has found one.
    #[cold]
    pub(super) fn go_on_without_a_device(&mut self, error: &dyn Display) -> bool {
        let Some(device) = self.has_rails.then(|| self.failed_device()).flatten() else {
            return false;
        };
        rdma_core::report!(warn, %device, %error, "a node goes on without a device");
        device.mark_failed();
        let is_it = |other: &Device| other.as_raw() == device.as_raw();
        let queues = (self.wakeups.poller).remove_device(&mut self.queues, &device);
        let allocators = self
            .allocators
            .extract_if(.., |it| is_it(it.domain().device()));
        self.wakeups
            .waiters
            .discard((queues, Vec::from_iter(allocators)));
        let mut keys: Vec<ChannelKey> = Vec::new();
        for (key, channel) in self
            .channels
            .iter_mut()
            .filter(|(_, it)| is_it(it.device()))
        {
            channel.fail(error, &mut self.wakeups);
            keys.push(key);
        }
        self.destroy(&keys);
        for (_, deadline) in self
            .draining
            .iter_mut()
            .filter(|(key, _)| keys.contains(key))
        {
            *deadline = conn::now();
        }
        self.finish_drained();
        true
    }

    /// Destroys the channels' queue pairs, and resolves everything that waits on them.
    pub(super) fn destroy(&mut self, keys: &[ChannelKey]) {
        if keys.is_empty() {
            return;
        }
        // Destroying a queue pair may purge messages that have arrived.
        self.drain();
        for &key in keys {
            self.take_back_offers(key);
            #[cfg(fuzzing)]
            self.keep_for_reuse(key);
            let Some(channel) = self.channels.get_mut(key) else {
                continue;
            };
            let mut deadline = conn::now();
            if let Some(pipe) = channel.pipe.take() {
                deadline += FLUSH_TIME * u32::from(pipe.is_sharing());
                let has_stopped = pipe.proof_of_end();
                (self.wakeups.poller).close(&mut self.queues, pipe, channel.farewell());
                channel.runs_on = !has_stopped();
            }
            if !std::mem::replace(&mut channel.is_draining, true) {
                self.draining.push((key, deadline));
            }
            self.lanes.remove(&key);
        }
        self.finish_drained();
    }

    /// Ends the closed channels that have their memory back, or will not get it.
    pub(super) fn finish_drained(&mut self) {
        self.drain();
        let now = conn::now();
        for (key, deadline) in std::mem::take(&mut self.draining) {
            let channel = &mut self.channels[key];
            if now < deadline && channel.awaits_memory() {
                self.draining.push((key, deadline));
                continue;
            }
            channel.is_draining = false;
            channel.finish(&mut self.wakeups);
            if channel.is_orphan {
                self.wakeups.waiters.discard(self.channels.remove(key));
            }
        }
        if self.draining.is_empty() {
            self.queues.free_unused_receives();
        }
        self.set_own_timer();
        if self.is_spent() || !self.wakeups.active_sessions.is_empty() {
            self.wakeups.waiters.wake_driver();
        }
    }

    pub(super) fn set_own_timer(&mut self) {
        let recheck: Option<Instant> = self.draining.first().map(|_| conn::now() + RECHECK);
        let deadline: Option<Instant> = recheck
            .into_iter()
            .chain(self.sessions.next_deadline())
            .min();
        self.wakeups.poller.set_engine_timer(deadline);
        self.wakeups.note_timers();
    }

    pub(super) fn drain(&mut self) {
        for _ in 0..MAX_DRAIN_POLLS {
            if !self.poll_completions() {
                return;
            }
        }
    }

    /// Only a queue pair can turn a grant back into its memory, and it may need send slots for that.
    fn take_back_offers(&mut self, key: ChannelKey) {
        for _ in 0..MAX_LEASES {
            let channel = self.channels.get_mut(key);
            if channel.is_none_or(|channel| channel.revoke_offers(&mut self.wakeups)) {
                return;
            }
            self.drain();
        }
    }

    fn stop(&mut self, reason: &dyn Display) {
        let reason = self.stopped.get_or_insert_with(|| reason.to_string());
        let ending = Ending::Lost(reason.as_str().into());
        for channel in self.channels.values_mut() {
            channel.end(ending.clone(), Duration::ZERO, &mut self.wakeups);
        }
        self.destroy(&Vec::from_iter(self.channels.keys()));
        self.wakeups.waiters.wake_driver();
    }
}
