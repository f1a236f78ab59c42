//! This side's lanes. A *route* is those between one pool of ours and one of the peer's, with the
//! transfers that wait for them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use rdma_core::{Rights, conn};

use super::lane::{Carried, Lane, MAX_LANE_CHUNKS};
use super::{Errand, Link, Session};
use crate::engine::{Engine, Wakeups};
use crate::handoff::WaiterKey;
use crate::itinerary::{CHUNK_BYTES, Layout};
use crate::pool_memory::{PoolMemory, Registration};
use crate::tables::dequeue;
use crate::wire::{LaneName, MAX_POOLS, MAX_RAILS, MAX_TAG, Outcome, Record, RegionKey, Violation};
use crate::{Error, Result};

/// What a lane has on its way. That fills 400 Gbit/s at a round trip of 40 µs.
const MAX_LANE_BYTES: usize = 2 << 20;
/// A route gives up once so many lanes in a row have failed on each rail. The pauses double.
const MAX_FAILURES: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const MAX_DOUBLINGS: u32 = 10;

/// The identity of our pool, and the number of the peer's.
pub(super) type RouteKey = (u64, u32);

#[derive(Default)]
pub(super) struct Routes {
    /// Each with its tag.
    remote_pools: Vec<(String, Rights, Layout)>,
    all: BTreeMap<RouteKey, Route>,
    lanes_opened: u64,
    /// Lanes that we have closed, whose writes may land until the peer has closed them too.
    unconfirmed: BTreeSet<u64>,
    pub(super) retry_at: Option<Instant>,
}

struct Route {
    pool: Arc<PoolMemory>,
    /// Transfers with chunks that no lane has, among stale ones.
    queue: VecDeque<u64>,
    lanes: Vec<Lane>,
    /// By rail: how many lanes have failed since one moved a chunk, and when the last did.
    failures: [Option<(u32, Instant)>; MAX_RAILS],
    last_failure: String,
}

impl Routes {
    /// While this holds, a write could be overtaken by an older one, so none goes and none ends.
    pub(super) fn writes_may_stray(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    /// The rail has come up.
    pub(super) fn forgive(&mut self, rail: u8) {
        for route in self.all.values_mut() {
            route.failures[usize::from(rail)] = None;
        }
    }

    pub(super) fn pool_awaiting(&self, lane: u64) -> Option<&Arc<PoolMemory>> {
        let (key, index) = self.find(lane)?;
        let route: &Route = &self.all[&key];
        route.lanes[index].own_end.is_none().then_some(&route.pool)
    }

    pub(super) fn open(&mut self, pool: &Arc<PoolMemory>, remote: u32) -> Result<RouteKey> {
        let key: RouteKey = (pool.id, remote);
        if self.all.len() == MAX_POOLS && !self.all.contains_key(&key) {
            return Err(Error::invalid(format_args!(
                "at most {MAX_POOLS} pairs of pools can be in use with one peer; drop a pool"
            )));
        }
        self.all.entry(key).or_insert_with(|| Route {
            pool: pool.clone(),
            queue: VecDeque::new(),
            lanes: Vec::new(),
            failures: [None; MAX_RAILS],
            last_failure: String::new(),
        });
        Ok(key)
    }

    pub(super) fn enqueue(&mut self, key: RouteKey, transfer: u64) {
        if let Some(route) = self.all.get_mut(&key) {
            route.queue.push_back(transfer);
        }
    }

    fn find(&self, lane: u64) -> Option<(RouteKey, usize)> {
        let mut all = self.all.iter();
        all.find_map(|(&key, route)| Some((key, route.lanes.iter().position(|it| it.id == lane)?)))
    }

    fn lane(&mut self, id: u64) -> Option<(RouteKey, &mut Lane)> {
        let (key, index) = self.find(id)?;
        Some((key, &mut self.all.get_mut(&key)?.lanes[index]))
    }

    fn lanes_where(&self, holds: impl Fn(RouteKey, &Lane) -> bool) -> Vec<u64> {
        let lanes = self
            .all
            .iter()
            .flat_map(|(&key, route)| route.lanes.iter().map(move |lane| (key, lane)));
        Vec::from_iter(
            lanes
                .filter(|&(key, lane)| holds(key, lane))
                .map(|(_, lane)| lane.id),
        )
    }
}

impl Route {
    fn is_hopeless(&self, rails: impl Iterator<Item = u8>) -> bool {
        let tries = |rail: u8| self.failures[usize::from(rail)].map_or(0, |(count, _)| count);
        let has_hope = |lane: &Lane| lane.is_ready() || tries(lane.rail) < MAX_FAILURES;
        !self.lanes.iter().any(has_hope) && rails.map(tries).min() >= Some(MAX_FAILURES)
    }

    fn retry_time(&self, rail: u8) -> Option<Instant> {
        let (count, then): (u32, Instant) = self.failures[usize::from(rail)]?;
        Some(then + FIRST_PAUSE * (1 << (count - 1).min(MAX_DOUBLINGS)))
    }

    /// Of the nearest lanes, the one that would finish `bytes` first, if that has room.
    fn choose(&mut self, bytes: usize, window: usize, now: Instant) -> Option<&mut Lane> {
        // A lane that is opening for the first time is worth the wait.
        let counts =
            |lane: &&Lane| lane.is_ready() || self.failures[usize::from(lane.rail)].is_none();
        let nearness: u8 = self
            .lanes
            .iter()
            .filter(counts)
            .map(|lane| lane.nearness)
            .max()?;
        let paces = self
            .lanes
            .iter()
            .filter_map(|lane| lane.pace.seconds_per_byte(now));
        let (best, is_alone): (f64, bool) = (paces.fold(1.0, f64::min), self.lanes.len() == 1);
        let end = |lane: &Lane| {
            (lane.bytes + bytes) as f64 * lane.pace.seconds_per_byte(now).unwrap_or(best)
        };
        // One of unknown speed must not hold up much.
        let may_take = |lane: &Lane| {
            is_alone || lane.bytes < 2 * CHUNK_BYTES || lane.pace.seconds_per_byte(now).is_some()
        };
        (self.lanes.iter_mut())
            .filter(|lane| lane.is_ready() && lane.nearness >= nearness && may_take(lane))
            .min_by(|one, other| end(one).total_cmp(&end(other)))
            .filter(|lane| lane.bytes < window && lane.chunks.len() < MAX_LANE_CHUNKS)
    }
}

impl Session {
    /// Gives the number of the peer's pool with that tag, and what is known of it.
    pub(crate) fn poll_pool(
        &mut self,
        tag: &str,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<Result<(u32, Rights, Layout)>> {
        self.check_alive()?;
        match (0..)
            .zip(&self.routes.remote_pools)
            .find(|(_, (known, ..))| known == tag)
        {
            Some((number, (_, rights, layout))) => {
                Poll::Ready(Ok((number, *rights, layout.clone())))
            }
            None => self.news.pend(&mut wakeups.waiters, me),
        }
    }

    pub(super) fn take_pool(
        &mut self,
        tag: &str,
        rights: u32,
        regions: &[u64],
        engine: &mut Engine,
    ) -> Result<(), Violation> {
        let is_allowed: bool = self.routes.remote_pools.len() < MAX_POOLS && tag.len() <= MAX_TAG;
        let layout: Layout = (Layout::new(regions).ok().filter(|_| is_allowed))
            .ok_or("it shared a pool beyond the limits")?;
        (self.routes.remote_pools).push((tag.into(), Rights::from_bits_truncate(rights), layout));
        self.news.raise(&mut engine.wakeups.waiters);
        Ok(())
    }

    pub(super) fn add_own_lane(
        &mut self,
        id: u64,
        made: Result<(Link, Arc<Registration>)>,
        engine: &mut Engine,
    ) {
        match (
            made,
            self.routes
                .lane(id)
                .filter(|(_, lane)| lane.own_end.is_none()),
        ) {
            (Ok(end), Some((_, lane))) => {
                engine.attach(&end.0, self.key);
                lane.own_end = Some(end);
            }
            (Ok(unwanted), None) => _ = self.dismantle(unwanted, "the lane is not wanted", engine),
            (Err(error), Some(_)) => self.close_lane(id, Some(&error.to_string()), engine),
            (Err(_), None) => {}
        }
    }

    pub(super) fn take_keys(
        &mut self,
        id: u64,
        [is_near, is_staged]: [bool; 2],
        keys: Vec<RegionKey>,
    ) -> Result<(), Violation> {
        let Some(((_, pool), _)) = self.routes.lane(id) else {
            return Ok(());
        };
        let regions: usize = self.routes.remote_pools[pool as usize].2.regions();
        if keys.len() != if is_staged { 1 } else { regions } {
            return Err("its keys are not those of the pool");
        }
        if let Some((_, lane)) = self.routes.lane(id).filter(|(_, lane)| lane.keys.is_none()) {
            lane.nearness += u8::from(is_near);
            lane.keys = Some((keys.into(), is_staged));
        }
        Ok(())
    }

    pub(super) fn take_slot_answer(&mut self, lane: u64, chunk: u64, slot: Option<u64>) {
        if let Some((_, lane)) = self.routes.lane(lane) {
            lane.take_answer(chunk, slot);
        }
    }

    pub(super) fn take_lane_end(&mut self, id: u64, reason: &str, engine: &mut Engine) {
        let reason: String = super::quote(reason);
        self.remove_lane(id, Some(&reason), engine);
        if self.routes.unconfirmed.remove(&id) {
            self.transfers.retry_notices();
        }
    }

    /// Moves the chunks on, counts those that have landed, and closes the lanes that have failed.
    pub(super) fn advance_lanes(&mut self, now: Instant, engine: &mut Engine) {
        let mut dead: Vec<(u64, Error)> = Vec::new();
        for route in self.routes.all.values_mut() {
            for lane in &mut route.lanes {
                dead.extend(
                    lane.advance(self.key, &mut self.stream, engine)
                        .err()
                        .map(|error| (lane.id, error)),
                );
                let mut landed: usize = 0;
                for (transfer, bytes) in lane.take_landed() {
                    self.transfers
                        .chunk_landed(transfer, bytes, &mut self.stream);
                    landed += bytes;
                }
                if landed > 0 {
                    lane.pace.note(landed, now);
                    self.rails.count(lane.rail, landed);
                    route.failures[usize::from(lane.rail)] = None;
                }
            }
        }
        for (id, error) in dead {
            self.close_lane(id, Some(&error.to_string()), engine);
            // Its chunks need other lanes.
            engine.wakeups.activate(self.key);
        }
    }

    /// Opens the lanes that waiting transfers lack, and gives the others chunks. It tells whether it gave any.
    pub(super) fn feed_routes(&mut self, now: Instant, engine: &mut Engine) -> bool {
        let window: usize = self.settings.bytes_in_flight.min(MAX_LANE_BYTES);
        let (may_write, mut has_fed): (bool, bool) = (!self.routes.writes_may_stray(), false);
        let mut wanted: Vec<(LaneName, Errand)> = Vec::new();
        self.routes.retry_at = None;
        for (&(_, pool), route) in &mut self.routes.all {
            while let Some(&transfer) = route.queue.front() {
                if let Some((run, chunk)) = self.transfers.next_chunk(transfer) {
                    let lane: Option<&mut Lane> =
                        route.choose(run.itinerary.chunks[chunk].bytes, window, now);
                    let Some(lane) = lane.filter(|_| may_write || run.itinerary.is_read()) else {
                        break;
                    };
                    lane.take((transfer, chunk), &run.itinerary, run.fill.clone(), now);
                    self.transfers.chunk_left(transfer);
                    has_fed = true;
                } else {
                    dequeue(&mut route.queue);
                }
            }
            if route.queue.is_empty() && route.lanes.iter().all(|lane| lane.chunks.is_empty()) {
                continue;
            } else if route.is_hopeless(self.rails.up().map(|(rail, _)| rail)) {
                route.failures = [None; MAX_RAILS];
                for id in route.queue.drain(..) {
                    self.transfers
                        .stop(id, Outcome::Failed(route.last_failure.clone()));
                }
                continue;
            }
            for (rail, device) in self.rails.up() {
                if route.lanes.iter().any(|lane| lane.rail == rail) {
                    continue;
                } else if let Some(due) = route.retry_time(rail).filter(|&due| now < due) {
                    self.routes.retry_at =
                        Some(self.routes.retry_at.map_or(due, |other| other.min(due)));
                    continue;
                }
                self.routes.lanes_opened += 1;
                let (id, is_dialers) = (self.routes.lanes_opened, self.settings.has_dialed);
                route
                    .lanes
                    .push(Lane::new(id, rail, route.pool.is_near(device)));
                let name: LaneName = LaneName {
                    id,
                    rail,
                    pool,
                    is_dialers,
                };
                wanted.push((name, Errand::Lane(name, device.clone(), route.pool.clone())));
            }
        }
        for (name, errand) in wanted {
            let (lane, rail, pool): (u64, u8, u32) = (name.id, name.rail, name.pool);
            match name.is_dialers {
                true => self.add_errand(errand, engine),
                false => self.stream.push(&Record::OpenLane { lane, rail, pool }),
            }
        }
        has_fed
    }

    /// Afterwards the device has nothing of the transfer.
    pub(super) fn close_lanes_of(&mut self, transfer: u64, engine: &mut Engine) {
        let carries = |_, lane: &Lane| lane.chunks.iter().any(|it| it.transfer == transfer);
        for id in self.routes.lanes_where(carries) {
            self.close_lane(id, None, engine);
        }
    }

    pub(super) fn forget_routes_of(&mut self, pool: u64, engine: &mut Engine) {
        self.remove_routes(|key| key.0 == pool, engine);
    }

    pub(super) fn close_routes(&mut self, engine: &mut Engine) {
        self.remove_routes(|_| true, engine);
    }

    fn remove_routes(&mut self, goes: impl Fn(RouteKey) -> bool, engine: &mut Engine) {
        for id in self.routes.lanes_where(|key, _| goes(key)) {
            self.close_lane(id, None, engine);
        }
        let gone = self.routes.all.extract_if(.., |&key, _| goes(key));
        engine.wakeups.waiters.discard(Vec::from_iter(gone));
    }

    /// Without a `failure`, it is no mark against its rail.
    fn close_lane(&mut self, id: u64, failure: Option<&str>, engine: &mut Engine) {
        if self.remove_lane(id, failure, engine) {
            self.routes.unconfirmed.insert(id);
        }
        self.stream.push(&Record::CloseLane(id));
    }

    /// Its chunks go back to their transfers. It tells whether any of them was a write.
    fn remove_lane(&mut self, id: u64, failure: Option<&str>, engine: &mut Engine) -> bool {
        let found = self.routes.find(id);
        let Some((route, index)) =
            found.and_then(|(key, index)| Some((self.routes.all.get_mut(&key)?, index)))
        else {
            return false;
        };
        let mut lane: Lane = route.lanes.remove(index);
        if let Some(reason) = failure {
            rdma_core::report!(debug, reason, "a lane has failed");
            let failures: &mut Option<(u32, Instant)> = &mut route.failures[usize::from(lane.rail)];
            *failures = Some((
                failures.map_or(1, |(count, _)| count.saturating_add(1)),
                conn::now(),
            ));
            route.last_failure = reason.into();
        }
        for carried in lane.chunks.iter().rev() {
            self.transfers
                .chunk_returned(carried.transfer, carried.chunk);
            route.queue.push_front(carried.transfer);
        }
        if let Some(end) = lane.own_end {
            let key = end.0.key;
            if !self.dismantle(end, failure.unwrap_or("a transfer was cancelled"), engine) {
                lane.chunks.iter_mut().for_each(Carried::retire_slot);
            }
            for job in lane.chunks.iter().filter_map(Carried::job) {
                engine.channels[key].jobs.take_ended(job);
            }
        }
        // Dropping the chunks waits for their copies.
        lane.chunks.iter().any(|it| !it.itinerary.is_read())
    }
}
