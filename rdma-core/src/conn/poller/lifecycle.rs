//! A pipe's life, from the handshake to its end.

use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::{Cause, Event, News, Poller, Signal, Subject, with_headstart};
use crate::conn::acceptor::Request;
use crate::conn::clock::now;
use crate::conn::connector::{Connector, Detour, Dial, Seed};
use crate::conn::features::{Features, Second, Trailer, port_of};
use crate::conn::peers::PeerId;
use crate::conn::pipe::{Acceptance, Pipe, PipeState};
use crate::conn::queues::Queues;
use crate::conn::rails::Rail;
use crate::conn::socket::Socket;
use crate::{Device, LinkState, PortState, Result};

/// Pings are spaced out as pipes multiply, so that they take no noticeable time. The longest
/// interval is well below the idle time-outs that proxies have by default.
const PING_TIME_PER_PIPE: Duration = Duration::from_millis(5);
const PING_INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(15)];
const PING_GRAIN: Duration = Duration::from_millis(250);
/// Memory is given back once half of the pipes, and at least this many, have closed.
const TRIM_PIPES: usize = 32;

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
