//! The program's access to the bytes of a pool.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use rdma_core::Rights;
use rdma_core::conn::Exposed;

use super::{Loan, Place, PoolMemory};
use crate::{Error, Result};

/// Bytes of a [`SharedPool`](crate::SharedPool). No read can start into them while it lives.
#[derive(Debug)]
pub struct PoolSlice<'a> {
    /// An exposed address.
    start: usize,
    length: usize,
    _loan: Loan,
    pool: PhantomData<&'a [u8]>,
}

/// Like a [`PoolSlice`], but exclusive. A peer that reads the bytes meanwhile gets old ones, new ones
/// or a mixture.
#[derive(Debug)]
pub struct PoolSliceMut<'a>(PoolSlice<'a>);

impl PoolMemory {
    pub(crate) fn slice(&self, range: Range<usize>) -> Result<PoolSlice<'_>> {
        self.lend(range, false)
    }

    pub(crate) fn slice_mut(&self, range: Range<usize>) -> Result<PoolSliceMut<'_>> {
        self.lend(range, true).map(PoolSliceMut)
    }

    pub(crate) fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        self.each_part(offset, target.len(), false, |bytes, part| {
            bytes.copy_out(0, &mut target[part])
        })
    }

    pub(crate) fn copy_in(&self, offset: usize, source: &[u8]) -> Result<()> {
        self.each_part(offset, source.len(), true, |bytes, part| {
            bytes.copy_in(0, &source[part])
        })
    }

    fn lend(&self, range: Range<usize>, is_exclusive: bool) -> Result<PoolSlice<'_>> {
        if self.rights.contains(Rights::WRITE) {
            return Err(Error::invalid(
                "peers can write this pool, so it lends no slice; use `copy_in` and `copy_out`",
            ));
        }
        let start: usize = match self.parts(range.clone())?[..] {
            [] => 1,
            [(start, _)] => start,
            _ => {
                return Err(Error::invalid(format_args!(
                    "the bytes {range:?} lie in more than one region"
                )));
            }
        };
        Ok(PoolSlice {
            start,
            length: range.len(),
            _loan: (self.loans).view(range.start as u64..range.end as u64, is_exclusive)?,
            pool: PhantomData,
        })
    }

    fn each_part(
        &self,
        offset: usize,
        length: usize,
        is_exclusive: bool,
        mut copy: impl FnMut(&mut Exposed, Range<usize>) -> rdma_core::Result<()>,
    ) -> Result<()> {
        let end: usize = offset.saturating_add(length);
        let parts: Vec<(usize, Range<usize>)> = self.parts(offset..end)?;
        let _loan: Loan = self.loans.view(offset as u64..end as u64, is_exclusive)?;
        for (start, part) in parts {
            let start: *mut u8 = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: the pool keeps its own regions mapped. The loan keeps every `&mut` away, and if
            // the bytes are to be changed, every `&` and every other copy too.
            let mut bytes: Exposed = unsafe { Exposed::new(start, part.len(), is_exclusive) };
            copy(&mut bytes, part)?;
        }
        Ok(())
    }

    /// For each region that `range` touches: the address, and which part of the range is there.
    fn parts(&self, range: Range<usize>) -> Result<Vec<(usize, Range<usize>)>> {
        if range.start > range.end || range.end as u64 > self.layout.len() {
            return Err(Error::invalid(format_args!(
                "the bytes {range:?} lie outside a pool of {}",
                self.layout.len()
            )));
        }
        let (mut parts, mut done): (Vec<(usize, Range<usize>)>, usize) = (Vec::new(), 0);
        while done < range.len() {
            let (spot, left) = self.layout.locate((range.start + done) as u64);
            let Place::Own(start, _) = self.regions[spot.region].0 else {
                return Err(Error::invalid(
                    "only memory that the pool has allocated on the host can be looked at through it",
                ));
            };
            let end: usize = range.len().min(done + left);
            parts.push((start + spot.offset as usize, done..end));
            done = end;
        }
        Ok(parts)
    }
}

impl Deref for PoolSlice<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes lie in one zeroed region of the borrowed pool. No key can write them, and
        // the loan keeps away this side's reads and every other exclusive loan.
        unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.start), self.length)
        }
    }
}

impl Deref for PoolSliceMut<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for PoolSliceMut<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start: *mut u8 = std::ptr::with_exposed_provenance_mut(self.0.start);
        // SAFETY: as for a shared slice, and this loan is exclusive. Only a device can read the bytes.
        unsafe { std::slice::from_raw_parts_mut(start, self.0.length) }
    }
}
