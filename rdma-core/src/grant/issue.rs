//! Granting and revoking on a queue pair.

#![allow(unsafe_code, reason = "opens memory to a peer")]

use std::sync::Arc;

use rdma_sys_gen as sys;

use super::exposed::Exposed;
use super::{Grant, Key, RemoteRegion, Revocation, Rights, WindowId};
use crate::memory::Registration;
use crate::{Buffer, Error, QueuePair, Refused, Result};

/// mlx5 refuses to bind more.
const MAX_WINDOW_BYTES: usize = 1 << 31;

impl QueuePair {
    /// Lets the peer reach the buffer's present length, and nothing around it.
    ///
    /// With memory windows this takes a send slot, and the key works on this
    /// connection only. Otherwise the range is registered again, which counts against the
    /// locked-memory limit, and the key works on every connection of the domain.
    #[doc(alias = "ibv_bind_mw")]
    pub fn grant(&mut self, buffer: Buffer, rights: Rights) -> Result<Grant, Refused<Buffer>> {
        let (start, len) = (buffer.start(), buffer.len());
        match self.open(&buffer, rights.intersection(Rights::all())) {
            Ok((key, remote_key)) => Ok(Grant {
                // SAFETY: the grant owns the buffer for as long as it can be used, and never
                // derefs it.
                bytes: unsafe { Exposed::new(start, len) },
                remote: RemoteRegion {
                    address: start.addr() as u64,
                    length: len as u64,
                    key: remote_key,
                },
                held: Some((buffer, key)),
            }),
            Err(error) => Err(Refused {
                error,
                returned: buffer,
            }),
        }
    }

    /// Locks the peer out, and gives the buffer back once the device has confirmed it.
    ///
    /// A peer that uses the key afterwards fails the whole connection, so agree with it first.
    /// The grant is returned if the send queue is full or it is another queue pair's.
    #[doc(alias = "IBV_WR_LOCAL_INV")]
    pub fn revoke(
        &mut self,
        mut grant: Grant,
        tag: u64,
    ) -> Result<Revocation, Box<Refused<Option<Grant>>>> {
        let refuse = |error, returned| Err(Box::new(Refused { error, returned }));
        let Some((_, Key::Window(windows, id))) = &grant.held else {
            return grant.revoke_now().map_or_else(
                || refuse(Error::Quarantined, None),
                |buffer| Ok(Revocation::Done(buffer)),
            );
        };
        if !Arc::ptr_eq(windows, self.windows()) {
            return refuse(
                Error::InvalidInput("the grant was made by another queue pair".into()),
                Some(grant),
            );
        }
        if self.send_room() == 0 {
            return refuse(Error::QueueFull, Some(grant));
        }
        let id = *id;
        if let Some((buffer, _)) = grant.held.take() {
            self.windows().park(id, buffer);
        }
        match self.sends().invalidate(id, grant.remote.key, tag) {
            Ok(()) => Ok(Revocation::Queued),
            Err(error) => match self.windows().invalidate_ended(id, false) {
                Some(buffer) => Ok(Revocation::Done(buffer)),
                None => refuse(error, None),
            },
        }
    }

    fn open(&mut self, buffer: &Buffer, rights: Rights) -> Result<(Key, u32)> {
        self.sends().check_buffer(buffer)?;
        let (start, len) = (buffer.start(), buffer.len());
        if len == 0 {
            return Ok((Key::None, 0));
        }
        if self.uses_windows() && len <= MAX_WINDOW_BYTES {
            let range = sys::ibv_mw_bind_info {
                mr: buffer.as_raw(),
                addr: start.addr() as u64,
                length: len as u64,
                mw_access_flags: rights.bits(),
            };
            if let Some((id, key)) = self.bind_window(range)? {
                return Ok((Key::Window(self.windows().clone(), id), key));
            }
        }
        let local = if rights.contains(Rights::WRITE) {
            sys::IBV_ACCESS_LOCAL_WRITE
        } else {
            0
        };
        // SAFETY: the buffer goes into a `Grant`, which lends no reference and keeps it until
        // `deregister` succeeds.
        let registration =
            unsafe { Registration::new(self.domain(), start, len, rights.bits() | local) }?;
        let key = registration.remote_key();
        Ok((Key::Region(registration), key))
    }

    /// Gives `None` if the device has run out of windows.
    fn bind_window(&mut self, range: sys::ibv_mw_bind_info) -> Result<Option<(WindowId, u32)>> {
        self.sends().check_room()?;
        let Ok(window) = self.windows().take() else {
            return Ok(None);
        };
        // SAFETY: `Windows` keeps the window until the bind has ended, and the buffer behind
        // `range` until the window is revoked.
        if let Err(error) = unsafe {
            self.sends()
                .bind(window.id, window.raw.as_ptr(), window.next_key, range)
        } {
            self.windows().bind_refused(window.id);
            return Err(error);
        }
        self.windows().set_key(window.id, window.next_key);
        Ok(Some((window.id, window.next_key)))
    }
}
