//! An allocator's stock: its heap, and the regions that come and go under it.

use rdma_core::{Arena, Block};

use super::home::{Link, RegionHome};
use crate::backing::Source;
use crate::heap::{Heap, PAGE, RegionId, Rounding, Shape, Spot};
use crate::lending::Stock;
use crate::{Error, Statistics};

const FIRST_REGION_BYTES: usize = 256 << 10;
/// Growth stops doubling here, so that one registration stays short and trimming finds something.
const MAX_GROWTH_BYTES: usize = 64 << 20;

pub(super) struct Regions {
    heap: Heap,
    arenas: Vec<Option<Arena>>,
    rounding: Rounding,
    source: Source,
    link: Link,
    /// Memory that the caller supplied neither grows nor is trimmed.
    supplied: bool,
}

impl Regions {
    pub(super) fn new(source: Source, rounding: Rounding, link: Link) -> Self {
        Self {
            heap: Heap::new(&rounding),
            arenas: Vec::new(),
            rounding,
            source,
            link,
            supplied: false,
        }
    }

    /// Makes `memory` the one region, and its size the budget.
    pub(super) fn adopt(
        &mut self,
        memory: impl AsMut<[u8]> + Send + 'static,
    ) -> Result<Rounding, Error> {
        let arena = self.source.adopt(memory, self.link.home_for(0))?;
        self.rounding = Rounding::for_region(&arena.addresses())?;
        self.heap = Heap::new(&self.rounding);
        self.supplied = true;
        self.add(0, arena);
        Ok(self.rounding.clone())
    }

    pub(super) fn rounding(&self) -> &Rounding {
        &self.rounding
    }

    /// Takes a block without growing.
    pub(super) fn take_free(&mut self, shape: Shape) -> Option<Block> {
        let Spot { region, address } = self.heap.take(shape)?;
        self.arenas[region]
            .as_mut()?
            .lend(address..address + shape.size)
    }

    /// Releases the idle regions, and tells how many bytes that was.
    pub(super) fn trim(&mut self) -> usize {
        let before = self.room();
        for region in 0..self.arenas.len() {
            if self.idle_bytes(region) > 0 {
                self.heap.remove_region(region);
                self.arenas[region] = None;
            }
        }
        self.room() - before
    }

    pub(super) fn statistics(&self) -> Statistics {
        self.heap.statistics(Statistics {
            budget: self.rounding.budget(),
            ..self.source.statistics()
        })
    }

    /// Idle regions are too small for the request, so they go if their room is needed.
    #[cold]
    fn grow(&mut self, shape: Shape) -> Result<(), Error> {
        let needed = shape.size.next_multiple_of(PAGE);
        let idle: usize = (0..self.arenas.len())
            .map(|region| self.idle_bytes(region))
            .sum();
        if self.supplied || needed > self.room() + idle {
            return Err(self.exhausted(shape));
        }
        self.map_at_least(needed, shape)
            .or_else(|error| match self.trim() {
                0 => Err(error),
                _ => self.map_at_least(needed, shape),
            })
    }

    /// Doubles the memory, so that regions stay few. Near the locked-memory limit it settles for
    /// less. A request above the classes gets just what it needs, so that others like it still fit.
    fn map_at_least(&mut self, needed: usize, shape: Shape) -> Result<(), Error> {
        let room = self.room();
        if needed > room {
            return Err(self.exhausted(shape));
        }
        let pinned = self.rounding.budget() - room;
        let doubling = 1 << pinned.clamp(FIRST_REGION_BYTES, MAX_GROWTH_BYTES).ilog2();
        let classed = shape.size <= self.rounding.largest_class();
        let mut len = if classed {
            room.min(doubling).max(needed)
        } else {
            needed
        };
        let vacant = self.arenas.iter().position(Option::is_none);
        let region = vacant.unwrap_or(self.arenas.len());
        loop {
            match self
                .source
                .map(len, shape.align, self.link.home_for(region))
            {
                Ok(arena) => {
                    self.add(region, arena);
                    return Ok(());
                }
                Err(error) if len == needed => return Err(error),
                Err(_) => len = (len / 2).next_multiple_of(PAGE).max(needed),
            }
        }
    }

    fn add(&mut self, region: RegionId, arena: Arena) {
        self.heap.add_region(region, &arena.addresses());
        if region == self.arenas.len() {
            self.arenas.push(None);
        }
        self.arenas[region] = Some(arena);
    }

    fn idle_bytes(&self, region: RegionId) -> usize {
        match &self.arenas[region] {
            Some(arena) if !self.supplied && self.heap.is_idle(region) => arena.addresses().len(),
            _ => 0,
        }
    }

    fn room(&self) -> usize {
        let pinned = self.source.statistics().pinned;
        self.rounding.budget().saturating_sub(pinned)
    }
}

impl Stock for Regions {
    type Request = Shape;
    type Item = Block;

    fn take(&mut self, shape: Shape) -> Result<Block, Error> {
        if let Some(block) = self.take_free(shape) {
            return Ok(block);
        }
        self.grow(shape)?;
        self.take_free(shape).ok_or_else(|| self.exhausted(shape))
    }

    fn put(&mut self, block: Block) {
        let addresses = block.addresses();
        if let Some(region) = block.home::<RegionHome>().map(|home| home.region)
            && let Some(Some(arena)) = self.arenas.get_mut(region)
            && arena.take_back(block).is_ok()
        {
            let address = addresses.start;
            self.heap.put(Spot { region, address }, addresses.len());
        }
    }

    fn exhausted(&self, shape: Shape) -> Error {
        self.rounding.exhausted(shape)
    }

    fn expects_returns(&self) -> bool {
        self.heap.taken_bytes() > 0
    }
}
