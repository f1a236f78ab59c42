//! The thread that looks a balanced client's names up, and dials each server that it lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

use event_listener::EventListener;
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rdma_core::conn::{Lookup, Target};
use rdma_core::fork::{self, Origin};
use rdma_core::{Error, Result};

use super::members::Members;
use crate::client::direct::{self, Calls};
use crate::client::routing::Route;
use crate::configuration::Configuration;
use crate::protocol::Introduction;
use crate::session::{Destination, SessionState};
use crate::threaded::{Driver, Threaded};

const TICK: Duration = Duration::from_millis(5);
/// Between two dials of a server, each of which keeps trying by itself while nobody listens.
const DIAL_INTERVAL: Duration = Duration::from_millis(250);
const LOOKUP_INTERVAL: Duration = Duration::from_secs(5);
/// While a server is missing, since it may have moved.
const URGENT_LOOKUP_INTERVAL: Duration = Duration::from_millis(500);

/// What each session is made from.
pub(super) struct Plan {
    pub(super) driver: Arc<Driver>,
    pub(super) configuration: Configuration,
    pub(super) introduction: Introduction,
}

/// Dropping it ends the thread.
pub(super) struct Keeper {
    thread: Option<JoinHandle<()>>,
    is_stopping: Arc<AtomicBool>,
    origin: Origin,
}

struct Work {
    plan: Plan,
    members: Arc<Members>,
    names: Vec<Name>,
    servers: BTreeMap<SocketAddr, Server>,
    /// Waits for the first server.
    opener: Option<oneshot::Sender<Result<()>>>,
    last_failure: Option<Error>,
    started: Instant,
}

struct Name {
    target: Target,
    lookup: Option<Arc<Lookup>>,
    /// `None` for a fixed address.
    due: Option<Instant>,
}

struct Server {
    state: State,
    next_dial: Instant,
    has_failed: bool,
}

enum State {
    Down,
    Dialing(BoxFuture<'static, Result<Arc<Threaded<Calls>>>>),
    /// With what wakes the thread when the session ends.
    Up(Arc<Threaded<Calls>>, Option<EventListener>),
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Keeper {
    pub(super) async fn start(plan: Plan, targets: Vec<Target>) -> Result<(Arc<Members>, Self)> {
        let ((opener, opened), started) = (oneshot::channel(), Instant::now());
        let name = |target| Name {
            target,
            lookup: None,
            due: Some(started),
        };
        let (members, is_stopping) = (Arc::<Members>::default(), Arc::<AtomicBool>::default());
        let work = Work {
            plan,
            members: members.clone(),
            names: targets.into_iter().map(name).collect(),
            servers: BTreeMap::new(),
            opener: Some(opener),
            last_failure: None,
            started,
        };
        let flag = is_stopping.clone();
        let thread = fork::spawn("rpc-balancer", move || work.run(&flag))
            .map_err(|cause| Error::io("start the client's thread", cause))?;
        let keeper = Self {
            thread: Some(thread),
            is_stopping,
            origin: Origin::here(),
        };
        let ended = |_| Err(SessionState::never_opened("the client's thread failed"));
        opened.await.unwrap_or_else(ended)?;
        Ok((members, keeper))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else {
            return;
        };
        if self.origin.is_inherited() {
            return std::mem::forget(thread);
        }
        self.is_stopping.store(true, Ordering::Release);
        thread.thread().unpark();
        // A waker that the thread wakes may own the client.
        if thread.thread().id() != std::thread::current().id() {
            let _already_reported = thread.join();
        }
    }
}

impl Work {
    fn run(mut self, is_stopping: &AtomicBool) {
        let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
        let mut tick = None;
        while !is_stopping.load(Ordering::Acquire) {
            let now = Instant::now();
            if tick.take_if(|due| *due <= now).is_some() {
                self.members.give_tick();
            }
            if self.members.is_tick_wanted(&waker) {
                tick.get_or_insert(now + TICK);
            }
            self.look_up(now);
            let dial = self.tend_servers(now, &waker);
            let lookup = self.plan_lookups(now);
            self.tell_opener(now);
            match [tick, dial, lookup].into_iter().flatten().min() {
                Some(due) => std::thread::park_timeout(due - Instant::now()),
                None => std::thread::park(),
            }
        }
    }

    /// A name that gives no answer keeps the addresses that it had.
    fn look_up(&mut self, now: Instant) {
        for name in &mut self.names {
            let mut failure = None;
            if name.lookup.is_none() && name.due.is_some_and(|due| due <= now) {
                let lookup = name.target.look_up();
                name.due = (!matches!(lookup, Ok(None))).then(|| now + LOOKUP_INTERVAL);
                name.lookup = lookup.map_err(|error| failure = Some(error)).ok().flatten();
            }
            if let Some(answer) = name.lookup.as_ref().and_then(|lookup| lookup.answer()) {
                (name.lookup, failure) = (None, answer.err());
            }
            self.last_failure = failure.or(self.last_failure.take());
        }
        let addresses = BTreeSet::from_iter(self.names.iter().flat_map(|it| it.target.addresses()));
        for (address, _) in (self.servers).extract_if(.., |address, _| !addresses.contains(address))
        {
            self.members.remove(address);
        }
        for address in addresses {
            self.servers.entry(address).or_insert(Server {
                state: State::Down,
                next_dial: now,
                has_failed: false,
            });
        }
    }

    /// Gives the time of the next.
    fn plan_lookups(&mut self, now: Instant) -> Option<Instant> {
        let is_missing = |server: &Server| !matches!(server.state, State::Up(..));
        let is_urgent = self.servers.values().any(is_missing);
        let due = |name: &mut Name| {
            if is_urgent || name.target.addresses().is_empty() {
                name.due = name.due.min(Some(now + URGENT_LOOKUP_INTERVAL));
            }
            name.lookup.as_ref().map_or(name.due, |_| Some(now + TICK))
        };
        self.names.iter_mut().filter_map(due).min()
    }

    /// Gives the time of the next dial.
    fn tend_servers(&mut self, now: Instant, waker: &Waker) -> Option<Instant> {
        let context = &mut Context::from_waker(waker);
        for (&address, server) in &mut self.servers {
            if matches!(server.state, State::Down) && server.next_dial <= now {
                server.next_dial = now + DIAL_INTERVAL;
                server.state = State::Dialing(self.plan.dial(address));
            }
            if let State::Dialing(dial) = &mut server.state
                && let Poll::Ready(dialed) = dial.poll_unpin(context)
            {
                server.state = match dialed {
                    Ok(client) => {
                        self.members.add(address, Route::Direct(client.clone()));
                        let _given_up = self.opener.take().map(|opener| opener.send(Ok(())));
                        State::Up(client, None)
                    }
                    Err(error) => {
                        rdma_core::report!(debug, %address, %error, "a server cannot be reached");
                        self.members.note_failure(error.to_string());
                        (self.last_failure, server.has_failed) = (Some(error), true);
                        State::Down
                    }
                };
            }
            if let State::Up(client, end) = &mut server.state {
                *end = client.with(|calls, _| calls.listen_for_end()).flatten();
                if (end.as_mut()).is_none_or(|end| end.poll_unpin(context).is_ready()) {
                    rdma_core::report!(info, %address, "a server has left");
                    self.members.remove(address);
                    server.state = State::Down;
                }
            }
        }
        let down = (self.servers.values()).filter(|server| matches!(server.state, State::Down));
        down.map(|server| server.next_dial).min()
    }

    /// Gives up once every known server has failed, and no further one is to be expected.
    fn tell_opener(&mut self, now: Instant) {
        let is_late = now - self.started >= self.plan.configuration.timing.connect_timeout;
        let is_known = |name: &Name| !name.target.addresses().is_empty();
        let is_hopeless = self.servers.values().all(|server| server.has_failed)
            && (is_late || self.names.iter().all(is_known));
        if let Some(opener) = self.opener.take_if(|_| is_hopeless) {
            let silent = || SessionState::never_opened("the resolver gave no answer in time");
            let _given_up = opener.send(Err(self.last_failure.take().unwrap_or_else(silent)));
        }
    }
}

impl Plan {
    fn dial(&self, address: SocketAddr) -> BoxFuture<'static, Result<Arc<Threaded<Calls>>>> {
        let (driver, configuration) = (self.driver.clone(), self.configuration.clone());
        let introduction = self.introduction.clone();
        Box::pin(async move {
            let timeout = configuration.timing.connect_timeout;
            let destination = Destination {
                introduction,
                ..Destination::new(Target::resolved(address)?, timeout)
            };
            direct::open(driver, configuration, destination).await
        })
    }
}
