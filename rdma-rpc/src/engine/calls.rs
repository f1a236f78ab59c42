//! A call's life on the caller's side: waiting for a slot, ending, timing out, being dropped.

use std::task::{Poll, Waker};
use std::time::Instant;

use slotmap::{SecondaryMap, SlotMap};

use super::connection::Connection;
use super::grants::CallGrants;
use super::{CallKey, Engine, SessionKey};
use crate::method::MethodId;
use crate::protocol::{Ending, Failure, Slot};
use crate::{CallError, Cause, Payload};

pub(crate) type Outcome = Result<Payload, CallError>;

/// It lasts until its future, its slot and its grants are all gone.
pub(super) struct CallEntry {
    session: SessionKey,
    pub(super) method: MethodId,
    pub(super) stage: Stage,
    /// Whether `Calls::grants` has an entry for it.
    pub(super) has_grants: bool,
    pub(super) caller: Caller,
    deadline: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Waiting,
    InSlot(Slot),
    Over,
}

pub(super) enum Caller {
    Pending(Waker),
    Resolved(Outcome),
    Gone,
}

#[derive(Default)]
pub(super) struct Calls {
    pub(super) entries: SlotMap<CallKey, CallEntry>,
    /// Requests that wait for a slot or for memory.
    pub(super) unsent: SecondaryMap<CallKey, Payload>,
    pub(super) grants: SecondaryMap<CallKey, CallGrants>,
    pub(super) woken: Vec<Waker>,
}

impl Calls {
    /// Gives the future its outcome, unless it has one or is gone.
    #[inline(always)]
    pub(super) fn resolve(&mut self, key: CallKey, outcome: Outcome) {
        let Some(entry) = self.entries.get_mut(key) else {
            return;
        };
        if matches!(entry.caller, Caller::Pending(_)) {
            if let Caller::Pending(waker) =
                std::mem::replace(&mut entry.caller, Caller::Resolved(outcome))
            {
                self.woken.push(waker);
            }
        } else {
            self.forget_if_done(key);
        }
    }

    #[inline]
    pub(super) fn forget_if_done(&mut self, key: CallKey) {
        if let Some(CallEntry {
            stage: Stage::Over,
            has_grants: false,
            caller: Caller::Gone,
            ..
        }) = self.entries.get(key)
        {
            self.entries.remove(key);
        }
    }

    /// Ends every call of a session whose queue pair is gone.
    pub(super) fn disconnect(
        &mut self,
        session: SessionKey,
        is_sent: impl Fn(Slot) -> bool,
        cause: &Cause,
    ) {
        let keys: Vec<CallKey> = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.session == session)
            .map(|(key, _)| key)
            .collect();
        for key in keys {
            let entry = &mut self.entries[key];
            let sent = match std::mem::replace(&mut entry.stage, Stage::Over) {
                Stage::Waiting => false,
                Stage::InSlot(slot) => is_sent(slot),
                Stage::Over => true,
            };
            entry.has_grants = false;
            self.unsent.remove(key);
            let known = self.grants.remove(key).and_then(|grants| grants.outcome);
            self.resolve(
                key,
                known.unwrap_or_else(|| Err(stopped(sent, cause.clone()))),
            );
        }
    }
}

fn stopped(sent: bool, cause: Cause) -> CallError {
    if sent {
        CallError::OutcomeUnknown(cause)
    } else {
        CallError::NotSent(cause)
    }
}

impl Engine {
    /// Gives `None` if the session has ended.
    #[inline]
    pub(crate) fn start_call(
        &mut self,
        session: SessionKey,
        method: MethodId,
        payload: &mut Payload,
        deadline: Option<Instant>,
        waker: Waker,
    ) -> Option<Result<CallKey, Cause>> {
        self.schedule(deadline);
        self.queue_frames(session, |connection, context| {
            let (size, limit) = (payload.len(), connection.protocol.peer_max_payload());
            if size > limit {
                return Err(Cause::TooLarge { size, limit });
            }
            let calls = &mut *context.calls;
            let key = calls.entries.insert(CallEntry {
                session,
                method,
                stage: Stage::Waiting,
                has_grants: false,
                caller: Caller::Pending(waker),
                deadline,
            });
            // Freed slots go to waiting calls at once, so taking a free one overtakes nobody.
            if !connection.launch(calls, key, payload) {
                calls.unsent.insert(key, std::mem::take(payload));
                connection.waiting.push_back(key);
            }
            Ok(key)
        })
    }

    pub(crate) fn set_deadline(&mut self, key: CallKey, deadline: Instant) {
        if let Some(entry) = self.calls.entries.get_mut(key) {
            entry.deadline = Some(deadline);
            self.schedule(Some(deadline));
        }
    }

    /// A waker that is replaced is handed back, to be dropped outside the engine.
    #[inline]
    pub(crate) fn poll_call(
        &mut self,
        key: CallKey,
        waker: &Waker,
        replaced: &mut Option<Waker>,
    ) -> Poll<Outcome> {
        let Some(entry) = self.calls.entries.get_mut(key) else {
            return Poll::Pending;
        };
        if let Caller::Pending(stored) = &mut entry.caller {
            if !stored.will_wake(waker) {
                *replaced = Some(std::mem::replace(stored, waker.clone()));
            }
            return Poll::Pending;
        }
        let Caller::Resolved(outcome) = std::mem::replace(&mut entry.caller, Caller::Gone) else {
            return Poll::Pending;
        };
        self.calls.forget_if_done(key);
        Poll::Ready(outcome)
    }

    /// The future was dropped. Its waker is handed back, to be dropped outside the engine.
    pub(crate) fn abandon_call(&mut self, key: CallKey) -> Option<Waker> {
        let entry = self.calls.entries.get_mut(key)?;
        let (session, caller) = (
            entry.session,
            std::mem::replace(&mut entry.caller, Caller::Gone),
        );
        self.with_connection(session, |connection, context| {
            connection.give_up(context.calls, key)
        });
        self.calls.forget_if_done(key);
        match caller {
            Caller::Pending(waker) => Some(waker),
            Caller::Resolved(_) | Caller::Gone => None,
        }
    }

    /// Times calls out, and schedules the earliest deadline that is left.
    pub(super) fn expire_calls(&mut self, now: Instant) {
        let pending = self
            .calls
            .entries
            .iter()
            .filter(|(_, entry)| matches!(entry.caller, Caller::Pending(_)));
        let mut earliest: Option<Instant> = None;
        let mut expired = Vec::new();
        for (key, entry) in pending {
            match entry.deadline {
                Some(deadline) if deadline <= now => {
                    expired.push((key, entry.session, entry.stage))
                }
                Some(deadline) => {
                    earliest = Some(earliest.map_or(deadline, |other| other.min(deadline)))
                }
                None => {}
            }
        }
        self.schedule(earliest);
        // Waiting calls go first, so that none is launched into a slot that another frees here.
        expired.sort_by_key(|(_, _, stage)| *stage != Stage::Waiting);
        for (key, session, _) in expired {
            self.with_connection(session, |connection, context| {
                connection.stop(context.calls, key, Cause::TimedOut)
            });
        }
    }
}

impl Connection {
    /// Puts a call into a slot, if one is free. The payload is taken only if it is large.
    #[inline(always)]
    fn launch(&mut self, calls: &mut Calls, key: CallKey, payload: &mut Payload) -> bool {
        let Some(slot) = self.protocol.reserve(key) else {
            return false;
        };
        let entry = &mut calls.entries[key];
        entry.stage = Stage::InSlot(slot);
        if payload.len() <= self.protocol.max_small_payload() {
            self.protocol.request(slot, entry.method, payload);
        } else {
            self.grants.push_request(key, slot, payload.len());
            calls.unsent.insert(key, std::mem::take(payload));
        }
        true
    }

    fn launch_waiting(&mut self, calls: &mut Calls) {
        while self.protocol.has_free_slot()
            && let Some(key) = self.waiting.pop_front()
        {
            match calls.unsent.remove(key) {
                Some(mut payload) => drop(self.launch(calls, key, &mut payload)),
                None => self.ended_while_waiting -= 1,
            }
        }
    }

    /// Handles the server's terminal frame.
    #[inline]
    pub(super) fn call_ended(&mut self, calls: &mut Calls, key: CallKey, ending: Ending<'_>) {
        let Some(entry) = calls.entries.get_mut(key) else {
            return;
        };
        entry.stage = Stage::Over;
        match ending {
            // Most calls end here, with their reply built where their future will find it.
            Ending::Reply(payload) if !entry.has_grants => calls.resolve(key, Ok(payload.into())),
            ending => self.call_ended_otherwise(calls, key, ending),
        }
        if !self.waiting.is_empty() {
            self.launch_waiting(calls);
        }
    }

    #[inline(never)]
    fn call_ended_otherwise(&mut self, calls: &mut Calls, key: CallKey, ending: Ending<'_>) {
        self.grants.forget(key);
        let outcome = match ending {
            Ending::Reply(payload) => Some(Ok(payload.into())),
            Ending::Failed(failure, message) => Some(Err(failure_error(failure, message))),
            Ending::Written => None,
        };
        if calls.entries[key].has_grants {
            self.end_with_grants(calls, key, outcome);
        } else if let Some(outcome) = outcome {
            calls.resolve(key, outcome);
        }
    }

    /// Resolves a call now, whatever the server makes of it.
    pub(super) fn stop(&mut self, calls: &mut Calls, key: CallKey, cause: Cause) {
        let sent = self.give_up(calls, key);
        calls.resolve(key, Err(stopped(sent, cause)));
    }

    /// Tells whether the server may have seen the call. If so, slot and grants stay until it ends.
    fn give_up(&mut self, calls: &mut Calls, key: CallKey) -> bool {
        let Some(entry) = calls.entries.get_mut(key) else {
            return true;
        };
        calls.unsent.remove(key);
        match entry.stage {
            Stage::Over => return true,
            Stage::InSlot(slot) => {
                self.grants.forget(key);
                if self.protocol.cancel(slot) {
                    return true;
                }
                entry.stage = Stage::Over;
                self.launch_waiting(calls);
            }
            Stage::Waiting => {
                entry.stage = Stage::Over;
                self.ended_while_waiting += 1;
                if self.ended_while_waiting > self.waiting.len() / 2 {
                    self.waiting.retain(|&key| calls.unsent.contains_key(key));
                    self.ended_while_waiting = 0;
                }
            }
        }
        false
    }
}

#[cold]
fn failure_error(failure: Failure, message: &[u8]) -> CallError {
    let message = String::from_utf8_lossy(message).into_owned();
    match failure {
        Failure::UnknownMethod => CallError::UnknownMethod,
        Failure::Refused => CallError::Refused(message),
        Failure::Panicked => CallError::Panicked,
        Failure::Handler | Failure::Cancelled => CallError::Failed(message),
    }
}
