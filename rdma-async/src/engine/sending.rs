//! A future's turn at sending. Messages leave in the order of their first polls.

use std::task::Poll;

use super::{Agenda, Channel, ChannelKey, Engine};
use crate::handoff::{Wait, WaiterKey};
use crate::wire::{Frame, HEADER_BYTES};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) enum Outgoing {
    /// With its immediate.
    Message(Option<u32>),
    /// As many of the bytes as can go now, and at least one, in messages of any size.
    Bytes,
    Finish,
}

/// Gives the number of bytes sent.
pub(crate) struct Sending<'a> {
    key: ChannelKey,
    what: Outgoing,
    bytes: &'a [u8],
    sent: usize,
}

impl<'a> Sending<'a> {
    pub(crate) fn new(key: ChannelKey, what: Outgoing, bytes: &'a [u8]) -> Self {
        Self {
            key,
            what,
            bytes,
            sent: 0,
        }
    }

    /// Tells whether it is done.
    #[inline]
    fn advance(
        &mut self,
        channel: &mut Channel,
        me: WaiterKey,
        agenda: &mut Agenda,
    ) -> Result<bool> {
        match (channel.outbox.has_finished, self.what) {
            (true, Outgoing::Finish) => return Ok(true),
            (true, _) => return Err(Error::Closed),
            (false, _) => channel.admit_work()?,
        }
        if channel.outbox.senders.front() != Some(&me) {
            return Ok(false);
        }
        match self.what {
            Outgoing::Message(immediate) => self.send_message(channel, immediate, agenda),
            Outgoing::Bytes => {
                let most = channel.message_limit().min(channel.frame_payload() as u64);
                for piece in self.bytes.chunks(most as usize) {
                    if !channel.send_whole(piece, None, agenda) {
                        break;
                    }
                    self.sent += piece.len();
                }
                Ok(self.sent > 0 || self.bytes.is_empty())
            }
            Outgoing::Finish => {
                channel.check_framed("half-close")?;
                channel.outbox.has_finished = channel.jobs.queued_notices == 0
                    && channel.can_send()
                    && channel.post_frame(Frame::Finish, agenda);
                Ok(channel.outbox.has_finished)
            }
        }
    }

    #[inline]
    fn send_message(
        &mut self,
        channel: &mut Channel,
        immediate: Option<u32>,
        agenda: &mut Agenda,
    ) -> Result<bool> {
        let (length, limit) = (self.bytes.len() as u64, channel.message_limit());
        if length > limit {
            return Err(Error::TooLarge { length, limit });
        }
        let most = channel.frame_payload();
        if self.bytes.len() <= most {
            return Ok(channel.send_whole(self.bytes, immediate, agenda));
        }
        while self.sent < self.bytes.len() {
            let (frame, immediate) = match self.sent {
                0 if channel.can_begin_message() => (Frame::First(length), immediate),
                1.. if channel.can_send() => (Frame::More, None),
                _ => return Ok(false),
            };
            let (head, rest) = (frame.encode(), &self.bytes[self.sent..]);
            let piece = &rest[..rest.len().min(most + HEADER_BYTES - head.bytes().len())];
            if !channel.post(Some(head), piece, immediate, false, agenda) {
                return Ok(false);
            }
            self.sent += piece.len();
        }
        channel.charge_message(self.sent);
        Ok(true)
    }

    #[inline]
    fn leave(&self, channel: &mut Channel, me: WaiterKey, is_done: bool) {
        let senders = &mut channel.outbox.senders;
        if let Some(place) = senders.iter().position(|&sender| sender == me) {
            senders.remove(place);
        }
        if self.sent > 0 && !is_done {
            channel.outbox.control.push_back(Frame::Abort);
        }
    }
}

impl Wait<Engine> for Sending<'_> {
    type Output = Result<usize>;

    #[inline]
    fn begin(&mut self, engine: &mut Engine, me: WaiterKey) {
        engine.channels[self.key].outbox.senders.push_back(me);
    }

    #[inline]
    fn attempt(&mut self, engine: &mut Engine, me: WaiterKey) -> Poll<Result<usize>> {
        engine.on(self.key, |channel, agenda| {
            match self.advance(channel, me, agenda) {
                Ok(false) => Poll::Pending,
                outcome => {
                    self.leave(channel, me, outcome.is_ok());
                    Poll::Ready(outcome.map(|_| self.sent))
                }
            }
        })
    }

    fn abandon(&mut self, engine: &mut Engine, me: WaiterKey) {
        engine.on(self.key, |channel, _| self.leave(channel, me, false));
    }
}
