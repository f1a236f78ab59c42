//! The future of a session that is being opened.

use std::io;
use std::pin::Pin;
use std::rc::Weak;
use std::task::{Context, Poll, ready};

use rdma_core::{Error, Result};

use crate::Session;
use crate::endpoint::Shared;
use crate::engine::SessionKey;
use crate::session::ENDPOINT_DROPPED;

/// A connection attempt, made by [`Endpoint::connect`](crate::Endpoint::connect). Dropping it
/// gives the attempt up.
#[derive(Debug)]
#[must_use = "dropping it gives the attempt up"]
pub struct Connect {
    endpoint: Weak<Shared>,
    /// `None` once it has resolved.
    dial: Option<Result<SessionKey>>,
}

impl Connect {
    pub(crate) fn new(endpoint: Weak<Shared>, dial: Result<SessionKey>) -> Self {
        Self {
            endpoint,
            dial: Some(dial),
        }
    }
}

impl Future for Connect {
    type Output = Result<Session>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(dial) = self.dial.take() else {
            return Poll::Pending;
        };
        let key = dial?;
        let endpoint = self
            .endpoint
            .upgrade()
            .ok_or_else(|| Error::io("open the session", io::Error::other(ENDPOINT_DROPPED)))?;
        let mut waker = Some(context.waker().clone());
        let polled = endpoint.engine.borrow_mut().poll_dial(key, &mut waker);
        if polled.is_pending() {
            self.dial = Some(Ok(key));
        }
        Poll::Ready(ready!(polled).map(Session::new))
    }
}

impl Drop for Connect {
    fn drop(&mut self) {
        if let (Some(Ok(key)), Some(endpoint)) = (&self.dial, self.endpoint.upgrade()) {
            endpoint.change(|engine| engine.abandon_dial(*key));
        }
    }
}
