//! The future of one call. It holds a ticket, never memory that a device can reach.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rdma_core::drive::deadline_after;

use crate::engine::{CallKey, Outcome};
use crate::method::MethodId;
use crate::{CallError, Payload, Session};

/// A call, made by [`Session::call`].
///
/// Dropping it cancels the call and harms no other: the server drops the handler's future, and
/// the call's memory is reused only after the server has let go of it. When a call ends with the
/// server's answer, its request's buffer is already back in its pool.
#[derive(Debug)]
#[must_use = "a call is sent only when it is polled"]
pub struct Call {
    session: Session,
    method: MethodId,
    request: Payload,
    deadline: Option<Instant>,
    stage: Stage,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    Unstarted,
    Started(CallKey),
    Finished,
}

impl Call {
    #[inline]
    pub(crate) fn new(session: Session, method: MethodId, request: Payload) -> Self {
        Self {
            session,
            method,
            request,
            deadline: None,
            stage: Stage::Unstarted,
        }
    }

    /// Gives the call up after `timeout` from now. By default it waits as long as the peer lives.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        let deadline = deadline_after(timeout);
        self.deadline = Some(deadline);
        if let (Stage::Started(key), Some(endpoint)) =
            (self.stage, self.session.state().endpoint.upgrade())
        {
            endpoint.change(|engine| engine.set_deadline(key, deadline));
        }
        self
    }

    #[inline]
    fn start(&mut self, context: &Context<'_>) -> Poll<Outcome> {
        let state = self.session.state();
        let started = state.endpoint.upgrade().and_then(|endpoint| {
            let waker = context.waker().clone();
            endpoint.change(|engine| {
                engine.start_call(
                    state.key,
                    self.method,
                    &mut self.request,
                    self.deadline,
                    waker,
                )
            })
        });
        match started.unwrap_or_else(|| Err(state.cause())) {
            Ok(key) => {
                self.stage = Stage::Started(key);
                Poll::Pending
            }
            Err(cause) => Poll::Ready(Err(CallError::NotSent(cause))),
        }
    }

    #[inline]
    fn check(&self, key: CallKey, context: &Context<'_>) -> Poll<Outcome> {
        let state = self.session.state();
        let Some(endpoint) = state.endpoint.upgrade() else {
            return Poll::Ready(Err(CallError::OutcomeUnknown(state.cause())));
        };
        let mut replaced = None;
        endpoint
            .engine
            .borrow_mut()
            .poll_call(key, context.waker(), &mut replaced)
    }
}

impl Future for Call {
    type Output = Result<Payload, CallError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let polled = match self.stage {
            Stage::Unstarted => self.start(context),
            Stage::Started(key) => self.check(key, context),
            Stage::Finished => return Poll::Pending,
        };
        if polled.is_ready() {
            self.stage = Stage::Finished;
            self.request.release();
        }
        polled
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if let Stage::Started(key) = self.stage
            && let Some(endpoint) = self.session.state().endpoint.upgrade()
        {
            endpoint.change(|engine| engine.abandon_call(key));
        }
    }
}
