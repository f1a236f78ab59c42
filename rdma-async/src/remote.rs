//! The peer's memory.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use rdma_core::{RemoteRegion, Rights};

use crate::connection::ConnectionId;
use crate::engine::{Channel, LeaseGuard, RemoteLease, Renewing, Requesting};
use crate::wire::{LeaseRequest, Release, Scope};
use crate::{Connection, Error, Result, handoff};

/// A range of the peer's memory, on lease. Clones and slices share the lease, and dropping the last
/// of them releases it once the operations on it have ended.
///
/// An operation outside its range, rights or time is refused here, and the connection lives on.
#[derive(Clone, Debug)]
pub struct RemoteMemory {
    region: RemoteRegion,
    rights: Rights,
    lease: Option<Arc<LeaseHandle>>,
}

#[derive(Debug)]
struct LeaseHandle {
    connection: Connection,
    lease: RemoteLease,
    /// The lanes of the stripes that have taken it.
    lanes: Vec<ConnectionId>,
}

impl Connection {
    /// Asks the peer for `length` zeroed bytes, for as long as its
    /// [`lease_time`](crate::Options::lease_time). Its node answers without its program.
    ///
    /// # Errors
    /// [`Error::Declined`] if it is beyond the peer's quota, rights or memory, or the error that has ended
    /// the connection. Raw mode refuses it as invalid input.
    pub async fn request_memory(&self, length: usize, rights: Rights) -> Result<RemoteMemory> {
        self.request_memory_for(length, rights, Duration::MAX).await
    }

    /// Like [`request_memory`](Self::request_memory), for at most `duration`.
    ///
    /// # Errors
    /// Those of [`request_memory`](Self::request_memory).
    pub async fn request_memory_for(
        &self,
        length: usize,
        rights: Rights,
        duration: Duration,
    ) -> Result<RemoteMemory> {
        let request = LeaseRequest {
            length: length as u64,
            rights: rights.intersection(Rights::all()),
            duration,
        };
        let requesting = Requesting {
            key: self.key(),
            request,
            id: None,
        };
        Ok(self.hold(handoff::wait(self.shared(), requesting).await?))
    }

    /// Takes the oldest of the peer's [offers](Self::offer) that is still running. Dropping the
    /// future loses none.
    ///
    /// # Errors
    /// The error that has ended the connection. Raw mode refuses it as invalid input.
    pub async fn next_offer(&self) -> Result<RemoteMemory> {
        Ok(self.hold(self.until(Channel::poll_offer).await?))
    }

    pub(crate) fn hold(&self, lease: RemoteLease) -> RemoteMemory {
        self.hold_for(&[], lease)
    }

    pub(crate) fn hold_for(&self, lanes: &[Self], lease: RemoteLease) -> RemoteMemory {
        let (connection, lanes) = (self.clone(), lanes.iter().map(Self::id).collect());
        RemoteMemory {
            region: lease.terms.region,
            rights: lease.terms.rights,
            lease: Some(Arc::new(LeaseHandle {
                connection,
                lease,
                lanes,
            })),
        }
    }
}

impl RemoteMemory {
    /// Its length in bytes.
    pub fn len(&self) -> u64 {
        self.region.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What may be done with it.
    pub fn rights(&self) -> Rights {
        self.rights
    }

    /// The number that it was [offered with](Connection::offer_tagged).
    pub fn tag(&self) -> Option<u64> {
        self.lease.as_ref()?.lease.tag
    }

    /// Its address and key.
    pub fn region(&self) -> RemoteRegion {
        self.region
    }

    /// Part of it, if `range` lies within it.
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Option<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.checked_add(1)?,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.checked_add(1)?,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        let region = self.region.slice(start, end.checked_sub(start)?)?;
        Some(Self {
            region,
            ..self.clone()
        })
    }

    /// How long operations may still be started, or `None` once the lease is over.
    pub fn time_left(&self) -> Option<Duration> {
        self.lease.as_ref().map_or(Some(Duration::MAX), |lease| {
            lease.lease.validity.time_left()
        })
    }

    /// Starts the lease's time afresh.
    ///
    /// # Errors
    /// [`Error::LeaseExpired`] if it has run out or been recalled, the error that has ended the connection,
    /// or invalid input if there is no lease.
    pub async fn renew(&self) -> Result<()> {
        let LeaseHandle {
            connection, lease, ..
        } = self.lease()?;
        let renewing = Renewing {
            key: connection.key(),
            id: lease.id,
            has_asked: false,
        };
        handoff::wait(connection.shared(), renewing).await
    }

    /// Has the node renew the lease whenever half of its time is gone, for as long as a clone, a slice
    /// or an operation holds it. The owner can still recall it.
    ///
    /// # Errors
    /// Those of [`renew`](Self::renew).
    pub fn keep_renewed(&self) -> Result<()> {
        let LeaseHandle {
            connection, lease, ..
        } = self.lease()?;
        connection.with(|channel, wakeups| channel.keep_renewed(lease.id, wakeups))
    }

    /// Ends the lease for every clone and slice, and gives the whole memory to the peer's program:
    /// through [`Connection::next_handed_back`] if it was requested, else through its offer.
    ///
    /// # Errors
    /// Those of [`renew`](Self::renew).
    pub fn hand_back(self) -> Result<()> {
        let LeaseHandle {
            connection, lease, ..
        } = self.lease()?;
        connection.with(|channel, wakeups| {
            channel.check_alive()?;
            let was_running = channel.release_lease(lease.id, Release::HandedBack, wakeups);
            was_running.then_some(()).ok_or(Error::LeaseExpired)
        })
    }

    /// Checks an operation on the first `length` bytes through each of some lanes, and gives what its job needs.
    pub(crate) fn access(
        &self,
        through: &[Connection],
        right: Rights,
        length: u64,
    ) -> Result<(RemoteRegion, Option<LeaseGuard>)> {
        if !self.rights.contains(right) {
            return Err(Error::invalid(format_args!(
                "the remote memory was lent with {:?}, not {right:?}",
                self.rights
            )));
        }
        let region = self.region.slice(0, length).ok_or_else(|| {
            Error::invalid(format_args!(
                "{length} bytes do not fit in remote memory of {}",
                self.len()
            ))
        })?;
        let Some(LeaseHandle {
            connection,
            lease,
            lanes,
        }) = self.lease.as_deref()
        else {
            return Ok((region, None));
        };
        let is_lender = |lane: &Connection| lane.is(connection);
        let is_lane = |lane: &Connection| is_lender(lane) || lanes.iter().any(|id| lane.has(id));
        let works = match lease.terms.scope {
            Scope::Domain => through.iter().any(is_lane),
            Scope::Connection | Scope::Message => through.iter().all(is_lender),
        };
        if !works {
            return Err(Error::invalid(
                "the remote memory was lent on another connection",
            ));
        }
        match lease.validity.start_use(!through.iter().all(is_lender)) {
            Some(hold) => Ok((region, Some(hold))),
            None => connection
                .with(|channel, _| channel.check_alive())
                .and(Err(Error::LeaseExpired)),
        }
    }

    fn lease(&self) -> Result<&LeaseHandle> {
        self.lease
            .as_deref()
            .ok_or_else(|| Error::invalid("the remote memory has no lease"))
    }
}

/// For a key that the program got by itself, as from a C peer. Only the peer's device then checks
/// its rights and time, and a refusal there fails the connection.
impl From<RemoteRegion> for RemoteMemory {
    fn from(region: RemoteRegion) -> Self {
        Self {
            region,
            rights: Rights::all(),
            lease: None,
        }
    }
}

impl Drop for LeaseHandle {
    fn drop(&mut self) {
        self.connection.on_drop(|channel, wakeups| {
            channel.release_lease(self.lease.id, Release::Dropped, wakeups);
        });
    }
}
