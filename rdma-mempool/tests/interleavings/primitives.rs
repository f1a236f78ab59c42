//! Loom's stand-ins. It has no `membarrier`, so both sides of that fence become full fences.

use std::sync::atomic::Ordering::SeqCst;

pub use loom::cell::UnsafeCell;
pub use loom::sync::atomic::{AtomicBool, fence};
pub use loom::sync::{Arc, Mutex, MutexGuard};
pub use loom::thread::yield_now;

pub fn has_heavy_fence() -> bool {
    true
}

pub fn heavy_fence() -> bool {
    fence(SeqCst);
    true
}

pub fn light_fence() {
    fence(SeqCst);
}
