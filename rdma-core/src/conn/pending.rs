//! Work that another thread does for an engine, such as a copy on a GPU.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use crate::{Error, Result};

/// The engine's side. Dropping it is a fence: the work is withdrawn, or else waited for.
#[derive(Debug)]
pub struct Pending(Arc<Progress>);

/// The worker's side. Dropping it fails the work, unless that has ended.
#[derive(Debug)]
pub struct Task(Arc<Progress>);

#[derive(Debug)]
struct Progress {
    state: Mutex<State>,
    ended: Condvar,
    waker: Waker,
}

#[derive(Debug, PartialEq)]
enum State {
    Queued,
    Running,
    Withdrawn,
    Ended(Result<(), String>),
}

impl Progress {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pending {
    /// `waker` is woken at the end.
    pub fn new(waker: Waker) -> (Self, Task) {
        let progress: Arc<Progress> = Arc::new(Progress {
            state: Mutex::new(State::Queued),
            ended: Condvar::new(),
            waker,
        });
        (Self(progress.clone()), Task(progress))
    }

    /// `None` until it has ended.
    pub fn outcome(&self) -> Option<Result<()>> {
        match &*self.0.lock() {
            State::Ended(outcome) => Some(
                outcome
                    .clone()
                    .map_err(|reason| Error::io("use the GPU", std::io::Error::other(reason))),
            ),
            _ => None,
        }
    }
}

impl Task {
    /// Whether it has not been withdrawn.
    pub fn is_wanted(&self) -> bool {
        *self.0.lock() != State::Withdrawn
    }

    /// The same, and if so it cannot be any more.
    pub fn begin(&self) -> bool {
        let mut state = self.0.lock();
        let is_wanted: bool = *state == State::Queued;
        if is_wanted {
            *state = State::Running;
        }
        is_wanted
    }

    /// Only the first outcome counts.
    pub fn end(&self, outcome: Result<(), String>) {
        let mut state = self.0.lock();
        if matches!(*state, State::Queued | State::Running) {
            *state = State::Ended(outcome);
            drop(state);
            self.0.ended.notify_all();
            self.0.waker.wake_by_ref();
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let state = (self.0.ended).wait_while(self.0.lock(), |state| *state == State::Running);
        *state.unwrap_or_else(PoisonError::into_inner) = State::Withdrawn;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.end(Err("its thread has ended".into()));
    }
}
