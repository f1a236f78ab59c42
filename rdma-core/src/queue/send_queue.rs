//! Turns work into the device's requests, and decides which of them are signaled.
//!
//! A request is signaled if half the queue has gone by without a signal, or if it is the last of a
//! post and something since the last signal holds memory. So slots always come free, and no buffer
//! waits for later traffic.

#![allow(unsafe_code, reason = "calls verbs")]

use std::ptr::{self, NonNull};

use rdma_sys_gen as sys;

use super::move_to_error;
use super::ring::Producer;
use super::slot::{Kind, Slot, WorkId};
use super::work::{Action, Work};
use crate::grant::WindowId;
use crate::{Buffer, Error, ProtectionDomain, Refused, RemoteRegion, Result};

/// Longer runs save nothing more, and make a poll retire many slots at once.
const MAX_UNSIGNALED: u32 = 64;

#[derive(Clone, Copy, Default)]
struct Request {
    header: sys::ibv_send_wr,
    range: sys::ibv_sge,
}

#[derive(Clone, Copy)]
pub(super) struct SendLimits {
    pub(super) depth: u32,
    pub(super) max_inline: u32,
    pub(super) max_message_size: u32,
}

pub(crate) struct SendQueue {
    raw: NonNull<sys::ibv_qp>,
    domain: ProtectionDomain,
    slots: Producer<Slot>,
    id: WorkId,
    /// The first `staged` are waiting for `submit`, and match the newest slots.
    requests: Box<[Request]>,
    staged: usize,
    unsignaled: u32,
    signal_interval: u32,
    unsignaled_hold_memory: bool,
    connected: bool,
    limits: SendLimits,
}

// SAFETY: verbs may be called from any thread, and the pointers in `requests` are only read by the
// `submit` that follows their staging.
unsafe impl Send for SendQueue {}
// SAFETY: shared access reads no pointer.
unsafe impl Sync for SendQueue {}

impl SendQueue {
    /// # Safety
    /// `raw` must be live whenever a method is called, and `slots` must be leaked unless it is
    /// destroyed before this value is dropped.
    pub(super) unsafe fn new(
        raw: NonNull<sys::ibv_qp>,
        domain: ProtectionDomain,
        slots: Producer<Slot>,
        id: WorkId,
        limits: SendLimits,
    ) -> Self {
        Self {
            raw,
            domain,
            slots,
            id,
            requests: vec![Request::default(); limits.depth as usize].into(),
            staged: 0,
            unsignaled: 0,
            signal_interval: (limits.depth / 2).clamp(1, MAX_UNSIGNALED),
            unsignaled_hold_memory: false,
            connected: false,
            limits,
        }
    }

    pub(super) fn set_connected(&mut self) {
        self.connected = true;
    }

    #[inline]
    pub(super) fn room(&self) -> u32 {
        self.slots.room()
    }

    #[inline]
    pub(super) fn max_inline(&self) -> usize {
        self.limits.max_inline as usize
    }

    pub(super) fn leak(&self) {
        self.slots.leak();
    }

    #[inline]
    pub(crate) fn check_room(&self) -> Result<()> {
        if !self.connected {
            return Err(invalid(format_args!("the queue pair is not connected yet")));
        }
        if self.room() == 0 {
            Err(Error::QueueFull)
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(crate) fn check_buffer(&self, buffer: &Buffer) -> Result<()> {
        buffer.check_domain(&self.domain)
    }

    /// Providers disagree on their errors for bad requests, and some do not check at all.
    #[inline]
    fn check(&self, action: &Action<'_>) -> Result<()> {
        self.check_room()?;
        let (buffer, length) = match action {
            Action::SendInline(bytes) if bytes.len() > self.max_inline() => {
                return Err(invalid(format_args!(
                    "{} bytes exceed the inline limit of {}; send a buffer",
                    { bytes.len() },
                    self.max_inline()
                )));
            }
            Action::SendInline(_) => return Ok(()),
            Action::Write(buffer, target) if buffer.len() as u64 > target.length => {
                return Err(invalid(format_args!(
                    "{} bytes do not fit in a remote region of {}",
                    buffer.len(),
                    { target.length }
                )));
            }
            Action::Read(buffer, source) if source.length > buffer.capacity() as u64 => {
                return Err(buffer.too_small(source.length as usize));
            }
            Action::Send(buffer) | Action::Write(buffer, _) => (buffer, buffer.len() as u64),
            Action::Read(buffer, source) => (buffer, source.length),
        };
        if length > self.limits.max_message_size.into() {
            return Err(invalid(format_args!(
                "{} bytes exceed the device's message limit of {}",
                { length },
                self.limits.max_message_size
            )));
        }
        self.check_buffer(buffer)
    }

    /// # Safety
    /// Inline bytes must stay valid until `submit` or `discard_staged`.
    #[inline(always)]
    pub(super) unsafe fn stage(&mut self, work: Work<'_>) -> Result<(), Refused<Option<Buffer>>> {
        if let Err(error) = self.check(&work.action) {
            return Err(Refused {
                error,
                returned: work.into_buffer(),
            });
        }
        let range_of = |buffer: &Buffer, length: usize| sys::ibv_sge {
            addr: buffer.start().expose_provenance() as u64,
            length: length as u32,
            lkey: buffer.registration().local_key(),
        };
        let (opcode, kind, range, remote, buffer) = match work.action {
            Action::Send(buffer) => (
                sys::IBV_WR_SEND,
                Kind::Send,
                range_of(&buffer, buffer.len()),
                None,
                Some(buffer),
            ),
            Action::SendInline(bytes) => {
                let range = sys::ibv_sge {
                    addr: bytes.as_ptr().expose_provenance() as u64,
                    length: bytes.len() as u32,
                    lkey: 0,
                };
                (sys::IBV_WR_SEND, Kind::InlineSend, range, None, None)
            }
            Action::Write(buffer, target) => (
                sys::IBV_WR_RDMA_WRITE,
                Kind::Write,
                range_of(&buffer, buffer.len()),
                Some(target),
                Some(buffer),
            ),
            Action::Read(buffer, source) => {
                let range = range_of(&buffer, source.length as usize);
                (
                    sys::IBV_WR_RDMA_READ,
                    Kind::Read {
                        length: range.length,
                    },
                    range,
                    Some(source),
                    Some(buffer),
                )
            }
        };
        let inline =
            opcode != sys::IBV_WR_RDMA_READ && (1..=self.limits.max_inline).contains(&range.length);
        // SAFETY: `check` found room.
        let header = unsafe {
            self.push(
                opcode,
                range,
                Slot {
                    buffer,
                    tag: work.tag,
                    kind,
                },
            )
        };
        if inline {
            header.send_flags |= sys::IBV_SEND_INLINE;
        }
        if let Some(remote) = remote {
            aim(header, remote);
        }
        Ok(())
    }

    /// # Safety
    /// `window` must stay live until the bind ends, and `range` until the window is revoked.
    pub(crate) unsafe fn bind(
        &mut self,
        id: WindowId,
        window: *mut sys::ibv_mw,
        key: u32,
        range: sys::ibv_mw_bind_info,
    ) -> Result<()> {
        let header = self.push_control(sys::IBV_WR_BIND_MW, Kind::Bind(id), 0)?;
        header.__bindgen_anon_2.bind_mw.mw = window;
        header.__bindgen_anon_2.bind_mw.rkey = key;
        header.__bindgen_anon_2.bind_mw.bind_info = range;
        Ok(self.submit()?)
    }

    pub(crate) fn invalidate(&mut self, id: WindowId, key: u32, tag: u64) -> Result<()> {
        self.push_control(sys::IBV_WR_LOCAL_INV, Kind::Invalidate(id), tag)?
            .__bindgen_anon_1
            .invalidate_rkey = key;
        Ok(self.submit()?)
    }

    fn push_control(
        &mut self,
        opcode: sys::ibv_wr_opcode,
        kind: Kind,
        tag: u64,
    ) -> Result<&mut sys::ibv_send_wr> {
        self.check_room()?;
        // SAFETY: there is room.
        Ok(unsafe {
            self.push(
                opcode,
                sys::ibv_sge::default(),
                Slot {
                    buffer: None,
                    tag,
                    kind,
                },
            )
        })
    }

    /// # Safety
    /// There must be room.
    #[inline(always)]
    unsafe fn push(
        &mut self,
        opcode: sys::ibv_wr_opcode,
        range: sys::ibv_sge,
        slot: Slot,
    ) -> &mut sys::ibv_send_wr {
        self.unsignaled_hold_memory |= !matches!(slot.kind, Kind::InlineSend);
        self.unsignaled += 1;
        let signaled = self.unsignaled >= self.signal_interval;
        if signaled {
            (self.unsignaled, self.unsignaled_hold_memory) = (0, false);
        }
        let request = &mut self.requests[self.staged];
        self.staged += 1;
        // SAFETY: the caller found room.
        request.header.wr_id = self.id.with_sequence(unsafe { self.slots.stage(slot) });
        request.header.opcode = opcode;
        // An earlier invalidation leaves its key here, and rxe refuses a bind that has one.
        request.header.__bindgen_anon_1.imm_data = 0;
        request.header.send_flags = if signaled { sys::IBV_SEND_SIGNALED } else { 0 };
        // Providers differ on empty ranges, and some take a length of 0 for 2 GiB.
        request.header.num_sge = (range.length > 0).into();
        request.range = range;
        &mut request.header
    }

    /// Posts what is staged. On an error, only requests that the device never queued are undone.
    #[inline]
    pub(super) fn submit(&mut self) -> Result<(), Refused<Vec<Buffer>>> {
        match self.post_staged() {
            Ok(()) => Ok(()),
            Err((code, refused)) => self.recover(code, refused),
        }
    }

    /// On an error, gives its code and the first request that was not queued, if there is one.
    #[inline]
    fn post_staged(&mut self) -> Result<(), (i32, *mut sys::ibv_send_wr)> {
        let Some(last) = self.staged.checked_sub(1) else {
            return Ok(());
        };
        if self.unsignaled_hold_memory {
            self.requests[last].header.send_flags |= sys::IBV_SEND_SIGNALED;
            (self.unsignaled, self.unsignaled_hold_memory) = (0, false);
        }
        let requests = self.requests.as_mut_ptr();
        let (mut first, mut refused) = (ptr::null_mut(), ptr::null_mut());
        // The completion can be polled on another thread before the post returns.
        self.slots.publish();
        // SAFETY: the staged requests are within `requests`. Their buffers are in the ring until
        // they complete, and their inline bytes are valid by `stage`'s contract.
        let code = unsafe {
            for request in (0..=last).rev().map(|index| requests.add(index)) {
                (*request).header.next = first;
                (*request).header.sg_list = &raw mut (*request).range;
                first = &raw mut (*request).header;
            }
            sys::ibv_post_send(self.raw.as_ptr(), first, &mut refused)
        };
        if code != 0 {
            return Err((code, refused));
        }
        self.staged = 0;
        Ok(())
    }

    #[cold]
    fn recover(
        &mut self,
        code: i32,
        refused: *mut sys::ibv_send_wr,
    ) -> Result<(), Refused<Vec<Buffer>>> {
        let failure = self.domain.context().check("ibv_post_send", Ok(code));
        let Some((queued, returned)) = self.undo_from(refused) else {
            // Everything is queued, so everything must end through the completion queue.
            self.fail();
            return Ok(());
        };
        if queued > 0 {
            self.retire_tail();
        }
        failure.map_err(|error| Refused { error, returned })
    }

    /// Undoes `refused` and what follows it, and tells how many requests came before.
    fn undo_from(&mut self, refused: *mut sys::ibv_send_wr) -> Option<(usize, Vec<Buffer>)> {
        let staged = std::mem::take(&mut self.staged);
        let queued = self.requests[..staged]
            .iter()
            .position(|request| ptr::eq(&request.header, refused))?;
        self.staged = staged - queued;
        Some((queued, self.discard_staged()))
    }

    /// The request that would have been signaled was refused, so another takes its place.
    fn retire_tail(&mut self) {
        if let Ok(header) = self.push_control(sys::IBV_WR_RDMA_WRITE, Kind::Marker, 0) {
            aim(header, RemoteRegion::default());
        }
        if let Err((_, refused)) = self.post_staged() {
            self.undo_from(refused);
            self.fail();
        }
    }

    #[inline]
    pub(super) fn has_staged(&self) -> bool {
        self.staged > 0
    }

    /// Takes back the newest `staged` slots, which the device never got.
    #[cold]
    pub(super) fn discard_staged(&mut self) -> Vec<Buffer> {
        // SAFETY: no completion names these slots, and the consumer pops none past a named one
        // while the queue pair lives.
        let slots = (0..std::mem::take(&mut self.staged)).map(|_| unsafe { self.slots.retract() });
        let mut buffers: Vec<Buffer> = slots.filter_map(|slot| slot.buffer).collect();
        buffers.reverse();
        // A signal may have been among them, so the next request has one.
        (self.unsignaled, self.unsignaled_hold_memory) = (self.signal_interval, false);
        buffers
    }

    fn fail(&self) {
        // SAFETY: the queue pair is live.
        if let Err(error) = unsafe { move_to_error(self.domain.context(), self.raw) } {
            tracing::error!(%error, "buffers stay queued until their queue pair is dropped");
        }
    }
}

#[inline]
fn aim(header: &mut sys::ibv_send_wr, remote: RemoteRegion) {
    header.wr.rdma.remote_addr = remote.address;
    header.wr.rdma.rkey = remote.key;
}

#[cold]
fn invalid(message: std::fmt::Arguments<'_>) -> Error {
    Error::InvalidInput(message.to_string())
}
