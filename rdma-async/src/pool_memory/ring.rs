//! The pinned host memory through which a GPU's pool moves where no device reaches it.

use std::fmt::Debug;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;

use rdma_core::conn::Pending;

use crate::itinerary::{CHUNK_BYTES, Spot};

/// Copies between a pool and its ring.
pub(crate) trait Copier: Debug + Send + Sync {
    /// The exposed address of the ring, which it keeps, and its length.
    #[cfg(feature = "cuda")]
    fn ring(&self) -> (usize, usize);

    /// The pieces of the pool, which are in bounds, lie end to end in the slot. That has room for them.
    fn copy(
        self: Arc<Self>,
        pieces: &[(Spot, usize)],
        slot: &Slot,
        is_into_slot: bool,
        waker: Waker,
    ) -> Pending;
}

/// A slot holds one chunk. This side's transfers and its peers' have slots of their own, or each side could
/// hold all of its own while it waits for one of the other's.
#[derive(Clone, Debug)]
pub(crate) struct Ring {
    pub(crate) copier: Arc<dyn Copier>,
    pub(crate) own: Arc<Slots>,
    pub(crate) served: Arc<Slots>,
}

#[derive(Debug)]
pub(crate) struct Slots {
    /// Their offsets in the ring.
    free: Mutex<Vec<u64>>,
    /// The most that one lane may hold, so that a frozen peer cannot have them all.
    pub(crate) share: usize,
}

#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) offset: u64,
    home: Arc<Slots>,
}

impl Slots {
    #[cfg_attr(
        not(feature = "cuda"),
        allow(dead_code, reason = "only a GPU's pool has a ring")
    )]
    pub(super) fn new(numbers: std::ops::Range<usize>) -> Arc<Self> {
        Arc::new(Self {
            share: numbers.len().div_ceil(2),
            free: Mutex::new(
                numbers
                    .map(|number| (number * CHUNK_BYTES) as u64)
                    .collect(),
            ),
        })
    }

    pub(crate) fn take(self: &Arc<Self>) -> Option<Slot> {
        let offset: u64 = self.with(Vec::pop)?;
        Some(Slot {
            offset,
            home: self.clone(),
        })
    }

    pub(crate) fn has_free(&self) -> bool {
        self.with(|free| !free.is_empty())
    }

    fn with<R>(&self, action: impl FnOnce(&mut Vec<u64>) -> R) -> R {
        action(&mut self.free.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.home.with(|free| free.push(self.offset));
    }
}
