//! The handle of a connection to one peer.

use std::cell::{Cell, OnceCell};
use std::fmt;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};

use crate::endpoint::Shared;
use crate::engine::SessionKey;
use crate::{Call, Cause, Method, Payload};

pub(crate) const ENDPOINT_DROPPED: &str = "its endpoint was dropped";

/// What outlasts the connection itself.
pub(crate) struct SessionState {
    pub(crate) endpoint: Weak<Shared>,
    pub(crate) key: SessionKey,
    peer: SocketAddr,
    dialed: bool,
    handles: Cell<usize>,
    ended: OnceCell<Cause>,
}

impl SessionState {
    pub(crate) fn new(
        endpoint: Weak<Shared>,
        key: SessionKey,
        peer: SocketAddr,
        dialed: bool,
    ) -> Self {
        Self {
            endpoint,
            key,
            peer,
            dialed,
            handles: Cell::new(0),
            ended: OnceCell::new(),
        }
    }

    pub(crate) fn end(&self, cause: Cause) {
        self.ended.get_or_init(|| cause);
    }

    /// Why a session that can no longer be found has ended.
    pub(crate) fn cause(&self) -> Cause {
        self.ended
            .get_or_init(|| Cause::Disconnected(ENDPOINT_DROPPED.into()))
            .clone()
    }
}

/// A connection on which both sides can call. Clones share it.
///
/// The side that dialed closes it by dropping its last handle and call.
pub struct Session(Rc<SessionState>);

impl Session {
    #[inline]
    pub(crate) fn new(state: Rc<SessionState>) -> Self {
        state.handles.set(state.handles.get() + 1);
        Self(state)
    }

    /// Calls `method` on the peer. Nothing is sent until the future is polled.
    ///
    /// Any number of calls may be pending; those beyond
    /// [`max_calls`](crate::EndpointBuilder::max_calls) wait their turn.
    #[inline]
    pub fn call(&self, method: Method, request: impl Into<Payload>) -> Call {
        Call::new(self.clone(), method.id(), request.into())
    }

    /// The address that the peer's end of the session was set up from.
    pub fn peer_address(&self) -> SocketAddr {
        self.0.peer
    }

    /// Whether the session has ended, so that every further call fails.
    pub fn is_closed(&self) -> bool {
        self.0.ended.get().is_some()
    }

    #[inline]
    pub(crate) fn state(&self) -> &SessionState {
        &self.0
    }

    #[cold]
    fn close(&self) {
        if let Some(endpoint) = self.0.endpoint.upgrade() {
            endpoint.change(|engine| engine.close_session(self.0.key, "this side closed it"));
        }
    }
}

impl Clone for Session {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl Drop for Session {
    #[inline]
    fn drop(&mut self) {
        self.0.handles.set(self.0.handles.get() - 1);
        if self.0.dialed && self.0.handles.get() == 0 {
            self.close();
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("peer", &self.0.peer)
            .field("closed", &self.is_closed())
            .finish()
    }
}
