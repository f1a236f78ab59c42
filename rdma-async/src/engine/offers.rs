//! The program's own memory, from its offer to its return.

use std::task::Poll;
use std::time::{Duration, Instant};

use rdma_core::conn::{self, Pipe};
use rdma_core::{Attributes, Grant, Memory, QueueState, Refused, Rights};

use super::borrowing::{MAX_LEASE_TIME, MAX_LEASES};
use super::lending::Action;
use super::{Channel, Wakeups};
use crate::handoff::WaiterKey;
use crate::wire::{LeaseFrame, LeaseGrant, Release, Scope};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct OfferTerms {
    /// By default the lease time.
    pub(crate) duration: Option<Duration>,
    pub(crate) scope: Scope,
    pub(crate) tag: Option<u64>,
}

impl OfferTerms {
    pub(crate) fn new(scope: Scope) -> Self {
        Self {
            duration: None,
            scope,
            tag: None,
        }
    }
}

pub(super) struct Offered {
    stage: Stage,
    rights: Rights,
    duration: Duration,
    scope: Scope,
    tag: Option<u64>,
    failure: Option<Error>,
    was_lent: bool,
    was_handed_back: bool,
    is_recalled: bool,
    /// Whether a handle will take the memory.
    is_wanted: bool,
}

enum Stage {
    Waiting(Memory),
    /// Until this time at the latest.
    Lent(Grant, Instant),
    Revoking,
    Back(Option<Memory>),
}

impl Offered {
    pub(super) fn is_being_revoked(&self) -> bool {
        matches!(self.stage, Stage::Revoking)
    }
}

impl Channel {
    /// The number must be given to [`forget_offer`](Self::forget_offer) in the end.
    pub(crate) fn offer(
        &mut self,
        memory: Memory,
        rights: Rights,
        OfferTerms {
            duration,
            scope,
            tag,
        }: OfferTerms,
    ) -> u64 {
        let mut checked = self.check_framed("leases").and_then(|()| self.admit_work());
        if tag.is_some() && !self.outbox.peer_takes_tags {
            checked = checked.and(Err(Error::invalid(
                "the peer is of the first release, whose offers have no tags",
            )));
        }
        let lending = &mut self.lending;
        if lending.offers.len() >= MAX_LEASES {
            checked = Err(Error::invalid(format_args!(
                "a connection has at most {MAX_LEASES} offers out"
            )));
        }
        lending.offers_made += 1;
        let id = 2 * lending.offers_made;
        let stage = if checked.is_ok() {
            lending.actions.push_back(Action::Offer(id));
            Stage::Waiting(memory)
        } else {
            Stage::Back(Some(memory))
        };
        let offered = Offered {
            stage,
            rights: rights.intersection(Rights::all()),
            duration: duration
                .unwrap_or(lending.leases.policy().max_duration)
                .min(MAX_LEASE_TIME),
            scope,
            tag,
            failure: checked.err(),
            was_lent: false,
            was_handed_back: false,
            is_recalled: false,
            is_wanted: true,
        };
        lending.offers.insert(id, offered);
        id
    }

    /// Tells whether the peer was given it.
    pub(crate) fn poll_offer_made(
        &mut self,
        id: u64,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<bool> {
        match self.lending.offers.get(&id) {
            Some(Offered {
                stage: Stage::Waiting(_),
                ..
            }) => self.news.pend(&mut wakeups.waiters, me),
            offered => Poll::Ready(offered.is_some_and(|offered| offered.was_lent)),
        }
    }

    pub(crate) fn poll_offer_back(
        &mut self,
        id: u64,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<(Result<()>, Option<Memory>)> {
        match self.lending.offers.get_mut(&id) {
            Some(Offered {
                stage: Stage::Back(memory),
                failure,
                ..
            }) => {
                let result = failure.replace(Error::LeaseExpired).map_or(Ok(()), Err);
                Poll::Ready((result, memory.take()))
            }
            _ => self.news.pend(&mut wakeups.waiters, me),
        }
    }

    pub(crate) fn offered_grant(&mut self, id: u64) -> Result<&mut Grant> {
        self.check_alive()?;
        match self
            .lending
            .offers
            .get_mut(&id)
            .map(|offered| &mut offered.stage)
        {
            Some(Stage::Lent(grant, _)) => Ok(grant),
            _ => Err(Error::LeaseExpired),
        }
    }

    /// Revoking at once could fail the connection, so the peer is asked to let go. It has the grace
    /// for that, as when its time is up.
    pub(crate) fn recall_offer(&mut self, id: u64, wakeups: &mut Wakeups) {
        if let Some(offered) = self.lending.offers.get_mut(&id)
            && let Stage::Lent(_, end) = &mut offered.stage
            && !std::mem::replace(&mut offered.is_recalled, true)
        {
            *end = (*end).min(conn::now() + self.lending.leases.policy().grace);
            self.lending.offer_ends.set(id, *end);
            wakeups.schedule(&mut self.pipe, *end);
            self.say(id, LeaseFrame::Recall);
        }
    }

    pub(crate) fn forget_offer(&mut self, id: u64, wakeups: &mut Wakeups) {
        self.recall_offer(id, wakeups);
        match self.lending.offers.get_mut(&id) {
            Some(Offered {
                stage: Stage::Lent(..) | Stage::Revoking,
                is_wanted,
                ..
            }) => *is_wanted = false,
            _ => wakeups.waiters.discard(self.lending.offers.remove(&id)),
        }
    }

    /// A grant with no lease. A refusal leaves the memory to be dropped outside the lock.
    pub(crate) fn poll_grant(
        &mut self,
        memory: &mut Option<Memory>,
        rights: Rights,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<Result<Grant>> {
        self.admit_work()?;
        let has_room = self.room() > 0;
        let (Some(Pipe { queue_pair, .. }), Some(taken)) =
            (&mut self.pipe, memory.take_if(|_| has_room))
        else {
            self.lending.awaits_room = true;
            return self.pend_until_ended(wakeups, me);
        };
        Poll::Ready(queue_pair.grant(taken, rights).map_err(|refused| {
            *memory = Some(refused.returned);
            refused.error.into()
        }))
    }

    pub(super) fn grant_offer(&mut self, id: u64, wakeups: &mut Wakeups) {
        let grace = self.lending.leases.policy().grace;
        let (Some(offered), Some(Pipe { queue_pair, .. })) =
            (self.lending.offers.get_mut(&id), &mut self.pipe)
        else {
            return;
        };
        let Stage::Waiting(memory) = std::mem::replace(&mut offered.stage, Stage::Back(None))
        else {
            return;
        };
        self.news.raise(&mut wakeups.waiters);
        let granted = match offered.scope {
            Scope::Domain => queue_pair.grant_to_domain(memory, offered.rights),
            Scope::Connection | Scope::Message => queue_pair.grant(memory, offered.rights),
        };
        match granted {
            Ok(grant) => {
                let terms = LeaseGrant {
                    region: grant.remote(),
                    rights: offered.rights,
                    duration: offered.duration,
                    scope: offered.scope,
                };
                let end = conn::now() + offered.duration + grace;
                (offered.stage, offered.was_lent) = (Stage::Lent(grant, end), true);
                if let Some(tag) = offered.tag {
                    self.say(id, LeaseFrame::Tag(tag));
                }
                self.lending.offer_ends.set(id, end);
                wakeups.schedule(&mut self.pipe, end);
                self.say(id, LeaseFrame::Lend(terms));
            }
            Err(Refused { error, returned }) => {
                (offered.stage, offered.failure) =
                    (Stage::Back(Some(returned)), Some(error.into()));
            }
        }
    }

    pub(super) fn renew_offer(&mut self, id: u64) -> bool {
        let grace = self.lending.leases.policy().grace;
        let Some(Offered {
            stage: Stage::Lent(_, end),
            is_recalled: false,
            duration,
            ..
        }) = self.lending.offers.get_mut(&id)
        else {
            return false;
        };
        *end = conn::now() + *duration + grace;
        self.lending.offer_ends.set(id, *end);
        true
    }

    pub(super) fn take_offer_release(&mut self, id: u64, why: Release) {
        if let Some(offered) = self.lending.offers.get_mut(&id) {
            offered.was_handed_back |= why == Release::HandedBack;
        }
        self.end_offer(id, (why == Release::Expired).then_some(Error::LeaseExpired));
    }

    pub(super) fn was_handed_back(&self, id: u64) -> bool {
        (self.lending.offers.get(&id)).is_some_and(|offered| offered.was_handed_back)
    }

    fn end_offer(&mut self, id: u64, failure: Option<Error>) {
        let Some(offered) = self.lending.offers.get_mut(&id) else {
            return;
        };
        match std::mem::replace(&mut offered.stage, Stage::Revoking) {
            Stage::Lent(grant, _) => {
                offered.failure = failure;
                self.lending.offer_ends.cancel(id);
                self.lending.actions.push_back(Action::Revoke(id, grant));
            }
            other => offered.stage = other,
        }
    }

    pub(super) fn expire_offers(&mut self, now: Instant, wakeups: &mut Wakeups) {
        for id in self.lending.offer_ends.due(now) {
            if self.lending.offers[&id].is_recalled {
                self.end_offer(id, None);
            } else {
                // A peer that has stalled starts its clock only when it reads the offer.
                self.recall_offer(id, wakeups);
                self.end_offer(id, Some(Error::LeaseExpired));
            }
        }
        wakeups.schedule(&mut self.pipe, self.lending.offer_ends.earliest());
    }

    pub(super) fn offer_came_back(
        &mut self,
        id: u64,
        memory: Option<Memory>,
        wakeups: &mut Wakeups,
    ) {
        match self.lending.offers.get_mut(&id) {
            Some(offered) if offered.is_wanted => offered.stage = Stage::Back(memory),
            _ => wakeups
                .waiters
                .discard((self.lending.offers.remove(&id), memory)),
        }
    }

    /// Revokes before the queue pair goes, and tells whether all are. If not, it has the queue
    /// flushed, so that polling makes room.
    pub(super) fn revoke_offers(&mut self, wakeups: &mut Wakeups) -> bool {
        for id in Vec::from_iter(self.lending.offers.keys().copied()) {
            self.end_offer(id, Some(self.error()));
        }
        while let Some(Pipe { queue_pair, .. }) = &mut self.pipe
            && !self.lending.actions.is_empty()
        {
            if queue_pair.send_room() == 0 {
                return queue_pair
                    .modify(&Attributes::moving_to(QueueState::Error))
                    .is_err();
            }
            if let Some(Action::Revoke(id, grant)) = self.lending.actions.pop_front() {
                self.revoke(id, grant, wakeups);
            }
        }
        true
    }

    /// No more completions will come.
    pub(super) fn fail_offers(&mut self, wakeups: &mut Wakeups) {
        for (id, mut offered) in std::mem::take(&mut self.lending.offers) {
            offered.stage = match offered.stage {
                back @ Stage::Back(_) => back,
                unfinished => {
                    offered.failure = Some(self.error());
                    match unfinished {
                        Stage::Waiting(memory) => Stage::Back(Some(memory)),
                        stuck => {
                            wakeups.waiters.discard(stuck);
                            Stage::Back(None)
                        }
                    }
                }
            };
            self.lending.offers.insert(id, offered);
        }
    }
}
