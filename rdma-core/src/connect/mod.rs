//! Connection set-up over TCP, and noticing that a peer is gone.
//!
//! The dialer sends *hello*, the listener answers *accept* or *reject*, and the dialer ends with
//! *ready*. The socket then stays open and silent, so that its end announces the peer's death.

mod dialer;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod link;
mod listener;
mod liveness;
mod watcher;
mod wire;

pub use dialer::Dialer;
pub use link::{Link, LinkState};
pub use listener::{Incoming, Listener};
pub use liveness::{Liveness, Pulse};
#[cfg(feature = "cm")]
pub(crate) use watcher::Watcher;
