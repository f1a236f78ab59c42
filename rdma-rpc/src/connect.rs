//! The future of a session that is being opened.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rdma_core::{Error, Result};

use crate::Session;
use crate::agenda::{Agenda, Order};
use crate::protocol::Introduction;
use crate::session::SessionState;

/// All that it takes to dial a session, and to dial it again.
pub(crate) struct Target {
    /// Never empty.
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) introduction: Introduction,
    pub(crate) timeout: Duration,
    pub(crate) reconnects: bool,
}

/// A connection attempt, made by [`Endpoint::connect`](crate::Endpoint::connect).
///
/// It starts when it is first polled, so give it its settings before that. It tries again until its
/// time-out while nobody listens. Dropping it gives the attempt up.
#[must_use = "nothing is dialed until it is polled"]
pub struct Connect {
    agenda: Rc<Agenda>,
    /// `None` once it has started.
    target: Option<Result<Target>>,
    /// `None` again once it has resolved.
    session: Option<Session>,
}

impl Connect {
    pub(crate) fn new(agenda: Rc<Agenda>, address: impl ToSocketAddrs, timeout: Duration) -> Self {
        let target = match address.to_socket_addrs().map(Vec::from_iter) {
            Ok(addresses) if addresses.is_empty() => {
                Err(Error::InvalidInput("the peer's name has no address".into()))
            }
            Ok(addresses) => Ok(Target {
                addresses,
                introduction: Introduction::default(),
                timeout,
                reconnects: false,
            }),
            Err(cause) => Err(Error::io("resolve the peer's address", cause)),
        };
        Self {
            agenda,
            target: Some(target),
            session: None,
        }
    }

    /// How long to try, instead of the endpoint's
    /// [`connect_timeout`](crate::EndpointBuilder::connect_timeout).
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|target| target.timeout = timeout)
    }

    /// Up to 768 bytes for the server's [accept hook](crate::EndpointBuilder::accept_if) and handlers
    /// to see. They are not encrypted.
    pub fn token(self, token: impl Into<Vec<u8>>) -> Self {
        self.with(|target| target.introduction.token = token.into())
    }

    /// Asks for the endpoint of this [name](crate::EndpointBuilder::name). By default a shared
    /// [`Listener`](crate::Listener) picks the one with the fewest sessions.
    pub fn endpoint(self, name: impl Into<String>) -> Self {
        self.with(|target| target.introduction.name = name.into())
    }

    /// Has the first call after the session's end dial again, and wait for that. The calls that
    /// were in progress still fail, and none is ever sent twice.
    pub fn reconnecting(self) -> Self {
        self.with(|target| target.reconnects = true)
    }

    fn with(mut self, change: impl FnOnce(&mut Target)) -> Self {
        if let Some(Ok(target)) = &mut self.target {
            change(target);
        }
        self
    }

    fn start(&self, target: Target) -> Result<Session> {
        target.introduction.check().map_err(Error::InvalidInput)?;
        let state = Rc::new(SessionState::dialed(self.agenda.clone(), target));
        self.agenda
            .order(Order::Dial(state.clone()))
            .map_err(|reason| SessionState::never_opened(&reason))?;
        Ok(Session::new(state))
    }
}

impl Future for Connect {
    type Output = Result<Session>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(target) = self.target.take() {
            self.session = Some(self.start(target?)?);
        }
        let Some(session) = &self.session else {
            return Poll::Pending;
        };
        let opened = ready!(session.state().poll_opened(context.waker()));
        let session = self.session.take();
        session.map_or(Poll::Pending, |session| {
            Poll::Ready(opened.map(|()| session))
        })
    }
}

impl fmt::Debug for Connect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connect")
            .field("session", &self.session)
            .finish_non_exhaustive()
    }
}
