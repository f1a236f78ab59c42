//! Why a pool could not give a buffer.

use std::io;

/// A failure of a [`Pool`](crate::Pool). The pool stays usable after each.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Every buffer is in use.
    #[error("all {max_buffers} buffers of the pool are in use; drop one or use a larger pool")]
    Exhausted {
        /// The pool's limit.
        max_buffers: usize,
    },
    /// The pool's settings were refused, or it could not register more memory.
    #[error(transparent)]
    Core(#[from] rdma_core::Error),
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Exhausted { .. } => Self::new(io::ErrorKind::WouldBlock, error),
            Error::Core(error) => error.into(),
        }
    }
}
