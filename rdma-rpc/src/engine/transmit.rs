//! Posts what the sessions have queued.

use std::time::Instant;

use rdma_core::{Buffer, QueuePair, Result, Work};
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
    #[inline]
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
        let mut sent = 0;
        if self.ready && protocol.has_backlog() {
            sent = post_backlog(queue_pair, protocol, buffers)?;
        }
        if self.ready
            && let Some(message) = protocol.next_message()
            && post_message(queue_pair, message, buffers)?
        {
            protocol.message_sent();
            sent += 1;
        }
        if sent > 0 {
            self.liveness.spoke();
            agenda.count(|statistics| statistics.messages_sent += sent);
        }
        Ok(sent > 0)
    }
}

/// Gives false if there is no room or no buffer.
#[inline(always)]
fn post_message(
    queue_pair: &mut QueuePair,
    message: &[u8],
    buffers: &mut SendBuffers,
) -> Result<bool> {
    if queue_pair.send_room() == 0 {
        return Ok(false);
    }
    if message.len() <= queue_pair.max_inline() {
        queue_pair.post(Work::send_inline(message))?;
        return Ok(true);
    }
    let Some(buffer) = buffers.holding(message) else {
        return Ok(false);
    };
    queue_pair.post(Work::send(buffer?))?;
    Ok(true)
}

/// Posts all but the last message as one list. They are too full to go inline.
#[inline(never)]
fn post_backlog(
    queue_pair: &mut QueuePair,
    protocol: &mut Protocol,
    buffers: &mut SendBuffers,
) -> Result<u64> {
    let (mut batch, mut sent) = (queue_pair.batch(), 0);
    while protocol.has_backlog()
        && batch.room() > 0
        && let Some(buffer) = protocol
            .next_message()
            .and_then(|bytes| buffers.holding(bytes))
    {
        batch.push(Work::send(buffer?))?;
        protocol.message_sent();
        sent += 1;
    }
    batch.submit()?;
    Ok(sent)
}
