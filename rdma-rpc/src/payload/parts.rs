//! Sharing a payload's bytes: clones, slices and lists.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rdma_core::{Buffer, Frozen, ProtectionDomain};

use super::Payload;
use super::pages::{PAGE, Pages};
use super::spares::Outside;

/// Fewer bytes are copied faster than a grant or a write of their own is made.
const WORTH_A_TRANSFER: usize = 16 << 10;

/// Payloads that follow each other. None of them is a list.
pub(super) struct List {
    parts: Vec<Payload>,
    /// Where each part ends.
    ends: Vec<usize>,
    joined: OnceLock<Vec<u8>>,
}

/// How the first bytes of a range can leave.
pub(crate) enum Run {
    InPlace(Frozen),
    /// So many have to be copied.
    Copied(usize),
}

impl List {
    pub(super) fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        let join = || Vec::from_iter(self.parts.iter().map(|part| &part[..])).concat();
        self.joined.get_or_init(join)
    }
}

impl Payload {
    /// A share of `range`, if that lies within it. Like a clone, it keeps all of the bytes alive.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        if range.start > range.end || range.end > self.len() {
            return None;
        }
        Some(match self.held_outside() {
            Some(Outside::Shared(frozen) | Outside::Thawable(frozen)) => {
                frozen.slice(range)?.into()
            }
            Some(Outside::Counted(owner, whole)) => {
                let range = whole.start + range.start..whole.start + range.end;
                Self::outside(Outside::Counted(owner.clone(), range))
            }
            Some(Outside::List(_)) => (self.parts_in(range))
                .filter_map(|(part, range)| part.slice(range))
                .collect(),
            _ => self[range].into(),
        })
    }

    /// The payloads that it was collected from, or the buffers that it
    /// [landed in](crate::Call::reply_into_list). Any other payload is its own only part.
    pub fn into_parts(mut self) -> Vec<Self> {
        match self.take_outside(|outside| matches!(outside, Outside::List(_))) {
            Some(Outside::List(list)) => {
                Arc::try_unwrap(list).map_or_else(|list| list.parts.clone(), |list| list.parts)
            }
            _ => vec![self],
        }
    }

    /// The same bytes after `front`. They are copied only if they are few.
    pub(crate) fn behind(self, front: &[u8]) -> Self {
        match self.len() < WORTH_A_TRANSFER {
            true => Self::joining(front, &self),
            false => Self::from_iter([front.into(), self]),
        }
    }

    /// The bytes, unless it is a list, which would have to be copied together.
    #[inline(always)]
    pub(crate) fn unjoined(&self) -> Option<&[u8]> {
        (!matches!(self.held_outside(), Some(Outside::List(_)))).then(|| &self[..])
    }

    /// The same bytes in one piece that starts at a page.
    pub(crate) fn into_aligned(self) -> io::Result<Self> {
        if self.is_empty() || self.is_aligned() {
            return Ok(self);
        }
        let mut pages = Pages::to_overwrite(self.len())?;
        self.copy_to(0, &mut pages);
        Ok(pages.into())
    }

    /// Fills `buffer` with `length` bytes from `start`, which must be there.
    pub(crate) fn copy_into(
        &self,
        mut buffer: Buffer,
        start: usize,
        length: usize,
    ) -> rdma_core::Result<Buffer> {
        buffer.set_len(length)?;
        self.copy_to(start, &mut buffer);
        Ok(buffer)
    }

    fn copy_to(&self, start: usize, mut target: &mut [u8]) {
        for (part, range) in self.parts_in(start..start + target.len()) {
            let head;
            (head, target) = target.split_at_mut(range.len());
            head.copy_from_slice(&part[range]);
        }
    }

    /// `range` must lie within it, and not be empty. The run has at most `most` bytes.
    pub(crate) fn first_run(
        &self,
        range: Range<usize>,
        most: usize,
        domain: &ProtectionDomain,
    ) -> Run {
        let (wanted, mut copied) = (range.len(), 0);
        for (part, range) in self.parts_in(range) {
            let is_worth_it = range.len() >= WORTH_A_TRANSFER.min(wanted);
            let head = range.start..range.start + range.len().min(most);
            match (part.frozen_in(domain).filter(|_| is_worth_it)).and_then(|it| it.slice(head)) {
                Some(frozen) if copied == 0 => return Run::InPlace(frozen),
                Some(_) => break,
                None => copied += range.len(),
            }
            if copied >= most {
                break;
            }
        }
        Run::Copied(copied.min(most))
    }

    /// Whether some part of it is worth sending from where it is.
    pub(crate) fn has_registered_part(&self, domain: &ProtectionDomain) -> bool {
        !matches!(self.first_run(0..self.len(), usize::MAX, domain), Run::Copied(all) if all == self.len())
    }

    fn frozen_in(&self, domain: &ProtectionDomain) -> Option<&Frozen> {
        match self.held_outside()? {
            Outside::Shared(frozen) | Outside::Thawable(frozen) => {
                frozen.is_registered_in(domain).then_some(frozen)
            }
            _ => None,
        }
    }

    /// Bytes that it holds inside move with it.
    fn is_aligned(&self) -> bool {
        let bytes: Option<&[u8]> = self.held_outside().and(self.unjoined());
        bytes.is_some_and(|bytes| bytes.as_ptr().addr().is_multiple_of(PAGE))
    }

    /// The parts that `range` touches, each with its own bytes of it.
    fn parts_in(&self, range: Range<usize>) -> impl Iterator<Item = (&Self, Range<usize>)> {
        let (parts, mut start) = match self.held_outside() {
            Some(Outside::List(list)) => {
                let first = list.ends.partition_point(|&end| end <= range.start);
                let start = first.checked_sub(1).map_or(0, |last| list.ends[last]);
                (&list.parts[first..], start)
            }
            _ => (std::slice::from_ref(self), 0),
        };
        parts.iter().map_while(move |part| {
            let end = start + part.len();
            let own = range.start.max(start) - start..range.end.min(end).checked_sub(start)?;
            let is_touched = start < range.end;
            start = end;
            is_touched.then_some((part, own))
        })
    }
}

/// Only a few kilobytes are ever copied; longer payloads share their bytes.
impl Clone for Payload {
    fn clone(&self) -> Self {
        Self::outside(match self.held_outside() {
            Some(Outside::Shared(frozen)) => Outside::Shared(frozen.clone()),
            Some(Outside::Thawable(frozen)) => Outside::Thawable(frozen.clone()),
            Some(Outside::Counted(owner, range)) => Outside::Counted(owner.clone(), range.clone()),
            Some(Outside::List(list)) => Outside::List(list.clone()),
            // Even if that is by chance, because pulled bytes then stay where they are.
            _ if self.is_aligned() => {
                let mut pages = Pages::in_vector(self.len());
                pages.copy_from_slice(self);
                return pages.into();
            }
            _ => return self[..].into(),
        })
    }
}

/// Makes a list, whose parts are sent one after the other from where they are. Looking at it as one
/// slice copies them together, once.
impl<P: Into<Payload>> FromIterator<P> for Payload {
    fn from_iter<I: IntoIterator<Item = P>>(parts: I) -> Self {
        let parts = parts.into_iter().flat_map(|part| part.into().into_parts());
        let mut parts = Vec::from_iter(parts);
        if parts.len() < 2 {
            return parts.pop().unwrap_or_default();
        }
        let ends = parts.iter().scan(0usize, |end, part| {
            *end = end.saturating_add(part.len());
            Some(*end)
        });
        Self::outside(Outside::List(Arc::new(List {
            ends: ends.collect(),
            parts,
            joined: OnceLock::new(),
        })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_start_at_a_page_by_chance_have_a_clone_that_does_too() {
        // They are all kept, so that their addresses differ.
        let payloads = Vec::from_iter((0..2000).map(|it| Payload::from(&[it as u8; PAGE][..])));
        assert!(payloads.iter().any(Payload::is_aligned));
        for payload in payloads {
            let aligned = payload.into_aligned().unwrap();
            let clone = aligned.clone();
            assert!(clone.is_aligned() && clone[..] == aligned[..]);
        }
    }
}
