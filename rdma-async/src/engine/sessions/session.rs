//! One session's state, and its life from the first rail to the end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use rdma_core::drive::deadline_after;
use rdma_core::{Device, conn};

use super::SessionKey;
use super::fences::Expectations;
use super::mail::Mail;
use super::rails::Rails;
use super::routes::Routes;
use super::serving::Serving;
use super::transfers::Transfers;
use crate::engine::{Engine, Wakeups};
use crate::handoff::{Signal, WaiterKey};
use crate::pool_memory::PoolMemory;
use crate::wire::{LaneName, Record, RecordStream, Secret, Violation};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct SessionSettings {
    pub(crate) secret: Secret,
    pub(crate) has_dialed: bool,
    /// How long it lasts with no rail, and how long closing may take.
    pub(crate) peer_timeout: Duration,
    pub(crate) fence_timeout: Duration,
    pub(crate) bytes_in_flight: usize,
}

/// A channel that the dialer's task is to make.
pub(crate) enum Errand {
    Rail(u8),
    Lane(LaneName, Device, Arc<PoolMemory>),
}

#[derive(Clone)]
pub(super) enum Ending {
    Closed,
    Lost(Arc<str>),
    /// The device would not stop a lane, so no outcome is a fence.
    Quarantined,
}

pub(crate) struct Session {
    pub(crate) key: SessionKey,
    pub(super) settings: SessionSettings,
    pub(super) stream: RecordStream,
    pub(super) rails: Rails,
    pub(super) mail: Mail,
    pub(super) routes: Routes,
    pub(super) serving: Serving,
    pub(super) transfers: Transfers,
    pub(super) expectations: Expectations,
    /// Raised for anything but messages and transfers.
    pub(super) news: Signal,
    pub(super) known_deadline: Option<Instant>,
    pub(super) is_released: bool,
    /// Set when a lane will not stop. Until the visit's end turns it into the ending, nothing may end.
    pub(super) has_runaway_lane: bool,
    errands: VecDeque<Errand>,
    /// Not a waiter, which would keep the node's other futures from polling for themselves.
    dialer: Option<Waker>,
    closes_by: Option<Instant>,
    ending: Option<Ending>,
}

impl Session {
    pub(super) fn new(key: SessionKey, settings: SessionSettings) -> Self {
        Self {
            key,
            settings,
            stream: RecordStream::default(),
            rails: Rails::default(),
            mail: Mail::default(),
            routes: Routes::default(),
            serving: Serving::default(),
            transfers: Transfers::new(&settings),
            expectations: Expectations::new(&settings),
            news: Signal::default(),
            known_deadline: None,
            is_released: false,
            has_runaway_lane: false,
            errands: VecDeque::new(),
            dialer: None,
            closes_by: None,
            ending: None,
        }
    }

    /// Ends the transfers at once, and the session once the peer has the last messages.
    pub(crate) fn close(&mut self, engine: &mut Engine) {
        if self.check_alive().is_ok() {
            self.closes_by = Some(deadline_after(self.settings.peer_timeout));
            self.stop_traffic(engine);
            self.stream.push(&Record::Bye);
        }
    }

    /// Its last handle is gone. It closes in the background.
    pub(crate) fn release(&mut self, engine: &mut Engine) {
        self.is_released = true;
        self.close(engine);
    }

    pub(crate) fn poll_ended(&mut self, wakeups: &mut Wakeups, me: WaiterKey) -> Poll<Result<()>> {
        match self.ending {
            None => self.news.pend(&mut wakeups.waiters, me),
            Some(Ending::Closed) => Poll::Ready(Ok(())),
            Some(_) => Poll::Ready(Err(self.error())),
        }
    }

    /// Gives `None` once it has ended.
    pub(crate) fn poll_errand(
        &mut self,
        waker: &Waker,
        wakeups: &mut Wakeups,
    ) -> Poll<Option<Errand>> {
        if self.has_ended() || !self.errands.is_empty() {
            return Poll::Ready(self.errands.pop_front());
        }
        wakeups.waiters.discard(self.dialer.replace(waker.clone()));
        Poll::Pending
    }

    /// Only the side that has dialed can reach the other.
    pub(super) fn add_errand(&mut self, errand: Errand, engine: &mut Engine) {
        self.errands.push_back(errand);
        engine.wakeups.waiters.wake_task(self.dialer.take());
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closes_by.is_some() && self.ending.is_none()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    /// Whether new work is taken.
    pub(crate) fn check_alive(&self) -> Result<()> {
        match (&self.ending, self.closes_by) {
            (None, None) => Ok(()),
            _ => Err(self.error()),
        }
    }

    pub(super) fn error(&self) -> Error {
        self.why_over().into()
    }

    pub(super) fn why_over(&self) -> Ending {
        match self.has_runaway_lane {
            true => Ending::Quarantined,
            false => self.ending.clone().unwrap_or(Ending::Closed),
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let deadlines: [Option<Instant>; 4] = [
            self.closes_by,
            self.rails.given_up_at,
            self.routes.retry_at,
            self.transfers.deadlines.earliest(),
        ];
        (deadlines.into_iter().flatten().min()).filter(|_| !self.has_ended())
    }

    /// Takes in what its channels have, and gives them what can go.
    pub(super) fn advance(&mut self, engine: &mut Engine) {
        if !self.has_ended()
            && let Err(violation) = self.take_input(engine)
        {
            self.fail(&format!("the peer broke the protocol: {violation}"), engine);
        }
        if let Some(reason) = engine.stopped.clone() {
            self.fail(&reason, engine);
        }
        if self.has_ended() {
            return;
        }
        let now: Instant = conn::now();
        self.drop_dead_rails(engine);
        self.advance_served(engine);
        self.advance_lanes(now, engine);
        self.open_gates();
        self.expire_transfers(now, engine);
        if self.feed_routes(now, engine) {
            self.advance_lanes(now, engine);
        }
        self.settle_transfers(engine);
        self.send_records(engine);

        if self.has_runaway_lane {
            self.end(Ending::Quarantined, engine);
        } else if self.is_closing() && self.stream.is_delivered() {
            self.end(Ending::Closed, engine);
        } else if self.rails.given_up_at.is_some_and(|time| time <= now) {
            match self.rails.last_error.take() {
                Some(Error::Disconnected(reason)) => self.end(Ending::Lost(reason), engine),
                _ if self.is_closing() => self.end(Ending::Closed, engine),
                _ => self.fail("the peer has given it up", engine),
            }
        } else if self.closes_by.is_some_and(|time| time <= now) {
            self.fail("the peer did not take the last messages in time", engine);
        }
    }

    pub(super) fn fail(&mut self, reason: &str, engine: &mut Engine) {
        self.end(Ending::Lost(reason.into()), engine);
    }

    fn end(&mut self, ending: Ending, engine: &mut Engine) {
        if self.has_ended() {
            return;
        }
        self.ending = Some(ending);
        self.stop_traffic(engine);
        self.ending = Some(self.why_over());
        rdma_core::report!(debug, why = %self.error(), "a peer has gone");
        self.release_rails(engine);
        self.stream = RecordStream::default();
        engine.wakeups.waiters.wake_task(self.dialer.take());
    }

    /// The lanes go first, so that each outcome is a fence.
    fn stop_traffic(&mut self, engine: &mut Engine) {
        self.stop_serving(engine);
        self.close_routes(engine);
        self.end_transfers(engine);
        let lanes = std::mem::take(&mut self.errands).into_iter();
        let (rails, lanes): (VecDeque<Errand>, VecDeque<Errand>) =
            lanes.partition(|errand| matches!(errand, Errand::Rail(_)) && !self.has_ended());
        self.errands = rails;
        engine.wakeups.waiters.discard(lanes);
        self.mail.wake_all(&mut engine.wakeups);
        self.news.raise(&mut engine.wakeups.waiters);
    }

    fn take_input(&mut self, engine: &mut Engine) -> Result<(), Violation> {
        self.receive_pieces(engine)?;
        for record in Record::split(&self.stream.take_records()?) {
            match record? {
                Record::Bye => {
                    self.stream.acknowledge_now();
                    self.send_records(engine);
                    self.end(Ending::Closed, engine);
                    return Ok(());
                }
                Record::Message(bytes) => self.take_message(bytes, engine)?,
                Record::Refund(cost) => self.take_refund(cost, engine)?,
                _ if self.is_closing() => {}
                Record::Pool {
                    tag,
                    rights,
                    regions,
                } => self.take_pool(tag, rights, &regions, engine)?,
                Record::OpenLane { lane, rail, pool } => {
                    self.take_lane_request(lane, rail, pool, engine)?
                }
                Record::Keys {
                    lane,
                    is_near,
                    is_staged,
                    keys,
                } => self.take_keys(lane, [is_near, is_staged], keys)?,
                Record::Reserve {
                    lane,
                    chunk,
                    is_read,
                    pieces,
                } => {
                    self.reserve_on(lane, |all| all.add(chunk, is_read, &pieces))?;
                }
                Record::Release { lane, chunk } => {
                    self.reserve_on(lane, |all| all.release(chunk))?
                }
                Record::Reserved {
                    lane,
                    chunk,
                    offset,
                } => self.take_slot_answer(lane, chunk, Some(offset)),
                Record::Stored { lane, chunk } => self.take_slot_answer(lane, chunk, None),
                Record::CloseLane(lane) => {
                    self.close_served(lane, "the peer has closed it", engine)
                }
                Record::LaneClosed { lane, reason } => self.take_lane_end(lane, reason, engine),
                Record::Expect(id) => self.take_expectation(id)?,
                Record::Progress { transfer, moved } => {
                    self.transfers.note_progress(transfer, moved)
                }
                Record::Ended {
                    transfer,
                    moved,
                    outcome,
                    notice,
                } => {
                    self.take_end(transfer, moved, (outcome, notice), engine)?;
                }
                Record::Cancel(id) => self.take_cancel(id),
                Record::Stopped(id) => self.take_stop(id, engine),
            }
        }
        Ok(())
    }
}

impl From<Ending> for Error {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Closed => Self::Closed,
            Ending::Lost(reason) => Self::Disconnected(reason),
            Ending::Quarantined => rdma_core::Error::Quarantined.into(),
        }
    }
}
