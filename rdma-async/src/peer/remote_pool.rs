//! A peer's pool, and the lists of pages that move between it and one of ours.

use std::sync::Arc;

use rdma_core::Rights;

use super::{Peer, Transfer, TransferOptions};
use crate::engine::Order;
use crate::itinerary::{Itinerary, Layout};
use crate::{Error, Page, Result, SharedPool};

/// A pool that a [`Peer`] has shared. Offsets count through all of its regions, end to end.
#[derive(Clone, Debug)]
pub struct RemotePool {
    peer: Peer,
    number: u32,
    rights: Rights,
    layout: Layout,
}

/// Pages that have been checked, sorted and merged. It can be started any number of times.
#[derive(Clone, Debug)]
pub struct PageList {
    peer: Peer,
    local: SharedPool,
    remote: u32,
    itinerary: Arc<Itinerary>,
}

impl Peer {
    /// Waits until the peer has [shared](Self::share) a pool with this tag.
    ///
    /// # Errors
    /// The error that has ended the peer.
    pub async fn pool(&self, tag: &str) -> Result<RemotePool> {
        let (number, rights, layout) =
            (self.until(|session, wakeups, me| session.poll_pool(tag, wakeups, me))).await?;
        Ok(RemotePool {
            peer: self.clone(),
            number,
            rights,
            layout,
        })
    }
}

impl RemotePool {
    /// The length of each region in bytes.
    pub fn regions(&self) -> Vec<u64> {
        self.layout.lengths()
    }

    /// What may be done with it.
    pub fn rights(&self) -> Rights {
        self.rights
    }

    /// Prepares to read `pages`, whose sources are in this pool and whose targets are in `local`.
    ///
    /// # Errors
    /// Invalid input if a page is out of bounds, two targets overlap, this pool lacks the right, or `local`
    /// is another node's.
    pub fn prepare_read(
        &self,
        local: &SharedPool,
        pages: impl IntoIterator<Item = Page>,
    ) -> Result<PageList> {
        self.prepare(local, pages, Rights::READ)
    }

    /// Prepares to write `pages`, whose sources are in `local` and whose targets are in this pool.
    ///
    /// # Errors
    /// Those of [`prepare_read`](Self::prepare_read).
    pub fn prepare_write(
        &self,
        local: &SharedPool,
        pages: impl IntoIterator<Item = Page>,
    ) -> Result<PageList> {
        self.prepare(local, pages, Rights::WRITE)
    }

    fn prepare(
        &self,
        local: &SharedPool,
        pages: impl IntoIterator<Item = Page>,
        right: Rights,
    ) -> Result<PageList> {
        if !self.rights.contains(right) {
            return Err(Error::invalid(format_args!(
                "the peer's pool was shared without the right to {}",
                if right == Rights::READ {
                    "read"
                } else {
                    "write"
                }
            )));
        }
        let layouts: [&Layout; 2] = [&local.memory_for(self.peer.node())?.layout, &self.layout];
        Ok(PageList {
            itinerary: Arc::new(Itinerary::new(pages, layouts, right == Rights::READ)?),
            peer: self.peer.clone(),
            local: local.clone(),
            remote: self.number,
        })
    }
}

impl PageList {
    /// The bytes of all its pages.
    pub fn bytes(&self) -> u64 {
        self.itinerary.bytes
    }

    /// Starts a transfer of the pages, with no notice and no time-out. It runs whether or not it is
    /// awaited. Transfers are not ordered, and nor are the pages of one.
    ///
    /// # Errors
    /// The error that has ended the peer. Invalid input if a slice has any of the bytes that a read is to
    /// fill, or the peer has 65,536 transfers. No byte has moved then.
    pub fn start(&self) -> Result<Transfer> {
        self.start_with(TransferOptions::new())
    }

    /// Like [`start`](Self::start), with options.
    ///
    /// # Errors
    /// The same. For an [expected](TransferOptions::expected_as) transfer, also [`Error::Cancelled`] if the
    /// peer has cancelled it or it has been started before, and invalid input if the peer never gave that
    /// identity.
    pub fn start_with(&self, options: TransferOptions) -> Result<Transfer> {
        let order: Order<'_> = Order {
            itinerary: &self.itinerary,
            local: self.local.memory_for(self.peer.node())?,
            remote: self.remote,
            expected_as: options.expected_as,
            notice: options.notice,
            timeout: options.timeout,
            gate: options.gate.as_ref(),
        };
        let id: u64 = self
            .peer
            .with(|session, engine| session.start(order, engine))??;
        Ok(Transfer::new(&self.peer, id, Some(self.local.clone())))
    }
}
