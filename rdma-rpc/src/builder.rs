//! The settings and handlers of an endpoint.

use std::fmt;
use std::net::ToSocketAddrs;
use std::time::Duration;

use rdma_core::{Device, Error, Listener, ProtectionDomain, QueuePair, QueuePairBuilder, Result};

use crate::engine::Settings;
use crate::handlers::Handler;
use crate::protocol::Hello;
use crate::{Endpoint, HandlerError, Method, Payload, Request};

/// Configures an [`Endpoint`]. The defaults work under an 8 MiB locked-memory limit.
#[must_use]
pub struct EndpointBuilder {
    domain: Option<ProtectionDomain>,
    settings: Settings,
    spin_time: Duration,
    handlers: Vec<Handler>,
}

impl Default for EndpointBuilder {
    fn default() -> Self {
        let hello = Hello {
            message_size: 4096,
            receives: 16,
            max_calls: 128,
            max_payload: 1 << 30,
            peer_timeout: Duration::from_secs(5),
        };
        Self {
            domain: None,
            settings: Settings {
                hello,
                max_sessions: 64,
                connect_timeout: Duration::from_secs(10),
                request_memory: 64 << 20,
                bulk_buffers: vec![(64 << 10, 16), (1 << 20, 4)],
                queue_pair: QueuePair::builder(),
            },
            spin_time: Duration::from_micros(100),
            handlers: Vec::new(),
        }
    }
}

impl EndpointBuilder {
    /// Answers `method` with `handler`, which runs on the endpoint's thread and need not be `Send`.
    ///
    /// Calls run concurrently, so a handler should await rather than block. Its future is dropped
    /// if the caller cancels or the session ends. An error or a panic fails that call alone.
    pub fn serve<R: Into<Payload>>(
        mut self,
        method: Method,
        handler: impl AsyncFn(Request) -> Result<R, HandlerError> + 'static,
    ) -> Self {
        self.handlers.push(Handler::new(method, handler));
        self
    }

    /// The domain to work in. By default it is a new one on [`Device::open_default`].
    pub fn domain(mut self, domain: &ProtectionDomain) -> Self {
        self.domain = Some(domain.clone());
        self
    }

    /// The most sessions at once, dialed and accepted together; 64 by default.
    pub fn max_sessions(mut self, sessions: usize) -> Self {
        self.settings.max_sessions = sessions;
        self
    }

    /// The calls in flight in each direction of a session; 128 by default. The smaller of the two
    /// sides' values holds, and further calls wait.
    pub fn max_calls(mut self, calls: u16) -> Self {
        self.settings.hello.max_calls = calls;
        self
    }

    /// The largest request or reply that this side accepts; 1 GiB by default. A payload must also
    /// fit under both sides' locked-memory limits.
    pub fn max_payload(mut self, bytes: usize) -> Self {
        self.settings.hello.max_payload = bytes;
        self
    }

    /// The size of a message; 4,096 by default, and at least 256. Payloads up to 16 bytes less
    /// travel inside messages, and larger ones by one-sided transfer.
    pub fn message_size(mut self, bytes: u16) -> Self {
        self.settings.hello.message_size = bytes;
        self
    }

    /// The messages that a peer may have in flight, each pinning a buffer; 16 by default, and at
    /// least 4.
    pub fn credits(mut self, messages: u16) -> Self {
        self.settings.hello.receives = messages;
        self
    }

    /// The pools for large payloads, as `(buffer size, buffers)`. By default there are 16 buffers
    /// of 64 KiB and 4 of 1 MiB, registered when first needed.
    ///
    /// A payload that finds no buffer gets memory registered for it alone, which is slow.
    pub fn bulk_buffers(mut self, pools: impl IntoIterator<Item = (usize, usize)>) -> Self {
        self.settings.bulk_buffers = pools.into_iter().collect();
        self
    }

    /// The bytes of large requests that handlers may hold at once; 64 MiB by default. Further
    /// requests stay with their callers until there is room, but one is always let in. So
    /// handlers that await large calls back into this endpoint need room for both requests.
    pub fn request_memory(mut self, bytes: usize) -> Self {
        self.settings.request_memory = bytes;
        self
    }

    /// How long a frozen or unreachable peer goes unnoticed; 5 s by default. One that exits is
    /// noticed at once.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.settings.hello.peer_timeout = timeout;
        self
    }

    /// How long opening a session may take; 10 s by default.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// How long a driver polls after the last work, before it sleeps; 100 µs by default.
    /// [`Duration::MAX`] polls for ever.
    pub fn spin_time(mut self, spin_time: Duration) -> Self {
        self.spin_time = spin_time;
        self
    }

    /// The MTU, inline size, acknowledgement time-out and use of windows for each session. The
    /// endpoint sets the depths, the user data and the receiver-not-ready retries itself.
    pub fn queue_pair(mut self, settings: QueuePairBuilder) -> Self {
        self.settings.queue_pair = settings;
        self
    }

    /// Builds an endpoint that only dials. It still serves its methods on those sessions.
    pub fn build(self) -> Result<Endpoint> {
        self.finish(None)
    }

    /// Builds an endpoint that also accepts sessions on `address`. Port 0 picks a free one.
    pub fn listen(self, address: impl ToSocketAddrs) -> Result<Endpoint> {
        self.finish(Some(Listener::bind(address)?))
    }

    fn finish(mut self, listener: Option<Listener>) -> Result<Endpoint> {
        self.handlers.sort_by_key(|handler| handler.method.id());
        if let Some([first, second]) = self
            .handlers
            .array_windows()
            .find(|[first, second]| first.method.id() == second.method.id())
        {
            let (first, second) = (first.method.name(), second.method.name());
            return Err(Error::InvalidInput(format!(
                "`{first}` and `{second}` are the same method, so only one can be served"
            )));
        }
        let domain = match self.domain {
            Some(domain) => domain,
            None => ProtectionDomain::new(&Device::open_default()?)?,
        };
        Endpoint::new(
            domain,
            self.settings,
            self.spin_time,
            self.handlers,
            listener,
        )
    }
}

impl fmt::Debug for EndpointBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EndpointBuilder")
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
