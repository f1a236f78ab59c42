//! Packs frames into as few messages as their order allows.

use std::collections::VecDeque;

use super::Slot;
use super::frame::{Body, EMPTY_MESSAGE, Frame, MAX_OVERHEAD};

/// Emptied messages that a session keeps for reuse.
const MAX_SPARE: usize = 128;

#[derive(Default)]
struct Message {
    bytes: Box<[u8]>,
    len: usize,
}

#[derive(Default)]
pub(super) struct Outbox {
    /// Full messages, which precede the open one. That one has frames whenever there are any.
    sealed: VecDeque<Message>,
    open: Message,
    spare: Vec<Box<[u8]>>,
    /// Frames pushed since the last offer.
    fresh_frames: usize,
}

impl Message {
    fn empty(bytes: Box<[u8]>) -> Self {
        Self {
            bytes,
            len: EMPTY_MESSAGE.len(),
        }
    }
}

impl Outbox {
    pub(super) fn new(message_size: usize) -> Self {
        Self {
            open: Message::empty(vec![0; message_size].into()),
            ..Self::default()
        }
    }

    /// The longest payload that fits in any kind of frame.
    pub(super) fn max_inline(&self) -> usize {
        self.open.bytes.len() - MAX_OVERHEAD
    }

    #[inline]
    pub(super) fn has_frames(&self) -> bool {
        self.open.len > EMPTY_MESSAGE.len()
    }

    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.sealed.len()
    }

    #[inline]
    pub(super) fn fresh_frames(&self) -> usize {
        self.fresh_frames
    }

    /// The frame must fit in an empty message.
    #[inline(always)]
    pub(super) fn push(&mut self, slot: Slot, body: Body<'_>) {
        self.fresh_frames += 1;
        Frame { slot, body }.encode(
            #[inline(always)]
            |length| {
                if self.open.len + length > self.open.bytes.len() {
                    self.seal();
                }
                let start = self.open.len;
                self.open.len += length;
                &mut self.open.bytes[start..start + length]
            },
        );
    }

    #[cold]
    fn seal(&mut self) {
        let fresh = || vec![0; self.open.bytes.len()].into();
        let next = Message::empty(self.spare.pop().unwrap_or_else(fresh));
        self.sealed
            .push_back(std::mem::replace(&mut self.open, next));
    }

    /// The oldest message, which may have no frames. It stays until it is [popped](Self::pop).
    #[inline(always)]
    pub(super) fn front(&mut self) -> &mut [u8] {
        self.fresh_frames = 0;
        let message = self.sealed.front_mut().unwrap_or(&mut self.open);
        &mut message.bytes[..message.len]
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) {
        match self.sealed.pop_front() {
            None => self.open.len = EMPTY_MESSAGE.len(),
            Some(sent) if self.spare.len() < MAX_SPARE => self.spare.push(sent.bytes),
            Some(_) => {}
        }
    }

    pub(super) fn shrink(&mut self) {
        self.spare.clear();
    }
}
