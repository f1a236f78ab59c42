//! The storage of a send queue.

use rdma_sys_gen::*;
use rustix::io::Errno;

use super::keys::Bind;
use super::{EMPTY_SGE, filled};
use crate::memory::Span;
use crate::wire::{Header, Op};
use crate::{Result, require};

/// What a send request does.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    /// `operands` are an atomic's; `destination` is a datagram's QP number.
    Transmit {
        header: Header,
        operands: [u64; 2],
        destination: u32,
    },
    Bind(Bind),
    Invalidate(u32),
}

/// A posted send request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub wr_id: u64,
    pub action: Action,
    pub flags: ibv_send_flags,
    pub elements: u32,
    /// Its number on the link, once it is transmitted.
    pub number: u32,
}

impl Request {
    #[inline]
    pub fn opcode_and_length(&self) -> (ibv_wc_opcode, u32) {
        match &self.action {
            Action::Bind(_) => (IBV_WC_BIND_MW, 0),
            Action::Invalidate(_) => (IBV_WC_LOCAL_INV, 0),
            Action::Transmit { header, .. } => match header.op {
                Op::Read => (IBV_WC_RDMA_READ, header.length),
                Op::CompareSwap => (IBV_WC_COMP_SWAP, header.length),
                Op::FetchAdd => (IBV_WC_FETCH_ADD, header.length),
                // mlx5 does not report the length of these, so nobody may rely on it.
                Op::Write => (IBV_WC_RDMA_WRITE, 0),
                _ => (IBV_WC_SEND, 0),
            },
        }
    }
}

/// A ring of requests. The counters wrap, and `released <= finished <= started <= posted`.
pub(super) struct SendQueue {
    requests: Vec<Request>,
    elements: Vec<ibv_sge>,
    inline: Vec<u8>,
    depth: u32,
    max_sge: usize,
    max_inline: usize,
    /// As on mlx5, a slot is free only when a completion at or after it has been polled.
    released: u32,
    pub finished: u32,
    /// Requests that are wholly in the link's ring, or were executed locally.
    pub started: u32,
    pub posted: u32,
}

impl SendQueue {
    pub fn new(cap: &ibv_qp_cap) -> Result<Self> {
        let slots = cap.max_send_wr.next_power_of_two() as usize;
        let blank = Request {
            wr_id: 0,
            action: Action::Invalidate(0),
            flags: 0,
            elements: 0,
            number: 0,
        };
        Ok(Self {
            requests: filled(slots, blank)?,
            elements: filled(slots * cap.max_send_sge as usize, EMPTY_SGE)?,
            inline: filled(slots * cap.max_inline_data as usize, 0)?,
            depth: cap.max_send_wr,
            max_sge: cap.max_send_sge as usize,
            max_inline: cap.max_inline_data as usize,
            released: 0,
            finished: 0,
            started: 0,
            posted: 0,
        })
    }

    #[inline]
    fn slot(&self, count: u32) -> usize {
        count as usize & (self.requests.len() - 1)
    }

    /// Checks that one more request of this shape fits.
    #[inline]
    pub fn admit(&self, flags: ibv_send_flags, elements: usize, length: u64) -> Result<()> {
        require(
            self.posted.wrapping_sub(self.released) < self.depth,
            Errno::NOMEM,
        )?;
        let fits = match flags & IBV_SEND_INLINE {
            0 => elements <= self.max_sge,
            _ => elements <= self.max_sge.max(1) && length <= self.max_inline as u64,
        };
        require(fits, Errno::INVAL)
    }

    /// Keeps the list of the request that is pushed next, or its bytes if it is inline.
    pub fn keep<'a>(
        &mut self,
        flags: ibv_send_flags,
        list: &[ibv_sge],
        read_inline: impl Fn(&ibv_sge) -> Span<'a>,
    ) {
        if flags & IBV_SEND_INLINE == 0 {
            let start = self.slot(self.posted) * self.max_sge;
            self.elements[start..][..list.len()].copy_from_slice(list);
        } else {
            let mut room = self.inline_data(self.posted);
            for element in list {
                room.copy_from(read_inline(element));
                room = room.skip(element.length as usize);
            }
        }
    }

    #[inline]
    pub fn push(&mut self, request: Request) {
        *self.request(self.posted) = request;
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline]
    pub fn request(&mut self, count: u32) -> &mut Request {
        let slot = self.slot(count);
        &mut self.requests[slot]
    }

    /// The list of a request that is not inline.
    #[inline]
    pub fn list(&self, count: u32) -> &[ibv_sge] {
        let slot = self.slot(count);
        &self.elements[slot * self.max_sge..][..self.requests[slot].elements as usize]
    }

    #[inline]
    pub fn inline_data(&mut self, count: u32) -> Span<'_> {
        let start = self.slot(count) * self.max_inline;
        Span::of(&mut self.inline[start..][..self.max_inline])
    }

    #[inline]
    pub fn release(&mut self, count: u32) {
        self.released = count;
    }

    pub fn clear(&mut self) {
        (self.released, self.finished, self.started, self.posted) = (0, 0, 0, 0);
    }
}
