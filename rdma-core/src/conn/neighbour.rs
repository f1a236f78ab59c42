//! Finding the Ethernet address behind a peer's GID, without holding up other connections.
//!
//! The kernel does that when a queue pair is connected, and blocks for up to a second. It does the
//! same for an address handle, and remembers the answer. So a thread makes one of those first.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use super::notifier::Notifier;
use crate::{
    AddressHandle, Error, LinkLayer, Path, ProtectionDomain, QueueAddress, QueuePair, Result,
};

/// A listener's refusal that starts so is worth another try.
pub(super) const UNRESOLVED: &str = "no neighbour answers for the GID";

/// A search, whose descriptor is readable once it has ended.
#[derive(Debug)]
pub(crate) struct Neighbour {
    done: Notifier,
    failure: OnceLock<Option<String>>,
}

impl Neighbour {
    /// Gives `None` if connecting will not block. A socket, from `own` to `peer`, has found that
    /// address on its own interface.
    pub(super) fn find(
        queue_pair: &QueuePair,
        [local, remote]: [&QueueAddress; 2],
        (own, peer): (Option<IpAddr>, SocketAddr),
    ) -> Result<Option<Arc<Self>>> {
        let (domain, ip) = (queue_pair.domain(), remote.gid.ip());
        let is_known: bool = remote.gid == local.gid
            || (own.map(|own| own.to_canonical()), peer.ip().to_canonical())
                == (Some(local.gid.ip()), ip);
        if is_known || domain.device().port()?.link_layer != LinkLayer::Ethernet {
            return Ok(None);
        }
        let (domain, path): (ProtectionDomain, Path) =
            (domain.clone(), queue_pair.path(local, remote)?);
        let (own_ip, search) = (
            local.gid.ip(),
            Arc::new(Self {
                done: Notifier::new()?,
                failure: OnceLock::new(),
            }),
        );
        let asked: Arc<Self> = search.clone();
        let ask = move || {
            // Any other failure is better told by the attempt to connect, which then does not block.
            let is_absent: bool = matches!(
                AddressHandle::new(&domain, &path, 0, 0),
                Err(Error::Verb { cause, .. }) if cause.kind() == std::io::ErrorKind::TimedOut
            );
            asked.failure.get_or_init(|| is_absent.then(|| format!(
                "{UNRESOLVED} {ip}, when asked from {own_ip}; check that the two are on one network \
                 or have a route, or choose others with RDMA_DEVICE=NAME:PORT:GID_INDEX"
            )));
            asked.done.notify();
        };
        crate::fork::spawn("rdma-neighbour", ask)
            .map_err(|cause| Error::io("start the thread that finds a neighbour", cause))?;
        Ok(Some(search))
    }

    /// `None` until the search has ended.
    pub(super) fn outcome(&self) -> Option<Result<(), &str>> {
        Some(self.failure.get()?.as_deref().map_or(Ok(()), Err))
    }
}

impl AsFd for Neighbour {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.done.as_fd()
    }
}
