//! The unit of a paged read or write.

use std::collections::VecDeque;

use crate::{Error, Result};

/// One piece of a [paged write](crate::Connection::write_pages), a
/// [paged read](crate::Connection::read_pages) or a [`PageList`](crate::PageList).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// Its offset in the memory that it comes from, which for a write is the local one.
    pub source: usize,
    /// Its offset in the memory that it goes to.
    pub target: u64,
    /// Its length in bytes.
    pub length: usize,
}

impl Page {
    /// A page of `length` bytes, from one offset to the other.
    pub fn new(source: usize, target: u64, length: usize) -> Self {
        Self {
            source,
            target,
            length,
        }
    }

    /// Whether it lies within a source and a target of these lengths.
    pub(crate) fn check(&self, [source, target]: [u64; 2]) -> Result<()> {
        let fits = |start: u64, room: u64| start <= room && self.length as u64 <= room - start;
        match fits(self.source as u64, source) && fits(self.target, target) {
            true => Ok(()),
            false => Err(Error::invalid(format_args!(
                "{self:?} lies outside a source of {source} bytes or a target of {target}"
            ))),
        }
    }

    /// Takes in `next`, if that follows it on both sides. Both must be in bounds.
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        let follows: bool = self.source + self.length == next.source
            && self.target + self.length as u64 == next.target;
        self.length += if follows { next.length } else { 0 };
        follows
    }
}

/// Checks the pages against `lengths` and each other, sorts them by their targets, and merges
/// neighbours.
pub(crate) fn tidy(pages: impl IntoIterator<Item = Page>, lengths: [u64; 2]) -> Result<Vec<Page>> {
    let mut pages: Vec<Page> = Vec::from_iter(pages);
    pages.iter().try_for_each(|page| page.check(lengths))?;
    pages.retain(|page| page.length > 0);
    pages.sort_unstable_by_key(|page| page.target);
    let mut pairs = pages.array_windows();
    if let Some([one, other]) =
        pairs.find(|[one, next]| one.target + one.length as u64 > next.target)
    {
        return Err(Error::invalid(format_args!(
            "the targets of {one:?} and {other:?} overlap"
        )));
    }
    pages.dedup_by(|next, last| last.absorb(next));
    Ok(pages)
}

/// Cuts the pages into runs of nearly equal bytes, splitting a page where a run ends.
pub(crate) fn share_out(pages: Vec<Page>, lanes: usize) -> Vec<VecDeque<Page>> {
    const ALIGNMENT: usize = 4096;
    let total = pages
        .iter()
        .fold(0, |total: usize, page| total.saturating_add(page.length));
    let share = total
        .div_ceil(lanes)
        .div_ceil(ALIGNMENT)
        .saturating_mul(ALIGNMENT);
    let mut runs = vec![VecDeque::new(); lanes];
    let (mut lane, mut room) = (0, share);
    for mut page in pages {
        while page.length > room && lane + 1 < lanes {
            runs[lane].extend((room > 0).then_some(Page {
                length: room,
                ..page
            }));
            page = Page::new(
                page.source.saturating_add(room),
                page.target.saturating_add(room as u64),
                page.length - room,
            );
            (lane, room) = (lane + 1, share);
        }
        room = room.saturating_sub(page.length);
        runs[lane].push_back(page);
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_get_even_shares_even_of_one_long_page() {
        const K: usize = 4096;
        let runs = share_out(vec![Page::new(0, 100, 5 * K), Page::new(9 * K, 7, K)], 3);
        let expected = [
            vec![Page::new(0, 100, 2 * K)],
            vec![Page::new(2 * K, 100 + 2 * K as u64, 2 * K)],
            vec![
                Page::new(4 * K, 100 + 4 * K as u64, K),
                Page::new(9 * K, 7, K),
            ],
        ];
        assert_eq!(runs, expected);
        assert_eq!(share_out(Vec::new(), 2), [[], []]);
    }
}
