//! Where requests to connect come from: the TCP handshake or rdma_cm.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use super::features::Second;
#[cfg(feature = "cm")]
use super::long_hello::LongHellos;
use super::neighbour::Neighbour;
use super::socket::{Handshake, Socket};
#[cfg(feature = "cm")]
use crate::cm;
use crate::{Device, Error, Incoming, Listener, QueuePair, Result, wait};

/// Listens for either handshake.
#[derive(Debug)]
pub struct Acceptor(Source);

#[derive(Debug)]
enum Source {
    Tcp(Listener),
    #[cfg(feature = "cm")]
    Cm(cm::Listener, LongHellos),
}

/// A peer that asks to connect. Give it to [`Poller::accept`](super::Poller::accept), or reject it.
#[derive(Debug)]
#[must_use = "dropping it turns the peer away"]
pub struct Request(pub(super) Pending);

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub(super) enum Pending {
    Tcp(Incoming),
    #[cfg(feature = "cm")]
    Cm(cm::Incoming),
}

impl Acceptor {
    /// Listens on the first of the addresses that works. Resolving a name blocks.
    pub fn bind(address: impl ToSocketAddrs, handshake: Handshake) -> Result<Self> {
        Ok(Self(match handshake {
            Handshake::Tcp => Source::Tcp(Listener::bind(address)?),
            #[cfg(feature = "cm")]
            Handshake::Cm => Source::Cm(cm::Listener::bind(address)?, LongHellos::default()),
        }))
    }

    /// Listens on every address of this host, of both families.
    pub fn bind_everywhere(port: u16, handshake: Handshake) -> Result<Self> {
        if handshake == Handshake::Tcp {
            return Ok(Self(Source::Tcp(Listener::bind_everywhere(port)?)));
        }
        let wildcards: [SocketAddr; 2] = [([0u8; 16], port).into(), ([0u8; 4], port).into()];
        Self::bind(&wildcards[..], handshake)
    }

    /// The address that it listens on.
    pub fn local_address(&self) -> SocketAddr {
        match &self.0 {
            Source::Tcp(listener) => listener.local_address(),
            #[cfg(feature = "cm")]
            Source::Cm(listener, _) => listener.local_address(),
        }
    }

    /// The same, but for a wildcard it gives this host's address on its default route, or else that of
    /// `device`, or else the loopback. Nothing is sent.
    pub fn reachable_address(&self, device: &Device) -> SocketAddr {
        let bound: SocketAddr = self.local_address();
        if !bound.ip().is_unspecified() {
            return bound;
        }
        // These addresses are kept for documentation, so only a default route leads to them.
        let routed = |far: &str| -> Option<IpAddr> {
            let socket: UdpSocket = UdpSocket::bind((bound.ip(), 0)).ok()?;
            socket.connect((far, 9)).ok()?;
            Some(socket.local_addr().ok()?.ip().to_canonical())
        };
        let is_own =
            |ip: &IpAddr| UdpSocket::bind((*ip, 0)).is_ok() && (ip.is_ipv4() || bound.is_ipv6());
        let gids = device.usable_gids().unwrap_or_default().into_iter();
        let ip: Option<IpAddr> = (["203.0.113.1", "2001:db8::1"].into_iter().find_map(routed))
            .or_else(|| gids.map(|entry| entry.gid.ip()).find(is_own));
        SocketAddr::new(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), bound.port())
    }

    /// Does a bounded amount of work without blocking.
    pub fn try_accept(&mut self) -> Result<Option<Request>> {
        let pending = match &mut self.0 {
            Source::Tcp(listener) => listener.try_accept()?.map(Pending::Tcp),
            #[cfg(feature = "cm")]
            Source::Cm(listener, long_hellos) => {
                long_hellos.expire();
                let request = listener.try_accept()?.and_then(|it| long_hellos.screen(it));
                request.map(Pending::Cm)
            }
        };
        Ok(pending.map(Request))
    }

    /// Why `try_accept` has refused a peer for lack of a descriptor, if it has.
    pub fn take_shortage(&mut self) -> Option<Error> {
        match &mut self.0 {
            Source::Tcp(listener) => listener.shortage.take(),
            #[cfg(feature = "cm")]
            Source::Cm(..) => None,
        }
    }

    /// Whether `try_accept` has left work, for which an edge-triggered reactor gets no new event.
    pub fn has_work(&self) -> bool {
        wait::is_readable(self)
    }

    /// When `try_accept` is due even if nothing arrives.
    pub fn next_deadline(&self) -> Option<Instant> {
        match &self.0 {
            Source::Tcp(listener) => listener.next_deadline(),
            #[cfg(feature = "cm")]
            Source::Cm(_, long_hellos) => long_hellos.next_deadline(),
        }
    }
}

impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Source::Tcp(listener) => listener.as_fd(),
            #[cfg(feature = "cm")]
            Source::Cm(listener, _) => listener.as_fd(),
        }
    }
}

impl Request {
    /// The peer's address, and its data in the handshake.
    pub fn peer(&self) -> (SocketAddr, &[u8]) {
        match &self.0 {
            Pending::Tcp(incoming) => (incoming.peer_address(), incoming.peer_data()),
            #[cfg(feature = "cm")]
            Pending::Cm(incoming) => (incoming.peer_address(), incoming.peer_data()),
        }
    }

    /// Turns the peer away. Its error quotes as much of `reason` as the handshake carries.
    pub fn reject(self, reason: &str) {
        match self.0 {
            Pending::Tcp(incoming) => incoming.reject(reason),
            #[cfg(feature = "cm")]
            Pending::Cm(incoming) => incoming.reject_for(reason),
        }
    }

    /// The same peer, for a queue pair of the program's own.
    pub fn into_incoming(self) -> Option<Incoming> {
        match self.0 {
            Pending::Tcp(incoming) => Some(incoming),
            #[cfg(feature = "cm")]
            Pending::Cm(_) => None,
        }
    }

    pub(super) fn handshake(&self) -> Handshake {
        match &self.0 {
            Pending::Tcp(_) => Handshake::Tcp,
            #[cfg(feature = "cm")]
            Pending::Cm(_) => Handshake::Cm,
        }
    }

    /// Has the acceptance connect to the dialer's second queue pair instead.
    pub(super) fn redirect(&mut self, second: Second) {
        match &mut self.0 {
            Pending::Tcp(incoming) => second.put_into(&mut incoming.remote),
            #[cfg(feature = "cm")]
            Pending::Cm(_) => {}
        }
    }

    /// What must end before [`accept`](Self::accept) is sure not to block. If this fails, that will
    /// block, or fail too and tell the peer.
    pub(super) fn find_neighbour(&self, queue_pair: &QueuePair) -> Option<Arc<Neighbour>> {
        match &self.0 {
            Pending::Tcp(incoming) if incoming.over_tcp(queue_pair).is_some() => None,
            Pending::Tcp(incoming) => {
                let addresses = [&incoming.own_address(queue_pair).ok()?, &incoming.remote];
                Neighbour::find(
                    queue_pair,
                    addresses,
                    (incoming.local_ip(), incoming.peer_address()),
                )
                .ok()?
            }
            #[cfg(feature = "cm")]
            Pending::Cm(_) => None,
        }
    }

    pub(super) fn accept(self, queue_pair: &mut QueuePair, data: &[u8]) -> Result<Socket> {
        match self.0 {
            Pending::Tcp(incoming) => incoming.accept(queue_pair, data).map(Socket::Tcp),
            #[cfg(feature = "cm")]
            Pending::Cm(incoming) => incoming.accept(queue_pair, data).map(Socket::Cm),
        }
    }
}
