//! Registered memory that the CPU must not touch.

#![allow(unsafe_code, reason = "calls verbs")]

mod sharing;

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use rdma_sys_gen as sys;

pub use sharing::Location;

use super::registration::{Keys, Registered};
use super::{Memory, MemoryOptions, Registration};
use crate::{Buffer, Device, Error, ProtectionDomain, Result};

/// Registered memory with no byte view: a GPU's, a dma-buf, or the RDMA device's own.
///
/// It works in every transfer and grant. Clones and slices share the memory, and nothing orders
/// two requests that use the same bytes at once.
#[derive(Clone)]
pub struct DeviceBuffer {
    region: Arc<DeviceRegion>,
    range: Range<usize>,
}

struct DeviceRegion {
    keys: Keys,
    /// What requests call the region's first byte.
    address: u64,
    backing: Arc<Registered<Backing>>,
    _guards: Option<(Arc<Self>, Box<dyn Any + Send + Sync>)>,
}

enum Backing {
    Range {
        start: usize,
        _owner: Box<dyn Any + Send + Sync>,
    },
    DmaBuf {
        descriptor: OwnedFd,
        offset: u64,
        _owner: Box<dyn Any + Send + Sync>,
    },
    OnDevice(OnDevice),
    /// What an iWARP read fills. No program sees such a buffer.
    Sink(Box<Memory>),
    /// A buffer that many reads fill at once.
    Host(Buffer),
}

struct OnDevice {
    /// The lock keeps two threads' copies from racing.
    raw: Mutex<NonNull<sys::ibv_dm>>,
    device: Device,
}

// SAFETY: verbs may be called on device memory from any thread.
unsafe impl Send for OnDevice {}
// SAFETY: the pointer is used under its lock.
unsafe impl Sync for OnDevice {}

impl OnDevice {
    fn with_raw<R>(&self, action: impl FnOnce(*mut sys::ibv_dm) -> R) -> R {
        action(
            self.raw
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .as_ptr(),
        )
    }
}

impl Drop for OnDevice {
    fn drop(&mut self) {
        // SAFETY: the memory is live, and its regions are gone.
        let freed = self.with_raw(|raw| unsafe { sys::ibv_free_dm(raw) });
        self.device.context().destroyed("ibv_free_dm", Ok(freed));
    }
}

impl DeviceBuffer {
    /// Registers a range of this process's address space, such as GPU memory through peer memory.
    /// `owner` is dropped once the device has let go of the range.
    ///
    /// # Safety
    /// The range must stay mapped and writable until `owner` is dropped. No Rust reference to its
    /// bytes may exist while a request or a grant that could change them is unfinished.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] if `length` is 0, [`Error::Unsupported`] for an option that the
    /// device lacks, and [`Error::LockedMemory`] or [`Error::Verb`] if the range cannot be
    /// registered. `owner` is dropped.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn from_raw_range(
        domain: &ProtectionDomain,
        start: *mut u8,
        length: usize,
        options: MemoryOptions,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let backing = Backing::Range {
            start: start.expose_provenance(),
            _owner: Box::new(owner),
        };
        Self::new(domain, backing, length, options.local_access(domain)?)
    }

    /// Registers `length` bytes at `offset` in a dma-buf. The descriptor is duplicated.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] if the range is empty or overflows, [`Error::Unsupported`] if the
    /// device takes no dma-buf, [`Error::Verb`] if it refuses this one, and [`Error::Io`] if no
    /// descriptor is left.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn from_dma_buf(
        domain: &ProtectionDomain,
        descriptor: impl AsFd,
        offset: u64,
        length: usize,
    ) -> Result<Self> {
        Self::from_dma_buf_with(domain, descriptor, offset, length, MemoryOptions::empty())
    }

    /// Like [`from_dma_buf`](Self::from_dma_buf). A GPU often needs
    /// [relaxed ordering](MemoryOptions::RELAXED_ORDERING) for its full bandwidth, and its grants
    /// then have it too.
    ///
    /// # Errors
    /// The same, and [`Error::Unsupported`] for paging on demand.
    pub fn from_dma_buf_with(
        domain: &ProtectionDomain,
        descriptor: impl AsFd,
        offset: u64,
        length: usize,
        options: MemoryOptions,
    ) -> Result<Self> {
        if options.contains(MemoryOptions::ON_DEMAND) {
            return Err(domain
                .context()
                .unsupported("on-demand paging of a dma-buf"));
        }
        if offset.checked_add(length as u64).is_none() {
            return Err(Error::InvalidInput(format!(
                "no dma-buf has {length} bytes at offset {offset}"
            )));
        }
        let descriptor = descriptor
            .as_fd()
            .try_clone_to_owned()
            .map_err(|cause| Error::io("duplicate the dma-buf's descriptor", cause))?;
        Self::new(
            domain,
            Backing::DmaBuf {
                descriptor,
                offset,
                _owner: Box::new(()),
            },
            length,
            sys::IBV_ACCESS_LOCAL_WRITE | options.intersection(MemoryOptions::all()).bits(),
        )
    }

    /// Allocates zeroed memory on the RDMA device itself, which has little of it.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the device has no memory of its own, and [`Error::Verb`] if it
    /// cannot give `length` bytes.
    #[doc(alias = "ibv_alloc_dm")]
    pub fn on_device(domain: &ProtectionDomain, length: usize) -> Result<Self> {
        let (device, context) = (domain.device(), domain.context());
        if device.limits().device_memory == 0 {
            return Err(context.unsupported("device memory"));
        }
        let mut attributes = sys::ibv_alloc_dm_attr {
            length,
            log_align_req: 3,
            comp_mask: 0,
        };
        // SAFETY: the context is open.
        let raw = context.created(
            "ibv_alloc_dm",
            Ok(unsafe { sys::ibv_alloc_dm(context.as_raw(), &mut attributes) }),
        )?;
        let backing = Backing::OnDevice(OnDevice {
            raw: raw.into(),
            device: device.clone(),
        });
        let buffer = Self::new(domain, backing, length, sys::IBV_ACCESS_LOCAL_WRITE)?;
        buffer.copy_in(0, &vec![0; length]).map(|()| buffer)
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A share of part of it, if `range` lies within it.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        super::subrange(&self.range, range).map(|range| Self {
            region: self.region.clone(),
            range,
        })
    }

    /// Attaches `guard`, which is dropped after the result and every share made from it. That is
    /// how an allocator learns that no request or grant uses a part any more.
    pub fn guarded_by(self, guard: impl Any + Send + Sync) -> Self {
        let region = DeviceRegion {
            keys: self.region.keys.clone(),
            address: self.region.address,
            backing: self.region.backing.clone(),
            _guards: Some((self.region, Box::new(guard))),
        };
        Self {
            region: Arc::new(region),
            range: self.range,
        }
    }

    /// What requests call its first byte: a pointer's value for a raw range, an offset for a
    /// dma-buf or the RDMA device's memory.
    pub fn address(&self) -> u64 {
        self.region.address + self.range.start as u64
    }

    /// The domain whose queue pairs can use it.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.region.keys.domain
    }

    /// Copies into memory made by [`on_device`](Self::on_device). Some devices take only offsets
    /// and lengths that are multiples of 4.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] if the range lies outside the buffer, or the memory is of another
    /// kind, and nothing is copied. [`Error::Verb`] if the device refuses.
    #[doc(alias = "ibv_memcpy_to_dm")]
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<()> {
        // SAFETY: `copy` passes live memory and an offset that leaves room for the bytes.
        self.copy(
            "ibv_memcpy_to_dm",
            offset,
            source.len(),
            |raw, offset| unsafe {
                sys::ibv_memcpy_to_dm(raw, offset, source.as_ptr().cast(), source.len())
            },
        )
    }

    /// Copies out of memory made by [`on_device`](Self::on_device).
    ///
    /// # Errors
    /// Those of [`copy_in`](Self::copy_in).
    #[doc(alias = "ibv_memcpy_from_dm")]
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        // SAFETY: `copy` passes live memory and an offset that leaves room for the bytes.
        self.copy(
            "ibv_memcpy_from_dm",
            offset,
            target.len(),
            |raw, offset| unsafe {
                sys::ibv_memcpy_from_dm(target.as_mut_ptr().cast(), raw, offset, target.len())
            },
        )
    }

    /// The raw region that it is part of, valid while the buffer lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.region.keys.lend_raw()
    }

    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.region.keys.local
    }

    pub(super) fn keys(&self) -> &Keys {
        &self.region.keys
    }

    /// Registers exactly these bytes once more, and tells what requests call the first.
    ///
    /// # Safety
    /// This buffer must live until the registration is deregistered.
    pub(super) unsafe fn register_again(
        &self,
        access: sys::ibv_access_flags,
    ) -> Result<(Registration, u64)> {
        let backing = self.region.backing.owner().ok_or(Error::Quarantined)?;
        // SAFETY: the range is within the backing, which the caller keeps.
        unsafe { backing.register(&self.region.keys.domain, self.range.clone(), access) }
    }

    /// Keeps `memory` until the device has let go of `registration`.
    pub(super) fn sink(
        registration: Registration,
        address: u64,
        len: usize,
        memory: Memory,
    ) -> Self {
        Self::of(registration, address, len, Backing::Sink(memory.into()))
    }

    /// The memory of a [sink](Self::sink), unless the device will not let go; or else itself.
    pub(super) fn release_sink(self) -> Option<Memory> {
        if !matches!(self.region.backing.owner(), Some(Backing::Sink(_))) {
            return Some(self.into());
        }
        match Arc::into_inner(Arc::into_inner(self.region)?.backing)?.release()? {
            Backing::Sink(memory) => Some(*memory),
            _ => None,
        }
    }

    fn new(
        domain: &ProtectionDomain,
        backing: Backing,
        length: usize,
        access: sys::ibv_access_flags,
    ) -> Result<Self> {
        if length == 0 {
            return Err(Error::InvalidInput(
                "empty memory cannot be registered".into(),
            ));
        }
        // SAFETY: `Registered` keeps the backing until the device has let go.
        let (registration, address) = unsafe { backing.register(domain, 0..length, access) }?;
        Ok(Self::of(registration, address, length, backing))
    }

    fn of(registration: Registration, address: u64, length: usize, backing: Backing) -> Self {
        let region = DeviceRegion {
            keys: registration.keys().clone(),
            address,
            backing: Arc::new(Registered::new(registration, backing)),
            _guards: None,
        };
        Self {
            region: Arc::new(region),
            range: 0..length,
        }
    }

    fn copy(
        &self,
        verb: &'static str,
        offset: usize,
        length: usize,
        copy: impl FnOnce(*mut sys::ibv_dm, u64) -> i32,
    ) -> Result<()> {
        let Some(Backing::OnDevice(memory)) = self.region.backing.owner() else {
            return Err(Error::InvalidInput(
                "only memory made by `on_device` can be copied through the RDMA device".into(),
            ));
        };
        let range = offset
            .checked_add(length)
            .and_then(|end| super::subrange(&self.range, offset..end));
        let range = range.ok_or_else(|| {
            Error::InvalidInput(format!(
                "{length} bytes at offset {offset} lie outside a buffer of {}",
                self.len()
            ))
        })?;
        memory.device.context().check(
            verb,
            Ok(memory.with_raw(|raw| copy(raw, range.start as u64))),
        )
    }
}

impl Backing {
    /// # Safety
    /// The range must lie within the backing, which must live until it is deregistered.
    unsafe fn register(
        &self,
        domain: &ProtectionDomain,
        range: Range<usize>,
        access: sys::ibv_access_flags,
    ) -> Result<(Registration, u64)> {
        let (verbs, length) = (domain.context().verbs(), range.len());
        // SAFETY: the domain is live, and the caller vouches for the range.
        unsafe {
            match self {
                Self::Range { start, .. } => {
                    let start = std::ptr::with_exposed_provenance_mut::<u8>(start + range.start);
                    Ok((
                        Registration::of_range(domain, start, length, access)?,
                        start.addr() as u64,
                    ))
                }
                Self::Host(buffer) => {
                    let start: *mut u8 = buffer.start().add(range.start);
                    let registration = Registration::of_range(domain, start, length, access)?;
                    Ok((registration, start.expose_provenance() as u64))
                }
                Self::DmaBuf {
                    descriptor, offset, ..
                } => {
                    // The address must agree with the offset within a page, so it is the offset.
                    let offset = offset + range.start as u64;
                    let registered = verbs.ibv_reg_dmabuf_mr(
                        domain.as_raw(),
                        offset,
                        length,
                        offset,
                        descriptor.as_raw_fd(),
                        access as i32,
                    );
                    Ok((
                        Registration::from_result(domain, "ibv_reg_dmabuf_mr", registered, access)?,
                        offset,
                    ))
                }
                Self::Sink(_) => Err(Error::Quarantined),
                Self::OnDevice(memory) => memory.with_raw(|raw| {
                    let access = access | sys::IBV_ACCESS_ZERO_BASED;
                    let registered = sys::ibv_reg_dm_mr(
                        domain.as_raw(),
                        raw,
                        range.start as u64,
                        length,
                        access,
                    );
                    Ok((
                        Registration::from_result(domain, "ibv_reg_dm_mr", Ok(registered), access)?,
                        0,
                    ))
                }),
            }
        }
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer")
            .field("len", &self.len())
            .finish()
    }
}
