//! The descriptor on which a completion queue announces work.

#![allow(unsafe_code, reason = "calls verbs")]

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};

use rdma_sys_gen as sys;

use crate::{Device, Error, Result};

/// Becomes readable at the first completion after [`arm`](crate::CompletionQueue::arm), and stays
/// so until the next `arm`.
#[derive(Debug)]
#[doc(alias = "ibv_comp_channel")]
pub struct CompletionChannel {
    raw: NonNull<sys::ibv_comp_channel>,
    device: Device,
}

// SAFETY: verbs may be called on a channel from any thread.
unsafe impl Send for CompletionChannel {}
// SAFETY: as above; providers lock what they share.
unsafe impl Sync for CompletionChannel {}

impl CompletionChannel {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let context = device.context();
        // SAFETY: the context is open.
        let raw = context.created("ibv_create_comp_channel", unsafe {
            context.verbs().ibv_create_comp_channel(context.as_raw())
        })?;
        let channel = Self {
            raw,
            device: device.clone(),
        };
        rustix::io::ioctl_fionbio(&channel, true)
            .map_err(|errno| Error::io("make a completion channel non-blocking", errno))?;
        Ok(channel)
    }

    /// The raw channel, valid while its completion queue lives.
    pub fn as_raw(&self) -> *mut sys::ibv_comp_channel {
        self.raw.as_ptr()
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// Acknowledges each event as it is read, so that destroying the queue never waits for one.
    pub(super) fn discard_events(&self) -> Result<()> {
        let context = self.device.context();
        loop {
            let (mut queue, mut user_data) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the channel is live, and the results go to locals.
            let got = unsafe {
                context
                    .verbs()
                    .ibv_get_cq_event(self.as_raw(), &mut queue, &mut user_data)
            };
            if got == Ok(-1)
                && std::io::Error::last_os_error().kind() == std::io::ErrorKind::WouldBlock
            {
                return Ok(());
            }
            context.check("ibv_get_cq_event", got)?;
            // SAFETY: a queue cannot be destroyed while one of its events is unacknowledged.
            let acknowledged = unsafe { context.verbs().ibv_ack_cq_events(queue, 1) };
            context.check("ibv_ack_cq_events", acknowledged.map(|()| 0))?;
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.as_raw()).fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        let context = self.device.context();
        // SAFETY: the channel is live, and the verb refuses while a queue still uses it.
        if !context.destroyed("ibv_destroy_comp_channel", unsafe {
            context.verbs().ibv_destroy_comp_channel(self.as_raw())
        }) {
            std::mem::forget(self.device.clone());
        }
    }
}
