//! A cell that its owner enters with plain loads and stores, and others with a system call.
//!
//! This is Dekker's exclusion with an asymmetric fence. Each side raises its flag, fences, and
//! reads the other's flag. The owner's fence only stops the compiler; the visitor's `membarrier`
//! runs a real one on every thread of the process. So at least one side sees the other's flag.

#![allow(unsafe_code, reason = "a lock")]

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::sync::{Arc, LazyLock};

use rustix::thread::{MembarrierCommand, membarrier};

/// Aligned so that two threads' cells share no cache line.
#[repr(align(128))]
struct Shared<T> {
    owner_inside: AtomicBool,
    visitor_waiting: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the flags let one side in at a time.
unsafe impl<T: Send> Sync for Shared<T> {}

pub(crate) struct Owner<T>(Arc<Shared<T>>);

pub(crate) struct Visitor<T>(Arc<Shared<T>>);

/// Gives `None` where the kernel lacks or forbids `membarrier`.
pub(crate) fn cell<T>(value: T) -> Option<(Owner<T>, Visitor<T>)> {
    static REGISTERED: LazyLock<bool> =
        LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());
    REGISTERED.then(|| {
        let shared = Arc::new(Shared {
            owner_inside: false.into(),
            visitor_waiting: false.into(),
            value: value.into(),
        });
        (Owner(shared.clone()), Visitor(shared))
    })
}

/// Lowers a flag, on a panic too. Release publishes the value to the next side that enters.
struct Lower<'a>(&'a AtomicBool);

impl Drop for Lower<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

impl<T> Owner<T> {
    /// Runs `action`, unless a visitor is there.
    #[inline]
    pub(crate) fn enter<R>(&mut self, action: impl FnOnce(&mut T) -> R) -> Option<R> {
        let shared = &*self.0;
        shared.owner_inside.store(true, Ordering::Relaxed);
        let _leave = Lower(&shared.owner_inside);
        compiler_fence(Ordering::SeqCst);
        if shared.visitor_waiting.load(Ordering::Acquire) {
            return None;
        }
        // SAFETY: a visitor that raises its flag from now on will see ours, and wait.
        Some(action(unsafe { &mut *shared.value.get() }))
    }

    pub(crate) fn is_alone(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl<T> Visitor<T> {
    pub(crate) fn is_alone(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Runs `action` on each cell, for one system call in all.
    pub(crate) fn visit_all(visitors: &mut [Self], mut action: impl FnMut(&mut T)) {
        let raised: Vec<Lower<'_>> = visitors
            .iter()
            .map(|visitor| {
                visitor.0.visitor_waiting.store(true, Ordering::SeqCst);
                Lower(&visitor.0.visitor_waiting)
            })
            .collect();
        if raised.is_empty() || membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            return;
        }
        for Self(shared) in &*visitors {
            while shared.owner_inside.load(Ordering::Acquire) {
                std::thread::yield_now();
            }
            // SAFETY: the owner is outside and sees our flag if it comes back. There is one
            // `Visitor` per cell, and we hold it exclusively.
            action(unsafe { &mut *shared.value.get() });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    fn add_slowly(counter: &mut u64) {
        let read = black_box(*counter);
        std::hint::spin_loop();
        *counter = read + 1;
    }

    #[test]
    fn owner_and_visitor_never_lose_each_others_updates() {
        const VISITS: u64 = 2_000;
        let (mut owner, visitor) = cell(0).expect("the kernel has membarrier");
        let visiting = std::thread::spawn(move || {
            let mut visitors = [visitor];
            (0..VISITS).for_each(|_| Visitor::visit_all(&mut visitors, add_slowly));
        });
        let entries = (0..50_000_000)
            .take_while(|_| !visiting.is_finished())
            .filter_map(|_| owner.enter(add_slowly))
            .count();
        visiting.join().unwrap();
        assert_eq!(
            owner.enter(|counter| *counter),
            Some(VISITS + entries as u64)
        );
    }
}
