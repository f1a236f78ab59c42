//! Posting receives, to a queue pair or to a shared queue.

#![allow(unsafe_code, reason = "calls verbs")]

use std::ptr::{self, NonNull};

use rdma_sys_gen as sys;

use super::ring::Consumer;
use super::slot::{Kind, ReceiveId, Slot, Slots};
use crate::error::invalid;
use crate::memory::Usage;
use crate::{Buffer, CompletionQueue, Error, Memory, ProtectionDomain, Refused, Result};

/// No message is longer, and some providers use a length's top bit for themselves.
const WHOLE_CAPACITY: Usage = Usage::Sink {
    skip: 0,
    most: i32::MAX as u64,
};

pub(super) enum ReceiveTarget {
    Own(NonNull<sys::ibv_qp>),
    Shared {
        queue: NonNull<sys::ibv_srq>,
        free_ids: Consumer<ReceiveId>,
        /// Taken, but not used up by a post.
        spare_id: Option<ReceiveId>,
    },
}

pub(super) struct ReceiveQueue {
    target: ReceiveTarget,
    domain: ProtectionDomain,
    slots: Slots,
    ranges: Box<[sys::ibv_sge]>,
    takes_on_demand: bool,
}

// SAFETY: verbs may be called from any thread.
unsafe impl Send for ReceiveQueue {}
// SAFETY: shared access calls no verb.
unsafe impl Sync for ReceiveQueue {}

impl ReceiveQueue {
    /// # Safety
    /// The target must be live, and its reservation not ended, whenever a method is called.
    pub(super) unsafe fn new(
        target: ReceiveTarget,
        domain: ProtectionDomain,
        slots: Slots,
        max_segments: u32,
        takes_on_demand: bool,
    ) -> Self {
        Self {
            takes_on_demand,
            target,
            domain,
            slots,
            ranges: vec![sys::ibv_sge::default(); max_segments as usize].into(),
        }
    }

    #[inline]
    pub(super) fn room(&self) -> u32 {
        let room = self.slots.ring.room();
        match &self.target {
            ReceiveTarget::Own(_) => room,
            ReceiveTarget::Shared {
                free_ids, spare_id, ..
            } => room.min(free_ids.len() + u32::from(spare_id.is_some())),
        }
    }

    #[inline(always)]
    pub(super) fn post(&mut self, memory: Memory, tag: u64) -> Result<(), Refused<Option<Memory>>> {
        let buffer: Buffer = match memory.try_into_buffer() {
            Ok(buffer) => buffer,
            Err(other) => return self.post_any(other, tag),
        };
        match self.target {
            ReceiveTarget::Own(_) => self.post_buffer(buffer, tag),
            ReceiveTarget::Shared { .. } => self.post_buffer_apart(buffer, tag),
        }
    }

    #[inline(always)]
    fn post_buffer(&mut self, buffer: Buffer, tag: u64) -> Result<(), Refused<Option<Memory>>> {
        // Before the load of `room`, which makes the compiler forget what the target is.
        let own: Option<NonNull<sys::ibv_qp>> = match self.target {
            ReceiveTarget::Own(queue_pair) => Some(queue_pair),
            ReceiveTarget::Shared { .. } => None,
        };
        let has_room = if own.is_some() {
            self.slots.ring.room()
        } else {
            self.room()
        } > 0;
        match buffer.pinned_room(&self.domain).filter(|_| has_room) {
            // SAFETY: there is room, and the range is the buffer's own.
            Some(mut range) => unsafe {
                self.post_described(buffer.into(), (&mut range, 1), tag, own)
            },
            None => self.post_any(buffer.into(), tag),
        }
    }

    #[inline(never)]
    fn post_buffer_apart(
        &mut self,
        buffer: Buffer,
        tag: u64,
    ) -> Result<(), Refused<Option<Memory>>> {
        self.post_buffer(buffer, tag)
    }

    #[inline(never)]
    fn post_any(&mut self, memory: Memory, tag: u64) -> Result<(), Refused<Option<Memory>>> {
        let described = if self.room() == 0 {
            Err(match self.slots.ring.depth() {
                0 => invalid!("a queue that has a slab takes no other receives"),
                _ => Error::QueueFull,
            })
        } else if self.domain.device().limits().copies_small_receives
            && is_copied_to_device(&memory)
        {
            Err(self.domain.context().unsupported(
                "receiving the first 64 bytes of a message into a `DeviceBuffer`; put a host buffer \
                 before it in a list, or set MLX5_SCATTER_TO_CQE=0",
            ))
        } else {
            memory.describe(&self.domain, WHOLE_CAPACITY, &mut self.ranges)
        };
        let ranges = match described {
            Ok(description) if description.on_demand && !self.takes_on_demand => {
                return Err(Refused {
                    error: self
                        .domain
                        .context()
                        .unsupported("on-demand paging for such a receive"),
                    returned: Some(memory),
                });
            }
            // siw refuses a receive with no range.
            Ok(description)
                if description.ranges == 0 && self.domain.device().limits().is_iwarp =>
            {
                self.ranges[0] = sys::ibv_sge::default();
                1
            }
            Ok(description) => description.ranges,
            Err(error) => {
                return Err(Refused {
                    error,
                    returned: Some(memory),
                });
            }
        };
        let list = self.ranges.as_mut_ptr();
        // SAFETY: there is room, and `describe` wrote the ranges.
        unsafe { self.post_described(memory, (list, ranges), tag, None) }
    }

    /// # Safety
    /// There must be room, and `list` must point to `ranges` writable ranges within `memory`.
    /// `own` may only be the target's queue pair, which spares looking at the target again.
    #[inline(always)]
    unsafe fn post_described(
        &mut self,
        memory: Memory,
        (list, ranges): (*mut sys::ibv_sge, usize),
        tag: u64,
        own: Option<NonNull<sys::ibv_qp>>,
    ) -> Result<(), Refused<Option<Memory>>> {
        let receive_id = match &mut self.target {
            _ if own.is_some() => None,
            ReceiveTarget::Own(_) => None,
            ReceiveTarget::Shared {
                free_ids, spare_id, ..
            } => spare_id.take().or_else(|| free_ids.pop()),
        };
        let slot = Slot::new(Kind::Receive(receive_id.unwrap_or(0)), Some(memory), tag);
        #[cfg(feature = "checking")]
        let slot = {
            // SAFETY: the caller passes that many ranges.
            let list = unsafe { std::slice::from_raw_parts(list, ranges) };
            let permit = self
                .domain
                .checker()
                .map(|it| it.permit_request(list, true));
            Slot { permit, ..slot }
        };
        // SAFETY: there is room.
        let sequence = unsafe { self.slots.ring.stage(slot) };
        self.slots.ring.publish();
        let mut request = sys::ibv_recv_wr {
            wr_id: self.slots.id.with_sequence(receive_id.unwrap_or(sequence)),
            next: ptr::null_mut(),
            num_sge: ranges as i32,
            sg_list: list,
        };
        let mut refused = ptr::null_mut();
        // SAFETY: the target is live, and the memory is in the ring until it completes.
        let code = unsafe {
            match own {
                Some(own) => sys::ibv_post_recv(own.as_ptr(), &mut request, &mut refused),
                None => self.post_list(&mut request, &mut refused),
            }
        };
        if code == 0 {
            Ok(())
        } else {
            self.recover(code, !refused.is_null())
        }
    }

    /// A failure that names no request may have queued it, so then the memory stays.
    #[cold]
    fn recover(&mut self, code: i32, named: bool) -> Result<(), Refused<Option<Memory>>> {
        let failure = self.domain.context().check("ibv_post_recv", Ok(code));
        if named {
            // SAFETY: the device never got the request, so no completion names its slot.
            let slot = unsafe { self.slots.ring.retract() };
            if let (ReceiveTarget::Shared { spare_id, .. }, Kind::Receive(receive_id)) =
                (&mut self.target, slot.kind)
            {
                *spare_id = Some(receive_id);
            }
            let returned = slot.memory;
            return failure.map_err(|error| Refused { error, returned });
        }
        self.fail();
        Ok(())
    }

    /// Flushes what may or may not be queued.
    fn fail(&self) {
        if let ReceiveTarget::Own(queue_pair) = self.target {
            // SAFETY: the queue pair is live.
            let _ = unsafe { super::move_to_error(self.domain.context(), queue_pair) };
        }
    }

    /// # Safety
    /// `first` must start a valid list, whose memory is kept until the device has finished with it.
    #[inline(always)]
    unsafe fn post_list(
        &self,
        first: *mut sys::ibv_recv_wr,
        refused: &mut *mut sys::ibv_recv_wr,
    ) -> i32 {
        // SAFETY: the target is live, and the caller vouches for the list.
        unsafe {
            match self.target {
                ReceiveTarget::Own(queue_pair) => {
                    sys::ibv_post_recv(queue_pair.as_ptr(), first, refused)
                }
                ReceiveTarget::Shared { queue, .. } => {
                    sys::ibv_post_srq_recv(queue.as_ptr(), first, refused)
                }
            }
        }
    }

    /// The buffer waits in the slab for the next [`post_slab`](Self::post_slab).
    pub(super) fn add_to_slab(
        &mut self,
        completions: &mut CompletionQueue,
        buffer: Buffer,
    ) -> Result<(), Refused<Buffer>> {
        let refuse = |error, returned| Err(Refused { error, returned });
        let Some(range) = buffer.pinned_room(&self.domain) else {
            return refuse(
                invalid!("a slab takes pinned buffers of its queue's domain, of 1 byte to 2 GiB"),
                buffer,
            );
        };
        if !self.has_slab_of(completions) {
            let started = match self.slots.ring.depth() {
                0 => Err(invalid!("its slab is on another completion queue")),
                depth if self.room() < depth => Err(invalid!(
                    "a queue with other receives posted cannot start a slab"
                )),
                _ => completions.start_slab(&mut self.slots),
            };
            if let Err(error) = started {
                return refuse(error, buffer);
            }
        }
        // SAFETY: the range is the buffer's own.
        unsafe { completions.slab().add(buffer, range) }
            .or_else(|buffer| refuse(Error::QueueFull, buffer))
    }

    #[inline(always)]
    pub(super) fn post_slab(&mut self, completions: &mut CompletionQueue) -> Result<()> {
        if !self.has_slab_of(completions) {
            return Err(no_slab());
        }
        let (mut code, mut refused) = (0, ptr::null_mut());
        completions.slab().repost(|first| {
            // SAFETY: the list is of our slab, whose buffers stay until our reservation ends.
            code = unsafe { self.post_list(first, &mut refused) };
            if code == 0 { ptr::null_mut() } else { refused }
        });
        match code {
            0 => Ok(()),
            _ => self.slab_refused(code, !refused.is_null()),
        }
    }

    #[inline(always)]
    fn has_slab_of(&self, completions: &mut CompletionQueue) -> bool {
        (completions.slab().owner()).is_some_and(|owner| self.slots.ring.is(&owner.ring))
    }

    #[cold]
    fn slab_refused(&self, code: i32, named: bool) -> Result<()> {
        if !named {
            self.fail();
        }
        self.domain.context().check("ibv_post_recv", Ok(code))
    }
}

/// Whether polling could copy a small message, with the CPU, to memory that it must not touch.
fn is_copied_to_device(memory: &Memory) -> bool {
    const MOST_IN_A_COMPLETION: usize = 64;
    let pieces: &[Memory] = match memory {
        Memory::List(pieces) => pieces,
        single => std::slice::from_ref(single),
    };
    let mut before: usize = 0;
    pieces.iter().any(|piece| match piece {
        Memory::Buffer(buffer) => {
            before = before.saturating_add(buffer.capacity());
            false
        }
        Memory::Device(buffer) => before < MOST_IN_A_COMPLETION && !buffer.is_empty(),
        _ => false,
    })
}

#[cold]
fn no_slab() -> Error {
    invalid!("the queue has no slab on this completion queue")
}
