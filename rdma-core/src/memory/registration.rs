//! One memory region of the device.

#![allow(unsafe_code, reason = "calls verbs")]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use rdma_sys_gen as sys;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::{Error, ProtectionDomain, Result};

static REGISTERED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The bytes that this library has registered in this process, on all devices. They count against
/// the locked-memory limit, as do the devices' own queues.
pub fn registered_bytes() -> usize {
    REGISTERED_BYTES.load(Ordering::Relaxed)
}

/// A registered range. It does not own the memory, and has no `Drop`: the owner of the memory
/// calls [`deregister`](Self::deregister), because the answer decides the memory's fate.
#[derive(Debug)]
pub(crate) struct Registration {
    raw: NonNull<sys::ibv_mr>,
    domain: ProtectionDomain,
    length: usize,
    local_key: u32,
    remote_key: u32,
}

// SAFETY: verbs may be called on a region from any thread.
unsafe impl Send for Registration {}
// SAFETY: shared access only reads fields that never change.
unsafe impl Sync for Registration {}

impl Registration {
    /// # Safety
    /// The range must stay mapped until `deregister` returns true. With remote rights in `access`,
    /// no reference to its bytes may exist until then.
    pub(crate) unsafe fn new(
        domain: &ProtectionDomain,
        start: *mut u8,
        length: usize,
        access: sys::ibv_access_flags,
    ) -> Result<Self> {
        let context = domain.context();
        // SAFETY: the domain is live, and the caller vouches for the range.
        let registered = unsafe {
            context
                .verbs()
                .reg_mr(domain.as_raw(), start.cast(), length, access)
        };
        let raw = context
            .created("ibv_reg_mr", registered)
            .map_err(|error| explain(error, length))?;
        REGISTERED_BYTES.fetch_add(length, Ordering::Relaxed);
        // SAFETY: the region was just created.
        let (local_key, remote_key) = unsafe { ((*raw.as_ptr()).lkey, (*raw.as_ptr()).rkey) };
        Ok(Self {
            raw,
            domain: domain.clone(),
            length,
            local_key,
            remote_key,
        })
    }

    /// Tells whether the device has let go of the range. If not, the caller must leak the memory.
    #[must_use]
    pub(crate) fn deregister(self) -> bool {
        let context = self.domain.context();
        // SAFETY: the region is live, and `self` is consumed.
        let done = context.destroyed("ibv_dereg_mr", unsafe {
            context.verbs().ibv_dereg_mr(self.as_raw())
        });
        if done {
            REGISTERED_BYTES.fetch_sub(self.length, Ordering::Relaxed);
        } else {
            std::mem::forget(self.domain);
        }
        done
    }

    pub(crate) fn as_raw(&self) -> *mut sys::ibv_mr {
        self.raw.as_ptr()
    }

    #[inline]
    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.local_key
    }

    pub(crate) fn remote_key(&self) -> u32 {
        self.remote_key
    }
}

/// The kernel answers ENOMEM above the locked-memory limit, and EPERM when the limit is zero.
fn explain(error: Error, requested: usize) -> Error {
    let limit = getrlimit(Resource::Memlock)
        .current
        .and_then(|limit| usize::try_from(limit).ok());
    match (error, limit) {
        (Error::Verb { device, cause, .. }, Some(limit))
            if matches!(
                Errno::from_io_error(&cause),
                Some(Errno::NOMEM | Errno::PERM)
            ) =>
        {
            Error::LockedMemory {
                device,
                requested,
                limit,
                in_use: registered_bytes(),
            }
        }
        (error, _) => error,
    }
}
