//! The side of a peer that is dialed.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use async_channel::{Receiver, Sender};
use rdma_core::Device;
use rdma_core::conn::{Acceptor, Freedom};

use super::{Peer, for_peers, random};
use crate::engine::{Engine, Session, SessionKey};
use crate::listener::Host;
use crate::pool_memory::{PoolMemory, Registration};
use crate::wire::{Answer, LaneName, MAX_RAILS, Purpose, Secret};
use crate::{Applicant, Connection, Error, Listener, Node, Options, Result};

/// How many peers may wait for `accept`, unless the backlog is longer. Further ones are refused, because
/// making them wait would hold up the lanes of the others.
const MAX_UNACCEPTED: usize = 1024;

// The dialer acts on these reasons.
pub(super) const UNKNOWN_SESSION: &str = "the listener has given this peer up";
pub(super) const DEVICE_DOWN: &str = "the listener's device is not working";

/// Accepts [`Peer`]s. Dropping it refuses new ones, and its port is freed once its peers are closed or dropped too.
pub struct PeerListener {
    listener: Listener,
    accepted: Receiver<Peer>,
    address: String,
}

struct Reception {
    node: Node,
    options: Options,
    incarnation: u64,
    accepted: Sender<Peer>,
}

impl Node {
    /// Listens for peers on `host:port`. Port 0 picks a free one.
    ///
    /// # Errors
    /// Those of [`listen_with`](Self::listen_with), and invalid input for `raw`, `own_domain` or a long token.
    pub async fn listen_for_peers(
        &self,
        address: impl fmt::Display,
        options: &Options,
    ) -> Result<PeerListener> {
        let options: &Options = &for_peers(options)?;
        let source: Acceptor = self.bind(address, options).await?;
        let incarnation: u64 = u64::from_le_bytes(random()?);
        let address: String = format!(
            "{}/{incarnation:x}",
            source.reachable_address(self.device())
        );
        let (sender, accepted) = async_channel::bounded(options.backlog.max(MAX_UNACCEPTED));
        let reception: Reception = Reception {
            node: self.clone(),
            options: options.clone(),
            incarnation,
            accepted: sender,
        };
        Ok(PeerListener {
            listener: self.serve(source, options, Some(Box::new(reception)))?,
            accepted,
            address,
        })
    }
}

impl PeerListener {
    /// Takes the next peer. Dropping the future loses none.
    ///
    /// # Errors
    /// Only if the listener itself has failed, or its runtime has shut down.
    pub async fn accept(&self) -> Result<Peer> {
        self.listener.node().shared().origin.check()?;
        let Ok(peer) = self.accepted.recv().await else {
            return self.listener.accept().await.and(Err(Error::Closed));
        };
        *peer.node().shared().origin.lock(&peer.0.listener) = Some(self.listener.clone());
        Ok(peer)
    }

    /// What [`Node::add_peer`] takes: a short text such as `10.0.0.5:7471/9f3a61c2d4e07b15`, which can
    /// travel through any store. Its last part tells this listener from a later one on the same port.
    ///
    /// For a wildcard it has this host's address on its default route.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The address that it listens on.
    pub fn local_address(&self) -> SocketAddr {
        self.listener.local_address()
    }
}

impl Reception {
    fn in_session<R>(
        &self,
        secret: &Secret,
        action: impl FnOnce(&mut Session, &mut Engine) -> R,
    ) -> Option<R> {
        (self.node.shared()).with(|engine| engine.in_session(engine.session_of(secret)?, action))
    }

    /// On the first working device of `count`, from `first` on.
    fn for_rail(&self, rail: u8, first: u8, count: usize) -> Result<Options, String> {
        if usize::from(rail) >= MAX_RAILS {
            return Err(format!("a peer has at most {MAX_RAILS} rails"));
        }
        let (devices, mut reason): (usize, String) = (self.node.rail_count(), String::new());
        for number in (usize::from(first)..)
            .take(count)
            .map(|number| number % devices)
        {
            match self.node.rail(number) {
                Ok(start) => return Ok(self.answering(self.options.clone(), number, Some(start))),
                Err(error) => reason = format!("{DEVICE_DOWN}: {error}"),
            }
        }
        Err(reason)
    }

    fn answering(
        &self,
        options: Options,
        device: usize,
        start: Option<(Device, Freedom)>,
    ) -> Options {
        let answer: Answer = Answer {
            devices: self.node.rail_count() as u8,
            device: device as u8,
        };
        Options {
            token: answer.encode(&self.options.token),
            start: start.or(options.start),
            accept_hook: None,
            ..options
        }
    }

    fn registration(&self, secret: &Secret, name: LaneName) -> Result<Arc<Registration>, String> {
        let site = self.in_session(secret, |session, _| session.site_of(name));
        let (device, pool): (Device, Arc<PoolMemory>) = site.ok_or(UNKNOWN_SESSION)??;
        pool.on(&device).map_err(|error| error.to_string())
    }
}

impl Host for Reception {
    fn options_for(&self, token: &[u8]) -> Result<Options, String> {
        let stranger: &str = "this port takes peers; use `add_peer`";
        match Purpose::decode(token).ok_or(stranger)?.0 {
            Purpose::Session {
                incarnation: Some(other),
                ..
            } if other != self.incarnation => {
                Err("the address is that of an earlier listener on this port".into())
            }
            Purpose::Session { .. } if self.accepted.is_closed() || self.accepted.is_full() => {
                Err("the listener's program is not accepting peers".into())
            }
            Purpose::Session { rail, device, .. } => {
                let options: Options = self.for_rail(rail, device, self.node.rail_count())?;
                let Some(hook) = self.options.accept_hook.clone() else {
                    return Ok(options);
                };
                Ok(options.accept_if(move |applicant| {
                    let token: &[u8] =
                        Purpose::decode(applicant.token()).map_or(&[], |(_, token)| token);
                    hook(&Applicant::new(applicant.peer_address(), token))
                }))
            }
            Purpose::Rail {
                secret,
                rail,
                device,
            } => {
                self.in_session(&secret, |_, _| ()).ok_or(UNKNOWN_SESSION)?;
                self.for_rail(rail, device, 1)
            }
            Purpose::Lane(secret, name) => {
                let session: SessionKey =
                    (self.in_session(&secret, |session, _| session.key)).ok_or(UNKNOWN_SESSION)?;
                let pool: Arc<Registration> = self.registration(&secret, name)?;
                let options: Options = self.options.for_lane(session, &pool, name.is_dialers);
                Ok(self.answering(options, 0, None))
            }
        }
    }

    fn take(&self, connection: Connection) {
        let Some((purpose, token)) = Purpose::decode(connection.peer_token()) else {
            return;
        };
        // What a session does not take is dropped here, outside the lock.
        let (token, mut link) = (token.to_vec(), Some(connection.clone().into_link()));
        match purpose {
            Purpose::Session { secret, rail, .. } => {
                let peer: Peer = Peer::new(connection, rail, (secret, false), token, &self.options);
                drop(self.accepted.try_send(peer));
            }
            Purpose::Rail { secret, rail, .. } => {
                self.in_session(&secret, |session, engine| {
                    link.take().map(|link| session.add_rail(rail, link, engine))
                });
            }
            Purpose::Lane(secret, name) => {
                let registration = self.registration(&secret, name).ok();
                let mut made =
                    link.zip(registration.filter(|it| it.domain == *connection.domain()));
                self.in_session(&secret, |session, engine| {
                    made.take()
                        .map(|made| session.add_lane(name, Ok(made), engine))
                });
            }
        }
    }
}

impl Drop for PeerListener {
    fn drop(&mut self) {
        if !self.listener.node().shared().origin.is_inherited() {
            self.accepted.close();
            while self.accepted.try_recv().is_ok() {}
        }
    }
}

impl fmt::Debug for PeerListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PeerListener").field(&self.address).finish()
    }
}
