//! What a pool's threads share: the free blocks, growth, and the way into each other's caches.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crossbeam_queue::ArrayQueue;
use rdma_core::{Block, Home, ProtectionDomain};

use crate::Error;
use crate::biased::{self, Visitor};
use crate::thread_cache::{self, PoolId};

const MAX_CACHED: usize = 64;
const MIN_REGION_BYTES: usize = 64 << 10;

pub(crate) struct Depot {
    pub(crate) id: PoolId,
    pub(crate) domain: ProtectionDomain,
    pub(crate) buffer_size: usize,
    /// Has room for every block of the pool, so a push never fails.
    free: ArrayQueue<Block>,
    slow: Mutex<SlowState>,
}

#[derive(Default)]
struct SlowState {
    registered: usize,
    caches: Vec<Visitor<Vec<Block>>>,
}

/// Weak, so that a dropped pool frees each region as its last buffer returns.
struct PoolHome {
    id: PoolId,
    depot: Weak<Depot>,
}

impl Home for PoolHome {
    #[inline]
    fn take_back(block: Block) {
        let Some(id) = block.home::<Self>().map(|home| home.id) else {
            return;
        };
        let mut homeless = Some(block);
        thread_cache::with(id, |cache| {
            if cache.len() < cache.capacity() {
                cache.extend(homeless.take());
            }
        });
        if let Some(block) = homeless {
            Self::take_back_to_depot(block);
        }
    }
}

impl PoolHome {
    /// Half of a full cache goes along, so that the next returns are fast again.
    #[cold]
    fn take_back_to_depot(block: Block) {
        let Some(depot) = block.home::<Self>().and_then(|home| home.depot.upgrade()) else {
            return;
        };
        depot.store([block]);
        thread_cache::with(depot.id, |cache| {
            depot.store(cache.drain(..cache.len() / 2))
        });
    }
}

impl Depot {
    pub(crate) fn new(domain: &ProtectionDomain, buffer_size: usize, max_buffers: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            domain: domain.clone(),
            buffer_size,
            free: ArrayQueue::new(max_buffers),
            slow: Mutex::default(),
        }
    }

    pub(crate) fn max_buffers(&self) -> usize {
        self.free.capacity()
    }

    pub(crate) fn registered(&self) -> usize {
        self.lock().registered
    }

    /// Takes a block for a thread whose cache is empty, and refills half of that cache.
    #[cold]
    pub(crate) fn take(self: &Arc<Self>) -> Result<Block, Error> {
        let block = self.free.pop().map_or_else(|| self.grow_or_reclaim(), Ok)?;
        thread_cache::ensure(self.id, || self.new_cache());
        thread_cache::with(self.id, |cache| {
            let wanted = (cache.capacity() / 2).saturating_sub(cache.len());
            cache.extend(std::iter::from_fn(|| self.free.pop()).take(wanted));
        });
        Ok(block)
    }

    pub(crate) fn reserve(self: &Arc<Self>, buffers: usize) -> Result<(), Error> {
        let mut slow = self.lock();
        match buffers
            .min(self.max_buffers())
            .saturating_sub(slow.registered)
        {
            0 => Ok(()),
            missing => self
                .register(&mut slow, missing)
                .map(|blocks| self.store(blocks)),
        }
    }

    fn grow_or_reclaim(self: &Arc<Self>) -> Result<Block, Error> {
        let mut slow = self.lock();
        // Another thread may have grown the pool while we waited for the lock.
        if let Some(block) = self.free.pop() {
            return Ok(block);
        }
        let (mut blocks, failure) = match self.grow(&mut slow) {
            Ok(blocks) => (blocks, None),
            Err(error) => (slow.empty_caches(), Some(error)),
        };
        let block = blocks.pop().or_else(|| self.free.pop());
        self.store(blocks);
        block.ok_or_else(|| failure.unwrap_or_else(|| self.exhausted()))
    }

    /// Grows by half, so that regions stay few. Near the locked-memory limit it settles for less.
    fn grow(self: &Arc<Self>, slow: &mut SlowState) -> Result<Vec<Block>, Error> {
        let wanted = (slow.registered / 2).max(MIN_REGION_BYTES.div_ceil(self.buffer_size));
        let mut count = wanted.min(self.max_buffers() - slow.registered);
        loop {
            match count {
                0 => return Err(self.exhausted()),
                1 => return self.register(slow, 1),
                _ => match self.register(slow, count) {
                    Ok(blocks) => return Ok(blocks),
                    Err(_) => count /= 2,
                },
            }
        }
    }

    fn register(self: &Arc<Self>, slow: &mut SlowState, count: usize) -> Result<Vec<Block>, Error> {
        let home = PoolHome {
            id: self.id,
            depot: Arc::downgrade(self),
        };
        let blocks = Block::carve(&self.domain, self.buffer_size, count, home)?;
        slow.registered += count;
        Ok(blocks)
    }

    /// A small pool gets small caches, or none, so that its threads rarely have to reclaim.
    fn new_cache(&self) -> Option<biased::Owner<Vec<Block>>> {
        let capacity =
            Some(MAX_CACHED.min(self.max_buffers() / 8)).filter(|&capacity| capacity > 0)?;
        let (owner, visitor) = biased::cell(Vec::with_capacity(capacity))?;
        let mut slow = self.lock();
        if slow.caches.iter().any(Visitor::is_alone) {
            self.store(slow.empty_caches());
        }
        slow.caches.push(visitor);
        Some(owner)
    }

    fn store(&self, blocks: impl IntoIterator<Item = Block>) {
        for block in blocks {
            let _always_fits = self.free.push(block);
        }
    }

    fn exhausted(&self) -> Error {
        Error::Exhausted {
            max_buffers: self.max_buffers(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, SlowState> {
        self.slow.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SlowState {
    /// Takes what idle threads have cached, and forgets the caches of finished ones.
    fn empty_caches(&mut self) -> Vec<Block> {
        // Judged first: a thread that finishes after the visit may have cached more by then.
        let finished: Vec<bool> = self.caches.iter().map(Visitor::is_alone).collect();
        let mut blocks = Vec::new();
        Visitor::visit_all(&mut self.caches, |cache| blocks.append(cache));
        let mut finished = finished.into_iter();
        self.caches.retain(|_| finished.next() == Some(false));
        blocks
    }
}

impl Drop for Depot {
    /// Leaves the caches no capacity, so that buffers still out are freed instead of cached.
    fn drop(&mut self) {
        let mut emptied = Vec::new();
        Visitor::visit_all(&mut self.lock().caches, |cache| {
            emptied.push(std::mem::take(cache))
        });
    }
}
