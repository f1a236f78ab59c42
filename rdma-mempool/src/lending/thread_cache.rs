//! Each thread's caches of blocks, one for every pool or allocator that it uses.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use rdma_core::Block;

use super::biased::Owner;
use super::lender::{Cache, Lender, Stock};

/// The most blocks on one shelf.
pub(crate) const MAX_SHELVED: usize = 64;

/// Names the caches of one lender. It is never reused, so a dead lender's cache is never taken for
/// a live one's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CacheId(u64);

type Entry = (CacheId, Owner<Cache<Block>>);

thread_local! {
    static CACHES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
}

impl CacheId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn pop(self, shelf: usize) -> Option<Block> {
        self.with_shelf(shelf, Vec::pop).flatten()
    }

    /// Gives the block back if there is no room for it.
    #[inline]
    pub(crate) fn push(self, shelf: usize, block: Block) -> Option<Block> {
        let mut homeless = Some(block);
        self.with_shelf(shelf, |blocks| {
            if blocks.len() < blocks.capacity() {
                blocks.extend(homeless.take());
            }
        });
        homeless
    }

    /// Gives this thread a shelf of `limit` blocks, unless it is exiting or memory is scarce.
    pub(crate) fn prepare(
        self,
        lender: &Lender<impl Stock<Item = Block>>,
        shelf: usize,
        limit: usize,
    ) {
        if limit == 0 {
            return;
        }
        with_all(|caches| {
            if caches.iter().all(|(id, _)| *id != self) {
                caches.retain(|(_, cache)| !cache.is_alone());
                caches.push((self, lender.new_cache()?));
            }
            Some(())
        });
        self.with_shelf(shelf, |blocks| {
            blocks.reserve_exact(limit.saturating_sub(blocks.len()));
        });
    }

    /// Adds up to `most` blocks to the shelf, and leaves half of it for returns.
    pub(crate) fn refill(self, shelf: usize, most: usize, supply: impl FnMut() -> Option<Block>) {
        self.with_shelf(shelf, |blocks| {
            let room = (blocks.capacity() / 2).saturating_sub(blocks.len());
            blocks.extend(std::iter::from_fn(supply).take(room.min(most)));
        });
    }

    /// Gives up the older half of the shelf, so that the next returns are fast again.
    pub(crate) fn spill(self, shelf: usize, store: impl FnMut(Block)) {
        self.with_shelf(shelf, |blocks| {
            blocks.drain(..blocks.len() / 2).for_each(store);
        });
    }

    /// Runs `action`, unless this thread has no such cache or it is closed.
    #[inline]
    fn with_shelf<R>(self, shelf: usize, action: impl FnOnce(&mut Vec<Block>) -> R) -> Option<R> {
        with_all(|caches| {
            let (_, cache) = caches.iter_mut().find(|(id, _)| *id == self)?;
            cache.enter(|shelves| shelves.get_mut(shelf).map(action))?
        })
    }
}

#[inline]
fn with_all<R>(action: impl FnOnce(&mut Vec<Entry>) -> Option<R>) -> Option<R> {
    CACHES
        .try_with(|caches| action(&mut *caches.try_borrow_mut().ok()?))
        .ok()?
}
