//! Where requests to connect come from: the TCP handshake or rdma_cm.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

#[cfg(feature = "cm")]
use rdma_core::cm;
use rdma_core::{Incoming, Listener, QueuePair, Result};

use crate::Options;
use crate::engine::Tether;

pub(super) enum Source {
    Tcp(Listener),
    #[cfg(feature = "cm")]
    Cm(cm::Listener),
}

pub(super) enum Request {
    Tcp(Incoming),
    #[cfg(feature = "cm")]
    Cm(cm::Incoming),
}

impl Source {
    pub(super) fn bind(addresses: &[SocketAddr], options: &Options) -> Result<Self> {
        match options {
            #[cfg(feature = "cm")]
            Options { uses_cm: true, .. } => cm::Listener::bind(addresses).map(Self::Cm),
            _ => Listener::bind(addresses).map(Self::Tcp),
        }
    }

    pub(super) fn local_address(&self) -> SocketAddr {
        match self {
            Self::Tcp(listener) => listener.local_address(),
            #[cfg(feature = "cm")]
            Self::Cm(listener) => listener.local_address(),
        }
    }

    pub(super) fn try_accept(&mut self) -> Result<Option<Request>> {
        Ok(match self {
            Self::Tcp(listener) => listener.try_accept()?.map(Request::Tcp),
            #[cfg(feature = "cm")]
            Self::Cm(listener) => listener.try_accept()?.map(Request::Cm),
        })
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        match self {
            Self::Tcp(listener) => listener.next_deadline(),
            #[cfg(feature = "cm")]
            Self::Cm(_) => None,
        }
    }
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(listener) => listener.as_fd(),
            #[cfg(feature = "cm")]
            Self::Cm(listener) => listener.as_fd(),
        }
    }
}

impl Request {
    /// The peer's address, and its data in the handshake.
    pub(super) fn peer(&self) -> (SocketAddr, &[u8]) {
        match self {
            Self::Tcp(incoming) => (incoming.peer_address(), incoming.peer_data()),
            #[cfg(feature = "cm")]
            Self::Cm(request) => (request.peer_address(), request.peer_data()),
        }
    }

    pub(super) fn accept(self, queue_pair: &mut QueuePair, data: &[u8]) -> Result<Tether> {
        match self {
            Self::Tcp(incoming) => incoming.accept(queue_pair, data).map(Tether::Tcp),
            #[cfg(feature = "cm")]
            Self::Cm(request) => request.accept(queue_pair, data).map(Tether::Cm),
        }
    }

    pub(super) fn reject(self, reason: &str) {
        match self {
            Self::Tcp(incoming) => incoming.reject(reason),
            #[cfg(feature = "cm")]
            Self::Cm(request) => {
                // A peer that is gone needs no answer.
                let _ = request
                    .reject(&reason.as_bytes()[..reason.floor_char_boundary(cm::MAX_REJECT_DATA)]);
            }
        }
    }
}
