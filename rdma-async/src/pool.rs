//! A pool that many peers share.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rdma_core::{MemoryOptions, Rights};

use crate::itinerary::{Layout, MAX_REGIONS};
use crate::pool_memory::{PoolMemory, PoolSettings, Region};
use crate::{Error, Node, PoolSlice, PoolSliceMut, Result};

/// Long-lived memory whose pages move to and from [peers](crate::Peer), such as a KV cache. Clones
/// share it.
///
/// It has one or more regions, and offsets count through all of them, end to end. It is registered once
/// for each device, and its keys work only for the peers that it is [shared](crate::Peer::share) with.
#[derive(Clone)]
pub struct SharedPool(Arc<Inner>);

struct Inner {
    node: Node,
    memory: Arc<PoolMemory>,
}

/// Describes a [`SharedPool`]. Its regions follow each other in the order of the calls.
#[derive(Debug)]
#[must_use]
pub struct SharedPoolBuilder {
    parts: Vec<Part>,
    settings: PoolSettings,
}

#[derive(Debug)]
enum Part {
    Zeroed { count: usize, length: usize },
    Given(Region),
}

impl SharedPool {
    /// Starts from no regions, and no rights for peers.
    pub fn builder() -> SharedPoolBuilder {
        SharedPoolBuilder {
            parts: Vec::new(),
            settings: PoolSettings {
                rights: Rights::empty(),
                options: MemoryOptions::empty(),
                numa_node: None,
            },
        }
    }

    /// The length of each region in bytes.
    pub fn regions(&self) -> Vec<u64> {
        self.0.memory.layout.lengths()
    }

    /// Lends the bytes of `range`, which must lie in one region.
    ///
    /// # Errors
    /// Invalid input if peers can write the pool, it has not allocated the region itself, the range is out
    /// of bounds, or an exclusive slice or an unfinished read has any of the bytes.
    pub fn slice(&self, range: Range<usize>) -> Result<PoolSlice<'_>> {
        self.0.memory.slice(range)
    }

    /// Like [`slice`](Self::slice), to change them.
    ///
    /// # Errors
    /// The same, or any other slice has some of the bytes.
    pub fn slice_mut(&self, range: Range<usize>) -> Result<PoolSliceMut<'_>> {
        self.0.memory.slice_mut(range)
    }

    /// Copies the bytes at `offset` out. A concurrent write by a peer may show in part.
    ///
    /// # Errors
    /// Those of [`slice`](Self::slice), but it works across regions and where peers can write.
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        self.0.memory.copy_out(offset, target)
    }

    /// Copies `source` in at `offset`. A concurrent read by a peer may see part of it.
    ///
    /// # Errors
    /// Those of [`slice_mut`](Self::slice_mut), with the same exceptions. Nothing is copied.
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<()> {
        self.0.memory.copy_in(offset, source)
    }

    /// For a pool on a GPU: each device that it is registered on so far, and the path that it takes there.
    #[cfg(feature = "cuda")]
    pub fn gpu_paths(&self) -> Vec<(rdma_core::Device, rdma_core::cuda::GpuPath)> {
        self.0.memory.gpu_paths()
    }

    pub(crate) fn memory_for(&self, node: &Node) -> Result<&Arc<PoolMemory>> {
        (self.0.node.is(node).then_some(&self.0.memory))
            .ok_or_else(|| Error::invalid("the pool was built for another node"))
    }
}

impl SharedPoolBuilder {
    /// What the peers that it is shared with may do: [`Rights::READ`], [`Rights::WRITE`] or both. This
    /// side's own transfers need none.
    pub fn rights(mut self, rights: Rights) -> Self {
        self.settings.rights = rights;
        self
    }

    /// Adds `count` regions of `length` zeroed bytes each, in host memory.
    pub fn regions(mut self, count: usize, length: usize) -> Self {
        self.parts.push(Part::Zeroed { count, length });
        self
    }

    /// Adds a region of `length` bytes at `offset` in a dma-buf, such as a GPU's.
    pub fn dma_buf(mut self, descriptor: OwnedFd, offset: u64, length: usize) -> Self {
        (self.parts).push(Part::Given(Region::dma_buf(descriptor, offset, length)));
        self
    }

    /// Adds a region in a GPU's memory. All of the pool must then be on that GPU, whose NUMA node it takes.
    /// It goes to each device by the [best path](SharedPool::gpu_paths) that works.
    #[cfg(feature = "cuda")]
    pub fn gpu(mut self, buffer: rdma_core::cuda::GpuBuffer) -> Self {
        self.parts.push(Part::Given(Region::on_gpu(buffer)));
        self
    }

    /// Adds a region that something else owns, such as a framework's tensor in host memory.
    /// The pool never looks at its bytes. `owner` is dropped once every device has let go.
    ///
    /// # Safety
    /// The range must stay mapped and writable until `owner` is dropped. No Rust reference to its bytes may
    /// exist while a read into them is unfinished, or while a peer can write the pool.
    #[allow(unsafe_code, reason = "takes raw memory")]
    pub unsafe fn adopt(
        mut self,
        start: *mut u8,
        length: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        // SAFETY: the caller vouches for it.
        let region: Region = unsafe { Region::adopted(start, length, Arc::new(owner)) };
        self.parts.push(Part::Given(region));
        self
    }

    /// The NUMA node that the memory is on, or is to be allocated on. Transfers then keep to the rails
    /// there, for as long as one of those is up.
    pub fn numa_node(mut self, node: u32) -> Self {
        self.settings.numa_node = Some(node);
        self
    }

    /// How it is registered.
    pub fn options(mut self, options: MemoryOptions) -> Self {
        self.settings.options = options;
        self
    }

    /// Allocates it, and registers it on the devices of `node`, with whose peers it then works.
    ///
    /// # Errors
    /// Invalid input for an empty region, fewer than 1 or more than 4,096 of them, or the right to atomics.
    /// [`Error::Core`] if it cannot be mapped or registered, as above the locked-memory limit, against which
    /// each device counts it.
    pub fn build(self, node: &Node) -> Result<SharedPool> {
        if !Rights::READ_WRITE.contains(self.settings.rights) {
            return Err(Error::invalid(
                "a pool can be shared for reading and writing only",
            ));
        }
        let lengths = self.parts.iter().flat_map(|part| match part {
            Part::Zeroed { count, length } => std::iter::repeat_n(*length as u64, *count),
            Part::Given(region) => std::iter::repeat_n(region.len() as u64, 1),
        });
        Layout::new(&Vec::from_iter(lengths.take(MAX_REGIONS + 1)))?;
        let (mut regions, mut total): (Vec<Region>, usize) = (Vec::new(), 0);
        for part in self.parts {
            match part {
                Part::Given(region) => regions.push(region),
                Part::Zeroed { count, length } => {
                    total += count * length;
                    for _ in 0..count {
                        regions.push(Region::zeroed(length, total, self.settings.numa_node)?);
                    }
                }
            }
        }
        let memory: Arc<PoolMemory> = Arc::new(PoolMemory::new(regions, self.settings)?);
        for device in node.working_devices() {
            memory.on(&device)?;
        }
        let node: Node = node.clone();
        Ok(SharedPool(Arc::new(Inner { node, memory })))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        (self.node.shared()).on_drop(|engine| engine.forget_pool(self.memory.id));
    }
}

impl fmt::Debug for SharedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedPool")
            .field("bytes", &self.0.memory.layout.len())
            .field("rights", &self.0.memory.rights())
            .finish()
    }
}
