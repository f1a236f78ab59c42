//! The connection layer under RPC and `net`. It is no part of the public API: the crates of
//! rdma-kit pin each other's exact version, and it changes with them.
//!
//! An engine owns one [`Queues`], one [`Poller`], and a [`Pipe`] for each connection, which it
//! names by a key of its own choice. Completions and [`Event`]s carry that key.

mod acceptor;
mod alarm;
mod bulk;
mod clock;
#[cfg(feature = "cm")]
mod cm_attempt;
mod connector;
mod features;
mod heap;
mod inbox;
#[cfg(feature = "cm")]
mod long_hello;
mod neighbour;
mod notifier;
mod pairing;
mod peers;
mod pending;
mod pipe;
mod poller;
mod queues;
mod rails;
mod reactor;
mod slab;
mod socket;
mod spinner;
mod target;
mod timers;

pub use crate::connect::{is_out_of_descriptors, printable};
pub use crate::device::default_peer_timeout;
pub use crate::grant::Exposed;
pub use crate::memory::Location;
pub use acceptor::{Acceptor, Request};
pub use bulk::{piece, remote_piece};
pub use clock::now;
pub(crate) use connector::Connector;
pub use connector::{Detour, Dial};
pub use features::Trailer;
pub use heap::{has_much_room, shrink};
pub use inbox::Inbox;
pub use notifier::Notifier;
pub use pending::{Pending, Task};
pub use pipe::{Pipe, PipeState, Sending};
pub use poller::{Descriptor, Event, News, Poller, Signal, Terms};
pub use queues::{Consumer, Depths, Growth, Queues};
pub use rails::{Freedom, Listening, Rails};
pub use reactor::Reactor;
pub use slab::{Mark, Sharing};
pub use socket::Handshake;
pub use spinner::Spinner;
pub use target::{Lookup, Target};
