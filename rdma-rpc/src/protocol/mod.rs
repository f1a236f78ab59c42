//! One session's protocol, with no I/O and no clock.
//!
//! It turns messages into checked [`Event`]s, and the endpoint's decisions into messages. Each
//! side has its own call slots, and a slot is free again only after the server's one terminal
//! frame. `docs/wire-format.md` describes the exchange.

mod calling;
mod credits;
mod frame;
mod hello;
mod outbox;
mod serving;
#[cfg(test)]
mod tests;

use rdma_core::RemoteRegion;

use calling::CallSlots;
use credits::Credits;
use frame::{Body, Frame};
pub(crate) use frame::{Failure, Frames};
pub(crate) use hello::Hello;
use outbox::Outbox;
use serving::ServeSlots;

use crate::method::MethodId;

/// Enough frames to make the cost of a message small beside theirs.
const FULL_BATCH: usize = 16;

/// A call's number within one direction of a session.
pub(crate) type Slot = u16;

/// Something that the peer did and no correct peer does. It ends the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer broke the protocol: {0}")]
pub(crate) struct Violation(pub(crate) &'static str);

/// A frame that fits the state of its slot. `C` is the caller's own name for a call.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event<'a, C> {
    Request {
        slot: Slot,
        method: MethodId,
        payload: &'a [u8],
    },
    /// A request to read from the peer. Answer with `pulled` or `fail`.
    LargeRequest {
        slot: Slot,
        method: MethodId,
        source: RemoteRegion,
    },
    /// The caller has given up. The slot still needs its terminal frame.
    Cancel { slot: Slot },
    /// Where to write the reply that was offered. Answer with `written` or `fail`.
    Sink { slot: Slot, target: RemoteRegion },
    /// The server no longer needs the request's grant.
    Pulled { call: C },
    /// A large reply is ready. Answer with `sink` or `cancel`.
    Offer { call: C, length: usize },
    /// The call's slot is free, and the server no longer needs any of its grants.
    Ended { call: C, ending: Ending<'a> },
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Ending<'a> {
    Reply(&'a [u8]),
    /// The reply is in the sink.
    Written,
    Failed(Failure, &'a [u8]),
}

pub(crate) struct Protocol<C> {
    credits: Credits,
    outbox: Outbox,
    calls: CallSlots<C>,
    served: ServeSlots,
    heartbeat_due: bool,
    max_backlog: usize,
    max_payload: usize,
    peer_max_payload: usize,
}

impl<C: Copy> Protocol<C> {
    pub(crate) fn new(local: &Hello, peer: &Hello) -> Self {
        let call_slots = local.max_calls.min(peer.max_calls);
        Self {
            credits: Credits::new(local.receives, peer.receives),
            outbox: Outbox::new(local.message_size.min(peer.message_size).into()),
            calls: CallSlots::new(call_slots),
            served: ServeSlots::new(call_slots),
            heartbeat_due: false,
            // A slot of either direction has at most four frames waiting, each in its own message.
            max_backlog: 8 * usize::from(call_slots),
            max_payload: local.max_payload,
            peer_max_payload: peer.max_payload,
        }
    }

    /// The longest payload that travels inside a frame.
    #[inline]
    pub(crate) fn max_small_payload(&self) -> usize {
        self.outbox.message_size() - frame::MAX_OVERHEAD
    }

    #[inline]
    pub(crate) fn peer_max_payload(&self) -> usize {
        self.peer_max_payload
    }

    /// Accounts for a message, whose frames then go through [`accept`](Self::accept) in order.
    #[inline]
    pub(crate) fn receive<'a>(&mut self, message: &'a [u8]) -> Result<Frames<'a>, Violation> {
        let (returned, frames) = frame::open(message)?;
        self.credits.received(returned)?;
        if self.outbox.len() > self.max_backlog {
            return Err(Violation("it reuses slots without taking their replies"));
        }
        Ok(frames)
    }

    /// Gives `None` for a frame that crossed with one of ours and means nothing now.
    #[inline]
    pub(crate) fn accept<'a>(
        &mut self,
        Frame { slot, body }: Frame<'a>,
    ) -> Result<Option<Event<'a, C>>, Violation> {
        if body.payload_length() > self.max_payload as u64 {
            return Err(Violation("a payload is above the limit"));
        }
        Ok(match body {
            Body::Request { method, payload } => {
                self.served.begin(slot)?;
                Some(Event::Request {
                    slot,
                    method,
                    payload,
                })
            }
            Body::LargeRequest { method, source } => {
                self.served.begin(slot)?;
                Some(Event::LargeRequest {
                    slot,
                    method,
                    source,
                })
            }
            Body::Cancel => self.served.cancel(slot)?.then_some(Event::Cancel { slot }),
            Body::Sink(target) => {
                self.served.sink(slot, target.length)?;
                Some(Event::Sink { slot, target })
            }
            Body::Pulled => Some(Event::Pulled {
                call: self.calls.pulled(slot)?,
            }),
            Body::Offer(length) => self.calls.offered(slot)?.map(|call| Event::Offer {
                call,
                length: length as usize,
            }),
            Body::Reply(payload) => Some(self.ended(slot, Ending::Reply(payload))?),
            Body::Written => Some(self.ended(slot, Ending::Written)?),
            Body::Failed(failure, message) => {
                Some(self.ended(slot, Ending::Failed(failure, message))?)
            }
        })
    }

    /// Notes that a receive buffer is posted again, so that its credit can go back.
    #[inline]
    pub(crate) fn reposted(&mut self) {
        self.credits.reposted();
    }

    pub(crate) fn request_heartbeat(&mut self) {
        self.heartbeat_due = true;
    }

    /// Whether [`transmit`](Self::transmit) has a message and the credit for it.
    #[inline]
    pub(crate) fn can_transmit(&self) -> bool {
        (self.outbox.len() > 0 || self.heartbeat_due || self.credits.update_due())
            && self.credits.next_return().is_some()
    }

    /// Whether holding the queued frames back for more would only keep the peer idle.
    #[inline]
    pub(crate) fn has_full_batch(&self) -> bool {
        self.outbox.fresh_frames() >= FULL_BATCH
    }

    /// Offers `post` each message that may go now, until it declines one.
    #[inline]
    pub(crate) fn transmit<'a>(&'a mut self, mut post: impl FnMut(&'a [u8]) -> bool) {
        if self.outbox.len() == 0 && self.can_transmit() {
            self.outbox.push_empty();
        }
        let (credits, heartbeat_due) = (&mut self.credits, &mut self.heartbeat_due);
        self.outbox.drain_while(|message| {
            let Some(returned) = credits.next_return() else {
                return false;
            };
            frame::set_returned_credits(message, returned);
            let posted = post(message);
            if posted {
                credits.sent();
                *heartbeat_due = false;
            }
            posted
        });
    }
}
