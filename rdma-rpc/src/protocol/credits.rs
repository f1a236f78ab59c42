//! Flow control: one credit is one receive buffer that the peer has posted.
//!
//! Credits go back inside ordinary messages, so returning them takes a credit too. Two rules keep
//! that from deadlocking. The last credit is spent only on a message that returns some. And a side
//! that owes half of its buffers sends a message even if it has nothing else to say.

use super::Violation;

/// With fewer, a message that only returns credits would call for another in answer, for ever.
pub(super) const MIN_RECEIVES: u16 = 4;

pub(super) struct Credits {
    /// Messages that we may send, and the most that this can be.
    available: u16,
    peer_receives: u16,
    /// Messages that the peer may send, counting credits on their way to it.
    granted: u16,
    /// Buffers posted again that the peer has not been told of.
    owed: u16,
    update_threshold: u16,
}

impl Credits {
    pub(super) fn new(receives: u16, peer_receives: u16) -> Self {
        Self {
            available: peer_receives,
            peer_receives,
            granted: receives,
            owed: 0,
            update_threshold: receives / 2,
        }
    }

    #[inline]
    pub(super) fn received(&mut self, returned: u16) -> Result<(), Violation> {
        self.granted = self
            .granted
            .checked_sub(1)
            .ok_or(Violation("it sent without a credit"))?;
        if returned > self.peer_receives - self.available {
            return Err(Violation("it returned credits that were never spent"));
        }
        self.available += returned;
        Ok(())
    }

    #[inline]
    pub(super) fn reposted(&mut self) {
        self.owed += 1;
    }

    #[inline]
    pub(super) fn update_due(&self) -> bool {
        self.owed >= self.update_threshold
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
}
