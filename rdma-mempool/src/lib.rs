//! Registered memory that is fast, bounded and safe to lend.
//!
//! Registering memory is slow, so a [`Pool`] (one size) or an [`Allocator`] (any size) registers a
//! few regions and lends parts of them as [`Buffer`](rdma_core::Buffer)s. Dropping a buffer returns
//! it, from any thread. No peer can reach that memory, except through a grant on one buffer;
//! [`Leases`] holds grants that end by themselves.
//!
//! ```
//! use rdma_core::{Device, ProtectionDomain};
//! use rdma_mempool::{Error, Pool};
//!
//! let domain = ProtectionDomain::new(&Device::open_default()?)?;
//! let pool = Pool::new(&domain, 4096, 1)?;
//! let mut buffer = pool.try_take()?;
//! buffer.extend_from_slice(b"hello")?;
//! assert!(matches!(pool.try_take(), Err(Error::Exhausted { .. })));
//! drop(buffer);
//! assert!(pool.try_take()?.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(clippy::missing_errors_doc)]

mod allocator;
mod backing;
mod device_allocator;
mod error;
mod frontend;
mod heap;
mod leases;
mod pool;
mod request;
mod statistics;

#[doc(hidden)]
pub use allocator::Kept;
pub use allocator::{Allocator, AllocatorBuilder};
#[doc(hidden)]
pub use backing::map_zeroed;
pub use backing::{Backing, Pages};
pub use device_allocator::DeviceAllocator;
pub use error::Error;
pub use frontend::Allocation;
pub use leases::{
    EndedLease, Lease, LeaseError, LeaseId, LeasePolicy, LeaseRefused, LeaseTerms, Leases,
    PeerUsage,
};
pub use pool::Pool;
pub use request::Request;
pub use statistics::Statistics;
