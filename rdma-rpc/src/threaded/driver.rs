//! The one thread of a process that sleeps for its clients and servers.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rdma_core::conn::{self, Descriptor, Reactor};
use rdma_core::fork::{self, PerProcess};
use rdma_core::{Device, Error, ProtectionDomain, Result};

use crate::wakeups::lock;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

static CURRENT: PerProcess<Mutex<Weak<Driver>>> = PerProcess::new();

/// An endpoint, as the driver sees it.
pub(super) trait Driven: Send + Sync {
    /// Its descriptor is readable, or its timer is due.
    fn attend(&self);
}

/// It lasts as long as any of its endpoints, and so does its thread.
pub(crate) struct Driver {
    reactor: Reactor,
    table: Mutex<Table>,
    /// The default device, with the `RDMA_DEVICE` that chose it. Opening one may start a thread.
    device: Mutex<Option<(Option<OsString>, Device)>>,
}

#[derive(Default)]
struct Table {
    endpoints: BTreeMap<u64, (Weak<dyn Driven>, Option<Instant>)>,
    timers: BTreeSet<(Instant, u64)>,
    last_key: u64,
    has_thread: bool,
    /// Whether the thread is asleep, and until when.
    sleep: Option<Option<Instant>>,
}

impl Driver {
    pub(crate) fn get() -> Result<Arc<Self>> {
        let mut current = lock(CURRENT.get());
        if let Some(driver) = current.upgrade() {
            return Ok(driver);
        }
        let driver = Arc::new(Self {
            reactor: Reactor::new()?,
            table: Mutex::default(),
            device: Mutex::default(),
        });
        *current = Arc::downgrade(&driver);
        Ok(driver)
    }

    /// A new domain on the default device. Domains are not shared, because without memory windows
    /// a key works throughout its domain.
    pub(crate) fn new_domain(&self) -> Result<ProtectionDomain> {
        let (mut known, choice) = (lock(&self.device), std::env::var_os("RDMA_DEVICE"));
        if let Some((_, device)) = known.as_ref().filter(|(chosen_by, _)| *chosen_by == choice)
            // One that has failed meanwhile is opened again.
            && let Ok(domain) = ProtectionDomain::new(device)
        {
            return Ok(domain);
        }
        ProtectionDomain::new(&known.insert((choice, Device::open_default()?)).1)
    }

    pub(super) fn new_key(&self) -> u64 {
        let mut table = lock(&self.table);
        table.last_key += 1;
        table.last_key
    }

    pub(super) fn add(self: &Arc<Self>, key: u64, endpoint: Weak<dyn Driven>) -> Result<()> {
        let mut table = lock(&self.table);
        if !table.has_thread {
            let driver = self.clone();
            fork::spawn("rpc-driver", move || driver.run())
                .map_err(|cause| Error::io("start the driver's thread", cause))?;
            table.has_thread = true;
        }
        table.endpoints.insert(key, (endpoint, None));
        Ok(())
    }

    pub(super) fn remove(&self, key: u64, descriptor: &Descriptor) {
        self.reactor.forget(descriptor);
        let mut table = lock(&self.table);
        if let Some((_, Some(due))) = table.endpoints.remove(&key) {
            table.timers.remove(&(due, key));
        }
        if table.endpoints.is_empty() {
            self.reactor.notify();
        }
    }

    /// Has an endpoint attended to the next time that its descriptor is readable.
    pub(super) fn watch(&self, key: u64, descriptor: &Descriptor) -> Result<()> {
        self.reactor.watch(descriptor, key)
    }

    /// Has an endpoint attended to by `deadline`.
    pub(super) fn schedule(&self, key: u64, deadline: Instant) {
        let mut guard = lock(&self.table);
        let table = &mut *guard;
        let Some((_, timer)) = table.endpoints.get_mut(&key) else {
            return;
        };
        if timer.is_some_and(|due| due <= deadline) {
            return;
        }
        if let Some(due) = timer.replace(deadline) {
            table.timers.remove(&(due, key));
        }
        table.timers.insert((deadline, key));
        let oversleeps = table
            .sleep
            .take_if(|end| end.is_none_or(|end| deadline < end));
        drop(guard);
        if oversleeps.is_some() {
            self.reactor.notify();
        }
    }

    fn run(&self) {
        let (mut keys, mut due) = (Vec::new(), Vec::new());
        while let Some(deadline) = self.begin_sleep() {
            if let Err(error) = self.reactor.wait(deadline, &mut keys) {
                rdma_core::report!(error, %error, "the driver failed to wait");
                std::thread::sleep(PAUSE_AFTER_FAILURE);
            }
            lock(&self.table).take_due(&mut keys, &mut due);
            for (key, endpoint) in due.drain(..) {
                // A pool's code runs in a turn, and as an endpoint is dropped. If it panics, the
                // others still need this thread.
                let attend = AssertUnwindSafe(|| endpoint.upgrade().map(|it| it.attend()));
                if catch_unwind(attend).is_err() {
                    self.schedule(key, conn::now() + PAUSE_AFTER_FAILURE);
                }
            }
        }
    }

    /// Gives the end of the sleep, or `None` if the thread is to end.
    fn begin_sleep(&self) -> Option<Option<Instant>> {
        let mut table = lock(&self.table);
        table.has_thread = !table.endpoints.is_empty();
        table.sleep = (table.has_thread).then(|| table.timers.first().map(|&(due, _)| due));
        table.sleep
    }
}

impl Table {
    /// Moves the endpoints of `keys`, and those whose timers are due, to `due`.
    fn take_due(&mut self, keys: &mut Vec<u64>, due: &mut Vec<(u64, Weak<dyn Driven>)>) {
        self.sleep = None;
        let now = conn::now();
        while let Some(&(_, key)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.timers.pop_first();
            self.endpoints
                .entry(key)
                .and_modify(|(_, timer)| *timer = None);
            keys.push(key);
        }
        keys.sort_unstable();
        keys.dedup();
        let with_endpoint = |key| Some((key, self.endpoints.get(&key)?.0.clone()));
        due.extend(keys.drain(..).filter_map(with_endpoint));
    }
}
