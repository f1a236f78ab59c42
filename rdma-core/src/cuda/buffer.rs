//! A range of a GPU's memory, and its way to an RDMA device.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::sys;

use super::context::{check, find_call};
use super::{Gpu, GpuPath, Owner};
use crate::error::invalid;
use crate::memory::Location;
use crate::{DeviceBuffer, MemoryOptions, ProtectionDomain, RemoteRegion, Result, Rights};

/// An RDMA device maps a GPU's memory in pages of this size.
const GPU_PAGE: usize = 64 << 10;

/// `cuMemGetHandleForAddressRange`. The bindings lack it where they are built beside a toolkit before 11.7.
type Export = unsafe extern "C" fn(*mut c_int, u64, usize, c_int, u64) -> sys::CUresult;
const AS_DMA_BUF: c_int = 1;

/// Memory of a [`Gpu`]. Clones and slices share it, and nothing orders two uses of the same bytes.
#[derive(Clone, Debug)]
pub struct GpuBuffer {
    allocation: Arc<Allocation>,
    range: Range<usize>,
}

#[derive(Debug)]
struct Allocation {
    gpu: Gpu,
    start: u64,
    /// `None` if it is ours to free.
    owner: Option<Owner>,
}

impl GpuBuffer {
    pub(super) fn allocate(gpu: &Gpu, length: usize) -> Result<Self> {
        let rounded: usize = (length
            .checked_next_multiple_of(GPU_PAGE)
            .filter(|&it| it > 0))
        .ok_or_else(|| invalid!("a GPU cannot allocate {length} bytes"))?;
        let (action, mut start): (String, u64) = (format!("allocate {length} bytes on the GPU"), 0);
        // SAFETY: the pointer has room for the result.
        let allocate = || check(&action, unsafe { sys::cuMemAlloc_v2(&mut start, rounded) });
        gpu.context.enter(allocate)?;
        let buffer: Self = Self {
            allocation: Arc::new(Allocation {
                gpu: gpu.clone(),
                start,
                owner: None,
            }),
            range: 0..length,
        };
        // SAFETY: the range was just allocated.
        let zero =
            |stream: sys::CUstream| unsafe { sys::cuMemsetD8Async(start, 0, rounded, stream) };
        gpu.context.run(&action, zero).map(|()| buffer)
    }

    pub(super) fn adopted(gpu: &Gpu, start: u64, length: usize, owner: Owner) -> Self {
        Self {
            allocation: Arc::new(Allocation {
                gpu: gpu.clone(),
                start,
                owner: Some(owner),
            }),
            range: 0..length,
        }
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The `CUdeviceptr` of its first byte, for your own kernels.
    pub fn address(&self) -> u64 {
        self.allocation.start + self.range.start as u64
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> &Gpu {
        &self.allocation.gpu
    }

    /// A share of part of it, if `range` lies within it.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        Some(Self {
            allocation: self.allocation.clone(),
            range: crate::memory::subrange(&self.range, range)?,
        })
    }

    /// Copies `source` in at `offset`, and blocks until kernels can see it.
    ///
    /// # Errors
    /// Invalid input if the range is out of bounds, and [`Error::Io`](crate::Error::Io) if the driver fails.
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<()> {
        let target: u64 = self.address_of(offset, source.len())?;
        // SAFETY: the target is in bounds, and `run` waits until the source has been read.
        let copy = |stream| unsafe {
            sys::cuMemcpyHtoDAsync_v2(target, source.as_ptr().cast(), source.len(), stream)
        };
        self.gpu().context.run("copy to the GPU", copy)
    }

    /// Copies the bytes at `offset` out, and blocks until that is done. It waits for no kernel.
    ///
    /// # Errors
    /// Those of [`copy_in`](Self::copy_in).
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let source: u64 = self.address_of(offset, target.len())?;
        // SAFETY: the source is in bounds, and `run` waits until the target has been written.
        let copy = |stream| unsafe {
            sys::cuMemcpyDtoHAsync_v2(target.as_mut_ptr().cast(), source, target.len(), stream)
        };
        self.gpu().context.run("copy from the GPU", copy)
    }

    /// Registers it by the best path on which the device reaches it directly, for a connection's reads,
    /// writes and offers or for plain verbs.
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported) or the device's refusal if there is none, as on `soft0`.
    pub fn register(&self, domain: &ProtectionDomain) -> Result<(DeviceBuffer, GpuPath)> {
        let access: (Rights, MemoryOptions) = (Rights::empty(), MemoryOptions::empty());
        self.open_to_peers(domain, access)
            .map(|(buffer, _, path)| (buffer, path))
    }

    /// The same, with rights for the peers of the whole domain.
    #[doc(hidden)]
    pub fn open_to_peers(
        &self,
        domain: &ProtectionDomain,
        (rights, options): (Rights, MemoryOptions),
    ) -> Result<(DeviceBuffer, RemoteRegion, GpuPath)> {
        // On demand, a dma-buf is refused, and any address is taken only to fault in a transfer.
        let access: (Rights, MemoryOptions) = (rights, options - MemoryOptions::ON_DEMAND);
        let open = |location: Location<'_>, path: GpuPath| {
            // SAFETY: the clone keeps the memory, to which no Rust reference can exist.
            unsafe {
                DeviceBuffer::open_to_peers(domain, (location, self.len()), access, self.clone())
            }
            .map(|(buffer, remote)| (buffer, remote, path))
        };
        // `soft0` would read the memory with the CPU. It takes a dma-buf only where it imitates a card.
        let (is_software, is_card) = (
            domain.device().is_software(),
            domain.device().limits().pins_queues,
        );
        let unsupported = || domain.context().unsupported("GPU memory");
        if is_software && !is_card {
            return Err(unsupported());
        }
        let exported: Result<(OwnedFd, u64)> = self.gpu().context.enter(|| self.export());
        match exported.and_then(|(file, offset)| {
            open(Location::DmaBuf(file.as_fd(), offset), GpuPath::DmaBuf)
        }) {
            Err(_) if is_software => Err(unsupported()),
            Err(error) => {
                crate::report!(debug, %error, "GPU memory cannot be registered as a dma-buf");
                open(
                    Location::Address(self.address() as usize),
                    GpuPath::PeerMemory,
                )
            }
            opened => opened,
        }
    }

    /// Gives a dma-buf of its whole pages, and its offset there. Its context must be current.
    fn export(&self) -> Result<(OwnedFd, u64)> {
        let page: u64 = rustix::param::page_size() as u64;
        let (offset, mut file): (u64, c_int) = (self.address() % page, -1);
        let length: usize = (offset + self.len() as u64).next_multiple_of(page) as usize;
        // SAFETY: the driver is loaded, and checks the range. The attribute is 4 bytes long, and so is the
        // handle, which is a new descriptor.
        unsafe {
            // Both direct paths need the driver's own copies to have ended when they return. Memory that
            // refuses the attribute is synchronous as it is, or cannot be registered.
            let synchronous = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
            sys::cuPointerSetAttribute(
                std::ptr::from_ref(&1u32).cast(),
                synchronous,
                self.address(),
            );
            let export: Export = find_call("cuMemGetHandleForAddressRange")
                .ok_or_else(|| invalid!("the CUDA driver is too old to export a dma-buf"))?;
            let exported: sys::CUresult =
                export(&mut file, self.address() - offset, length, AS_DMA_BUF, 0);
            check("export a dma-buf", exported).map(|()| (OwnedFd::from_raw_fd(file), offset))
        }
    }

    fn address_of(&self, offset: usize, length: usize) -> Result<u64> {
        let part: Option<Self> = offset
            .checked_add(length)
            .and_then(|end| self.slice(offset..end));
        part.map(|part| part.address()).ok_or_else(|| {
            invalid!(
                "{length} bytes at offset {offset} lie outside a GPU buffer of {}",
                self.len()
            )
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: we have allocated it, and every use holds a share.
            let _leaks = (self.gpu.context)
                .enter(|| check("free GPU memory", unsafe { sys::cuMemFree_v2(self.start) }));
        }
    }
}
