//! Packs frames into as few messages as their order allows.

use std::collections::VecDeque;

use super::frame::{EMPTY_MESSAGE, Frame};

/// Emptied messages that a session keeps for reuse.
const MAX_SPARE: usize = 128;

pub(super) struct Outbox {
    /// The first `drained` are posted, and still here only because the poster borrowed them.
    messages: VecDeque<Vec<u8>>,
    drained: usize,
    spare: Vec<Vec<u8>>,
    message_size: usize,
    /// Frames pushed since the last drain.
    fresh_frames: usize,
}

impl Outbox {
    pub(super) fn new(message_size: usize) -> Self {
        Self {
            messages: VecDeque::new(),
            drained: 0,
            spare: Vec::new(),
            message_size,
            fresh_frames: 0,
        }
    }

    #[inline]
    pub(super) fn message_size(&self) -> usize {
        self.message_size
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.messages.len() - self.drained
    }

    #[inline]
    pub(super) fn fresh_frames(&self) -> usize {
        self.fresh_frames
    }

    /// The frame must fit in an empty message.
    #[inline(always)]
    pub(super) fn push(&mut self, frame: Frame<'_>) {
        self.fresh_frames += 1;
        frame.encode(|length| self.with_room(length));
    }

    /// The last message, which is a new one unless `length` more bytes fit.
    #[inline(always)]
    fn with_room(&mut self, length: usize) -> &mut Vec<u8> {
        let fits = |last: &Vec<u8>| last.len() + length <= self.message_size;
        if self.len() == 0 || !self.messages.back().is_some_and(fits) {
            self.push_empty();
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    pub(super) fn push_empty(&mut self) {
        // One message at a time is the common case, and needs no shuffling.
        if let (1, 1, Some(only)) = (self.drained, self.messages.len(), self.messages.front_mut()) {
            only.truncate(EMPTY_MESSAGE.len());
            self.drained = 0;
            return;
        }
        for message in self.messages.drain(..std::mem::take(&mut self.drained)) {
            if self.spare.len() < MAX_SPARE {
                self.spare.push(message);
            }
        }
        let mut message = self.spare.pop().unwrap_or_else(|| EMPTY_MESSAGE.into());
        message.truncate(EMPTY_MESSAGE.len());
        self.messages.push_back(message);
    }

    /// Removes messages from the front for as long as `take` accepts them.
    #[inline]
    pub(super) fn drain_while<'a>(&'a mut self, mut take: impl FnMut(&'a mut [u8]) -> bool) {
        self.fresh_frames = 0;
        for message in self.messages.range_mut(self.drained..) {
            if !take(message) {
                break;
            }
            self.drained += 1;
        }
    }
}
