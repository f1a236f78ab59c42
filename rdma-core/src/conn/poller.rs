//! One descriptor and one set of timers for all that an engine waits for, and a pipe's life from
//! the handshake to its end.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::acceptor::Request;
use super::alarm::Alarm;
use super::clock::{Tick, now};
use super::connector::{Connector, Detour, Dial, Seed};
use super::features::{Features, Second, Trailer, port_of};
use super::heap;
use super::peers::{PeerId, Peers, Verdict};
use super::pipe::{Acceptance, Pipe, PipeState};
use super::queues::Queues;
use super::rails::{Rail, Rails};
use super::socket::Socket;
use super::timers::{Timer, Timers};
use crate::connect::Watcher;
use crate::{CompletionChannel, Device, Error, LinkState, PortState, Result};

// The other tokens are the keys of pipes.
const COMPLETIONS_TOKEN: u64 = 0;
const ENGINE_TOKEN: u64 = 1;
const DEVICE_TOKEN: u64 = u64::MAX;

/// Bounds how long a turn can take when much falls due together.
const TIMERS_PER_LOOK: usize = 64;
/// Periodic checks up to this far apart are made together.
const MAX_HEADSTART: Duration = Duration::from_millis(50);
/// Pings are spaced out as pipes multiply, so that they take no noticeable time. The longest
/// interval is well below the idle time-outs that proxies have by default.
const PING_TIME_PER_PIPE: Duration = Duration::from_millis(5);
const PING_INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(15)];
const PING_GRAIN: Duration = Duration::from_millis(250);
/// Memory is given back this long after half of the pipes, and at least this many, have closed.
const TRIM_DELAY: Duration = Duration::from_millis(100);
const TRIM_PIPES: usize = 32;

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

/// What a [look](Poller::look) has found.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// For [`Poller::handle`], unless the pipe of that key has been closed.
    Pipe(u64, Signal),
    /// The engine's own [descriptor](Poller::watch) is readable, or its own timer is due.
    Engine,
    /// A peak has passed. The engine shrinks what it can, and then calls [`Poller::trimmed`].
    Trim,
}

/// What concerns one pipe.
#[derive(Clone, Copy, Debug)]
pub struct Signal(Cause);

impl Signal {
    /// Asks for news of the pipe's socket, without waiting for a look.
    pub const SOCKET: Self = Self(Cause::Readable);
}

#[derive(Clone, Copy, Debug)]
enum Cause {
    Readable,
    SocketTimer,
    Timer,
    Heartbeat,
    Silence(Duration),
}

/// What an engine has to act on.
#[derive(Debug)]
pub enum News {
    /// The listener has accepted. Read its [hello](Pipe::peer), and then [open](Poller::open) the pipe.
    Answered,
    /// Dialing has failed.
    Unconnected(Error),
    /// Dialing needs another port, or another queue pair. Close the pipe, and dial again from one
    /// made there.
    Moved(Box<Detour>),
    /// A listener's answer has gone out, which [`Poller::accept`] had to put off. [`Closed`](Self::Closed)
    /// comes in its place if the dialer was turned away.
    Accepted,
    /// The dialer can receive, so the pipe is open.
    Confirmed,
    /// The peer has closed the pipe or exited. There is a reason if something went wrong.
    Closed(Option<String>),
    /// The engine's timer is due.
    Timer,
    /// Send the peer anything.
    HeartbeatDue,
    /// The peer has been silent for too long, and counts as dead. This says so.
    Silent(String),
}

/// What the hellos of a pipe with heartbeats have said.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// How much silence this side tolerates.
    pub timeout: Duration,
    /// How much the peer does.
    pub peer_timeout: Duration,
    /// What followed the peer's hello.
    pub trailer: Trailer,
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

    /// Does what `signal` asks of `pipe`, and gives what is left for the engine.
    pub fn handle(&mut self, pipe: &mut Pipe, Signal(cause): Signal) -> Option<News> {
        match cause {
            Cause::Readable | Cause::SocketTimer if pipe.connector.is_some() => {
                self.advance_dial(pipe)
            }
            Cause::Readable if pipe.acceptance.is_some() => self.advance_acceptance(pipe),
            Cause::Readable => self.check_socket(pipe),
            Cause::SocketTimer => {
                pipe.socket.as_ref()?.link()?.ping();
                self.schedule_ping(pipe);
                None
            }
            Cause::Timer => {
                (self.timers).set(&mut pipe.timer, Subject::Pipe(pipe.key), None);
                Some(News::Timer)
            }
            Cause::Heartbeat => {
                let has_sent = std::mem::take(&mut pipe.has_sent[0]);
                (!has_sent && pipe.state == PipeState::Open).then_some(News::HeartbeatDue)
            }
            // If the peer has left, its socket knows more.
            Cause::Silence(timeout) => match self.check_socket(pipe) {
                closed @ Some(News::Closed(_)) => closed,
                _ => Some(News::Silent(silence(pipe, timeout))),
            },
        }
    }

    /// Starts to connect `pipe`, which ends in [`News::Answered`] or [`News::Unconnected`]. A pipe
    /// that is to have heartbeats gives the silence that it tolerates, and its hello gets a trailer.
    pub fn dial(&mut self, pipe: &mut Pipe, dial: Dial, timeout: Option<Duration>) -> Result<()> {
        let seed = timeout.map(|timeout| Seed {
            features: Features::USUAL.on(&pipe.queue_pair),
            secret: self.secret.clone(),
            timeout,
            port: port_of(&pipe.queue_pair),
            second: (pipe.second.as_ref()).map(|second| Second::of(&second.queue_pair)),
        });
        let rails: Vec<Rail> = self.rails.alternatives(&pipe.queue_pair, dial.freedom);
        let connector = Connector::start(dial, seed, rails)?;
        self.watcher.add_as(&connector, pipe.key, EventFlags::IN)?;
        self.set_socket_timer(pipe, Some(connector.next_deadline()));
        pipe.connector = Some(Box::new(connector));
        self.alert_ticks = 2;
        self.look_again();
        Ok(())
    }

    /// Follows [`News::Answered`], and tells whether `pipe` had [two queue pairs](Queues::create_either).
    /// It keeps the one that the listener has connected to, going by `answer`. Promise it its
    /// receives then, and [confirm](Pipe::confirm_choice).
    pub fn choose(&mut self, queues: &mut Queues, pipe: &mut Pipe, answer: Trailer) -> bool {
        let Some(mut other) = pipe.second.take() else {
            return false;
        };
        if answer.allows_shared_receives()
            && let Some((second, addresses)) = pipe.trailer.second.zip(pipe.addresses.as_mut())
        {
            second.put_into(&mut addresses.local);
            std::mem::swap(&mut pipe.queue_pair, &mut other.queue_pair);
            std::mem::swap(&mut pipe.place, &mut other.place);
        }
        self.close(queues, *other, None);
        true
    }

    /// Follows [`News::Answered`]. Without terms there are no heartbeats.
    pub fn open(&mut self, pipe: &mut Pipe, terms: Option<Terms>) {
        pipe.state = PipeState::Open;
        let Some(terms) = terms else { return };
        let peer = self.peer_id(pipe, [pipe.trailer, terms.trailer], true);
        self.seat(pipe, peer, (terms.timeout, terms.peer_timeout));
        if (pipe.trailer.features & terms.trailer.features).contains(Features::PINGS) {
            self.schedule_ping(pipe);
        }
        if pipe.is_iwarp() {
            // The listener may not send until the dialer has.
            (self.events).push_back(Event::Pipe(pipe.key, Signal(Cause::Heartbeat)));
        }
    }

    /// Connects `pipe` and answers with `hello`. It is open after [`News::Confirmed`], or once a
    /// message has [confirmed](Self::confirm) it. A failure is told to the peer.
    pub fn accept(
        &mut self,
        pipe: &mut Pipe,
        mut request: Request,
        mut hello: Vec<u8>,
        terms: Option<Terms>,
    ) -> Result<()> {
        let (_, limit) = request.handshake().data_limits();
        let own = terms.map_or_else(Trailer::default, |terms| {
            let timeouts: [Duration; 2] = [terms.timeout, terms.peer_timeout];
            let whom = (terms.trailer.token, timeouts, port_of(&pipe.queue_pair));
            let features = self.accepts_with.on(&pipe.queue_pair);
            Trailer::append(&mut hello, limit, features, &self.secret, whom)
        });
        if own.allows_shared_receives()
            && let Some(Terms { trailer, .. }) = terms
            && let Some(second) = trailer.second.filter(|_| trailer.allows_shared_receives())
        {
            request.redirect(second);
        }
        pipe.next_seat = terms.map(|terms| {
            let peer: PeerId = self.peer_id(pipe, [own, terms.trailer], false);
            (peer, (terms.timeout, terms.peer_timeout))
        });
        let neighbour = (request.find_neighbour(&pipe.queue_pair))
            .filter(|it| self.watcher.add_as(it, pipe.key, EventFlags::IN).is_ok());
        let acceptance = Acceptance { request, hello };
        match neighbour {
            Some(neighbour) => pipe.acceptance = Some(Box::new((neighbour, acceptance))),
            None => self.answer(pipe, acceptance)?,
        }
        pipe.state = PipeState::Confirming;
        Ok(())
    }

    /// Opens a confirming pipe on which a message has arrived.
    #[cold]
    pub fn confirm(&mut self, pipe: &mut Pipe) {
        if let Some(socket) = &mut pipe.socket {
            socket.note_first_message();
        }
        self.confirmed(pipe);
    }

    /// Notes that the engine sends nothing more on `pipe`, so that others carry the heartbeats.
    pub fn stop(&mut self, pipe: &mut Pipe) {
        pipe.state = PipeState::Stopped;
        if let Some(waiting) = pipe.acceptance.take() {
            self.watcher.remove(&waiting.0);
        }
        self.unseat(pipe);
    }

    /// Destroys the queue pair, and then closes the socket. If it ends by a failure, the peer is
    /// told the `reason`. Poll until idle before, because destroying may purge what has arrived,
    /// and after, to get the memory of its requests back.
    pub fn close(&mut self, queues: &mut Queues, mut pipe: Pipe, reason: Option<&str>) {
        self.stop(&mut pipe);
        self.end_dial(&mut pipe);
        (self.timers).set(&mut pipe.timer, Subject::Pipe(pipe.key), None);
        let socket = self.release_socket(&mut pipe);
        if queues.detach(&mut pipe) {
            self.request_trim();
        }
        drop(pipe);
        if let Some((link, reason)) = socket.as_ref().and_then(Socket::link).zip(reason) {
            link.send_close_reason(reason);
        }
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

    fn advance_dial(&mut self, pipe: &mut Pipe) -> Option<News> {
        let connector = pipe.connector.as_mut()?;
        let Some(socket) = connector.advance(&mut pipe.queue_pair).transpose() else {
            let deadline = connector.next_deadline();
            self.set_socket_timer(pipe, Some(deadline));
            return None;
        };
        (pipe.trailer, pipe.addresses) = (connector.trailer(), connector.addresses.take());
        let detour: Option<Detour> = connector.detour.take();
        self.end_dial(pipe);
        // Its timer may be among the events of this look, and must not pass for that of a ping.
        let key = pipe.key;
        (self.events).retain(
            |event| !matches!(event, Event::Pipe(of, Signal(Cause::SocketTimer)) if *of == key),
        );
        Some(match socket.and_then(|socket| self.adopt(pipe, socket)) {
            Ok(()) => News::Answered,
            Err(error) => detour.map_or(News::Unconnected(error), |to| News::Moved(to.into())),
        })
    }

    fn advance_acceptance(&mut self, pipe: &mut Pipe) -> Option<News> {
        let (neighbour, acceptance) = *(pipe.acceptance).take_if(|it| it.0.outcome().is_some())?;
        self.watcher.remove(&neighbour);
        Some(match neighbour.outcome()? {
            Ok(()) => match self.answer(pipe, acceptance) {
                Ok(()) => News::Accepted,
                Err(error) => News::Closed(Some(error.to_string())),
            },
            Err(reason) => News::Closed(self.rails.give_up(acceptance.request, reason)),
        })
    }

    fn answer(&mut self, pipe: &mut Pipe, Acceptance { request, hello }: Acceptance) -> Result<()> {
        let socket = request.accept(&mut pipe.queue_pair, &hello)?;
        self.adopt(pipe, socket)?;
        if let Some((_, timeouts)) = pipe.next_seat {
            // Alone at first, so that a dialer that never confirms is found out.
            self.seat(pipe, self.secret.hash_one(pipe.key), timeouts);
        }
        Ok(())
    }

    fn end_dial(&mut self, pipe: &mut Pipe) {
        if let Some(connector) = pipe.connector.take() {
            self.watcher.remove(&*connector);
        }
        self.set_socket_timer(pipe, None);
    }

    fn check_socket(&mut self, pipe: &mut Pipe) -> Option<News> {
        // On iWARP only the dialer's first message confirms, if it is sure to send one.
        let awaits_socket: bool =
            pipe.state == PipeState::Confirming && !(pipe.is_iwarp() && pipe.next_seat.is_some());
        let socket = pipe.socket.as_mut()?;
        match socket.check() {
            state if awaits_socket && socket.was_confirmed() => {
                // A dialer that has come and gone is reported as both.
                let end = Event::Pipe(pipe.key, Signal(Cause::Readable));
                (self.events).extend((state == LinkState::Closed).then_some(end));
                self.confirmed(pipe);
                Some(News::Confirmed)
            }
            LinkState::Ready | LinkState::Connecting => None,
            LinkState::Closed => {
                let socket = self.release_socket(pipe)?;
                let reason = socket.link().and_then(|link| link.close_reason());
                Some(News::Closed(reason.map(String::from)))
            }
        }
    }

    fn confirmed(&mut self, pipe: &mut Pipe) {
        pipe.state = PipeState::Open;
        if let Some((peer, timeouts)) = pipe.next_seat.take() {
            self.seat(pipe, peer, timeouts);
        }
    }

    fn adopt(&mut self, pipe: &mut Pipe, socket: Socket) -> Result<()> {
        if let Err(error) = self.watcher.add_as(&socket, pipe.key, EventFlags::IN) {
            (socket.link()).inspect(|link| link.send_close_reason(&error.to_string()));
            return Err(error);
        }
        pipe.socket = Some(socket);
        self.sockets += 1;
        if self.sockets > self.most_sockets {
            (self.most_sockets, self.is_shrinking) = (self.sockets, false);
        }
        Ok(())
    }

    fn release_socket(&mut self, pipe: &mut Pipe) -> Option<Socket> {
        let socket = pipe.socket.take()?;
        self.watcher.remove(&socket);
        self.set_socket_timer(pipe, None);
        self.sockets -= 1;
        let least = if self.is_shrinking { 1 } else { TRIM_PIPES };
        if self.most_sockets >= self.sockets + self.sockets.max(least) {
            self.request_trim();
        }
        Some(socket)
    }

    fn schedule_ping(&mut self, pipe: &mut Pipe) {
        let [shortest, longest] = PING_INTERVALS;
        let interval = (PING_TIME_PER_PIPE * self.sockets as u32).clamp(shortest, longest);
        let due = self.timers.round_down(now() + interval, PING_GRAIN);
        self.set_socket_timer(pipe, Some(due));
    }

    fn set_socket_timer(&mut self, pipe: &mut Pipe, deadline: Option<Instant>) {
        (self.timers).set(&mut pipe.socket_timer, Subject::Socket(pipe.key), deadline);
    }

    /// Both sides of a pipe come to the same set of pipes, because both know both tokens.
    fn peer_id(&self, pipe: &Pipe, [own, theirs]: [Trailer; 2], has_dialed: bool) -> PeerId {
        match (own.features & theirs.features).contains(Features::SHARED_HEARTBEATS) {
            true => self.secret.hash_one((own.token, theirs.token, has_dialed)),
            false => self.secret.hash_one(pipe.key),
        }
    }

    fn seat(&mut self, pipe: &mut Pipe, id: PeerId, timeouts: (Duration, Duration)) {
        self.unseat(pipe);
        let now = now();
        let (seat, peer) = self.peers.join(id, pipe.key, now, timeouts);
        (pipe.seat, pipe.heard) = (Some(seat), peer.heard.clone());
        if peer.timer.deadline().is_none() {
            let due = with_headstart(&self.timers, peer.next_check(), now);
            (self.timers).set(&mut peer.timer, Subject::Peer(id), Some(due));
        }
    }

    fn unseat(&mut self, pipe: &mut Pipe) {
        if let Some(seat) = pipe.seat.take()
            && let Some(mut peer) = self.peers.leave(seat)
        {
            (self.timers).set(&mut peer.timer, Subject::Peer(seat.peer), None);
        }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A port that is down may come back in time, so only now is it named as the cause.
fn silence(pipe: &Pipe, timeout: Duration) -> String {
    let device: &Device = pipe.queue_pair.domain().device();
    match device
        .port()
        .is_ok_and(|port| port.state != PortState::Active)
    {
        true => format!("the peer was silent for {timeout:?}, and {device} is down"),
        false => format!("the peer was silent for {timeout:?}"),
    }
}

/// Short periods are left as they are.
fn with_headstart(timers: &Timers<Subject>, deadline: Instant, now: Instant) -> Instant {
    match deadline.saturating_duration_since(now) >= 8 * MAX_HEADSTART {
        true => timers.round_down(deadline, MAX_HEADSTART),
        false => deadline,
    }
}
