//! A connection's handle, its messages and its end.

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use rdma_core::{Device, ProtectionDomain, TransportKind};
use rdma_mempool::Allocator;

use crate::engine::{
    Channel, ChannelKey, Engine, Greeting, Link, Outgoing, Role, Sending, Wakeups,
};
use crate::handoff::{self, Shared, Wait, WaiterKey};
use crate::node::HOLDER;
use crate::{Message, Node, Options, Result};

/// A lane needs a few small buffers, for heartbeats and probes.
const LANE_BUDGET: usize = 8 << 10;

/// One end of a reliable connection. Clones share it, and any number of tasks may use it at once.
///
/// When the last clone is dropped, it [closes](Self::close) in the background. Its
/// [`RemoteMemory`](crate::RemoteMemory) and [`Offer`](crate::Offer)s count as clones.
#[derive(Clone)]
pub struct Connection(Arc<Established>);

/// Names a connection, and does not keep it open.
#[derive(Debug)]
pub(crate) struct ConnectionId(Weak<Established>);

struct Established {
    handle: ChannelHandle,
    peer: Greeting,
    transport: TransportKind,
}

/// Keeps a channel in its engine.
pub(crate) struct ChannelHandle {
    node: Node,
    key: ChannelKey,
    allocator: Allocator,
}

impl ChannelHandle {
    pub(crate) fn new(
        node: &Node,
        device: &Device,
        options: &Options,
        role: Role<'_>,
    ) -> Result<Self> {
        let shared: Allocator = node.allocator_on(device)?;
        let allocator = if options.has_own_domain {
            let (domain, budget): (ProtectionDomain, usize) = match &options.lane {
                Some(lane) => (lane.domain.clone(), LANE_BUDGET),
                None => (ProtectionDomain::new(device)?, shared.budget()),
            };
            Allocator::builder(&domain)
                .budget(budget)
                .build()?
                .held_by(HOLDER)
        } else {
            shared
        };
        Ok(Self {
            key: node
                .shared()
                .with(|engine| engine.create(options, &allocator, role))?,
            node: node.clone(),
            allocator,
        })
    }

    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut Channel, &mut Wakeups) -> R) -> R {
        self.node
            .shared()
            .with(|engine| engine.on(self.key, action))
    }

    pub(crate) fn poll_connected(&self, context: &Context<'_>) -> Poll<Result<Option<Greeting>>> {
        self.with(|channel, wakeups| channel.poll_connected(context.waker(), wakeups))
    }

    /// For a channel that has been opened.
    pub(crate) fn establish(self, peer: Greeting) -> Connection {
        self.node.note_use(self.allocator.domain().device());
        Connection(Arc::new(Established {
            transport: self.with(|channel, _| channel.transport()),
            handle: self,
            peer,
        }))
    }
}

impl Drop for ChannelHandle {
    fn drop(&mut self) {
        self.node
            .shared()
            .on_drop(|engine| engine.release(self.key));
    }
}

impl Connection {
    /// Connects to a [`Listener`](crate::Listener) at `host:port`, on a new default [`Node`].
    ///
    /// # Errors
    /// Those of [`Node::new`] and [`Node::connect`].
    pub async fn connect(address: impl fmt::Display) -> Result<Self> {
        Node::new()?.connect(address).await
    }

    /// Sends one message, waiting while the peer has too much unread.
    ///
    /// It ends once the device has all of the bytes; [`close`](Self::close) tells that they have
    /// arrived. Messages arrive in the order of their futures' first polls, and after the writes
    /// that were first polled before them have landed. If the future is dropped before it ends, the
    /// peer receives nothing of the message.
    ///
    /// # Errors
    /// [`Error::TooLarge`](crate::Error::TooLarge), after which the connection lives on, or the error that
    /// has ended it. The peer then receives nothing of the message.
    pub async fn send(&self, bytes: &[u8]) -> Result<()> {
        self.transmit(Outgoing::Message(None), bytes)
            .await
            .map(drop)
    }

    /// Like [`send`](Self::send), with a value for [`Message::immediate`].
    ///
    /// # Errors
    /// Those of [`send`](Self::send). On iWARP it is unsupported, and the connection goes on.
    pub async fn send_with_immediate(&self, bytes: &[u8], immediate: u32) -> Result<()> {
        self.transmit(Outgoing::Message(Some(immediate)), bytes)
            .await
            .map(drop)
    }

    /// Takes the next message, or gives `None` once the peer has finished or closed and everything
    /// is read. Messages that arrived before a failure come before its error.
    ///
    /// Dropping the future loses no message.
    ///
    /// # Errors
    /// [`Error::Disconnected`](crate::Error::Disconnected) if the connection has failed.
    pub async fn receive(&self) -> Result<Option<Message>> {
        self.until(Channel::poll_message).await
    }

    /// Tells the peer that no more messages follow, once earlier writes have landed. The other
    /// direction, reads and plain writes go on.
    ///
    /// # Errors
    /// The error that has ended the connection. Raw mode refuses it as invalid input.
    pub async fn finish(&self) -> Result<()> {
        self.transmit(Outgoing::Finish, &[]).await.map(drop)
    }

    /// Takes no more work from any clone, and ends the connection once what it has taken is done.
    ///
    /// Success means that the peer has every message that was sent, or has closed first.
    ///
    /// # Errors
    /// [`Error::Disconnected`](crate::Error::Disconnected) if the connection fails first, or the peer takes
    /// nothing for the [`peer_timeout`](Options::peer_timeout). The last messages may then be lost.
    pub async fn close(&self) -> Result<()> {
        self.with(Channel::close);
        self.closed().await
    }

    /// Waits for the end of the connection. It succeeds if one side closed it.
    ///
    /// # Errors
    /// [`Error::Disconnected`](crate::Error::Disconnected), with the cause.
    pub async fn closed(&self) -> Result<()> {
        self.until(Channel::poll_ended).await
    }

    /// Gives buffers for its reads, writes and offers.
    pub fn allocator(&self) -> &Allocator {
        &self.0.handle.allocator
    }

    /// The protection domain in which memory for it must be registered.
    pub fn domain(&self) -> &ProtectionDomain {
        self.allocator().domain()
    }

    /// The node that it is on.
    pub fn node(&self) -> &Node {
        &self.0.handle.node
    }

    /// The peer's address in the handshake. Without one, its GID as an IP address, and port 0.
    pub fn peer_address(&self) -> SocketAddr {
        self.0.peer.address
    }

    /// What carries its traffic.
    pub fn transport(&self) -> TransportKind {
        self.0.transport
    }

    /// The peer's [token](Options::token). In raw mode, rdma_cm pads it with zeros.
    pub fn peer_token(&self) -> &[u8] {
        &self.0.peer.token
    }

    #[inline]
    pub(crate) fn key(&self) -> ChannelKey {
        self.0.handle.key
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared<Engine> {
        self.node().shared()
    }

    pub(crate) fn greeting(&self) -> &Greeting {
        &self.0.peer
    }

    pub(crate) fn into_link(self) -> Link {
        Link {
            key: self.key(),
            _handle: Box::new(self),
        }
    }

    pub(crate) fn id(&self) -> ConnectionId {
        ConnectionId(Arc::downgrade(&self.0))
    }

    pub(crate) fn has(&self, id: &ConnectionId) -> bool {
        Arc::as_ptr(&self.0) == id.0.as_ptr()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut Channel, &mut Wakeups) -> R) -> R {
        self.0.handle.with(action)
    }

    pub(crate) fn on_drop(&self, action: impl FnOnce(&mut Channel, &mut Wakeups)) {
        self.shared()
            .on_drop(|engine| engine.on(self.key(), action));
    }

    #[inline]
    pub(crate) fn until<T>(
        &self,
        attempt: impl FnMut(&mut Channel, &mut Wakeups, WaiterKey) -> Poll<T>,
    ) -> impl Future<Output = T> {
        handoff::wait(self.shared(), Until(self.key(), attempt))
    }

    #[inline]
    fn transmit(&self, what: Outgoing, bytes: &[u8]) -> impl Future<Output = Result<usize>> {
        handoff::wait(self.shared(), Sending::new(self.key(), what, bytes))
    }
}

/// A wait that leaves nothing to undo.
pub(crate) struct Until<F>(pub(crate) ChannelKey, pub(crate) F);

impl<T, F: FnMut(&mut Channel, &mut Wakeups, WaiterKey) -> Poll<T>> Wait<Engine> for Until<F> {
    type Output = T;

    #[inline]
    fn attempt(&mut self, engine: &mut Engine, me: WaiterKey) -> Poll<T> {
        engine.poll_on(self.0, |channel, wakeups| (self.1)(channel, wakeups, me))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("device", self.domain().device())
            .field("peer_address", &self.peer_address())
            .finish()
    }
}
