//! Memory that a peer can reach, for one range and one set of rights.

mod exposed;
mod issue;

use std::sync::Arc;

pub use exposed::Exposed;

use crate::memory::Registration;
use crate::queue::{WindowId, WindowKind, Windows};
use crate::{Memory, RemoteRegion, Result};

/// Memory that a peer can reach, made by [`QueuePair::grant`](crate::QueuePair::grant).
///
/// The bytes can change at any moment, so it lends no slice of them. Offsets are relative to the
/// memory's start. Frozen bytes can only be copied out, and a device buffer or a mapped file not at all.
///
/// [`QueuePair::revoke`](crate::QueuePair::revoke) gives the memory back. Dropping the grant also
/// revokes it, more slowly, and returns the memory to its pool once the device has confirmed that. A grant
/// that is dropped before its queue's next completion was polled lasts until that poll.
#[derive(Debug)]
#[must_use = "dropping a grant revokes it"]
pub struct Grant {
    bytes: Exposed,
    remote: RemoteRegion,
    /// `None` only while the grant is being taken apart.
    held: Option<(Memory, Key)>,
    /// For a region. A window holds its own, because it can keep the memory after the grant.
    #[cfg(feature = "checking")]
    permit: Option<rdma_soft::checking::Permit>,
}

/// What lets the peer in.
#[derive(Debug)]
enum Key {
    /// An empty range needs none.
    None,
    Window(Arc<Windows>, WindowId),
    Region(Option<Arc<Windows>>, Registration),
}

/// The outcome of [`QueuePair::revoke`](crate::QueuePair::revoke).
#[derive(Debug)]
#[must_use]
pub enum Revocation {
    /// The peer is locked out.
    Done(Memory),
    /// The memory comes with a completion of [`Operation::Revoke`](crate::Operation::Revoke).
    Queued,
}

impl Grant {
    /// What the peer needs. Send it on the granting queue pair: that orders it after the grant,
    /// whereas another channel could overtake it.
    pub fn remote(&self) -> RemoteRegion {
        self.remote
    }

    /// Whether the peer can end it by a send that [invalidates](crate::Work::invalidate) its key.
    /// That makes the revocation immediate.
    pub fn can_be_invalidated(&self) -> bool {
        matches!(&self.held, Some((_, Key::Window(_, id))) if id.kind == WindowKind::Connection)
    }

    /// Copies the bytes at `offset` out. A concurrent write by the peer may show in part.
    ///
    /// # Errors
    /// [`Error::InvalidInput`](crate::Error::InvalidInput) if the range lies outside the grant, or
    /// the memory is a device buffer. Nothing is copied.
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        self.bytes.copy_out(offset, target)
    }

    /// Copies `source` in at `offset`. A concurrent read by the peer may see part of it.
    ///
    /// # Errors
    /// Those of [`copy_out`](Self::copy_out), and the same for frozen bytes.
    pub fn copy_in(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        self.bytes.copy_in(offset, source)
    }

    /// Loads the word at `offset`, which must be a multiple of 8, with acquire ordering.
    ///
    /// # Errors
    /// Those of [`copy_out`](Self::copy_out), and the same if the word is not aligned.
    pub fn load(&self, offset: usize) -> Result<u64> {
        self.bytes.load(offset)
    }

    /// Stores the word at `offset`, which must be a multiple of 8, with release ordering.
    ///
    /// # Errors
    /// Those of [`copy_in`](Self::copy_in), and the same if the word is not aligned.
    pub fn store(&mut self, offset: usize, value: u64) -> Result<()> {
        self.bytes.store(offset, value)
    }

    /// Revokes without the send queue. It gives nothing if the memory was quarantined, or has to
    /// wait for a bind that is still queued.
    fn revoke_now(&mut self) -> Option<Memory> {
        let (memory, key) = self.held.take()?;
        match key {
            Key::None => Some(memory),
            Key::Window(windows, id) => windows.abandon(id, memory),
            Key::Region(windows, registration) => {
                if registration
                    .deregister_or_retry(|| windows.iter().for_each(|it| it.fail_connection()))
                {
                    #[cfg(feature = "checking")]
                    drop(self.permit.take());
                    return Some(memory);
                }
                #[cfg(feature = "checking")]
                std::mem::forget(self.permit.take());
                std::mem::forget(memory);
                None
            }
        }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.revoke_now();
    }
}
