//! One descriptor and one set of timers for all that an engine waits for.

mod events;
mod lifecycle;

use std::collections::VecDeque;
use std::hash::RandomState;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use events::Cause;
pub use events::{Event, News, Signal};
pub use lifecycle::Terms;

use super::alarm::Alarm;
use super::clock::{Tick, now};
use super::features::Features;
use super::heap;
use super::peers::{PeerId, Peers, Verdict};
use super::pipe::Pipe;
use super::queues::Queues;
use super::rails::Rails;
use super::timers::{Timer, Timers};
use crate::connect::Watcher;
use crate::{CompletionChannel, Device, Result};

// The other tokens are the keys of pipes.
const COMPLETIONS_TOKEN: u64 = 0;
const ENGINE_TOKEN: u64 = 1;
const DEVICE_TOKEN: u64 = u64::MAX;

/// Bounds how long a turn can take when much falls due together.
const TIMERS_PER_LOOK: usize = 64;
/// Periodic checks up to this far apart are made together.
const MAX_HEADSTART: Duration = Duration::from_millis(50);
/// How long after a peak memory is given back.
const TRIM_DELAY: Duration = Duration::from_millis(100);

/// Watches the sockets of an engine's pipes, and keeps their timers.
#[derive(Debug)]
pub struct Poller {
    watcher: Arc<Watcher>,
    alarms: Vec<Arc<Alarm>>,
    /// Whether a device has had events since that was last asked.
    has_device_news: bool,
    /// Chooses the device for each peer.
    pub rails: Rails,
    last_look: Tick,
    /// For this many more ticks, idle turns look too.
    alert_ticks: u8,
    events: VecDeque<Event>,
    timers: Timers<Subject>,
    engine_timer: Timer,
    trim_timer: Timer,
    peers: Peers,
    secret: RandomState,
    accepts_with: Features,
    /// The pipes that have a socket, and the most since the last trim.
    sockets: usize,
    most_sockets: usize,
    /// Whether they have only become fewer since then, so that the last few are trimmed after too.
    is_shrinking: bool,
}

/// Readable when a [`Poller`] has news, or an armed completion queue has work.
#[derive(Clone, Debug)]
pub struct Descriptor(Arc<Watcher>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Pipe(u64),
    Socket(u64),
    Peer(PeerId),
    Engine,
    Trim,
}

impl Poller {
    /// One that watches the completion channel of `queues`.
    pub fn new(queues: &mut Queues) -> Result<Self> {
        let mut poller: Self = Self {
            watcher: Arc::new(Watcher::new()?),
            alarms: Vec::new(),
            has_device_news: false,
            rails: Rails::default(),
            last_look: Tick::default(),
            alert_ticks: 0,
            events: VecDeque::new(),
            timers: Timers::new(now()),
            engine_timer: Timer::default(),
            trim_timer: Timer::default(),
            peers: Peers::default(),
            secret: RandomState::new(),
            accepts_with: Features::USUAL,
            sockets: 0,
            most_sockets: 0,
            is_shrinking: false,
        };
        let mut channels = queues.channels().iter();
        (channels.try_for_each(|channel| poller.watch_channel(channel))).map(|()| poller)
    }

    /// Lets `queues` make pipes on `device` too.
    pub fn add_device(&mut self, queues: &mut Queues, device: &Device) -> Result<()> {
        if queues.channel_of(device).is_none() {
            let channel: CompletionChannel = CompletionChannel::new(device)?;
            self.watch_channel(&channel)?;
            queues.channels().push(channel);
        }
        Ok(())
    }

    /// The device whose failure has made a look fail.
    pub fn failed_device(&self) -> Option<Device> {
        self.alarms.iter().find_map(|alarm| alarm.failed_device())
    }

    /// Goes on without any port of `device`, and gives what is to be dropped. Close its pipes next.
    pub fn remove_device(&mut self, queues: &mut Queues, device: &Device) -> impl Send + use<> {
        self.alarms.retain(|alarm| !alarm.stop_if_on(device));
        (queues.channel_of(device)).inspect(|channel| self.watcher.remove(channel));
        self.look_again();
        queues.take_those_of(device)
    }

    /// Tells whether a device has had events, such as a port going down, since this was last asked.
    pub fn take_device_news(&mut self) -> bool {
        std::mem::take(&mut self.has_device_news)
    }

    fn watch_channel(&mut self, channel: &CompletionChannel) -> Result<()> {
        (self.watcher).add_as(channel, COMPLETIONS_TOKEN, EventFlags::IN)?;
        (self.alarms).push(Alarm::new(channel, self.watcher.clone(), DEVICE_TOKEN)?);
        Ok(())
    }

    /// Tells those whom it accepts that RPC has call slots for streams.
    pub fn announce_stream_slots(&mut self) {
        self.accepts_with |= Features::STREAM_SLOTS;
    }

    /// The descriptor to sleep on.
    pub fn descriptor(&self) -> Descriptor {
        Descriptor(self.watcher.clone())
    }

    /// When a look is due even if nothing arrives. Any call that takes a pipe may bring it forward.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.earliest()
    }

    /// Has `source` raise [`Event::Engine`] while it is readable.
    pub fn watch(&self, source: impl AsFd) -> Result<()> {
        self.watcher.add_as(source, ENGINE_TOKEN, EventFlags::IN)
    }

    /// Ends that.
    pub fn unwatch(&self, source: impl AsFd) {
        self.watcher.remove(source);
    }

    /// Sets or cancels the timer that raises [`Event::Engine`].
    pub fn set_engine_timer(&mut self, deadline: Option<Instant>) {
        (self.timers).set(&mut self.engine_timer, Subject::Engine, deadline);
    }

    /// Has `pipe` get [`News::Timer`] by `deadline`. A pipe has one timer, and the earliest holds.
    #[inline]
    pub fn schedule(&mut self, pipe: &mut Pipe, deadline: Instant) {
        if pipe.timer().is_none_or(|due| deadline < due) {
            (self.timers).set(&mut pipe.timer, Subject::Pipe(pipe.key), Some(deadline));
        }
    }

    /// Like [`schedule`](Self::schedule), for periodic work that may be done a little early.
    pub fn schedule_about(&mut self, pipe: &mut Pipe, deadline: Instant) {
        self.schedule(pipe, with_headstart(&self.timers, deadline, now()));
    }

    /// Whether the kernel's coarse clock has moved since the last look.
    #[inline]
    pub fn is_stale(&self) -> bool {
        Tick::now() != self.last_look
    }

    /// Whether a turn should look: once per tick, and at each idle turn during a handshake.
    #[inline]
    pub fn is_due(&self, is_idle: bool) -> bool {
        self.is_stale() || (is_idle && self.alert_ticks > 0)
    }

    /// Has the next turn look, whatever the clock says.
    pub fn look_again(&mut self) {
        self.last_look = Tick::default();
    }

    /// Collects a bounded number of events from the sockets and the timers, and tells whether any
    /// wait. Take them all before the next look. After an error, such as a failure of the device, the
    /// engine must stop, or [remove](Self::remove_device) that device.
    pub fn look(&mut self) -> Result<bool> {
        let tick = Tick::now();
        if std::mem::replace(&mut self.last_look, tick) != tick {
            self.alert_ticks = self.alert_ticks.saturating_sub(1);
        }
        let mut has_device_news: bool = false;
        let ready = self.watcher.ready(|token| match token {
            // It is only here to end a sleep.
            COMPLETIONS_TOKEN => {}
            DEVICE_TOKEN => has_device_news = true,
            ENGINE_TOKEN => self.events.push_back(Event::Engine),
            key => (self.events).push_back(Event::Pipe(key, Signal(Cause::Readable))),
        })?;
        if has_device_news {
            self.has_device_news = true;
            self.alarms.iter().try_for_each(|alarm| alarm.check())?;
        }
        if !self.events.is_empty() {
            // One step of a handshake is soon followed by the next.
            self.alert_ticks = 2;
        }
        if (self.expire_timers() == TIMERS_PER_LOOK) | (ready == Watcher::BATCH) {
            self.look_again();
        }
        Ok(has_device_news || !self.events.is_empty())
    }

    /// The next event of the last look.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Asks for an [`Event::Trim`], after the engine has freed much.
    pub fn request_trim(&mut self) {
        if self.trim_timer.deadline().is_none() {
            (self.timers).set(
                &mut self.trim_timer,
                Subject::Trim,
                Some(now() + TRIM_DELAY),
            );
        }
    }

    /// Follows [`Event::Trim`], and returns what the engine has freed to the system.
    pub fn trimmed(&mut self) {
        (self.most_sockets, self.is_shrinking) = (self.sockets, true);
        self.events.shrink_to_fit();
        heap::return_free_pages();
    }

    /// Tells how many there were.
    fn expire_timers(&mut self) -> usize {
        let now = now();
        for expired in 0..TIMERS_PER_LOOK {
            let event = match self.timers.expire(now) {
                None => return expired,
                Some(Subject::Pipe(key)) => Event::Pipe(key, Signal(Cause::Timer)),
                Some(Subject::Socket(key)) => Event::Pipe(key, Signal(Cause::SocketTimer)),
                Some(Subject::Engine) => Event::Engine,
                Some(Subject::Trim) => {
                    self.trim_timer = Timer::default();
                    Event::Trim
                }
                Some(Subject::Peer(peer)) => {
                    self.check_peer(peer, now);
                    continue;
                }
            };
            self.events.push_back(event);
        }
        TIMERS_PER_LOOK
    }

    fn check_peer(&mut self, id: PeerId, now: Instant) {
        let event = |cause| move |key| Event::Pipe(key, Signal(cause));
        match (self.peers.check(id, now), self.peers.get(id)) {
            (Some(Verdict::Dead(keys, timeout)), _) => {
                (self.events).extend(keys.into_iter().map(event(Cause::Silence(timeout))));
            }
            (Some(Verdict::Alive(carriers)), Some(peer)) => {
                let due = with_headstart(&self.timers, peer.next_check(), now);
                (self.timers).set(&mut peer.timer, Subject::Peer(id), Some(due));
                if peer.keys().len() > 1 {
                    // The carrier's end may be waiting behind that of thousands of others.
                    (self.events).extend(peer.keys().next().map(event(Cause::Readable)));
                }
                (self.events).extend(peer.keys().take(carriers).map(event(Cause::Heartbeat)));
            }
            _ => {}
        }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Short periods are left as they are.
fn with_headstart(timers: &Timers<Subject>, deadline: Instant, now: Instant) -> Instant {
    match deadline.saturating_duration_since(now) >= 8 * MAX_HEADSTART {
        true => timers.round_down(deadline, MAX_HEADSTART),
        false => deadline,
    }
}
