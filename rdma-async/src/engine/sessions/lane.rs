//! The chunks on one of this side's lanes.
//!
//! Where a pool is staged, a chunk passes through a slot of its ring: the pages are gathered into that
//! before they travel, or scattered from it afterwards. The peer does so for its own pool when it is asked.

use std::sync::Arc;
use std::time::Instant;

use rdma_core::conn::Pending;

use super::pace::Pace;
use super::{Link, SessionKey};
use crate::Result;
use crate::engine::Engine;
use crate::engine::jobs::JobKey;
use crate::engine::posting::Listed;
use crate::itinerary::{Itinerary, Piece, Spot};
use crate::pool_memory::{Loan, Registration, Ring, Slot};
use crate::wire::{Record, RecordStream, RegionKey};

pub(super) const MAX_LANE_CHUNKS: usize = 32;

pub(super) struct Lane {
    pub(super) id: u64,
    pub(super) rail: u8,
    /// 2 if our pool is near the rail, and 1 more if the peer's is.
    pub(super) nearness: u8,
    pub(super) own_end: Option<(Link, Arc<Registration>)>,
    /// The peer's, and whether they are those of a ring.
    pub(super) keys: Option<(Arc<[RegionKey]>, bool)>,
    pub(super) chunks: Vec<Carried>,
    pub(super) bytes: usize,
    pub(super) pace: Pace,
    chunks_taken: u64,
}

pub(super) struct Carried {
    pub(super) transfer: u64,
    pub(super) chunk: usize,
    pub(super) itinerary: Arc<Itinerary>,
    fill: Option<Arc<Loan>>,
    /// What the peer knows it by.
    number: u64,
    step: Step,
    /// It comes before the slot, which must outlive it.
    copy: Option<Pending>,
    own_slot: Option<Slot>,
    /// Its offset in the peer's ring.
    peers_slot: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    New,
    Gathering,
    Travelling(JobKey),
    /// Until the peer has scattered it.
    Delivered,
    Scattering,
    Landed,
}

/// What a chunk needs of its lane and its session.
struct Way<'a> {
    lane: u64,
    session: SessionKey,
    link: &'a Link,
    local: &'a Arc<Registration>,
    keys: &'a Arc<[RegionKey]>,
    is_peer_staged: bool,
    stream: &'a mut RecordStream,
    /// How many more slots the lane may take.
    slots_left: usize,
}

impl Lane {
    pub(super) fn new(id: u64, rail: u8, is_near: bool) -> Self {
        Self {
            id,
            rail,
            nearness: 2 * u8::from(is_near),
            own_end: None,
            keys: None,
            chunks: Vec::new(),
            bytes: 0,
            pace: Pace::default(),
            chunks_taken: 0,
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.own_end.is_some() && self.keys.is_some()
    }

    pub(super) fn take(
        &mut self,
        (transfer, chunk): (u64, usize),
        itinerary: &Arc<Itinerary>,
        fill: Option<Arc<Loan>>,
        now: Instant,
    ) {
        if self.chunks.is_empty() {
            self.pace.begin(now);
        }
        self.bytes += itinerary.chunks[chunk].bytes;
        self.chunks_taken += 1;
        self.chunks.push(Carried {
            transfer,
            chunk,
            itinerary: itinerary.clone(),
            fill,
            number: self.chunks_taken,
            step: Step::New,
            copy: None,
            own_slot: None,
            peers_slot: None,
        });
    }

    /// The peer has a slot for that chunk, or with `None`, has scattered it.
    pub(super) fn take_answer(&mut self, number: u64, slot: Option<u64>) {
        match (self.chunks.iter_mut().find(|it| it.number == number), slot) {
            (Some(carried), Some(_)) => carried.peers_slot = slot,
            (Some(carried), None) if carried.step == Step::Delivered => {
                carried.step = Step::Scattering
            }
            _ => {}
        }
    }

    /// Takes each chunk as far as it can go. After an error the lane is to be closed.
    pub(super) fn advance(
        &mut self,
        session: SessionKey,
        stream: &mut RecordStream,
        engine: &mut Engine,
    ) -> Result<()> {
        let Some((link, local)) = &self.own_end else {
            return Ok(());
        };
        if let Some((keys, is_peer_staged)) = &self.keys {
            let held = || {
                self.chunks
                    .iter()
                    .filter(|it| it.own_slot.is_some())
                    .count()
            };
            let slots_left: usize = local
                .ring
                .as_ref()
                .map_or(0, |ring| ring.own.share - held());
            let mut way: Way<'_> = Way {
                lane: self.id,
                session,
                link,
                local,
                keys,
                is_peer_staged: *is_peer_staged,
                stream,
                slots_left,
            };
            self.chunks
                .iter_mut()
                .try_for_each(|carried| carried.advance(&mut way, engine))?;
        }
        let channel = &engine.channels[link.key];
        channel
            .is_open()
            .then_some(())
            .ok_or_else(|| channel.error())
    }

    /// Removes those that have landed, and gives the transfer and the bytes of each.
    pub(super) fn take_landed(&mut self) -> impl Iterator<Item = (u64, usize)> {
        self.chunks
            .extract_if(.., |it| it.step == Step::Landed)
            .map(|it| {
                let bytes: usize = it.itinerary.chunks[it.chunk].bytes;
                self.bytes -= bytes;
                (it.transfer, bytes)
            })
    }
}

impl Carried {
    /// Its job, while it has one.
    pub(super) fn job(&self) -> Option<JobKey> {
        match self.step {
            Step::Travelling(job) => Some(job),
            _ => None,
        }
    }

    pub(super) fn retire_slot(&mut self) {
        std::mem::forget(self.own_slot.take());
    }

    fn advance(&mut self, way: &mut Way<'_>, engine: &mut Engine) -> Result<()> {
        let (is_read, lane, chunk) = (self.itinerary.is_read(), way.lane, self.number);
        loop {
            if let Some(copy) = &self.copy {
                let Some(outcome) = copy.outcome() else {
                    return Ok(());
                };
                outcome?;
                self.copy = None;
            }
            self.step = match self.step {
                Step::New => {
                    if let Some(ring) = &way.local.ring {
                        self.own_slot = (way.slots_left > 0)
                            .then(|| engine.take_slot(way.session, &ring.own))
                            .flatten();
                        if self.own_slot.is_none() {
                            return Ok(());
                        }
                        way.slots_left -= 1;
                        if !is_read {
                            self.start_copy(ring, way.session, engine)?;
                        }
                    }
                    if way.is_peer_staged {
                        let pieces = self
                            .pieces()
                            .iter()
                            .map(|it| (it.remote.region, it.remote.offset, it.length));
                        way.stream.push(&Record::Reserve {
                            lane,
                            chunk,
                            is_read,
                            pieces: pieces.collect(),
                        });
                    }
                    Step::Gathering
                }
                Step::Gathering if way.is_peer_staged && self.peers_slot.is_none() => return Ok(()),
                Step::Gathering => {
                    let listed: Listed = self.listed(way);
                    Step::Travelling(engine.on(way.link.key, |channel, wakeups| {
                        channel.submit_listed(listed, wakeups)
                    }))
                }
                Step::Travelling(job) => {
                    let Some(outcome) = engine.channels[way.link.key].jobs.take_ended(job) else {
                        return Ok(());
                    };
                    outcome?;
                    if way.is_peer_staged {
                        way.stream.push(&Record::Release { lane, chunk });
                    }
                    match &way.local.ring {
                        Some(ring) if is_read => self.start_copy(ring, way.session, engine)?,
                        _ => way.slots_left += usize::from(self.own_slot.take().is_some()),
                    }
                    if way.is_peer_staged && !is_read {
                        Step::Delivered
                    } else {
                        Step::Scattering
                    }
                }
                Step::Scattering => {
                    way.slots_left += usize::from(self.own_slot.take().is_some());
                    Step::Landed
                }
                Step::Delivered | Step::Landed => return Ok(()),
            };
        }
    }

    fn pieces(&self) -> &[Piece] {
        &self.itinerary.pieces[self.itinerary.chunks[self.chunk].pieces.clone()]
    }

    fn start_copy(&mut self, ring: &Ring, session: SessionKey, engine: &mut Engine) -> Result<()> {
        let pieces: Vec<(Spot, usize)> =
            Vec::from_iter(self.pieces().iter().map(|it| (it.local, it.length)));
        let (waker, is_into_slot) = (engine.waker_of(session)?, !self.itinerary.is_read());
        self.copy = (self.own_slot.as_ref())
            .map(|slot| ring.copier.clone().copy(&pieces, slot, is_into_slot, waker));
        Ok(())
    }

    fn listed(&self, way: &Way<'_>) -> Listed {
        let slots: [Option<u64>; 2] = [
            self.own_slot.as_ref().map(|it| it.offset),
            self.peers_slot.filter(|_| way.is_peer_staged),
        ];
        let (itinerary, chunk): (Arc<Itinerary>, usize) = match slots {
            [None, None] => (self.itinerary.clone(), self.chunk),
            _ => (Arc::new(self.itinerary.through(self.chunk, slots)), 0),
        };
        Listed {
            pieces: itinerary.chunks[chunk].pieces.clone(),
            itinerary,
            local: way.local.clone(),
            keys: way.keys.clone(),
            fill: self.fill.clone(),
        }
    }
}
