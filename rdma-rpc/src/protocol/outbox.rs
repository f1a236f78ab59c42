//! Packs frames into as few messages as their order allows.

use std::collections::VecDeque;

use super::Slot;
use super::frame::{Body, EMPTY_MESSAGE, Frame, MAX_OVERHEAD};

/// Emptied messages that a session keeps for reuse.
const MAX_SPARE: usize = 128;

#[derive(Default)]
pub(super) struct Outbox {
    /// Full messages, which precede the open one. That one has frames whenever there are any.
    sealed: VecDeque<Vec<u8>>,
    open: Vec<u8>,
    spare: Vec<Vec<u8>>,
    message_size: usize,
    /// Frames pushed since the last offer.
    fresh_frames: usize,
}

impl Outbox {
    pub(super) fn new(message_size: usize) -> Self {
        Self {
            open: EMPTY_MESSAGE.into(),
            message_size,
            ..Self::default()
        }
    }

    /// The longest payload that fits in any kind of frame.
    pub(super) fn max_inline(&self) -> usize {
        self.message_size - MAX_OVERHEAD
    }

    #[inline]
    pub(super) fn has_frames(&self) -> bool {
        self.open.len() > EMPTY_MESSAGE.len()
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
        Frame { slot, body }.encode(|length| {
            if self.open.len() + length > self.message_size {
                self.seal();
            }
            &mut self.open
        });
    }

    #[cold]
    fn seal(&mut self) {
        let mut next = self.spare.pop().unwrap_or_else(|| EMPTY_MESSAGE.into());
        next.truncate(EMPTY_MESSAGE.len());
        self.sealed
            .push_back(std::mem::replace(&mut self.open, next));
    }

    /// Counts the messages that `take` accepts before it declines one. The last may have no frames.
    #[inline(always)]
    pub(super) fn offer<'a>(&'a mut self, mut take: impl FnMut(&'a mut [u8]) -> bool) -> usize {
        self.fresh_frames = 0;
        let (mut sealed, mut open, mut taken) = (self.sealed.iter_mut(), Some(&mut self.open), 0);
        while let Some(message) = sealed.next().or_else(|| open.take())
            && take(message)
        {
            taken += 1;
        }
        taken
    }

    /// Removes messages from the front.
    #[inline]
    pub(super) fn forget(&mut self, messages: usize) {
        if messages > self.sealed.len() {
            self.open.truncate(EMPTY_MESSAGE.len());
        }
        for _ in 0..messages.min(self.sealed.len()) {
            let sent = self.sealed.pop_front();
            if self.spare.len() < MAX_SPARE {
                self.spare.extend(sent);
            }
        }
    }

    pub(super) fn shrink(&mut self) {
        self.spare.clear();
    }
}
