//! The pages of a transfer, cut into what one request moves and what one lane takes at a time.

use std::ops::Range;
use std::sync::Arc;

use crate::page::{self, Page};
use crate::{Error, Result};

pub(crate) const MAX_REGIONS: usize = 4096;
/// A chunk is what a cancel waits for, what a slow rail holds up, and what is sent again.
pub(crate) const CHUNK_BYTES: usize = 256 << 10;
pub(crate) const CHUNK_PIECES: usize = 64;

/// The regions of a pool, end to end. It holds where each ends.
#[derive(Clone, Debug)]
pub(crate) struct Layout(Arc<[u64]>);

/// What lies within one region on each side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) local: Spot,
    pub(crate) remote: Spot,
    pub(crate) length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spot {
    pub(crate) region: usize,
    pub(crate) offset: u64,
}

#[derive(Debug)]
pub(crate) struct Chunk {
    pub(crate) pieces: Range<usize>,
    pub(crate) bytes: usize,
}

#[derive(Debug)]
pub(crate) struct Itinerary {
    pub(crate) pieces: Vec<Piece>,
    pub(crate) chunks: Vec<Chunk>,
    pub(crate) bytes: u64,
    /// For a read, the local bytes that it changes, in order.
    pub(crate) filled: Option<Arc<[Range<u64>]>>,
}

impl Layout {
    pub(crate) fn new(lengths: &[u64]) -> Result<Self> {
        if !(1..=MAX_REGIONS).contains(&lengths.len()) {
            return Err(Error::invalid(format_args!(
                "a pool has 1 to {MAX_REGIONS} regions"
            )));
        }
        let mut end: u64 = 0;
        let ends = lengths.iter().map(|&length| {
            end = end.checked_add(length).filter(|_| length > 0)?;
            isize::try_from(end).ok().map(|_| end)
        });
        (ends.collect::<Option<_>>().map(Self)).ok_or_else(|| {
            Error::invalid("a region is empty, or the pool is longer than memory can be")
        })
    }

    pub(crate) fn len(&self) -> u64 {
        self.0[self.0.len() - 1]
    }

    pub(crate) fn lengths(&self) -> Vec<u64> {
        Vec::from_iter((0..self.0.len()).map(|region| self.0[region] - self.start(region)))
    }

    pub(crate) fn regions(&self) -> usize {
        self.0.len()
    }

    /// Where a byte of the pool is, and how much of its region is left from there.
    pub(crate) fn locate(&self, offset: u64) -> (Spot, usize) {
        let region: usize = self.0.partition_point(|&end| end <= offset);
        let left: usize = (self.0[region] - offset) as usize;
        let offset: u64 = offset - self.start(region);
        (Spot { region, offset }, left)
    }

    /// Whether that many bytes from there lie within one region.
    pub(crate) fn holds(&self, Spot { region, offset }: Spot, length: usize) -> bool {
        let end: Option<u64> = offset.checked_add(length as u64);
        region < self.regions() && end.is_some_and(|end| end <= self.0[region] - self.start(region))
    }

    fn start(&self, region: usize) -> u64 {
        region.checked_sub(1).map_or(0, |before| self.0[before])
    }
}

impl Itinerary {
    pub(crate) fn new(
        pages: impl IntoIterator<Item = Page>,
        [local, remote]: [&Layout; 2],
        is_read: bool,
    ) -> Result<Self> {
        let [from, to] = if is_read {
            [remote, local]
        } else {
            [local, remote]
        };
        let pages: Vec<Page> = page::tidy(pages, [from.len(), to.len()])?;
        let target = |page: &Page| page.target..page.target + page.length as u64;
        let mut itinerary: Self = Self {
            pieces: Vec::with_capacity(pages.len()),
            chunks: Vec::new(),
            bytes: 0,
            filled: is_read.then(|| pages.iter().map(target).collect()),
        };
        for page in pages {
            let mut done: usize = 0;
            while done < page.length {
                let (source, source_left) = from.locate((page.source + done) as u64);
                let (target, target_left) = to.locate(page.target + done as u64);
                let length: usize = (page.length - done)
                    .min(CHUNK_BYTES)
                    .min(source_left)
                    .min(target_left);
                let [local, remote] = if is_read {
                    [target, source]
                } else {
                    [source, target]
                };
                itinerary.push(Piece {
                    local,
                    remote,
                    length,
                });
                done += length;
            }
        }
        Ok(itinerary)
    }

    /// One chunk, whose pieces lie end to end from these offsets in the local ring, the remote one or both.
    pub(crate) fn through(&self, chunk: usize, [local, remote]: [Option<u64>; 2]) -> Self {
        let Chunk { pieces, bytes } = &self.chunks[chunk];
        let mut staged: Self = Self {
            pieces: Vec::new(),
            chunks: Vec::new(),
            bytes: 0,
            filled: self.filled.clone(),
        };
        let is_whole: bool = local.is_some() && remote.is_some();
        for piece in self.pieces[pieces.clone()]
            .iter()
            .take(if is_whole { 1 } else { usize::MAX })
        {
            let in_ring = |start: u64| Spot {
                region: 0,
                offset: start.wrapping_add(staged.bytes),
            };
            staged.push(Piece {
                local: local.map_or(piece.local, in_ring),
                remote: remote.map_or(piece.remote, in_ring),
                length: if is_whole { *bytes } else { piece.length },
            });
        }
        staged
    }

    pub(crate) fn is_read(&self) -> bool {
        self.filled.is_some()
    }

    fn push(&mut self, piece: Piece) {
        let index: usize = self.pieces.len();
        match self.chunks.last_mut() {
            Some(Chunk { pieces, bytes })
                if pieces.len() < CHUNK_PIECES && *bytes + piece.length <= CHUNK_BYTES =>
            {
                pieces.end += 1;
                *bytes += piece.length;
            }
            _ => self.chunks.push(Chunk {
                pieces: index..index + 1,
                bytes: piece.length,
            }),
        }
        self.pieces.push(piece);
        self.bytes += piece.length as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_in_any_order_and_regions_divide() {
        let (local, remote) = (
            Layout::new(&[100, 100]).unwrap(),
            Layout::new(&[1000]).unwrap(),
        );
        let pages = [(110, 520, 10), (90, 500, 20), (0, 0, 0), (50, 530, 5)];
        let pages = pages.map(|(source, target, length)| Page::new(source, target, length));
        let itinerary = Itinerary::new(pages, [&local, &remote], false).unwrap();
        let pieces = itinerary.pieces.iter().map(|it| {
            (
                it.local.region,
                it.local.offset,
                it.remote.offset,
                it.length,
            )
        });
        assert_eq!(
            Vec::from_iter(pieces),
            [(0, 90, 500, 10), (1, 0, 510, 20), (0, 50, 530, 5)]
        );
        assert_eq!((itinerary.bytes, itinerary.chunks.len()), (35, 1));
    }
}
