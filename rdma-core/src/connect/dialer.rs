//! The connecting side of the handshake.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::link::{Link, LinkState, checked_data};
use super::watcher::Watcher;
use super::wire::{Greeting, Malformed, Message};
use crate::{Error, QueueAddress, QueuePair, Result, wait};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A connection attempt to a [`Listener`](crate::Listener).
///
/// Post receives first: the peer may send as soon as the attempt ends.
#[derive(Debug)]
pub struct Dialer {
    watcher: Watcher,
    addresses: Vec<SocketAddr>,
    untried: VecDeque<SocketAddr>,
    /// The next pause between rounds of all addresses, if there is more than one round.
    pause: Option<Duration>,
    /// Why the last round failed, until the next begins.
    failure: Option<Error>,
    data: Vec<u8>,
    deadline: Instant,
    /// An address that swallows packets must leave time for the others.
    attempt_deadline: Instant,
    /// `None` between rounds, and once the attempt has ended.
    link: Option<Link>,
    /// What our hello said, once it is sent.
    offered: Option<QueueAddress>,
}

impl Dialer {
    /// Starts to connect, offering up to 1,024 bytes of `data`. Only resolving a host name blocks.
    pub fn new(address: impl ToSocketAddrs, data: &[u8], timeout: Duration) -> Result<Self> {
        let deadline = wait::deadline_after(timeout);
        let addresses: Vec<SocketAddr> = address
            .to_socket_addrs()
            .map_err(|cause| Error::io("resolve the peer's address", cause))?
            .collect();
        if addresses.is_empty() {
            return Err(Error::InvalidInput("the peer's name has no address".into()));
        }
        let mut dialer = Self {
            watcher: Watcher::new()?,
            untried: addresses.iter().copied().collect(),
            addresses,
            pause: None,
            failure: None,
            data: checked_data(data)?,
            deadline,
            attempt_deadline: deadline,
            link: None,
            offered: None,
        };
        dialer.dial_next()?;
        Ok(dialer)
    }

    /// Dials again while nobody listens or the host is unreachable, until the time-out. A peer
    /// that answers with a refusal is not asked again.
    #[must_use]
    pub fn retrying(mut self) -> Self {
        self.pause = Some(FIRST_PAUSE);
        self
    }

    /// Blocks until `queue_pair` is connected.
    pub fn connect(mut self, queue_pair: &mut QueuePair) -> Result<Link> {
        loop {
            match self.try_connect(queue_pair)? {
                Some(link) => return Ok(link),
                None => wait::until_readable(&self, self.next_deadline())?,
            }
        }
    }

    /// Advances without blocking. Until it gives a link or an error, call it again with the same
    /// queue pair when the descriptor is readable or [`next_deadline`](Self::next_deadline) passes.
    pub fn try_connect(&mut self, queue_pair: &mut QueuePair) -> Result<Option<Link>> {
        let Some(mut link) = self.link.take() else {
            return self.start_next_round().map(|()| None);
        };
        let Some(local) = self.offered else {
            return self.greet(link, queue_pair).map(|()| None);
        };
        match link.try_receive()? {
            Some(Message::Accept(Greeting { address, data })) => {
                queue_pair.connect(&local, &address)?;
                link.send(&Message::Ready)?;
                self.watcher.remove(&link);
                (link.peer_data, link.state) = (data, LinkState::Ready);
                Ok(Some(link))
            }
            Some(Message::Reject(reason)) => Err(Error::Rejected {
                peer: link.peer_address(),
                reason,
            }),
            Some(_) => Err(link.broken(Malformed::Body)),
            None if Instant::now() >= self.deadline => {
                Err(Error::TimedOut("the peer to answer the handshake"))
            }
            None => {
                self.link = Some(link);
                Ok(None)
            }
        }
    }

    /// When [`try_connect`](Self::try_connect) is due even if nothing arrives.
    pub fn next_deadline(&self) -> Instant {
        if self.offered.is_some() {
            self.deadline
        } else {
            self.attempt_deadline
        }
    }

    /// Sends the hello once TCP is connected, or moves on to the next address if it failed.
    fn greet(&mut self, link: Link, queue_pair: &QueuePair) -> Result<()> {
        let settled = !self.watcher.ready()?.is_empty();
        if !settled && Instant::now() < self.attempt_deadline {
            self.link = Some(link);
            return Ok(());
        }
        self.watcher.remove(&link);
        let failure = if settled {
            connect_error(&link)
        } else {
            Some(io::ErrorKind::TimedOut.into())
        };
        if let Some(cause) = failure {
            self.failure = Some(cannot_connect(link.peer_address(), cause));
            return self.dial_next();
        }
        let address = queue_pair.address(link.local_ip())?;
        link.send(&Message::Hello(Greeting {
            address,
            data: std::mem::take(&mut self.data),
        }))?;
        self.watcher.add(&link, EventFlags::IN)?;
        (self.link, self.offered) = (Some(link), Some(address));
        Ok(())
    }

    /// Starts on the round's next address, or ends the round.
    fn dial_next(&mut self) -> Result<()> {
        let now = Instant::now();
        while let Some(address) = self.untried.pop_front() {
            match start_connecting(address) {
                Ok(link) => {
                    self.attempt_deadline = now
                        + self.deadline.saturating_duration_since(now)
                            / (self.untried.len() as u32 + 1);
                    self.watcher.add(&link, EventFlags::OUT)?;
                    (self.link, self.failure) = (Some(link), None);
                    return Ok(());
                }
                Err(cause) => self.failure = Some(cannot_connect(address, cause)),
            }
        }
        self.attempt_deadline = self.deadline.min(now + self.pause.unwrap_or_default());
        Ok(())
    }

    /// Gives the last round's failure if there is to be no other.
    fn start_next_round(&mut self) -> Result<()> {
        let now = Instant::now();
        match self.pause.filter(|_| self.failure.is_some()) {
            Some(_) if now < self.attempt_deadline => Ok(()),
            Some(pause) if now < self.deadline => {
                self.pause = Some(LONGEST_PAUSE.min(2 * pause));
                self.untried.extend(&self.addresses);
                self.dial_next()
            }
            _ => Err(self.failure.take().unwrap_or_else(|| {
                Error::InvalidInput("this connection attempt has ended".into())
            })),
        }
    }
}

impl AsFd for Dialer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watcher.as_fd()
    }
}

fn start_connecting(address: SocketAddr) -> io::Result<Link> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = rustix::net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
        None,
    )?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Link::new(socket.into(), address),
        Err(errno) => Err(errno.into()),
    }
}

fn connect_error(link: &Link) -> Option<io::Error> {
    // A socket that dials a free local port can be given that port, and reach itself.
    let reached_itself = link.stream().local_addr().ok() == Some(link.peer_address());
    let error = link.stream().take_error().unwrap_or_else(Some);
    error.or(reached_itself.then(|| io::ErrorKind::ConnectionRefused.into()))
}

fn cannot_connect(address: SocketAddr, cause: io::Error) -> Error {
    Error::io(format!("connect to {address}"), cause)
}
