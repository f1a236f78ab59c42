//! One movement of pages, as either side sees it.

use std::fmt;
use std::time::Duration;

use super::Peer;
use crate::engine::Gate;
use crate::{Error, Result, SharedPool};

/// A movement of pages: one that this side has [started](crate::PageList::start), or one that it
/// [expects](Peer::expect) of the peer.
///
/// **Every outcome is a fence.** Once it has one at the side that receives the bytes, none of them will
/// land, even if the peer is frozen and wakes later. Dropping it cancels it, but does not wait for that.
#[derive(Debug)]
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer {
    peer: Peer,
    id: u64,
    _local: Option<SharedPool>,
}

/// What goes with a [`Transfer`] besides its pages.
#[derive(Clone, Default)]
#[must_use]
pub struct TransferOptions {
    pub(super) expected_as: Option<u64>,
    pub(super) notice: Option<Vec<u8>>,
    pub(super) timeout: Option<Duration>,
    pub(super) gate: Option<Gate>,
}

impl Peer {
    /// Makes the identity of a transfer that the peer is to start, with
    /// [`expected_as`](TransferOptions::expected_as). Tell it the [`id`](Transfer::id) by any means.
    ///
    /// This side can then wait for it, and cancel it even before it has started. After `timeout` it is
    /// cancelled.
    ///
    /// # Errors
    /// The error that has ended the peer, or invalid input if it has 65,536 transfers.
    pub fn expect(&self, timeout: Duration) -> Result<Transfer> {
        let id: u64 = self.with(|session, _| session.expect(timeout))??;
        Ok(Transfer::new(self, id, None))
    }

    /// Like [`Transfer::cancel`], for a transfer that either side has started or expects.
    ///
    /// # Errors
    /// Those of [`Transfer::cancel`].
    pub async fn cancel(&self, id: u64) -> Result<()> {
        match self.with(|session, _| session.hold(id))?? {
            true => Transfer::new(self, id, None).cancel().await,
            false => Ok(()),
        }
    }
}

impl Transfer {
    pub(super) fn new(peer: &Peer, id: u64, local: Option<SharedPool>) -> Self {
        Self {
            peer: peer.clone(),
            id,
            _local: local,
        }
    }

    /// Its identity, which is the same on both sides, and below 2<sup>53</sup>.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// How many of its bytes have landed. The side that expects it hears of every 8 MiB, and of the end.
    pub fn moved(&self) -> u64 {
        (self.peer.with(|session, _| session.moved(self.id))).unwrap_or(0)
    }

    /// Waits for its outcome, and gives the same one each time. Success means that every page has landed.
    /// Dropping the future changes nothing.
    ///
    /// # Errors
    /// [`Error::Cancelled`], a [time-out](rdma_core::Error::TimedOut) on either side,
    /// [`Error::TransferFailed`], or the error that has ended the peer. Its targets then hold a mixture of
    /// old and new bytes. [`Quarantined`](rdma_core::Error::Quarantined) alone is no fence: the device
    /// would not stop.
    pub async fn wait(&self) -> Result<()> {
        (self
            .peer
            .until(|session, wakeups, me| session.poll_outcome(self.id, wakeups, me)))
        .await
    }

    /// Stops it, and waits for its outcome, which is still a success if every page has landed first.
    ///
    /// With a live peer that takes about a round trip beyond what the device has been given. Otherwise it
    /// takes the [`fence_timeout`](crate::Options::fence_timeout). Other transfers go on.
    ///
    /// # Errors
    /// [`Quarantined`](rdma_core::Error::Quarantined) if the device would not stop, so that the pages
    /// must never be used again.
    pub async fn cancel(&self) -> Result<()> {
        self.peer.with(|session, _| session.cancel(self.id))?;
        match self.wait().await {
            Err(error @ Error::Core(rdma_core::Error::Quarantined)) => Err(error),
            _ => Ok(()),
        }
    }
}

impl TransferOptions {
    /// No notice, no time-out, and an identity of its own.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives it the identity that the peer has got from [`Peer::expect`]. Each serves once.
    pub fn expected_as(mut self, id: u64) -> Self {
        self.expected_as = Some(id);
        self
    }

    /// Has the peer [receive](Peer::receive) these bytes once every page has landed, and never otherwise.
    /// Like a message, they wait while the peer has 1 MiB unread, and the transfer's end with them.
    pub fn notice(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.notice = Some(bytes.into());
        self
    }

    /// Has it move nothing until `event` has happened, such as the end of the kernels that fill its source.
    /// Other transfers do not wait for that.
    #[cfg(feature = "cuda")]
    pub fn after(mut self, event: rdma_core::cuda::GpuEvent) -> Self {
        self.gate = Some(std::sync::Arc::new(move |waker| event.watch(waker)));
        self
    }

    /// Cancels it if it has not ended this long after its start.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}

impl fmt::Debug for TransferOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransferOptions")
            .field("expected_as", &self.expected_as)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.peer.node().shared().on_drop(|engine| {
            engine.in_session(self.peer.0.key, |session, _| {
                session.release_transfer(self.id)
            });
        });
    }
}
