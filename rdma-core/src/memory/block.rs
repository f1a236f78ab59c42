//! Exclusive parts of a region, and the hook by which a pool gets them back.

#![allow(unsafe_code, reason = "owns raw memory")]

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::MmapOptions;

use super::MemoryOptions;
use super::region::Region;
use super::registration::Keys;
use crate::{Buffer, Error, ProtectionDomain, Refused, Result};

/// Where the blocks of one region go when their [`Buffer`]s are dropped.
///
/// This is how a pool mints buffers with no `unsafe`: it [carves](Block::carve) a region or
/// divides an [`Arena`](crate::Arena), stores the blocks, and turns them into buffers on demand.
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
    pub fn carve(
        domain: &ProtectionDomain,
        size: usize,
        count: usize,
        home: impl Home,
    ) -> Result<Vec<Self>> {
        Self::carve_with(domain, size, count, MemoryOptions::empty(), home)
    }

    pub(super) fn carve_with(
        domain: &ProtectionDomain,
        size: usize,
        count: usize,
        options: MemoryOptions,
        home: impl Home,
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
        let mapping = MmapOptions::new()
            .len(total)
            .map_anon()
            .map_err(|cause| Error::io(format!("map {total} bytes"), cause))?;
        let whole = Self::whole(Region::register(domain, mapping, options, home)?);
        // SAFETY: the parts are disjoint and within the whole, which is not used again.
        Ok((0..count)
            .map(|index| unsafe { whole.part(index * stride..index * stride + size) })
            .collect())
    }

    pub(super) fn adopt<T: AsMut<[u8]> + Send + 'static>(
        domain: &ProtectionDomain,
        owner: T,
        options: MemoryOptions,
    ) -> Result<Self, Refused<T>> {
        Region::register(domain, owner, options, Homeless).map(Self::whole)
    }

    /// The home that its region was given, if it is an `H`.
    #[inline]
    pub fn home<H: Home>(&self) -> Option<&H> {
        self.region.home()
    }

    /// Its size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Where it lies in the address space.
    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get() + self.size
    }

    /// Divides it at `middle`, or at its end. A pool gets the whole back once both parts are gone.
    pub(super) fn split(self, middle: usize) -> (Self, Self) {
        let (start, size, middle) = (self.start, self.size, middle.min(self.size));
        let whole = match self.home::<Homeless>() {
            Some(_) => self,
            None => {
                let other_keys = self.region.other_keys.clone();
                let mut region = Region::new(self.keys().clone(), Buffer::from(self), Homeless);
                region.other_keys = other_keys;
                Self {
                    region: Arc::new(region),
                    start,
                    size,
                }
            }
        };
        // SAFETY: the parts are disjoint and within the whole, which is not used again.
        unsafe { (whole.part(0..middle), whole.part(middle..size)) }
    }

    /// Gives the `T` that was adopted if this is the region's last block, or `None` if it is leaked.
    pub(super) fn into_owner<T: 'static>(self) -> Result<Option<T>, Self> {
        if !self.region.is_owned_by::<T>() {
            return Err(self);
        }
        let Self {
            region,
            start,
            size,
        } = self;
        Arc::try_unwrap(region)
            .map(Region::into_owner)
            .map_err(|region| Self {
                region,
                start,
                size,
            })
    }

    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub(super) fn keys(&self) -> &Keys {
        &self.region.keys
    }

    /// Its keys in `domain`, if it is registered there.
    #[inline]
    pub(super) fn keys_in(&self, domain: &ProtectionDomain) -> Option<&Keys> {
        if self.region.keys.domain == *domain {
            return Some(&self.region.keys);
        }
        std::hint::cold_path();
        let mut others = self.region.other_keys.iter();
        others.find(|keys| keys.domain == *domain)
    }

    pub(super) fn shares_region_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.region, &other.region)
    }

    #[inline]
    pub(super) fn go_home(self) {
        (self.region.take_back)(self);
    }

    pub(super) fn whole((region, bytes): (Region, NonNull<[u8]>)) -> Self {
        Self {
            region: Arc::new(region),
            start: bytes.cast(),
            size: bytes.len(),
        }
    }

    /// # Safety
    /// The range must lie within this block, and have no other user.
    pub(super) unsafe fn part(&self, range: Range<usize>) -> Self {
        Self {
            region: self.region.clone(),
            // SAFETY: the caller keeps the range in bounds.
            start: unsafe { self.start.add(range.start) },
            size: range.len(),
        }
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
