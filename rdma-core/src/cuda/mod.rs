//! Memory of NVIDIA GPUs. The driver is loaded at run time, so building needs no toolkit.
//!
//! A [`GpuBuffer`] can be a region of a shared pool, a `net` message or the bulk of a call.

#![allow(unsafe_code, reason = "calls the CUDA driver")]

mod buffer;
mod context;
mod copier;

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;
use std::task::Waker;

use cudarc::driver::sys::{self, CUresult};

pub use buffer::GpuBuffer;
use context::{Context, check};
use copier::{Copier, Job};
#[doc(hidden)]
pub use copier::{MAX_SPANS, Pinned, Span};

use crate::Result;
use crate::conn::Pending;
use crate::error::invalid;

type Owner = Box<dyn Any + Send + Sync>;

/// A GPU, through its primary context. Clones share it.
#[derive(Clone, Debug)]
pub struct Gpu {
    context: Arc<Context>,
    copier: Arc<Copier>,
}

/// A CUDA event, for which a transfer can wait. Clones share it.
#[derive(Clone, Debug)]
pub struct GpuEvent {
    gpu: Gpu,
    raw: Arc<RawEvent>,
}

/// An exposed `CUevent`.
#[derive(Debug)]
struct RawEvent(
    usize,
    #[allow(dead_code, reason = "it keeps the event")] Owner,
);

/// How the bytes of GPU memory reach an RDMA device, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuPath {
    /// The device reaches the memory itself, through a dma-buf.
    DmaBuf,
    /// The same, through the `nvidia-peermem` module.
    PeerMemory,
    /// They are copied through pinned host memory.
    Staged,
}

impl Gpu {
    /// Opens the GPU with this number, counted as `CUDA_VISIBLE_DEVICES` has it.
    ///
    /// # Errors
    /// [`Error::Io`](crate::Error::Io) if there is no driver or no such GPU.
    pub fn open(ordinal: u32) -> Result<Self> {
        let context: Arc<Context> = Arc::new(Context::open(ordinal)?);
        Ok(Self {
            copier: Arc::new(Copier::new(context.clone())),
            context,
        })
    }

    /// Allocates `length` zeroed bytes.
    ///
    /// # Errors
    /// [`Error::Io`](crate::Error::Io) if the GPU has no room, and invalid input if `length` is 0.
    pub fn allocate(&self, length: usize) -> Result<GpuBuffer> {
        GpuBuffer::allocate(self, length)
    }

    /// Takes memory of this GPU that a framework owns. `owner` is dropped once nothing uses it.
    ///
    /// # Safety
    /// The range must stay allocated until `owner` is dropped, and nothing may rely on its bytes while a
    /// transfer or a copy can change them.
    ///
    /// # Errors
    /// Invalid input if it is empty, or is not memory of this GPU.
    pub unsafe fn adopt(
        &self,
        address: u64,
        length: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<GpuBuffer> {
        let last: Option<u64> = (length as u64)
            .checked_sub(1)
            .and_then(|it| address.checked_add(it));
        let is_here = |address: u64| -> bool {
            let attribute = |attribute: sys::CUpointer_attribute| -> Option<i32> {
                let mut value: i32 = 0;
                // SAFETY: both attributes are 4 bytes long, and the driver checks the address.
                let result: CUresult = unsafe {
                    sys::cuPointerGetAttribute((&raw mut value).cast(), attribute, address)
                };
                (result == CUresult::CUDA_SUCCESS).then_some(value)
            };
            attribute(sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
                == Some(self.context.ordinal)
                && attribute(sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
                    == Some(sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as i32)
        };
        match self
            .context
            .enter(|| Ok(is_here(address) && last.is_some_and(is_here)))?
        {
            true => Ok(GpuBuffer::adopted(self, address, length, Box::new(owner))),
            false => Err(invalid!(
                "{length} bytes at {address:#x} are not memory of GPU {}",
                self.context.ordinal
            )),
        }
    }

    /// Takes a `CUevent` or a `cudaEvent_t` of this GPU, which has been recorded.
    ///
    /// # Safety
    /// The event must stay live until `owner` is dropped.
    pub unsafe fn adopt_event(
        &self,
        event: *mut c_void,
        owner: impl Any + Send + Sync,
    ) -> GpuEvent {
        GpuEvent {
            gpu: self.clone(),
            raw: Arc::new(RawEvent(event.expose_provenance(), Box::new(owner))),
        }
    }

    /// The NUMA node that it is attached to.
    #[doc(hidden)]
    pub fn numa_node(&self) -> Option<u32> {
        self.context.numa_node
    }

    /// Whether the two are one GPU.
    #[doc(hidden)]
    pub fn is(&self, other: &Self) -> bool {
        self.context.ordinal == other.context.ordinal
    }

    /// Starts to copy at most [`MAX_SPANS`] spans, with one call of the driver.
    ///
    /// # Safety
    /// Each range must be this GPU's or [`Pinned`], with no reference to it, and `keep` must keep them all.
    #[doc(hidden)]
    pub unsafe fn copy(
        &self,
        spans: Vec<Span>,
        keep: impl Any + Send + Sync,
        waker: Waker,
    ) -> Pending {
        self.copier.submit(Job::Copy(spans, Box::new(keep)), waker)
    }
}

impl GpuEvent {
    /// It ends once the event has happened.
    #[doc(hidden)]
    pub fn watch(&self, waker: Waker) -> Pending {
        self.gpu.copier.submit(Job::Watch(self.raw.clone()), waker)
    }
}

impl RawEvent {
    /// Its context must be current.
    fn has_happened(&self) -> Result<bool> {
        // SAFETY: the owner keeps the event.
        match unsafe { sys::cuEventQuery(std::ptr::with_exposed_provenance_mut(self.0)) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("wait for a CUDA event", result).map(|()| true),
        }
    }
}
