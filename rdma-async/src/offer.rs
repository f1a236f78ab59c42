//! This side's memory, lent to the peer.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use rdma_core::{Buffer, Grant, Memory, Rights};

use crate::engine::{Channel, OfferTerms};
use crate::operand::give_back;
use crate::wire::Scope;
use crate::{Connection, Failed, Operand, Result};

/// A long copy lets go of the node's lock this often.
const COPY_STEP: usize = 256 << 10;

/// Memory that the peer has on lease, made by [`Connection::offer`].
///
/// The bytes can change at any moment, so it lends no slice of them. Dropping it recalls the lease,
/// and the memory is freed once the peer is locked out.
#[must_use = "dropping an offer recalls it"]
pub struct Offer<M> {
    connection: Connection,
    id: u64,
    kind: PhantomData<fn() -> M>,
}

impl Connection {
    /// Lends the memory's present length to the peer, for this side's
    /// [`lease_time`](crate::Options::lease_time). The peer takes it with [`next_offer`](Self::next_offer).
    ///
    /// # Errors
    /// The connection has ended, is raw or has 4,096 offers out, or the device refuses the rights. The
    /// memory comes back with the error.
    pub async fn offer<M: Operand>(
        &self,
        memory: M,
        rights: Rights,
    ) -> Result<Offer<M>, Failed<M>> {
        self.lend(memory, rights, OfferTerms::new(Scope::Connection))
            .await
    }

    /// Like [`offer`](Self::offer), with a number for [`RemoteMemory::tag`](crate::RemoteMemory::tag).
    ///
    /// # Errors
    /// Those of [`offer`](Self::offer), and invalid input if the peer is of the first release.
    pub async fn offer_tagged<M: Operand>(
        &self,
        memory: M,
        rights: Rights,
        tag: u64,
    ) -> Result<Offer<M>, Failed<M>> {
        let terms: OfferTerms = OfferTerms {
            tag: Some(tag),
            ..OfferTerms::new(Scope::Connection)
        };
        self.lend(memory, rights, terms).await
    }

    /// Like [`offer`](Self::offer), for `duration`.
    ///
    /// # Errors
    /// Those of [`offer`](Self::offer).
    pub async fn offer_for<M: Operand>(
        &self,
        memory: M,
        rights: Rights,
        duration: Duration,
    ) -> Result<Offer<M>, Failed<M>> {
        let terms: OfferTerms = OfferTerms {
            duration: Some(duration),
            ..OfferTerms::new(Scope::Connection)
        };
        self.lend(memory, rights, terms).await
    }

    /// Takes the oldest buffer that the peer had [requested](Self::request_memory) and has
    /// [handed back](crate::RemoteMemory::hand_back). Until then it counts against the peer's quota.
    /// Dropping the future loses none.
    ///
    /// # Errors
    /// The error that has ended the connection, once none is left. Raw mode refuses it as invalid input.
    pub async fn next_handed_back(&self) -> Result<Buffer> {
        self.until(Channel::poll_handed_back).await
    }

    /// Opens memory to the peer with no lease, for a program that sends the
    /// [key](Grant::remote) by itself on this connection, as to a C peer. Dropping the grant revokes it.
    ///
    /// # Errors
    /// The connection has ended, or the device refuses the rights. The memory is then dropped.
    pub async fn grant(&self, memory: impl Into<Memory>, rights: Rights) -> Result<Grant> {
        let mut memory = Some(memory.into());
        self.until(|channel, wakeups, me| channel.poll_grant(&mut memory, rights, wakeups, me))
            .await
    }

    pub(crate) async fn lend<M: Operand>(
        &self,
        memory: M,
        rights: Rights,
        terms: OfferTerms,
    ) -> Result<Offer<M>, Failed<M>> {
        let memory = memory.into();
        let id = self.with(|channel, _| channel.offer(memory, rights, terms));
        let mut offer = Offer {
            connection: self.clone(),
            id,
            kind: PhantomData,
        };
        if self
            .until(|channel, wakeups, me| channel.poll_offer_made(id, wakeups, me))
            .await
        {
            return Ok(offer);
        }
        offer.returned().await.map(|_| offer)
    }
}

impl<M: Operand> Offer<M> {
    /// Waits until the peer has dropped the lease or handed it back, and gives the memory.
    ///
    /// Dropping the future changes nothing. Once it has ended, the offer is empty.
    ///
    /// # Errors
    /// [`Error::LeaseExpired`](crate::Error::LeaseExpired) if the lease runs out first, or the error that
    /// has ended the connection. The memory comes with either.
    pub async fn returned(&mut self) -> Result<M, Failed<M>> {
        let id = self.id;
        give_back(
            self.connection
                .until(|channel, wakeups, me| channel.poll_offer_back(id, wakeups, me))
                .await,
        )
    }

    /// Ends the lease early, and gives the memory once the peer is locked out. The peer's program
    /// need do nothing, and finds the lease expired: what its device has already been given ends,
    /// and the rest of its operations fail. A peer that says nothing is locked out after the
    /// [grace](crate::Options::lease_grace).
    ///
    /// # Errors
    /// As for [`returned`](Self::returned), the memory comes with the error if the lease had run out
    /// or the connection ends first.
    pub async fn recall(mut self) -> Result<M, Failed<M>> {
        self.connection
            .with(|channel, wakeups| channel.recall_offer(self.id, wakeups));
        self.returned().await
    }

    /// Copies the bytes at `offset` out. A concurrent write by the peer may show in part.
    ///
    /// # Errors
    /// The range is out of bounds, or the lease or the connection has ended.
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        target
            .chunks_mut(COPY_STEP)
            .zip(steps(offset))
            .try_for_each(|(piece, offset)| self.access(|grant| grant.copy_out(offset, piece)))
    }

    /// Copies `source` in at `offset`. A concurrent read by the peer may see part of it.
    ///
    /// # Errors
    /// Those of [`copy_out`](Self::copy_out). A range out of bounds changes nothing.
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<()> {
        // The last piece goes first, so that a range out of bounds changes nothing.
        let pieces = Vec::from_iter(source.chunks(COPY_STEP).zip(steps(offset)));
        pieces
            .into_iter()
            .rev()
            .try_for_each(|(piece, offset)| self.access(|grant| grant.copy_in(offset, piece)))
    }

    /// Loads the word at `offset`, which must be a multiple of 8, with acquire ordering.
    ///
    /// # Errors
    /// Those of [`copy_out`](Self::copy_out), or the offset is not aligned.
    pub fn load(&self, offset: usize) -> Result<u64> {
        self.access(|grant| grant.load(offset))
    }

    /// Stores the word at `offset`, which must be a multiple of 8, with release ordering.
    ///
    /// # Errors
    /// Those of [`load`](Self::load).
    pub fn store(&self, offset: usize, value: u64) -> Result<()> {
        self.access(|grant| grant.store(offset, value))
    }

    fn access<R>(&self, action: impl FnOnce(&mut Grant) -> rdma_core::Result<R>) -> Result<R> {
        self.connection
            .with(|channel, _| Ok(action(channel.offered_grant(self.id)?)?))
    }
}

fn steps(offset: usize) -> impl Iterator<Item = usize> {
    (0..).map(move |step: usize| offset.saturating_add(step * COPY_STEP))
}

impl<M> Drop for Offer<M> {
    fn drop(&mut self) {
        self.connection
            .on_drop(|channel, wakeups| channel.forget_offer(self.id, wakeups));
    }
}

impl<M> fmt::Debug for Offer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Offer").field(&self.connection).finish()
    }
}
