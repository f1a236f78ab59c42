//! This side's memory that the peer holds: what it asked for, and the end of every lease.

use std::collections::{HashMap, VecDeque};
use std::task::Poll;
use std::time::{Duration, Instant};

use rdma_core::{Buffer, Grant, Memory, Revocation};
use rdma_mempool::{LeaseError, LeaseId, LeasePolicy, LeaseTerms, Leases};

use super::borrowing::{MAX_LEASE_TIME, MAX_LEASES};
use super::offers::Offered;
use super::{Agenda, Channel};
use crate::handoff::WaiterKey;
use crate::wire::{Decline, LeaseFrame, Release, Terms, Violation, Wish};
use crate::{Error, Result};

/// Each channel has its own table.
const PEER: u64 = 0;

pub(super) struct Lending {
    pub(super) leases: Leases,
    /// The leases of `leases` by their numbers on the wire, with their durations.
    requested: HashMap<u64, (LeaseId, Duration)>,
    last_request: u64,
    pub(super) offers: HashMap<u64, Offered>,
    pub(super) offers_made: u64,
    /// Each may need a send slot.
    pub(super) chores: VecDeque<Chore>,
    /// Whether a grant with no lease waits for one.
    pub(super) awaits_room: bool,
    /// The lengths of buffers that are handed back, until they are revoked.
    returning: HashMap<u64, usize>,
    handed_back: VecDeque<Buffer>,
    /// The bytes of both, which count against the quota.
    kept_bytes: usize,
}

pub(super) enum Chore {
    Answer(u64, Wish),
    Offer(u64),
    Revoke(u64, Grant),
}

impl Lending {
    pub(super) fn new(mut policy: LeasePolicy) -> Self {
        policy.max_duration = policy.max_duration.min(MAX_LEASE_TIME);
        policy.grace = policy.grace.min(MAX_LEASE_TIME);
        policy.max_leases_per_peer = MAX_LEASES;
        Self {
            leases: Leases::new(policy),
            requested: HashMap::new(),
            last_request: 0,
            offers: HashMap::new(),
            offers_made: 0,
            chores: VecDeque::new(),
            awaits_room: false,
            returning: HashMap::new(),
            handed_back: VecDeque::new(),
            kept_bytes: 0,
        }
    }

    fn has_quota_for(&self, length: usize) -> bool {
        let bytes = self.leases.usage(PEER).bytes + self.kept_bytes;
        length
            <= self
                .leases
                .policy()
                .max_bytes_per_peer
                .saturating_sub(bytes)
            && self.leases.len() + self.returning.len() + self.handed_back.len() < MAX_LEASES
    }
}

impl Channel {
    pub(crate) fn poll_handed_back(
        &mut self,
        agenda: &mut Agenda,
        me: WaiterKey,
    ) -> Poll<Result<Buffer>> {
        self.check_framed("leases")?;
        let Some(buffer) = self.lending.handed_back.pop_front() else {
            return self.pend_until_ended(agenda, me);
        };
        self.lending.kept_bytes -= buffer.len();
        Poll::Ready(Ok(buffer))
    }

    pub(super) fn take_request(&mut self, id: u64, wish: Wish) -> Result<(), Violation> {
        if id.is_multiple_of(2) || id <= self.lending.last_request {
            return Err("it misnumbered a request for memory");
        }
        self.lending.last_request = id;
        self.lending.chores.push_back(Chore::Answer(id, wish));
        Ok(())
    }

    pub(super) fn take_renewal(&mut self, id: u64) {
        let is_renewed = match self.lending.requested.get(&id) {
            Some(&(lease, duration)) => self
                .lending
                .leases
                .renew(PEER, lease, duration, Instant::now())
                .is_ok(),
            None => self.renew_offer(id),
        };
        self.say(id, LeaseFrame::Renewed(is_renewed));
    }

    /// The lease may have run out here first.
    pub(super) fn take_release(&mut self, id: u64, why: Release) {
        let lending = &mut self.lending;
        let Some((lease, _)) = lending.requested.remove(&id) else {
            return self.end_offer(id, (why == Release::Expired).then_some(Error::LeaseExpired));
        };
        if let Ok(ended) = lending.leases.release(PEER, lease) {
            if why == Release::HandedBack {
                let length = ended.grant.remote().length as usize;
                lending.returning.insert(id, length);
                lending.kept_bytes += length;
            }
            lending.chores.push_back(Chore::Revoke(id, ended.grant));
        }
    }

    pub(super) fn expire_leases(&mut self, now: Instant, agenda: &mut Agenda) {
        let Lending {
            leases,
            requested,
            chores,
            ..
        } = &mut self.lending;
        let expired = leases.expire(now);
        if !expired.is_empty() {
            requested.retain(|_, (lease, _)| leases.get(*lease).is_some());
        }
        // No lease has the number 0, so nothing waits for these.
        chores.extend(
            expired
                .into_iter()
                .map(|ended| Chore::Revoke(0, ended.grant)),
        );
        if let Some(next) = leases.next_deadline() {
            agenda.schedule(next);
        }
        self.expire_offers(now, agenda);
    }

    #[inline]
    pub(super) fn pump_lending(&mut self, agenda: &mut Agenda) {
        if self.lending.awaits_room && self.room() > 0 {
            self.lending.awaits_room = false;
            self.news.raise(&mut agenda.waiters);
        }
        while !self.lending.chores.is_empty() && self.room() > 0 {
            match self.lending.chores.pop_front() {
                Some(Chore::Answer(id, wish)) => {
                    let answer = self.lend(id, wish, agenda);
                    self.say(
                        id,
                        answer.map_or_else(LeaseFrame::Decline, LeaseFrame::Lend),
                    );
                }
                Some(Chore::Offer(id)) => self.grant_offer(id, agenda),
                Some(Chore::Revoke(id, grant)) => self.revoke(id, grant, agenda),
                None => {}
            }
        }
    }

    /// There should be a send slot. If not, the memory goes home instead of to whoever waits for it.
    pub(super) fn revoke(&mut self, id: u64, grant: Grant, agenda: &mut Agenda) {
        let Some(queue_pair) = &mut self.queue_pair else {
            return agenda.waiters.discard(grant);
        };
        match queue_pair.revoke(grant, id) {
            Ok(Revocation::Queued) => {}
            Ok(Revocation::Done(memory)) => self.revoked(id, Some(memory), agenda),
            Err(refused) => {
                self.fail(&refused.error, agenda);
                agenda.waiters.discard(refused.returned);
                self.revoked(id, None, agenda);
            }
        }
    }

    pub(super) fn revoked(&mut self, id: u64, memory: Option<Memory>, agenda: &mut Agenda) {
        self.news.raise(&mut agenda.waiters);
        let Some(length) = self.lending.returning.remove(&id) else {
            return self.offer_came_back(id, memory, agenda);
        };
        match memory.and_then(Memory::into_buffer) {
            Some(buffer) => self.lending.handed_back.push_back(buffer),
            None => self.lending.kept_bytes -= length,
        }
    }

    /// The queue pair is gone.
    pub(super) fn end_leases(&mut self, agenda: &mut Agenda) {
        // These go at once, so that whoever sees the end finds the memory free. It is not the program's.
        self.lending.leases.release_peer(PEER);
        self.lending.requested.clear();
        agenda
            .waiters
            .discard(std::mem::take(&mut self.lending.chores));
        self.fail_offers(agenda);
    }

    fn lend(&mut self, id: u64, wish: Wish, agenda: &mut Agenda) -> Result<Terms, Decline> {
        let length = usize::try_from(wish.length)
            .ok()
            .filter(|&length| self.lending.has_quota_for(length))
            .ok_or(Decline::Quota)?;
        let terms = LeaseTerms::new(PEER, wish.rights, wish.duration);
        let queue_pair = self.queue_pair.as_mut().ok_or(Decline::Memory)?;
        let leases = &mut self.lending.leases;
        let lease = leases
            .grant_zeroed(queue_pair, &self.allocator, length, terms, Instant::now())
            .map_err(|error| match error {
                LeaseError::Quota { .. } => Decline::Quota,
                LeaseError::Rights { .. }
                | LeaseError::Memory(rdma_mempool::Error::Core(rdma_core::Error::Unsupported {
                    ..
                })) => Decline::Rights,
                _ => Decline::Memory,
            })?;
        if let Some(next) = leases.next_deadline() {
            agenda.schedule(next);
        }
        self.lending
            .requested
            .insert(id, (lease.id, lease.duration));
        Ok(Terms {
            region: lease.remote,
            rights: wish.rights,
            duration: lease.duration,
            is_domain_wide: false,
        })
    }
}
