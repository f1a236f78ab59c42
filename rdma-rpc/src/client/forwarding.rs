//! Makes other threads' calls on the session's own.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use async_channel::Receiver;
use futures_channel::oneshot;
use futures_util::StreamExt;

use crate::call::Draft;
use crate::protocol::Outcome;
use crate::{Call, CallError, Cause, Session};

pub(super) struct Errand {
    pub(super) draft: Draft,
    /// Dropping its other end cancels the call.
    pub(super) outcome: oneshot::Sender<Outcome>,
}

pub(super) struct Errands {
    session: Session,
    queue: Receiver<Errand>,
}

pub(super) fn endpoint_stopped() -> Cause {
    Cause::Disconnected("its endpoint has stopped".into())
}

impl Errands {
    pub(super) fn new(session: Session, queue: Receiver<Errand>) -> Self {
        Self { session, queue }
    }

    /// Ends after the last client and the last call.
    pub(super) async fn run(self) {
        let errands = pin!(self.queue.clone());
        errands
            .for_each_concurrent(None, |errand| self.make(errand))
            .await;
    }

    async fn make(&self, Errand { draft, mut outcome }: Errand) {
        let mut call = Call::<()>::new(self.session.clone(), draft);
        let ended = poll_fn(|context| match outcome.poll_canceled(context) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending => call.poll_outcome(context.waker()).map(Some),
        });
        if let Some(ended) = ended.await {
            drop(outcome.send(ended));
        }
    }
}

impl Drop for Errands {
    /// The queue would otherwise keep its errands for as long as a client lives.
    fn drop(&mut self) {
        self.queue.close();
        while let Ok(errand) = self.queue.try_recv() {
            let unsent = CallError::NotSent(endpoint_stopped());
            drop(errand.outcome.send(Err(unsent)));
        }
    }
}
