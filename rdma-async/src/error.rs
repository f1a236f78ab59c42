//! What went wrong, and what to do about it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

/// The result of an operation of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of this crate.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One side has closed the connection, or this side has finished sending.
    #[error("the connection is closed")]
    Closed,
    /// The connection has failed. What was in flight may or may not have taken effect.
    #[error("the connection is lost: {0}")]
    Disconnected(Arc<str>),
    /// The message was not sent, and the connection lives on.
    #[error(
        "a message of {length} bytes exceeds the limit of {limit}; raise the receiver's \
         `max_message_size`, or in raw mode both sides' `buffer_size`"
    )]
    TooLarge {
        /// The message's length.
        length: u64,
        /// The most that the peer takes.
        limit: u64,
    },
    /// The lease on remote memory is over. The connection lives on.
    #[error("the lease on the remote memory is over; renew it earlier, or ask for a longer one")]
    LeaseExpired,
    /// The peer would not lend memory.
    #[error("the peer declined to lend memory: {0}")]
    Declined(&'static str),
    /// One side has cancelled the transfer. The peers go on.
    #[error("the transfer was cancelled")]
    Cancelled,
    /// No rail could carry the transfer. The peers go on.
    #[error("the transfer has failed: {0}")]
    TransferFailed(Arc<str>),
    /// Ranks of a mesh did not come in time.
    #[error("ranks {} did not arrive at the {place} in time", first_few(ranks))]
    MissingRanks {
        /// The ranks, in order.
        ranks: Vec<usize>,
        /// `"rendezvous"`, `"barrier"`, or `"exchange"` for a broadcast or an all-gather.
        place: &'static str,
    },
    /// The connection to one rank of a mesh failed.
    #[error("rank {rank}: {cause}")]
    Rank {
        /// The rank.
        rank: usize,
        /// What happened.
        cause: Box<Error>,
    },
    /// Registered memory could not be had.
    #[error(transparent)]
    Memory(#[from] rdma_mempool::Error),
    /// An argument, the handshake or the device failed.
    #[error(transparent)]
    Core(#[from] rdma_core::Error),
}

impl Error {
    #[cold]
    pub(crate) fn invalid(reason: impl fmt::Display) -> Self {
        rdma_core::Error::InvalidInput(reason.to_string()).into()
    }

    #[cold]
    pub(crate) fn io(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        rdma_core::Error::io(action, cause).into()
    }

    /// What the peer gave as its reason for refusing or ending the connection.
    pub(crate) fn peers_reason(&self) -> Option<&str> {
        match self {
            Self::Core(rdma_core::Error::Rejected { reason, .. }) => Some(reason),
            Self::Disconnected(reason) => Some(reason.split_once("the other side reports: ")?.1),
            _ => None,
        }
    }

    pub(crate) fn handshake(peer: SocketAddr, reason: impl fmt::Display) -> Self {
        let reason = reason.to_string();
        rdma_core::Error::Handshake { peer, reason }.into()
    }
}

fn first_few(ranks: &[usize]) -> String {
    match ranks.split_at(ranks.len().min(32)) {
        (all, []) => format!("{all:?}"),
        (first, rest) => format!("{first:?} and {} more", rest.len()),
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind;
        let kind = match error {
            Error::Core(error) => return error.into(),
            // The pool's own `WouldBlock` would tell a caller of `poll_write` to wait for nothing.
            Error::Memory(_) => ErrorKind::OutOfMemory,
            Error::Closed => ErrorKind::BrokenPipe,
            Error::Disconnected(_) | Error::Rank { .. } => ErrorKind::ConnectionReset,
            Error::TooLarge { .. } => ErrorKind::InvalidInput,
            Error::LeaseExpired | Error::MissingRanks { .. } => ErrorKind::TimedOut,
            Error::Cancelled | Error::TransferFailed(_) => ErrorKind::ConnectionAborted,
            Error::Declined(_) => ErrorKind::PermissionDenied,
        };
        Self::new(kind, error)
    }
}

/// A failure that gives back the memory of the operation. `?` turns it into its [`Error`].
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Failed<M> {
    /// Why the operation failed.
    pub error: Error,
    /// The memory, unless the device would not let go of it.
    pub memory: Option<M>,
}

impl<M> From<Failed<M>> for Error {
    fn from(failed: Failed<M>) -> Self {
        failed.error
    }
}
