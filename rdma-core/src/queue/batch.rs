//! Several requests behind one doorbell.

#![allow(unsafe_code, reason = "ties inline bytes to a lifetime")]

use std::fmt;

use super::Work;
use super::send_queue::SendQueue;
use crate::{Buffer, Refused, Result};

/// Requests that reach the device in one call, with as few completion entries as possible.
///
/// Dropping it submits it too, but loses the error.
#[must_use = "a batch should be submitted"]
pub struct Batch<'a> {
    queue: &'a mut SendQueue,
}

impl<'a> Batch<'a> {
    #[inline]
    pub(super) fn new(queue: &'a mut SendQueue) -> Self {
        Self { queue }
    }

    /// How many more requests fit.
    #[inline]
    pub fn room(&self) -> u32 {
        self.queue.room()
    }

    /// Adds a request. A refusal leaves the rest of the batch as it was.
    #[inline]
    pub fn push(&mut self, work: Work<'a>) -> Result<(), Refused<Option<Buffer>>> {
        // SAFETY: inline bytes outlive the batch, which submits by the time it is dropped. If it
        // is forgotten instead, `QueuePair::sends` discards what it staged.
        unsafe { self.queue.stage(work) }
    }

    /// Posts the requests. If the device stops midway, those before that point complete as usual
    /// and the buffers of the others are returned, in order.
    #[inline]
    #[doc(alias = "ibv_post_send")]
    pub fn submit(self) -> Result<(), Refused<Vec<Buffer>>> {
        std::mem::ManuallyDrop::new(self).queue.submit()
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if let Err(refused) = self.queue.submit() {
            tracing::warn!(error = %refused.error, "a dropped batch was not posted in full");
        }
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("room", &self.room()).finish()
    }
}
