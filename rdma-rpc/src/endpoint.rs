//! The endpoint: the engine, and the ways to drive it.

use std::cell::RefCell;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rdma_core::drive::{Drive, Spin, deadline_after};
use rdma_core::{Error, ProtectionDomain, Result};

use crate::agenda::{Agenda, Order};
use crate::block_on::Blocker;
use crate::engine::Engine;
use crate::{Connect, EndpointBuilder, Statistics};

/// Serves and makes calls, on the thread that built it.
///
/// Nothing happens unless it is driven: by [`block_on`](Self::block_on), by
/// [`progress`](Self::progress), or by `rdma-async`. Peers drop an endpoint that goes undriven
/// for their [`peer_timeout`](EndpointBuilder::peer_timeout). Dropping it closes its sessions at
/// once and fails their calls; [`shutdown`](Self::shutdown) finishes them first.
pub struct Endpoint {
    /// Borrowed for a whole turn, which is how a turn within a turn is noticed.
    engine: Rc<RefCell<Engine>>,
    agenda: Rc<Agenda>,
    blocker: RefCell<Blocker>,
    descriptor: Rc<OwnedFd>,
    local_address: Option<SocketAddr>,
    spin: Spin,
    connect_timeout: Duration,
}

/// The settings that the engine does not need.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub(crate) spin_time: Duration,
    pub(crate) connect_timeout: Duration,
}

impl Endpoint {
    /// Starts from the default settings.
    pub fn builder() -> EndpointBuilder {
        EndpointBuilder::default()
    }

    pub(crate) fn new(
        engine: Engine,
        agenda: Rc<Agenda>,
        local_address: Option<SocketAddr>,
        timing: Timing,
    ) -> Result<Self> {
        let descriptor = engine.descriptor();
        let engine = Rc::new(RefCell::new(engine));
        agenda.adopt(&engine);
        Ok(Self {
            spin: Spin::lasting(timing.spin_time).on(agenda.domain.device()),
            connect_timeout: timing.connect_timeout,
            engine,
            agenda,
            blocker: Blocker::new()?.into(),
            descriptor,
            local_address,
        })
    }

    /// Opens a session to a listening endpoint. Resolving a host name blocks; the rest does not.
    pub fn connect(&self, address: impl ToSocketAddrs) -> Connect {
        Connect::new(self.agenda.clone(), address, self.connect_timeout)
    }

    /// Stops listening, lets the calls in progress of both directions finish, and then closes every
    /// session. It begins at once, and the endpoint must be driven until the future is ready.
    ///
    /// New calls fail as not sent, here and at the peers, unless a running handler makes them.
    /// After `timeout` the sessions are closed anyway, and the result is an error.
    pub fn shutdown(&self, timeout: Duration) -> impl Future<Output = Result<()>> + use<> {
        let agenda = self.agenda.clone();
        let _already_stopped = agenda.order(Order::ShutDown(deadline_after(timeout)));
        async move {
            let cut_short = Error::TimedOut("the calls in progress to finish");
            agenda.stopped().await.then_some(()).ok_or(cut_short)
        }
    }

    /// The address that it listens on, if it does.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.local_address
    }

    /// The domain in which to make pools whose buffers are sent with no copy.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.agenda.domain
    }

    /// Its counters, as they are now.
    pub fn statistics(&self) -> Statistics {
        self.agenda.statistics()
    }

    /// Drives the endpoint until `future` is ready. It spins briefly, then sleeps.
    ///
    /// An error means that the device failed, or that the endpoint is being driven already.
    pub fn block_on<F: Future>(&self, future: F) -> Result<F::Output> {
        self.blocker
            .try_borrow_mut()
            .map_err(|_| already_driven())?
            .run(self, future)
    }

    /// Takes one turn without blocking, and tells whether there was any work.
    ///
    /// If the device fails, every session ends and its calls fail.
    #[inline]
    pub fn progress(&self) -> Result<bool> {
        let worked = self.with_engine(Engine::turn)?;
        // A driver that sleeps elsewhere must arm again, and learn the new deadline.
        if worked {
            self.agenda.rouse_driver();
        }
        Ok(worked)
    }

    /// A failure ends everything, or futures would wait for a driver that has stopped.
    #[inline]
    fn with_engine<R>(&self, action: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        let mut engine = self.engine.try_borrow_mut().map_err(|_| already_driven())?;
        // Not `inspect_err`, which copies the whole result and stalls on the stores that made it.
        match action(&mut engine) {
            Ok(value) => Ok(value),
            Err(error) => Err(stopped_by(error, &mut engine)),
        }
    }
}

#[cold]
fn stopped_by(error: Error, engine: &mut Engine) -> Error {
    engine.stop(&error.to_string(), false);
    error
}

#[cold]
fn already_driven() -> Error {
    Error::InvalidInput(
        "an endpoint cannot be driven from its own handlers or futures; await instead".into(),
    )
}

impl Drive for Endpoint {
    #[inline]
    fn progress(&self) -> Result<bool> {
        Self::progress(self)
    }

    fn arm(&self, waker: &Waker) -> Result<()> {
        self.agenda.arm(waker);
        self.with_engine(Engine::arm)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.engine.try_borrow().ok()?.next_deadline()
    }

    #[inline]
    fn spin(&self) -> Spin {
        self.spin
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.engine.try_borrow_mut() {
            engine.stop("its endpoint was dropped", false);
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("device", self.domain().device())
            .field("local_address", &self.local_address)
            .finish()
    }
}
