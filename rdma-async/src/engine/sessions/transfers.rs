//! Each transfer of a session, from its start to its outcome.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use rdma_core::conn::Pending;
use rdma_core::drive::deadline_after;
use xxhash_rust::xxh3::xxh3_64;

use super::routes::RouteKey;
use super::session::Ending;
use super::{Session, SessionSettings, mail};
use crate::engine::{Engine, Wakeups};
use crate::handoff::{Signal, WaiterKey};
use crate::itinerary::Itinerary;
use crate::pool_memory::{Loan, PoolMemory};
use crate::tables::Deadlines;
use crate::wire::{MAX_TRANSFERS, Outcome, Record, RecordStream};
use crate::{Error, Result};

// The low bits of an identity. A count follows them.
pub(super) const BY_DIALER: u64 = 1;
pub(super) const EXPECTED: u64 = 2;
pub(super) const STEP: u64 = 4;

/// A side that expects a transfer hears of its progress this often.
const REPORT_BYTES: u64 = 8 << 20;

/// Starts to wait for what must happen before a transfer moves anything.
pub(crate) type Gate = Arc<dyn Fn(Waker) -> Pending + Send + Sync>;

/// What the program asks for.
pub(crate) struct Order<'a> {
    pub(crate) itinerary: &'a Arc<Itinerary>,
    pub(crate) local: &'a Arc<PoolMemory>,
    pub(crate) remote: u32,
    pub(crate) expected_as: Option<u64>,
    pub(crate) notice: Option<Vec<u8>>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) gate: Option<&'a Gate>,
}

pub(super) struct Transfers {
    pub(super) all: BTreeMap<u64, Transfer>,
    /// Of each transfer its time-out, and once it is stopping, the end of the patience for that.
    pub(super) deadlines: Deadlines,
    /// Those of ours that may have ended, and those that wait for the peer to let them.
    changed: Vec<u64>,
    blocked: Vec<u64>,
    /// Those that may have a gate.
    gated: Vec<u64>,
    last_started: u64,
    fence_timeout: Duration,
}

pub(super) struct Transfer {
    /// `None` if the peer moves it, and once it has ended.
    pub(super) run: Option<Run>,
    pub(super) moved: u64,
    /// Why it is being stopped.
    pub(super) stopping: Option<Outcome>,
    outcome: Option<Result<Outcome, Ending>>,
    pub(super) handles: usize,
    waiters: Signal,
}

pub(super) struct Run {
    pub(super) itinerary: Arc<Itinerary>,
    pub(super) route: RouteKey,
    pub(super) fill: Option<Arc<Loan>>,
    notice: Option<Vec<u8>>,
    gate: Option<Pending>,
    next_chunk: usize,
    /// Those of lanes that have failed.
    returned: Vec<usize>,
    in_flight: usize,
    pub(super) is_expected: bool,
    /// Set until we hear that the peer expects it.
    pub(super) is_early: bool,
    /// Whether the peer waits to hear that it has stopped.
    pub(super) owes_answer: bool,
}

/// What the counts of a session start from, so that an identity of another session means nothing here.
/// Identities stay below 2^53, and so survive JSON.
pub(super) fn first_id(settings: &SessionSettings, by_dialer: bool) -> u64 {
    (xxh3_64(&settings.secret) >> 16 | 1) * STEP + u64::from(by_dialer) * BY_DIALER
}

impl Transfer {
    pub(super) fn new(run: Option<Run>) -> Self {
        Self {
            run,
            moved: 0,
            stopping: None,
            outcome: None,
            handles: 1,
            waiters: Signal::default(),
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.outcome.is_some()
    }
}

impl Transfers {
    pub(super) fn new(settings: &SessionSettings) -> Self {
        Self {
            all: BTreeMap::new(),
            deadlines: Deadlines::default(),
            changed: Vec::new(),
            blocked: Vec::new(),
            gated: Vec::new(),
            last_started: first_id(settings, settings.has_dialed),
            fence_timeout: settings.fence_timeout,
        }
    }

    pub(super) fn check_room(&self) -> Result<()> {
        match self.all.len() < MAX_TRANSFERS {
            true => Ok(()),
            false => Err(Error::invalid(format_args!(
                "a peer has at most {MAX_TRANSFERS} transfers; drop those that have ended"
            ))),
        }
    }

    pub(super) fn add(&mut self, id: u64, run: Option<Run>, timeout: Option<Duration>) {
        self.all.insert(id, Transfer::new(run));
        if let Some(timeout) = timeout {
            self.deadlines.set(id, deadline_after(timeout));
        }
    }

    pub(super) fn next_chunk(&self, id: u64) -> Option<(&Run, usize)> {
        let run: &Run = self
            .all
            .get(&id)
            .filter(|it| it.stopping.is_none())?
            .run
            .as_ref()?;
        let chunk: usize = run.returned.last().copied().unwrap_or(run.next_chunk);
        (chunk < run.itinerary.chunks.len() && run.gate.is_none() && !run.is_early)
            .then_some((run, chunk))
    }

    /// A lane has taken the [next chunk](Self::next_chunk).
    pub(super) fn chunk_left(&mut self, id: u64) {
        if let Some(run) = self.run(id) {
            run.in_flight += 1;
            run.next_chunk += usize::from(run.returned.pop().is_none());
        }
    }

    pub(super) fn chunk_landed(&mut self, id: u64, bytes: usize, stream: &mut RecordStream) {
        let Some(Transfer {
            run: Some(run),
            moved,
            ..
        }) = self.all.get_mut(&id)
        else {
            return;
        };
        run.in_flight -= 1;
        *moved += bytes as u64;
        if run.in_flight == 0 {
            self.changed.push(id);
        }
        if run.is_expected && *moved % REPORT_BYTES < bytes as u64 && *moved < run.itinerary.bytes {
            stream.push(&Record::Progress {
                transfer: id,
                moved: *moved,
            });
        }
    }

    pub(super) fn chunk_returned(&mut self, id: u64, chunk: usize) {
        if let Some(run) = self.run(id) {
            run.in_flight -= 1;
            run.returned.push(chunk);
            self.changed.push(id);
        }
    }

    pub(super) fn note_progress(&mut self, id: u64, moved: u64) {
        if let Some(transfer) = self
            .all
            .get_mut(&id)
            .filter(|it| it.run.is_none() && !it.has_ended())
        {
            transfer.moved = moved;
        }
    }

    /// No more of it is given to the device. It tells whether that is news.
    pub(super) fn stop(&mut self, id: u64, why: Outcome) -> bool {
        let transfer: Option<&mut Transfer> = self.all.get_mut(&id);
        let Some(transfer) = transfer.filter(|it| !it.has_ended() && it.stopping.is_none()) else {
            return false;
        };
        transfer.stopping = Some(why);
        (self.deadlines).set(id, deadline_after(self.fence_timeout));
        self.changed.push(id);
        true
    }

    pub(super) fn note_change(&mut self, id: u64) {
        self.changed.push(id);
    }

    pub(super) fn retry_notices(&mut self) {
        self.blocked.append(&mut self.changed);
        std::mem::swap(&mut self.blocked, &mut self.changed);
    }

    pub(super) fn run(&mut self, id: u64) -> Option<&mut Run> {
        self.all.get_mut(&id)?.run.as_mut()
    }

    /// Only the first outcome counts.
    pub(super) fn conclude(
        &mut self,
        id: u64,
        outcome: Result<Outcome, Ending>,
        wakeups: &mut Wakeups,
    ) {
        let Some(transfer) = self.all.get_mut(&id).filter(|it| !it.has_ended()) else {
            return;
        };
        (transfer.outcome, transfer.run) = (Some(outcome), None);
        transfer.waiters.raise(&mut wakeups.waiters);
        self.deadlines.cancel(id);
        if transfer.handles == 0 {
            self.all.remove(&id);
        }
    }
}

impl Session {
    /// Gives its identity, which must be [released](Self::release_transfer).
    pub(crate) fn start(&mut self, order: Order<'_>, engine: &mut Engine) -> Result<u64> {
        self.check_alive()?;
        self.transfers.check_room()?;
        order.notice.as_deref().map_or(Ok(()), mail::check_length)?;
        let filled = order.itinerary.filled.as_ref();
        let fill: Option<Loan> = filled
            .map(|ranges| order.local.loans.fill(ranges))
            .transpose()?;
        let route: RouteKey = self.routes.open(order.local, order.remote)?;
        let waker: Option<Waker> = order.gate.map(|_| engine.waker_of(self.key)).transpose()?;
        let (id, is_early): (u64, bool) = match order.expected_as {
            Some(id) if self.transfers.all.contains_key(&id) => {
                return Err(Error::invalid(format_args!(
                    "the transfer {id} is there already"
                )));
            }
            Some(id) => (id, self.expectations.claim(id)?),
            None => {
                self.transfers.last_started += STEP;
                (self.transfers.last_started, false)
            }
        };
        let run: Run = Run {
            itinerary: order.itinerary.clone(),
            route,
            fill: fill.map(Arc::new),
            notice: order.notice,
            gate: order.gate.zip(waker).map(|(gate, waker)| gate(waker)),
            next_chunk: 0,
            returned: Vec::new(),
            in_flight: 0,
            is_expected: order.expected_as.is_some(),
            is_early,
            owes_answer: false,
        };
        self.transfers.add(id, Some(run), order.timeout);
        self.transfers.gated.extend(order.gate.map(|_| id));
        self.routes.enqueue(route, id);
        self.transfers.note_change(id);
        Ok(id)
    }

    /// Lets go those whose gates have opened.
    pub(super) fn open_gates(&mut self) {
        for id in std::mem::take(&mut self.transfers.gated) {
            let Some(run) = self.transfers.run(id) else {
                continue;
            };
            match run.gate.as_ref().and_then(Pending::outcome) {
                None => self.transfers.gated.push(id),
                Some(Err(error)) => _ = self.transfers.stop(id, Outcome::Failed(error.to_string())),
                Some(Ok(())) => {
                    run.gate = None;
                    self.routes.enqueue(run.route, id);
                    self.transfers.note_change(id);
                }
            }
        }
    }

    pub(crate) fn moved(&self, id: u64) -> u64 {
        self.transfers.all.get(&id).map_or(0, |it| it.moved)
    }

    pub(crate) fn poll_outcome(
        &mut self,
        id: u64,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<Result<()>> {
        let transfer: &mut Transfer = self.transfers.all.get_mut(&id).ok_or(Error::Closed)?;
        let Some(outcome) = transfer.outcome.clone() else {
            return transfer.waiters.pend(&mut wakeups.waiters, me);
        };
        Poll::Ready(match outcome? {
            Outcome::Landed => Ok(()),
            Outcome::Cancelled => Err(Error::Cancelled),
            Outcome::TimedOut => Err(rdma_core::Error::TimedOut("the transfer").into()),
            Outcome::Failed(reason) => Err(Error::TransferFailed(reason.into())),
        })
    }

    /// A handle is gone. With the last, the transfer is cancelled.
    pub(crate) fn release_transfer(&mut self, id: u64) {
        let Some(transfer) = self.transfers.all.get_mut(&id) else {
            return;
        };
        transfer.handles -= 1;
        match (transfer.handles, transfer.has_ended()) {
            (0, true) => drop(self.transfers.all.remove(&id)),
            (0, false) => self.cancel(id),
            _ => {}
        }
    }

    /// Ends those of ours of which the device has nothing, and is to get nothing more.
    pub(super) fn settle_transfers(&mut self, engine: &mut Engine) {
        if self.has_runaway_lane {
            return;
        }
        let mut changed: Vec<u64> = std::mem::take(&mut self.transfers.changed);
        for id in changed.drain(..) {
            let Some(Transfer {
                run: Some(run),
                moved,
                stopping,
                ..
            }) = self.transfers.all.get(&id)
            else {
                continue;
            };
            let is_whole: bool =
                *moved == run.itinerary.bytes && !run.is_early && run.gate.is_none();
            if run.in_flight > 0 || !(is_whole || stopping.is_some()) {
                continue;
            }
            let may_end: bool =
                is_whole && (run.itinerary.is_read() || !self.routes.writes_may_stray());
            let outcome: Outcome = match stopping {
                _ if may_end && run.notice.as_ref().is_none_or(|it| self.mail.charge(it)) => {
                    Outcome::Landed
                }
                Some(why) => why.clone(),
                None => {
                    self.transfers.blocked.push(id);
                    continue;
                }
            };
            let notice: Option<&[u8]> =
                run.notice.as_deref().filter(|_| outcome == Outcome::Landed);
            // These follow the end of any lane that had it, on which the peer acts first.
            if (run.is_expected && !run.is_early) || notice.is_some() {
                let (transfer, moved, outcome) = (id, *moved, outcome.clone());
                self.stream.push(&Record::Ended {
                    transfer,
                    moved,
                    outcome,
                    notice,
                });
            }
            if run.owes_answer {
                self.stream.push(&Record::Stopped(id));
            }
            self.transfers
                .conclude(id, Ok(outcome), &mut engine.wakeups);
        }
        self.transfers.changed = changed;
    }

    /// Every lane is gone.
    pub(super) fn end_transfers(&mut self, engine: &mut Engine) {
        for id in Vec::from_iter(self.transfers.all.keys().copied()) {
            let ending: Ending = self.why_over();
            self.transfers
                .conclude(id, Err(ending), &mut engine.wakeups);
        }
    }
}
