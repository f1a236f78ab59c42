//! For tests: a staged pool with no GPU, whose copies are checked and move nothing.

use std::sync::{Arc, Mutex};
use std::task::Waker;

use rdma_core::Device;
use rdma_core::conn::{Pending, Task};

use super::ring::Copier;
use super::{PoolMemory, PoolSettings, Region, Registration, Ring, Slot, Slots};
use crate::itinerary::{CHUNK_BYTES, CHUNK_PIECES, Layout, Spot};

const SLOTS: usize = 4;

#[derive(Clone, Debug, Default)]
pub(crate) struct LateCopier(Arc<Mutex<Vec<Task>>>);

#[derive(Debug)]
struct Checker(LateCopier, Layout);

impl LateCopier {
    /// Puts a ring in place of the pool's registration.
    pub(crate) fn stage(&self, pool: &PoolMemory, device: &Device) {
        let region: Region = Region::zeroed(SLOTS * CHUNK_BYTES, 0, None).unwrap();
        let settings: PoolSettings = PoolSettings {
            rights: pool.rights,
            options: pool.options,
            numa_node: None,
        };
        let ring = PoolMemory::new(vec![region], settings).unwrap().on(device);
        let mut registration: Registration = Arc::into_inner(ring.unwrap()).unwrap();
        registration.ring = Some(Ring {
            copier: Arc::new(Checker(self.clone(), pool.layout.clone())),
            own: Slots::new(0..SLOTS / 2),
            served: Slots::new(SLOTS / 2..SLOTS),
        });
        *pool.known() = vec![Arc::new(registration)];
    }

    pub(crate) fn end_copies(&self) {
        let tasks: Vec<Task> = std::mem::take(&mut self.0.lock().unwrap());
        tasks.iter().for_each(|task| task.end(Ok(())));
    }
}

impl Copier for Checker {
    #[cfg(feature = "cuda")]
    fn ring(&self) -> (usize, usize) {
        unreachable!("it is registered already")
    }

    fn copy(self: Arc<Self>, pieces: &[(Spot, usize)], _: &Slot, _: bool, waker: Waker) -> Pending {
        let regions: Vec<u64> = self.1.lengths();
        for &(Spot { region, offset }, length) in pieces {
            assert!(u128::from(offset) + length as u128 <= regions[region].into());
        }
        assert!((1..=CHUNK_PIECES).contains(&pieces.len()));
        assert!(pieces.iter().map(|(_, length)| length).sum::<usize>() <= CHUNK_BYTES);
        let (pending, task): (Pending, Task) = Pending::new(waker);
        self.0.0.lock().unwrap().push(task);
        pending
    }
}
