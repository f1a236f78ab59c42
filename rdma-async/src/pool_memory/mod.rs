//! The memory of a shared pool, and its registrations.
//!
//! On each device a pool has a protection domain to itself. So its keys work only on queue pairs
//! that were made for it, with or without memory windows.

#![allow(unsafe_code, reason = "registers and lends raw memory")]

#[cfg(feature = "cuda")]
mod gpu;
#[cfg(all(test, feature = "tokio"))]
pub(crate) mod imitation;
mod loans;
mod ring;
mod views;

use std::any::Any;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use rdma_core::conn::Location;
use rdma_core::{
    Device, DeviceBuffer, MemoryOptions, ProtectionDomain, RemoteRegion, Rights, ledger,
};

pub(crate) use loans::{Loan, Loans};
pub(crate) use ring::{Ring, Slot, Slots};
pub use views::{PoolSlice, PoolSliceMut};

use crate::Result;
use crate::itinerary::Layout;
use crate::wire::RegionKey;

type Owner = Arc<dyn Any + Send + Sync>;

static POOLS: AtomicU64 = AtomicU64::new(0);

/// With its length. Its constructors vouch for its addresses, which are exposed.
#[derive(Debug)]
pub(crate) struct Region(Place, usize);

#[derive(Debug)]
enum Place {
    Own(usize, Owner),
    Adopted(usize, Owner),
    DmaBuf(OwnedFd, u64),
    #[cfg(feature = "cuda")]
    Gpu(rdma_core::cuda::GpuBuffer),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolSettings {
    pub(crate) rights: Rights,
    pub(crate) options: MemoryOptions,
    pub(crate) numa_node: Option<u32>,
}

#[derive(Debug)]
pub(crate) struct PoolMemory {
    pub(crate) id: u64,
    pub(crate) layout: Layout,
    pub(crate) loans: Loans,
    rights: Rights,
    options: MemoryOptions,
    numa_node: Option<u32>,
    regions: Vec<Region>,
    registrations: Mutex<Vec<Arc<Registration>>>,
}

/// A pool on one device.
#[derive(Debug)]
pub(crate) struct Registration {
    pub(crate) domain: ProtectionDomain,
    pub(crate) keys: Vec<RegionKey>,
    pub(crate) is_near: bool,
    /// Set if the device reaches only this, which is then its one region.
    pub(crate) ring: Option<Ring>,
    /// The byte that confirms writes, if that cannot be one of host memory.
    pub(crate) probe: Option<(DeviceBuffer, RegionKey)>,
    #[cfg(feature = "cuda")]
    gpu_path: Option<rdma_core::cuda::GpuPath>,
    buffers: Vec<DeviceBuffer>,
}

impl Region {
    pub(crate) fn zeroed(length: usize, total: usize, numa_node: Option<u32>) -> Result<Self> {
        let mut mapping = rdma_mempool::map_zeroed(length, total, numa_node)?;
        let start: usize = mapping.as_mut().as_mut_ptr().expose_provenance();
        Ok(Self(Place::Own(start, Arc::new(mapping)), length))
    }

    /// # Safety
    /// That of [`SharedPoolBuilder::adopt`](crate::SharedPoolBuilder::adopt).
    pub(crate) unsafe fn adopted(start: *mut u8, length: usize, owner: Owner) -> Self {
        Self(Place::Adopted(start.expose_provenance(), owner), length)
    }

    pub(crate) fn dma_buf(descriptor: OwnedFd, offset: u64, length: usize) -> Self {
        Self(Place::DmaBuf(descriptor, offset), length)
    }

    pub(crate) fn len(&self) -> usize {
        self.1
    }
}

impl PoolMemory {
    pub(crate) fn new(regions: Vec<Region>, settings: PoolSettings) -> Result<Self> {
        let numa_node: Option<u32> = settings.numa_node;
        #[cfg(feature = "cuda")]
        let numa_node: Option<u32> =
            numa_node.or(gpu::buffers_of(&regions)?.and_then(|all| all[0].gpu().numa_node()));
        Ok(Self {
            id: POOLS.fetch_add(1, Ordering::Relaxed),
            layout: Layout::new(&Vec::from_iter(regions.iter().map(|it| it.1 as u64)))?,
            loans: Loans::new(),
            rights: settings.rights,
            options: settings.options,
            numa_node,
            regions,
            registrations: Mutex::default(),
        })
    }

    pub(crate) fn rights(&self) -> Rights {
        self.rights
    }

    pub(crate) fn is_near(&self, device: &Device) -> bool {
        self.numa_node.is_some() && self.numa_node == device.attributes().numa_node
    }

    /// The first call for a device registers it, which can take seconds.
    pub(crate) fn on(&self, device: &Device) -> Result<Arc<Registration>> {
        let mut known = self.known();
        if let Some(registration) = known.iter().find(|it| it.domain.device().is(device)) {
            return Ok(registration.clone());
        }
        let mut registration: Registration = Registration {
            domain: ProtectionDomain::new(device)?,
            keys: Vec::new(),
            is_near: self.is_near(device),
            ring: None,
            probe: None,
            #[cfg(feature = "cuda")]
            gpu_path: None,
            buffers: Vec::new(),
        };
        ledger::on_behalf_of("shared pools", || {
            #[cfg(feature = "cuda")]
            if let Some(regions) = gpu::buffers_of(&self.regions)? {
                return self.register_gpu(
                    regions,
                    &mut registration,
                    known.iter().find_map(|it| it.ring.as_ref()),
                );
            }
            self.register(&mut registration)
        })?;
        let registration: Arc<Registration> = Arc::new(registration);
        known.push(registration.clone());
        Ok(registration)
    }

    fn known(&self) -> MutexGuard<'_, Vec<Arc<Registration>>> {
        let mut known = self.loans.origin().lock(&self.registrations);
        known.retain(|it| !it.domain.device().has_failed());
        known
    }

    fn register(&self, registration: &mut Registration) -> Result<()> {
        for Region(place, length) in &self.regions {
            let (location, owner): (Location<'_>, Option<Owner>) = match place {
                Place::Own(start, owner) | Place::Adopted(start, owner) => {
                    (Location::Address(*start), Some(owner.clone()))
                }
                Place::DmaBuf(descriptor, offset) => {
                    (Location::DmaBuf(descriptor.as_fd(), *offset), None)
                }
                #[cfg(feature = "cuda")]
                Place::Gpu(_) => continue,
            };
            let access: (Rights, MemoryOptions) = (self.rights, self.options);
            // SAFETY: the owner keeps the range mapped. A pool that peers can write lends no reference,
            // and a read's requests hold a loan that keeps references away.
            let (buffer, remote) = unsafe {
                DeviceBuffer::open_to_peers(
                    &registration.domain,
                    (location, *length),
                    access,
                    owner,
                )
            }?;
            registration.add(buffer, remote);
        }
        Ok(())
    }
}

impl Registration {
    fn add(&mut self, buffer: DeviceBuffer, remote: RemoteRegion) {
        self.buffers.push(buffer);
        self.keys.push((remote.address, remote.key));
    }

    /// A region for requests. Those that fill it must give their loan, which then lasts until the
    /// device has let go of the last of them.
    pub(crate) fn region(&self, index: usize, fill: Option<&Arc<Loan>>) -> DeviceBuffer {
        let buffer: DeviceBuffer = self.buffers[index].clone();
        match fill {
            Some(loan) => buffer.guarded_by(loan.clone()),
            None => buffer,
        }
    }
}
