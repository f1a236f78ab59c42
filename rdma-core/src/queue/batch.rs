//! Several requests behind one doorbell.

#![allow(unsafe_code, reason = "ties inline bytes to a lifetime")]

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use super::Work;
use super::send_queue::SendQueue;
use super::transport::{Rc, Transport};
use crate::{DeviceBuffer, Memory, Refused, RemoteRegion, Result};

/// Requests that reach the device in one call, with as few completion entries as possible.
///
/// Dropping it submits it too, but loses the error.
#[must_use = "a batch should be submitted"]
pub struct Batch<'a, T: Transport = Rc> {
    queue: Option<&'a mut SendQueue>,
    transport: PhantomData<T>,
}

impl<'a, T: Transport> Batch<'a, T> {
    #[inline]
    pub(super) fn new(queue: Option<&'a mut SendQueue>) -> Self {
        Self {
            queue,
            transport: PhantomData,
        }
    }

    /// How many more requests fit.
    #[inline]
    pub fn room(&self) -> u32 {
        self.queue.as_deref().map_or(0, SendQueue::room)
    }

    /// Adds a request.
    ///
    /// # Errors
    /// Those of [`QueuePair::post`](crate::QueuePair::post), except that the device is not asked
    /// yet. The request's memory is returned, and the rest of the batch stays as it was.
    #[inline(always)]
    pub fn push(&mut self, work: Work<'a, T>) -> Result<(), Refused<Option<Memory>>> {
        let Some(queue) = &mut self.queue else {
            return Err(SendQueue::refuse_as_missing(work));
        };
        let (header, inline, memory, destination) = work.into_parts();
        // SAFETY: inline bytes outlive the batch, which submits by the time it is dropped. If it is
        // forgotten instead, the next use of the queue discards what it staged.
        unsafe { queue.stage(header, inline, memory, destination) }
    }

    /// Posts the requests.
    ///
    /// # Errors
    /// [`Error::Verb`](crate::Error::Verb) if the device stops midway. The requests before that
    /// point complete as usual, and the memory of the others is returned, in order.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn submit(self) -> Result<(), Refused<Vec<Memory>>> {
        match &mut ManuallyDrop::new(self).queue {
            Some(queue) => queue.submit(),
            None => Ok(()),
        }
    }
}

impl Batch<'_, Rc> {
    /// Adds a read or a write for each of `pages`: an offset in `memory`, and as many remote bytes. It
    /// gives how many completions will carry `tag`; a failure may add others, with tag 0.
    ///
    /// After an error the whole batch is empty. If [`submit`](Self::submit) fails, so does the queue pair,
    /// and it keeps the memory until it is dropped.
    #[doc(hidden)]
    pub fn push_pages(
        &mut self,
        memory: &DeviceBuffer,
        is_read: bool,
        pages: &[(usize, RemoteRegion)],
        tag: u64,
    ) -> Result<u32> {
        let queue: &mut SendQueue = self.queue.as_mut().ok_or_else(SendQueue::missing)?;
        queue.stage_pages(memory, is_read, pages, tag)
    }
}

impl<T: Transport> Drop for Batch<'_, T> {
    fn drop(&mut self) {
        if let Some(Err(refused)) = self.queue.as_deref_mut().map(SendQueue::submit) {
            crate::report!(warn, error = %refused.error, "a dropped batch was not posted in full");
        }
    }
}

impl<T: Transport> fmt::Debug for Batch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("room", &self.room()).finish()
    }
}
