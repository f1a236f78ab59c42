//! The handle of a connection to one peer.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::{fmt, io};

use event_listener::Event;
use rdma_core::{Error, Result};

use crate::agenda::{Agenda, Order};
use crate::call::Draft;
use crate::connect::Target;
use crate::engine::ChannelKey;
use crate::protocol::{Hello, Protocol};
use crate::{Argument, Call, Cause, Client, Method, ReplyBody};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Opening,
    Open,
    Closed,
}

/// What handles, futures and the engine share. It outlasts its connections.
pub(crate) struct SessionState {
    /// Never borrowed while the user's code runs.
    pub(crate) protocol: RefCell<Protocol>,
    pub(crate) agenda: Rc<Agenda>,
    pub(crate) key: Cell<ChannelKey>,
    listed: Cell<bool>,
    handles: Cell<usize>,
    status: Cell<Status>,
    /// Waits for it to leave `Opening`.
    opener: Cell<Option<Waker>>,
    ended: Event,
    /// Why it could not be opened.
    failure: Cell<Option<Error>>,
    peer: Cell<SocketAddr>,
    token: Vec<u8>,
    /// Where it is dialed, if this side does that.
    target: Option<Target>,
    /// Whether it may be dialed, now or again.
    wanted: Cell<bool>,
}

impl SessionState {
    pub(crate) fn accepted(agenda: Rc<Agenda>, peer: SocketAddr, token: Vec<u8>) -> Self {
        Self {
            protocol: RefCell::default(),
            agenda,
            key: Cell::default(),
            listed: Cell::new(false),
            handles: Cell::new(0),
            status: Cell::new(Status::Opening),
            opener: Cell::new(None),
            ended: Event::new(),
            failure: Cell::new(None),
            peer: Cell::new(peer),
            token,
            target: None,
            wanted: Cell::new(false),
        }
    }

    pub(crate) fn dialed(agenda: Rc<Agenda>, target: Target) -> Self {
        let (peer, token) = (target.addresses[0], target.introduction.token.clone());
        Self {
            target: Some(target),
            wanted: Cell::new(true),
            ..Self::accepted(agenda, peer, token)
        }
    }

    pub(crate) fn never_opened(reason: &str) -> Error {
        Error::io("open the session", io::Error::other(reason))
    }

    /// Has the next turn visit it. Call it after every change to the protocol.
    #[inline]
    pub(crate) fn mark_busy(&self) {
        if !self.listed.replace(true) {
            self.agenda.list(self.key.get());
        }
        self.agenda.rouse_driver();
    }

    /// Ends a visit.
    #[inline]
    pub(crate) fn stay_busy(&self, stays: bool) {
        self.listed.set(stays);
        if stays {
            self.agenda.list(self.key.get());
        }
    }

    pub(crate) fn wanted_target(&self) -> Option<&Target> {
        self.target.as_ref().filter(|_| self.wanted.get())
    }

    /// Dials again if it is closed and meant to. Calls then wait for the new connection.
    pub(crate) fn revive(self: &Rc<Self>) {
        if self.status.get() == Status::Closed
            && self.wanted_target().is_some_and(|target| target.reconnects)
            && self.agenda.order(Order::Dial(self.clone())).is_ok()
        {
            self.status.set(Status::Opening);
            self.protocol.borrow_mut().expect_reopening();
        }
    }

    pub(crate) fn attach(&self, key: ChannelKey) {
        self.key.set(key);
        self.stay_busy(true);
    }

    pub(crate) fn open(&self, at: SocketAddr, local: &Hello, peer: &Hello, woken: &mut Vec<Waker>) {
        self.protocol.borrow_mut().open(local, peer);
        self.peer.set(at);
        self.status.set(Status::Open);
        woken.extend(self.opener.take());
        self.mark_busy();
    }

    pub(crate) fn keep_failure(&self, error: Error) {
        self.failure.set(Some(error));
    }

    pub(crate) fn end(&self, reason: &Arc<str>, woken: &mut Vec<Waker>) {
        let mut protocol = self.protocol.borrow_mut();
        protocol.close(Cause::Disconnected(reason.clone()));
        woken.append(&mut protocol.woken);
        drop(protocol);
        if self.status.replace(Status::Closed) == Status::Opening {
            let failure = self.failure.take();
            self.keep_failure(failure.unwrap_or_else(|| Self::never_opened(reason)));
        }
        woken.extend(self.opener.take());
        self.ended.notify(usize::MAX);
    }

    pub(crate) fn poll_opened(&self, waker: &Waker) -> Poll<Result<()>> {
        if self.status.get() == Status::Opening {
            self.opener.set(Some(waker.clone()));
            return Poll::Pending;
        }
        Poll::Ready(self.failure.take().map_or(Ok(()), Err))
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
    #[inline(always)]
    pub fn call<Q, R: ReplyBody>(
        &self,
        method: Method<Q, R>,
        request: impl Argument<Q>,
    ) -> Call<R> {
        Call::new(
            self.clone(),
            Draft::new(method.id(), request.encode_argument()),
        )
    }

    /// A handle through which other threads can call on this session, while its endpoint is driven.
    pub fn client(&self) -> Client {
        Client::sharing(self)
    }

    /// The address that the peer's end of the session was set up from.
    pub fn peer_address(&self) -> SocketAddr {
        self.0.peer.get()
    }

    /// The [token](crate::Connect::token) that it was dialed with.
    pub fn token(&self) -> &[u8] {
        &self.0.token
    }

    /// Whether it has ended. Every further call fails, unless it is
    /// [reconnecting](crate::Connect::reconnecting).
    pub fn is_closed(&self) -> bool {
        self.0.status.get() == Status::Closed
    }

    /// Waits until it [has ended](Self::is_closed).
    pub async fn closed(&self) {
        if !self.is_closed() {
            self.0.ended.listen().await;
        }
    }

    /// Ends it for good at the endpoint's next turn, which fails the calls in progress.
    #[cold]
    pub fn close(&self) {
        self.0.wanted.set(false);
        let _already_stopped = self.0.agenda.order(Order::Close(self.0.clone()));
    }

    #[inline]
    pub(crate) fn state(&self) -> &Rc<SessionState> {
        &self.0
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
        if self.0.handles.get() == 0 && self.0.wanted.get() {
            self.close();
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("peer", &self.peer_address())
            .field("status", &self.0.status.get())
            .finish()
    }
}
