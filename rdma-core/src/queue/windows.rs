//! The memory windows that are bound through one queue pair.
//!
//! Two rules hold here. Granted memory leaves only after its window was invalidated or
//! deallocated. A window is not deallocated while a queued request names it, because the device
//! could give its number to another window and apply the request to that one.

#![allow(unsafe_code, reason = "calls verbs")]

use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard};

use rdma_sys_gen as sys;

use super::move_to_error;
use crate::{Memory, ProtectionDomain, Result};

/// A key has an 8-bit tag, so a window is retired before its first key comes round again.
const KEYS_PER_WINDOW: u8 = 254;

/// Whose requests a window serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WindowKind {
    /// Type 2.
    Connection,
    /// Type 1.
    Domain,
}

/// A window's place in its table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WindowId {
    index: u32,
    pub(crate) kind: WindowKind,
}

/// Shared by the queue pair, its completion queues and its grants.
#[derive(Debug)]
pub(crate) struct Windows {
    domain: ProtectionDomain,
    table: Mutex<Table>,
    /// Set if the device would neither stop nor destroy the queue pair.
    pub(crate) runs_on: AtomicBool,
}

#[derive(Debug, Default)]
struct Table {
    /// `None` once the queue pair is being destroyed or reset.
    queue_pair: Option<NonNull<sys::ibv_qp>>,
    windows: Vec<Window>,
    /// By kind.
    idle: [Vec<WindowId>; 2],
}

// SAFETY: verbs may be called on these objects from any thread.
unsafe impl Send for Table {}

#[derive(Debug, Default)]
struct Window {
    /// `None` before allocation and after deallocation.
    raw: Option<NonNull<sys::ibv_mw>>,
    keys_used: u8,
    /// The key that it granted last. A bind that is refused does not change it.
    last_key: Option<u32>,
    /// The key that works, until the peer has invalidated it.
    live_key: Option<u32>,
    bind_queued: bool,
    invalidate_queued: bool,
    /// Of the grant that it serves. It ends when the memory leaves.
    #[cfg(feature = "checking")]
    permit: Option<rdma_soft::checking::Permit>,
    /// The memory of a grant that has ended, until revocation is confirmed.
    retained: Option<Memory>,
}

impl Drop for Window {
    fn drop(&mut self) {
        if self.raw.is_some() {
            #[cfg(feature = "checking")]
            std::mem::forget(self.permit.take());
            std::mem::forget(self.retained.take());
        }
    }
}

impl Table {
    fn window(&mut self, id: WindowId) -> &mut Window {
        &mut self.windows[id.index as usize]
    }

    fn release(&mut self, id: WindowId) -> Option<Memory> {
        self.idle[id.kind as usize].push(id);
        self.window(id).live_key = None;
        #[cfg(feature = "checking")]
        drop(self.window(id).permit.take());
        self.window(id).retained.take()
    }
}

impl Windows {
    /// # Safety
    /// `queue_pair` must stay live until [`detach`](Self::detach) is called.
    pub(crate) unsafe fn new(domain: &ProtectionDomain, queue_pair: NonNull<sys::ibv_qp>) -> Self {
        Self {
            domain: domain.clone(),
            runs_on: AtomicBool::new(false),
            table: Mutex::new(Table {
                queue_pair: Some(queue_pair),
                ..Table::default()
            }),
        }
    }

    /// Has `post` queue a bind of an idle window and give its key. After a success,
    /// [`bind_ended`](Self::bind_ended) must follow. Gives `None` if the device has no more windows.
    pub(crate) fn bind(
        &self,
        kind: WindowKind,
        post: impl FnOnce(WindowId, *mut sys::ibv_mw, u32) -> Result<u32>,
    ) -> Option<Result<(WindowId, u32)>> {
        let mut table = self.lock();
        let id = table.idle[kind as usize].pop().unwrap_or_else(|| {
            table.windows.push(Window::default());
            WindowId {
                index: (table.windows.len() - 1) as u32,
                kind,
            }
        });
        let window = table.window(id);
        window.raw = window.raw.or_else(|| self.allocate(kind));
        let posted = window.raw.map(|raw| {
            // SAFETY: the window is live.
            let present = unsafe { (*raw.as_ptr()).rkey };
            let tags = self.domain.context().tags();
            let last_key = window.last_key.unwrap_or_else(|| tags.last_key(present));
            post(id, raw.as_ptr(), sys::ibv_inc_rkey(last_key))
        });
        if let Some(Ok(key)) = posted {
            // Unbinding a type 1 window uses up a key too.
            window.keys_used += if kind == WindowKind::Domain { 2 } else { 1 };
            (window.last_key, window.live_key) = (Some(key), Some(key));
            window.bind_queued = true;
        } else {
            table.release(id);
        }
        Some(posted?.map(|key| (id, key)))
    }

    #[cfg(feature = "checking")]
    pub(crate) fn hold_permit(&self, id: WindowId, permit: Option<rdma_soft::checking::Permit>) {
        self.lock().window(id).permit = permit;
    }

    /// Notes that the bind has left the queue. Gives the memory of a grant dropped meanwhile.
    pub(crate) fn bind_ended(&self, id: WindowId) -> Option<Memory> {
        let mut table = self.lock();
        let window = table.window(id);
        window.bind_queued = false;
        if window.retained.is_none() || window.invalidate_queued {
            return None;
        }
        self.force_release(&mut table, id)
    }

    /// Notes that a peer's send has invalidated `key`.
    pub(crate) fn invalidated_by_peer(&self, key: u32) {
        if let Some(window) = self
            .lock()
            .windows
            .iter_mut()
            .find(|window| window.live_key == Some(key))
        {
            window.live_key = None;
        }
    }

    /// Has `post` queue an invalidation, unless the memory can be given back at once. With
    /// `Ok(None)`, [`invalidate_ended`](Self::invalidate_ended) must follow. With an error, the
    /// memory is quarantined or waits for its bind, as if its grant had been dropped.
    pub(crate) fn invalidate(
        &self,
        id: WindowId,
        memory: Memory,
        post: impl FnOnce(*mut sys::ibv_mw) -> Result<()>,
    ) -> Result<Option<Memory>> {
        let mut table = self.lock();
        let window = table.window(id);
        window.retained = Some(memory);
        let (Some(raw), true) = (window.raw, window.live_key.is_some() || window.bind_queued)
        else {
            // The peer's invalidation may have been of an earlier key with the same value.
            return self
                .force_release(&mut table, id)
                .map(Some)
                .ok_or(crate::Error::Quarantined);
        };
        match post(raw.as_ptr()) {
            Ok(()) => {
                window.invalidate_queued = true;
                Ok(None)
            }
            Err(error) if window.bind_queued => Err(error),
            Err(error) => self.force_release(&mut table, id).map(Some).ok_or(error),
        }
    }

    /// Notes that the invalidation has left the queue, which its bind did earlier.
    pub(crate) fn invalidate_ended(&self, id: WindowId, succeeded: bool) -> Option<Memory> {
        let mut table = self.lock();
        table.window(id).invalidate_queued = false;
        if succeeded {
            self.recycle(&mut table, id)
        } else {
            self.force_release(&mut table, id)
        }
    }

    /// Ends a grant without an invalidation.
    pub(crate) fn abandon(&self, id: WindowId, memory: Memory) -> Option<Memory> {
        self.domain.context().origin().check().ok()?;
        let mut table = self.lock();
        let window = table.window(id);
        window.retained = Some(memory);
        if window.bind_queued && window.raw.is_some() {
            return None;
        }
        self.force_release(&mut table, id)
    }

    /// Fails the connection, as the last resort of a revocation.
    pub(crate) fn fail_connection(&self) {
        if !self.domain.context().origin().is_inherited() {
            self.fail_locked(&self.lock());
        }
    }

    /// Stops using the queue pair, so that it can be destroyed.
    pub(crate) fn detach(&self) {
        self.lock().queue_pair = None;
    }

    /// Revokes every grant, and tells whether that worked.
    ///
    /// # Safety
    /// The queue pair must be failed, reset or destroyed, so that it executes nothing more.
    pub(crate) unsafe fn deallocate_all(&self) -> bool {
        self.lock()
            .windows
            .iter_mut()
            .filter_map(|window| (!self.deallocate(window)).then_some(()))
            .count()
            == 0
    }

    /// Releases a window whose key is known to be dead.
    fn recycle(&self, table: &mut Table, id: WindowId) -> Option<Memory> {
        if table.window(id).keys_used >= KEYS_PER_WINDOW {
            self.force_release(table, id)
        } else {
            table.release(id)
        }
    }

    /// Deallocates the window, failing the connection if that helps, and gives the retained memory.
    /// If the device still refuses, window and memory stay here for good.
    fn force_release(&self, table: &mut Table, id: WindowId) -> Option<Memory> {
        if !self.deallocate(table.window(id)) {
            self.fail_locked(table);
            if !self.deallocate(table.window(id)) {
                return None;
            }
        }
        table.release(id)
    }

    fn fail_locked(&self, table: &Table) {
        if let Some(queue_pair) = table.queue_pair {
            // SAFETY: the queue pair is live until `detach`, which needs the lock that we hold.
            let _ = unsafe { move_to_error(self.domain.context(), queue_pair) };
        }
    }

    fn allocate(&self, kind: WindowKind) -> Option<NonNull<sys::ibv_mw>> {
        let kind = match kind {
            WindowKind::Connection => sys::IBV_MW_TYPE_2,
            WindowKind::Domain => sys::IBV_MW_TYPE_1,
        };
        // SAFETY: the domain is live.
        NonNull::new(unsafe { sys::ibv_alloc_mw(self.domain.as_raw(), kind) })
    }

    fn deallocate(&self, window: &mut Window) -> bool {
        let Some(raw) = window.raw else { return true };
        if let Some(key) = window.last_key {
            self.domain.context().tags().remember(key);
        }
        // SAFETY: the window is live, and no request that names it can still execute.
        let deallocated = unsafe { sys::ibv_dealloc_mw(raw.as_ptr()) };
        let done = self
            .domain
            .context()
            .destroyed("ibv_dealloc_mw", Ok(deallocated));
        if done {
            (window.raw, window.keys_used, window.last_key) = (None, 0, None);
        }
        done
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.domain.context().origin().lock(&self.table)
    }
}
