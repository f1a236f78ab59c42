//! Routes completions, and the frames inside them, to their sessions.

use rdma_core::{Buffer, Completion, Error, Memory, Operation, Result};
use slotmap::KeyData;

use super::connection::Connection;
use super::{Context, Engine, SessionKey};
use crate::protocol::{Event, Violation};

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
            self.complete(completion);
        }
        Ok(true)
    }

    /// A closed session's buffers just go back to their pools.
    #[inline]
    fn complete(&mut self, completion: Completion) {
        let Completion {
            user_data,
            tag,
            operation,
            result,
            memory,
            ..
        } = completion;
        let key = SessionKey::from(KeyData::from_ffi(user_data));
        if let Err(status) = result {
            return self.break_session(key, status);
        }
        let buffer = match (operation, memory.and_then(Memory::into_buffer)) {
            // A peer's write leaves the buffer empty, which is no valid message.
            (Operation::Receive | Operation::PeerWrite, Some(message)) => {
                return self.message_arrived(key, message);
            }
            (_, buffer) => buffer,
        };
        let handled = self.with_connection(key, |connection, context| {
            match (operation, buffer) {
                (Operation::Send, Some(buffer)) => {
                    connection.send_buffer.get_or_insert(buffer);
                }
                (Operation::Read, Some(buffer)) => connection.read_completed(context, buffer)?,
                (Operation::Write, _) => connection.write_completed()?,
                (Operation::Revoke, buffer) => context.calls.revoked(
                    KeyData::from_ffi(tag).into(),
                    buffer.ok_or(Error::Quarantined)?,
                ),
                _ => {}
            }
            Ok::<(), Error>(())
        });
        if let Some(Err(error)) = handled {
            self.break_session(key, error);
        }
    }

    #[inline]
    fn message_arrived(&mut self, key: SessionKey, message: Buffer) {
        match self.with_connection(key, |connection, context| {
            connection.read_message(context, &message)
        }) {
            Some(Ok(())) => self.spent.push((key, message)),
            Some(Err(violation)) => self.break_session(key, violation),
            None => self.break_session(key, Violation("it sent before the handshake had ended")),
        }
    }

    /// Posts spent receive buffers again, and tells whether there were any.
    #[inline]
    pub(super) fn repost(&mut self) -> bool {
        let any = !self.spent.is_empty();
        while let Some((key, buffer)) = self.spent.pop() {
            let posted = self.with_connection(key, |connection, _| {
                connection
                    .queue_pair
                    .receive(buffer, 0)
                    .map(|()| connection.protocol.reposted())
            });
            if let Some(Err(refused)) = posted {
                self.break_session(key, refused.error);
            }
        }
        any
    }
}

impl Connection {
    #[inline]
    fn read_message(&mut self, context: &mut Context<'_>, message: &[u8]) -> Result<(), Violation> {
        if self.broken {
            return Ok(());
        }
        self.liveness.heard();
        let mut frames = self.protocol.receive(message)?;
        while let Some(frame) = frames.next_frame()? {
            match self.protocol.accept(frame)? {
                Some(Event::Request {
                    slot,
                    method,
                    payload,
                }) => self.request_arrived(context, slot, method, payload),
                Some(Event::Ended { call, ending }) => self.call_ended(context.calls, call, ending),
                Some(Event::LargeRequest {
                    slot,
                    method,
                    source,
                }) => self.large_request_arrived(context, slot, method, source),
                Some(Event::Cancel { slot }) => self.cancel_arrived(context, slot),
                Some(Event::Sink { slot, target }) => self.sink_arrived(slot, target),
                Some(Event::Pulled { call }) => self.request_pulled(context.calls, call),
                Some(Event::Offer { call, length }) => {
                    self.reply_offered(context.calls, call, length)
                }
                None => {}
            }
        }
        Ok(())
    }
}
