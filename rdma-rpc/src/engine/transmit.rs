//! Posts what the sessions have queued: one doorbell for all of a session's messages.

use std::time::Instant;

use rdma_core::{Buffer, Error, QueuePair, Result, Work};
use rdma_mempool::Pool;

use super::channel::{Channel, Connection};
use super::memory::pool_error;
use super::{ChannelKey, Engine, Resources, find};
use crate::agenda::Agenda;
use crate::protocol::Protocol;

/// Buffers for the messages that are too long to go inline.
pub(super) struct SendBuffers {
    /// Kept from the receives, so that sessions can send when no more memory can be registered.
    spare: Vec<Buffer>,
    pool: Pool,
}

impl SendBuffers {
    const RESERVE: usize = 2;
    const MAX_SPARE: usize = 16;

    pub(super) fn new(pool: Pool) -> Self {
        Self {
            spare: Vec::with_capacity(Self::MAX_SPARE),
            pool,
        }
    }

    pub(super) fn reserve(&mut self) -> Result<()> {
        while self.spare.len() < Self::RESERVE {
            self.spare.push(self.pool.try_take().map_err(pool_error)?);
        }
        Ok(())
    }

    pub(super) fn put_back(&mut self, buffer: Option<Buffer>) {
        if self.spare.len() < Self::MAX_SPARE {
            self.spare.extend(buffer);
        }
    }

    /// With none to be had, the spare ones are in flight and will come back.
    fn holding(&mut self, message: &[u8]) -> Option<Result<Buffer>> {
        let mut buffer = self.spare.pop().or_else(|| self.pool.try_take().ok())?;
        buffer.clear();
        Some(buffer.extend_from_slice(message).map(|()| buffer))
    }
}

impl Engine {
    /// Does what the listed sessions need, and tells whether there was anything.
    #[inline]
    pub(super) fn visit_busy(&mut self) -> bool {
        self.agenda.take_busy(&mut self.visiting) && self.visit_all()
    }

    /// Sends a full batch at once. Otherwise the two sides would take turns, each idle while the
    /// other works through every call in flight.
    pub(crate) fn flush(&mut self, key: ChannelKey) {
        let Some(channel) = find(&mut self.channels, key) else {
            return;
        };
        let Some(connection) = channel.line.sound() else {
            return;
        };
        let sent = connection.send(
            &mut channel.queue_pair,
            &mut channel.session.protocol.borrow_mut(),
            &mut self.resources.send_buffers,
            &self.agenda,
        );
        if let Err(error) = sent {
            self.break_channel(key, error);
        }
    }

    fn visit_all(&mut self) -> bool {
        let mut worked = false;
        for index in 0..self.visiting.len() {
            let key = self.visiting[index];
            let Some(channel) = find(&mut self.channels, key) else {
                continue;
            };
            match channel.visit(&mut self.resources, &self.agenda) {
                Ok(visit) => {
                    worked |= visit.worked;
                    channel.session.stay_busy(visit.unfinished);
                    if let Some(deadline) = visit.next_deadline {
                        self.timers.bring_forward(key, &mut channel.due, deadline);
                    }
                }
                Err(error) => self.break_channel(key, error),
            }
        }
        self.visiting.clear();
        if worked {
            self.agenda.rotate_busy();
        }
        worked
    }
}

struct Visit {
    worked: bool,
    /// Whether something waits for room or memory, and so for another visit.
    unfinished: bool,
    next_deadline: Option<Instant>,
}

impl Channel {
    #[inline]
    fn visit(&mut self, resources: &mut Resources, agenda: &Agenda) -> Result<Visit> {
        let protocol = &mut *self.session.protocol.borrow_mut();
        let (mut worked, mut unfinished) = (false, false);
        if let Some(connection) = self.line.sound().filter(|connection| connection.ready) {
            let queue_pair = &mut self.queue_pair;
            if protocol.has_chores() {
                protocol.do_chores(Instant::now);
            }
            // Messages go first, so that transfers cannot keep them out of the send queue.
            worked = connection.send(queue_pair, protocol, &mut resources.send_buffers, agenda)?;
            if protocol.has_transfers() {
                // A step that fails its call frees a slot, which is a chore for the next visit.
                unfinished = connection.advance(queue_pair, protocol, resources, agenda)?;
                worked |= unfinished;
                unfinished |= protocol.has_transfers();
            }
            unfinished |= protocol.can_transmit();
        }
        if !protocol.woken.is_empty() {
            resources.woken.append(&mut protocol.woken);
        }
        Ok(Visit {
            worked,
            unfinished,
            next_deadline: protocol.next_deadline(),
        })
    }
}

impl Connection {
    /// Takes the waiting steps of large payloads, and tells whether there were any.
    #[inline(never)]
    fn advance(
        &mut self,
        queue_pair: &mut QueuePair,
        protocol: &mut Protocol,
        resources: &mut Resources,
        agenda: &Agenda,
    ) -> Result<bool> {
        let granted = self.grants.advance(queue_pair, protocol, &resources.bulk)?;
        let moved = (self.transfers).advance(queue_pair, protocol, resources, agenda)?;
        let sent = self.send(queue_pair, protocol, &mut resources.send_buffers, agenda)?;
        Ok(granted | moved | sent)
    }

    /// Tells whether any message was posted.
    #[inline]
    fn send(
        &mut self,
        queue_pair: &mut QueuePair,
        protocol: &mut Protocol,
        buffers: &mut SendBuffers,
        agenda: &Agenda,
    ) -> Result<bool> {
        if !self.ready || !protocol.can_transmit() {
            return Ok(false);
        }
        let sent = post_messages(queue_pair, protocol, buffers)?;
        protocol.transmitted(sent);
        if sent > 0 {
            self.liveness.spoke();
            agenda.count(|statistics| statistics.messages_sent += sent as u64);
        }
        Ok(sent > 0)
    }
}

fn post_messages(
    queue_pair: &mut QueuePair,
    protocol: &mut Protocol,
    buffers: &mut SendBuffers,
) -> Result<usize> {
    let max_inline = queue_pair.max_inline();
    let mut batch = queue_pair.batch();
    let mut failure = None;
    let sent = protocol.transmit(|message| {
        if batch.room() == 0 {
            return false;
        }
        let pushed = if message.len() <= max_inline {
            batch.push(Work::send_inline(message)).map_err(Error::from)
        } else {
            let Some(buffer) = buffers.holding(message) else {
                return false;
            };
            buffer.and_then(|buffer| Ok(batch.push(Work::send(buffer))?))
        };
        pushed.map_err(|error| failure = Some(error)).is_ok()
    });
    batch.submit()?;
    failure.map_or(Ok(sent), Err)
}
