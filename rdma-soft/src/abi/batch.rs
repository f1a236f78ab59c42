//! The requests that `ibv_wr_*` builds, kept until they are posted all together or not at all.

use rdma_sys_gen::*;
use rustix::io::Errno;

use crate::memory::Span;
use crate::{Result, require};

/// Each request's list, and each inline element's bytes, are kept as offsets until the end.
#[derive(Default)]
pub(super) struct Batch {
    requests: Vec<ibv_send_wr>,
    elements: Vec<ibv_sge>,
    inline: Vec<u8>,
    max_inline: usize,
    operations: u64,
    error: Option<Errno>,
}

impl Batch {
    pub fn new(operations: u64, cap: &ibv_qp_cap) -> Self {
        Self {
            operations,
            max_inline: cap.max_inline_data as usize,
            ..Self::default()
        }
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.elements.clear();
        self.inline.clear();
        self.error = None;
    }

    /// Begins a request, which needs the QP to have been created with the bit `operation`.
    pub fn add(&mut self, operation: ibv_qp_create_send_ops_flags, request: ibv_send_wr) {
        if self.operations & u64::from(operation) == 0 {
            self.error = Some(Errno::OPNOTSUPP);
        }
        self.requests.push(request);
    }

    /// The request being built, whose data must be set only once.
    fn awaiting_data(&mut self) -> Result<&mut ibv_send_wr> {
        self.requests
            .last_mut()
            .filter(|request| request.num_sge == 0)
            .ok_or(Errno::INVAL)
    }

    pub fn set_address(
        &mut self,
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    ) -> Result<()> {
        let request = self.requests.last_mut().ok_or(Errno::INVAL)?;
        request.wr.ud = ibv_send_wr__bindgen_ty_2__bindgen_ty_3 {
            ah,
            remote_qpn,
            remote_qkey,
        };
        Ok(())
    }

    pub fn set_list(&mut self, list: &[ibv_sge]) -> Result<()> {
        self.awaiting_data()?.num_sge = list.len().try_into().or(Err(Errno::INVAL))?;
        self.elements.extend_from_slice(list);
        Ok(())
    }

    pub fn set_inline<'a>(&mut self, pieces: impl Iterator<Item = Span<'a>>) -> Result<()> {
        self.awaiting_data()?.send_flags |= IBV_SEND_INLINE;
        let start = self.inline.len();
        for piece in pieces {
            let end = self.inline.len();
            require(piece.len() <= self.max_inline - (end - start), Errno::INVAL)?;
            self.inline.resize(end + piece.len(), 0);
            Span::of(&mut self.inline[end..]).copy_from(piece);
        }
        self.set_list(&[ibv_sge {
            addr: start as u64,
            length: (self.inline.len() - start) as u32,
            lkey: 0,
        }])
    }

    /// Builders return nothing, so their errors wait for the end.
    pub fn note(&mut self, outcome: Result<()>) {
        self.error = self.error.or(outcome.err());
    }

    /// The finished requests, which point into this batch.
    pub fn finish(&mut self) -> Result<&[ibv_send_wr]> {
        self.error.map_or(Ok(()), Err)?;
        let mut rest = self.elements.as_mut_slice();
        for request in &mut self.requests {
            let list;
            (list, rest) = rest.split_at_mut(request.num_sge as usize);
            if request.send_flags & IBV_SEND_INLINE != 0 {
                list.iter_mut().for_each(|element| {
                    element.addr += self.inline.as_ptr().expose_provenance() as u64
                });
            }
            request.sg_list = list.as_mut_ptr();
        }
        Ok(&self.requests)
    }
}
