//! The slots of our ring that the peer has asked for on one lane.

use std::sync::Arc;
use std::task::Waker;

use rdma_core::Rights;
use rdma_core::conn::Pending;

use super::SessionKey;
use super::lane::MAX_LANE_CHUNKS;
use crate::Result;
use crate::engine::Engine;
use crate::itinerary::{CHUNK_BYTES, CHUNK_PIECES, Spot};
use crate::pool_memory::{PoolMemory, Ring, Slot};
use crate::wire::{Record, RecordStream, Violation};

/// Dropping it is a fence for their copies.
pub(super) struct Reservations {
    pool: Arc<PoolMemory>,
    ring: Ring,
    /// In the order in which they get their slots.
    all: Vec<Reservation>,
}

struct Reservation {
    chunk: u64,
    is_read: bool,
    pieces: Vec<(Spot, usize)>,
    step: Step,
    /// It comes before the slot, which must outlive it.
    copy: Option<Pending>,
    slot: Option<Slot>,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Waiting,
    Gathering,
    Lent,
    Released,
    Scattering,
    Over,
}

impl Reservation {
    fn start_copy(&mut self, ring: &Ring, waker: Waker) {
        self.copy = (self.slot.as_ref())
            .map(|slot| (ring.copier.clone()).copy(&self.pieces, slot, self.is_read, waker));
    }
}

impl Reservations {
    pub(super) fn new(pool: Arc<PoolMemory>, ring: Ring) -> Self {
        Self {
            pool,
            ring,
            all: Vec::new(),
        }
    }

    /// No device checks these accesses, so all of that is done here.
    pub(super) fn add(
        &mut self,
        chunk: u64,
        is_read: bool,
        pieces: &[(usize, u64, usize)],
    ) -> Result<(), Violation> {
        let pieces: Vec<(Spot, usize)> = Vec::from_iter(
            pieces
                .iter()
                .map(|&(region, offset, length)| (Spot { region, offset }, length)),
        );
        let is_allowed: bool =
            self.pool
                .rights()
                .contains(if is_read { Rights::READ } else { Rights::WRITE })
                && self.all.len() < MAX_LANE_CHUNKS
                && (1..=CHUNK_PIECES).contains(&pieces.len())
                && pieces.iter().all(|&(spot, length)| {
                    length <= CHUNK_BYTES && self.pool.layout.holds(spot, length)
                })
                && pieces.iter().map(|(_, length)| length).sum::<usize>() <= CHUNK_BYTES;
        if !is_allowed {
            return Err("it asked for pages beyond its rights, the pool or the limits");
        }
        self.all.push(Reservation {
            chunk,
            is_read,
            pieces,
            step: Step::Waiting,
            copy: None,
            slot: None,
        });
        Ok(())
    }

    pub(super) fn release(&mut self, chunk: u64) -> Result<(), Violation> {
        let index: Option<usize> = self
            .all
            .iter()
            .position(|it| it.chunk == chunk && it.step == Step::Lent);
        let index: usize = index.ok_or("it released a slot that it does not have")?;
        match self.all[index].is_read {
            true => drop(self.all.remove(index)),
            false => self.all[index].step = Step::Released,
        }
        Ok(())
    }

    pub(super) fn retire_slots(&mut self) {
        (self.all.iter_mut()).for_each(|it| std::mem::forget(it.slot.take()));
    }

    /// After an error the lane is to be closed.
    pub(super) fn advance(
        &mut self,
        (lane, session): (u64, SessionKey),
        stream: &mut RecordStream,
        engine: &mut Engine,
    ) -> Result<()> {
        let mut held: usize = self.all.iter().filter(|it| it.slot.is_some()).count();
        for it in &mut self.all {
            while it.copy.as_ref().is_none_or(|copy| copy.outcome().is_some()) {
                it.copy.take().and_then(|copy| copy.outcome()).transpose()?;
                let chunk: u64 = it.chunk;
                it.step = match (it.step, &it.slot) {
                    (Step::Waiting, _) if held < self.ring.served.share => {
                        it.slot = engine.take_slot(session, &self.ring.served);
                        if it.slot.is_none() {
                            break;
                        }
                        held += 1;
                        if it.is_read {
                            it.start_copy(&self.ring, engine.waker_of(session)?);
                        }
                        Step::Gathering
                    }
                    (Step::Gathering, Some(slot)) => {
                        stream.push(&Record::Reserved {
                            lane,
                            chunk,
                            offset: slot.offset,
                        });
                        Step::Lent
                    }
                    (Step::Released, _) => {
                        it.start_copy(&self.ring, engine.waker_of(session)?);
                        Step::Scattering
                    }
                    (Step::Scattering, _) => {
                        stream.push(&Record::Stored { lane, chunk });
                        (it.slot, held) = (None, held - 1);
                        Step::Over
                    }
                    _ => break,
                };
            }
        }
        self.all.retain(|it| it.step != Step::Over);
        Ok(())
    }
}
