//! The accepting side.

mod acceptor;

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use rdma_core::conn::{Acceptor, Listening};
use rdma_core::drive::deadline_after;
use slotmap::DefaultKey;

pub(crate) use acceptor::Host;
use acceptor::{AcceptTask, Backlog};

use crate::{Connection, Error, Node, Options, Result};

/// Accepts [`Connection`]s. Clones share it, and dropping the last frees its address.
///
/// Like a TCP listener, it lets peers connect before `accept` is called. A peer that is silent,
/// speaks another protocol or cannot be served is turned away, and delays no other.
#[derive(Clone)]
pub struct Listener(Arc<Inner>);

struct Inner {
    backlog: Arc<Backlog>,
    address: SocketAddr,
    node: Node,
}

impl Node {
    /// Listens on `host:port`, with the default options. Port 0 picks a free one.
    ///
    /// # Errors
    /// [`Error::Core`] if the name has no address, or none of its addresses can be bound.
    pub async fn listen(&self, address: impl fmt::Display) -> Result<Listener> {
        self.listen_with(address, &Options::default()).await
    }

    /// Like [`listen`](Self::listen), with options for each connection.
    ///
    /// # Errors
    /// Those of [`listen`](Self::listen), and invalid input if an option is out of range.
    pub async fn listen_with(
        &self,
        address: impl fmt::Display,
        options: &Options,
    ) -> Result<Listener> {
        self.serve(self.bind(address, options).await?, options, None)
    }

    pub(crate) async fn bind(
        &self,
        address: impl fmt::Display,
        options: &Options,
    ) -> Result<Acceptor> {
        options.check()?;
        let deadline = deadline_after(options.connect_timeout);
        let address = address.to_string();
        let addresses = (self.runtime().resolve(&address, deadline, options.retries)).await?;
        let handshake = options.handshake.on(self.start().0);
        Ok(Acceptor::bind(&addresses[..], handshake)?)
    }

    pub(crate) fn serve(
        &self,
        source: Acceptor,
        options: &Options,
        host: Option<Box<dyn Host>>,
    ) -> Result<Listener> {
        let (address, backlog) = (source.local_address(), Arc::<Backlog>::default());
        let (home, freedom) = self.start();
        let device = (self.shared()).with(|it| it.rails().device_at(home, freedom, address.ip()));
        if let Some(device) = device {
            self.allocator_on(&device)?;
            self.note_use(&device);
        }
        let task = AcceptTask {
            host,
            listening: Listening {
                ip: address.ip(),
                serves_all: options.serves_all_devices,
            },
            confirming: Vec::new(),
            node: self.clone(),
            options: options.clone(),
            backlog: backlog.clone(),
            sleeper: self.runtime().watch(&source)?,
        };
        backlog.lock().source = Some(source);
        self.runtime().spawn(task.run())?;
        let node = self.clone();
        Ok(Listener(Arc::new(Inner {
            backlog,
            address,
            node,
        })))
    }
}

impl Listener {
    /// Listens on `host:port`, on a new default [`Node`]. Port 0 picks a free one.
    ///
    /// # Errors
    /// Those of [`Node::new`] and [`Node::listen`].
    pub async fn bind(address: impl fmt::Display) -> Result<Self> {
        Node::new()?.listen(address).await
    }

    /// Takes the next connection, which can carry traffic both ways. Dropping the future loses none.
    ///
    /// # Errors
    /// Only if the listener itself has failed, or its runtime has shut down. A peer that cannot be served
    /// is told why, and logged as a warning.
    pub async fn accept(&self) -> Result<Connection> {
        self.0.node.shared().origin.check()?;
        let mut caller = Caller(&self.0.backlog, None);
        poll_fn(|context| self.poll_accept(context, &mut caller.1)).await
    }

    /// The address that it listens on.
    pub fn local_address(&self) -> SocketAddr {
        self.0.address
    }

    /// The node that its connections are on.
    pub fn node(&self) -> &Node {
        &self.0.node
    }

    fn poll_accept(
        &self,
        context: &mut Context<'_>,
        place: &mut Option<DefaultKey>,
    ) -> Poll<Result<Connection>> {
        let mut state = self.0.backlog.lock();
        if let Some(accepted) = state.connections.pop_front() {
            let task = state.task.take();
            drop(state);
            task.into_iter().for_each(Waker::wake);
            return Poll::Ready(accepted);
        }
        if state.source.is_none() {
            let stopped = || {
                Error::Disconnected("the listener has failed, or its runtime has shut down".into())
            };
            return Poll::Ready(Err(state.failure.take().unwrap_or_else(stopped)));
        }
        let waker = context.waker().clone();
        let old = match place.and_then(|key| state.callers.get_mut(key)) {
            Some(stored) => Some(std::mem::replace(stored, waker)),
            None => {
                *place = Some(state.callers.insert(waker));
                None
            }
        };
        drop((state, old));
        Poll::Pending
    }
}

/// A call of `accept`, and where its waker is.
struct Caller<'a>(&'a Backlog, Option<DefaultKey>);

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        drop(self.1.and_then(|key| self.0.lock().callers.remove(key)));
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.node.shared().origin.is_inherited() {
            return;
        }
        let mut state = std::mem::take(&mut *self.backlog.lock());
        state.task.take().into_iter().for_each(Waker::wake);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.0.address).finish()
    }
}
