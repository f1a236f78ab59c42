//! A session's messages and notices. Unread ones hold up further ones, and nothing else.

use std::collections::VecDeque;
use std::task::Poll;

use super::Session;
use crate::engine::{Engine, Wakeups};
use crate::handoff::{Signal, WaiterKey};
use crate::tables::dequeue;
use crate::wire::{MAX_MESSAGE, Record, Violation};
use crate::{Error, Message, Result};

/// A message may begin while less than this is unread.
const WINDOW: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Mail {
    unread: VecDeque<Message>,
    readers: Signal,
    senders: Signal,
    /// The cost of ours that the peer has not refunded.
    outstanding: u64,
    /// The cost of the peer's that we have not, and the part of it that has been read.
    held: u64,
    owed: u64,
}

impl Mail {
    /// Tells whether `bytes` may go now, and if so counts them.
    pub(super) fn charge(&mut self, bytes: &[u8]) -> bool {
        let is_open: bool = self.outstanding < WINDOW;
        self.outstanding += if is_open { cost(bytes) } else { 0 };
        is_open
    }

    pub(super) fn wake_all(&mut self, wakeups: &mut Wakeups) {
        self.readers.raise(&mut wakeups.waiters);
        self.senders.raise(&mut wakeups.waiters);
    }
}

impl Session {
    pub(crate) fn poll_send(
        &mut self,
        bytes: &[u8],
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<Result<()>> {
        self.check_alive()?;
        check_length(bytes)?;
        if !self.mail.charge(bytes) {
            return self.mail.senders.pend(&mut wakeups.waiters, me);
        }
        self.stream.push(&Record::Message(bytes));
        Poll::Ready(Ok(()))
    }

    pub(crate) fn poll_receive(
        &mut self,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<Result<Option<Message>>> {
        if let Some(message) = dequeue(&mut self.mail.unread) {
            self.refund(&message);
            return Poll::Ready(Ok(Some(message)));
        } else if !self.has_ended() {
            return self.mail.readers.pend(&mut wakeups.waiters, me);
        }
        self.poll_ended(wakeups, me).map_ok(|()| None)
    }

    pub(super) fn take_message(
        &mut self,
        bytes: &[u8],
        engine: &mut Engine,
    ) -> Result<(), Violation> {
        self.deliver(Message::sent(bytes.into(), None), true, engine)
    }

    pub(super) fn deliver(
        &mut self,
        message: Message,
        is_wanted: bool,
        engine: &mut Engine,
    ) -> Result<(), Violation> {
        if self.mail.held >= WINDOW || message.len() > MAX_MESSAGE {
            return Err("it sent beyond the window, or above the size limit");
        }
        self.mail.held += cost(&message);
        match is_wanted {
            true => self.mail.unread.push_back(message),
            false => self.refund(&message),
        }
        self.mail.readers.raise(&mut engine.wakeups.waiters);
        Ok(())
    }

    pub(super) fn take_refund(&mut self, cost: u64, engine: &mut Engine) -> Result<(), Violation> {
        let outstanding: Option<u64> = self.mail.outstanding.checked_sub(cost);
        self.mail.outstanding = outstanding.ok_or("it returned more than it was sent")?;
        self.mail.senders.raise(&mut engine.wakeups.waiters);
        self.transfers.retry_notices();
        Ok(())
    }

    fn refund(&mut self, bytes: &[u8]) {
        self.mail.owed += cost(bytes);
        if self.mail.owed >= WINDOW / 2 && self.check_alive().is_ok() {
            self.mail.held -= self.mail.owed;
            self.stream
                .push(&Record::Refund(std::mem::take(&mut self.mail.owed)));
        }
    }
}

pub(super) fn check_length(bytes: &[u8]) -> Result<()> {
    match bytes.len() {
        ..=MAX_MESSAGE => Ok(()),
        length => Err(Error::invalid(format_args!(
            "a peer's messages and notices have at most {MAX_MESSAGE} bytes, not {length}; move more as pages"
        ))),
    }
}

/// Empty ones are bounded too.
fn cost(bytes: &[u8]) -> u64 {
    bytes.len() as u64 + 64
}
