//! The connecting side.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Instant;

use rdma_core::drive::deadline_after;
use rdma_core::{Dialer, QueueAddress, QueuePair};

use crate::connection::Claim;
use crate::engine::Tether;
use crate::{Connection, Error, Node, Options, Result};

/// What the two handshakes have in common.
trait Dial: AsFd {
    fn advance(&mut self, queue_pair: &mut QueuePair) -> rdma_core::Result<Option<Tether>>;

    fn deadline(&self) -> Instant;
}

impl Dial for Dialer {
    fn advance(&mut self, queue_pair: &mut QueuePair) -> rdma_core::Result<Option<Tether>> {
        Ok(self.try_connect(queue_pair)?.map(Tether::Tcp))
    }

    fn deadline(&self) -> Instant {
        self.next_deadline()
    }
}

#[cfg(feature = "cm")]
impl Dial for rdma_core::cm::Dialer {
    fn advance(&mut self, queue_pair: &mut QueuePair) -> rdma_core::Result<Option<Tether>> {
        Ok(self.try_connect(queue_pair)?.map(Tether::Cm))
    }

    fn deadline(&self) -> Instant {
        self.next_deadline()
    }
}

impl Node {
    /// Connects to a [`Listener`](crate::Listener) at `host:port`, with the default options.
    pub async fn connect(&self, address: impl fmt::Display) -> Result<Connection> {
        self.connect_with(address, &Options::default()).await
    }

    /// Like [`connect`](Self::connect), with options.
    pub async fn connect_with(
        &self,
        address: impl fmt::Display,
        options: &Options,
    ) -> Result<Connection> {
        let deadline = deadline_after(options.connect_timeout);
        let addresses = self
            .runtime()
            .resolve(address.to_string(), deadline)
            .await?;
        let timeout = deadline.saturating_duration_since(Instant::now());
        let greeting = options.greeting();
        #[cfg(feature = "cm")]
        if options.uses_cm {
            let dialer = rdma_core::cm::Dialer::new(&addresses[..], &greeting, timeout)?;
            return self
                .dial(dialer, options)
                .await
                .map_err(|error| match error {
                    Error::Core(rdma_core::Error::CmRejected { peer, data }) if !options.is_raw => {
                        let reason = String::from_utf8_lossy(&data).trim_end_matches('\0').into();
                        rdma_core::Error::Rejected { peer, reason }.into()
                    }
                    other => other,
                });
        }
        let dialer = Dialer::new(&addresses[..], &greeting, timeout)?;
        let dialer = if options.retries {
            dialer.retrying()
        } else {
            dialer
        };
        self.dial(dialer, options).await
    }

    /// Makes one end of a [raw](Options::raw) connection, for a program that exchanges addresses by
    /// itself. Nothing then tells of the peer's exit but a failing operation.
    pub fn unconnected(&self, options: &Options) -> Result<Unconnected> {
        let claim = Claim::new(self, &options.clone().raw())?;
        let address = self.shared().with(|engine| -> Result<QueueAddress> {
            Ok(engine.queue_pair(claim.key)?.address(None)?)
        })?;
        Ok(Unconnected { claim, address })
    }

    async fn dial(&self, mut dialer: impl Dial, options: &Options) -> Result<Connection> {
        let claim = Claim::new(self, options)?;
        let mut sleeper = self.runtime().watch(&dialer)?;
        loop {
            let opened = self
                .shared()
                .with(|engine| -> Result<Option<(SocketAddr, Vec<u8>)>> {
                    let Some(tether) = dialer.advance(engine.queue_pair(claim.key)?)? else {
                        return Ok(None);
                    };
                    let (peer, data) = tether.peer();
                    let (hello, token) = options
                        .read_greeting(data)
                        .map_err(|reason| Error::handshake(peer, reason))?;
                    engine.open(claim.key, Some(tether), hello)?;
                    Ok(Some((peer, token)))
                })?;
            match opened {
                Some((peer, token)) => return Ok(claim.establish(peer, token)),
                None => sleeper.sleep(Some(dialer.deadline())).await?,
            }
        }
    }
}

/// A raw connection that waits for its peer's address. Its receives are posted.
pub struct Unconnected {
    claim: Claim,
    address: QueueAddress,
}

impl Unconnected {
    /// What the peer needs.
    pub fn address(&self) -> QueueAddress {
        self.address
    }

    /// Connects it. Send only once the peer has connected too.
    pub fn connect(self, remote: &QueueAddress) -> Result<Connection> {
        let Self { claim, address } = self;
        claim.node.shared().with(|engine| {
            engine.queue_pair(claim.key)?.connect(&address, remote)?;
            engine.open(claim.key, None, None)
        })?;
        let peer = SocketAddr::new(Ipv6Addr::from(remote.gid.0).to_canonical(), 0);
        Ok(claim.establish(peer, Vec::new()))
    }
}

impl fmt::Debug for Unconnected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Unconnected").field(&self.address).finish()
    }
}
