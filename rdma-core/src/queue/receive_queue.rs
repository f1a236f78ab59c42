//! Posting receives.

#![allow(unsafe_code, reason = "calls verbs")]

use std::ptr::{self, NonNull};

use rdma_sys_gen as sys;

use super::ring::Producer;
use super::slot::{Kind, Slot, WorkId};
use crate::{Buffer, Error, ProtectionDomain, Refused, Result};

pub(super) struct ReceiveQueue {
    raw: NonNull<sys::ibv_qp>,
    domain: ProtectionDomain,
    slots: Producer<Slot>,
    id: WorkId,
}

// SAFETY: verbs may be called from any thread.
unsafe impl Send for ReceiveQueue {}
// SAFETY: shared access calls no verb.
unsafe impl Sync for ReceiveQueue {}

impl ReceiveQueue {
    /// # Safety
    /// `raw` must be live whenever a method is called, and `slots` must be leaked unless it is
    /// destroyed before this value is dropped.
    pub(super) unsafe fn new(
        raw: NonNull<sys::ibv_qp>,
        domain: ProtectionDomain,
        slots: Producer<Slot>,
        id: WorkId,
    ) -> Self {
        Self {
            raw,
            domain,
            slots,
            id: id.for_receives(),
        }
    }

    #[inline]
    pub(super) fn room(&self) -> u32 {
        self.slots.room()
    }

    pub(super) fn leak(&self) {
        self.slots.leak();
    }

    #[inline]
    pub(super) fn post(&mut self, buffer: Buffer, tag: u64) -> Result<(), Refused<Option<Buffer>>> {
        let checked = if self.room() == 0 {
            Err(Error::QueueFull)
        } else {
            buffer.check_domain(&self.domain)
        };
        if let Err(error) = checked {
            return Err(Refused {
                error,
                returned: Some(buffer),
            });
        }
        let mut range = sys::ibv_sge {
            addr: buffer.start().expose_provenance() as u64,
            // No message is longer, and some providers use the top bit for themselves.
            length: buffer.capacity().min(i32::MAX as usize) as u32,
            lkey: buffer.registration().local_key(),
        };
        // SAFETY: there is room.
        let sequence = unsafe {
            self.slots.stage(Slot {
                buffer: Some(buffer),
                tag,
                kind: Kind::Receive,
            })
        };
        self.slots.publish();
        let mut request = sys::ibv_recv_wr {
            wr_id: self.id.with_sequence(sequence),
            next: ptr::null_mut(),
            num_sge: (range.length > 0).into(),
            sg_list: &mut range,
        };
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair is live, and the buffer is in the ring until it completes.
        let code = unsafe { sys::ibv_post_recv(self.raw.as_ptr(), &mut request, &mut refused) };
        if code == 0 {
            Ok(())
        } else {
            self.recover(code, !refused.is_null())
        }
    }

    /// A failure that names no request may have queued it, so then the buffer stays.
    #[cold]
    fn recover(&mut self, code: i32, named: bool) -> Result<(), Refused<Option<Buffer>>> {
        let failure = self.domain.context().check("ibv_post_recv", Ok(code));
        if !named {
            // SAFETY: the queue pair is live.
            let _ = unsafe { super::move_to_error(self.domain.context(), self.raw) };
            return Ok(());
        }
        // SAFETY: the device never got the request, so no completion names its slot.
        let returned = unsafe { self.slots.retract() }.buffer;
        failure.map_err(|error| Refused { error, returned })
    }
}
