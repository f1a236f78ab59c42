//! Large payloads on the caller's side: it grants, and the server moves the bytes.
//!
//! A call that ends normally resolves only once its grants are revoked. By then its request's
//! buffer is back in its pool, and the server can no longer change its reply.

use std::collections::VecDeque;

use rdma_core::{Buffer, Grant, Memory, Refused, Result, Revocation, Rights};
use slotmap::Key;

use super::calls::{Calls, Outcome, Stage};
use super::connection::Connection;
use super::memory::{Loan, Role, is_crowded_out};
use super::{CallKey, Context};
use crate::Cause;
use crate::protocol::Slot;

/// A registered buffer, and its loan if it is ours.
type Staged = (Buffer, Option<Loan>);

/// A grant that a call has yet to make.
struct Wanted {
    call: CallKey,
    slot: Slot,
    length: usize,
    /// Set while it waits for another grant to free some locked memory.
    staged: Option<Staged>,
}

/// Steps that wait for memory or for a send slot.
#[derive(Default)]
pub(super) struct WaitingGrants {
    requests: VecDeque<Wanted>,
    sinks: VecDeque<Wanted>,
    revocations: VecDeque<(CallKey, Grant)>,
}

impl WaitingGrants {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.sinks.is_empty() && self.revocations.is_empty()
    }

    /// The payload must be among the unsent ones.
    pub(super) fn push_request(&mut self, call: CallKey, slot: Slot, length: usize) {
        self.requests.push_back(Wanted {
            call,
            slot,
            length,
            staged: None,
        });
    }

    /// Drops the grants that a call has not made yet.
    #[inline]
    pub(super) fn forget(&mut self, key: CallKey) {
        if !self.is_empty() {
            self.requests.retain(|wanted| wanted.call != key);
            self.sinks.retain(|wanted| wanted.call != key);
        }
    }

    /// Requests are granted to be read, and sinks to be written.
    fn queue_for(&mut self, rights: Rights) -> &mut VecDeque<Wanted> {
        if rights == Rights::READ {
            &mut self.requests
        } else {
            &mut self.sinks
        }
    }
}

struct Exposure {
    /// `None` once its revocation has begun.
    grant: Option<Grant>,
    /// Tells which of a call's two grants a returned buffer belonged to.
    address: u64,
    loan: Option<Loan>,
}

#[derive(Default)]
pub(super) struct CallGrants {
    request: Option<Exposure>,
    sink: Option<Exposure>,
    /// `None` after the terminal frame means that the reply is in the sink.
    pub(super) outcome: Option<Outcome>,
}

impl Connection {
    /// Takes each waiting step that can be taken, and tells whether there was one.
    pub(super) fn advance_grants(&mut self, context: &mut Context<'_>) -> Result<bool> {
        let mut worked = false;
        while self.queue_pair.send_room() > 0
            && (self.revoke_next(context.calls)?
                || self.grant_next(context, Rights::WRITE)
                || self.grant_next(context, Rights::READ))
        {
            worked = true;
        }
        Ok(worked)
    }

    pub(super) fn request_pulled(&mut self, calls: &mut Calls, key: CallKey) {
        let grant = calls
            .grants
            .get_mut(key)
            .and_then(|grants| grants.request.as_mut()?.grant.take());
        self.grants
            .revocations
            .extend(grant.map(|grant| (key, grant)));
    }

    pub(super) fn reply_offered(&mut self, calls: &Calls, key: CallKey, length: usize) {
        if let Some(Stage::InSlot(slot)) = calls.entries.get(key).map(|entry| entry.stage) {
            self.grants.sinks.push_back(Wanted {
                call: key,
                slot,
                length,
                staged: None,
            });
        }
    }

    pub(super) fn end_with_grants(
        &mut self,
        calls: &mut Calls,
        key: CallKey,
        outcome: Option<Outcome>,
    ) {
        let Some(grants) = calls.grants.get_mut(key) else {
            return;
        };
        grants.outcome = outcome;
        let live = [&mut grants.request, &mut grants.sink]
            .into_iter()
            .filter_map(|exposure| exposure.as_mut()?.grant.take());
        self.grants
            .revocations
            .extend(live.map(|grant| (key, grant)));
    }

    /// Makes the oldest wanted grant, or stops its call. Gives false if it has to wait.
    fn grant_next(&mut self, context: &mut Context<'_>, rights: Rights) -> bool {
        let queue = self.grants.queue_for(rights);
        let Some(staged) = queue
            .front_mut()
            .and_then(|wanted| wanted.stage(context, rights))
        else {
            return false;
        };
        let Some(wanted) = queue.pop_front() else {
            return false;
        };
        let calls = &mut *context.calls;
        let (error, staged) = match staged {
            Ok((buffer, loan)) => match self.queue_pair.grant(buffer, rights) {
                Ok(grant) => {
                    self.announce(calls, &wanted, grant, loan, rights);
                    return true;
                }
                Err(Refused { error, returned }) => {
                    (error, returned.into_buffer().map(|buffer| (buffer, loan)))
                }
            },
            Err(error) => (error, None),
        };
        // A grant may lock memory, or hold a buffer that does, and the others end without this one.
        if is_crowded_out(&error) && (!calls.grants.is_empty() || context.bulk.will_unlock_memory())
        {
            queue.push_front(Wanted { staged, ..wanted });
            return false;
        }
        self.stop(calls, wanted.call, Cause::Memory(error.to_string().into()));
        true
    }

    fn announce(
        &mut self,
        calls: &mut Calls,
        wanted: &Wanted,
        grant: Grant,
        loan: Option<Loan>,
        rights: Rights,
    ) {
        let (Some(entry), Some(grants)) = (
            calls.entries.get_mut(wanted.call),
            calls.grants.entry(wanted.call),
        ) else {
            return;
        };
        let remote = grant.remote();
        let exposure = Some(Exposure {
            grant: Some(grant),
            address: remote.address,
            loan,
        });
        entry.has_grants = true;
        if rights == Rights::READ {
            grants.or_default().request = exposure;
            self.protocol
                .large_request(wanted.slot, entry.method, remote);
        } else {
            grants.or_default().sink = exposure;
            self.protocol.sink(wanted.slot, remote);
        }
    }

    fn revoke_next(&mut self, calls: &mut Calls) -> Result<bool> {
        let Some((key, grant)) = self.grants.revocations.pop_front() else {
            return Ok(false);
        };
        if let Revocation::Done(Memory::Buffer(buffer)) = self
            .queue_pair
            .revoke(grant, key.data().as_ffi())
            .map_err(|refused| refused.error)?
        {
            calls.revoked(key, buffer);
        }
        Ok(true)
    }
}

impl Wanted {
    /// The buffer to grant, or `None` until there is memory for it.
    fn stage(&mut self, context: &mut Context<'_>, rights: Rights) -> Option<Result<Staged>> {
        if let Some(staged) = self.staged.take() {
            return Some(Ok(staged));
        }
        if rights == Rights::READ {
            let staged = context.bulk.stage(
                Role::OutgoingRequest,
                context.calls.unsent.get_mut(self.call)?,
            )?;
            if staged.is_ok() {
                context.calls.unsent.remove(self.call);
            }
            return Some(staged);
        }
        // Zeroed, or a server that writes nothing could pass off another call's bytes as its reply.
        let lent = context.bulk.lend(Role::IncomingReply, self.length)?;
        Some(lent.and_then(|(mut buffer, loan)| {
            buffer.resize(self.length, 0).map(|()| (buffer, Some(loan)))
        }))
    }
}

impl Calls {
    /// One of a call's grants is confirmed revoked. After the last, an ended call resolves.
    pub(super) fn revoked(&mut self, key: CallKey, buffer: Buffer) {
        let (Some(entry), Some(grants)) = (self.entries.get_mut(key), self.grants.get_mut(key))
        else {
            return;
        };
        let address = buffer.as_ptr().addr() as u64;
        match grants.sink.take_if(|sink| sink.address == address) {
            Some(Exposure {
                loan: Some(loan), ..
            }) if grants.outcome.is_none() => grants.outcome = Some(Ok(loan.deliver(buffer))),
            Some(_) => {}
            None => grants.request = None,
        }
        if grants.request.is_none() && grants.sink.is_none() {
            entry.has_grants = false;
            if let Some(outcome) = self.grants.remove(key).and_then(|grants| grants.outcome) {
                self.resolve(key, outcome);
            }
        }
    }
}
