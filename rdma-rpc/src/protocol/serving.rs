//! The server's side of a slot.

use super::frame::{Body, Frame};
use super::{Failure, Protocol, Slot, Violation};

const NO_SUCH_SLOT: Violation = Violation("it named a slot that does not exist");

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Free,
    Working,
    Offered {
        length: u64,
    },
    /// Only a terminal frame is left to send.
    Cancelled,
}

pub(super) struct ServeSlots(Vec<Phase>);

impl ServeSlots {
    pub(super) fn new(count: u16) -> Self {
        Self(vec![Phase::Free; count.into()])
    }

    #[inline]
    pub(super) fn begin(&mut self, slot: Slot) -> Result<(), Violation> {
        self.advance(
            slot,
            Phase::Free,
            Violation("it reused a slot that is busy"),
        )
    }

    pub(super) fn sink(&mut self, slot: Slot, length: u64) -> Result<(), Violation> {
        self.advance(
            slot,
            Phase::Offered { length },
            Violation("its sink matches no offer"),
        )
    }

    /// Tells whether the call is still ours; a cancel may cross with the terminal frame.
    pub(super) fn cancel(&mut self, slot: Slot) -> Result<bool, Violation> {
        match self.0.get_mut(usize::from(slot)).ok_or(NO_SUCH_SLOT)? {
            Phase::Free => Ok(false),
            Phase::Cancelled => Err(Violation("it cancelled a call twice")),
            phase => {
                *phase = Phase::Cancelled;
                Ok(true)
            }
        }
    }

    #[inline]
    fn advance(&mut self, slot: Slot, from: Phase, otherwise: Violation) -> Result<(), Violation> {
        let phase = self.0.get_mut(usize::from(slot)).ok_or(NO_SUCH_SLOT)?;
        if *phase != from {
            return Err(otherwise);
        }
        *phase = Phase::Working;
        Ok(())
    }
}

/// Each of these takes a slot that an event has named, and that no terminal frame has freed.
impl<C: Copy> Protocol<C> {
    pub(crate) fn is_cancelled(&self, slot: Slot) -> bool {
        self.served.0[usize::from(slot)] == Phase::Cancelled
    }

    pub(crate) fn pulled(&mut self, slot: Slot) {
        self.outbox.push(Frame {
            slot,
            body: Body::Pulled,
        });
    }

    /// The call must not be [cancelled](Self::is_cancelled).
    pub(crate) fn offer(&mut self, slot: Slot, length: usize) {
        let length = length as u64;
        self.tell_caller(slot, Phase::Offered { length }, Body::Offer(length));
    }

    /// The payload must be [small](Self::max_small_payload).
    #[inline]
    pub(crate) fn reply(&mut self, slot: Slot, payload: &[u8]) {
        self.tell_caller(slot, Phase::Free, Body::Reply(payload));
    }

    pub(crate) fn written(&mut self, slot: Slot) {
        self.tell_caller(slot, Phase::Free, Body::Written);
    }

    /// A message that does not fit in a frame is cut.
    pub(crate) fn fail(&mut self, slot: Slot, failure: Failure, message: &str) {
        let message = &message[..message.floor_char_boundary(self.max_small_payload())];
        self.tell_caller(slot, Phase::Free, Body::Failed(failure, message.as_bytes()));
    }

    #[inline(always)]
    fn tell_caller(&mut self, slot: Slot, phase: Phase, body: Body<'_>) {
        self.served.0[usize::from(slot)] = phase;
        self.outbox.push(Frame { slot, body });
    }
}
