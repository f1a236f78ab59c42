//! Pools of registered memory.
//!
//! Registering memory is slow, so a [`Pool`] registers a few regions and lends equal parts of them
//! as [`Buffer`](rdma_core::Buffer)s. Dropping a buffer returns it, from any thread. No peer can
//! reach a pool's memory, except through a grant on one buffer.
//!
//! ```
//! use rdma_core::{Device, ProtectionDomain};
//! use rdma_mempool::Pool;
//!
//! let domain = ProtectionDomain::new(&Device::open_default()?)?;
//! let pool = Pool::new(&domain, 4096, 1)?;
//! let mut buffer = pool.try_take()?;
//! buffer.extend_from_slice(b"hello")?;
//! assert!(pool.try_take().is_err());
//! drop(buffer);
//! assert!(pool.try_take()?.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod biased;
mod depot;
mod error;
mod pool;
mod thread_cache;

pub use error::Error;
pub use pool::Pool;
