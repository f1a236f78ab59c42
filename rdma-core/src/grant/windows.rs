//! The type 2 memory windows of one queue pair.
//!
//! Two rules hold here. A granted buffer leaves only after its window was invalidated or
//! deallocated. A window is not deallocated while a queued request names it, because the device
//! could give its number to another window and apply the request to that one.

#![allow(unsafe_code, reason = "calls verbs")]

use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rdma_sys_gen as sys;

use crate::queue::move_to_error;
use crate::{Buffer, ProtectionDomain, Result};

/// A window's place in its table.
pub(crate) type WindowId = u32;

/// A key has an 8-bit tag, so one more bind would revive the window's first key.
const BINDS_PER_WINDOW: u8 = u8::MAX;

/// Shared by the queue pair, its completion queue and its grants.
#[derive(Debug)]
pub(crate) struct Windows {
    domain: ProtectionDomain,
    table: Mutex<Table>,
}

#[derive(Debug)]
struct Table {
    /// `None` once the queue pair is being destroyed.
    queue_pair: Option<NonNull<sys::ibv_qp>>,
    windows: Vec<Window>,
    idle: Vec<WindowId>,
}

// SAFETY: verbs may be called on these objects from any thread.
unsafe impl Send for Table {}

#[derive(Debug, Default)]
struct Window {
    /// `None` before allocation and after deallocation.
    raw: Option<NonNull<sys::ibv_mw>>,
    binds: u8,
    bind_queued: bool,
    invalidate_queued: bool,
    /// The buffer of a grant that has ended, until revocation is confirmed.
    parked: Option<Buffer>,
}

impl Drop for Window {
    fn drop(&mut self) {
        if self.raw.is_some() {
            std::mem::forget(self.parked.take());
        }
    }
}

/// A window that is ready to be bound.
pub(super) struct Unbound {
    pub(super) id: WindowId,
    pub(super) raw: NonNull<sys::ibv_mw>,
    pub(super) next_key: u32,
}

impl Windows {
    /// # Safety
    /// `queue_pair` must stay live until [`detach`](Self::detach) is called.
    pub(crate) unsafe fn new(domain: &ProtectionDomain, queue_pair: NonNull<sys::ibv_qp>) -> Self {
        let table = Table {
            queue_pair: Some(queue_pair),
            windows: Vec::new(),
            idle: Vec::new(),
        };
        Self {
            domain: domain.clone(),
            table: Mutex::new(table),
        }
    }

    /// Takes a window for a bind. `bind_ended` or `bind_refused` must follow.
    pub(super) fn take(&self) -> Result<Unbound> {
        let mut table = self.lock();
        let id = table.idle.pop().unwrap_or_else(|| {
            table.windows.push(Window::default());
            (table.windows.len() - 1) as WindowId
        });
        let raw = match table.windows[id as usize].raw {
            Some(raw) => raw,
            None => self.allocate().inspect_err(|_| table.idle.push(id))?,
        };
        let window = &mut table.windows[id as usize];
        window.raw = Some(raw);
        window.binds += 1;
        window.bind_queued = true;
        // SAFETY: the window is live.
        let next_key = sys::ibv_inc_rkey(unsafe { (*raw.as_ptr()).rkey });
        Ok(Unbound { id, raw, next_key })
    }

    /// Providers read the present key from the window, and leave it to us to keep it current.
    pub(super) fn set_key(&self, id: WindowId, key: u32) {
        if let Some(raw) = self.lock().windows[id as usize].raw {
            // SAFETY: the window is live, and the lock keeps it so.
            unsafe { (*raw.as_ptr()).rkey = key };
        }
    }

    /// Puts back a window whose bind never entered the queue.
    pub(super) fn bind_refused(&self, id: WindowId) {
        let mut table = self.lock();
        let window = &mut table.windows[id as usize];
        window.binds -= 1;
        window.bind_queued = false;
        table.idle.push(id);
    }

    /// Notes that the bind has left the queue. Gives the buffer of a grant dropped meanwhile.
    pub(crate) fn bind_ended(&self, id: WindowId) -> Option<Buffer> {
        let mut table = self.lock();
        let window = &mut table.windows[id as usize];
        window.bind_queued = false;
        if window.parked.is_none() || window.invalidate_queued {
            return None;
        }
        self.force_release(&mut table, id)
    }

    /// Holds `buffer` for an invalidation. [`invalidate_ended`](Self::invalidate_ended) must follow.
    pub(super) fn park(&self, id: WindowId, buffer: Buffer) {
        let window = &mut self.lock().windows[id as usize];
        window.invalidate_queued = true;
        window.parked = Some(buffer);
    }

    /// Notes that the invalidation has left the queue, or never entered it.
    pub(crate) fn invalidate_ended(&self, id: WindowId, succeeded: bool) -> Option<Buffer> {
        let mut table = self.lock();
        let window = &mut table.windows[id as usize];
        window.invalidate_queued = false;
        if window.bind_queued {
            return None;
        }
        if !succeeded || window.binds == BINDS_PER_WINDOW {
            return self.force_release(&mut table, id);
        }
        let buffer = window.parked.take();
        table.idle.push(id);
        buffer
    }

    /// Ends a grant without an invalidation.
    pub(super) fn abandon(&self, id: WindowId, buffer: Buffer) -> Option<Buffer> {
        let mut table = self.lock();
        let window = &mut table.windows[id as usize];
        window.parked = Some(buffer);
        if window.bind_queued && window.raw.is_some() {
            return None;
        }
        self.force_release(&mut table, id)
    }

    /// Stops using the queue pair, so that it can be destroyed.
    pub(crate) fn detach(&self) {
        self.lock().queue_pair = None;
    }

    /// Revokes every grant.
    ///
    /// # Safety
    /// The queue pair must be in the error state or destroyed, so that it executes nothing more.
    pub(crate) unsafe fn deallocate_all(&self) {
        for window in &mut self.lock().windows {
            self.deallocate(window);
        }
    }

    /// Deallocates the window, failing the connection if that helps, and gives the parked buffer.
    /// If the device still refuses, window and buffer stay here for good.
    fn force_release(&self, table: &mut Table, id: WindowId) -> Option<Buffer> {
        let window = &mut table.windows[id as usize];
        if !self.deallocate(window) {
            // SAFETY: the queue pair is live until `detach`, which needs the lock that we hold.
            let _ = unsafe { move_to_error(self.domain.context(), table.queue_pair?) };
            if !self.deallocate(window) {
                return None;
            }
        }
        let buffer = window.parked.take();
        table.idle.push(id);
        buffer
    }

    fn allocate(&self) -> Result<NonNull<sys::ibv_mw>> {
        // SAFETY: the domain is live.
        let raw = unsafe { sys::ibv_alloc_mw(self.domain.as_raw(), sys::IBV_MW_TYPE_2) };
        self.domain.context().created("ibv_alloc_mw", Ok(raw))
    }

    fn deallocate(&self, window: &mut Window) -> bool {
        let Some(raw) = window.raw else { return true };
        // SAFETY: the window is live, and no request that names it can still execute.
        let done = self.domain.context().destroyed(
            "ibv_dealloc_mw",
            Ok(unsafe { sys::ibv_dealloc_mw(raw.as_ptr()) }),
        );
        if done {
            (window.raw, window.binds) = (None, 0);
        }
        done
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
