//! Keeps a forked child away from its parent's connections.
//!
//! A fork waits until no context is locked, so the child finds each one whole. The child then fails
//! every QP without a word to its peer, and closes its copies of the sockets, which would otherwise
//! hide the parent's death.
//!
//! A fork also waits while a thread of ours starts or ends. `std` then holds a lock, on which every
//! thread of the child would wait for ever.

#![allow(unsafe_code, reason = "holds locks across `fork`")]

use std::mem::forget;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::thread::{self, JoinHandle};

use rustix::io::Errno;

use super::{OPEN, open_contexts, process};
use crate::{Result, host, memlock};

/// Must be called before the first use of [`OPEN`].
pub(super) fn install_handlers() {
    // Not a `Once`, on which a child would wait for ever if the fork interrupted it.
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.swap(true, Relaxed) {
        // SAFETY: the C library calls the first before a fork, and one of the others after it.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
    }
}

/// `work` must run until its context closes, which holds forks back too.
pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (_no_forks, started) = (open_contexts(), Arc::new(Barrier::new(2)));
    let (builder, inside) = (
        thread::Builder::new().name("rdma-soft".into()),
        started.clone(),
    );
    let run = move || {
        inside.wait();
        work();
    };
    let thread = process::with_signals_blocked(|| builder.spawn(run)).map_err(|_| Errno::AGAIN)?;
    started.wait();
    Ok(thread)
}

extern "C" fn prepare() {
    let open = OPEN.lock();
    open.values().for_each(|device| forget(device.lock()));
    forget(open);
}

unsafe extern "C" fn in_parent() {
    // SAFETY: `prepare` has forgotten these guards, on this thread.
    unsafe {
        for device in OPEN.resume().values() {
            drop(device.engine.resume());
        }
    }
}

unsafe extern "C" fn in_child() {
    // SAFETY: `prepare` has forgotten this guard, on the thread that this one is a copy of.
    let open = unsafe { OPEN.resume() };
    for device in open.values() {
        // SAFETY: as above.
        let mut engine = unsafe { device.engine.resume() };
        device.mark_inherited();
        engine.leave_to_parent();
    }
    memlock::forget_charges();
    host::forget_identity();
}
