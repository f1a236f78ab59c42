//! The unit of memory that moves into a queue and back.

#![allow(unsafe_code, reason = "views raw memory as bytes")]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use rdma_sys_gen as sys;

use super::block::Homeless;
use super::{Block, Registration};
use crate::{Error, ProtectionDomain, Result};

/// Registered bytes with a length and a fixed capacity. Dropping it returns it to its pool.
///
/// It derefs to the first [`len`](slice::len) bytes, and only those are ever sent or granted.
pub struct Buffer {
    block: ManuallyDrop<Block>,
    len: usize,
}

impl Buffer {
    /// Registers an empty buffer that belongs to no pool. Registration is slow: reuse the buffer.
    #[doc(alias = "ibv_reg_mr")]
    pub fn allocate(domain: &ProtectionDomain, capacity: usize) -> Result<Self> {
        Ok(Block::carve(domain, capacity, 1, Homeless)?
            .swap_remove(0)
            .into())
    }

    /// The most bytes that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.block.size()
    }

    /// The domain whose queue pairs can use it.
    #[inline]
    pub fn domain(&self) -> &ProtectionDomain {
        self.registration().domain()
    }

    /// Makes it empty.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Appends `bytes`, or changes nothing if they do not fit.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        let start = self.len;
        self.set_len(start + bytes.len())?;
        self[start..].copy_from_slice(bytes);
        Ok(())
    }

    /// Sets the length, and fills any new bytes with `value`.
    pub fn resize(&mut self, len: usize, value: u8) -> Result<()> {
        let start = self.len.min(len);
        self.set_len(len)?;
        self[start..].fill(value);
        Ok(())
    }

    /// Sets the length without writing anything.
    ///
    /// New bytes hold what an earlier user of this memory left, so overwrite them before a peer
    /// can see them.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(self.too_small(len));
        }
        self.len = len;
        Ok(())
    }

    /// The raw region that it is part of, valid while the buffer lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.registration().as_raw()
    }

    #[cold]
    pub(crate) fn too_small(&self, needed: usize) -> Error {
        Error::InvalidInput(format!(
            "{needed} bytes do not fit in a buffer of {}",
            self.capacity()
        ))
    }

    #[inline]
    pub(crate) fn check_domain(&self, domain: &ProtectionDomain) -> Result<()> {
        if self.domain() == domain {
            return Ok(());
        }
        std::hint::cold_path();
        Err(Error::InvalidInput(
            "the buffer belongs to another protection domain".into(),
        ))
    }

    /// Sets the length that a device reported, which is not trusted to fit.
    #[inline]
    pub(crate) fn set_filled(&mut self, len: u32) {
        self.len = self.capacity().min(len as usize);
    }

    /// The first byte, by a pointer that no reference was made from.
    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.block.start()
    }

    #[inline]
    pub(crate) fn registration(&self) -> &Registration {
        self.block.registration()
    }
}

impl From<Block> for Buffer {
    #[inline]
    fn from(block: Block) -> Self {
        Self {
            block: ManuallyDrop::new(block),
            len: 0,
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block owns `len` initialised bytes. Queues and grants, which let a device
        // write to them, own the buffer meanwhile and never deref it.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the access is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::take(&mut self.block) }.go_home();
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("capacity", &self.capacity())
            .finish()
    }
}
