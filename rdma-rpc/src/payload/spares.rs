//! The storage of payloads, which each thread keeps for reuse.

use std::cell::{Cell, RefCell};

use rdma_core::{Buffer, Frozen};

pub(super) const INLINE_BYTES: usize = 128;
/// These bound what a thread keeps.
const MAX_STORES: usize = 512;
const MAX_VECTORS: usize = 256;
const MAX_VECTOR_BYTES: usize = 64 << 10;

thread_local! {
    static STORES: Cell<Option<Box<Store>>> = const { Cell::new(None) };
    static VECTORS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// The bytes are `outside`, or else the first `len` of `inline`.
pub(super) struct Store {
    pub(super) outside: Option<Outside>,
    pub(super) len: usize,
    pub(super) inline: [u8; INLINE_BYTES],
    /// While it is spare: the next one, and how many follow.
    below: Option<Box<Store>>,
    height: usize,
}

pub(super) enum Outside {
    Heap(Reused),
    Registered(Buffer),
    Shared(Frozen),
}

pub(super) struct Reused(pub(super) Vec<u8>);

impl Outside {
    /// Apart, so that inline bytes are reached by a plain branch.
    #[inline(never)]
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(Reused(bytes)) => bytes,
            Self::Registered(buffer) => buffer,
            Self::Shared(frozen) => frozen,
        }
    }
}

impl Store {
    /// One with nothing outside, and any bytes inline.
    #[inline(always)]
    pub(super) fn obtain() -> Box<Self> {
        let spare = STORES.try_with(|top| {
            let mut store = top.take()?;
            forget_none(top.replace(store.below.take()));
            Some(store)
        });
        spare.ok().flatten().unwrap_or_else(Self::allocate)
    }

    #[inline(always)]
    pub(super) fn recycle(mut self: Box<Self>) {
        if self.outside.is_some() {
            self.drop_outside();
        }
        let mut store = Some(self);
        let _thread_is_exiting = STORES.try_with(|top| {
            let mut below = top.take();
            let height = below.as_ref().map_or(0, |below| below.height + 1);
            if let Some(mut store) = store.take_if(|_| height < MAX_STORES) {
                store.height = height;
                forget_none(std::mem::replace(&mut store.below, below));
                below = Some(store);
            }
            forget_none(top.replace(below));
        });
    }

    #[cold]
    fn drop_outside(&mut self) {
        self.outside = None;
    }

    #[cold]
    fn allocate() -> Box<Self> {
        Box::new(Self {
            outside: None,
            len: 0,
            inline: [0; INLINE_BYTES],
            below: None,
            height: 0,
        })
    }
}

/// The compiler cannot see that there is nothing to drop.
#[inline(always)]
fn forget_none(link: Option<Box<Store>>) {
    debug_assert!(link.is_none());
    std::mem::forget(link);
}

/// An empty vector for about `length` bytes.
pub(super) fn vector(length: usize) -> Vec<u8> {
    let spare = VECTORS.try_with(|all| all.borrow_mut().pop_if(|_| length <= MAX_VECTOR_BYTES));
    let mut storage = spare.ok().flatten().unwrap_or_default();
    storage.clear();
    storage
}

impl Drop for Reused {
    fn drop(&mut self) {
        if (INLINE_BYTES..=MAX_VECTOR_BYTES).contains(&self.0.capacity()) {
            let _thread_is_exiting = VECTORS.try_with(|all| {
                let mut all = all.borrow_mut();
                if all.len() < MAX_VECTORS {
                    all.push(std::mem::take(&mut self.0));
                }
            });
        }
    }
}
