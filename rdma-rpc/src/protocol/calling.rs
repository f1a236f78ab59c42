//! The caller's side of a slot.

use rdma_core::RemoteRegion;

use super::frame::{Body, Frame};
use super::{Ending, Event, Protocol, Slot, Violation};
use crate::method::MethodId;

const UNEXPECTED: Violation = Violation("it answered out of turn");

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Taken, but the peer does not know.
    Reserved,
    AwaitingPull,
    AwaitingReply,
    Offered,
    AwaitingWrite,
}

#[derive(Clone, Copy)]
struct Taken<C> {
    call: C,
    phase: Phase,
    cancelled: bool,
}

pub(super) struct CallSlots<C> {
    slots: Vec<Option<Taken<C>>>,
    free: Vec<Slot>,
}

impl<C: Copy> CallSlots<C> {
    pub(super) fn new(count: u16) -> Self {
        Self {
            slots: vec![None; count.into()],
            free: (0..count).rev().collect(),
        }
    }

    pub(super) fn pulled(&mut self, slot: Slot) -> Result<C, Violation> {
        self.advance(slot, Phase::AwaitingPull, Phase::AwaitingReply)
            .map(|taken| taken.call)
    }

    /// Gives no call if our cancel is on its way, because that answers the offer.
    pub(super) fn offered(&mut self, slot: Slot) -> Result<Option<C>, Violation> {
        self.advance(slot, Phase::AwaitingReply, Phase::Offered)
            .map(|taken| (!taken.cancelled).then_some(taken.call))
    }

    #[inline]
    fn get(&mut self, slot: Slot) -> Option<&mut Taken<C>> {
        self.slots.get_mut(usize::from(slot))?.as_mut()
    }

    fn advance(&mut self, slot: Slot, from: Phase, to: Phase) -> Result<Taken<C>, Violation> {
        let taken = self
            .get(slot)
            .filter(|taken| taken.phase == from)
            .ok_or(UNEXPECTED)?;
        taken.phase = to;
        Ok(*taken)
    }

    #[inline]
    fn release(&mut self, slot: Slot) {
        self.slots[usize::from(slot)] = None;
        self.free.push(slot);
    }
}

impl<C: Copy> Protocol<C> {
    #[inline]
    pub(crate) fn has_free_slot(&self) -> bool {
        !self.calls.free.is_empty()
    }

    /// Takes a slot, for `request`, `large_request` or `cancel`.
    #[inline]
    pub(crate) fn reserve(&mut self, call: C) -> Option<Slot> {
        let slot = self.calls.free.pop()?;
        self.calls.slots[usize::from(slot)] = Some(Taken {
            call,
            phase: Phase::Reserved,
            cancelled: false,
        });
        Some(slot)
    }

    /// The payload must be [small](Self::max_small_payload).
    #[inline]
    pub(crate) fn request(&mut self, slot: Slot, method: MethodId, payload: &[u8]) {
        self.tell_server(
            slot,
            Phase::AwaitingReply,
            Body::Request { method, payload },
        );
    }

    pub(crate) fn large_request(&mut self, slot: Slot, method: MethodId, source: RemoteRegion) {
        self.tell_server(
            slot,
            Phase::AwaitingPull,
            Body::LargeRequest { method, source },
        );
    }

    pub(crate) fn sink(&mut self, slot: Slot, target: RemoteRegion) {
        self.tell_server(slot, Phase::AwaitingWrite, Body::Sink(target));
    }

    /// Gives a call up. Tells whether the server knows of it, and so will still end it; if not,
    /// the slot is free at once.
    pub(crate) fn cancel(&mut self, slot: Slot) -> bool {
        let Some(taken) = self.calls.get(slot) else {
            return false;
        };
        if taken.phase == Phase::Reserved {
            self.calls.release(slot);
            return false;
        }
        if !std::mem::replace(&mut taken.cancelled, true) {
            self.outbox.push(Frame {
                slot,
                body: Body::Cancel,
            });
        }
        true
    }

    /// Whether the server may have seen the call in `slot`.
    pub(crate) fn is_sent(&self, slot: Slot) -> bool {
        self.calls.slots[usize::from(slot)].is_some_and(|taken| taken.phase != Phase::Reserved)
    }

    #[inline]
    pub(super) fn ended<'a>(
        &mut self,
        slot: Slot,
        ending: Ending<'a>,
    ) -> Result<Event<'a, C>, Violation> {
        let Taken { call, phase, .. } = *self.calls.get(slot).ok_or(UNEXPECTED)?;
        let expected = match ending {
            Ending::Reply(_) => phase == Phase::AwaitingReply,
            Ending::Written => phase == Phase::AwaitingWrite,
            Ending::Failed(..) => phase != Phase::Reserved,
        };
        if !expected {
            return Err(UNEXPECTED);
        }
        self.calls.release(slot);
        Ok(Event::Ended { call, ending })
    }

    #[inline(always)]
    fn tell_server(&mut self, slot: Slot, phase: Phase, body: Body<'_>) {
        if let Some(taken) = self.calls.get(slot) {
            taken.phase = phase;
            self.outbox.push(Frame { slot, body });
        }
    }
}
