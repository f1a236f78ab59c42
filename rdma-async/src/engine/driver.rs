//! The background task that polls for parked futures, and answers peers while the program is busy.

use std::cell::Cell;
use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use rdma_core::conn::{self, Descriptor};
use rdma_core::drive::{Drive, Spin};

use super::Engine;
use crate::driver::{Reactor, drive_until};
use crate::handoff::{Machine, Shared};
use crate::{Result, Runtime};

/// Giving way costs as much as several messages, so turns that have work follow each other first.
const TURNS_PER_BATCH: u32 = 3;

/// Dropping it, as a runtime does when it shuts down, ends every connection.
pub(crate) struct Driver {
    shared: Arc<Shared<Engine>>,
    descriptor: Descriptor,
    /// The tasks that it wakes when it gives way, as it does after any work.
    woken: Cell<Vec<Waker>>,
    /// How many more turns must look at the sockets: the one before a sleep, and the one after.
    thorough_turns: Cell<u8>,
    /// As of the last turn.
    is_awaited: Cell<bool>,
    deadline: Cell<Option<Instant>>,
}

impl Driver {
    pub(crate) fn spawn(shared: Arc<Shared<Engine>>, runtime: &Runtime) -> Result<()> {
        let driver = Self {
            descriptor: shared.with(|engine| engine.wakeups.poller.descriptor()),
            shared: shared.clone(),
            woken: Cell::default(),
            thorough_turns: Cell::new(0),
            is_awaited: Cell::new(false),
            deadline: Cell::new(None),
        };
        let mut sleeper = runtime.watch(&driver.descriptor)?;
        runtime.spawn(async move {
            let end = poll_fn(|_| match shared.with(|engine| engine.is_spent()) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            });
            if let Err(error) = drive_until(&mut *sleeper.0, driver, end, Self::give_way).await {
                rdma_core::report!(error, %error, "a node's driver has failed");
            }
        })
    }

    fn give_way(&self, reactor: &(dyn Reactor + 'static), context: &mut Context<'_>) {
        let mut woken = self.woken.take();
        reactor.give_way_to(&mut woken, context);
        conn::shrink(&mut woken);
        self.woken.set(woken);
    }
}

impl Drive for Driver {
    fn progress(&self) -> rdma_core::Result<bool> {
        Ok(self.shared.with(|engine| {
            let thorough = self.thorough_turns.get();
            self.thorough_turns.set(thorough.saturating_sub(1));
            if thorough > 0 {
                engine.wakeups.poller.look_again();
            }
            let worked = engine.turn() | engine.is_spent();
            if worked {
                (1..TURNS_PER_BATCH).all(|_| engine.turn());
                let mut woken = self.woken.take();
                engine.waiters().take_woken(&mut woken);
                self.woken.set(woken);
            }
            self.is_awaited
                .set(engine.waiters().are_worth_spinning_for());
            worked
        }))
    }

    fn arm(&self, waker: &Waker) -> rdma_core::Result<()> {
        self.thorough_turns.set(2);
        self.shared.with(|engine| {
            let wakeups = &mut engine.wakeups;
            if wakeups.waiters.take_burst_end() {
                wakeups.poller.request_trim();
            }
            // An earlier timer that is set after this wakes `waker`.
            wakeups.driver_deadline = wakeups.poller.next_deadline();
            let doze = wakeups.waiters.rest_driver(waker, conn::now());
            let deadline = doze.into_iter().chain(wakeups.driver_deadline).min();
            self.deadline.set(deadline);
            let armed = (engine.queues.clear_events())
                .and_then(|()| doze.map_or_else(|| engine.queues.arm(), |_| Ok(())));
            match armed {
                Err(error) if engine.go_on_without_a_device(&error) => {
                    // The other queues have yet to be armed.
                    engine.wakeups.waiters.wake_driver();
                    Ok(())
                }
                armed => armed,
            }
        })
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.deadline.get()
    }

    fn spin(&self) -> Spin {
        match self.is_awaited.get() {
            true => self.shared.spin,
            false => Spin::NEVER,
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.shared.on_drop(|engine| {
            for task in self.woken.take() {
                engine.waiters().wake_task(Some(task));
            }
            engine.shut_down();
        });
    }
}
