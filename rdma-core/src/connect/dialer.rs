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

/// A connection attempt to a [`Listener`](crate::Listener).
///
/// Post receives first: the peer may send as soon as the attempt ends.
#[derive(Debug)]
pub struct Dialer {
    watcher: Watcher,
    untried: VecDeque<SocketAddr>,
    data: Vec<u8>,
    deadline: Instant,
    /// An address that swallows packets must leave time for the others.
    attempt_deadline: Instant,
    /// `None` once the attempt has ended.
    link: Option<Link>,
    /// What our hello said, once it is sent.
    offered: Option<QueueAddress>,
}

impl Dialer {
    /// Starts to connect, offering up to 1,024 bytes of `data`. Only resolving a host name blocks.
    pub fn new(address: impl ToSocketAddrs, data: &[u8], timeout: Duration) -> Result<Self> {
        let deadline = wait::deadline_after(timeout);
        let untried = address
            .to_socket_addrs()
            .map_err(|cause| Error::io("resolve the peer's address", cause))?;
        let mut dialer = Self {
            watcher: Watcher::new()?,
            untried: untried.collect(),
            data: checked_data(data)?,
            deadline,
            attempt_deadline: deadline,
            link: None,
            offered: None,
        };
        dialer.dial_next(Error::InvalidInput("the peer's name has no address".into()))?;
        Ok(dialer)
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
        let mut link = self
            .link
            .take()
            .ok_or_else(|| Error::InvalidInput("this connection attempt has ended".into()))?;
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
            link.stream().take_error().unwrap_or_else(Some)
        } else {
            Some(io::ErrorKind::TimedOut.into())
        };
        if let Some(cause) = failure {
            return self.dial_next(cannot_connect(link.peer_address(), cause));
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

    fn dial_next(&mut self, mut last_failure: Error) -> Result<()> {
        while let Some(address) = self.untried.pop_front() {
            match start_connecting(address) {
                Ok(link) => {
                    let now = Instant::now();
                    self.attempt_deadline = now
                        + self.deadline.saturating_duration_since(now)
                            / (self.untried.len() as u32 + 1);
                    self.watcher.add(&link, EventFlags::OUT)?;
                    self.link = Some(link);
                    return Ok(());
                }
                Err(cause) => last_failure = cannot_connect(address, cause),
            }
        }
        Err(last_failure)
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

fn cannot_connect(address: SocketAddr, cause: io::Error) -> Error {
    Error::io(format!("connect to {address}"), cause)
}
