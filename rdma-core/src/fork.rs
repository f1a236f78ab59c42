//! What a child process does with the objects that it inherits from a `fork`.
//!
//! The child has copies of its parent's objects, but the device's queues, the sockets and the epoll
//! sets behind them are still the parent's. Their threads are gone, and may have left a lock held.
//! So an inherited object refuses work, and dropping it only forgets it.

#![allow(unsafe_code, reason = "runs handlers around `fork`")]

use std::cell::Cell;
use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::JoinHandle;
use std::time::Duration;

use once_cell::race::OnceBox;
use rdma_sys_gen as sys;

use crate::{Error, Result};

const INHERITED: &str = "this object was made by the parent process; after a fork, the child must open the device again";

/// How many forks lie between this process and the one that first used the library. A process id
/// would not do: a child in a new pid namespace can have the same one as its parent.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made an object.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// The calling process.
    pub fn here() -> Self {
        install_handlers();
        Self(FORKS.load(Relaxed))
    }

    /// Whether the caller is a forked child of that process.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }

    /// # Errors
    /// [`Error::InvalidInput`] in a forked child.
    #[inline]
    pub fn check(self) -> Result<()> {
        match self.is_inherited() {
            true => Err(inherited()),
            false => Ok(()),
        }
    }

    /// Takes a lock for a call that has no way to fail. It is not for a `Drop`.
    ///
    /// # Panics
    /// In a forked child, if the lock is held: the thread that would release it is gone.
    #[inline(always)]
    pub fn lock<'a, T>(&self, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
        match mutex.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => self.wait_for(mutex),
        }
    }

    #[cold]
    fn wait_for<'a, T>(&self, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
        assert!(!self.is_inherited(), "{INHERITED}");
        mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A static of which each process has its own, so that a child never meets its parent's locks.
#[derive(Debug, Default)]
pub struct PerProcess<T>(OnceBox<(Origin, T, Self)>);

impl<T: Default> PerProcess<T> {
    /// One that has no value yet.
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    /// This process's value, which starts as the default.
    pub fn get(&self) -> &T {
        let make = || Box::new((Origin::here(), T::default(), Self::new()));
        match self.0.get_or_init(make) {
            (origin, _, next) if origin.is_inherited() => next.get(),
            (_, value, _) => value,
        }
    }
}

#[cold]
fn inherited() -> Error {
    Error::InvalidInput(INHERITED.into())
}

fn install_handlers() {
    // Not a `Once`, on which a child would wait for ever if the fork interrupted it.
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.swap(true, Relaxed) {
        // SAFETY: the handlers allocate nothing, and wait only for `without_forks` and `spawn`.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(unlock_forks), Some(in_child)) };
    }
}

/// Held during a fork, and during a call that a fork must not interrupt.
static FORK_LOCK: AtomicBool = AtomicBool::new(false);

/// For a C function that takes a lock of the whole process, which a child would find held.
pub(crate) fn without_forks<T>(call: impl FnOnce() -> T) -> T {
    install_handlers();
    lock_forks();
    let result = call();
    unlock_forks();
    result
}

const PAUSE: Duration = Duration::from_micros(50);

fn lock_forks() {
    while FORK_LOCK.swap(true, Acquire) {
        std::thread::sleep(PAUSE);
    }
}

extern "C" fn before_fork() {
    lock_forks();
    while TRANSITS.load(Acquire) > 0 {
        std::thread::sleep(PAUSE);
    }
}

extern "C" fn unlock_forks() {
    FORK_LOCK.store(false, Release);
}

/// How many of the library's threads are starting or ending.
static TRANSITS: AtomicU32 = AtomicU32::new(0);

/// Holds forks back.
struct Transit;

impl Transit {
    fn begin() -> Self {
        without_forks(|| TRANSITS.fetch_add(1, Relaxed));
        Self
    }
}

impl Drop for Transit {
    fn drop(&mut self) {
        TRANSITS.fetch_sub(1, Release);
    }
}

/// Holds forks back from its drop until the thread's destructors run, which is after `std` is done.
struct Leaving;

impl Drop for Leaving {
    fn drop(&mut self) {
        thread_local!(static LAST: Cell<Option<Transit>> = const { Cell::new(None) });
        LAST.set(Some(Transit::begin()));
    }
}

/// Starts a thread of the library's. No fork happens while it starts or ends, because `std` then holds
/// a lock, on which every thread of the child would wait for ever.
///
/// # Errors
/// The system's, if it has no thread to give.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    // In this order, because dropping `work` may block if the thread is refused.
    let both = (Transit::begin(), work);
    std::thread::Builder::new().name(name.into()).spawn(|| {
        let (starting, work) = { both };
        drop(starting);
        let _leaving = Leaving;
        work();
    })
}

/// A place in the list of open contexts. The list only grows, so a child can always walk it.
pub(crate) struct OpenContext {
    raw: AtomicPtr<sys::ibv_context>,
    next: OnceBox<Self>,
}

static OPEN: OpenContext = OpenContext::vacant();

impl OpenContext {
    const fn vacant() -> Self {
        Self {
            raw: AtomicPtr::new(ptr::null_mut()),
            next: OnceBox::new(),
        }
    }

    /// Has every child lose the context's data verbs, so that posting and polling need no check.
    ///
    /// # Safety
    /// The context must stay open, and mapped in children, until [`remove`](Self::remove).
    pub(crate) unsafe fn add(raw: NonNull<sys::ibv_context>) -> &'static Self {
        let mut place = &OPEN;
        while (place.raw)
            .compare_exchange(ptr::null_mut(), raw.as_ptr(), AcqRel, Relaxed)
            .is_err()
        {
            place = place.next.get_or_init(|| Box::new(Self::vacant()));
        }
        place
    }

    pub(crate) fn remove(&self) {
        self.raw.store(ptr::null_mut(), Release);
    }
}

extern "C" fn in_child() {
    unlock_forks();
    FORKS.fetch_add(1, Relaxed);
    for place in std::iter::successors(Some(&OPEN), |place| place.next.get()) {
        let raw = place.raw.swap(ptr::null_mut(), AcqRel);
        if !raw.is_null() {
            // SAFETY: a listed context is open. This is the child's own copy of it, and the child
            // has one thread. An inline verb fails if its operation is missing.
            unsafe {
                (*raw).ops = sys::ibv_context_ops {
                    post_send: Some(refuse_post),
                    post_recv: Some(refuse_post),
                    post_srq_recv: Some(refuse_post),
                    ..Default::default()
                };
                (*raw).abi_compat = ptr::null_mut();
            }
        }
    }
}

/// Says that no request was queued, which a missing operation would leave open.
unsafe extern "C" fn refuse_post<Queue, Request>(
    _: *mut Queue,
    first: *mut Request,
    refused: *mut *mut Request,
) -> c_int {
    // SAFETY: the caller of a post passes room for this pointer.
    unsafe { refused.write(first) };
    libc::ENODEV
}
