//! Remote procedure calls over RDMA, with no async runtime.
//!
//! An [`Endpoint`] belongs to one thread and can serve and call at once. Small calls share
//! messages; large payloads move by one-sided transfer. Its futures run under
//! [`Endpoint::block_on`], or on a runtime through `rdma-async`.
//!
//! ```
//! use rdma_rpc::{Endpoint, Method};
//!
//! const SHOUT: Method = Method::new("shout");
//!
//! let endpoint = Endpoint::builder()
//!     .serve(SHOUT, async |request| Ok(request.to_ascii_uppercase()))
//!     .listen("127.0.0.1:0")?;
//! let address = endpoint.local_address().unwrap();
//!
//! let session = endpoint.block_on(endpoint.connect(address))??;
//! let reply = endpoint.block_on(session.call(SHOUT, "hello"))??;
//! assert_eq!(&reply[..], b"HELLO");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod block_on;
mod builder;
mod call;
mod connect;
mod endpoint;
mod engine;
mod error;
mod handlers;
mod method;
mod payload;
mod protocol;
mod request;
mod session;
mod wakeups;

pub use builder::EndpointBuilder;
pub use call::Call;
pub use connect::Connect;
pub use endpoint::Endpoint;
pub use error::{CallError, Cause, HandlerError};
pub use method::Method;
pub use payload::Payload;
pub use request::Request;
pub use session::Session;
