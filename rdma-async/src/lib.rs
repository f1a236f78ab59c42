//! Runs anything that implements [`Drive`](rdma_core::drive::Drive), such as an RPC endpoint, on
//! an async runtime.
//!
//! The features `tokio` and `async-io` each add a module with the same two functions. Both poll
//! while there is work, spin briefly, and then sleep in the runtime's own reactor. They yield
//! every few microseconds, so other tasks keep running.
//!
//! ```
//! # #[cfg(feature = "tokio")]
//! async fn serve_for_a_minute(endpoint: impl rdma_core::drive::Drive) -> rdma_core::Result<()> {
//!     let minute = tokio::time::sleep(std::time::Duration::from_secs(60));
//!     rdma_async::tokio::run_until(endpoint, minute).await
//! }
//! ```

#[cfg(feature = "async-io")]
pub mod async_io;
#[cfg(any(feature = "tokio", feature = "async-io"))]
mod driver;
#[cfg(feature = "tokio")]
pub mod tokio;
