//! Safe RDMA verbs.
//!
//! Posting moves a [`Buffer`] into the queue, and its [`Completion`] gives it back. A peer reaches
//! memory only through a [`Grant`]. Handles keep their parents alive and drop in any order.
//!
//! ```
//! use std::time::Duration;
//! use rdma_core::{Buffer, CompletionQueue, Device, ProtectionDomain, QueuePair, Work};
//!
//! fn send_to_self() -> rdma_core::Result<Option<Buffer>> {
//!     let device = Device::open_default()?;
//!     let domain = ProtectionDomain::new(&device)?;
//!     let mut completions = CompletionQueue::new(&device, 256)?;
//!     let mut sender = QueuePair::builder().build(&domain, &mut completions)?;
//!     let mut receiver = QueuePair::builder().build(&domain, &mut completions)?;
//!     let (here, there) = (sender.address(None)?, receiver.address(None)?);
//!     sender.connect(&here, &there)?;
//!     receiver.connect(&there, &here)?;
//!
//!     receiver.receive(Buffer::allocate(&domain, 64)?, 0)?;
//!     sender.post(Work::send_inline(b"hello"))?;
//!     let received = completions.wait(Duration::from_secs(5))?.next();
//!     Ok(received.and_then(|completion| completion.into_buffer()))
//! }
//! # #[cfg(feature = "soft")]
//! assert_eq!(&send_to_self()?.unwrap()[..], b"hello");
//! # Ok::<(), rdma_core::Error>(())
//! ```

#![warn(clippy::missing_errors_doc)]

pub mod accept;
mod advice;
#[cfg(feature = "cm")]
pub mod cm;
#[doc(hidden)]
pub mod conn;
mod connect;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod dialer;
mod domain;
pub mod drive;
mod error;
#[doc(hidden)]
pub mod fork;
mod grant;
mod holders;
#[doc(hidden)]
pub mod ledger;
mod memory;
#[doc(hidden)]
pub mod nesting;
mod queue;
mod remote;
mod status;
mod wait;

#[cfg(fuzzing)]
pub use connect::fuzzing;
pub use connect::{Incoming, Link, LinkState, Listener, Liveness, Pulse};
pub use device::{
    Device, DeviceAttributes, DeviceTransport, Event, EventKind, EventSubject, Finder, Gid,
    GidEntry, GidKind, Guid, Limits, LinkLayer, Mtu, Port, PortState, Tcp, TransportKind,
};
pub use dialer::Dialer;
pub use domain::ProtectionDomain;
pub use error::{Error, NoDevice, Refused, Result};
pub use grant::{Grant, Revocation};
pub use ledger::registered_bytes;
pub use memory::{Arena, Block, Buffer, DeviceBuffer, Frozen, Home, Memory, MemoryOptions};
pub use queue::{
    AddressHandle, Attributes, Batch, Completion, CompletionChannel, CompletionQueue,
    CompletionQueueBuilder, Completions, DATAGRAM_HEADER_BYTES, GlobalRoute, Operation, Path,
    Polled, QueueAddress, QueuePair, QueuePairBuilder, QueueState, Sender, SharedReceiveQueue,
    SharedReceiveQueueBuilder, SlabMessage, Work, transport,
};
/// The raw bindings that the `as_raw` methods speak of.
pub use rdma_sys_gen as sys;
pub use remote::{RemoteRegion, Rights};
pub use status::Status;
