//! Calling from any thread.

mod balancer;
mod call;
mod direct;
mod forwarding;
#[cfg(feature = "tower")]
mod layer;
#[cfg(feature = "metrics")]
mod measuring;
mod routing;
#[cfg(feature = "tower")]
mod service;
mod streaming;

use std::fmt;
use std::net::ToSocketAddrs;
use std::sync::Arc;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use rdma_core::conn::Target;
use rdma_core::fork::{self, Origin};
use rdma_core::{Error, ProtectionDomain, Result, TransportKind};

pub use balancer::Balancer;
pub use call::ClientCall;
use call::Way;
use direct::DirectCall;
use forwarding::Forwarder;
use routing::Route;
pub use streaming::StreamCall;
#[cfg(feature = "tower")]
pub use {
    layer::{ClientReply, ClientService},
    routing::ClientRequest,
    service::MethodService,
};

use crate::call::Draft;
use crate::codec::{Limits, Unfit};
use crate::configuration::Configuration;
use crate::endpoint_state::Command;
use crate::session::{Destination, SessionState};
use crate::threaded::Driver;
use crate::{Argument, Connect, Endpoint, EndpointBuilder, Method, Payload, ReplyBody, Session};

/// A session's handle for any thread and any runtime. Clones share the session, and it stays open
/// while one of them or one of their calls lives.
///
/// A task sends its own call, and polls for the replies of all while it waits. One thread for the
/// whole process looks after the clients that nobody is polling.
#[derive(Clone)]
pub struct Client {
    route: Route,
    domain: ProtectionDomain,
    transport: Option<TransportKind>,
    limits: Limits,
    origin: Origin,
}

// Released as such. A panic in a layer or a waker fails its own call alone.
impl std::panic::UnwindSafe for Client {}
impl std::panic::RefUnwindSafe for Client {}

/// What the user's closures have made.
enum Made {
    /// Only settings, which any thread can act on.
    Plan(Box<(Configuration, Destination)>),
    Client(Client),
}

impl Session {
    /// A handle through which other threads can call on this session, while its endpoint is driven.
    /// Each call crosses to this thread and back, so one from [`Client::connect`] is much faster.
    pub fn client(&self) -> Client {
        let (client, forwarder) = Client::of(self);
        // If the endpoint has stopped, that drops the forwarder, and so fails every call.
        let _ = (self.state().endpoint).command(Command::Spawn(forwarder.run().boxed_local()));
        client
    }
}

impl Client {
    /// Opens a [reconnecting](Connect::reconnecting) session with the default settings. A name is
    /// looked up as by [`Endpoint::connect_by_name`].
    ///
    /// # Errors
    /// Those of [`EndpointBuilder::build`] and of [`Connect`].
    pub async fn connect(address: impl ToSocketAddrs + Send + 'static) -> Result<Self> {
        Self::connect_as(address, false).await
    }

    /// The client of a declared service takes TCP unless it is forbidden.
    pub(crate) async fn connect_as(
        address: impl ToSocketAddrs + Send + 'static,
        is_declared: bool,
    ) -> Result<Self> {
        let mut configuration = Configuration::default();
        if is_declared {
            configuration.settings.queue_pair.allow_tcp_by_default();
        }
        let destination = Destination {
            reconnects: true,
            ..Destination::new(Target::of(address)?, configuration.timing.connect_timeout)
        };
        Self::open(Driver::get()?, configuration, destination).await
    }

    /// Builds an endpoint from `settings`, and opens a session by `connect`. Both run on another
    /// thread, and so may block.
    ///
    /// Clients have a protection domain each, unless `settings` names one. If `settings` has
    /// handlers, which the server can call back, that thread stays to run them. Each call then
    /// crosses to it and back, which is much slower.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect).
    pub async fn connect_with(
        settings: impl FnOnce() -> EndpointBuilder + Send + 'static,
        connect: impl FnOnce(&Endpoint) -> Connect + Send + 'static,
    ) -> Result<Self> {
        let ((tell, made), driver) = (oneshot::channel(), Driver::get()?);
        let shared = driver.clone();
        fork::spawn("rpc-client", move || {
            Self::make(settings(), connect, shared, tell)
        })
        .map_err(|cause| Error::io("start the client's thread", cause))?;
        let ended = |_| Err(SessionState::never_opened("the client's thread failed"));
        match made.await.unwrap_or_else(ended)? {
            Made::Plan(plan) => Self::open(driver, plan.0, plan.1).await,
            Made::Client(client) => Ok(client),
        }
    }

    /// Like [`Session::call`].
    pub fn call<Q, R: ReplyBody>(
        &self,
        method: Method<Q, R>,
        request: impl Argument<Q>,
    ) -> ClientCall<R> {
        self.send(method, request.encode_argument())
    }

    /// The domain in which to make pools whose buffers are sent with no copy.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// What carried its session when that first opened, or `None` if it has several servers.
    pub fn transport(&self) -> Option<TransportKind> {
        self.transport
    }

    #[inline]
    pub(crate) fn send<Q, W, R, C>(
        &self,
        method: Method<Q, W>,
        request: Result<Payload, Unfit>,
    ) -> ClientCall<R, C> {
        let way = match &self.route {
            Route::Direct(client) => Way::Direct(DirectCall::new(client.clone())),
            _ => Way::long(self.route(), method.name()),
        };
        ClientCall::new(way, Draft::new(method.id(), request), self.limits)
    }

    fn route(&self) -> Route {
        match &self.route {
            // The session's thread is not in this process, and a closed queue fails the call.
            Route::Forwarded(_) if self.origin.is_inherited() => {
                Route::Forwarded(async_channel::bounded(1).0)
            }
            route => route.clone(),
        }
    }

    /// One like it, whose calls go to `dispatch`.
    #[cfg(any(feature = "metrics", feature = "tower"))]
    fn through(&self, dispatch: Arc<routing::Dispatch>) -> Self {
        Self {
            route: Route::Through(dispatch),
            ..self.clone()
        }
    }

    async fn open(
        driver: Arc<Driver>,
        mut configuration: Configuration,
        destination: Destination,
    ) -> Result<Self> {
        let first = configuration.domain_or(|| driver.new_domain())?;
        let limits = configuration.decode_limits;
        let client = direct::open(driver, configuration, destination).await?;
        let (domain, transport) = client
            .with(|calls, held| (held.endpoint().domains().usual(), calls.transport()))
            .unwrap_or((first, None));
        Ok(Self {
            domain,
            transport,
            limits,
            origin: Origin::here(),
            route: Route::Direct(client),
        })
    }

    fn of(session: &Session) -> (Self, Forwarder) {
        let (calls, forwarder) = Forwarder::new(session.clone());
        let endpoint = &session.state().endpoint;
        let client = Self {
            route: Route::Forwarded(calls),
            domain: endpoint.domains.usual(),
            transport: Some(session.transport()),
            limits: endpoint.decode_limits,
            origin: Origin::here(),
        };
        (client, forwarder)
    }

    /// The closures may keep parts of the endpoint that they see, so that one stays on this thread.
    /// If they have only given it settings, the client gets another like it.
    fn make(
        mut settings: EndpointBuilder,
        connect: impl FnOnce(&Endpoint) -> Connect,
        driver: Arc<Driver>,
        tell: oneshot::Sender<Result<Made>>,
    ) {
        let with_domain = settings
            .configuration
            .domain_or(move || driver.new_domain());
        let plain = settings.plain_configuration();
        let endpoint = match with_domain.and_then(|_| settings.build()) {
            Ok(endpoint) => endpoint,
            Err(error) => return drop(tell.send(Err(error))),
        };
        let mut connect = connect(&endpoint);
        if let Some(mut configuration) = plain
            && let Some(destination) = endpoint.sole_destination(&mut connect)
        {
            configuration.is_domain_given = endpoint.domains().is_pinned();
            drop((connect, endpoint));
            let plan = destination.map(|to| Made::Plan(Box::new((configuration, to))));
            return drop(tell.send(plan));
        }
        Self::run(&endpoint, connect, tell);
    }

    fn run(endpoint: &Endpoint, connect: Connect, mut tell: oneshot::Sender<Result<Made>>) {
        let work = async {
            let Either::Left((session, _)) = select(connect, tell.cancellation()).await else {
                return;
            };
            match session.map(|session| Self::of(&session)) {
                Ok((client, forwarder)) => {
                    drop(tell.send(Ok(Made::Client(client))));
                    forwarder.run().await;
                }
                Err(error) => drop(tell.send(Err(error))),
            }
        };
        if let Err(error) = endpoint.block_on(work) {
            rdma_core::report!(error, %error, "a client's thread stopped");
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("device", self.domain.device())
            .finish_non_exhaustive()
    }
}
