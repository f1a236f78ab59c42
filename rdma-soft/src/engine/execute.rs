//! The execution of one record from a peer.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rdma_sys_gen::*;
use zerocopy::IntoBytes;

use super::Resources;
use super::cq::Completion;
use super::datagram::{GRH_LEN, routing_header};
use super::keys::PLAIN_LOADS;
use super::qp::Qp;
use crate::host;
use crate::memory::Span;
use crate::wire::{Corrupt, Header, MAX_PAYLOAD, Op, Record, flag};

#[derive(PartialEq, Eq)]
pub(super) enum Step {
    /// A record was consumed, or part of a READ's response was written.
    Advanced,
    /// For a record, a receive, or room for a response.
    Waiting,
}

/// Why a request cannot be executed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    Invalid,
    Access,
    NoReceive,
    /// The receive is unfit, and completes with this status.
    Receive(ibv_wc_status),
}

impl From<Corrupt> for Refusal {
    fn from(_: Corrupt) -> Self {
        Self::Invalid
    }
}

/// The wait that a `min_rnr_timer` code stands for.
fn rnr_wait(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 655_360,
        1 => 10,
        _ => (20 + 10 * u64::from(code % 2)) << (code / 2 - 1),
    })
}

impl Qp {
    #[inline(never)]
    pub fn execute(
        &mut self,
        shared: &mut Resources,
        position: usize,
        record: &Record,
        reclaimed: &mut bool,
    ) -> Result<Step, Refusal> {
        let (header, length, reliable) = (&record.header, record.payload_len(), self.is_reliable());
        // Otherwise a receive could be credited with bytes that were written elsewhere.
        let inbound = &mut self.inbound[position];
        if std::mem::replace(&mut inbound.op, header.op) != header.op && inbound.offset > 0 {
            return Err(Refusal::Invalid);
        }
        let finished = match (header.op, self.transport) {
            (Op::Send | Op::Write, IBV_QPT_RC | IBV_QPT_UC) | (Op::Datagram, IBV_QPT_UD) => {
                let end = self.inbound[position].offset + length;
                if end > header.length as usize {
                    return Err(Refusal::Invalid);
                }
                let last = end == header.length as usize;
                if !self.inbound[position].discarding {
                    match self.deliver(shared, position, record, last) {
                        Ok(()) => {}
                        Err(Refusal::NoReceive | Refusal::Access) if !reliable => {
                            self.inbound[position].discarding = true;
                            self.inbound[position]
                                .abandon_message(&mut shared.recv_queues[self.recv_queue]);
                        }
                        Err(Refusal::NoReceive) => return self.await_receive(shared, position),
                        Err(refusal) => return Err(refusal),
                    }
                } else if reliable {
                    // Its receive went to another link, and the sender must learn of the loss.
                    return Err(Refusal::NoReceive);
                }
                self.inbound[position].offset = end;
                last
            }
            (Op::Read | Op::CompareSwap | Op::FetchAdd, IBV_QPT_RC) => {
                match self.respond(shared, position, record)? {
                    Some(true) => true,
                    Some(false) => return Ok(Step::Advanced),
                    // Looking for room once per pass bounds the time for which the lock is held.
                    None if std::mem::replace(reclaimed, true) => return Ok(Step::Waiting),
                    None => {
                        self.inbound[position].link.reclaim();
                        return self.execute(shared, position, record, reclaimed);
                    }
                }
            }
            _ => return Err(Refusal::Invalid),
        };
        let inbound = &mut self.inbound[position];
        if finished {
            (inbound.offset, inbound.discarding) = (0, false);
            inbound.finish_messages(1);
        }
        inbound.link.consume(record);
        Ok(Step::Advanced)
    }

    /// Keeps a message for as long as its sender would have retried it.
    #[cold]
    fn await_receive(&mut self, shared: &mut Resources, position: usize) -> Result<Step, Refusal> {
        let inbound = &mut self.inbound[position];
        match inbound.hello.rnr_retry {
            0 => return Err(Refusal::NoReceive),
            retries @ 1..7 => {
                let patience = rnr_wait(self.attr.min_rnr_timer) * retries;
                if Instant::now()
                    >= *inbound
                        .deadline
                        .get_or_insert_with(|| shared.deadline_for(self.number, patience))
                {
                    return Err(Refusal::NoReceive);
                }
            }
            _ => {}
        }
        inbound.starved = true;
        shared.starved.insert(self.number);
        shared.recv_queues[self.recv_queue].starved = true;
        Ok(Step::Waiting)
    }

    /// The whole range that a one-sided request names.
    #[inline]
    fn target<'a>(
        &self,
        shared: &'a Resources,
        header: &Header,
        access: u32,
    ) -> Result<Span<'a>, Refusal> {
        if self.attr.qp_access_flags & access & !PLAIN_LOADS == 0 {
            return Err(Refusal::Access);
        }
        if header.length == 0 {
            return Ok(Span::of(&mut []));
        }
        shared
            .keys
            .remote(
                self.accessor(),
                header.key,
                header.address,
                header.length,
                access,
            )
            .ok_or(Refusal::Access)
    }

    /// Places one record of a SEND, a WRITE or a datagram.
    #[inline]
    fn deliver(
        &mut self,
        shared: &mut Resources,
        position: usize,
        record: &Record,
        last: bool,
    ) -> Result<(), Refusal> {
        let header = &record.header;
        let (write, datagram) = (header.op == Op::Write, header.op == Op::Datagram);
        if datagram && header.key != self.attr.qkey {
            return Err(Refusal::Access);
        }
        let needs_receive = !write || last && header.has(flag::IMMEDIATE);
        if self.inbound[position].receive.is_none() && needs_receive {
            if self.links_compete() {
                self.give_up_partial_message(shared);
            }
            let inbound = &mut self.inbound[position];
            inbound.receive = Some(
                shared
                    .take_receive(self.recv_queue)
                    .ok_or(Refusal::NoReceive)?,
            );
            (inbound.starved, inbound.deadline) = (false, None);
        }
        let inbound = &self.inbound[position];
        let payload = inbound.link.payload_of(record);
        let lead = if datagram { GRH_LEN } else { 0 };
        if write {
            let target: Span<'_> = self.target(shared, header, IBV_ACCESS_REMOTE_WRITE)?;
            (shared.keys).place(|| header.key, target.skip(inbound.offset), payload);
        } else if let Some(slot) = inbound.receive {
            let queue = &shared.recv_queues[self.recv_queue];
            let (receive, list) = queue.get(slot);
            if u64::from(header.length) + lead as u64 > receive.capacity {
                return Err(Refusal::Receive(IBV_WC_LOC_LEN_ERR));
            }
            let scatter = |offset: usize, bytes: Span<'_>| {
                shared
                    .keys
                    .scatter(queue.pd, list, offset, bytes)
                    .ok_or(Refusal::Receive(IBV_WC_LOC_PROT_ERR))
            };
            if datagram && header.has(flag::GLOBAL) {
                scatter(0, Span::of(&mut routing_header(header)))?;
            }
            scatter(lead + inbound.offset, payload)?;
        }
        if last {
            self.complete_receive(shared, position, header, lead)?;
        }
        Ok(())
    }

    #[inline]
    fn complete_receive(
        &mut self,
        shared: &mut Resources,
        position: usize,
        header: &Header,
        lead: usize,
    ) -> Result<(), Refusal> {
        let mut flags = 0;
        if header.has(flag::INVALIDATE) {
            shared
                .keys
                .invalidate(self.accessor(), header.immediate, true)
                .ok_or(Refusal::Access)?;
            flags |= IBV_WC_WITH_INV;
        }
        let Some(slot) = self.inbound[position].receive.take() else {
            return Ok(());
        };
        if header.has(flag::IMMEDIATE) {
            flags |= IBV_WC_WITH_IMM;
        }
        if header.has(flag::GLOBAL) {
            flags |= IBV_WC_GRH;
        }
        let datagram = header.op == Op::Datagram;
        let wr_id = shared.recv_queues[self.recv_queue].finish(slot);
        let completion = Completion {
            opcode: if header.op == Op::Write {
                IBV_WC_RECV_RDMA_WITH_IMM
            } else {
                IBV_WC_RECV
            },
            byte_len: header.length.wrapping_add(lead as u32),
            immediate: header.immediate,
            src_qp: if datagram {
                self.inbound[position].hello.source
            } else {
                0
            },
            slid: if datagram && shared.profile.infiniband {
                host::lid()
            } else {
                0
            },
            flags,
            ..self.completion(wr_id, IBV_WC_SUCCESS)
        };
        shared.complete(self.recv_cq, completion, header.has(flag::SOLICITED));
        Ok(())
    }

    /// Writes one record of a response, if there is room, and gives whether it was the last.
    fn respond(
        &mut self,
        shared: &Resources,
        position: usize,
        record: &Record,
    ) -> Result<Option<bool>, Refusal> {
        let header = &record.header;
        let read = header.op == Op::Read;
        let well_formed = read
            || header.length == 8 && header.address.is_multiple_of(8) && shared.profile.atomics;
        if !well_formed || header.immediate > self.attr.max_dest_rd_atomic.into() {
            return Err(Refusal::Invalid);
        }
        let access = if read {
            IBV_ACCESS_REMOTE_READ
        } else {
            IBV_ACCESS_REMOTE_ATOMIC
        };
        let (target, may_vanish) = match self.target(shared, header, access | PLAIN_LOADS) {
            Ok(target) => (target, false),
            Err(_) => (self.target(shared, header, access)?, true),
        };
        let inbound = &mut self.inbound[position];
        let mut operands = [0u64; 2];
        Span::of(operands.as_mut_bytes()).copy_from(inbound.link.payload_of(record));
        let rest = target.skip(inbound.offset);
        let length = rest.len().min(MAX_PAYLOAD);
        let response = Header {
            op: Op::Response,
            ack: inbound.next_request(),
            ..Header::default()
        };
        let mode = inbound.link.copy_mode_for(length);
        let written = inbound.link.push(&response, length, |payload| {
            if may_vanish {
                return payload.copy_carefully(rest).ok_or(Refusal::Access);
            }
            if read {
                payload.fill_from(rest, mode);
                return Ok(());
            }
            let [word] = rest.atomics(0).ok_or(Refusal::Invalid)?;
            let old = match header.op {
                Op::FetchAdd => word.fetch_add(operands[0], SeqCst),
                _ => word
                    .compare_exchange(operands[0], operands[1], SeqCst, SeqCst)
                    .unwrap_or_else(|old| old),
            };
            payload.copy_from(Span::of(&mut old.to_ne_bytes()));
            Ok::<(), Refusal>(())
        })?;
        if written {
            inbound.offset += length;
        }
        Ok(written.then_some(length == rest.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_codes_follow_the_specification() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 31].map(|code| rnr_wait(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 491_520]);
    }
}
