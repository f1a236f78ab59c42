//! Anonymous memory on the best pages to be had.

use std::io;
use std::ops::Range;

use memmap2::{Advice, MmapMut, MmapOptions};

use super::{Pages, kernel};

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// What the kernel gave, in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Obtained {
    pub(super) huge: usize,
    pub(super) transparent_huge: usize,
    pub(super) numa_placed: usize,
}

pub(super) struct Mapping {
    /// Has room to align `used` in. That room is never touched, so it costs only addresses.
    whole: MmapMut,
    used: Range<usize>,
    pub(super) obtained: Obtained,
}

impl Mapping {
    /// Maps `len` zeroed bytes at a multiple of `align`, which is a power of two.
    pub(super) fn new(
        len: usize,
        align: usize,
        pages: Pages,
        numa_node: Option<u32>,
    ) -> io::Result<Self> {
        let pages = if len < HUGE_PAGE { Pages::Plain } else { pages };
        let reserved = (pages == Pages::Huge && align <= HUGE_PAGE).then(|| Self::reserved(len));
        let mut mapping = match (reserved.flatten(), pages) {
            (Some(mapping), _) => mapping,
            (None, Pages::Plain) => Self::ordinary(len, align)?,
            (None, _) => Self::ordinary(len, align.max(HUGE_PAGE))?,
        };
        if numa_node.is_some_and(|node| kernel::prefer_node(&mapping.whole, node)) {
            mapping.obtained.numa_placed = len;
        }
        if pages == Pages::Plain {
            // A kernel that refuses this has no transparent huge pages anyway.
            let _ = mapping.whole.advise(Advice::NoHugePage);
        } else if mapping.obtained.huge == 0 {
            mapping.obtained.transparent_huge = mapping.fault_in_transparent_pages();
        }
        Ok(mapping)
    }

    /// Gives `None` if too few huge pages are left, or much of the last would be wasted.
    fn reserved(len: usize) -> Option<Self> {
        let rounded = len
            .checked_next_multiple_of(HUGE_PAGE)
            .filter(|rounded| rounded - len <= len / 8)?;
        let page_bits = HUGE_PAGE.ilog2() as u8;
        let whole = MmapOptions::new()
            .len(rounded)
            .huge(Some(page_bits))
            .map_anon();
        Some(Self {
            whole: whole.ok()?,
            used: 0..len,
            obtained: Obtained {
                huge: len,
                ..Obtained::default()
            },
        })
    }

    fn ordinary(len: usize, align: usize) -> io::Result<Self> {
        let slack = align.saturating_sub(rustix::param::page_size());
        let whole = MmapOptions::new()
            .len(len.saturating_add(slack))
            .map_anon()?;
        let start = whole.as_ptr().addr().wrapping_neg() % align;
        Ok(Self {
            whole,
            used: start..start + len,
            obtained: Obtained::default(),
        })
    }

    /// The kernel may accept the advice and still give small pages. It gave a huge one if writing
    /// the first byte has brought in the last.
    fn fault_in_transparent_pages(&mut self) -> usize {
        let advised = self
            .whole
            .advise_range(Advice::HugePage, self.used.start, self.used.len());
        if advised.is_err() {
            return 0;
        }
        let chunks = self.as_mut().chunks_exact_mut(HUGE_PAGE);
        let huge = chunks.filter_map(|chunk| {
            chunk[0] = std::hint::black_box(0);
            kernel::is_resident(&chunk[HUGE_PAGE - 1]).then_some(HUGE_PAGE)
        });
        huge.sum()
    }
}

impl AsMut<[u8]> for Mapping {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.whole[self.used.clone()]
    }
}
