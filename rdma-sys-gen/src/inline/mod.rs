//! The verbs that are inline functions in C, and so have no symbol.
//!
//! Each returns what its C namesake does. An operation that the provider lacks is `EOPNOTSUPP`,
//! also where C would call a null pointer. Those that need an exported symbol are methods of
//! [`Verbs`](crate::Verbs).

#[macro_use]
mod dispatch;

mod completions;
mod exported;
mod memory;
mod queues;
mod steering;
mod work;

pub use completions::*;
pub use memory::*;
pub use queues::*;
pub use steering::*;
pub use work::*;
