//! The locked-memory limit.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

pub(super) fn locked_memory_limit() -> usize {
    let limit = getrlimit(Resource::Memlock).current;
    limit
        .and_then(|limit| usize::try_from(limit).ok())
        .unwrap_or(usize::MAX)
}

/// Whether registering `len` bytes has any chance.
pub(super) fn may_lock(len: usize) -> bool {
    len <= locked_memory_limit()
        || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
}
