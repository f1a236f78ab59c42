//! Posts what the sessions have queued: one doorbell for all of a session's messages.

use rdma_core::{Buffer, Error, Result, Work};
use rdma_mempool::Pool;

use super::connection::Connection;
use super::{Context, Engine, SessionKey};

impl Engine {
    /// Tells whether anything was posted. Sessions that still wait stay listed.
    #[inline]
    pub(super) fn transmit(&mut self) -> bool {
        !self.busy.is_empty() && self.transmit_busy()
    }

    /// Like `with_connection`, but a full batch leaves at once. Otherwise the two sides would take
    /// turns, each idle while the other works through every call in flight.
    #[inline(always)]
    pub(super) fn queue_frames<R>(
        &mut self,
        key: SessionKey,
        action: impl FnOnce(&mut Connection, &mut Context<'_>) -> R,
    ) -> Option<R> {
        let mut full = false;
        let result = self.with_connection(key, |connection, context| {
            let result = action(connection, context);
            full = connection.protocol.has_full_batch();
            result
        });
        if full {
            self.transmit();
        }
        result
    }

    fn transmit_busy(&mut self) -> bool {
        let (mut worked, mut kept) = (false, 0);
        for index in 0..self.busy.len() {
            let key = self.busy[index];
            let Some(Some(connection)) = self.connections.get_mut(key) else {
                continue;
            };
            let mut context = Context {
                calls: &mut self.calls,
                jobs: &mut self.jobs,
                methods: &self.methods,
                bulk: &self.bulk,
            };
            let posted = connection.transmit(&mut context, &self.messages);
            connection.listed_busy = connection.is_busy();
            if connection.listed_busy {
                self.busy[kept] = key;
                kept += 1;
            }
            match posted {
                Ok(posted) => worked |= posted,
                Err(error) => self.break_session(key, error),
            }
        }
        self.busy.truncate(kept);
        // Sessions that compete for memory take turns at being first.
        if worked && kept > 1 {
            self.busy.rotate_left(1);
        }
        worked
    }
}

impl Connection {
    #[inline]
    fn transmit(&mut self, context: &mut Context<'_>, pool: &Pool) -> Result<bool> {
        if self.broken {
            return Ok(false);
        }
        // Messages go first, so that transfers cannot keep them out of the send queue.
        let mut worked = self.send_messages(pool)?;
        if self.has_waiting_transfers() {
            worked |= self.advance_grants(context)? | self.advance_transfers(context)?;
            worked |= self.send_messages(pool)?;
        }
        Ok(worked)
    }

    #[inline]
    fn send_messages(&mut self, pool: &Pool) -> Result<bool> {
        let max_inline = self.queue_pair.max_inline();
        let mut batch = self.queue_pair.batch();
        let mut outcome: Result<bool> = Ok(false);
        self.protocol.transmit(|message| {
            if batch.room() == 0 {
                return false;
            }
            let work = if message.len() <= max_inline {
                Ok(Work::send_inline(message))
            } else {
                // With no buffer to be had, the session's own is in flight and will come back.
                let Some(buffer) = self.send_buffer.take().or_else(|| pool.try_take().ok()) else {
                    return false;
                };
                filled(buffer, message).map(Work::send)
            };
            outcome = work
                .and_then(|work| batch.push(work).map_err(Error::from))
                .map(|()| true);
            outcome.is_ok()
        });
        batch.submit()?;
        if matches!(outcome, Ok(true)) {
            self.liveness.spoke();
        }
        outcome
    }
}

fn filled(mut buffer: Buffer, message: &[u8]) -> Result<Buffer> {
    buffer.clear();
    buffer.extend_from_slice(message).map(|()| buffer)
}
