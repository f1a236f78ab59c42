//! What a peer may ask for, and why it is refused.

use std::io;
use std::time::Duration;

use rdma_core::Rights;

use super::{LeaseId, PeerUsage};

/// The limits of a lease table. Change the fields of [`LeasePolicy::default`] that you need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeasePolicy {
    /// The longest that one grant or renewal lasts; longer requests are cut to it. Default 60 s.
    pub max_duration: Duration,
    /// How long a key goes on working after its lease has run out, so that requests in flight do
    /// not fail the connection. Default 1 s.
    pub grace: Duration,
    /// The most that a peer may do. Default: read and write.
    pub max_rights: Rights,
    /// The most leases that one peer holds. Default 1,024.
    pub max_leases_per_peer: usize,
    /// The most bytes that one peer's leases cover. Default 1 GiB.
    pub max_bytes_per_peer: usize,
}

impl Default for LeasePolicy {
    fn default() -> Self {
        Self {
            max_duration: Duration::from_secs(60),
            grace: Duration::from_secs(1),
            max_rights: Rights::READ_WRITE,
            max_leases_per_peer: 1024,
            max_bytes_per_peer: 1 << 30,
        }
    }
}

impl LeasePolicy {
    pub(super) fn admit(
        &self,
        held: PeerUsage,
        bytes: usize,
        rights: Rights,
    ) -> Result<(), LeaseError> {
        if !self.max_rights.contains(rights) {
            return Err(LeaseError::Rights {
                requested: rights,
                allowed: self.max_rights,
            });
        }
        if held.leases >= self.max_leases_per_peer
            || bytes > self.max_bytes_per_peer.saturating_sub(held.bytes)
        {
            return Err(LeaseError::Quota {
                requested: bytes,
                held,
                allowed: PeerUsage {
                    leases: self.max_leases_per_peer,
                    bytes: self.max_bytes_per_peer,
                },
            });
        }
        Ok(())
    }
}

/// Why a lease was not granted, renewed or released.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LeaseError {
    /// The rights pass the policy's ceiling.
    #[error("a lease with {requested:?} was asked for, and the policy allows only {allowed:?}")]
    Rights {
        /// What was asked for.
        requested: Rights,
        /// The ceiling.
        allowed: Rights,
    },
    /// The lease would take the peer past its quota.
    #[error(
        "a lease of {requested} bytes would pass the peer's quota: it holds {} of {} leases and {} \
         of {} bytes; release one or raise the quota",
        held.leases, allowed.leases, held.bytes, allowed.bytes
    )]
    Quota {
        /// The bytes asked for.
        requested: usize,
        /// What the peer has.
        held: PeerUsage,
        /// The quota.
        allowed: PeerUsage,
    },
    /// The lease has ended, never existed, or is another peer's. These look alike on purpose.
    #[error("the peer holds no lease {}; it may have expired", .0.0)]
    Unknown(LeaseId),
    /// The memory could not be allocated, or the device would not grant it.
    #[error(transparent)]
    Memory(#[from] crate::Error),
}

impl From<rdma_core::Error> for LeaseError {
    fn from(error: rdma_core::Error) -> Self {
        Self::Memory(error.into())
    }
}

impl From<LeaseError> for io::Error {
    fn from(error: LeaseError) -> Self {
        let kind = match error {
            LeaseError::Rights { .. } => io::ErrorKind::PermissionDenied,
            LeaseError::Quota { .. } => io::ErrorKind::QuotaExceeded,
            LeaseError::Unknown(_) => io::ErrorKind::NotFound,
            LeaseError::Memory(error) => return error.into(),
        };
        Self::new(kind, error)
    }
}

/// A lease that was not granted, with the memory that was offered for it.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct LeaseRefused {
    /// Why it was refused.
    pub error: LeaseError,
    /// What no peer ever reached.
    pub returned: rdma_core::Memory,
}

impl From<Box<LeaseRefused>> for LeaseError {
    fn from(refused: Box<LeaseRefused>) -> Self {
        refused.error
    }
}
