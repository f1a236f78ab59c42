//! What arrives: frames are taken apart at once, and messages wait on the heap.

use std::collections::VecDeque;
use std::task::Poll;

use rdma_core::conn::PipeState;
use rdma_core::{Buffer, Completion, Operation, RemoteRegion};

use super::channel::Ending;
use super::{Channel, RemoteLease, Wakeups};
use crate::handoff::{Signal, WaiterKey};
use crate::tables::dequeue;
use crate::wire::{Flow, Frame, Notice, Refund, Release, Violation};
use crate::{Error, Message, Result};

const AFTER_FINISH: Violation = "it sent after it had finished";

#[derive(Default)]
pub(super) struct Inbox {
    pub(super) messages: VecDeque<Message>,
    /// A message that has begun, and its full length.
    partial: Option<(Message, usize)>,
    /// In raw mode, a receive buffer for each unread message. Holding them makes the peer wait.
    withheld: Vec<Buffer>,
    readers: Signal,
    peer_has_finished: bool,
    /// The last barrier that the peer has reached.
    barrier: u64,
    /// Set once nothing from the peer can be trusted.
    pub(super) is_distrusted: bool,
}

impl Inbox {
    pub(super) fn finish(&mut self, wakeups: &mut Wakeups) {
        self.partial = None;
        self.withheld.clear();
        self.readers.raise(&mut wakeups.waiters);
    }

    #[inline]
    fn deliver(&mut self, message: Message, wakeups: &mut Wakeups) {
        self.messages.push_back(message);
        self.readers.raise(&mut wakeups.waiters);
    }

    /// Takes in a frame that carries a message or a piece of one.
    #[inline]
    fn assemble(
        &mut self,
        flow: &Flow,
        frame: Frame,
        payload: &[u8],
        immediate: Option<u32>,
    ) -> Result<Option<Message>, Violation> {
        let (mut message, length) = match (frame, self.partial.take()) {
            (Frame::Whole, None) => {
                flow.admit(payload.len() as u64)?;
                return Ok(Some(Message::sent(payload.into(), immediate)));
            }
            (Frame::First(length), None) => {
                let (length, mut bytes) = (flow.admit(length)?, Vec::new());
                bytes
                    .try_reserve_exact(length)
                    .map_err(|_| "it sent a message that does not fit in memory")?;
                (Message::sent(bytes, immediate), length)
            }
            (Frame::More, Some(partial)) => partial,
            (Frame::Abort, Some(_)) => return Ok(None),
            _ => return Err("it sent the pieces of a message out of order"),
        };
        if payload.len() > length - message.len() {
            return Err("it sent a message longer than it announced");
        }
        message.bytes.extend_from_slice(payload);
        if message.len() == length {
            return Ok(Some(message));
        }
        self.partial = Some((message, length));
        Ok(None)
    }
}

impl Channel {
    /// Gives `None` once the peer has finished or closed, and everything is read.
    #[inline]
    pub(crate) fn poll_message(
        &mut self,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<Result<Option<Message>>> {
        if let Some(message) = self.take_message(wakeups) {
            return Poll::Ready(Ok(Some(message)));
        }
        if self.inbox.peer_has_finished {
            return Poll::Ready(Ok(None));
        }
        if let Some(lease) = self.borrowing.message.take() {
            // That asks for a copy.
            self.release_lease(lease.id, Release::Dropped, wakeups);
            self.pump_control(wakeups);
        }
        if !self.has_ended() {
            return self.inbox.readers.pend(&mut wakeups.waiters, me);
        }
        Poll::Ready(match self.error() {
            Error::Closed => Ok(None),
            error => Err(error),
        })
    }

    #[inline]
    pub(super) fn take_message(&mut self, wakeups: &mut Wakeups) -> Option<Message> {
        let message: Message = dequeue(&mut self.inbox.messages)?;
        if let Some(flow) = &mut self.flow {
            flow.read_message(message.len());
        } else if let Some(buffer) = self.inbox.withheld.pop() {
            self.repost(buffer, wakeups);
        }
        Some(message)
    }

    pub(super) fn take_lent_message(
        &mut self,
        lease: RemoteLease,
        wakeups: &mut Wakeups,
    ) -> Result<(), Violation> {
        if self.inbox.peer_has_finished {
            return Err(AFTER_FINISH);
        } else if lease.terms.region.length > self.hello.max_message_size {
            return Err("it lent a message above the size limit");
        } else if self.borrowing.message.is_some() || self.inbox.partial.is_some() {
            return Err("it lent a message before the last had ended");
        }
        self.borrowing.message = Some(lease);
        self.inbox.readers.raise(&mut wakeups.waiters);
        Ok(())
    }

    pub(crate) fn poll_barrier(
        &mut self,
        number: u64,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<Result<()>> {
        if self.inbox.barrier >= number && self.outbox.barrier_follows.is_none() {
            Poll::Ready(Ok(()))
        } else {
            self.pend_until_ended(wakeups, me)
        }
    }

    /// Gives the buffer, unless it keeps that.
    pub(super) fn received(
        &mut self,
        completion: Completion,
        wakeups: &mut Wakeups,
    ) -> Option<Buffer> {
        let is_good = completion.result.is_ok() && !self.inbox.is_distrusted;
        let immediate = completion.immediate;
        let written = (completion.operation == Operation::PeerWrite)
            .then(|| Notice::lone(immediate.unwrap_or_default(), completion.length.into()));
        let buffer = completion.into_buffer()?;
        if !is_good {
            return Some(buffer);
        }
        if self.flow.is_some() {
            let frame = match written {
                Some(notice) => Ok((Refund::default(), Frame::Notice(notice), &[][..])),
                None => Frame::decode(&buffer),
            };
            self.received_frame(frame, immediate, wakeups);
            return Some(buffer);
        }
        self.heard(wakeups);
        let message = written.map_or_else(
            || Message::sent(buffer.to_vec(), immediate),
            Message::notice,
        );
        self.inbox.withheld.push(buffer);
        self.inbox.deliver(message, wakeups);
        None
    }

    /// For a message in a shared receive.
    #[inline]
    pub(super) fn received_in_place(&mut self, bytes: &[u8], wakeups: &mut Wakeups) {
        if !self.inbox.is_distrusted {
            self.received_frame(Frame::decode(bytes), None, wakeups);
        }
    }

    #[inline]
    fn received_frame(
        &mut self,
        frame: Result<(Refund, Frame, &[u8]), Violation>,
        immediate: Option<u32>,
        wakeups: &mut Wakeups,
    ) {
        self.heard(wakeups);
        if let Err(violation) = frame.and_then(|frame| self.take_frame(frame, immediate, wakeups)) {
            self.blame_peer(violation, wakeups);
        }
    }

    #[inline]
    fn heard(&mut self, wakeups: &mut Wakeups) {
        if let Some(pipe) = &mut self.pipe {
            pipe.heard();
            if pipe.state() == PipeState::Confirming {
                wakeups.poller.confirm(pipe);
                self.settle_handshake(Ok(None), wakeups);
            }
        }
    }

    #[inline]
    fn take_frame(
        &mut self,
        (refund, frame, payload): (Refund, Frame, &[u8]),
        immediate: Option<u32>,
        wakeups: &mut Wakeups,
    ) -> Result<(), Violation> {
        let Some(flow) = &mut self.flow else {
            return Ok(());
        };
        if frame != Frame::Nothing {
            wakeups.waiters.note_traffic();
        }
        flow.receive(refund)?;
        let inbox = &mut self.inbox;
        let message = match frame {
            Frame::Whole | Frame::First(_) | Frame::More | Frame::Abort => {
                inbox.assemble(flow, frame, payload, immediate)?
            }
            Frame::Notice(notice) => flow.admit(0).map(|_| Some(Message::notice(notice)))?,
            Frame::Nothing => None,
            Frame::Finish | Frame::Bye => {
                (inbox.peer_has_finished, inbox.partial) = (true, None);
                inbox.readers.raise(&mut wakeups.waiters);
                if frame == Frame::Bye {
                    if self.probes.is_some() {
                        // The peer's close needs the key, which may not have gone yet.
                        self.pump_control(wakeups);
                    }
                    // The queue pair stays until the peer has had its acknowledgement and gone.
                    self.end(Ending::Closed, self.hello.peer_timeout, wakeups);
                    self.end_if_delivered(wakeups);
                }
                return Ok(());
            }
            Frame::Barrier(number) => {
                inbox.barrier = number;
                self.news.raise(&mut wakeups.waiters);
                None
            }
            Frame::Probe(address, key) => {
                let probes = self
                    .probes
                    .as_mut()
                    .ok_or("it sent a frame that only iWARP and lanes have")?;
                probes.peers = Some(RemoteRegion {
                    address,
                    length: 1,
                    key,
                });
                None
            }
            Frame::Part { length, root } => {
                return self.take_piece_of_part((length, root), payload, wakeups);
            }
            Frame::Lease(id, frame) => return self.take_lease_frame(id, frame, wakeups),
        };
        match message {
            Some(_) if inbox.peer_has_finished => return Err(AFTER_FINISH),
            Some(message) => {
                flow.received_message(message.len());
                inbox.deliver(message, wakeups);
            }
            None => {}
        }
        Ok(())
    }

    /// For one of its own receives.
    #[inline]
    pub(super) fn repost(&mut self, buffer: Buffer, wakeups: &mut Wakeups) {
        if self.is_open()
            && let Some(pipe) = &mut self.pipe
            && let Err(error) = pipe.replace(buffer)
        {
            self.fail(error, wakeups);
        }
    }
}
