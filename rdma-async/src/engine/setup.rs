//! Making a channel's queue pair, and opening it once that is connected.

use std::time::Instant;

use rdma_core::{Buffer, Liveness, QueuePair};
use rdma_mempool::Allocator;
use slotmap::Key;

use super::channel::Phase;
use super::{Channel, ChannelKey, Engine, Tether};
use crate::wire::{Flow, Hello};
use crate::{Error, Options, Result};

impl Engine {
    /// Makes a channel with its receives posted. It must be [released](Self::release).
    pub(crate) fn create(
        &mut self,
        options: &Options,
        allocator: &Allocator,
    ) -> Result<ChannelKey> {
        if let Some(reason) = &self.stopped {
            return Err(Error::Disconnected(reason.as_str().into()));
        }
        options.check()?;
        let allocate = || allocator.try_allocate(options.hello.buffer_size as usize);
        let buffers = Result::from_iter((0..options.hello.receives).map(|_| allocate()))?;
        let key = self
            .channels
            .insert(Channel::new(options, allocator.clone(), allocate()?));
        // The driver has not armed a completion queue that is made here.
        self.agenda.waiters.wake_driver();
        match self.build_queue_pair(key, options, buffers) {
            Ok(queue_pair) => self.channels[key].adopt(queue_pair),
            Err(error) => {
                self.channels.remove(key);
                self.drain();
                return Err(error.into());
            }
        }
        Ok(key)
    }

    /// The queue pair of a channel that is not open yet. A step that connects it must be followed
    /// by [`open`](Self::open) under the same lock, because the peer may send at once.
    pub(crate) fn queue_pair(&mut self, key: ChannelKey) -> Result<&mut QueuePair> {
        let channel = &mut self.channels[key];
        channel.check_alive()?;
        channel.queue_pair.as_mut().ok_or(Error::Closed)
    }

    /// There is no hello in raw mode, and no tether if the program exchanged the addresses.
    pub(crate) fn open(
        &mut self,
        key: ChannelKey,
        tether: Option<Tether>,
        peer: Option<Hello>,
    ) -> Result<()> {
        let channel = &mut self.channels[key];
        channel.phase = match &tether {
            Some(tether) => self
                .sockets
                .watch(tether, key)
                .map(|()| Phase::Confirming)?,
            None => Phase::Open,
        };
        channel.tether = tether;
        if let Some(peer) = peer {
            let local = channel.hello;
            let liveness = Liveness::new(Instant::now(), local.peer_timeout, peer.peer_timeout);
            self.agenda.schedule(liveness.next_check());
            channel.liveness = Some(liveness);
            channel.flow = Some(Flow::new(local, peer));
        }
        self.check_tether(key);
        Ok(())
    }

    fn build_queue_pair(
        &mut self,
        key: ChannelKey,
        options: &Options,
        buffers: Vec<Buffer>,
    ) -> rdma_core::Result<QueuePair> {
        let receives = u32::from(options.hello.receives);
        let mut settings = options
            .queue_pair
            .clone()
            .send_depth(options.send_depth)
            .receive_depth(receives)
            .user_data(key.data().as_ffi());
        if !options.is_raw {
            // Credits guarantee a receive, so a retry could only hide a fault.
            settings = settings.receiver_not_ready_retries(0);
        }
        let entries = options.send_depth.saturating_add(receives);
        let domain = self.channels[key].allocator.domain();
        let mut queue_pair = self.queues.attach(&settings, domain, entries)?;
        for buffer in buffers {
            queue_pair.receive(buffer, 0)?;
        }
        Ok(queue_pair)
    }
}
