//! Expecting the peer's transfers, and cancelling.
//!
//! The side that moves a transfer stops it by giving its device no more, and waiting for the rest.
//! The other side asks it to do so. Whichever waits for too long destroys its ends of the lanes.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::transfers::{BY_DIALER, EXPECTED, STEP, first_id};
use super::{Session, SessionSettings};
use crate::engine::Engine;
use crate::wire::{MAX_TRANSFERS, Outcome, Record, Violation};
use crate::{Error, Message, Result};

pub(super) struct Expectations {
    last_own: u64,
    /// The peer's last, and those of its that no transfer has claimed.
    last_heard: u64,
    open: BTreeSet<u64>,
    /// The peer's transfers that we have ended by force. It may yet say that they have landed.
    forced: BTreeSet<u64>,
}

impl Expectations {
    pub(super) fn new(settings: &SessionSettings) -> Self {
        Self {
            last_own: first_id(settings, settings.has_dialed) + EXPECTED,
            last_heard: first_id(settings, !settings.has_dialed) + EXPECTED,
            open: BTreeSet::new(),
            forced: BTreeSet::new(),
        }
    }

    /// Tells whether the identity has overtaken its record, as it can on the program's own channels.
    pub(super) fn claim(&mut self, id: u64) -> Result<bool> {
        let reach: u64 = MAX_TRANSFERS as u64 * STEP;
        if self.open.remove(&id) {
            Ok(false)
        } else if id % STEP != self.last_heard % STEP || id > self.last_heard + reach {
            Err(Error::invalid(format_args!(
                "{id} is not from this peer's `expect`"
            )))
        } else if id > self.last_heard {
            Ok(true)
        } else {
            Err(Error::Cancelled)
        }
    }
}

impl Session {
    /// Gives an identity for a transfer of the peer's, which must be [released](Self::release_transfer).
    pub(crate) fn expect(&mut self, timeout: Duration) -> Result<u64> {
        self.check_alive()?;
        self.transfers.check_room()?;
        self.expectations.last_own += STEP;
        let id: u64 = self.expectations.last_own;
        self.transfers.add(id, None, Some(timeout));
        self.stream.push(&Record::Expect(id));
        Ok(id)
    }

    /// Takes a hold on any transfer, to cancel it. It tells whether that can still move bytes, and so
    /// whether it must be released.
    pub(crate) fn hold(&mut self, id: u64) -> Result<bool> {
        let is_peers: bool = (id & BY_DIALER != 0) != self.settings.has_dialed;
        if let Some(transfer) = self.transfers.all.get_mut(&id) {
            transfer.handles += 1;
            return Ok(true);
        } else if self.has_runaway_lane {
            return Err(self.error());
        } else if self.check_alive().is_err() || !is_peers {
            return Ok(false);
        }
        if id & EXPECTED == 0 {
            self.transfers.add(id, None, None);
        } else if self.expectations.open.remove(&id) {
            self.stream.push(&Record::Ended {
                transfer: id,
                moved: 0,
                outcome: Outcome::Cancelled,
                notice: None,
            });
        }
        Ok(id & EXPECTED == 0)
    }

    pub(crate) fn cancel(&mut self, id: u64) {
        self.stop(id, Outcome::Cancelled);
    }

    pub(super) fn expire_transfers(&mut self, now: Instant, engine: &mut Engine) {
        for id in self.transfers.deadlines.due(now) {
            let Some(transfer) = self.transfers.all.get(&id) else {
                continue;
            };
            let Some(why) = transfer.stopping.clone() else {
                self.stop(id, Outcome::TimedOut);
                continue;
            };
            let is_ours: bool = transfer.run.is_some();
            self.transfers.deadlines.cancel(id);
            if is_ours {
                self.close_lanes_of(id, engine);
                continue;
            }
            self.close_all_served("a cancel was not confirmed in time", engine);
            self.expectations.forced.insert(id);
            self.conclude_peers(id, why, engine);
        }
    }

    pub(super) fn take_expectation(&mut self, id: u64) -> Result<(), Violation> {
        let expectations: &mut Expectations = &mut self.expectations;
        expectations.last_heard += STEP;
        if id != expectations.last_heard || expectations.open.len() == MAX_TRANSFERS {
            return Err("it expects too many transfers, or out of order");
        }
        match self.transfers.run(id) {
            Some(run) => {
                run.is_early = false;
                self.routes.enqueue(run.route, id);
                self.transfers.note_change(id);
            }
            None => drop(expectations.open.insert(id)),
        }
        Ok(())
    }

    pub(super) fn take_cancel(&mut self, id: u64) {
        match self.transfers.run(id) {
            Some(run) => {
                run.owes_answer = true;
                self.cancel(id);
            }
            None => {
                self.expectations.open.remove(&id);
                self.stream.push(&Record::Stopped(id));
            }
        }
    }

    pub(super) fn take_stop(&mut self, id: u64, engine: &mut Engine) {
        // An answer to an earlier cancel is as good, because an identity serves only once.
        self.expectations.forced.remove(&id);
        if let Some(why) = self
            .transfers
            .all
            .get(&id)
            .and_then(|it| it.stopping.clone())
        {
            self.conclude_peers(id, why, engine);
        }
    }

    pub(super) fn take_end(
        &mut self,
        id: u64,
        moved: u64,
        (outcome, notice): (Outcome, Option<&[u8]>),
        engine: &mut Engine,
    ) -> Result<(), Violation> {
        if let Some(notice) = notice {
            let is_wanted: bool = !self.expectations.forced.contains(&id);
            self.deliver(
                Message::of_transfer(id, moved, notice.into()),
                is_wanted,
                engine,
            )?;
        }
        self.transfers.note_progress(id, moved);
        let outcome: Outcome = match (
            outcome,
            self.transfers
                .all
                .get(&id)
                .and_then(|it| it.stopping.clone()),
        ) {
            (Outcome::Landed, _) => Outcome::Landed,
            (_, Some(own_reason)) => own_reason,
            (Outcome::Failed(reason), None) => Outcome::Failed(super::quote(&reason)),
            (other, None) => other,
        };
        self.conclude_peers(id, outcome, engine);
        Ok(())
    }

    fn stop(&mut self, id: u64, why: Outcome) {
        if self.transfers.stop(id, why) && self.transfers.run(id).is_none() {
            self.stream.push(&Record::Cancel(id));
        }
    }

    /// What the peer says never ends a transfer of ours.
    fn conclude_peers(&mut self, id: u64, outcome: Outcome, engine: &mut Engine) {
        if self.transfers.run(id).is_none() && !self.has_runaway_lane {
            self.transfers
                .conclude(id, Ok(outcome), &mut engine.wakeups);
        }
    }
}
