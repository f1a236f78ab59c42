//! The TCP socket beside a connection.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::net::SendFlags;

use super::wire::{MAX_DATA, MAX_MESSAGE, Malformed, Message};
use crate::{Error, Result, wait};

/// The socket that set a connection up. Keep it open: its end is how each side learns at once
/// that the other has exited, which an idle queue pair never notices.
#[derive(Debug)]
#[must_use = "dropping the link tells the peer that the connection is over"]
pub struct Link {
    stream: TcpStream,
    peer: SocketAddr,
    inbox: Vec<u8>,
    pub(super) peer_data: Vec<u8>,
    pub(super) state: LinkState,
}

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    /// The peer may not be able to receive yet.
    Connecting,
    /// Both queue pairs are connected.
    Ready,
    /// The peer has closed the socket, or died.
    Closed,
}

impl Link {
    pub(super) fn new(stream: TcpStream, peer: SocketAddr) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self {
            stream,
            peer,
            inbox: Vec::new(),
            peer_data: Vec::new(),
            state: LinkState::Connecting,
        })
    }

    /// The peer's TCP address.
    pub fn peer_address(&self) -> SocketAddr {
        self.peer
    }

    /// The application data that the peer sent in the handshake.
    pub fn peer_data(&self) -> &[u8] {
        &self.peer_data
    }

    /// The state as of the last [`check`](Self::check).
    pub fn state(&self) -> LinkState {
        self.state
    }

    /// Looks for news without blocking. There is some whenever the descriptor is readable.
    pub fn check(&mut self) -> LinkState {
        while self.state != LinkState::Closed {
            match (self.try_receive(), self.state) {
                (Ok(None), _) => break,
                (Ok(Some(Message::Ready)), LinkState::Connecting) => self.state = LinkState::Ready,
                _ => self.state = LinkState::Closed,
            }
        }
        self.state
    }

    /// Blocks until the peer can receive.
    pub fn wait_until_ready(&mut self, timeout: Duration) -> Result<()> {
        let deadline = wait::deadline_after(timeout);
        while self.state == LinkState::Connecting {
            match self.try_receive()? {
                Some(Message::Ready) => self.state = LinkState::Ready,
                Some(_) => return Err(self.broken(Malformed::Body)),
                None if Instant::now() >= deadline => {
                    return Err(Error::TimedOut("the peer to connect"));
                }
                None => wait::until_readable(&*self, deadline)?,
            }
        }
        if self.state == LinkState::Ready {
            Ok(())
        } else {
            Err(self.broken("it closed the connection"))
        }
    }

    pub(super) fn stream(&self) -> &TcpStream {
        &self.stream
    }

    pub(super) fn local_ip(&self) -> Option<IpAddr> {
        self.stream.local_addr().ok().map(|address| address.ip())
    }

    /// A handshake is far smaller than a socket's buffer, so a short write is a failure.
    pub(super) fn send(&self, message: &Message) -> Result<()> {
        let bytes = message.encode();
        match rustix::net::send(&self.stream, &bytes, SendFlags::NOSIGNAL) {
            Ok(sent) if sent == bytes.len() => Ok(()),
            Ok(_) => Err(self.broken("it is not reading")),
            Err(errno) => Err(self.broken(errno)),
        }
    }

    pub(super) fn try_receive(&mut self) -> Result<Option<Message>> {
        loop {
            match Message::decode(&self.inbox) {
                Ok(Some((message, used))) => {
                    self.inbox.drain(..used);
                    return Ok(Some(message));
                }
                Ok(None) => {}
                Err(malformed) => {
                    if let Malformed::Version(_) = malformed {
                        let _ = self.send(&Message::Reject(malformed.to_string()));
                    }
                    return Err(self.broken(malformed));
                }
            }
            let mut chunk = [0; MAX_MESSAGE];
            match self.stream.read(&mut chunk) {
                Ok(0) => return Err(self.broken("it closed the connection")),
                Ok(read) => self.inbox.extend_from_slice(&chunk[..read]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(self.broken(error)),
            }
        }
    }

    pub(super) fn broken(&self, reason: impl ToString) -> Error {
        Error::Handshake {
            peer: self.peer,
            reason: reason.to_string(),
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

pub(super) fn checked_data(data: &[u8]) -> Result<Vec<u8>> {
    if data.len() > MAX_DATA {
        return Err(Error::InvalidInput(format!(
            "a handshake carries at most {MAX_DATA} bytes of data, not {}",
            data.len()
        )));
    }
    Ok(data.into())
}
