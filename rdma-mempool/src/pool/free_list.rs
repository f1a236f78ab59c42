//! A pool's free blocks, and the most that were ever away from them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_queue::ArrayQueue;
use rdma_core::Block;

pub(super) struct FreeList {
    /// Has room for every block of the pool, so a push never fails.
    queue: ArrayQueue<Block>,
    total: AtomicUsize,
    peak: AtomicUsize,
}

impl FreeList {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            queue: ArrayQueue::new(capacity),
            total: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
        }
    }

    pub(super) fn push(&self, block: Block) {
        let _always_fits = self.queue.push(block);
    }

    pub(super) fn pop(&self) -> Option<Block> {
        self.queue.pop()
    }

    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn capacity(&self) -> usize {
        self.queue.capacity()
    }

    /// How many blocks exist, free or not. It is 0 while trimming has the free ones in hand.
    pub(super) fn set_total(&self, blocks: usize) {
        self.total.store(blocks, Relaxed);
    }

    /// Follows a batch of pops.
    pub(super) fn note_peak(&self) {
        let away = self.total.load(Relaxed).saturating_sub(self.len());
        if away > self.peak() {
            self.peak.fetch_max(away, Relaxed);
        }
    }

    pub(super) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }
}
