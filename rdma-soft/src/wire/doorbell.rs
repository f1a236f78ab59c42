//! The wake-up protocol: one word by which a side that stops looking asks to be told of news.
//!
//! The sleeper stores the word and then looks for news; the other side stores news and then looks
//! at the word. Each has a sequentially consistent fence in between, so at least one of them sees
//! the other's store.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

// From the parent, so that the loom test can put its own in their place.
use super::{AtomicU32, fence};

/// Asks to be woken. The caller must look for news once more before it sleeps.
pub(super) fn request(bell: &AtomicU32) {
    bell.store(1, Relaxed);
    fence(SeqCst);
}

pub(super) fn cancel(bell: &AtomicU32) {
    bell.store(0, Relaxed);
}

/// Called after publishing news: whether the caller must wake the other side.
#[inline]
pub(super) fn take_request(bell: &AtomicU32) -> bool {
    fence(SeqCst);
    // The load keeps the cache line shared while nobody sleeps.
    bell.load(Relaxed) != 0 && bell.swap(0, Relaxed) != 0
}
