//! The registered buffers of receives, and of the sends that are too long to go inline.
//!
//! A few spare buffers serve most sends. Beyond those, sends are held to a share, so that a burst
//! leaves the locked memory to bulk. A frozen peer gets at most half of what the others leave of it.
//! Buffers that only bring speed are not registered at the cost of the pieces, which calls must have.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use rdma_core::{Buffer, ProtectionDomain, Result};
use rdma_mempool::Pool;

use super::bulk_memory::{leaves_room_for_pieces, pool_error};
use super::sizing::Sizes;

/// So many are kept from the receives, so that sessions can send when no more can be registered.
const RESERVE: usize = 2;
const MAX_SPARES: usize = 16;
const SENDS_IN_FLIGHT: usize = 4;
/// One buffer in use keeps all that were registered with it, so they come in small batches.
const GROWTH: [usize; 2] = [8, 128];
/// A peer that has nothing of the share gets a buffer until so many shares are in flight.
const MOST_SHARES: usize = 4;
/// The tag of a send from a spare. That of any other is odd, and names its peer.
const SPARE: u64 = 0;

pub(super) struct MessageBuffers {
    spare: Vec<Buffer>,
    /// With those that are in flight.
    spares: usize,
    /// The other sends in flight, by their tags and together.
    sends_by_peer: BTreeMap<u64, usize>,
    sends: usize,
    send_share: usize,
    receives: usize,
    /// What the pool has been asked for since it was last trimmed.
    reserved: usize,
    pool: Pool,
}

impl MessageBuffers {
    pub(super) fn new(domain: &ProtectionDomain, size: u16, sizes: &Sizes) -> Result<Self> {
        let pool = Pool::new(domain, size.into(), sizes.message_buffers).map_err(pool_error)?;
        Ok(Self {
            spare: Vec::with_capacity(MAX_SPARES),
            spares: 0,
            sends_by_peer: BTreeMap::new(),
            sends: 0,
            send_share: sizes.send_share,
            receives: 0,
            reserved: 0,
            pool: pool.held_by("RPC messages"),
        })
    }

    pub(super) fn reserve_for_sends(&mut self) -> Result<()> {
        while self.spare.len() < RESERVE && self.spares < MAX_SPARES {
            self.spare.push(self.take()?);
            self.spares += 1;
        }
        Ok(())
    }

    pub(super) fn reserve_for_receives(&mut self, receives: usize) {
        self.receives = receives;
        self.reserve(self.needed_with(receives));
    }

    pub(super) fn can_afford_receives(&self, receives: usize) -> bool {
        self.can_afford(self.needed_with(receives))
    }

    pub(super) fn take(&self) -> Result<Buffer> {
        self.pool.try_take().map_err(pool_error)
    }

    /// Also gives the send's tag. With none to be had, others are in flight and will come back.
    #[inline]
    pub(super) fn for_send(&mut self, peer: u64) -> Option<(Buffer, u64)> {
        (self.spare.pop().zip(Some(SPARE))).or_else(|| self.take_from_pool(peer | 1))
    }

    #[inline]
    pub(super) fn put_back(&mut self, buffer: Buffer, tag: u64) {
        match tag {
            SPARE => self.spare.push(buffer),
            _ => self.uncount(tag),
        }
    }

    /// Unregisters the memory that no buffer in use lies in.
    pub(super) fn trim(&mut self) {
        self.spares -= self.spare.len().saturating_sub(RESERVE);
        self.spare.truncate(RESERVE);
        self.pool.trim();
        self.reserved = 0;
    }

    #[inline(never)]
    fn take_from_pool(&mut self, tag: u64) -> Option<(Buffer, u64)> {
        let (own, may_be_spare) = (self.sends_by_peer.get(&tag), self.spares < MAX_SPARES);
        let is_allowed: bool = match own {
            Some(own) => own + self.sends < self.send_share,
            None => self.sends < MOST_SHARES * self.send_share,
        };
        if !may_be_spare && !is_allowed {
            return None;
        }
        let needed: usize = self.receives + self.spares + self.sends + 1;
        let is_ample: bool = needed < self.reserved || self.can_afford(needed + 1);
        if !is_ample {
            // A frozen peer may have all the spares, so each other gets one buffer even now.
            if own.is_some() || !is_allowed {
                return None;
            }
            self.pool.reserve(needed).ok()?;
        } else if needed > self.reserved {
            self.reserve(needed);
        }
        let buffer = self.take().ok()?;
        if may_be_spare && is_ample {
            self.spares += 1;
            return Some((buffer, SPARE));
        }
        *self.sends_by_peer.entry(tag).or_default() += 1;
        self.sends += 1;
        Some((buffer, tag))
    }

    #[inline(never)]
    fn uncount(&mut self, tag: u64) {
        if let Entry::Occupied(mut own) = self.sends_by_peer.entry(tag) {
            self.sends -= 1;
            *own.get_mut() -= 1;
            if *own.get() == 0 {
                own.remove();
            }
        }
    }

    /// Left to itself the pool grows by half, which it would pin for nothing.
    fn reserve(&mut self, needed: usize) {
        self.reserved = needed;
        if self.pool.registered_buffers() < needed {
            let _settles_for_less = self.pool.reserve(with_batch(needed));
        }
    }

    fn needed_with(&self, receives: usize) -> usize {
        receives + SENDS_IN_FLIGHT.max(self.spares + self.sends)
    }

    fn can_afford(&self, needed: usize) -> bool {
        let present: usize = self.pool.registered_buffers();
        needed <= present
            || leaves_room_for_pieces((with_batch(needed) - present) * self.pool.buffer_size(), 0)
    }
}

fn with_batch(needed: usize) -> usize {
    needed + (needed / 8).clamp(GROWTH[0], GROWTH[1])
}
