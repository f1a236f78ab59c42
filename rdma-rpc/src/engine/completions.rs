//! Routes completions, and the requests inside them, to their sessions.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Instant;

use rdma_core::{Completion, Error, Memory, Operation, Result, Status};
use slotmap::KeyData;

use super::channel::Line;
use super::{ChannelKey, Engine, find};
use crate::handlers::Handlers;
use crate::protocol::Violation;
use crate::session::SessionState;

impl Engine {
    /// Handles one batch, and tells whether there was one.
    #[inline]
    pub(super) fn poll_completions(&mut self) -> Result<bool> {
        let completions = self.completions.clone();
        let mut completions = completions.borrow_mut();
        let batch = completions.poll()?;
        if batch.is_idle() {
            return Ok(false);
        }
        for completion in batch {
            let Completion {
                user_data,
                tag,
                operation,
                result,
                memory,
                ..
            } = completion;
            let key = ChannelKey::from(KeyData::from_ffi(user_data));
            match (operation, memory) {
                // A peer's write leaves the buffer empty, which is no valid message.
                (Operation::Receive | Operation::PeerWrite, Some(Memory::Buffer(message))) => {
                    match result {
                        Ok(()) => self.message_arrived(key, &message),
                        Err(status) => self.break_channel(key, status),
                    }
                    self.spent.push((key, message));
                }
                (_, memory) => self.work_ended(key, operation, tag, result, memory),
            }
        }
        Ok(true)
    }

    #[inline]
    fn message_arrived(&mut self, key: ChannelKey, message: &[u8]) {
        let Some(channel) = find(&mut self.channels, key) else {
            return;
        };
        let connection = match &mut channel.line {
            Line::Open(connection) if connection.broken => return,
            Line::Open(connection) => connection,
            _ => {
                return self
                    .break_channel(key, Violation("it sent before the handshake had ended"));
            }
        };
        connection.liveness.heard();
        connection.ready = true;
        let requests = match read_message(&channel.session, &mut self.handlers, message) {
            Ok(requests) => requests,
            Err(violation) => return self.break_channel(key, violation),
        };
        self.agenda.count(|statistics| {
            statistics.messages_received += 1;
            statistics.requests_received += requests;
        });
        let mut protocol = channel.session.protocol.borrow_mut();
        // Replies alone leave nothing to do but to wake their futures.
        if protocol.is_at_rest(channel.due) {
            return self.resources.woken.append(&mut protocol.woken);
        }
        let is_full = protocol.has_full_batch();
        drop(protocol);
        channel.session.mark_busy();
        if is_full {
            self.flush(key);
        }
    }

    /// A closed session's buffers just go back to their pools.
    fn work_ended(
        &mut self,
        key: ChannelKey,
        operation: Operation,
        tag: u64,
        result: Result<(), Status>,
        mut memory: Option<Memory>,
    ) {
        if operation == Operation::Send {
            self.resources
                .send_buffers
                .put_back(memory.take().and_then(Memory::into_buffer));
        }
        if let Err(status) = result {
            return self.break_channel(key, status);
        }
        let Some(channel) = find(&mut self.channels, key) else {
            return;
        };
        let (Some(connection), session) = (channel.line.sound(), &channel.session) else {
            return;
        };
        let (queue_pair, transfers) = (&mut channel.queue_pair, &mut connection.transfers);
        let mut protocol = session.protocol.borrow_mut();
        let handled = match (operation, memory) {
            (Operation::Read, Some(Memory::Buffer(buffer))) => {
                transfers.read(queue_pair, &mut protocol, buffer)
            }
            (Operation::Write, _) => transfers.wrote(queue_pair, &mut protocol).map(|()| None),
            (Operation::Revoke, Some(memory)) => {
                connection.grants.revoked(&mut protocol, tag, memory);
                Ok(None)
            }
            (Operation::Revoke, None) => Err(Error::Quarantined),
            _ => return,
        };
        drop(protocol);
        session.mark_busy();
        match handled {
            Ok(None) => {}
            Ok(Some(arrival)) => {
                self.agenda
                    .count(|statistics| statistics.requests_received += 1);
                self.handlers.start_large(session, arrival);
            }
            Err(error) => self.break_channel(key, error),
        }
    }
}

/// Gives the number of handlers that it started.
#[inline]
fn read_message(
    session: &Rc<SessionState>,
    handlers: &mut Handlers,
    message: &[u8],
) -> Result<u64, Violation> {
    let mut frames = session.protocol.borrow_mut().receive(message)?;
    let arrived = OnceCell::new();
    let mut requests = 0;
    while !frames.is_empty() {
        let arrival = session.protocol.borrow_mut().next_request(
            &mut frames,
            |method| handlers.find(method),
            || *arrived.get_or_init(Instant::now),
        )?;
        if let Some(arrival) = arrival {
            handlers.start_small(session, arrival);
            requests += 1;
        }
    }
    Ok(requests)
}
