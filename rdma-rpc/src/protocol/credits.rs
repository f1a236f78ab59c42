//! Flow control: one credit is one receive buffer that the peer has posted.
//!
//! Credits go back inside ordinary messages, so returning them takes a credit too. Two rules keep
//! that from deadlocking. The last credit is spent only on a message that returns some. And a side
//! that owes half of its window sends a message even if it has nothing else to say.
//!
//! A window starts small and doubles each time that it has been used up. When the session is idle,
//! the sender gives back the credits that it holds, and the receiver keeps those that it owes.

use super::Violation;

/// With fewer, a message that only returns credits would call for another in answer, for ever.
pub(crate) const IDLE_CREDITS: u16 = 3;

#[derive(Default)]
pub(super) struct Credits {
    /// Messages that we may send, and the most that this can be.
    available: u16,
    most_available: u16,
    /// Messages that the peer may send, counting credits on their way to it.
    granted: u16,
    /// Buffers posted that the peer has not been told of.
    owed: u16,
    /// Those two, and the buffers that wait to be posted again.
    window: u16,
    widest: u16,
    /// Messages with frames since the window last had a chance to change.
    used: u16,
    /// Whether no frame has come since this side fell idle.
    is_idle: bool,
}

impl Credits {
    pub(super) fn new(widest: u16, peers_widest: u16) -> Self {
        Self {
            available: IDLE_CREDITS,
            most_available: peers_widest,
            granted: IDLE_CREDITS,
            owed: 0,
            window: IDLE_CREDITS,
            widest,
            used: 0,
            is_idle: false,
        }
    }

    #[inline]
    pub(super) fn window(&self) -> u16 {
        self.window
    }

    #[inline]
    pub(super) fn received(&mut self, returned: u16, has_frames: bool) -> Result<(), Violation> {
        self.granted = self
            .granted
            .checked_sub(1)
            .ok_or(Violation("it sent without a credit"))?;
        if returned > self.most_available - self.available {
            return Err(Violation("it gave more credits than it has buffers"));
        }
        self.available += returned;
        if has_frames {
            (self.used, self.is_idle) = (self.used.saturating_add(1), false);
        } else if self.is_idle {
            // Our next heartbeat is too late: an update may return the credits before every one.
            self.withhold();
        }
        Ok(())
    }

    /// Tells by how much the window should widen.
    #[inline]
    pub(super) fn reposted(&mut self) -> u16 {
        self.owed += 1;
        if self.used < self.window {
            return 0;
        }
        self.used = 0;
        self.window.min(self.widest - self.window)
    }

    pub(super) fn widen(&mut self, buffers: u16) {
        self.window += buffers;
        self.owed += buffers;
    }

    #[inline]
    pub(super) fn has_extra(&self) -> bool {
        self.window.max(self.available) > IDLE_CREDITS
    }

    /// Takes out of use the credits that an idle sender does not need.
    pub(super) fn take_surplus(&mut self) -> Option<u16> {
        let surplus = self.available.saturating_sub(IDLE_CREDITS);
        self.available -= surplus;
        (surplus > 0).then_some(surplus)
    }

    /// Keeps back the credits that an idle peer spends on heartbeats, until it sends a frame.
    #[cold]
    pub(super) fn withhold(&mut self) {
        self.is_idle = true;
        let surplus = self.owed.min(self.window - IDLE_CREDITS);
        self.owed -= surplus;
        self.window -= surplus;
    }

    pub(super) fn released(&mut self, credits: u16) -> Result<(), Violation> {
        if credits > self.granted.min(self.window - IDLE_CREDITS) {
            return Err(Violation("it released credits that it cannot spare"));
        }
        self.granted -= credits;
        self.window -= credits;
        self.used = 0;
        Ok(())
    }

    #[inline]
    pub(super) fn update_due(&self) -> bool {
        self.owed >= (self.window / 2).max(2)
    }

    /// The credits that the next message returns, if one may be sent.
    #[inline]
    pub(super) fn next_return(&self) -> Option<u16> {
        (self.available > 1 || (self.available == 1 && self.owed > 0)).then_some(self.owed)
    }

    #[inline]
    pub(super) fn sent(&mut self) {
        self.available -= 1;
        self.granted += std::mem::take(&mut self.owed);
    }

    /// Whether every credit for our buffers is either with `peer` or owed to it.
    #[cfg(test)]
    pub(super) fn balances_with(&self, peer: &Self) -> bool {
        self.granted == peer.available && self.granted + self.owed == self.window
    }
}
