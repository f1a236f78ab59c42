//! A pool in a GPU's memory, and the best path from it to each device.

use std::sync::Arc;
use std::task::Waker;

use rdma_core::conn::{Location, Pending};
use rdma_core::cuda::{Gpu, GpuBuffer, GpuPath, MAX_SPANS, Pinned, Span};
use rdma_core::{DeviceBuffer, MemoryOptions, ProtectionDomain, Rights, ledger};

use super::ring::{Copier, Ring, Slot, Slots};
use super::{Place, PoolMemory, Region, Registration};
use crate::itinerary::{CHUNK_BYTES, CHUNK_PIECES, Spot};
use crate::{Error, Result};

const _: () = assert!(CHUNK_PIECES <= MAX_SPANS, "a chunk is one launch");

/// Each half of a ring takes this part of the locked-memory limit, within these numbers of slots.
const LIMIT_SHARE: usize = 8;
const FEWEST_SLOTS: usize = 2;
const MOST_SLOTS: usize = 16;

#[derive(Debug)]
struct Staging {
    regions: Vec<GpuBuffer>,
    pinned: Pinned,
    length: usize,
}

impl Region {
    pub(crate) fn on_gpu(buffer: GpuBuffer) -> Self {
        let length: usize = buffer.len();
        Self(Place::Gpu(buffer), length)
    }
}

/// The regions, if they are a GPU's.
pub(super) fn buffers_of(regions: &[Region]) -> Result<Option<Vec<GpuBuffer>>> {
    let buffers: Vec<GpuBuffer> =
        Vec::from_iter(regions.iter().filter_map(|region| match &region.0 {
            Place::Gpu(buffer) => Some(buffer.clone()),
            _ => None,
        }));
    match buffers.first().map(GpuBuffer::gpu) {
        None => Ok(None),
        Some(gpu)
            if buffers.len() == regions.len() && buffers.iter().all(|it| it.gpu().is(gpu)) =>
        {
            Ok(Some(buffers))
        }
        Some(_) => Err(Error::invalid(
            "a pool with a region on a GPU must have them all on that GPU",
        )),
    }
}

impl PoolMemory {
    /// Each device that it has met, with its path.
    pub(crate) fn gpu_paths(&self) -> Vec<(rdma_core::Device, GpuPath)> {
        let known = self.known();
        Vec::from_iter(
            known
                .iter()
                .filter_map(|it| Some((it.domain.device().clone(), it.gpu_path?))),
        )
    }

    pub(super) fn register_gpu(
        &self,
        regions: Vec<GpuBuffer>,
        registration: &mut Registration,
        ring: Option<&Ring>,
    ) -> Result<()> {
        let (domain, access): (ProtectionDomain, (Rights, MemoryOptions)) =
            (registration.domain.clone(), (self.rights, self.options));
        let direct = regions
            .iter()
            .map(|region| region.open_to_peers(&domain, access));
        let error: rdma_core::Error = match direct.collect::<rdma_core::Result<Vec<_>>>() {
            Err(error) => error,
            Ok(opened) => {
                for (buffer, remote, path) in opened {
                    registration.add(buffer, remote);
                    registration.gpu_path = Some(path);
                }
                // Only a read of the GPU's own memory shows that earlier writes have reached it.
                let byte: GpuBuffer = regions[0].gpu().allocate(1)?;
                let (buffer, remote, _) =
                    byte.open_to_peers(&domain, (Rights::READ, MemoryOptions::empty()))?;
                registration.probe = Some((buffer, (remote.address, remote.key)));
                return Ok(());
            }
        };
        rdma_core::report!(info, device = %domain.device(), %error, "a GPU's pool is staged through host memory");
        let ring: Ring = ring.cloned().map_or_else(|| self.new_ring(regions), Ok)?;
        let (start, length): (usize, usize) = ring.copier.ring();
        let place: (Location<'_>, usize) = (Location::Address(start), length);
        // SAFETY: the clone keeps the ring, to which no reference ever exists.
        let (buffer, remote) =
            unsafe { DeviceBuffer::open_to_peers(&domain, place, access, ring.copier.clone()) }?;
        registration.add(buffer, remote);
        (registration.ring, registration.gpu_path) = (Some(ring), Some(GpuPath::Staged));
        Ok(())
    }

    fn new_ring(&self, regions: Vec<GpuBuffer>) -> Result<Ring> {
        let own: usize =
            (ledger::read_limit() / LIMIT_SHARE / CHUNK_BYTES).clamp(FEWEST_SLOTS, MOST_SLOTS);
        let all: usize = if self.rights.is_empty() { own } else { 2 * own };
        let staging: Arc<Staging> = Arc::new(Staging {
            pinned: Pinned::new(regions[0].gpu(), all * CHUNK_BYTES)?,
            length: all * CHUNK_BYTES,
            regions,
        });
        Ok(Ring {
            copier: staging,
            own: Slots::new(0..own),
            served: Slots::new(own..all),
        })
    }
}

impl Copier for Staging {
    fn ring(&self) -> (usize, usize) {
        (self.pinned.address(), self.length)
    }

    fn copy(
        self: Arc<Self>,
        pieces: &[(Spot, usize)],
        slot: &Slot,
        is_into_slot: bool,
        waker: Waker,
    ) -> Pending {
        let mut staged: u64 = self.pinned.address() as u64 + slot.offset;
        let spans = pieces.iter().map(|&(Spot { region, offset }, length)| {
            let (in_pool, in_slot): (u64, u64) = (self.regions[region].address() + offset, staged);
            staged += length as u64;
            let [source, target] = if is_into_slot {
                [in_pool, in_slot]
            } else {
                [in_slot, in_pool]
            };
            Span {
                target,
                source,
                length: length as u64,
            }
        });
        let (spans, gpu): (Vec<Span>, Gpu) = (spans.collect(), self.regions[0].gpu().clone());
        // SAFETY: the spans lie in the regions and in the ring, which `self` keeps, and neither lends a reference.
        unsafe { gpu.copy(spans, self, waker) }
    }
}
