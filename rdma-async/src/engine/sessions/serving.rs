//! The pools that this side has shared, and the lanes through which the peer reaches them.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdma_core::Device;

use super::reservations::Reservations;
use super::{Errand, Link, Session};
use crate::engine::Engine;
use crate::pool_memory::{PoolMemory, Registration};
use crate::wire::{LaneName, MAX_POOLS, MAX_RAILS, MAX_TAG, Record, Violation};
use crate::{Error, Result};

/// The peer may have that many pools of its own, each with a lane on every rail.
pub(super) const MAX_LANES: usize = MAX_POOLS * MAX_RAILS;

#[derive(Default)]
pub(super) struct Serving {
    pools: Vec<(String, Arc<PoolMemory>)>,
    /// One that is being dialed is `None`.
    lanes: BTreeMap<u64, Option<Served>>,
    /// Those that are being dialed, which goes on even if they are closed meanwhile.
    dials: usize,
}

struct Served {
    end: (Link, Arc<Registration>),
    /// Only for a staged pool.
    reservations: Option<Reservations>,
}

impl Session {
    pub(crate) fn share(&mut self, pool: &Arc<PoolMemory>, tag: &str) -> Result<()> {
        self.check_alive()?;
        let pools: &mut Vec<(String, Arc<PoolMemory>)> = &mut self.serving.pools;
        if pool.rights().is_empty() {
            return Err(Error::invalid(
                "the pool gives peers no rights; name them with `SharedPoolBuilder::rights`",
            ));
        } else if pools.len() == MAX_POOLS || tag.len() > MAX_TAG {
            return Err(Error::invalid(format_args!(
                "a peer is given at most {MAX_POOLS} pools, with tags of at most {MAX_TAG} bytes"
            )));
        } else if pools.iter().any(|(known, _)| known == tag) {
            return Err(Error::invalid(format_args!(
                "the peer already has a pool with the tag {tag:?}"
            )));
        }
        pools.push((tag.into(), pool.clone()));
        self.stream.push(&Record::Pool {
            tag,
            rights: pool.rights().bits(),
            regions: pool.layout.lengths(),
        });
        Ok(())
    }

    /// Where this side's end of a lane is to be, unless that is not wanted.
    pub(crate) fn site_of(
        &self,
        name: LaneName,
    ) -> Result<(Device, Arc<PoolMemory>), &'static str> {
        let pool: Option<&Arc<PoolMemory>> = match name.is_dialers == self.settings.has_dialed {
            true => self.routes.pool_awaiting(name.id),
            false if self.serving.lanes.len().max(self.serving.dials) >= MAX_LANES => {
                return Err("the peer has too many lanes");
            }
            false => self
                .serving
                .pools
                .get(name.pool as usize)
                .map(|(_, pool)| pool),
        };
        let device: Device = self.rails.device(name.rail).ok_or("its rail is down")?;
        Ok((device, pool.ok_or("the lane is not wanted")?.clone()))
    }

    /// Takes a lane that has been connected at its [site](Self::site_of), or the reason why it could not be.
    pub(crate) fn add_lane(
        &mut self,
        name: LaneName,
        made: Result<(Link, Arc<Registration>)>,
        engine: &mut Engine,
    ) {
        if name.is_dialers == self.settings.has_dialed {
            return self.add_own_lane(name.id, made, engine);
        }
        self.serving.dials -= usize::from(self.settings.has_dialed);
        let is_wanted: bool = match self.serving.lanes.get(&name.id) {
            Some(lane) => lane.is_none(),
            None => !self.settings.has_dialed && self.check_alive().is_ok(),
        };
        match made {
            Ok((link, registration)) if is_wanted => {
                let pool = self
                    .serving
                    .pools
                    .get(name.pool as usize)
                    .map(|(_, pool)| pool.clone());
                let reservations = pool
                    .zip(registration.ring.clone())
                    .map(|(pool, ring)| Reservations::new(pool, ring));
                engine.attach(&link, self.key);
                // These follow every cancel so far, so the peer cannot use the lane before it knows of them.
                self.stream.push(&Record::Keys {
                    lane: name.id,
                    is_near: registration.is_near,
                    is_staged: registration.ring.is_some(),
                    keys: registration.keys.clone(),
                });
                self.serving.lanes.insert(
                    name.id,
                    Some(Served {
                        end: (link, registration),
                        reservations,
                    }),
                );
            }
            Ok(unwanted) => _ = self.dismantle(unwanted, "the lane is not wanted", engine),
            Err(error) if is_wanted => self.close_served(name.id, &error.to_string(), engine),
            Err(_) => {}
        }
    }

    pub(super) fn take_lane_request(
        &mut self,
        id: u64,
        rail: u8,
        pool: u32,
        engine: &mut Engine,
    ) -> Result<(), Violation> {
        if !self.settings.has_dialed || self.serving.lanes.contains_key(&id) {
            return Err("it asked for a lane that it has, or must dial itself");
        }
        let name: LaneName = LaneName {
            id,
            rail,
            pool,
            is_dialers: false,
        };
        match self.site_of(name) {
            Ok((device, pool)) => {
                self.serving.lanes.insert(id, None);
                self.serving.dials += 1;
                self.add_errand(Errand::Lane(name, device, pool), engine);
            }
            Err(reason) => self.close_served(id, reason, engine),
        }
        Ok(())
    }

    /// Tells the peer even of a lane that it has never had, because it waits for that.
    pub(super) fn close_served(&mut self, lane: u64, reason: &str, engine: &mut Engine) {
        if let Some(Some(Served {
            end,
            mut reservations,
        })) = self.serving.lanes.remove(&lane)
        {
            if !self.dismantle(end, reason, engine) {
                reservations.iter_mut().for_each(Reservations::retire_slots);
            }
            // That waits for its copies.
            drop(reservations);
        }
        if !self.has_runaway_lane {
            self.stream.push(&Record::LaneClosed { lane, reason });
        }
    }

    /// A lane that has been closed meanwhile is no fault of the peer's.
    pub(super) fn reserve_on(
        &mut self,
        lane: u64,
        action: impl FnOnce(&mut Reservations) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        match self.serving.lanes.get_mut(&lane) {
            Some(Some(served)) => action(
                served
                    .reservations
                    .as_mut()
                    .ok_or("it asked for a slot of a pool that has none")?,
            ),
            _ => Ok(()),
        }
    }

    /// Moves the reservations on, and closes the lanes that have failed.
    pub(super) fn advance_served(&mut self, engine: &mut Engine) {
        let dead = self.serving.lanes.iter_mut().filter_map(|(&id, lane)| {
            let Served { end, reservations } = lane.as_mut()?;
            let channel = &engine.channels[end.0.key];
            let error: Error = match channel.is_open() {
                true => reservations
                    .as_mut()?
                    .advance((id, self.key), &mut self.stream, engine)
                    .err()?,
                false => channel.error(),
            };
            Some((id, error.to_string()))
        });
        for (id, reason) in Vec::from_iter(dead) {
            self.close_served(id, &reason, engine);
        }
    }

    /// Afterwards nothing that the peer has started can land.
    pub(super) fn close_all_served(&mut self, reason: &str, engine: &mut Engine) {
        for id in Vec::from_iter(self.serving.lanes.keys().copied()) {
            self.close_served(id, reason, engine);
        }
    }

    pub(super) fn stop_serving(&mut self, engine: &mut Engine) {
        let reason: &str = "the peer is being removed";
        self.close_all_served(reason, engine);
        // A lane opens its pool before its handshake has ended, and the peer can draw that out.
        let unfinished = engine.channels.iter().filter(|(_, channel)| {
            channel.lane_of == Some(self.key) && channel.session.is_none() && channel.pipe.is_some()
        });
        for key in Vec::from_iter(unfinished.map(|(key, _)| key)) {
            self.has_runaway_lane |= !engine.cut(key, reason);
        }
        engine
            .wakeups
            .waiters
            .discard(std::mem::take(&mut self.serving.pools));
    }

    /// Tells whether it has stopped. If not, it may yet use its slots, so no other lane must get them.
    pub(super) fn dismantle(
        &mut self,
        lane: (Link, Arc<Registration>),
        reason: &str,
        engine: &mut Engine,
    ) -> bool {
        let has_stopped: bool = engine.cut(lane.0.key, reason);
        self.has_runaway_lane |= !has_stopped;
        engine.wakeups.waiters.discard(lane);
        has_stopped
    }
}
