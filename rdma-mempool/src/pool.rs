//! The pool of equal buffers.

use std::fmt;
use std::sync::Arc;

use rdma_core::{Buffer, ProtectionDomain};

use crate::depot::Depot;
use crate::{Error, thread_cache};

/// The depot is allocated whole, so its size must be sane.
const MAX_BUFFERS: usize = 1 << 24;

/// Up to a fixed number of registered buffers of one size. Clones share them.
///
/// Memory is registered as it is first needed, and released when the pool and its buffers are
/// gone. Taking and returning on one thread uses no lock and no atomic read-modify-write. Buffers
/// that an idle or finished thread has cached are reclaimed before the pool counts as exhausted.
#[derive(Clone)]
pub struct Pool(Arc<Depot>);

impl Pool {
    /// Creates a pool that never registers more than `max_buffers` buffers.
    pub fn new(
        domain: &ProtectionDomain,
        buffer_size: usize,
        max_buffers: usize,
    ) -> Result<Self, Error> {
        if buffer_size == 0 || !(1..=MAX_BUFFERS).contains(&max_buffers) {
            return Err(rdma_core::Error::InvalidInput(format!(
                "a pool has 1 to {MAX_BUFFERS} buffers of at least 1 byte, not {max_buffers} of {buffer_size}"
            ))
            .into());
        }
        Ok(Self(Arc::new(Depot::new(domain, buffer_size, max_buffers))))
    }

    /// Takes an empty buffer, without waiting for one to be returned.
    #[inline]
    pub fn try_take(&self) -> Result<Buffer, Error> {
        match thread_cache::with(self.0.id, Vec::pop).flatten() {
            Some(block) => Ok(block.into()),
            None => self.0.take().map(Buffer::from),
        }
    }

    /// Registers memory now until the pool has `buffers`, or its limit, so that taking them later
    /// is quick and cannot meet the locked-memory limit.
    pub fn reserve(&self, buffers: usize) -> Result<(), Error> {
        self.0.reserve(buffers)
    }

    /// The capacity of each buffer.
    pub fn buffer_size(&self) -> usize {
        self.0.buffer_size
    }

    /// The most buffers that it will have.
    pub fn max_buffers(&self) -> usize {
        self.0.max_buffers()
    }

    /// How many buffers it has registered so far, in use or not.
    pub fn registered_buffers(&self) -> usize {
        self.0.registered()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("device", self.0.domain.device())
            .field("buffer_size", &self.buffer_size())
            .field("max_buffers", &self.max_buffers())
            .finish()
    }
}
