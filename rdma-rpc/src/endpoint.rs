//! The endpoint: one turn of the engine, the handlers and the futures' wakers.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rdma_core::drive::Drive;
use rdma_core::{Error, Listener, ProtectionDomain, Result};

use crate::block_on::Blocker;
use crate::engine::{Engine, Settings};
use crate::handlers::{Handler, Handlers};
use crate::session::ENDPOINT_DROPPED;
use crate::wakeups::Wakeups;
use crate::{Connect, EndpointBuilder};

/// What sessions and futures reach, weakly, so that dropping the endpoint frees everything.
pub(crate) struct Shared {
    pub(crate) engine: RefCell<Engine>,
    wakeups: Arc<Wakeups>,
    /// Whether a driver may be asleep.
    armed: Cell<bool>,
}

impl Shared {
    /// Gives the engine something to do from outside a turn.
    #[inline]
    pub(crate) fn change<R>(&self, action: impl FnOnce(&mut Engine) -> R) -> R {
        let result = action(&mut self.engine.borrow_mut());
        self.rouse_driver();
        result
    }

    #[inline]
    fn rouse_driver(&self) {
        if self.armed.replace(false) {
            self.wakeups.wake_drivers();
        }
    }
}

/// Serves and makes calls, on the thread that built it.
///
/// Nothing happens unless it is driven: by [`block_on`](Self::block_on), by
/// [`progress`](Self::progress), or by `rdma-async`. Peers drop an endpoint that goes undriven
/// for their [`peer_timeout`](EndpointBuilder::peer_timeout). Dropping it closes its sessions at
/// once and fails their calls.
pub struct Endpoint {
    /// Borrowed for a whole turn, which is how a turn within a turn is noticed.
    turn: RefCell<TurnState>,
    shared: Rc<Shared>,
    blocker: RefCell<Blocker>,
    descriptor: Rc<OwnedFd>,
    domain: ProtectionDomain,
    local_address: Option<SocketAddr>,
    spin_time: Duration,
}

struct TurnState {
    handlers: Handlers,
    woken: Vec<Waker>,
}

impl Endpoint {
    /// Starts from the default settings.
    pub fn builder() -> EndpointBuilder {
        EndpointBuilder::default()
    }

    /// `handlers` must be sorted by method id.
    pub(crate) fn new(
        domain: ProtectionDomain,
        settings: Settings,
        spin_time: Duration,
        handlers: Vec<Handler>,
        listener: Option<Listener>,
    ) -> Result<Self> {
        let local_address = listener.as_ref().map(Listener::local_address);
        let methods = handlers.iter().map(|handler| handler.method.id()).collect();
        let mut engine = Engine::new(domain.clone(), settings, methods, listener)?;
        let descriptor = engine.descriptor();
        let wakeups = Arc::<Wakeups>::default();
        let shared = Rc::new_cyclic(|shared| {
            engine.adopt(shared.clone());
            Shared {
                engine: engine.into(),
                wakeups: wakeups.clone(),
                armed: false.into(),
            }
        });
        let turn = TurnState {
            handlers: Handlers::new(handlers, wakeups),
            woken: Vec::new(),
        };
        Ok(Self {
            turn: turn.into(),
            shared,
            blocker: Blocker::new()?.into(),
            descriptor,
            domain,
            local_address,
            spin_time,
        })
    }

    /// Opens a session to a listening endpoint. Resolving a host name blocks; the rest does not.
    pub fn connect(&self, address: impl ToSocketAddrs) -> Connect {
        let addresses = address
            .to_socket_addrs()
            .map_err(|cause| Error::io("resolve the peer's address", cause));
        let dial = addresses.map(Vec::from_iter).and_then(|addresses| {
            self.shared
                .change(|engine| engine.start_dial(&addresses[..]))
        });
        Connect::new(Rc::downgrade(&self.shared), dial)
    }

    /// The address that it listens on, if it does.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.local_address
    }

    /// The domain in which to make pools whose buffers are sent with no copy.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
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
    pub fn progress(&self) -> Result<bool> {
        let turn = &mut *self.turn.try_borrow_mut().map_err(|_| already_driven())?;
        self.take_turn(turn)
            .inspect_err(|error| self.shut_down(error))
    }

    #[inline]
    fn take_turn(&self, turn: &mut TurnState) -> Result<bool> {
        let Shared { engine, armed, .. } = &*self.shared;
        let mut worked = engine.borrow_mut().begin_turn()?;
        worked |= turn.handlers.run(engine);
        worked |= engine.borrow_mut().end_turn(armed.get())?;
        if engine.borrow().has_woken() {
            self.wake_futures(&mut turn.woken);
            worked = true;
        }
        // A driver that sleeps elsewhere must arm again, and learn the new deadline.
        if worked {
            self.shared.rouse_driver();
        }
        Ok(worked)
    }

    /// Futures in other tasks would otherwise wait for a driver that has stopped.
    #[cold]
    fn shut_down(&self, reason: impl ToString) {
        let reason = reason.to_string();
        self.shared.engine.borrow_mut().shut_down(&reason);
        self.wake_futures(&mut Vec::new());
    }

    #[inline]
    fn wake_futures(&self, scratch: &mut Vec<Waker>) {
        self.shared.engine.borrow_mut().take_woken(scratch);
        // Calls that one task has joined end together, and waking costs an atomic operation.
        scratch.dedup_by(|waker, previous| waker.will_wake(previous));
        scratch.drain(..).for_each(Waker::wake);
    }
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
        self.shared.wakeups.add_driver(waker);
        self.shared.armed.set(true);
        let armed = self.shared.engine.borrow_mut().arm();
        armed.inspect_err(|error| self.shut_down(error))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.shared.engine.borrow().next_deadline()
    }

    fn spin_time(&self) -> Duration {
        self.spin_time
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.shut_down(ENDPOINT_DROPPED);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("device", self.domain.device())
            .field("local_address", &self.local_address)
            .finish()
    }
}
