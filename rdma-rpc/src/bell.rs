//! How one thread ends another's sleep.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rdma_core::{Error, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

/// A descriptor that is readable from a ring until it is silenced.
#[derive(Debug)]
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub(crate) fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .map_err(|errno| Error::io("create an eventfd", errno))
    }

    pub(crate) fn ring(&self) {
        // It fails only if the counter is full, and then the bell is ringing already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn silence(&self) {
        let _was_silent = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Sleeps until it rings, `other` is readable or `deadline` passes, and then silences it.
    pub(crate) fn wait_beside(
        &self,
        other: BorrowedFd<'_>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let mut sources = [
            PollFd::new(self, PollFlags::IN),
            PollFd::new(&other, PollFlags::IN),
        ];
        let timeout = deadline.and_then(|deadline| {
            Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()
        });
        let slept = poll(&mut sources, timeout.as_ref());
        if !sources[0].revents().is_empty() {
            self.silence();
        }
        match slept {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::io("wait for an event", errno)),
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
