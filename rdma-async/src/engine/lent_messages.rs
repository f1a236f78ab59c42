//! Messages that stay in the sender's memory until the receiver reads them.
//!
//! The sender lends the message, and keeps its place at the head of the senders until the lease has
//! ended. A lease that is handed back has been read. After any other end the message is sent in
//! frames, from the same place. So a receiver that has no buffer for it only has to drop the lease.

use std::task::{Poll, ready};
use std::time::Duration;

use rdma_core::{Frozen, Rights};

use super::{Channel, ChannelKey, Engine, RemoteLease, Wakeups};
use crate::handoff::{Wait, WaiterKey};
use crate::wire::Scope;
use crate::{Error, Message, Result};

/// What is next in the inbox.
pub(crate) enum Arrival {
    Copied(Message),
    Lent(RemoteLease),
}

/// Gives `None` if the peer has read the message. Otherwise it gives its place among the senders,
/// which a [`Sending`](super::Sending) must take over at once.
pub(crate) struct LendingMessage<'a> {
    key: ChannelKey,
    bytes: &'a Frozen,
    offer: Option<u64>,
}

impl<'a> LendingMessage<'a> {
    pub(crate) fn new(key: ChannelKey, bytes: &'a Frozen) -> Self {
        Self {
            key,
            bytes,
            offer: None,
        }
    }

    /// Tells whether the peer has read it.
    fn advance(
        &mut self,
        channel: &mut Channel,
        me: WaiterKey,
        wakeups: &mut Wakeups,
    ) -> Poll<bool> {
        let id = match self.offer {
            Some(id) => id,
            None if !channel.may_lend_message(self.bytes.len()) => return Poll::Ready(false),
            None if !channel.is_turn_of(me, wakeups) => return Poll::Pending,
            None => *self.offer.insert(channel.offer(
                self.bytes.clone().into(),
                Rights::READ,
                super::OfferTerms {
                    duration: Some(Duration::MAX),
                    ..super::OfferTerms::new(Scope::Message)
                },
            )),
        };
        if channel.check_alive().is_err() {
            channel.recall_offer(id, wakeups);
        }
        let (_, share) = ready!(channel.poll_offer_back(id, wakeups, me));
        // The caller has another share, so this frees nothing.
        drop(share);
        let is_read = channel.was_handed_back(id);
        channel.forget_offer(id, wakeups);
        Poll::Ready(is_read)
    }
}

impl Wait<Engine> for LendingMessage<'_> {
    type Output = Option<WaiterKey>;

    const SPINS_AT_ONCE: bool = false;

    fn begin(&mut self, engine: &mut Engine, me: WaiterKey) {
        engine.channels[self.key].join_senders(me, &mut engine.wakeups);
    }

    fn attempt(&mut self, engine: &mut Engine, me: WaiterKey) -> Poll<Option<WaiterKey>> {
        engine.on(self.key, |channel, wakeups| {
            if !ready!(self.advance(channel, me, wakeups)) {
                return Poll::Ready(Some(me));
            }
            channel.leave_senders(me);
            Poll::Ready(None)
        })
    }

    fn abandon(&mut self, engine: &mut Engine, me: WaiterKey) {
        engine.on(self.key, |channel, wakeups| {
            // The recall is a control frame, and so arrives before the next message.
            if let Some(id) = self.offer {
                channel.forget_offer(id, wakeups);
            }
            channel.leave_senders(me);
        });
    }
}

impl Channel {
    /// Like [`poll_message`](Self::poll_message), for a receiver that has registered memory for
    /// `room` bytes. A longer message stays where it is.
    pub(crate) fn poll_arrival(
        &mut self,
        room: usize,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<Result<Option<Arrival>>> {
        let copied = self.inbox.messages.front().map(|next| next.len() as u64);
        let lent = (self.borrowing.message.as_ref()).map(|lease| lease.terms.region.length);
        if let Some(length) = copied.or(lent).filter(|&length| length > room as u64) {
            return Poll::Ready(Err(Error::invalid(format_args!(
                "the next message has {length} bytes, and the buffer has room for {room}"
            ))));
        }
        match self.borrowing.message.take_if(|_| copied.is_none()) {
            Some(lease) => Poll::Ready(Ok(Some(Arrival::Lent(lease)))),
            None => (self.poll_message(wakeups, me)).map_ok(|next| next.map(Arrival::Copied)),
        }
    }

    /// If not, sending it in frames is faster, or the only way, or gives the right error.
    fn may_lend_message(&self, length: usize) -> bool {
        self.outbox.peer_reads_messages
            && !self.outbox.has_finished
            && self.check_alive().is_ok()
            && length > self.frame_payload()
            && length as u64 <= self.message_limit()
    }
}
