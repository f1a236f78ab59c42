//! One thread's free items.

use std::hint::cold_path;

/// How many kinds of item a cache tells apart.
const SHELVES: usize = 64;

/// Which stack of a cache an item belongs on.
#[derive(Clone, Copy)]
pub(crate) enum Shelf {
    /// For a lender with one kind of item. It keeps one item apart, because going through the
    /// stack's length makes each take wait for the return before it.
    Only,
    /// For a size class. Classes come in no order that a branch predictor could learn, so an item
    /// kept apart would cost more than it saves.
    Class(usize),
}

/// In this order, `apart` shares a line with the flags that guard the cache.
#[repr(C)]
pub(super) struct Cache<Item> {
    apart: Option<Item>,
    /// A stack's capacity is its limit.
    stacks: [Vec<Item>; SHELVES],
}

impl<Item> Cache<Item> {
    pub(super) fn new() -> Self {
        Self {
            apart: None,
            stacks: std::array::from_fn(|_| Vec::new()),
        }
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, shelf: Shelf) -> Option<Item> {
        if let Shelf::Only = shelf {
            if self.apart.is_some() {
                return self.apart.take();
            }
            cold_path();
        }
        self.stack(shelf)?.pop()
    }

    /// Takes the item if there is room. It neither allocates nor drops anything.
    #[inline(always)]
    pub(super) fn push(&mut self, shelf: Shelf, item: &mut Option<Item>) {
        if let Shelf::Only = shelf {
            if self.apart.is_none() {
                return std::mem::swap(&mut self.apart, item);
            }
            cold_path();
        }
        if let Some(stack) = self.stack(shelf)
            && stack.len() < stack.capacity()
            && let Some(item) = item.take()
        {
            stack.push(item);
        }
    }

    #[inline(always)]
    pub(super) fn stack(&mut self, shelf: Shelf) -> Option<&mut Vec<Item>> {
        self.stacks.get_mut(match shelf {
            Shelf::Only => 0,
            Shelf::Class(class) => class,
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Item> {
        self.apart.iter().chain(self.stacks.iter().flatten())
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Item> {
        let stacked = self.stacks.iter_mut().flat_map(|stack| stack.drain(..));
        self.apart.take().into_iter().chain(stacked)
    }
}
