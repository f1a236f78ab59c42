//! The peer's memory that this side holds.
//!
//! The side that starts a lease numbers it: requests are odd, and offers even.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use rdma_core::conn;

use super::validity::{LeaseState, Validity};
use super::{Channel, ChannelKey, Engine, RECHECK, Wakeups};
use crate::handoff::{Wait, WaiterKey};
use crate::tables::Deadlines;
use crate::wire::{
    Decline, Frame, LeaseFrame, LeaseGrant, LeaseRequest, Release, Scope, Violation,
};
use crate::{Error, Result};

/// How many leases each side may have started on a connection.
pub(super) const MAX_LEASES: usize = 4096;
/// Longer ones are cut to this, so that the clock can represent their end.
pub(super) const MAX_LEASE_TIME: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A lease, on its way to a handle that will [release](Channel::release_lease) it.
#[derive(Debug)]
pub(crate) struct RemoteLease {
    pub(crate) id: u64,
    pub(crate) terms: LeaseGrant,
    pub(crate) tag: Option<u64>,
    pub(crate) validity: Arc<Validity>,
}

#[derive(Default)]
pub(super) struct Borrowing {
    requests: BTreeMap<u64, Request>,
    requests_made: u64,
    held: BTreeMap<u64, Held>,
    reviews: Deadlines,
    /// Those that the program has not taken.
    offers: VecDeque<RemoteLease>,
    /// The number and the tag of the offer that is to come next.
    tag: Option<(u64, u64)>,
    /// A [lent message](super::lent_messages) that it has not taken.
    pub(super) message: Option<RemoteLease>,
}

struct Request {
    /// A lease counts from here, which is before the owner starts its clock.
    made: Instant,
    length: u64,
    answer: Option<Result<RemoteLease, Decline>>,
    is_wanted: bool,
}

struct Held {
    validity: Arc<Validity>,
    duration: Duration,
    renewing_since: Option<Instant>,
    was_renewed: bool,
    renews_itself: bool,
    /// Whether the engine has counted it as lapsed.
    has_lapsed: bool,
}

impl Held {
    /// When it is to renew itself, which leaves half of its time for the answer.
    fn next_renewal(&self, now: Instant) -> Option<Instant> {
        let is_wanted: bool = self.renews_itself && self.renewing_since.is_none();
        let deadline: Instant = self.validity.deadline(now).filter(|_| is_wanted)?;
        Some(deadline - self.duration / 2)
    }
}

impl Borrowing {
    pub(super) fn finish(&mut self) {
        for held in std::mem::take(&mut self.held).into_values() {
            // Other lanes may have work queued on it, and its key is dead.
            held.validity.recall();
        }
        (self.reviews, self.offers, self.message) = Default::default();
    }
}

impl Channel {
    pub(crate) fn poll_offer(
        &mut self,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<Result<RemoteLease>> {
        self.check_framed("leases")?;
        match self.borrowing.offers.pop_front() {
            Some(lease) => Poll::Ready(Ok(lease)),
            None => self.pend_until_ended(wakeups, me),
        }
    }

    /// The owner is told once no operation uses it. Tells whether it was still running.
    pub(crate) fn release_lease(&mut self, id: u64, why: Release, wakeups: &mut Wakeups) -> bool {
        let was_running = self
            .borrowing
            .held
            .get(&id)
            .is_some_and(|held| held.validity.end(why));
        self.review_lease(id, conn::now(), wakeups);
        was_running
    }

    pub(crate) fn keep_renewed(&mut self, id: u64, wakeups: &mut Wakeups) -> Result<()> {
        self.check_alive()?;
        let held: Option<&mut Held> =
            (self.borrowing.held.get_mut(&id)).filter(|held| held.validity.time_left().is_some());
        held.ok_or(Error::LeaseExpired)?.renews_itself = true;
        self.review_lease(id, conn::now(), wakeups);
        Ok(())
    }

    pub(super) fn review_leases(&mut self, now: Instant, wakeups: &mut Wakeups) {
        for id in self.borrowing.reviews.due(now) {
            self.review_lease(id, now, wakeups);
        }
        wakeups.schedule(&mut self.pipe, self.borrowing.reviews.earliest());
    }

    pub(super) fn take_lease_frame(
        &mut self,
        id: u64,
        frame: LeaseFrame,
        wakeups: &mut Wakeups,
    ) -> Result<(), Violation> {
        // An honest peer has at most a few answers due for each lease.
        if self.outbox.control.len() + self.lending.actions.len() > 16 * MAX_LEASES {
            return Err("it asks for leases without taking the answers");
        }
        self.news.raise(&mut wakeups.waiters);
        match frame {
            LeaseFrame::Lend(terms) if id.is_multiple_of(2) => {
                let lease = self.hold(id, terms, conn::now(), wakeups)?;
                match terms.scope {
                    Scope::Connection | Scope::Domain => self.borrowing.offers.push_back(lease),
                    Scope::Message => self.take_lent_message(lease, wakeups)?,
                }
            }
            LeaseFrame::Lend(terms) => self.take_answer(id, Ok(terms), wakeups)?,
            LeaseFrame::Decline(why) => self.take_answer(id, Err(why), wakeups)?,
            LeaseFrame::Renewed(was_renewed) => {
                if let Some(held) = self.borrowing.held.get_mut(&id)
                    && let Some(since) = held.renewing_since.take()
                {
                    held.was_renewed = was_renewed;
                    held.renews_itself &= was_renewed;
                    if was_renewed {
                        held.validity.extend(since + held.duration);
                        self.review_lease(id, conn::now(), wakeups);
                    }
                }
            }
            LeaseFrame::Recall => {
                if let Some(held) = self.borrowing.held.get(&id) {
                    held.validity.recall();
                }
                self.review_lease(id, conn::now(), wakeups);
            }
            LeaseFrame::Tag(tag) => self.borrowing.tag = Some((id, tag)),
            LeaseFrame::Request(request) => self.take_request(id, request)?,
            LeaseFrame::Renew => self.take_renewal(id),
            LeaseFrame::Release(why) => self.take_release(id, why),
        }
        Ok(())
    }

    pub(super) fn say(&mut self, id: u64, frame: LeaseFrame) {
        self.outbox.control.push_back(Frame::Lease(id, frame));
    }

    fn take_answer(
        &mut self,
        id: u64,
        answer: Result<LeaseGrant, Decline>,
        wakeups: &mut Wakeups,
    ) -> Result<(), Violation> {
        let mut request = self
            .borrowing
            .requests
            .remove(&id)
            .filter(|request| request.answer.is_none())
            .ok_or("it answered a request that was not made")?;
        request.answer = Some(match answer {
            Ok(terms) if terms.region.length != request.length => {
                return Err("it lent another length than was asked");
            }
            Ok(terms) => Ok(self.hold(id, terms, request.made, wakeups)?),
            Err(why) => Err(why),
        });
        if request.is_wanted {
            self.borrowing.requests.insert(id, request);
        } else {
            self.release_lease(id, Release::Dropped, wakeups);
        }
        Ok(())
    }

    fn hold(
        &mut self,
        id: u64,
        terms: LeaseGrant,
        start: Instant,
        wakeups: &mut Wakeups,
    ) -> Result<RemoteLease, Violation> {
        // Besides its offers and our requests, some that it has revoked may still be in use here.
        if self.borrowing.held.len() >= 4 * MAX_LEASES || self.borrowing.held.contains_key(&id) {
            return Err("it lent too often, or twice under one number");
        }
        let duration = terms.duration.min(MAX_LEASE_TIME);
        let validity = Arc::new(Validity::new(start + duration));
        let held = Held {
            validity: validity.clone(),
            duration,
            renewing_since: None,
            was_renewed: false,
            renews_itself: false,
            has_lapsed: false,
        };
        self.borrowing.held.insert(id, held);
        self.review_at(id, start + duration, wakeups);
        Ok(RemoteLease {
            id,
            terms,
            tag: (self.borrowing.tag.take_if(|(of, _)| *of == id)).map(|(_, tag)| tag),
            validity,
        })
    }

    fn review_at(&mut self, id: u64, time: Instant, wakeups: &mut Wakeups) {
        self.borrowing.reviews.set(id, time);
        wakeups.schedule(&mut self.pipe, time);
    }

    fn review_lease(&mut self, id: u64, now: Instant, wakeups: &mut Wakeups) {
        let Some(held) = self.borrowing.held.get_mut(&id) else {
            return;
        };
        let state: LeaseState = held.validity.review(now);
        let mut renewal: Option<Instant> = held.next_renewal(now);
        if renewal.take_if(|time| *time <= now).is_some() && !matches!(state, LeaseState::Over(_)) {
            held.renewing_since = Some(now);
            (self.outbox.control).push_back(Frame::Lease(id, LeaseFrame::Renew));
        }
        match state {
            LeaseState::RunsUntil(end) => self.review_at(id, renewal.unwrap_or(end), wakeups),
            LeaseState::InUse => self.review_at(id, now + RECHECK, wakeups),
            LeaseState::Lapsed => {
                wakeups.lapsed_leases += u64::from(!std::mem::replace(&mut held.has_lapsed, true));
                self.review_at(id, now + RECHECK, wakeups);
            }
            LeaseState::Over(why) => {
                self.borrowing.held.remove(&id);
                self.borrowing.reviews.cancel(id);
                self.borrowing.offers.retain(|offer| offer.id != id);
                self.borrowing.message.take_if(|message| message.id == id);
                self.say(id, LeaseFrame::Release(why));
                self.news.raise(&mut wakeups.waiters);
            }
        }
    }
}

/// Asks the peer for memory.
pub(crate) struct Requesting {
    pub(crate) key: ChannelKey,
    pub(crate) request: LeaseRequest,
    pub(crate) id: Option<u64>,
}

impl Requesting {
    fn ask(&self, channel: &mut Channel) -> Result<u64> {
        channel.check_framed("leases")?;
        channel.admit_work()?;
        let borrowing = &mut channel.borrowing;
        if borrowing.requests.len() >= MAX_LEASES {
            return Err(Error::Declined(Decline::Quota.reason()));
        }
        let id = 2 * borrowing.requests_made + 1;
        borrowing.requests_made += 1;
        let request = Request {
            made: conn::now(),
            length: self.request.length,
            answer: None,
            is_wanted: true,
        };
        borrowing.requests.insert(id, request);
        channel.say(id, LeaseFrame::Request(self.request));
        Ok(id)
    }
}

impl Wait<Engine> for Requesting {
    type Output = Result<RemoteLease>;

    const SPINS_AT_ONCE: bool = false;

    fn attempt(&mut self, engine: &mut Engine, me: WaiterKey) -> Poll<Result<RemoteLease>> {
        engine.on(self.key, |channel, wakeups| {
            let id = self.id.map_or_else(|| self.ask(channel), Ok)?;
            self.id = Some(id);
            let requests = &mut channel.borrowing.requests;
            let Some(answer) = requests
                .get_mut(&id)
                .and_then(|request| request.answer.take())
            else {
                return channel.pend_until_ended(wakeups, me);
            };
            requests.remove(&id);
            Poll::Ready(answer.map_err(|why| Error::Declined(why.reason())))
        })
    }

    fn abandon(&mut self, engine: &mut Engine, _: WaiterKey) {
        let Some(id) = self.id else { return };
        engine.on(self.key, |channel, wakeups| {
            match channel.borrowing.requests.get_mut(&id) {
                Some(request) if request.answer.is_none() => request.is_wanted = false,
                _ => {
                    channel.borrowing.requests.remove(&id);
                    channel.release_lease(id, Release::Dropped, wakeups);
                }
            }
        });
    }
}

/// Starts a lease's time afresh.
pub(crate) struct Renewing {
    pub(crate) key: ChannelKey,
    pub(crate) id: u64,
    pub(crate) has_asked: bool,
}

impl Wait<Engine> for Renewing {
    type Output = Result<()>;

    const SPINS_AT_ONCE: bool = false;

    fn attempt(&mut self, engine: &mut Engine, me: WaiterKey) -> Poll<Result<()>> {
        engine.on(self.key, |channel, wakeups| {
            channel.admit_work()?;
            let held = channel
                .borrowing
                .held
                .get_mut(&self.id)
                .filter(|held| held.validity.time_left().is_some())
                .ok_or(Error::LeaseExpired)?;
            match (held.renewing_since, self.has_asked) {
                (None, true) if held.was_renewed => return Poll::Ready(Ok(())),
                (None, true) => return Poll::Ready(Err(Error::LeaseExpired)),
                (None, false) => {
                    held.renewing_since = Some(conn::now());
                    channel.say(self.id, LeaseFrame::Renew);
                }
                (Some(_), _) => {}
            }
            self.has_asked = true;
            channel.pend_until_ended(wakeups, me)
        })
    }
}
