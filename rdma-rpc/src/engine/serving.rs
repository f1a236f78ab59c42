//! A call's life on the server's side: reading a large request, and writing a large reply.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use rdma_core::{Buffer, Frozen, Memory, RemoteRegion, Result, Work};

use super::connection::Connection;
use super::memory::{Charge, Loan, Role};
use super::{Context, Engine, SessionKey};
use crate::method::MethodId;
use crate::protocol::{Failure, Slot};
use crate::session::SessionState;
use crate::{Cause, Payload};

/// Work for the handlers. Each `Start` gets one [`Engine::answer`], unless its session closes.
pub(crate) enum Job {
    Start {
        session: Rc<SessionState>,
        slot: Slot,
        handler: usize,
        payload: Payload,
    },
    Cancel {
        session: SessionKey,
        slot: Slot,
    },
    Closed {
        session: SessionKey,
    },
}

/// What a handler made of a call.
pub(crate) type Answer = Result<Payload, (Failure, String)>;

struct Pull {
    slot: Slot,
    handler: usize,
    source: RemoteRegion,
}

struct Push {
    slot: Slot,
    payload: Payload,
    target: RemoteRegion,
}

/// A write in flight, and what is left of its reply if the device cannot move that in one piece.
struct Writing {
    slot: Slot,
    rest: Option<(Frozen, RemoteRegion)>,
    _loan: Option<Loan>,
}

/// The large payloads of one session. Reads and writes complete in the order of their queues here.
#[derive(Default)]
pub(super) struct Served {
    pulls: VecDeque<Pull>,
    reading: VecDeque<(Pull, Loan)>,
    /// From the start of the read until the handler has answered.
    admitted: HashMap<Slot, Charge>,
    offered: HashMap<Slot, Payload>,
    pushes: VecDeque<Push>,
    writing: VecDeque<Writing>,
}

impl Served {
    #[inline]
    pub(super) fn has_waiting(&self) -> bool {
        !self.pulls.is_empty() || !self.pushes.is_empty()
    }

    /// Drops what a slot holds while neither the device nor a handler has it.
    fn withdraw(&mut self, slot: Slot) -> bool {
        let waiting = self.pulls.len() + self.pushes.len();
        self.pulls.retain(|pull| pull.slot != slot);
        self.pushes.retain(|push| push.slot != slot);
        self.offered.remove(&slot).is_some() || waiting > self.pulls.len() + self.pushes.len()
    }
}

impl Engine {
    #[inline]
    pub(crate) fn answer(&mut self, session: SessionKey, slot: Slot, answer: &mut Answer) {
        self.queue_frames(session, |connection, _| connection.answer(slot, answer));
    }
}

impl Connection {
    #[inline]
    pub(super) fn request_arrived(
        &mut self,
        context: &mut Context<'_>,
        slot: Slot,
        method: MethodId,
        payload: &[u8],
    ) {
        if let Some(handler) = self.find_handler(context, slot, method) {
            context.jobs.push_back(Job::Start {
                session: self.state.clone(),
                slot,
                handler,
                payload: payload.into(),
            });
        }
    }

    pub(super) fn large_request_arrived(
        &mut self,
        context: &Context<'_>,
        slot: Slot,
        method: MethodId,
        source: RemoteRegion,
    ) {
        if let Some(handler) = self.find_handler(context, slot, method) {
            self.served.pulls.push_back(Pull {
                slot,
                handler,
                source,
            });
        }
    }

    pub(super) fn sink_arrived(&mut self, slot: Slot, target: RemoteRegion) {
        let push = self.served.offered.remove(&slot).map(|payload| Push {
            slot,
            payload,
            target,
        });
        self.served.pushes.extend(push);
    }

    /// A read in flight is left to finish: ending the call would let the caller revoke its key.
    pub(super) fn cancel_arrived(&mut self, context: &mut Context<'_>, slot: Slot) {
        if self.served.withdraw(slot) {
            self.answer(slot, &mut cancelled());
        } else if !self
            .served
            .reading
            .iter()
            .any(|(pull, _)| pull.slot == slot)
        {
            context.jobs.push_back(Job::Cancel {
                session: self.state.key,
                slot,
            });
        }
    }

    /// A next piece takes the send slot that this one has just freed, here and for writes.
    pub(super) fn read_completed(
        &mut self,
        context: &mut Context<'_>,
        buffer: Buffer,
    ) -> Result<()> {
        let Some((pull, loan)) = self.served.reading.pop_front() else {
            return Ok(());
        };
        if self.protocol.is_cancelled(pull.slot) {
            self.answer(pull.slot, &mut cancelled());
        } else if (buffer.len() as u64) < pull.source.length {
            self.read_piece(pull, buffer, loan)?;
        } else {
            self.protocol.pulled(pull.slot);
            context.jobs.push_back(Job::Start {
                session: self.state.clone(),
                slot: pull.slot,
                handler: pull.handler,
                payload: loan.deliver(buffer),
            });
        }
        Ok(())
    }

    pub(super) fn write_completed(&mut self) -> Result<()> {
        match self.served.writing.pop_front() {
            Some(Writing {
                slot,
                rest: Some((bytes, target)),
                _loan: loan,
            }) => self.write_piece(slot, &bytes, target, loan),
            _ => Ok(()),
        }
    }

    /// Starts each waiting transfer that can be started, and tells whether there was one.
    pub(super) fn advance_transfers(&mut self, context: &Context<'_>) -> Result<bool> {
        let mut worked = false;
        while self.queue_pair.send_room() > 0
            && (self.push_next(context)? || self.pull_next(context)?)
        {
            worked = true;
        }
        Ok(worked)
    }

    #[inline]
    fn find_handler(
        &mut self,
        context: &Context<'_>,
        slot: Slot,
        method: MethodId,
    ) -> Option<usize> {
        let found = context.methods.binary_search(&method).ok();
        if found.is_none() {
            self.protocol.fail(slot, Failure::UnknownMethod, "");
        }
        found
    }

    #[inline]
    fn answer(&mut self, slot: Slot, answer: &mut Answer) {
        if !self.served.admitted.is_empty() {
            self.served.admitted.remove(&slot);
        }
        let limit = self.protocol.peer_max_payload();
        match answer {
            Ok(payload) if payload.len() > limit => {
                let cause = Cause::TooLarge {
                    size: payload.len(),
                    limit,
                };
                self.protocol.fail(
                    slot,
                    Failure::Handler,
                    &format!("the reply cannot be sent: {cause}"),
                );
            }
            Ok(payload) if payload.len() <= self.protocol.max_small_payload() => {
                self.protocol.reply(slot, payload)
            }
            Ok(_) if self.protocol.is_cancelled(slot) => {
                self.protocol.fail(slot, Failure::Cancelled, "")
            }
            Ok(payload) => {
                self.protocol.offer(slot, payload.len());
                self.served.offered.insert(slot, std::mem::take(payload));
            }
            Err((failure, message)) => self.protocol.fail(slot, *failure, message),
        }
    }

    fn pull_next(&mut self, context: &Context<'_>) -> Result<bool> {
        let Some(length) = self
            .served
            .pulls
            .front()
            .map(|pull| pull.source.length as usize)
        else {
            return Ok(false);
        };
        let Some(charge) = context.bulk.admit(length) else {
            return Ok(false);
        };
        let Some(lent) = context.bulk.lend(Role::IncomingRequest, length) else {
            return Ok(false);
        };
        let Some(pull) = self.served.pulls.pop_front() else {
            return Ok(false);
        };
        match lent {
            Ok((buffer, loan)) => {
                self.served.admitted.insert(pull.slot, charge);
                self.read_piece(pull, buffer, loan)?;
            }
            Err(error) => self
                .protocol
                .fail(pull.slot, Failure::Refused, &error.to_string()),
        }
        Ok(true)
    }

    fn push_next(&mut self, context: &Context<'_>) -> Result<bool> {
        let staged = self
            .served
            .pushes
            .front_mut()
            .and_then(|push| context.bulk.stage(Role::OutgoingReply, &mut push.payload));
        let Some(staged) = staged else {
            return Ok(false);
        };
        let Some(Push { slot, target, .. }) = self.served.pushes.pop_front() else {
            return Ok(false);
        };
        match staged {
            Ok((buffer, loan)) if buffer.len() > self.queue_pair.max_message_size() => {
                self.write_piece(slot, &buffer.freeze(), target, loan)?
            }
            Ok((buffer, loan)) => self.write(
                buffer.into(),
                target,
                Writing {
                    slot,
                    rest: None,
                    _loan: loan,
                },
            )?,
            Err(error) => self.protocol.fail(
                slot,
                Failure::Handler,
                &format!("the reply cannot be sent: {error}"),
            ),
        }
        Ok(true)
    }
    fn read_piece(&mut self, pull: Pull, buffer: Buffer, loan: Loan) -> Result<()> {
        let mut piece = after(pull.source, buffer.len());
        piece.length = piece.length.min(self.queue_pair.max_message_size() as u64);
        self.queue_pair.post(Work::read_appending(buffer, piece))?;
        self.served.reading.push_back((pull, loan));
        Ok(())
    }

    fn write_piece(
        &mut self,
        slot: Slot,
        bytes: &Frozen,
        target: RemoteRegion,
        loan: Option<Loan>,
    ) -> Result<()> {
        let length = bytes.len().min(self.queue_pair.max_message_size());
        let rest = bytes
            .slice(length..bytes.len())
            .filter(|rest| !rest.is_empty());
        let writing = Writing {
            slot,
            rest: rest.map(|rest| (rest, after(target, length))),
            _loan: loan,
        };
        bytes
            .slice(0..length)
            .map_or(Ok(()), |piece| self.write(piece.into(), target, writing))
    }

    fn write(&mut self, bytes: Memory, target: RemoteRegion, writing: Writing) -> Result<()> {
        self.queue_pair.post(Work::write(bytes, target))?;
        // The frame follows the last write on one queue, so it arrives after the bytes.
        if writing.rest.is_none() {
            self.protocol.written(writing.slot);
        }
        self.served.writing.push_back(writing);
        Ok(())
    }
}

/// The region without its first `done` bytes. A lying peer's address may wrap; its device refuses that.
fn after(region: RemoteRegion, done: usize) -> RemoteRegion {
    RemoteRegion {
        address: region.address.wrapping_add(done as u64),
        length: region.length - done as u64,
        ..region
    }
}

pub(crate) fn cancelled() -> Answer {
    Err((Failure::Cancelled, String::new()))
}
