//! Runs a node's connections on verbs, behind one lock.
//!
//! It owns all memory that the device can reach. Futures hold keys, so they can be dropped at any
//! point. It never calls user code: wakers and the program's memory leave through [`Waiters`].

mod borrowing;
mod buffers;
mod channel;
mod driver;
#[cfg(fuzzing)]
mod fuzzing;
mod inbox;
mod jobs;
mod lending;
mod lent_messages;
mod offers;
mod order;
mod outbox;
mod parts;
mod polling;
mod posting;
mod probe;
mod sending;
mod sessions;
mod setup;
mod shares;
mod teardown;
mod validity;

use std::collections::BTreeSet;
use std::task::Poll;
use std::time::{Duration, Instant};

use rdma_core::Device;
use rdma_core::conn::{self, Event, Growth, News, Pipe, Poller, Queues, Rails, Signal};
use rdma_mempool::Allocator;
use slotmap::{KeyData, SlotMap};

pub(crate) use borrowing::{RemoteLease, Renewing, Requesting};
pub(crate) use channel::Channel;
pub(crate) use driver::Driver;
pub(crate) use jobs::{Finishing, Job, Plan};
pub(crate) use lent_messages::{Arrival, LendingMessage};
pub(crate) use offers::OfferTerms;
pub(crate) use parts::Part;
pub(crate) use sending::{Outgoing, Sending};
pub use sessions::Rail;
pub(crate) use sessions::{Errand, Gate, Link, Order, Session, SessionKey, SessionSettings, is_up};
pub(crate) use setup::{Greeting, Role};
pub(crate) use shares::Share;
pub(crate) use validity::LeaseGuard;

use crate::Result;
use crate::handoff::{Machine, Waiters};

/// How soon a channel looks again at what other channels, on any node, must finish first.
const RECHECK: Duration = Duration::from_millis(1);

const GROWTH: Growth = Growth {
    first: 6,
    most: u32::MAX,
};

slotmap::new_key_type! {
    pub(crate) struct ChannelKey;
}

pub(crate) struct Engine {
    /// One stays for as long as a handle has its key.
    channels: SlotMap<ChannelKey, Box<Channel>>,
    /// Channels that have had completions, or wait for send slots. Slots can come free with no
    /// completion to say whose they are.
    active: Vec<ChannelKey>,
    /// Channels whose time to be destroyed has come.
    expired: Vec<ChannelKey>,
    /// Channels whose pipes are closed while the device has their memory, and until when they wait.
    draining: Vec<(ChannelKey, Instant)>,
    /// Channels that may have jobs queued which hold the lease of another channel.
    lanes: BTreeSet<ChannelKey>,
    queues: Queues,
    /// One for each device that it uses.
    allocators: Vec<Allocator>,
    wakeups: Wakeups,
    sessions: sessions::Sessions,
    /// Whether it goes on when one of its devices fails.
    has_rails: bool,
    /// Whether the node's last handle is gone.
    is_orphan: bool,
    /// Why nothing works any more, if so.
    stopped: Option<String>,
    #[cfg(fuzzing)]
    reuse: fuzzing::Reuse,
}

/// Whom to wake, and when: what a channel can ask of its engine.
pub(crate) struct Wakeups {
    waiters: Waiters,
    poller: Poller,
    /// The poller's next deadline, as the sleeping driver knows it.
    driver_deadline: Option<Instant>,
    /// How many leases have expired or been recalled while jobs, of any channel, held them.
    lapsed_leases: u64,
    /// What all channels have of the node's share for [sends](buffers::SendBuffers).
    send_bytes: usize,
    /// Sessions whose channels have had news.
    active_sessions: Vec<SessionKey>,
}

impl Wakeups {
    /// Has the channel of `pipe` check its timers by `deadline`.
    fn schedule(&mut self, pipe: &mut Option<Pipe>, deadline: impl Into<Option<Instant>>) {
        if let (Some(pipe), Some(deadline)) = (pipe, deadline.into()) {
            self.poller.schedule(pipe, deadline);
            self.note_timers();
        }
    }

    /// Has the session visited in this turn, or else in the next.
    fn activate(&mut self, session: SessionKey) {
        if !self.active_sessions.contains(&session) {
            self.active_sessions.push(session);
        }
    }

    /// Follows every call of the poller that may set a timer.
    fn note_timers(&mut self) {
        if let Some(next) = self.poller.next_deadline()
            && self.driver_deadline.is_none_or(|known| next < known)
        {
            self.driver_deadline = Some(next);
            self.waiters.wake_driver();
        }
    }
}

impl Engine {
    pub(crate) fn new(allocator: &Allocator, has_rails: bool) -> Result<Self> {
        let mut queues = Queues::new(allocator.domain().device(), GROWTH)?;
        Ok(Self {
            channels: SlotMap::with_key(),
            active: Vec::new(),
            expired: Vec::new(),
            draining: Vec::new(),
            wakeups: Wakeups {
                waiters: Waiters::default(),
                poller: Poller::new(&mut queues)?,
                driver_deadline: None,
                lapsed_leases: 0,
                send_bytes: 0,
                active_sessions: Vec::new(),
            },
            sessions: sessions::Sessions::default(),
            has_rails,
            queues,
            allocators: vec![allocator.clone()],
            lanes: BTreeSet::new(),
            is_orphan: false,
            stopped: None,
            #[cfg(fuzzing)]
            reuse: fuzzing::Reuse::default(),
        })
    }

    /// Runs `action` on a channel, and then posts whatever can go.
    #[inline]
    pub(crate) fn on<R>(
        &mut self,
        key: ChannelKey,
        action: impl FnOnce(&mut Channel, &mut Wakeups) -> R,
    ) -> R {
        let channel = &mut self.channels[key];
        let result = action(channel, &mut self.wakeups);
        channel.pump(&mut self.wakeups);
        self.watch_slots(key);
        result
    }

    /// Follows whatever may have posted on a channel.
    #[inline]
    fn watch_slots(&mut self, key: ChannelKey) {
        let channel = &mut self.channels[key];
        if channel.is_short_of_slots() && !std::mem::replace(&mut channel.is_active, true) {
            self.active.push(key);
        }
    }

    /// Like [`on`](Self::on), for an action that changes nothing while it is pending.
    #[inline]
    pub(crate) fn poll_on<T>(
        &mut self,
        key: ChannelKey,
        action: impl FnOnce(&mut Channel, &mut Wakeups) -> Poll<T>,
    ) -> Poll<T> {
        action(&mut self.channels[key], &mut self.wakeups).map(|output| self.on(key, |_, _| output))
    }

    pub(crate) fn rails(&mut self) -> &mut Rails {
        &mut self.wakeups.poller.rails
    }

    /// The allocator for its channels on `device`, which `make` gives if they are the first there.
    pub(crate) fn allocator_on(
        &mut self,
        device: &Device,
        make: impl FnOnce(&Device) -> Result<Allocator>,
    ) -> Result<Allocator> {
        if let Some(known) = (self.allocators.iter()).find(|it| it.domain().device().is(device)) {
            return Ok(known.clone());
        }
        if self.has_rails && device.has_failed() {
            return Err(crate::Error::Disconnected(
                format!("{device} has failed").into(),
            ));
        }
        (self.wakeups.poller).add_device(&mut self.queues, device)?;
        let allocator: Allocator = make(device)?;
        self.allocators.push(allocator.clone());
        Ok(allocator)
    }

    pub(crate) fn connections(&self) -> usize {
        self.channels.len()
    }

    /// Handles the sockets and the timers, and tells whether any had news.
    #[cold]
    fn look(&mut self) -> bool {
        match self.wakeups.poller.look() {
            Ok(false) => return false,
            Ok(true) => {}
            Err(error) => return self.fail(&error),
        }
        while let Some(event) = self.wakeups.poller.next_event() {
            match event {
                Event::Pipe(key, signal) => self.handle(KeyData::from_ffi(key).into(), signal),
                Event::Trim => self.trim(),
                Event::Engine => {
                    self.take_woken_sessions();
                    self.visit_due();
                    self.finish_drained();
                }
            }
        }
        if self.wakeups.poller.take_device_news() {
            self.leave_ports_that_are_down();
        }
        for key in std::mem::take(&mut self.lanes) {
            self.on(key, |channel, wakeups| channel.jobs.stop_lapsed(wakeups));
            (self.lanes).extend((!self.channels[key].jobs.is_idle()).then_some(key));
        }
        let expired = std::mem::take(&mut self.expired);
        self.destroy(&expired);
        self.wakeups.note_timers();
        true
    }

    fn handle(&mut self, key: ChannelKey, signal: Signal) {
        let pipe = self
            .channels
            .get_mut(key)
            .and_then(|channel| channel.pipe.as_mut());
        let Some(news) = pipe.and_then(|pipe| self.wakeups.poller.handle(pipe, signal)) else {
            return;
        };
        match news {
            News::Answered => self.take_answer(key),
            news => self.on(key, |channel, wakeups| channel.take_news(news, wakeups)),
        }
        if self.channels[key].has_expired() {
            self.expired.push(key);
        }
    }

    fn trim(&mut self) {
        self.queues.trim();
        self.allocators
            .iter()
            .for_each(|allocator| _ = allocator.trim());
        conn::shrink(&mut self.active);
        self.wakeups.poller.trimmed();
    }
}

impl Machine for Engine {
    #[inline]
    fn waiters(&mut self) -> &mut Waiters {
        &mut self.wakeups.waiters
    }

    #[inline]
    fn turn(&mut self) -> bool {
        let worked = self.poll_completions();
        let worked = worked | (self.wakeups.poller.is_due(!worked) && self.look());
        if self.has_woken_sessions() {
            self.take_woken_sessions();
        }
        if self.wakeups.active_sessions.is_empty() {
            return worked;
        }
        self.visit_active();
        true
    }
}
