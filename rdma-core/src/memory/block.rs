//! Exclusive parts of a registered mapping, and the hook by which a pool gets them back.

#![allow(unsafe_code, reason = "owns raw memory")]

use std::any::{Any, TypeId};
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use rdma_sys_gen as sys;

use super::Registration;
use crate::{Error, ProtectionDomain, Result};

/// Where the blocks of one region go when their [`Buffer`](crate::Buffer)s are dropped.
///
/// This is how a pool mints buffers with no `unsafe`: it [carves](Block::carve) a region, stores
/// the blocks, and turns them into buffers on demand.
pub trait Home: Any + Send + Sync {
    /// Receives a block on the thread that dropped its buffer. [`Block::home`] gives `Self`.
    ///
    /// It takes no `&self`, because the block may be all that keeps `Self` alive.
    fn take_back(block: Block);
}

/// The home of memory that belongs to no pool.
pub(super) struct Homeless;

impl Home for Homeless {
    fn take_back(_: Block) {}
}

/// A zeroed mapping, registered for local access only.
struct Region {
    registration: ManuallyDrop<Registration>,
    mapping: ManuallyDrop<MmapRaw>,
    take_back: fn(Block),
    home_type: TypeId,
    home: Box<dyn Any + Send + Sync>,
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: neither field is used again, and the mapping goes only once the device let go.
        unsafe {
            if ManuallyDrop::take(&mut self.registration).deregister() {
                ManuallyDrop::drop(&mut self.mapping);
            }
        }
    }
}

/// Registered memory at rest: what a pool stores. The region is freed with its last block.
pub struct Block {
    region: Arc<Region>,
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: a block is the only owner of its range, like a `Box<[u8]>`.
unsafe impl Send for Block {}
// SAFETY: shared access never writes to the range.
unsafe impl Sync for Block {}

impl Block {
    /// Maps and registers one zeroed region, and divides it into `count` blocks of `size` bytes.
    ///
    /// The region is page-aligned, and each block is aligned to at least 64 bytes. No peer can
    /// reach it except through a [`Grant`](crate::Grant).
    #[doc(alias = "ibv_reg_mr")]
    pub fn carve<H: Home>(
        domain: &ProtectionDomain,
        size: usize,
        count: usize,
        home: H,
    ) -> Result<Vec<Self>> {
        // Devices differ on empty regions, so even an empty block has bytes behind it.
        let (stride, total) = size
            .max(1)
            .checked_next_multiple_of(64)
            .and_then(|stride| Some((stride, stride.checked_mul(count.max(1))?)))
            .ok_or_else(|| {
                Error::InvalidInput(format!(
                    "{count} blocks of {size} bytes do not fit in memory"
                ))
            })?;
        let cannot_map = |cause| Error::io(format!("map {total} bytes"), cause);
        let mapping = MmapRaw::from(
            MmapOptions::new()
                .len(total)
                .map_anon()
                .map_err(cannot_map)?,
        );
        let base = NonNull::new(mapping.as_mut_ptr())
            .ok_or_else(|| cannot_map(std::io::ErrorKind::OutOfMemory.into()))?;
        let windows = if domain.device().limits().memory_windows {
            sys::IBV_ACCESS_MW_BIND
        } else {
            0
        };
        // SAFETY: `Region` unmaps only after deregistering, and there are no remote rights.
        let registration = unsafe {
            Registration::new(
                domain,
                base.as_ptr(),
                total,
                sys::IBV_ACCESS_LOCAL_WRITE | windows,
            )
        }?;
        let region = Arc::new(Region {
            registration: ManuallyDrop::new(registration),
            mapping: ManuallyDrop::new(mapping),
            take_back: H::take_back,
            home_type: TypeId::of::<H>(),
            home: Box::new(home),
        });
        let block = |index: usize| Self {
            region: region.clone(),
            // SAFETY: `index * stride` lies within the mapping of `count * stride` bytes.
            start: unsafe { base.add(index * stride) },
            size,
        };
        Ok((0..count).map(block).collect())
    }

    /// The value given to [`carve`](Self::carve), if it is an `H`.
    #[inline]
    pub fn home<H: Home>(&self) -> Option<&H> {
        let home: *const (dyn Any + Send + Sync) = &*self.region.home;
        // SAFETY: `home_type` is the type in the box; storing it saves `Any`'s virtual call.
        (self.region.home_type == TypeId::of::<H>()).then(|| unsafe { &*home.cast::<H>() })
    }

    /// Its size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub(super) fn registration(&self) -> &Registration {
        &self.region.registration
    }

    #[inline]
    pub(super) fn go_home(self) {
        (self.region.take_back)(self);
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("start", &self.start)
            .field("size", &self.size)
            .finish()
    }
}
