//! A peer whose pages move in transfers, and its messages and its end.

mod dialing;
mod listening;
mod remote_pool;
mod transfer;

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::Poll;

pub use listening::PeerListener;
pub use remote_pool::{PageList, RemotePool};
pub use transfer::{Transfer, TransferOptions};

use crate::engine::{Engine, Session, SessionKey, SessionSettings, Wakeups};
use crate::handoff::{self, Wait, WaiterKey};
use crate::wire::{MAX_PEER_TOKEN, Secret};
use crate::{Connection, Error, Listener, Message, Node, Options, Rail, Result, SharedPool};

/// Another process, with which pages of [`SharedPool`]s are moved. Clones share it.
///
/// It comes from [`Node::add_peer`] or a [`PeerListener`], and both sides can then do the same. It spans
/// the node's [rails](crate::NodeBuilder::rails), and outlives the failure of any. When the last clone is
/// dropped, it [closes](Self::close) in the background. Its pools, lists and transfers count as clones.
#[derive(Clone)]
pub struct Peer(Arc<Inner>);

struct Inner {
    node: Node,
    key: SessionKey,
    address: SocketAddr,
    token: Vec<u8>,
    shared: Mutex<Vec<SharedPool>>,
    /// Its rails and lanes come through that.
    listener: Mutex<Option<Listener>>,
}

impl Peer {
    /// Lets the peer reach all of `pool`, with the pool's rights, until either side closes. The peer
    /// finds it by its `tag`. Nothing is registered, and nothing has to be renewed.
    ///
    /// # Errors
    /// The error that has ended the peer. Invalid input if the pool is another node's or gives no rights,
    /// the tag is taken or has more than 1,024 bytes, or the peer has 256 pools.
    pub fn share(&self, pool: &SharedPool, tag: &str) -> Result<()> {
        let memory = pool.memory_for(self.node())?;
        self.with(|session, _| session.share(memory, tag))??;
        self.node()
            .shared()
            .origin
            .lock(&self.0.shared)
            .push(pool.clone());
        Ok(())
    }

    /// Sends a message of at most 1 MiB, waiting while the peer has that much unread.
    ///
    /// Messages arrive once and in order, whichever rails fail. They never wait for a transfer; to
    /// follow one, send a [notice](TransferOptions::notice). If the future is dropped, nothing is sent.
    ///
    /// # Errors
    /// The error that has ended the peer, or invalid input if the message is too long.
    pub async fn send(&self, bytes: &[u8]) -> Result<()> {
        self.until(|session, wakeups, me| session.poll_send(bytes, wakeups, me))
            .await
    }

    /// Takes the next message or notice, or gives `None` once either side has closed and everything is
    /// read. Dropping the future loses none.
    ///
    /// # Errors
    /// [`Error::Disconnected`] if the peer is lost, after the messages that had arrived.
    pub async fn receive(&self) -> Result<Option<Message>> {
        self.until(Session::poll_receive).await
    }

    /// Removes the peer. Transfers that have not ended fail, and it can reach no pool any more. Success
    /// means that it has every message and notice that was sent, or has closed first.
    ///
    /// # Errors
    /// [`Error::Disconnected`] if it is lost first. Its access has ended all the same.
    pub async fn close(&self) -> Result<()> {
        self.with(Session::close)?;
        let pools = std::mem::take(&mut *self.node().shared().origin.lock(&self.0.shared));
        drop(pools);
        let closed: Result<()> = self.closed().await;
        // Until now a rail could come back through it, with the last messages.
        let listener = self.node().shared().origin.lock(&self.0.listener).take();
        drop(listener);
        closed
    }

    /// Waits for its end, after which it reaches no pool. It succeeds if one side closed it.
    ///
    /// # Errors
    /// [`Error::Disconnected`], with the cause.
    pub async fn closed(&self) -> Result<()> {
        self.until(Session::poll_ended).await
    }

    /// The rails that have been up at some time.
    pub fn rails(&self) -> Vec<Rail> {
        self.with(|session, _| session.rails()).unwrap_or_default()
    }

    /// Its address in the first handshake.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Its [token](Options::token).
    pub fn token(&self) -> &[u8] {
        &self.0.token
    }

    /// The node that it is on.
    pub fn node(&self) -> &Node {
        &self.0.node
    }

    /// Opens a session on its first rail. `token` is the part that the peer's program gave.
    fn new(
        first: Connection,
        rail: u8,
        (secret, has_dialed): (Secret, bool),
        token: Vec<u8>,
        options: &Options,
    ) -> Self {
        let (node, address) = (first.node().clone(), first.peer_address());
        let settings: SessionSettings = SessionSettings {
            secret,
            has_dialed,
            peer_timeout: options.hello.peer_timeout,
            fence_timeout: options.fence_timeout,
            bytes_in_flight: options.bytes_in_flight,
        };
        let key: SessionKey = node.shared().with(|engine| {
            let key: SessionKey = engine.open_session(settings);
            engine.in_session(key, |session, engine| {
                session.add_rail(rail, first.into_link(), engine)
            });
            key
        });
        Self(Arc::new(Inner {
            node,
            key,
            address,
            token,
            shared: Mutex::default(),
            listener: Mutex::default(),
        }))
    }

    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut Session, &mut Engine) -> R) -> Result<R> {
        self.node().shared().origin.check()?;
        let result: Option<R> =
            (self.node().shared()).with(|engine| engine.in_session(self.0.key, action));
        result.ok_or(Error::Closed)
    }

    async fn until<T>(
        &self,
        attempt: impl FnMut(&mut Session, &mut Wakeups, WaiterKey) -> Poll<Result<T>>,
    ) -> Result<T> {
        self.node().shared().origin.check()?;
        handoff::wait(self.node().shared(), Until(self.0.key, attempt)).await
    }
}

/// A wait that leaves nothing to undo.
struct Until<F>(SessionKey, F);

impl<T, F: FnMut(&mut Session, &mut Wakeups, WaiterKey) -> Poll<Result<T>>> Wait<Engine>
    for Until<F>
{
    type Output = Result<T>;

    fn attempt(&mut self, engine: &mut Engine, me: WaiterKey) -> Poll<Result<T>> {
        let polled = engine.poll_session(self.0, |session, wakeups| (self.1)(session, wakeups, me));
        polled.map(|output| output.unwrap_or(Err(Error::Closed)))
    }
}

fn for_peers(options: &Options) -> Result<Options> {
    if options.token.len() > MAX_PEER_TOKEN {
        return Err(Error::invalid(format_args!(
            "a peer's `token` has at most {MAX_PEER_TOKEN} bytes, not {}",
            options.token.len()
        )));
    }
    let mut allowed: Options = options.clone();
    allowed.queue_pair.allow_tcp_by_default();
    match options.is_raw || options.has_own_domain {
        true => Err(Error::invalid(
            "peers take neither `raw` nor `own_domain`; each pool has a domain of its own already",
        )),
        false => options.check().map(|()| allowed),
    }
}

fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let mut bytes: [u8; BYTES] = [0; BYTES];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::io("get random bytes", std::io::Error::other(cause.to_string())))?;
    Ok(bytes)
}

impl Drop for Inner {
    fn drop(&mut self) {
        (self.node.shared()).on_drop(|engine| _ = engine.in_session(self.key, Session::release));
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.0.address).finish()
    }
}
