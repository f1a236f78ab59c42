//! How other threads tell an event loop which of its parts to visit.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use super::Notifier;
use crate::Result;

/// The keys that have been woken. Its descriptor is readable while there are any.
///
/// Waking takes no lock of the loop's, which may be waiting for that thread.
#[derive(Debug)]
pub struct Inbox<K> {
    keys: Mutex<Vec<K>>,
    is_filled: AtomicBool,
    notifier: Notifier,
}

struct KeyWaker<K>(Arc<Inbox<K>>, K);

impl<K: Copy + Send + Sync + 'static> Inbox<K> {
    /// One that is empty.
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            keys: Mutex::default(),
            is_filled: false.into(),
            notifier: Notifier::new()?,
        }))
    }

    /// One that puts `key` in.
    pub fn waker(self: &Arc<Self>, key: K) -> Waker {
        Arc::new(KeyWaker(self.clone(), key)).into()
    }

    /// Whether it has any keys, which takes no system call.
    #[inline]
    pub fn is_filled(&self) -> bool {
        self.is_filled.load(Ordering::Relaxed)
    }

    /// Empties it.
    pub fn take(&self) -> Vec<K> {
        self.notifier.clear();
        self.is_filled.swap(false, Ordering::AcqRel);
        std::mem::take(&mut self.lock())
    }

    fn lock(&self) -> MutexGuard<'_, Vec<K>> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<K: Copy + Send + Sync + 'static> Wake for KeyWaker<K> {
    fn wake(self: Arc<Self>) {
        let Self(inbox, key) = &*self;
        inbox.lock().push(*key);
        if !inbox.is_filled.swap(true, Ordering::AcqRel) {
            inbox.notifier.notify();
        }
    }
}

impl<K> AsFd for Inbox<K> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}
