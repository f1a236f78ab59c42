//! Registered memory, and who owns each part of it.

mod block;
mod buffer;
mod registration;

pub use block::{Block, Home};
pub use buffer::Buffer;
pub(crate) use registration::Registration;
pub use registration::registered_bytes;
