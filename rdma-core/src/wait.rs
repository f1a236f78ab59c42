//! Blocking on a descriptor.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::{Error, Result};

/// The moment `timeout` from now. A time-out too long to represent is cut to about a century.
///
/// The other crates of rdma-kit share it; programs do not need it.
pub fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(100 * 365 * 86_400))
}

/// Sleeps until `descriptor` is readable or `deadline` passes. It may also return early.
pub(crate) fn until_readable(descriptor: impl AsFd, deadline: Instant) -> Result<()> {
    let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
    match poll(
        &mut [PollFd::new(&descriptor, PollFlags::IN)],
        timeout.as_ref(),
    ) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(Error::io("wait on a descriptor", errno)),
    }
}

/// A failure to find out counts as yes, so that the caller meets it in its own next step.
pub(crate) fn is_readable(descriptor: impl AsFd) -> bool {
    let mut descriptors = [PollFd::new(&descriptor, PollFlags::IN)];
    poll(&mut descriptors, Some(&Timespec::default())) != Ok(0)
}

/// For a value whose `Drop` may block. If no thread can be started, it is dropped here.
pub(crate) fn drop_elsewhere(value: impl Send + 'static) {
    let _detached = crate::fork::spawn("rdma-closing", || drop(value));
}
