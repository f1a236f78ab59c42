//! The loop that every runtime shares.

use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Instant;

use rdma_core::drive::{Drive, Pacer, Turn};
use rdma_core::{Error, Result};

/// What one poll of the task may spend before it yields: about ten microseconds of idle turns.
const BUDGET: u32 = 256;
const IDLE_TURN_COST: u32 = 1;
const BUSY_TURN_COST: u32 = 4;

/// A runtime's way to sleep on a descriptor and a timer.
pub(crate) trait Reactor: Sized {
    fn register(descriptor: OwnedFd) -> io::Result<Self>;

    /// Ready if the descriptor may have become readable since this was last ready.
    fn poll_readable(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>>;

    fn poll_deadline(&mut self, context: &mut Context<'_>, deadline: Instant) -> Poll<()>;
}

/// Work can only have woken other tasks, so this yields to them after each turn that had some.
pub(crate) async fn drive<R: Reactor>(target: impl Drive) -> Error {
    let Err(error) = run::<R, _>(target, pending::<Infallible>(), BUDGET).await;
    error
}

pub(crate) async fn run_until<R: Reactor, F: Future>(
    target: impl Drive,
    future: F,
) -> Result<F::Output> {
    run::<R, F>(target, future, BUSY_TURN_COST).await
}

async fn run<R: Reactor, F: Future>(
    target: impl Drive,
    future: F,
    busy_turn_cost: u32,
) -> Result<F::Output> {
    let failure = |cause| Error::io("wait in the runtime's reactor", cause);
    // A copy, because a reactor takes each descriptor once, and may outlive the target.
    let mut reactor = target
        .descriptor()
        .try_clone_to_owned()
        .and_then(R::register)
        .map_err(failure)?;
    let mut future = pin!(future);
    let mut pacer = Pacer::default();
    poll_fn(move |context| {
        let (mut spent, mut may_be_woken) = (0, true);
        loop {
            if may_be_woken && let Poll::Ready(output) = future.as_mut().poll(context) {
                return Poll::Ready(Ok(output));
            }
            if spent >= BUDGET {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            let turn = pacer.turn(&target, context.waker())?;
            may_be_woken = turn == Turn::Worked;
            spent += if may_be_woken {
                busy_turn_cost
            } else {
                IDLE_TURN_COST
            };
            // Readiness is used up before the next turn, so an event after that turn is a new one.
            if let Turn::Sleep(deadline) = turn
                && reactor
                    .poll_readable(context)
                    .map_err(failure)?
                    .is_pending()
                && deadline
                    .is_none_or(|deadline| reactor.poll_deadline(context, deadline).is_pending())
            {
                return Poll::Pending;
            }
        }
    })
    .await
}
