//! RDMA that feels like `tokio::net`, on tokio or async-io.
//!
//! A [`Listener`] accepts [`Connection`]s, which carry messages of any size, reads, writes and
//! atomics on [`RemoteMemory`], and paged writes. A [`Stream`] is a connection as bytes, [`Stripes`]
//! spreads a write over several, and a [`Mesh`] connects the ranks of a job. Connections of one
//! [`Node`] share a device, completion queues and an allocator. A [`Peer`] moves pages between
//! [`SharedPool`]s, over several devices, in [`Transfer`]s that can be cancelled.
//!
//! Every future can be dropped at any point. The features `tokio` and `async-io` choose the
//! runtimes, and without either the crate is empty.
//!
//! ```
//! use rdma_async::{Connection, Listener};
//! use rdma_core::Rights;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let listener = Listener::bind("127.0.0.1:0").await?;
//! let client = Connection::connect(listener.local_address()).await?;
//! let server = listener.accept().await?;
//!
//! client.send(b"hello").await?;
//! assert_eq!(&server.receive().await?.unwrap()[..], b"hello");
//!
//! let remote = client.request_memory(5, Rights::WRITE).await?;
//! let mut buffer = client.allocator().allocate(5).await?;
//! buffer.extend_from_slice(b"world")?;
//! client.write(buffer, &remote).await?;
//! remote.hand_back()?;
//! assert_eq!(&server.next_handed_back().await?[..], b"world");
//! # Ok(())
//! # }
//! ```
//!
//! Each runtime also has a module that runs anything that implements
//! [`Drive`](rdma_core::drive::Drive), such as an RPC endpoint.
//!
//! ```
//! # #[cfg(feature = "tokio")]
//! async fn serve_for_a_minute(endpoint: impl rdma_core::drive::Drive) -> rdma_core::Result<()> {
//!     let minute = tokio::time::sleep(std::time::Duration::from_secs(60));
//!     rdma_async::tokio::run_until(endpoint, minute).await
//! }
//! ```

#![cfg(any(feature = "tokio", feature = "async-io"))]

#[cfg(feature = "async-io")]
pub mod async_io;
mod connection;
mod dial;
mod driver;
mod engine;
mod error;
mod events;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(feature = "cuda")]
mod gpu_messages;
mod handoff;
mod itinerary;
mod join;
mod listener;
mod mesh;
mod message;
mod node;
mod offer;
mod operand;
mod options;
mod page;
mod peer;
mod pool;
mod pool_memory;
mod remote;
mod runtime;
mod stream;
mod stripes;
mod tables;
#[cfg(feature = "tokio")]
pub mod tokio;
mod transfers;
mod wire;
mod zero_copy;

// `handoff` takes these from its parent, so that loom can check it with its own.
use {rdma_core::conn::Spinner, std::sync::Mutex};
/// How often a future polls the device before it yields: a few microseconds' worth.
const TURNS_PER_POLL: u32 = 64;
/// Futures that never have to wait would otherwise keep their thread for ever.
const RESULTS_PER_YIELD: u32 = 128;

pub use connection::Connection;
pub use dial::Unconnected;
pub use engine::Rail;
pub use error::{Error, Failed, Result};
pub use events::Events;
pub use listener::Listener;
pub use mesh::{Mesh, Rendezvous};
pub use message::Message;
pub use node::{Node, NodeBuilder};
pub use offer::Offer;
pub use operand::Operand;
pub use options::Options;
pub use page::Page;
pub use peer::{PageList, Peer, PeerListener, RemotePool, Transfer, TransferOptions};
pub use pool::{SharedPool, SharedPoolBuilder};
pub use pool_memory::{PoolSlice, PoolSliceMut};
pub use rdma_core::accept::{Applicant, Refusal};
pub use remote::RemoteMemory;
pub use runtime::Runtime;
pub use stream::Stream;
pub use stripes::Stripes;

/// Every type, for a glob import. One of the crate itself also brings in the modules `tokio` and
/// `async_io`, which hide the crates of those names.
pub mod prelude {
    pub use crate::{
        Applicant, Connection, Error, Events, Failed, Listener, Mesh, Message, Node, NodeBuilder,
        Offer, Operand, Options, Page, PageList, Peer, PeerListener, PoolSlice, PoolSliceMut, Rail,
        Refusal, RemoteMemory, RemotePool, Rendezvous, Result, Runtime, SharedPool,
        SharedPoolBuilder, Stream, Stripes, Transfer, TransferOptions, Unconnected,
    };
}

#[inline(always)]
fn lock<'a, T>(
    origin: &rdma_core::fork::Origin,
    mutex: &'a Mutex<T>,
) -> std::sync::MutexGuard<'a, T> {
    origin.lock(mutex)
}
