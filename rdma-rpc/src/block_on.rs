//! Runs one future and an endpoint on the calling thread.

use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use rdma_core::drive::{Drive, Pacer, Turn};
use rdma_core::{Error, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

/// Kept between calls of `block_on`, which then cost no system call or allocation.
pub(crate) struct Blocker {
    signal: Arc<Signal>,
    waker: Waker,
}

/// Each side sets its flag and then reads the other's, so a wake is seen or rings the bell.
struct Signal {
    woken: AtomicBool,
    sleeping: AtomicBool,
    bell: OwnedFd,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.woken.swap(true, Ordering::SeqCst) && self.sleeping.load(Ordering::SeqCst) {
            // It fails only if the counter is full, and then the bell is ringing already.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }
}

impl Blocker {
    pub(crate) fn new() -> Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|errno| Error::io("create an eventfd", errno))?;
        let signal = Arc::new(Signal {
            woken: false.into(),
            sleeping: false.into(),
            bell,
        });
        Ok(Self {
            waker: signal.clone().into(),
            signal,
        })
    }

    pub(crate) fn run<F: Future>(&self, target: &impl Drive, future: F) -> Result<F::Output> {
        let mut future = pin!(future);
        let mut pacer = Pacer::default();
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&self.waker))
            {
                return Ok(output);
            }
            // At least one turn between polls, so that a future that yields starves nothing.
            loop {
                if let Turn::Sleep(deadline) = pacer.turn(target, &self.waker)? {
                    self.sleep(target, deadline)?;
                }
                if self.signal.woken.load(Ordering::Relaxed)
                    && self.signal.woken.swap(false, Ordering::SeqCst)
                {
                    break;
                }
            }
        }
    }

    fn sleep(&self, target: &impl Drive, deadline: Option<Instant>) -> Result<()> {
        let Signal {
            woken,
            sleeping,
            bell,
        } = &*self.signal;
        let descriptor = target.descriptor();
        let mut sources = [
            PollFd::new(bell, PollFlags::IN),
            PollFd::new(&descriptor, PollFlags::IN),
        ];
        let timeout = deadline.and_then(|deadline| {
            Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()
        });
        sleeping.store(true, Ordering::SeqCst);
        let slept = if woken.load(Ordering::SeqCst) {
            Ok(0)
        } else {
            poll(&mut sources, timeout.as_ref())
        };
        sleeping.store(false, Ordering::SeqCst);
        if !sources[0].revents().is_empty() {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
        match slept {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::io("wait for the endpoint", errno)),
        }
    }
}
