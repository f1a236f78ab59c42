//! The server's reads and writes, in pieces.
//!
//! Messages share the queue with them, so what is on it at once is bounded, or a long transfer
//! would hold up every reply and heartbeat. A next piece takes the send slot that the last one
//! has just freed.

use std::collections::VecDeque;

use rdma_core::{Buffer, Frozen, Memory, QueuePair, RemoteRegion, Result, Work};

use super::Resources;
use super::memory::{Role, deliver};
use crate::Payload;
use crate::agenda::Agenda;
use crate::protocol::{Arrival, Loan, Protocol, Slot, Transfer};

const MAX_PIECE: usize = 2 << 20;
const MAX_BYTES_IN_FLIGHT: u64 = 8 << 20;

/// Those in flight, which complete in the order of their queues here.
#[derive(Default)]
pub(super) struct Transfers {
    reading: VecDeque<Transfer<Option<Loan>>>,
    writing: VecDeque<Writing>,
}

struct Writing {
    slot: Slot,
    length: u64,
    /// What is left of the reply after the piece in flight.
    rest: Option<(Frozen, RemoteRegion)>,
    _loan: Option<Loan>,
}

impl Transfers {
    /// Starts each waiting transfer that can be started, and tells whether there was one.
    pub(super) fn advance(
        &mut self,
        queue_pair: &mut QueuePair,
        protocol: &mut Protocol,
        Resources {
            bulk, admission, ..
        }: &Resources,
        agenda: &Agenda,
    ) -> Result<bool> {
        let stage = |payload: &mut Payload| {
            let staged = bulk.stage(Role::OutgoingReply, payload)?;
            Some(staged.map_err(|error| error.to_string()))
        };
        let lend = |length, landing: Option<Buffer>| match landing {
            Some(buffer) => Some(Ok((buffer, None))),
            None => Some(match bulk.lend(Role::IncomingRequest, length)? {
                Ok((buffer, loan)) => Ok((buffer, Some(loan))),
                Err(error) => Err(error.to_string()),
            }),
        };
        let mut worked = false;
        while queue_pair.send_room() > 0 && self.bytes_in_flight() < MAX_BYTES_IN_FLIGHT {
            if let Some(push) = protocol.next_push(stage) {
                agenda.count(|statistics| statistics.bytes_written += push.remote.length);
                self.start_write(queue_pair, protocol, push)?;
            } else if let Some(pull) = protocol.next_pull(admission, lend) {
                agenda.count(|statistics| statistics.bytes_read += pull.remote.length);
                let (buffer, loan) = pull.memory;
                let reading = Transfer {
                    slot: pull.slot,
                    remote: pull.remote,
                    memory: loan,
                };
                self.read_piece(queue_pair, reading, buffer)?;
            } else {
                break;
            }
            worked = true;
        }
        Ok(worked)
    }

    /// Follows a read's completion, and gives the request if its handler is now to start.
    pub(super) fn read(
        &mut self,
        queue_pair: &mut QueuePair,
        protocol: &mut Protocol,
        buffer: Buffer,
    ) -> Result<Option<Arrival<Payload>>> {
        let Some(reading) = self.reading.pop_front() else {
            return Ok(None);
        };
        if (buffer.len() as u64) < reading.remote.length && !protocol.is_draining(reading.slot) {
            return self.read_piece(queue_pair, reading, buffer).map(|()| None);
        }
        Ok(protocol.pulled(reading.slot, || deliver(buffer, reading.memory)))
    }

    /// Follows a write's completion.
    pub(super) fn wrote(
        &mut self,
        queue_pair: &mut QueuePair,
        protocol: &mut Protocol,
    ) -> Result<()> {
        match self.writing.pop_front() {
            Some(writing) if writing.rest.is_some() => {
                self.write_piece(queue_pair, protocol, writing)
            }
            _ => Ok(()),
        }
    }

    fn bytes_in_flight(&self) -> u64 {
        let reads = self.reading.iter().map(|reading| reading.remote.length);
        let lengths = reads.chain(self.writing.iter().map(|writing| writing.length));
        lengths.map(|length| length.min(MAX_PIECE as u64)).sum()
    }

    fn read_piece(
        &mut self,
        queue_pair: &mut QueuePair,
        reading: Transfer<Option<Loan>>,
        buffer: Buffer,
    ) -> Result<()> {
        let mut piece = after(reading.remote, buffer.len());
        piece.length = piece.length.min(largest_piece(queue_pair) as u64);
        queue_pair.post(Work::read_appending(buffer, piece))?;
        self.reading.push_back(reading);
        Ok(())
    }

    fn start_write(
        &mut self,
        queue_pair: &mut QueuePair,
        protocol: &mut Protocol,
        push: Transfer<(Memory, Option<Loan>)>,
    ) -> Result<()> {
        let (memory, loan) = push.memory;
        let mut writing = Writing {
            slot: push.slot,
            length: push.remote.length,
            rest: None,
            _loan: loan,
        };
        let bytes = match memory {
            Memory::Buffer(buffer) if buffer.len() > largest_piece(queue_pair) => buffer.freeze(),
            Memory::Frozen(frozen) => frozen,
            whole => return self.write(queue_pair, protocol, whole, push.remote, writing),
        };
        writing.rest = Some((bytes, push.remote));
        self.write_piece(queue_pair, protocol, writing)
    }

    fn write_piece(
        &mut self,
        queue_pair: &mut QueuePair,
        protocol: &mut Protocol,
        mut writing: Writing,
    ) -> Result<()> {
        let Some((bytes, target)) = writing.rest.take() else {
            return Ok(());
        };
        let length = bytes.len().min(largest_piece(queue_pair));
        let rest = bytes.slice(length..bytes.len());
        writing.rest =
            (rest.filter(|rest| !rest.is_empty())).map(|rest| (rest, after(target, length)));
        bytes.slice(0..length).map_or(Ok(()), |piece| {
            self.write(queue_pair, protocol, piece.into(), target, writing)
        })
    }

    fn write(
        &mut self,
        queue_pair: &mut QueuePair,
        protocol: &mut Protocol,
        bytes: Memory,
        target: RemoteRegion,
        writing: Writing,
    ) -> Result<()> {
        queue_pair.post(Work::write(bytes, target))?;
        if writing.rest.is_none() {
            protocol.written(writing.slot);
        }
        self.writing.push_back(writing);
        Ok(())
    }
}

fn largest_piece(queue_pair: &QueuePair) -> usize {
    queue_pair.max_message_size().min(MAX_PIECE)
}

/// The region without its first `done` bytes. A lying peer's address may wrap; its device refuses that.
fn after(region: RemoteRegion, done: usize) -> RemoteRegion {
    RemoteRegion {
        address: region.address.wrapping_add(done as u64),
        length: region.length - done as u64,
        ..region
    }
}
