//! Turns work into the device's requests, and decides which of them are signaled.
//!
//! A request is signaled if half the queue has gone by without a signal, or if it is the last of a
//! post and something since the last signal awaits a completion. So slots always come free, and no
//! memory waits for later traffic.

#![allow(unsafe_code, reason = "calls verbs")]

mod control;
mod inline;
mod iwarp;
mod pages;
mod recovery;

use std::ptr::{self, NonNull};

use rdma_sys_gen as sys;

use super::slot::{Kind, Slot, Slots};
use super::transport::Transport;
use super::work::{Work, WorkHeader};
use crate::error::invalid;
use crate::{AddressHandle, Error, Memory, Operation, ProtectionDomain, Refused, Result, Status};

/// Longer runs save nothing more, and make a poll retire many slots at once.
const MAX_UNSIGNALED: u32 = 64;

#[derive(Clone, Copy)]
pub(super) struct SendLimits {
    pub(super) max_segments: u32,
    pub(super) max_inline: u32,
    pub(super) max_message_size: u32,
    /// The `IBV_ODP_SUPPORT_*` bits of its transport.
    pub(super) paged_operations: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Closed {
    NotConnected,
    /// A slot may have no request behind it, and a later completion would pass it off as a success.
    Failed,
}

pub(crate) struct SendQueue {
    raw: NonNull<sys::ibv_qp>,
    domain: ProtectionDomain,
    slots: Slots,
    /// The first `staged` are waiting for `submit`, and match the newest slots.
    requests: Vec<sys::ibv_send_wr>,
    /// `max_segments` for each request.
    ranges: Vec<sys::ibv_sge>,
    staged: usize,
    unsignaled: u32,
    signal_interval: u32,
    unsignaled_are_awaited: bool,
    /// Why nothing may be posted, if so.
    closed: Option<Closed>,
    /// The most bytes that the short ways take inline: none while it is closed.
    short_limit: usize,
    limits: SendLimits,
    /// The id of the last request whose memory earlier ones [borrow](pages).
    last_lender: u64,
}

// SAFETY: verbs may be called from any thread, and the pointers in `requests` are only read by the
// `submit` that follows their staging.
unsafe impl Send for SendQueue {}
// SAFETY: shared access reads no pointer.
unsafe impl Sync for SendQueue {}

impl SendQueue {
    /// # Safety
    /// `raw` must be live, and the slots' reservation not ended, whenever a method is called.
    pub(super) unsafe fn new(
        raw: NonNull<sys::ibv_qp>,
        domain: ProtectionDomain,
        slots: Slots,
        limits: SendLimits,
    ) -> Self {
        let depth = slots.ring.room();
        let limits = SendLimits {
            max_inline: limits.max_inline.min(limits.max_message_size),
            max_segments: limits.max_segments.max(1),
            ..limits
        };
        // siw lends the pages of an unsignaled request to TCP, and never says when that is done.
        let most_unsignaled: u32 = match domain.device().limits().is_iwarp {
            true => 1,
            false => MAX_UNSIGNALED,
        };
        Self {
            raw,
            domain,
            slots,
            requests: vec![sys::ibv_send_wr::default(); depth as usize],
            ranges: vec![sys::ibv_sge::default(); depth as usize * limits.max_segments as usize],
            staged: 0,
            unsignaled: 0,
            signal_interval: (depth / 2).clamp(1, most_unsignaled),
            unsignaled_are_awaited: false,
            closed: Some(Closed::NotConnected),
            short_limit: 0,
            last_lender: 0,
            limits,
        }
    }

    /// The error of a queue pair that has lost its send queue.
    pub(super) fn missing() -> Error {
        invalid!("the queue pair's reset failed; reset it again or drop it")
    }

    #[inline(always)]
    pub(super) fn refuse_as_missing<T: Transport>(work: Work<'_, T>) -> Refused<Option<Memory>> {
        let (_, _, returned, _) = work.into_parts();
        Refused {
            error: Self::missing(),
            returned,
        }
    }

    /// Every use starts here, because a forgotten [`Batch`](super::Batch) may have left requests
    /// whose inline bytes are gone.
    #[inline]
    pub(super) fn settled(&mut self) -> &mut Self {
        if self.staged > 0 {
            self.discard_staged();
        }
        self
    }

    pub(super) fn set_connected(&mut self) {
        self.closed
            .take_if(|closed| *closed == Closed::NotConnected);
        if self.closed.is_none() {
            self.short_limit = self.limits.max_inline as usize;
        }
    }

    #[inline(always)]
    fn can_carry(&self, header: WorkHeader) -> bool {
        !header.has_immediate() || self.domain.device().limits().immediates
    }

    pub(super) fn max_message_size(&self) -> usize {
        self.limits.max_message_size as usize
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    #[inline]
    pub(super) fn room(&self) -> u32 {
        self.slots.ring.room()
    }

    #[inline(always)]
    pub(crate) fn check_room(&self) -> Result<()> {
        if self.closed.is_none() && self.room() > 0 {
            return Ok(());
        }
        Err(self.no_room())
    }

    #[cold]
    fn no_room(&self) -> Error {
        match self.closed {
            Some(Closed::NotConnected) => invalid!("the queue pair is not connected yet"),
            Some(Closed::Failed) => Status::Flushed.into(),
            None => Error::QueueFull,
        }
    }

    /// # Safety
    /// Inline bytes must stay valid until `submit` or `settled`.
    #[inline(always)]
    pub(super) unsafe fn stage(
        &mut self,
        header: WorkHeader,
        inline: &[u8],
        memory: Option<Memory>,
        destination: Option<AddressHandle>,
    ) -> Result<(), Refused<Option<Memory>>> {
        // Apart, so that the compiler sees that this slot owns nothing.
        if memory.is_none() && destination.is_none() {
            std::mem::forget((memory, destination));
            // SAFETY: the caller keeps the bytes.
            return unsafe { self.stage_inline(header, inline) }.map_err(|error| Refused {
                error,
                returned: None,
            });
        }
        match self.prepare(header, inline, memory.as_ref(), destination.as_ref()) {
            Ok(kind) => {
                let memory: Option<Memory> = match (kind, memory) {
                    (Kind::Fetching { .. }, Some(memory))
                        if self.domain.device().limits().is_iwarp =>
                    {
                        Some(self.open_sink(memory).map_err(|refused| Refused {
                            error: refused.error,
                            returned: Some(refused.returned),
                        })?)
                    }
                    (_, memory) => memory,
                };
                let slot = Slot {
                    #[cfg(feature = "checking")]
                    permit: self.permit_next(kind),
                    memory,
                    destination,
                    tag: header.tag,
                    kind,
                };
                // SAFETY: `prepare` found room.
                unsafe { self.push(slot) };
                Ok(())
            }
            Err(error) => Err(Refused {
                error,
                returned: memory,
            }),
        }
    }

    /// Checks the work and writes the next request. Providers disagree on their errors for bad
    /// requests, and some do not check at all.
    #[inline(always)]
    fn prepare(
        &mut self,
        header: WorkHeader,
        inline: &[u8],
        memory: Option<&Memory>,
        destination: Option<&AddressHandle>,
    ) -> Result<Kind> {
        self.check_room()?;
        let SendLimits {
            max_segments,
            max_inline,
            max_message_size,
            paged_operations,
        } = self.limits;
        let ranges =
            &mut self.ranges[self.staged * max_segments as usize..][..max_segments as usize];
        let (count, bytes, on_host) = match memory {
            Some(memory) => {
                let description = memory.describe(&self.domain, header.usage(), ranges)?;
                if description.on_demand && paged_operations & header.paging_bit() == 0 {
                    return Err(self
                        .domain
                        .context()
                        .unsupported("on-demand paging for such work"));
                }
                (description.ranges, description.bytes, description.on_host)
            }
            None => {
                let length = inline.len();
                if length > max_inline as usize {
                    return Err(too_long(
                        length as u64,
                        "inline",
                        max_inline,
                        "; use a buffer",
                    ));
                }
                ranges[0] = inline::range_of(inline);
                (usize::from(length > 0), length as u64, true)
            }
        };
        if bytes > max_message_size.into() {
            return Err(too_long(bytes, "message", max_message_size, ""));
        }
        let kind = header.kind(bytes, memory.is_none())?;
        let fetches = matches!(kind, Kind::Fetching { .. });
        if fetches {
            self.check_fetch(header.operation(), count)?;
        }
        let can_carry: bool = self.can_carry(header);
        let request = &mut self.requests[self.staged];
        header.encode(request)?;
        if !can_carry {
            return Err(self.domain.context().unsupported("immediates"));
        }
        if let Some(destination) = destination {
            if *destination.domain() != self.domain {
                return Err(invalid!(
                    "the address handle belongs to another protection domain"
                ));
            }
            destination.aim(request);
        }
        let copies = !fetches && on_host && (1..=max_inline.into()).contains(&bytes);
        request.send_flags = header.flags | if copies { sys::IBV_SEND_INLINE } else { 0 };
        request.num_sge = count as i32;
        // SAFETY: `check_room` has passed.
        unsafe { self.link_next() };
        Ok(kind)
    }

    /// Points the next request at its ranges and at the request after it, and gives it.
    ///
    /// # Safety
    /// There must be room.
    #[inline(always)]
    unsafe fn link_next(&mut self) -> *mut sys::ibv_send_wr {
        let first_range = self.staged * self.limits.max_segments as usize;
        // SAFETY: there is a request for each slot, and `max_segments` ranges for each request.
        unsafe {
            let request = self.requests.as_mut_ptr().add(self.staged);
            (*request).sg_list = self.ranges.as_mut_ptr().add(first_range);
            (*request).next = request.add(1);
            request
        }
    }

    /// For the request that was just prepared.
    #[cfg(feature = "checking")]
    fn permit_next(&self, kind: Kind) -> Option<rdma_soft::checking::Permit> {
        let ranges = &self.ranges[self.staged * self.limits.max_segments as usize..];
        let list = &ranges[..self.requests[self.staged].num_sge as usize];
        let is_written = matches!(kind, Kind::Fetching { .. });
        Some(self.domain.checker()?.permit_request(list, is_written))
    }

    fn check_fetch(&self, operation: Operation, ranges: usize) -> Result<()> {
        let limits = self.domain.device().limits();
        let most = match operation {
            Operation::Atomic if !limits.atomics => {
                return Err(self.domain.context().unsupported("atomics"));
            }
            Operation::Atomic => 1,
            _ => limits.max_read_segments as usize,
        };
        if ranges > most {
            Err(invalid!(
                "this device scatters such work into at most {most} pieces, not {ranges}"
            ))
        } else {
            Ok(())
        }
    }

    /// Stages the next request, which is written already.
    ///
    /// # Safety
    /// There must be room.
    #[inline(always)]
    unsafe fn push(&mut self, slot: Slot) {
        self.unsignaled_are_awaited |= !matches!(slot.kind, Kind::Silent(..));
        // SAFETY: the caller found room. There is a request for each slot, staged or not.
        unsafe {
            let request = self.requests.as_mut_ptr().add(self.staged);
            (*request).wr_id = self.slots.id.with_sequence(self.slots.ring.stage(slot));
            self.staged += 1;
            self.unsignaled += 1;
            if self.unsignaled >= self.signal_interval
                || (*request).send_flags & sys::IBV_SEND_SIGNALED != 0
            {
                self.signal(request);
            }
        }
    }

    /// # Safety
    /// `request` must be that of the newest slot, which is staged and counted as unsignaled.
    #[inline]
    unsafe fn signal(&mut self, request: *mut sys::ibv_send_wr) {
        // SAFETY: the caller vouches for both.
        let slot = unsafe {
            (*request).send_flags |= sys::IBV_SEND_SIGNALED;
            self.slots.ring.newest()
        };
        // Each datagram owns its destination.
        if let (Kind::Silent(_, run), None, false) = (
            &mut slot.kind,
            &slot.destination,
            self.unsignaled_are_awaited,
        ) {
            *run = self.unsignaled - 1;
        }
        (self.unsignaled, self.unsignaled_are_awaited) = (0, false);
    }

    /// Posts what is staged. On an error, only requests that the device never queued are undone.
    #[inline(always)]
    pub(super) fn submit(&mut self) -> Result<(), Refused<Vec<Memory>>> {
        match self.post_staged() {
            Ok(()) => Ok(()),
            Err(failure) => self.recover(failure),
        }
    }

    #[inline(always)]
    fn post_staged(&mut self) -> Result<(), recovery::FailedPost> {
        let Some(last) = self.staged.checked_sub(1) else {
            return Ok(());
        };
        if self.unsignaled_are_awaited {
            self.requests[last].send_flags |= sys::IBV_SEND_SIGNALED;
            (self.unsignaled, self.unsignaled_are_awaited) = (0, false);
        }
        let requests = self.requests.as_mut_ptr();
        // SAFETY: the staged requests are in bounds, and each names the next and its ranges. Their
        // memory is in the ring until they complete, and their inline bytes are valid by `stage`'s
        // contract.
        unsafe {
            (*requests.add(last)).next = ptr::null_mut();
            self.post_list(requests)
        }
    }

    /// # Safety
    /// `first` must start a valid list of the staged requests.
    #[inline(always)]
    unsafe fn post_list(
        &mut self,
        first: *mut sys::ibv_send_wr,
    ) -> Result<(), recovery::FailedPost> {
        let mut refused = ptr::null_mut();
        // The completion can be polled on another thread before the post returns.
        self.slots.ring.publish();
        // SAFETY: the queue pair is live, and the caller vouches for the list.
        match unsafe { sys::ibv_post_send(self.raw.as_ptr(), first, &mut refused) } {
            0 => {
                self.staged = 0;
                Ok(())
            }
            code => Err(recovery::FailedPost { code, refused }),
        }
    }
}

#[cold]
fn too_long(bytes: u64, limit: &str, most: u32, remedy: &str) -> Error {
    invalid!("{bytes} bytes exceed the {limit} limit of {most}{remedy}")
}
