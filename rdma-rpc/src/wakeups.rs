//! How a handler's task, from any thread, gets the endpoint to poll it again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Wake, Waker};

use atomic_waker::AtomicWaker;

/// A task's place in the handlers' table.
pub(crate) type TaskId = usize;

#[derive(Default)]
pub(crate) struct Wakeups {
    /// The loop that drives the endpoint, while it sleeps.
    pub(crate) driver: AtomicWaker,
    /// Lets a turn skip the lock.
    any_ready: AtomicBool,
    ready: Mutex<Vec<TaskId>>,
}

impl Wakeups {
    #[inline]
    pub(crate) fn any_ready(&self) -> bool {
        self.any_ready.load(Ordering::Acquire)
    }

    /// Swaps the woken tasks into `empty`.
    pub(crate) fn take_ready(&self, empty: &mut Vec<TaskId>) {
        let mut ready = self.ready.lock().unwrap_or_else(PoisonError::into_inner);
        self.any_ready.store(false, Ordering::Relaxed);
        std::mem::swap(&mut *ready, empty);
    }
}

pub(crate) struct TaskWaker {
    task: TaskId,
    queued: AtomicBool,
    wakeups: Arc<Wakeups>,
}

impl TaskWaker {
    pub(crate) fn new(task: TaskId, wakeups: Arc<Wakeups>) -> (Arc<Self>, Waker) {
        let state = Arc::new(Self {
            task,
            queued: false.into(),
            wakeups,
        });
        (state.clone(), state.into())
    }

    /// Call it before polling the task. The swap acquires what earlier wakers wrote.
    pub(crate) fn dequeued(&self) {
        self.queued.swap(false, Ordering::AcqRel);
    }
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.queued.swap(true, Ordering::AcqRel) {
            return;
        }
        let mut ready = self
            .wakeups
            .ready
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        ready.push(self.task);
        self.wakeups.any_ready.store(true, Ordering::Release);
        drop(ready);
        self.wakeups.driver.wake();
    }
}
