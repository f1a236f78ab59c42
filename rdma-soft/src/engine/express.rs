//! The short way for the common case: a small message on a healthy reliable connection.
//!
//! Both functions either do the whole job or decline it. They report no error, as the general
//! path meets the same obstacle and knows what it means.

use rdma_sys_gen::*;

use super::Resources;
use super::cq::Completion;
use super::qp::Qp;
use crate::memory::Span;
use crate::wire::{Header, MAX_PAYLOAD, Op, Record, flag};

impl Qp {
    /// Writes a request straight from the program's list into the ring, and gives its number.
    #[inline(always)]
    pub fn send_at_once<'a>(
        &mut self,
        shared: &Resources,
        mut header: Header,
        flags: ibv_send_flags,
        list: &[ibv_sge],
        read_inline: impl Fn(&ibv_sge) -> Span<'a>,
    ) -> Option<u32> {
        let plain = matches!(header.op, Op::Send | Op::Write)
            && header.length as usize <= MAX_PAYLOAD
            && flags & IBV_SEND_FENCE == 0;
        let unhindered = self.sends.started == self.sends.posted && !shared.sabotage.transfers_held;
        if !(plain && unhindered && self.is_reliable() && shared.port_is_up(self.attr.port_num)) {
            return None;
        }
        self.piggyback(&mut header);
        let outbound = self
            .requester
            .links
            .first_mut()
            .filter(|outbound| !outbound.link.is_closed())?;
        let fill = |mut room: Span<'_>| {
            for element in list.iter().filter(|element| element.length != 0) {
                let bytes = match flags & IBV_SEND_INLINE {
                    0 => shared.keys.local(self.pd, element, 0).ok_or(())?,
                    _ => read_inline(element),
                };
                room.copy_from(bytes);
                room = room.skip(bytes.len());
            }
            Ok(())
        };
        if outbound.link.push(&header, header.length as usize, fill) != Ok::<bool, ()>(true) {
            return None;
        }
        let number = outbound.next_request;
        outbound.next_request = number.wrapping_add(1);
        Some(number)
    }

    /// Delivers a SEND that is one record into the first element of the next receive.
    #[inline(always)]
    pub fn receive_at_once(
        &mut self,
        shared: &mut Resources,
        position: usize,
        record: &Record,
    ) -> Option<()> {
        let (header, reliable, accessor) = (&record.header, self.is_reliable(), self.accessor());
        let inbound = &mut self.inbound[position];
        let fresh = inbound.offset == 0 && inbound.receive.is_none() && !inbound.starved;
        if !(reliable && fresh && record.is_whole_send() && !header.has(flag::INVALIDATE)) {
            return None;
        }
        let queue = &mut shared.recv_queues[self.recv_queue];
        let element = queue
            .next_element()
            .filter(|element| element.length >= header.length)?;
        let memory = shared
            .keys
            .local(queue.pd, element, IBV_ACCESS_LOCAL_WRITE)?;
        memory.copy_from(inbound.link.payload_of(record));
        let slot = queue.posted.pop_front()?;
        let completion = Completion {
            wr_id: queue.finish(slot),
            status: IBV_WC_SUCCESS,
            opcode: IBV_WC_RECV,
            byte_len: header.length,
            immediate: header.immediate,
            flags: if header.has(flag::IMMEDIATE) {
                IBV_WC_WITH_IMM
            } else {
                0
            },
            qp_num: self.number,
            qp_serial: accessor.qp,
            ..Completion::default()
        };
        inbound.finish_message();
        inbound.link.consume(record);
        shared.complete(self.recv_cq, completion, header.has(flag::SOLICITED));
        Some(())
    }
}
