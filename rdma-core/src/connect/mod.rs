//! The TCP handshake, and noticing that a peer is gone.
//!
//! The dialer sends *hello*, the listener answers *accept* or *reject*, and the dialer ends with
//! *ready*. The socket then stays open, so that its end announces the peer's death.
//!
//! A dialer that has several ports, or takes TCP, adds an *offer* to its hello. That is version 2,
//! whose listener may also *move* the dialer to another port, or have the socket carry the traffic.

mod attempt;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod incoming;
mod link;
mod listener;
mod liveness;
mod offer;
mod stream;
mod watcher;
mod wire;

pub(crate) use attempt::{Addresses, Attempt, Choices, Failure};
pub use incoming::Incoming;
pub(crate) use incoming::Placement;
pub(crate) use link::checked_data;
pub use link::{Link, LinkState, is_out_of_descriptors};
pub use listener::Listener;
pub use liveness::{Liveness, Pulse};
pub(crate) use offer::{Cause, MAX_PORTS, OfferedPort, PortKind};
pub(crate) use watcher::Watcher;
pub(crate) use wire::MAX_DATA;
pub use wire::printable;
