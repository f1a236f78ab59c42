//! What connections share.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rdma_core::conn::Freedom;
use rdma_core::drive::Spin;
use rdma_core::{Device, NoDevice, ProtectionDomain};
use rdma_mempool::Allocator;

use crate::engine::{Driver, Engine};
use crate::handoff::Shared;
use crate::wire::MAX_RAILS;
use crate::{Error, Options, Result, Runtime};

/// What an error at the locked-memory limit calls the allocators that are made here.
pub(crate) const HOLDER: &str = "`net` nodes";

/// The completion queues, the allocator and the background task that connections share. Clones share
/// it, and it lasts as long as any of its connections.
///
/// Each connection uses the device that reaches its peer, until the node's
/// [allocator](Self::allocator) is taken.
///
/// One lock guards a node, so threads that each need full speed should each have their own.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

struct Inner {
    shared: Arc<Shared<Engine>>,
    /// The allocator that it was built with, and how far it may go from that device.
    first: (Allocator, Freedom),
    /// That of the address which it listens on, or else of its first connection.
    usual: OnceLock<Allocator>,
    /// The one that the program has taken.
    pinned: OnceLock<Allocator>,
    /// Empty, unless it was given some.
    rails: Mutex<Vec<Device>>,
    runtime: Runtime,
}

/// Configures a [`Node`].
#[derive(Clone, Debug)]
#[must_use]
pub struct NodeBuilder {
    place: Place,
    runtime: Option<Runtime>,
    spin_time: Duration,
}

#[derive(Clone, Debug)]
enum Place {
    Default,
    Device(Device),
    Allocator(Allocator),
    Rails(Vec<Device>),
}

impl Node {
    /// Starts a node on the [default device](Device::open_default), with the default settings.
    ///
    /// # Errors
    /// Those of [`NodeBuilder::build`].
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from the default settings.
    pub fn builder() -> NodeBuilder {
        NodeBuilder {
            place: Place::Default,
            runtime: None,
            spin_time: Duration::from_micros(200),
        }
    }

    /// The device that it is on: the NIC whose address it listens on, or else the device of its first
    /// connection, or else the one that it was built on.
    pub fn device(&self) -> &Device {
        self.0
            .pinned
            .get()
            .unwrap_or(self.usual())
            .domain()
            .device()
    }

    /// The allocator of its connections, but for those with their [own domain](crate::Options::own_domain).
    ///
    /// Taking it keeps all later connections to its [device](Self::device). Earlier ones on another
    /// device have [their own](crate::Connection::allocator).
    pub fn allocator(&self) -> &Allocator {
        self.0.pinned.get_or_init(|| self.usual().clone())
    }

    /// How many connections it has, including those that are being set up or closed.
    pub fn connections(&self) -> usize {
        self.shared().with(|engine| engine.connections())
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared<Engine> {
        &self.0.shared
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    /// Where a connection begins, and how far it may go from there.
    pub(crate) fn start(&self) -> (&Device, Freedom) {
        match (self.0.pinned.get(), &self.0.first) {
            (Some(pinned), _) => (pinned.domain().device(), Freedom::None),
            (None, (first, freedom)) => (first.domain().device(), *freedom),
        }
    }

    pub(crate) fn start_with<'a>(&'a self, options: &'a Options) -> (&'a Device, Freedom) {
        (options.start.as_ref())
            .map_or_else(|| self.start(), |(device, freedom)| (device, *freedom))
    }

    /// How many devices its peers are spread over.
    pub(crate) fn rail_count(&self) -> usize {
        self.shared().origin.lock(&self.0.rails).len().max(1)
    }

    /// Like [`start`](Self::start), for one of those. A device that has failed is opened again.
    pub(crate) fn rail(&self, number: usize) -> Result<(Device, Freedom)> {
        let mut rails = self.shared().origin.lock(&self.0.rails);
        let count: usize = rails.len().max(1);
        let Some(device) = rails.get_mut(number % count) else {
            return Ok((self.start().0.clone(), self.start().1));
        };
        if device.has_failed() {
            *device = Device::open(&device.selector())?;
        }
        match crate::engine::is_up(device) {
            true => Ok((device.clone(), Freedom::Tcp)),
            false => Err(rdma_core::Error::from(NoDevice::NoActivePort(format!(
                "{device} is down"
            )))
            .into()),
        }
    }

    /// The devices on which its pools are registered at once.
    pub(crate) fn working_devices(&self) -> Vec<Device> {
        let count: usize = self.shared().origin.lock(&self.0.rails).len();
        match count {
            0 => vec![self.device().clone()],
            count => {
                Vec::from_iter((0..count).filter_map(|number| Some(self.rail(number).ok()?.0)))
            }
        }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn allocator_on(&self, device: &Device) -> Result<Allocator> {
        (self.shared()).with(|engine| engine.allocator_on(device, new_allocator))
    }

    pub(crate) fn note_use(&self, device: &Device) {
        if self.0.usual.get().is_none()
            && let Ok(allocator) = self.allocator_on(device)
        {
            self.0.usual.get_or_init(|| allocator);
        }
    }

    fn usual(&self) -> &Allocator {
        self.0.usual.get().unwrap_or(&self.0.first.0)
    }
}

impl NodeBuilder {
    /// Uses `device` and no other NIC, with a new protection domain and a default allocator.
    pub fn device(mut self, device: &Device) -> Self {
        self.place = Place::Device(device.clone());
        self
    }

    /// Uses `allocator`, and so its protection domain and device, in place of [`device`](Self::device).
    pub fn allocator(mut self, allocator: &Allocator) -> Self {
        self.place = Place::Allocator(allocator.clone());
        self
    }

    /// Spreads the transfers of its [peers](crate::Peer) over 1 to 16 `devices`, in place of
    /// [`device`](Self::device). It goes on when one of them fails. Plain connections use the first.
    pub fn rails(mut self, devices: impl IntoIterator<Item = Device>) -> Self {
        self.place = Place::Rails(devices.into_iter().collect());
        self
    }

    /// Where its background work runs. By default that is the tokio runtime in which it is built,
    /// and outside any, async-io.
    pub fn runtime(mut self, runtime: Runtime) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// How long it polls for a waiting future after the last work, before it sleeps; 200 µs by
    /// default. After several such spins have found nothing, most waits sleep at once, until one
    /// pays again. [`Duration::MAX`] polls for as long as any future waits.
    pub fn spin_time(mut self, spin_time: Duration) -> Self {
        self.spin_time = spin_time;
        self
    }

    /// Starts the node.
    ///
    /// # Errors
    /// There is no usable device or no runtime, or the process has no descriptor or thread left.
    pub fn build(self) -> Result<Node> {
        let runtime = self.runtime.map_or_else(Runtime::current, Ok)?;
        let mut rails: Vec<Device> = Vec::new();
        let (allocator, freedom) = match self.place {
            Place::Rails(devices) if (1..=MAX_RAILS).contains(&devices.len()) => {
                rails = devices;
                (new_allocator(&rails[0])?, Freedom::Tcp)
            }
            Place::Rails(devices) => {
                return Err(Error::invalid(format_args!(
                    "a node has 1 to {MAX_RAILS} rails, not {}",
                    devices.len()
                )));
            }
            Place::Default => (new_allocator(&Device::open_default()?)?, Freedom::Any),
            Place::Device(device) => (new_allocator(&device)?, Freedom::Tcp),
            Place::Allocator(allocator) => (allocator, Freedom::None),
        };
        let device = allocator.domain().device();
        let spin = Spin::lasting(self.spin_time).on(device);
        let shared = Arc::new(Shared::new(
            Engine::new(&allocator, !rails.is_empty())?,
            spin,
            runtime.give_way(),
        ));
        Driver::spawn(shared.clone(), &runtime)?;
        Ok(Node(Arc::new(Inner {
            shared,
            first: (allocator, freedom),
            usual: OnceLock::new(),
            pinned: OnceLock::new(),
            rails: rails.into(),
            runtime,
        })))
    }
}

fn new_allocator(device: &Device) -> Result<Allocator> {
    Ok(Allocator::new(&ProtectionDomain::new(device)?)?.held_by(HOLDER))
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.shared.on_drop(Engine::orphan);
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(self.device()).finish()
    }
}
