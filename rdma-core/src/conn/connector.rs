//! Reaching a listener: looking its name up, trying each address, and trying again.
//!
//! A round looks the name up and then tries its addresses in turn. Rounds follow each other, with
//! growing pauses, until one succeeds, the listener refuses, or the time is up.

use std::collections::VecDeque;
use std::hash::RandomState;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::clock::now;
#[cfg(feature = "cm")]
use super::cm_attempt::CmAttempt;
use super::features::{Features, Second, Trailer};
use super::neighbour::{Neighbour, UNRESOLVED};
use super::rails::{Freedom, Rail};
use super::socket::{Handshake, Socket};
use super::target::{Lookup, Target};
use crate::connect::{self, Addresses, Choices, Failure, MAX_DATA, Watcher, checked_data};
use crate::{Device, Error, Gid, Link, QueuePair, Result, wait};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Spares the name server when thousands of ranks wait for one.
const LOOKUP_INTERVAL: Duration = Duration::from_millis(500);
/// How long a silent resolver or address, and then a silent listener, is waited for before the
/// next is tried. Each time-out doubles both, so that a slow one gets its chance too.
const CONNECT_PATIENCE: Duration = Duration::from_secs(1);
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);
const MAX_DOUBLINGS: u32 = 3;
/// How often one dial lets a listener send it to another port.
const MAX_MOVES: u32 = 8;

/// What to dial, and how.
#[derive(Debug)]
pub struct Dial {
    /// The listener.
    pub target: Target,
    /// The way to reach it.
    pub handshake: Handshake,
    /// The engine's hello.
    pub data: Vec<u8>,
    /// What follows the trailer, if there is room. The first release ignores it.
    pub tail: Vec<u8>,
    /// Whether a hello that fits in one rdma_cm request must stay so, for a released listener, even
    /// if it then has no trailer.
    pub stays_short: bool,
    /// How long all of it may take.
    pub timeout: Duration,
    /// Whether there is more than one round.
    pub retries: bool,
    /// The devices that it can move to.
    pub freedom: Freedom,
    /// Set if it goes on from an earlier dial.
    pub detour: Option<Detour>,
}

/// How a dial goes on from another port, or with another queue pair.
#[derive(Debug)]
pub struct Detour {
    /// Where to make the next pipe.
    pub device: Device,
    gid: Option<Gid>,
    untried: VecDeque<SocketAddr>,
    pause: Duration,
    timeouts: u32,
    deadline: Instant,
    looked_up: Option<Instant>,
    failure: Option<Error>,
    moves: u32,
}

/// What the trailer of a hello is made from.
#[derive(Debug)]
pub(crate) struct Seed {
    pub(super) features: Features,
    pub(super) secret: RandomState,
    /// The silence that the engine tolerates.
    pub(super) timeout: Duration,
    /// From [`port_of`](super::features::port_of).
    pub(super) port: (usize, u8),
    pub(super) second: Option<Second>,
}

#[derive(Debug)]
pub(crate) struct Connector {
    /// Holds the descriptor of the present stage, so that ours stays the same.
    watcher: Watcher,
    dial: Dial,
    seed: Option<Seed>,
    rails: Vec<Rail>,
    /// The address whose listener has just refused an offer.
    takes_no_offer: Option<SocketAddr>,
    /// What its owner is to do in place of reporting the error.
    pub(super) detour: Option<Detour>,
    trailer: Trailer,
    /// With a second queue pair, it leaves the last step to its owner, and this is for that.
    pub(super) addresses: Option<Box<Addresses>>,
    deadline: Instant,
    stage: Stage,
    stage_began: Instant,
    untried: VecDeque<SocketAddr>,
    looked_up: Option<Instant>,
    pause: Duration,
    timeouts: u32,
    failure: Option<Error>,
    /// Set once an attempt has begun on iWARP, where a queue pair serves for only one.
    spent_on: Option<Device>,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
enum Stage {
    Resolving(Arc<Lookup>),
    Dialing(SocketAddr, Attempt),
    /// The listener has accepted.
    Finding(Arc<Neighbour>, Box<(Link, Addresses)>),
    Pausing,
    Ended,
}

#[derive(Debug)]
enum Attempt {
    Tcp(connect::Attempt),
    #[cfg(feature = "cm")]
    Cm(CmAttempt),
}

impl Connector {
    /// With a `seed`, the hello gets a trailer. It offers the listener `rails`.
    pub(crate) fn start(dial: Dial, seed: Option<Seed>, rails: Vec<Rail>) -> Result<Self> {
        if dial.handshake == Handshake::Tcp || seed.is_some() {
            checked_data(&dial.data)?;
        }
        let mut connector = Self {
            watcher: Watcher::new()?,
            deadline: (dial.detour.as_ref())
                .map_or_else(|| wait::deadline_after(dial.timeout), |it| it.deadline),
            dial,
            seed,
            rails,
            takes_no_offer: None,
            detour: None,
            trailer: Trailer::default(),
            addresses: None,
            stage: Stage::Ended,
            stage_began: now(),
            untried: VecDeque::new(),
            looked_up: None,
            pause: FIRST_PAUSE,
            timeouts: 0,
            failure: None,
            spent_on: None,
        };
        match &mut connector.dial.detour {
            Some(detour) => {
                (connector.pause, connector.looked_up) = (detour.pause, detour.looked_up);
                (connector.timeouts, connector.failure) = (detour.timeouts, detour.failure.take());
                connector.untried = std::mem::take(&mut detour.untried);
                connector.dial_next()
            }
            None => connector.begin_round(),
        }
        .map(|()| connector)
    }

    pub(crate) fn keep_trying(&mut self) {
        self.dial.retries = true;
    }

    /// The trailer of the last hello.
    pub(super) fn trailer(&self) -> Trailer {
        self.trailer
    }

    /// Gives the socket once `queue_pair` is connected. It never blocks.
    pub(crate) fn advance(&mut self, queue_pair: &mut QueuePair) -> Result<Option<Socket>> {
        let is_late = now() >= self.next_deadline();
        match std::mem::replace(&mut self.stage, Stage::Ended) {
            Stage::Resolving(lookup) => match lookup.answer() {
                None if !is_late => self.stage = Stage::Resolving(lookup),
                answer => self.resolved(&lookup, answer)?,
            },
            Stage::Dialing(address, attempt) => return self.dial(address, attempt, queue_pair),
            Stage::Finding(neighbour, accepted) => {
                return self.find(neighbour, accepted, queue_pair);
            }
            Stage::Pausing if !is_late => self.stage = Stage::Pausing,
            Stage::Pausing if self.dial.retries && now() < self.deadline => {
                self.pause = LONGEST_PAUSE.min(2 * self.pause);
                self.begin_round()?;
            }
            Stage::Pausing | Stage::Ended => return Err(self.take_failure()),
        }
        Ok(None)
    }

    /// When [`advance`](Self::advance) is due even if nothing arrives.
    pub(crate) fn next_deadline(&self) -> Instant {
        let left = self.deadline.saturating_duration_since(self.stage_began);
        // An address that swallows packets must leave time for the others.
        let share = left / (self.untried.len() as u32 + 1);
        let patience = |first: Duration| share.min(first * (1 << self.timeouts.min(MAX_DOUBLINGS)));
        let wait = match (&self.stage, self.dial.retries) {
            (Stage::Resolving(_), _) if self.dial.target.addresses().is_empty() => left,
            (Stage::Resolving(_), _) => patience(CONNECT_PATIENCE),
            (Stage::Dialing(_, attempt), true) if attempt.awaits_answer() => {
                patience(ANSWER_PATIENCE)
            }
            (Stage::Dialing(_, attempt), false) if attempt.awaits_answer() => left,
            (Stage::Dialing(..), true) => patience(CONNECT_PATIENCE),
            (Stage::Dialing(..), false) => share,
            (Stage::Finding(..), _) => left,
            (Stage::Pausing, true) => self.pause.min(left),
            (Stage::Pausing, false) | (Stage::Ended, _) => Duration::ZERO,
        };
        self.stage_began + wait
    }

    fn take_failure(&mut self) -> Error {
        let ended = || Error::InvalidInput("this connection attempt has ended".into());
        self.failure.take().unwrap_or_else(ended)
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.stage_began) = (stage, now());
    }

    fn begin_round(&mut self) -> Result<()> {
        let addresses = self.dial.target.addresses();
        let is_fresh = self
            .looked_up
            .is_some_and(|then| now() < then + LOOKUP_INTERVAL);
        if !is_fresh && let Some(lookup) = self.dial.target.look_up()? {
            self.watcher.add(&*lookup, EventFlags::IN)?;
            self.enter(Stage::Resolving(lookup));
            return Ok(());
        }
        self.untried = addresses.into();
        self.dial_next()
    }

    /// While the resolver fails, the addresses that it gave last may still be right.
    fn resolved(&mut self, lookup: &Lookup, answer: Option<Result<Vec<SocketAddr>>>) -> Result<()> {
        self.watcher.remove(lookup);
        self.looked_up = Some(now());
        match answer {
            Some(Ok(_)) => {}
            Some(Err(error)) if is_malformed(&error) => return Err(error),
            Some(Err(error)) => self.failure = Some(error),
            None => drop(self.failure.get_or_insert_with(|| lookup.timed_out())),
        }
        self.untried = self.dial.target.addresses().into();
        self.dial_next()
    }

    /// Starts on the round's next address, or ends the round.
    fn dial_next(&mut self) -> Result<()> {
        if let Some(device) = self.spent_on.take_if(|_| !self.untried.is_empty()) {
            self.detour = Some(self.detour_to(device, None));
            return Err(self.take_failure());
        }
        while let Some(address) = self.untried.pop_front() {
            match self.start_attempt(address) {
                Ok(attempt) => {
                    self.enter(Stage::Dialing(address, attempt));
                    return Ok(());
                }
                Err(failure) => self.note(address, failure)?,
            }
        }
        self.enter(Stage::Pausing);
        Ok(())
    }

    fn start_attempt(&mut self, address: SocketAddr) -> Result<Attempt, Failure> {
        let mut data = self.dial.data.clone();
        if let Some(seed) = &self.seed {
            let (short, _) = self.dial.handshake.data_limits();
            let stays_short: bool = self.dial.stays_short && data.len() <= short;
            let limit: usize = if stays_short { short } else { MAX_DATA };
            let whom = (address, seed.timeout, seed.port);
            self.trailer = Trailer::append(&mut data, limit, seed.features, &seed.secret, whom);
            if let Some(second) = seed.second {
                self.trailer.offer(second, &mut data, limit);
            }
            Trailer::append_tail(&mut data, self.dial.data.len(), &self.dial.tail, limit);
        }
        match self.dial.handshake {
            Handshake::Tcp => {
                let choices: Choices = Choices {
                    gid: self.dial.detour.as_ref().and_then(|detour| detour.gid),
                    ports: self.rails.iter().map(|rail| rail.port).collect(),
                    omits_offer: self.takes_no_offer.take() == Some(address),
                };
                connect::Attempt::start(address, data, choices, &self.watcher).map(Attempt::Tcp)
            }
            #[cfg(feature = "cm")]
            Handshake::Cm => {
                let attempt = CmAttempt::start(address, data, self.seed.is_some(), self.deadline)?;
                self.watcher.add(&attempt, EventFlags::IN)?;
                Ok(Attempt::Cm(attempt))
            }
        }
    }

    fn dial(
        &mut self,
        address: SocketAddr,
        attempt: Attempt,
        queue_pair: &mut QueuePair,
    ) -> Result<Option<Socket>> {
        let (failure, attempt) = match attempt {
            Attempt::Tcp(mut tcp) => match tcp.advance(queue_pair, &self.watcher) {
                Ok(Some(addresses)) => {
                    self.watcher.remove(&tcp);
                    let (link, ends) = (tcp.into_link(), [&addresses.local, &addresses.remote]);
                    let neighbour: Option<Arc<Neighbour>> = match addresses.over_tcp {
                        Some(_) => None,
                        None => Neighbour::find(queue_pair, ends, (link.local_ip(), address))?,
                    };
                    let Some(neighbour) = neighbour else {
                        return self.conclude(link, addresses, queue_pair).map(Some);
                    };
                    self.watcher.add(&neighbour, EventFlags::IN)?;
                    self.enter(Stage::Finding(neighbour, Box::new((link, addresses))));
                    return Ok(None);
                }
                other => (other.err(), Attempt::Tcp(tcp)),
            },
            #[cfg(feature = "cm")]
            Attempt::Cm(mut cm) => match cm.advance(queue_pair, &self.rails) {
                Ok(Some(connection)) => return Ok(Some(Socket::Cm(connection))),
                other => {
                    let device: &Device = queue_pair.domain().device();
                    self.spent_on = device.limits().is_iwarp.then(|| device.clone());
                    (other.err(), Attempt::Cm(cm))
                }
            },
        };
        let Some(failure) = failure else {
            self.stage = Stage::Dialing(address, attempt);
            return self.give_up_if_late().map(|()| None);
        };
        self.watcher.remove(&attempt);
        self.note(address, failure)?;
        self.dial_next().map(|()| None)
    }

    fn find(
        &mut self,
        neighbour: Arc<Neighbour>,
        accepted: Box<(Link, Addresses)>,
        queue_pair: &mut QueuePair,
    ) -> Result<Option<Socket>> {
        let outcome: Option<Result<(), &str>> = neighbour.outcome();
        if outcome.is_none() && now() < self.deadline {
            self.stage = Stage::Finding(neighbour, accepted);
            return Ok(None);
        }
        self.watcher.remove(&neighbour);
        let (link, addresses): (Link, Addresses) = *accepted;
        match outcome {
            Some(Ok(())) => return self.conclude(link, addresses, queue_pair).map(Some),
            Some(Err(reason)) => {
                link.send_close_reason(reason);
                let cause = io::Error::new(io::ErrorKind::HostUnreachable, reason);
                self.failure = Some(Error::io(
                    format!("connect to {}", link.peer_address()),
                    cause,
                ));
            }
            None => drop(
                self.failure
                    .get_or_insert(Error::TimedOut("the neighbour with the peer's GID")),
            ),
        }
        self.dial_next().map(|()| None)
    }

    fn conclude(
        &mut self,
        mut link: Link,
        addresses: Addresses,
        queue_pair: &mut QueuePair,
    ) -> Result<Socket> {
        if let Some(cause) = addresses.over_tcp {
            (link.become_tunnel(queue_pair, cause, false))
                .inspect_err(|error| link.send_close_reason(&error.to_string()))?;
        }
        match self.seed.as_ref().and_then(|seed| seed.second) {
            Some(_) => self.addresses = Some(Box::new(addresses)),
            None => link.confirm(queue_pair, addresses)?,
        }
        Ok(Socket::Tcp(link))
    }

    fn give_up_if_late(&mut self) -> Result<()> {
        let (Stage::Dialing(address, attempt), true) = (&self.stage, now() >= self.next_deadline())
        else {
            return Ok(());
        };
        self.watcher.remove(attempt);
        self.note_silence(*address, attempt.awaits_answer());
        if now() >= self.deadline {
            self.untried.clear();
        }
        self.timeouts += 1;
        self.dial_next()
    }

    fn note_silence(&mut self, address: SocketAddr, has_asked: bool) {
        if !has_asked {
            let cause: io::ErrorKind = io::ErrorKind::TimedOut;
            return self.note_time_out(Error::io(format!("connect to {address}"), cause));
        }
        // Over TCP it is news that someone listens. Through rdma_cm a request goes out regardless.
        if self.dial.handshake == Handshake::Tcp {
            self.failure.take_if(|earlier| !is_unresolved(earlier));
        }
        self.note_time_out(Error::TimedOut("the peer to answer the handshake"));
    }

    /// An attempt that the deadline has cut short says less than the failure before it.
    fn note_time_out(&mut self, error: Error) {
        if now() < self.deadline || self.failure.is_none() {
            self.failure = Some(error);
        }
    }

    /// Gives the error if nothing more is to be tried.
    fn note(&mut self, address: SocketAddr, failure: Failure) -> Result<()> {
        self.failure = Some(match failure {
            Failure::NoOffers => {
                self.takes_no_offer = Some(address);
                self.untried.push_front(address);
                return Ok(());
            }
            Failure::Moved(gid) => return Err(self.move_to(address, gid)),
            // rdma_cm watches the deadline too, and may be the first to cut an attempt short.
            Failure::Unreachable(error) if is_time_out(&error) => {
                self.note_time_out(error);
                return Ok(());
            }
            Failure::Unreachable(error) => error,
            Failure::Final(error) if is_unresolved(&error) => error,
            Failure::WrongProtocol(error) if !self.untried.is_empty() => error,
            Failure::WrongProtocol(error) | Failure::Final(error) => return Err(error),
        });
        Ok(())
    }

    /// Ends this dial. The error counts only if there is no such detour.
    fn move_to(&mut self, address: SocketAddr, gid: Gid) -> Error {
        let moves: u32 = self.dial.detour.as_ref().map_or(0, |detour| detour.moves);
        let rail: Option<&Rail> = self.rails.iter().find(|rail| rail.port.gid == gid);
        if let Some(device) = rail
            .filter(|_| moves < MAX_MOVES)
            .map(|it| it.device.clone())
        {
            self.untried.push_front(address);
            self.detour = Some(self.detour_to(device, Some(gid)));
        }
        let own = Vec::from_iter(self.rails.iter().map(Rail::to_string)).join(", ");
        Error::Handshake {
            peer: address,
            reason: format!(
                "after {moves} tries it still asks for another port, {}; this side has {own}",
                gid.ip()
            ),
        }
    }

    /// Only a move to a `gid` counts against the limit.
    fn detour_to(&mut self, device: Device, gid: Option<Gid>) -> Detour {
        let moves: u32 = self.dial.detour.as_ref().map_or(0, |detour| detour.moves);
        Detour {
            device,
            gid,
            untried: std::mem::take(&mut self.untried),
            pause: self.pause,
            timeouts: self.timeouts,
            deadline: self.deadline,
            looked_up: self.looked_up,
            failure: self.failure.take(),
            moves: gid.map_or(0, |_| moves + 1),
        }
    }
}

impl AsFd for Connector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watcher.as_fd()
    }
}

impl Attempt {
    fn awaits_answer(&self) -> bool {
        match self {
            Self::Tcp(attempt) => attempt.awaits_answer(),
            #[cfg(feature = "cm")]
            Self::Cm(attempt) => attempt.awaits_answer(),
        }
    }
}

impl AsFd for Attempt {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(attempt) => attempt.as_fd(),
            #[cfg(feature = "cm")]
            Self::Cm(attempt) => attempt.as_fd(),
        }
    }
}

fn is_unresolved(error: &Error) -> bool {
    matches!(error, Error::Rejected { reason, .. } if reason.starts_with(UNRESOLVED))
}

fn is_time_out(error: &Error) -> bool {
    matches!(error, Error::TimedOut(_))
        || matches!(error, Error::Io { cause, .. } if cause.kind() == io::ErrorKind::TimedOut)
}

fn is_malformed(error: &Error) -> bool {
    matches!(error, Error::Io { cause, .. } if cause.kind() == io::ErrorKind::InvalidInput)
}

#[cfg(test)]
mod tests;
