//! How much is locked, and by whom.

use std::cell::Cell;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::param::page_size;

use super::{limit, pressure, read_limit};
use crate::fork::{Origin, PerProcess};
use crate::holders::{self, Holders};
use crate::{Device, Error};

/// The kernel does not charge a forked child for its parent's memory.
static ACCOUNTS: PerProcess<Accounts> = PerProcess::new();

thread_local! {
    static HOLDER: Cell<Option<&'static str>> = const { Cell::new(None) };
}

#[derive(Default)]
struct Accounts {
    registered: AtomicUsize,
    locked: AtomicUsize,
    /// Each keeps its place.
    holders: Mutex<Holders>,
}

impl Accounts {
    /// The totals too change only under this lock.
    fn holders(&self) -> MutexGuard<'_, Holders> {
        self.holders.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The host memory that this library has pinned in this process, on all devices. It counts against
/// the locked-memory limit, as do the devices' own queues.
pub fn registered_bytes() -> usize {
    ACCOUNTS.get().registered.load(Relaxed)
}

/// What counts against the limit: each page, once for each registration that touches it, and a
/// NIC's queues.
pub fn locked() -> usize {
    ACCOUNTS.get().locked.load(Relaxed)
}

/// Names `holder` as the holder of whatever `action` registers on this thread. The outermost call counts.
pub fn on_behalf_of<T>(holder: &'static str, action: impl FnOnce() -> T) -> T {
    struct Restore(Option<&'static str>);

    impl Drop for Restore {
        fn drop(&mut self) {
            HOLDER.set(self.0);
        }
    }

    let _restore = Restore(HOLDER.replace(HOLDER.get().or(Some(holder))));
    action()
}

/// The error for `requested` bytes that do not fit. Its text names the present holders.
pub fn refusal(device: &Device, requested: usize) -> Error {
    let (limit, accounts) = (read_limit(), ACCOUNTS.get());
    let present = accounts.holders();
    let in_use = accounts.locked.load(Relaxed);
    let mut holders = present.clone();
    drop(present);
    holders.retain(|&(_, bytes)| bytes > 0);
    holders.sort_by_key(|&(_, bytes)| Reverse(bytes));
    holders::remember(in_use, holders);
    Error::LockedMemory {
        device: device.name().into(),
        requested,
        limit,
        in_use,
    }
}

/// The entry of one registration or queue, until it is dropped. It is small, as each grant has one.
#[derive(Debug)]
pub(crate) struct Charge {
    len: usize,
    is_queue: bool,
    /// Whether it touches one page more than its length needs.
    straddles: bool,
    /// Its place among the holders, whose names are few constants.
    holder: u16,
    origin: Origin,
}

impl Charge {
    pub(super) fn for_range(addresses: Range<usize>, holder: &'static str) -> Self {
        Self::new(addresses, HOLDER.get().unwrap_or(holder), false)
    }

    pub(super) fn for_queue(bytes: usize) -> Self {
        Self::new(0..bytes, "the device's queues", true)
    }

    fn new(addresses: Range<usize>, name: &'static str, is_queue: bool) -> Self {
        let page = page_size();
        let pages = addresses.end.div_ceil(page) - addresses.start / page;
        let mut holders = ACCOUNTS.get().holders();
        let place = holders.iter().position(|&(other, _)| other == name);
        let charge = Self {
            len: addresses.len(),
            is_queue,
            straddles: pages > addresses.len().div_ceil(page),
            holder: place.unwrap_or(holders.len()) as u16,
            origin: Origin::here(),
        };
        holders.extend(place.is_none().then_some((name, 0)));
        charge.apply(holders, usize::saturating_add);
        if locked() > limit() {
            read_limit();
        }
        charge
    }

    fn apply(&self, mut holders: MutexGuard<'_, Holders>, operation: fn(usize, usize) -> usize) {
        let (accounts, page) = (ACCOUNTS.get(), page_size());
        let locked = (self.len.div_ceil(page) + usize::from(self.straddles)) * page;
        let (_, held) = &mut holders[usize::from(self.holder)];
        *held = operation(*held, locked);
        for (total, amount) in [
            (
                &accounts.registered,
                if self.is_queue { 0 } else { self.len },
            ),
            (&accounts.locked, locked),
        ] {
            total.store(operation(total.load(Relaxed), amount), Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            self.apply(ACCOUNTS.get().holders(), usize::saturating_sub);
            pressure::note_release();
        }
    }
}
