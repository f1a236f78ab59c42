//! One memory region of the device.

#![allow(unsafe_code, reason = "calls verbs")]

use std::ptr::NonNull;

use rdma_sys_gen::{self as sys, MissingSymbol};

use crate::ledger::{self, Charge};
use crate::{Error, ProtectionDomain, Result};

const REMOTE_ACCESS: sys::ibv_access_flags =
    sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_REMOTE_ATOMIC;

bitflags::bitflags! {
    /// How memory is registered.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct MemoryOptions: u32 {
        /// Lets writes land out of order, which is faster on some hosts. A completion still makes
        /// all earlier data visible. A kernel that lacks it ignores it.
        const RELAXED_ORDERING = sys::IBV_ACCESS_RELAXED_ORDERING;
        /// Pins nothing: the device takes page faults instead.
        #[doc(alias = "ODP")]
        const ON_DEMAND = sys::IBV_ACCESS_ON_DEMAND;
    }
}

impl MemoryOptions {
    /// The flags for host memory that no peer can reach without a grant.
    pub(super) fn local_access(self, domain: &ProtectionDomain) -> Result<sys::ibv_access_flags> {
        let limits = domain.device().limits();
        let on_demand = self.contains(Self::ON_DEMAND);
        if on_demand && !limits.on_demand_paging {
            return Err(domain.context().unsupported("on-demand paging"));
        }
        let bindable = (limits.memory_windows || limits.domain_windows) && !on_demand;
        Ok(self.intersection(Self::all()).bits()
            | sys::IBV_ACCESS_LOCAL_WRITE
            | if bindable { sys::IBV_ACCESS_MW_BIND } else { 0 })
    }
}

/// What a request needs to know of a region. It does not keep the region alive.
#[derive(Clone, Debug)]
pub(crate) struct Keys {
    pub(crate) raw: NonNull<sys::ibv_mr>,
    pub(crate) domain: ProtectionDomain,
    pub(crate) local: u32,
    pub(crate) remote: u32,
    pub(crate) access: sys::ibv_access_flags,
}

// SAFETY: verbs may be called on a region from any thread.
unsafe impl Send for Keys {}
// SAFETY: the fields never change.
unsafe impl Sync for Keys {}

impl Keys {
    /// Unsafe code can post anything with the raw region, so the checking mode leaves it alone.
    pub(super) fn lend_raw(&self) -> *mut sys::ibv_mr {
        #[cfg(feature = "checking")]
        if let Some(checker) = self.domain.checker() {
            checker.watch(self.local, false);
        }
        self.raw.as_ptr()
    }
}

/// A registered range. It does not own the memory, and has no `Drop`: the owner of the memory
/// calls [`deregister`](Self::deregister), because the answer decides the memory's fate.
#[derive(Debug)]
pub(crate) struct Registration {
    keys: Keys,
    /// `None` if it pins no host memory.
    _charge: Option<Charge>,
}

impl Registration {
    /// # Safety
    /// The range must stay mapped until `deregister` returns true. With remote write rights in
    /// `access`, no reference to its bytes may exist until then.
    pub(crate) unsafe fn of_range(
        domain: &ProtectionDomain,
        start: *mut u8,
        length: usize,
        access: sys::ibv_access_flags,
    ) -> Result<Self> {
        if length == 0 {
            return Err(Error::InvalidInput(
                "empty memory cannot be registered".into(),
            ));
        }
        // SAFETY: the domain is live, and the caller vouches for the range.
        let register = || unsafe {
            let verbs = domain.context().verbs();
            let registered = verbs.reg_mr(domain.as_raw(), start.cast(), length, access);
            Self::from_result(domain, "ibv_reg_mr", registered, access)
        };
        if access & sys::IBV_ACCESS_ON_DEMAND != 0 {
            return register();
        }
        let holder = match access & REMOTE_ACCESS {
            0 => "the program's buffers",
            _ => "grants",
        };
        let addresses = start.addr()..start.addr() + length;
        let (registration, charge) =
            ledger::pin_range(domain.device(), addresses, holder, register)?;
        Ok(Self {
            _charge: Some(charge),
            ..registration
        })
    }

    /// # Safety
    /// `registered` must be what `verb` has just returned for `domain`.
    pub(super) unsafe fn from_result(
        domain: &ProtectionDomain,
        verb: &'static str,
        registered: Result<*mut sys::ibv_mr, MissingSymbol>,
        access: sys::ibv_access_flags,
    ) -> Result<Self> {
        let raw = domain.context().created(verb, registered)?;
        // SAFETY: the region was just created.
        let (local, remote) = unsafe { ((*raw.as_ptr()).lkey, (*raw.as_ptr()).rkey) };
        #[cfg(feature = "checking")]
        if let Some(checker) = domain.checker() {
            checker.watch(local, true);
        }
        Ok(Self {
            keys: Keys {
                raw,
                domain: domain.clone(),
                local,
                remote,
                access,
            },
            _charge: None,
        })
    }

    /// Tells whether the device has let go of the range. If not, the caller must leak the memory.
    #[must_use]
    pub(crate) fn deregister(self) -> bool {
        self.deregister_or_retry(|| {})
    }

    /// Like [`deregister`](Self::deregister), with `escalate` before the second try.
    #[must_use]
    pub(crate) fn deregister_or_retry(self, escalate: impl FnOnce()) -> bool {
        let context = self.keys.domain.context();
        let attempt = || {
            // SAFETY: the region is live until a try succeeds, and `self` is consumed.
            context.destroyed("ibv_dereg_mr", unsafe {
                context.verbs().ibv_dereg_mr(self.keys.raw.as_ptr())
            })
        };
        let done = attempt() || {
            escalate();
            attempt()
        };
        if !done {
            std::mem::forget(self);
        }
        done
    }

    #[inline]
    pub(crate) fn keys(&self) -> &Keys {
        &self.keys
    }
}

/// A registration and what owns its memory, which is dropped only once the device has let go.
pub(super) struct Registered<T>(Option<(Option<Registration>, T)>);

impl<T> Registered<T> {
    pub(super) fn new(registration: Registration, owner: T) -> Self {
        Self(Some((Some(registration), owner)))
    }

    /// For an owner that keeps a registration of its own.
    pub(super) fn by_itself(owner: T) -> Self {
        Self(Some((None, owner)))
    }

    pub(super) fn owner(&self) -> Option<&T> {
        self.0.as_ref().map(|(_, owner)| owner)
    }

    /// Deregisters, and gives the owner unless it had to be leaked.
    pub(super) fn release(&mut self) -> Option<T> {
        let (registration, owner) = self.0.take()?;
        if registration.is_none_or(Registration::deregister) {
            return Some(owner);
        }
        std::mem::forget(owner);
        None
    }
}

impl<T> Drop for Registered<T> {
    fn drop(&mut self) {
        self.release();
    }
}
