//! What a work request owns while it is queued, and the number that finds it again.

use super::ring::Sequence;
use crate::Buffer;
use crate::grant::WindowId;

pub(super) struct Slot {
    pub(super) buffer: Option<Buffer>,
    pub(super) tag: u64,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Send,
    InlineSend,
    Write,
    Read {
        length: u32,
    },
    Receive,
    Bind(WindowId),
    Invalidate(WindowId),
    /// An empty write whose completion retires the unsignaled requests before it.
    Marker,
}

/// A `wr_id`. From the top bit down: receive or send (1), generation (15), queue (16), sequence (32).
///
/// The direction is here because a failed completion's opcode is undefined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WorkId(pub(super) u64);

impl WorkId {
    const RECEIVE: u64 = 1 << 63;
    const GENERATION_MASK: u16 = 0x7fff;

    /// The first id of a queue pair's send queue.
    pub(super) fn new(queue: u16, generation: u16) -> Self {
        Self(u64::from(generation & Self::GENERATION_MASK) << 48 | u64::from(queue) << 32)
    }

    pub(super) fn for_receives(self) -> Self {
        Self(self.0 | Self::RECEIVE)
    }

    #[inline]
    pub(super) fn with_sequence(self, sequence: Sequence) -> u64 {
        self.0 | u64::from(sequence)
    }

    #[inline]
    pub(super) fn is_receive(self) -> bool {
        self.0 & Self::RECEIVE != 0
    }

    /// The id that `new` gave for this queue pair.
    #[inline]
    pub(super) fn owner(self) -> Self {
        Self(self.0 & !Self::RECEIVE & !u64::from(u32::MAX))
    }

    #[inline]
    pub(super) fn queue(self) -> u16 {
        (self.0 >> 32) as u16
    }

    #[inline]
    pub(super) fn sequence(self) -> Sequence {
        self.0 as Sequence
    }
}
