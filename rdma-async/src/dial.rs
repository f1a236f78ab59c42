//! The connecting side.

use std::fmt;
use std::future::poll_fn;
use std::net::{Ipv6Addr, SocketAddr};

use rdma_core::QueueAddress;
use rdma_core::conn::{Detour, Dial, Target};
use zerocopy::IntoBytes;

use crate::connection::ChannelHandle;
use crate::engine::{Greeting, Role};
use crate::{Connection, Error, Node, Options, Result};

impl Node {
    /// Connects to a [`Listener`](crate::Listener) at `host:port`, with the default options.
    ///
    /// # Errors
    /// [`Error::Memory`] if the node has no room for the connection's buffers.
    /// [`Error::Core`] if the name has no address, nobody answers in time, the
    /// listener refuses, with its reason, or the device cannot reach the peer.
    pub async fn connect(&self, address: impl fmt::Display) -> Result<Connection> {
        self.connect_with(address, &Options::default()).await
    }

    /// Like [`connect`](Self::connect), with options.
    ///
    /// # Errors
    /// Those of [`connect`](Self::connect), and invalid input if an option is out of range.
    pub async fn connect_with(
        &self,
        address: impl fmt::Display,
        options: &Options,
    ) -> Result<Connection> {
        let target = Target::named(&address.to_string())?;
        self.dial(target, options).await
    }

    /// Makes one end of a [raw](Options::raw) connection, for a program that exchanges addresses by
    /// itself. Nothing then tells of the peer's exit but a failing operation.
    ///
    /// # Errors
    /// An option is out of range, or the node has no memory or no queue pair left.
    pub fn unconnected(&self, options: &Options) -> Result<Unconnected> {
        let handle = ChannelHandle::new(self, self.device(), &options.clone().raw(), Role::Dialer)?;
        let address = handle.with(|channel, _| channel.address())?;
        Ok(Unconnected { handle, address })
    }

    pub(crate) async fn dial(&self, target: Target, options: &Options) -> Result<Connection> {
        let mut detour: Option<Detour> = None;
        loop {
            let (home, freedom) = self.start_with(options);
            let device = detour.as_ref().map_or(home, |to| &to.device);
            let handle = ChannelHandle::new(self, device, options, Role::Dialer)?;
            let dial = Dial {
                target: target.clone(),
                handshake: options.handshake.on(device),
                data: options.greeting(),
                tail: (options.job).map_or_else(Vec::new, |job| job.as_bytes().into()),
                // The first release has no mesh through rdma_cm.
                stays_short: options.job.is_none(),
                timeout: options.connect_timeout,
                retries: options.retries,
                freedom,
                detour,
            };
            handle.with(|channel, wakeups| channel.dial(dial, wakeups))?;
            let peer = poll_fn(|context| handle.poll_connected(context)).await;
            detour = handle
                .with(|channel, _| channel.take_detour())
                .map(|to| *to);
            if detour.is_none() {
                return Ok(handle.establish(peer?.ok_or(Error::Closed)?));
            }
        }
    }
}

/// A raw connection that waits for its peer's address. Its receives are posted.
pub struct Unconnected {
    handle: ChannelHandle,
    address: QueueAddress,
}

impl Unconnected {
    /// What the peer needs.
    pub fn address(&self) -> QueueAddress {
        self.address
    }

    /// Connects it. Send only once the peer has connected too.
    ///
    /// # Errors
    /// Those of [`QueuePair::connect`](rdma_core::QueuePair::connect).
    pub fn connect(self, remote: &QueueAddress) -> Result<Connection> {
        (self.handle).with(|channel, _| channel.connect(&self.address, remote))?;
        Ok(self.handle.establish(Greeting {
            address: SocketAddr::new(Ipv6Addr::from(remote.gid.0).to_canonical(), 0),
            token: Vec::new(),
            hello: None,
            job: None,
        }))
    }
}

impl fmt::Debug for Unconnected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Unconnected").field(&self.address).finish()
    }
}
