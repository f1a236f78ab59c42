//! Remote procedure calls over RDMA, with no async runtime.
//!
//! An [`Endpoint`] belongs to one thread and can serve and call at once. Small calls share
//! messages; large payloads move by one-sided transfer. Its futures run under
//! [`Endpoint::block_on`], or on a runtime through `rdma-async`. On a multi-threaded runtime, use a
//! [`Server`] and a [`Client`] instead, for which [`service!`] declares typed services with streams.
//!
//! ```
//! use std::collections::HashMap;
//! use std::time::Duration;
//!
//! use rdma_rpc::{Endpoint, Method};
//!
//! const GET: Method<String, Option<u32>> = Method::new("kv.get");
//!
//! let store = HashMap::from([("answer".to_string(), 42)]);
//! let endpoint = Endpoint::builder()
//!     .serve(GET, async move |key| store.get(&*key).copied())
//!     .listen("127.0.0.1:0")?;
//! let address = endpoint.local_address().unwrap();
//!
//! let session = endpoint.block_on(endpoint.connect(address))??;
//! let call = session.call(GET, "answer").timeout(Duration::from_secs(5));
//! assert_eq!(endpoint.block_on(call)??, Some(42));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(clippy::missing_errors_doc)]

mod block_on;
mod builder;
mod call;
mod client;
mod codec;
mod configuration;
mod connect;
mod declaring;
mod domains;
mod endpoint;
mod endpoint_state;
mod envelope;
mod error;
#[cfg(feature = "metrics")]
mod figures;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
#[cfg(feature = "cuda")]
mod gpu;
mod handlers;
mod listener;
mod metadata;
mod method;
mod payload;
mod protocol;
mod request;
mod responder;
mod scheduler;
mod server;
mod session;
mod statistics;
mod stream;
mod threaded;
mod transport;
mod wakeups;

pub use builder::EndpointBuilder;
pub use call::Call;
pub use client::{Balancer, Client, ClientCall, StreamCall};
#[cfg(feature = "tower")]
pub use client::{ClientReply, ClientRequest, ClientService, MethodService};
#[cfg(feature = "prost")]
pub use codec::Protobuf;
pub use codec::{
    Argument, ArgumentIn, Body, Codec, IntoReply, MessagePack, Postcard, Reply, ReplyBody,
};
pub use connect::Connect;
#[doc(hidden)]
pub use declaring::__private;
pub use endpoint::Endpoint;
pub use error::{CallError, Cause, HandlerError, ServiceResult};
pub use handlers::ReplyWriter;
pub use listener::Listener;
pub use metadata::Metadata;
pub use method::Method;
pub use payload::Payload;
pub use rdma_core::accept::{Applicant, Refusal};
pub use request::{AnyRequest, Request};
pub use responder::Responder;
#[cfg(feature = "tower")]
pub use server::ServerService;
pub use server::{HEALTH, Server, ServerBuilder, ServerRequest, Service};
pub use session::Session;
pub use statistics::Statistics;
pub use stream::Streaming;
