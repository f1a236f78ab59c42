//! An open context: the engine, its lock and its agent.

mod agent;
mod fork;
mod monitor;
mod process;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;

use crate::catalog::{Entry, Speed};
use crate::engine::{Bell, Engine, Signals};
use crate::lock::{Guard, Lock};
use crate::profile::Profile;
use crate::wire::{Network, Poller};
use crate::{Result, Verb, host, require};

/// The open contexts, by the address of their C structure.
static OPEN: Lock<BTreeMap<usize, Arc<Device>>> = Lock::new(BTreeMap::new());

fn open_contexts() -> Guard<'static, BTreeMap<usize, Arc<Device>>> {
    fork::install_handlers();
    OPEN.lock()
}

pub(crate) struct Device {
    pub engine: Lock<Engine>,
    pub profile: Profile,
    pub entry: Entry,
    pub speed: Speed,
    pub signals: Arc<Signals>,
    pub hides_neighbours: AtomicBool,
    agent: Mutex<Option<JoinHandle<()>>>,
    monitor: Mutex<Option<JoinHandle<()>>>,
    /// This is a forked child's copy: it has no agent, and its descriptors are the parent's.
    inherited: AtomicBool,
}

impl Device {
    pub fn open(entry: Entry, profile: Profile) -> Result<Arc<Self>> {
        host::identify()?;
        let signals = Arc::new(Signals::new()?);
        let device: Arc<Self> = Arc::new(Self {
            engine: Lock::new(Engine::new(profile, signals.clone())?),
            profile,
            speed: entry.speed()?,
            entry,
            signals,
            hides_neighbours: AtomicBool::new(false),
            agent: Mutex::new(None),
            monitor: Mutex::new(None),
            inherited: AtomicBool::new(false),
        });
        *(device.monitor.lock()).unwrap_or_else(PoisonError::into_inner) = monitor::start(&device)?;
        Ok(device)
    }

    pub fn list_as(self: &Arc<Self>, context: usize) {
        open_contexts().insert(context, self.clone());
    }

    pub fn behind(context: usize) -> Option<Arc<Self>> {
        open_contexts().get(&context).cloned()
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, Engine> {
        self.engine.lock()
    }

    /// For callers that lock in a loop, and would otherwise starve a thread that sleeps on the lock.
    #[inline(always)]
    pub fn lock_after_others(&self) -> Guard<'_, Engine> {
        if self.engine.is_awaited() {
            thread::yield_now();
        }
        self.lock()
    }

    pub fn mark_inherited(&self) {
        self.inherited.store(true, Relaxed);
    }

    fn check_not_inherited(&self) -> Result<()> {
        require(!self.inherited.load(Relaxed), Errno::NODEV)
    }

    /// Makes the context reachable. One that never has a QP needs no socket and no thread.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        self.check_not_inherited()?;
        let mut agent = self.agent.lock().unwrap_or_else(PoisonError::into_inner);
        if agent.is_none() {
            let poller = Arc::new(Poller::new()?);
            self.signals.register(&poller)?;
            self.lock().join(Network::join(poller.clone())?);
            let device = self.clone();
            *agent = Some(fork::spawn(move || agent::run(&device, &poller))?);
        }
        Ok(())
    }

    pub fn close(self: &Arc<Self>) {
        open_contexts().retain(|_, device| !Arc::ptr_eq(device, self));
        if self.check_not_inherited().is_err() {
            return;
        }
        let threads = [&self.monitor, &self.agent]
            .map(|place| place.lock().unwrap_or_else(PoisonError::into_inner).take());
        let no_forks = open_contexts();
        self.signals.stop();
        for thread in threads.into_iter().flatten() {
            thread.thread().unpark();
            let _ = thread.join();
        }
        drop(no_forks);
        let mut engine = self.lock();
        engine.close();
        if engine.has_shrunk() {
            drop(engine);
            process::release_free_memory();
        }
    }

    /// Takes an event, waiting for one unless the program has made the descriptor non-blocking.
    pub fn next_event<T>(
        &self,
        bell: &Bell,
        mut take: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T> {
        self.check_not_inherited()?;
        loop {
            let mut engine = self.lock();
            if let Some(event) = take(&mut engine) {
                return Ok(event);
            }
            bell.prepare_to_sleep();
            drop(engine);
            let flags: OFlags = fcntl_getfl(&bell.descriptor)?;
            require(!flags.contains(OFlags::NONBLOCK), Errno::AGAIN)?;
            bell.sleep()?;
        }
    }

    /// Destroys an object once its events are acknowledged, which libibverbs also waits for.
    pub fn destroy(
        &self,
        verb: Option<Verb>,
        mut attempt: impl FnMut(&mut Engine) -> Result<()>,
    ) -> Result<()> {
        verb.map_or(Ok(()), |verb| self.lock().enter(verb))?;
        loop {
            let outcome = attempt(&mut self.lock());
            // In a forked child, the thread that would acknowledge may be gone.
            if outcome != Err(Errno::AGAIN) || self.check_not_inherited().is_err() {
                return outcome;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}
