//! Polling for completions, and sleeping until there are some.

#![allow(unsafe_code, reason = "calls verbs")]

use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rdma_sys_gen as sys;

use super::attachments::{Attachments, Entry};
use super::slot::WorkId;
use super::{Completion, CompletionChannel, Status};
use crate::{Device, Error, Result, wait};

const POLL_BATCH: usize = 16;

/// The device's queue, kept alive by the queue pairs that report to it.
pub(super) struct RawCompletionQueue {
    raw: NonNull<sys::ibv_cq>,
    channel: ManuallyDrop<CompletionChannel>,
    /// Set by a queue pair that has just been destroyed.
    pub(super) has_destroyed: AtomicBool,
}

// SAFETY: verbs may be called on a queue from any thread.
unsafe impl Send for RawCompletionQueue {}
// SAFETY: as above; providers lock what they share.
unsafe impl Sync for RawCompletionQueue {}

impl Drop for RawCompletionQueue {
    fn drop(&mut self) {
        let context = self.channel.device().context();
        // SAFETY: every queue pair holds this queue, so none is left. The channel is not used again.
        unsafe {
            if context.destroyed(
                "ibv_destroy_cq",
                context.verbs().ibv_destroy_cq(self.raw.as_ptr()),
            ) {
                ManuallyDrop::drop(&mut self.channel);
            }
        }
    }
}

/// Where the requests of any number of queue pairs end, and their buffers come back.
///
/// Each queue pair reserves room for all of its requests, so the queue cannot overrun.
#[doc(alias = "ibv_cq")]
pub struct CompletionQueue {
    shared: Arc<RawCompletionQueue>,
    attachments: Attachments,
    entries: Box<[sys::ibv_wc; POLL_BATCH]>,
    /// The part of `entries` that was polled and not yet used up.
    unread: std::ops::Range<usize>,
    /// Completions made while tidying up after a destroyed queue pair. They precede `entries`.
    backlog: VecDeque<Completion>,
    capacity: u32,
}

impl CompletionQueue {
    /// Creates a queue, with its own channel, for queue pairs whose depths add up to `capacity`.
    #[doc(alias = "ibv_create_cq")]
    pub fn new(device: &Device, capacity: u32) -> Result<Self> {
        let most = device.limits().max_completions;
        if !(1..=most).contains(&capacity) {
            return Err(Error::InvalidInput(format!(
                "a completion queue on {} holds 1 to {most} entries, not {capacity}",
                device.name()
            )));
        }
        let context = device.context();
        let channel = CompletionChannel::new(device)?;
        // SAFETY: the context and the channel are live.
        let raw = context.created("ibv_create_cq", unsafe {
            context.verbs().ibv_create_cq(
                context.as_raw(),
                capacity as i32,
                ptr::null_mut(),
                channel.as_raw(),
                0,
            )
        })?;
        // SAFETY: the queue was just created.
        let capacity = capacity.min(unsafe { (*raw.as_ptr()).cqe }.try_into().unwrap_or(0));
        Ok(Self {
            shared: Arc::new(RawCompletionQueue {
                raw,
                channel: ManuallyDrop::new(channel),
                has_destroyed: false.into(),
            }),
            attachments: Attachments::new(capacity),
            entries: Box::default(),
            unread: 0..0,
            backlog: VecDeque::new(),
            capacity,
        })
    }

    /// Takes one batch of completions, without blocking. Those not iterated stay for the next call.
    #[inline]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&mut self) -> Result<Completions<'_>> {
        let idle = !self.refill()?;
        Ok(Completions { queue: self, idle })
    }

    /// Sleeps until the device reports something, then acts like [`poll`](Self::poll).
    ///
    /// The batch is empty if all that happened is that send slots were freed.
    pub fn wait(&mut self, timeout: Duration) -> Result<Completions<'_>> {
        let deadline = wait::deadline_after(timeout);
        while !self.refill()? {
            self.arm()?;
            if self.refill()? {
                break;
            }
            if Instant::now() >= deadline {
                return Err(Error::TimedOut("a completion"));
            }
            wait::until_readable(self.channel(), deadline)?;
        }
        Ok(Completions {
            queue: self,
            idle: false,
        })
    }

    /// Clears the channel, and has the next completion make it readable.
    ///
    /// Completions that are here already raise no event: poll until idle before sleeping.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<()> {
        self.channel().discard_events()?;
        // SAFETY: the queue is live.
        let armed = unsafe { sys::ibv_req_notify_cq(self.as_raw(), 0) };
        self.device()
            .context()
            .check("ibv_req_notify_cq", Ok(armed))
    }

    /// The descriptor to sleep on.
    pub fn channel(&self) -> &CompletionChannel {
        &self.shared.channel
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.channel().device()
    }

    /// The raw queue, valid while this handle lives.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.shared.raw.as_ptr()
    }

    pub(super) fn shared(&self) -> &Arc<RawCompletionQueue> {
        &self.shared
    }

    /// The table of queue pairs, with the room of destroyed ones freed.
    pub(super) fn attachments(&mut self) -> Result<&mut Attachments> {
        self.remove_destroyed()?;
        Ok(&mut self.attachments)
    }

    /// Tells whether there is anything to iterate.
    #[inline]
    fn refill(&mut self) -> Result<bool> {
        if self.shared.has_destroyed.load(Ordering::Relaxed) {
            self.remove_destroyed()?;
        }
        Ok(!self.unread.is_empty() || !self.backlog.is_empty() || self.poll_device()? > 0)
    }

    #[inline]
    fn poll_device(&mut self) -> Result<usize> {
        // SAFETY: the queue is live, and `entries` has room for the batch.
        let polled = unsafe {
            sys::ibv_poll_cq(self.as_raw(), POLL_BATCH as i32, self.entries.as_mut_ptr())
        };
        if polled < 0 {
            self.device().context().check("ibv_poll_cq", Ok(polled))?;
        }
        self.unread = 0..POLL_BATCH.min(polled as usize);
        Ok(self.unread.end)
    }

    #[inline]
    fn next_from_entries(&mut self) -> Option<Completion> {
        while !self.unread.is_empty() {
            let (completion, used_up) = self
                .attachments
                .retire(read_entry(&self.entries[self.unread.start % POLL_BATCH]));
            self.unread.start += usize::from(used_up);
            if completion.is_some() {
                return completion;
            }
        }
        None
    }

    /// A destroyed queue pair's entries may linger, so its room is free only after a drain.
    #[cold]
    fn remove_destroyed(&mut self) -> Result<()> {
        if !self.shared.has_destroyed.swap(false, Ordering::Acquire) {
            return Ok(());
        }
        let destroyed = self.attachments.destroyed();
        self.drain()
            .inspect_err(|_| self.shared.has_destroyed.store(true, Ordering::Release))?;
        for queue in destroyed {
            self.attachments.remove(queue, &mut self.backlog);
        }
        Ok(())
    }

    /// Moves every entry that is in the device's queue now to the backlog.
    fn drain(&mut self) -> Result<()> {
        let mut polled = 0;
        loop {
            while let Some(completion) = self.next_from_entries() {
                self.backlog.push_back(completion);
            }
            if polled >= self.capacity as usize || self.poll_device()? == 0 {
                return Ok(());
            }
            polled += self.unread.end;
        }
    }
}

#[inline]
fn read_entry(raw: &sys::ibv_wc) -> Entry {
    let (id, result) = (WorkId(raw.wr_id), Status::check(raw.status));
    let has_immediate =
        id.is_receive() && result.is_ok() && raw.wc_flags & sys::IBV_WC_WITH_IMM != 0;
    Entry {
        id,
        result,
        // A write with an immediate uses up a receive, but puts nothing in its buffer.
        received: if raw.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM {
            0
        } else {
            raw.byte_len
        },
        // SAFETY: both members of the union are plain integers.
        immediate: has_immediate.then(|| u32::from_be(unsafe { raw.__bindgen_anon_1.imm_data })),
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("device", self.device())
            .field("capacity", &self.capacity)
            .finish()
    }
}

/// One batch of completions.
#[derive(Debug)]
#[must_use = "buffers and send slots come back only as the batch is iterated"]
pub struct Completions<'a> {
    queue: &'a mut CompletionQueue,
    idle: bool,
}

impl Completions<'_> {
    /// Whether the queue had nothing at all. A batch that only frees send slots yields no
    /// completion, yet is not idle: more may be behind it.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.idle
    }
}

impl Iterator for Completions<'_> {
    type Item = Completion;

    #[inline]
    fn next(&mut self) -> Option<Completion> {
        if !self.queue.backlog.is_empty() {
            return self.queue.backlog.pop_front();
        }
        self.queue.next_from_entries()
    }
}
