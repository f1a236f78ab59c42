//! Finding out that the peer has what was sent, on iWARP and on lanes.
//!
//! On iWARP a send or a write ends once TCP has its bytes. A NIC acknowledges a write before it is in
//! memory, which matters where the news of it goes another way, as a lane's does. A later read ends
//! only once the bytes are there, so a side opens one byte for that, and names it in its first frame.

use rdma_core::{Buffer, DeviceTransport, Grant, RemoteRegion, Rights, Work};
use rdma_mempool::Allocator;
use slotmap::Key;

use super::Channel;
use super::buffers;
use super::jobs::JobKey;
use crate::options::LaneEnd;
use crate::wire::Frame;
use crate::{Error, Result};

pub(super) struct Probes {
    _own: Option<(Grant, Option<rdma_core::conn::Mark>)>,
    /// Whether each write is followed by one.
    pub(super) are_needed: bool,
    pub(super) peers: Option<RemoteRegion>,
}

impl Channel {
    /// Does nothing for other channels, or in raw mode.
    pub(super) fn open_probe(&mut self, lane: Option<&LaneEnd>) -> Result<()> {
        let allocator: &Allocator = &self.allocator;
        let transport: DeviceTransport = allocator.domain().device().attributes().transport;
        if self.is_raw || (transport != DeviceTransport::Iwarp && lane.is_none()) {
            return Ok(());
        }
        let are_needed: bool = !self.device().places_before_completing();
        let probes: &mut Probes = self.probes.insert(Box::new(Probes {
            _own: None,
            are_needed,
            peers: None,
        }));
        if lane.is_some_and(|lane| !lane.serves) {
            return Ok(());
        } else if let Some((address, key)) = lane.and_then(|lane| lane.probe) {
            self.outbox.control.push_back(Frame::Probe(address, key));
            return Ok(());
        }
        let (mut byte, mark) = buffers::keep(allocator, 1)?;
        byte.clear();
        byte.extend_from_slice(&[0])?;
        let grant: Grant =
            (allocator.domain().grant(byte, Rights::READ)).map_err(rdma_core::Error::from)?;
        let RemoteRegion { address, key, .. } = grant.remote();
        self.outbox.control.push_back(Frame::Probe(address, key));
        probes._own = Some((grant, mark));
        Ok(())
    }

    /// Posts the read that ends a job, and tells whether it could.
    #[cold]
    pub(super) fn post_probe(&mut self, key: JobKey) -> Result<bool> {
        let peers: Option<RemoteRegion> = self.probes.as_ref().and_then(|probes| probes.peers);
        let Some(source) = peers.filter(|_| self.room() > 0) else {
            return Ok(false);
        };
        let word: Buffer = self
            .jobs
            .words
            .pop()
            .map_or_else(|| self.allocator.try_allocate(8), Ok)?;
        let queue_pair = &mut self.pipe.as_mut().ok_or(Error::Closed)?.queue_pair;
        (queue_pair.post(Work::read(word, source).tag(key.data().as_ffi())))
            .map_err(rdma_core::Error::from)?;
        self.jobs.all[key].in_flight += 1;
        Ok(true)
    }
}
