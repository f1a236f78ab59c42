//! How bytes move: the sessions' messages, grants and transfers, on reliable queue pairs.
//!
//! It knows nothing of whose turn it is. The scheduler holds a [`Connection`] for each session, and
//! lends it that session's protocol.

mod bulk_memory;
mod completions;
mod connection;
mod granting;
mod grants;
mod message_buffers;
mod rail;
mod sizing;
mod transfers;
mod undivided;

use std::net::{IpAddr, SocketAddr};

use rdma_core::conn::{Handshake, Listening, Poller, Queues, Request};
use rdma_core::{Device, Error, ProtectionDomain, QueuePairBuilder, Result};

pub(crate) use bulk_memory::BulkSource;
pub(crate) use completions::Observer;
use completions::Sorter;
pub(crate) use connection::{Connection, Finished, Resources};
use rail::Rail;
use undivided::Undivided;

use crate::domains::Domains;
use crate::protocol::{Admission, Greeting, Hello, IDLE_CREDITS};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) hello: Hello,
    pub(crate) max_sessions: usize,
    pub(crate) request_memory: usize,
    pub(crate) receive_memory: usize,
    pub(crate) bulk: BulkSource,
    pub(crate) queue_pair: QueuePairBuilder,
    pub(crate) handshake: Handshake,
}

pub(crate) struct Transport {
    queues: Queues,
    pub(crate) resources: Resources,
    /// The receives promised to all connections.
    promised: usize,
    settings: Settings,
}

impl Transport {
    pub(crate) fn new(domain: &ProtectionDomain, settings: Settings) -> Result<Self> {
        let hello = settings.hello;
        hello.check().map_err(Error::InvalidInput)?;
        let rail = Rail::new(domain, &settings, &settings.bulk)?;
        let mut queues = Queues::new(domain.device(), rail.sizes.growth)?;
        let resources = Resources {
            poller: Poller::new(&mut queues)?,
            rails: vec![rail],
            undivided: Undivided::new(),
            admission: Admission::new(settings.request_memory, hello.max_payload),
            hello,
        };
        Ok(Self {
            queues,
            resources,
            promised: 0,
            settings,
        })
    }

    /// Makes the NIC that has the address `ip`, if one has, the endpoint's usual one.
    pub(crate) fn listen_at(&mut self, domains: &Domains, ip: IpAddr) -> Result<()> {
        let (home, freedom) = domains.start();
        if let Some(device) = (self.resources.poller.rails).device_at(home.device(), freedom, ip) {
            domains.note_use(self.rail_on(domains, &device)?);
        }
        Ok(())
    }

    /// The device on which to take a client, unless that has been moved and will ask again.
    pub(crate) fn place(
        &mut self,
        domains: &Domains,
        request: Request,
        listening: Listening,
    ) -> Option<(Request, Device)> {
        let ((home, freedom), rails) = (domains.start(), &mut self.resources.poller.rails);
        rails.place(
            request,
            (home.device(), freedom),
            listening,
            &self.settings.queue_pair,
        )
    }

    /// The number of its rail on `device`, which is made when it is first needed.
    pub(crate) fn rail_on(&mut self, domains: &Domains, device: &Device) -> Result<usize> {
        let Resources { rails, poller, .. } = &mut self.resources;
        if let Some(known) = (rails.iter()).position(|it| it.bulk.domain().device().is(device)) {
            return Ok(known);
        }
        let bulk: BulkSource = match &self.settings.bulk {
            BulkSource::Allocator(allocator) => BulkSource::Budget(allocator.budget()),
            other => other.clone(),
        };
        let domain: ProtectionDomain = ProtectionDomain::new(device)?;
        poller.add_device(&mut self.queues, device)?;
        rails.push(Rail::new(&domain, &self.settings, &bulk)?);
        domains.add(domain);
        Ok(rails.len() - 1)
    }

    /// Makes a connection to a `dialer`, or one that is to dial. It can receive by the end of its
    /// handshake.
    pub(crate) fn create(
        &mut self,
        key: u64,
        rail: usize,
        dialer: Option<&Greeting>,
    ) -> Result<Connection> {
        let Rail {
            buffers,
            bulk,
            sizes,
            ..
        } = &mut self.resources.rails[rail];
        buffers.reserve_for_sends()?;
        let (settings, domain, mut depths) =
            (&self.settings.queue_pair, bulk.domain(), sizes.depths);
        let is_capped: bool = depths.sharing.is_some_and(|sharing| sharing.cap.is_some());
        // Through rdma_cm it is we who tell the peer to retry.
        let asks_peer: bool = is_capped && self.settings.handshake == Handshake::Tcp;
        let pipe = match dialer.filter(|_| asks_peer) {
            None if asks_peer => self.queues.create_either(key, settings, domain, depths)?,
            dialer => {
                let may_give_up = dialer.is_some_and(|it| !it.trailer.allows_shared_receives());
                depths.sharing.take_if(|_| may_give_up);
                self.queues.create(key, settings, domain, depths)?
            }
        };
        let mut connection = Connection::new(pipe, rail);
        if connection.pipe.is_undecided() {
            return Ok(connection);
        }
        match self.promise(&mut connection, IDLE_CREDITS) {
            Ok(()) => Ok(connection),
            Err(error) => {
                self.close(connection, None);
                Err(error)
            }
        }
    }

    /// Follows [`News::Answered`](rdma_core::conn::News), and gives the listener's address and hello.
    pub(crate) fn open(&mut self, connection: &mut Connection) -> Result<(SocketAddr, Hello)> {
        let (peer, greeting) = connection.answer()?;
        let poller = &mut self.resources.poller;
        if poller.choose(&mut self.queues, &mut connection.pipe, greeting.trailer) {
            self.promise(connection, IDLE_CREDITS)?;
            connection.pipe.confirm_choice()?;
        }
        connection.open(&mut self.resources, &greeting);
        Ok((peer, greeting.hello))
    }

    /// The peer has lost its access to all memory when this returns. It is told of a `failure`.
    pub(crate) fn close(&mut self, mut connection: Connection, failure: Option<&str>) {
        self.narrow(&mut connection, IDLE_CREDITS);
        self.promised -= connection.pipe.promised_receives() as usize;
        (self.resources.poller).close(&mut self.queues, connection.pipe, failure);
    }

    /// Reports one batch of completions, and tells whether there was one.
    #[inline(always)]
    pub(crate) fn poll(&mut self, observer: &mut impl Observer) -> Result<bool> {
        let resources = &mut self.resources;
        self.queues.poll_in_place(&mut Sorter {
            observer,
            resources,
        })
    }

    /// Takes back the receives that a connection was promised beyond `window`.
    #[cold]
    pub(crate) fn narrow(&mut self, connection: &mut Connection, window: u16) {
        let surplus = (connection.pipe.promised_receives()).saturating_sub(window.into());
        self.queues.withdraw(&mut connection.pipe, surplus);
        self.resources.rails[connection.rail].extra_left += surplus;
        self.promised -= surplus as usize;
    }

    pub(crate) fn handshake(&self) -> Handshake {
        self.settings.handshake
    }

    pub(crate) fn promised_receives(&self) -> usize {
        self.promised
    }

    /// Those of them that have a buffer.
    pub(crate) fn backed_receives(&self) -> usize {
        self.queues.backed_receives()
    }

    /// Has the next completion make the poller's descriptor readable.
    pub(crate) fn arm(&mut self) -> Result<()> {
        self.queues.clear_events()?;
        self.queues.arm()
    }

    /// Gives back what a peak has left.
    pub(crate) fn trim(&mut self) {
        self.queues.trim();
        (self.resources.rails.iter_mut()).for_each(|rail| rail.buffers.trim());
        self.resources.poller.trimmed();
    }

    /// Gives the number of receives that it could add. A busy session does without the rest.
    #[cold]
    pub(crate) fn widen(&mut self, connection: &mut Connection, wanted: u16) -> u16 {
        let rail: &Rail = &self.resources.rails[connection.rail];
        let count = rail.extra_left.min(wanted.into()) as u16;
        let receives: usize = self.queues.buffers_after(&connection.pipe, count.into());
        if !rail.buffers.can_afford_receives(receives) || self.promise(connection, count).is_err() {
            return 0;
        }
        self.resources.rails[connection.rail].extra_left -= u32::from(count);
        count
    }

    fn promise(&mut self, connection: &mut Connection, count: u16) -> Result<()> {
        let buffers = &mut self.resources.rails[connection.rail].buffers;
        buffers.reserve_for_receives(self.queues.buffers_after(&connection.pipe, count.into()));
        let take = || buffers.take().map(|buffer| (buffer, None));
        (self.queues).promise(&mut connection.pipe, count.into(), take)?;
        self.promised += usize::from(count);
        Ok(())
    }
}
