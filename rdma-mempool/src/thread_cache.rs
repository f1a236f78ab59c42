//! Each thread's stacks of blocks, one for every pool that it takes from.

use std::cell::RefCell;

use rdma_core::Block;

use crate::biased::Owner;

/// Never reused, so a dead pool's cache is never taken for a live one's.
pub(crate) type PoolId = u64;

thread_local! {
    static CACHES: RefCell<Vec<(PoolId, Owner<Vec<Block>>)>> = const { RefCell::new(Vec::new()) };
}

/// Runs `action` on this thread's cache, unless it has none or another thread is emptying it.
#[inline]
pub(crate) fn with<R>(pool: PoolId, action: impl FnOnce(&mut Vec<Block>) -> R) -> Option<R> {
    with_all(|caches| {
        caches
            .iter_mut()
            .find(|(id, _)| *id == pool)?
            .1
            .enter(action)
    })
}

/// Gives this thread the cache that `create` makes, unless it has one or is exiting.
pub(crate) fn ensure(pool: PoolId, create: impl FnOnce() -> Option<Owner<Vec<Block>>>) {
    with_all(|caches| {
        if caches.iter().all(|(id, _)| *id != pool) {
            caches.retain(|(_, cache)| !cache.is_alone());
            caches.push((pool, create()?));
        }
        Some(())
    });
}

#[inline]
fn with_all<R>(
    action: impl FnOnce(&mut Vec<(PoolId, Owner<Vec<Block>>)>) -> Option<R>,
) -> Option<R> {
    CACHES
        .try_with(|caches| action(&mut *caches.try_borrow_mut().ok()?))
        .ok()?
}
