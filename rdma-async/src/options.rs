//! The settings of a connection.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rdma_core::conn::{Freedom, Handshake};
use rdma_core::{Device, ProtectionDomain, QueuePairBuilder, Rights};
use rdma_mempool::LeasePolicy;

use crate::pool_memory::Registration;
use crate::tables::SessionKey;
use crate::wire::{Hello, JobId, RegionKey};
use crate::{Applicant, Error, Refusal};

/// Fewer could all be taken by sends that await a signal, and by the reserve for frames.
const MIN_SEND_DEPTH: u32 = 8;

type AcceptHook = dyn Fn(&Applicant<'_>) -> Result<(), Refusal> + Send + Sync;

/// Configures the connections of [`Node::connect_with`](crate::Node::connect_with) and
/// [`Node::listen_with`](crate::Node::listen_with). The two sides need agree only on
/// [`raw`](Self::raw) and on the way of connecting.
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) hello: Hello,
    pub(crate) is_raw: bool,
    pub(crate) handshake: Handshake,
    pub(crate) token: Vec<u8>,
    pub(crate) accept_hook: Option<Arc<AcceptHook>>,
    pub(crate) backlog: usize,
    pub(crate) serves_all_devices: bool,
    /// For a mesh: `accept` also tells of a peer whose handshake has failed for a known reason.
    pub(crate) needs_every_peer: bool,
    /// For a mesh: a listener refuses dialers that name another.
    pub(crate) job: Option<JobId>,
    pub(crate) connect_timeout: Duration,
    pub(crate) retries: bool,
    pub(crate) has_own_domain: bool,
    pub(crate) send_depth: u32,
    pub(crate) bytes_in_flight: usize,
    pub(crate) queue_pair: QueuePairBuilder,
    pub(crate) lending: LeasePolicy,
    pub(crate) fence_timeout: Duration,
    /// For a rail or a lane: where it begins, and how far it may go from there.
    pub(crate) start: Option<(Device, Freedom)>,
    pub(crate) lane: Option<LaneEnd>,
}

/// One end of a channel between two shared pools.
#[derive(Clone)]
pub(crate) struct LaneEnd {
    pub(crate) session: SessionKey,
    /// That of the pool.
    pub(crate) domain: ProtectionDomain,
    /// Whether it is the end that the other reads and writes.
    pub(crate) serves: bool,
    /// The byte that confirms writes to the pool, if it has its own.
    pub(crate) probe: Option<RegionKey>,
}

impl Default for Options {
    fn default() -> Self {
        let mut policy = LeasePolicy::default();
        policy.max_bytes_per_peer = 64 << 20;
        policy.max_rights = Rights::all();
        policy.grace = Duration::from_secs(5);
        Self {
            hello: Hello {
                receives: 32,
                buffer_size: 4096,
                window: 1 << 20,
                max_message_size: 1 << 30,
                peer_timeout: rdma_core::conn::default_peer_timeout(),
            },
            is_raw: false,
            handshake: Handshake::Tcp,
            token: Vec::new(),
            accept_hook: None,
            backlog: 32,
            serves_all_devices: false,
            needs_every_peer: false,
            job: None,
            connect_timeout: Duration::from_secs(10),
            retries: false,
            has_own_domain: false,
            send_depth: 128,
            bytes_in_flight: 8 << 20,
            queue_pair: QueuePairBuilder::default(),
            lending: policy,
            fence_timeout: Duration::from_millis(100),
            start: None,
            lane: None,
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes each message one plain SEND of at most [`buffer_size`](Self::buffer_size) bytes, and
    /// the token the whole private data, for a peer that runs other software. There are then no
    /// heartbeats, leases or half-close, and a sender waits by receiver-not-ready retries.
    pub fn raw(mut self) -> Self {
        self.is_raw = true;
        self
    }

    /// Connects through rdma_cm instead of the TCP handshake, as it always does on iWARP. The route
    /// decides the port.
    #[cfg(feature = "cm")]
    pub fn rdma_cm(mut self) -> Self {
        self.handshake = Handshake::Cm;
        self
    }

    /// Bytes for the peer's accept hook and [`peer_token`](crate::Connection::peer_token), sent in
    /// the clear: up to 995, or 167 from a listener through rdma_cm. Raw mode has room for 29 more,
    /// but for only 56 in a request through rdma_cm. For a [`Peer`](crate::Peer) the limits are 959 and 159.
    pub fn token(mut self, token: impl Into<Vec<u8>>) -> Self {
        self.token = token.into();
        self
    }

    /// Has a listener let `hook` judge each peer, before any queue or memory is made for it.
    pub fn accept_if(
        mut self,
        hook: impl Fn(&Applicant<'_>) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Self {
        self.accept_hook = Some(Arc::new(hook));
        self
    }

    /// How many connections a listener sets up ahead of `accept`; 32 by default. Further peers wait.
    pub fn backlog(mut self, connections: usize) -> Self {
        self.backlog = connections.max(1);
        self
    }

    /// Has a listener on a wildcard address take peers through every NIC, and not only the node's.
    pub fn all_devices(mut self) -> Self {
        self.serves_all_devices = true;
        self
    }

    /// How long connecting may take; 10 s by default.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// Dials again until the time-out while the name has no address, nobody listens, or a proxy has
    /// nothing behind it. The name is looked up again too. A listener that refuses is not asked again.
    /// Listening likewise waits for its own name.
    pub fn retrying(mut self) -> Self {
        self.retries = true;
        self
    }

    /// How long a frozen or unreachable peer may be silent; by default `RDMA_PEER_TIMEOUT`, or 5 s.
    /// It also bounds closing.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.hello.peer_timeout = timeout;
        self
    }

    /// Gives each connection a protection domain and an allocator of its own, with the node's
    /// budget. No key of one connection then works on another, whatever the device.
    pub fn own_domain(mut self) -> Self {
        self.has_own_domain = true;
        self
    }

    /// How many sends the peer may have in flight; 32 by default, and at least 4. A connection that
    /// cannot share its receive buffers keeps so many posted.
    pub fn receives(mut self, count: u16) -> Self {
        self.hello.receives = count;
        self
    }

    /// The size of each; 4 KiB by default. Longer messages travel in pieces.
    pub fn buffer_size(mut self, bytes: u32) -> Self {
        self.hello.buffer_size = bytes;
        self
    }

    /// How many bytes of unread messages make the peer wait; 1 MiB by default.
    pub fn window(mut self, bytes: u32) -> Self {
        self.hello.window = bytes;
        self
    }

    /// The longest message that the peer may send; 1 GiB by default.
    pub fn max_message_size(mut self, bytes: u64) -> Self {
        self.hello.max_message_size = bytes;
        self
    }

    /// How many requests are on the device at once; 128 by default, and at least 8. Others wait.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.send_depth = depth;
        self
    }

    /// How many bytes of reads and writes are on the device at once; 8 MiB by default. Messages and
    /// heartbeats queue behind them, so the link must carry that much well within the peer's time-out.
    pub fn bytes_in_flight(mut self, bytes: usize) -> Self {
        self.bytes_in_flight = bytes.max(1);
        self
    }

    /// The queue pair's other settings, such as its use of TCP. Its depths and user data are overridden, and outside raw
    /// mode its receiver-not-ready retries. It must have no shared receive queue.
    pub fn queue_pair(mut self, settings: QueuePairBuilder) -> Self {
        self.queue_pair = settings;
        self
    }

    /// How many bytes the peer may hold by its own requests; 64 MiB by default.
    pub fn lending_quota(mut self, bytes: usize) -> Self {
        self.lending.max_bytes_per_peer = bytes;
        self
    }

    /// The rights that the peer may request; all by default.
    pub fn lending_rights(mut self, rights: Rights) -> Self {
        self.lending.max_rights = rights;
        self
    }

    /// How long this side's offers last, and the most that it grants to a request; 60 s by default.
    pub fn lease_time(mut self, time: Duration) -> Self {
        self.lending.max_duration = time;
        self
    }

    /// How long past its end a lease that the peer has not released stays valid; 5 s by default.
    /// An access after that fails the connection.
    pub fn lease_grace(mut self, grace: Duration) -> Self {
        self.lending.grace = grace;
        self
    }

    /// How long the cancel of a [`Transfer`](crate::Transfer) waits for the peer or the device; 100 ms
    /// by default. Then it destroys the queue pairs in question, and other transfers go on over new ones.
    pub fn fence_timeout(mut self, timeout: Duration) -> Self {
        self.fence_timeout = timeout;
        self
    }

    /// Those of a lane. It carries no messages, and can lend nothing.
    pub(crate) fn for_lane(&self, session: SessionKey, pool: &Registration, serves: bool) -> Self {
        let end: LaneEnd = LaneEnd {
            session,
            domain: pool.domain.clone(),
            serves,
            probe: pool.probe.as_ref().map(|(_, key)| *key),
        };
        let mut options: Self = self
            .clone()
            .own_domain()
            .lending_quota(0)
            .bytes_in_flight(usize::MAX);
        options = options
            .receives(4)
            .buffer_size(64)
            .window(1)
            .max_message_size(1);
        if !end.serves {
            options.queue_pair = options.queue_pair.refuse_remote_access();
        }
        Self {
            start: Some((end.domain.device().clone(), Freedom::None)),
            lane: Some(end),
            retries: false,
            ..options
        }
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        if self.send_depth < MIN_SEND_DEPTH {
            return Err(Error::invalid(format_args!(
                "`send_depth` is at least {MIN_SEND_DEPTH}"
            )));
        }
        self.hello.check().map_err(Error::invalid)
    }

    /// What goes into the handshake.
    pub(crate) fn greeting(&self) -> Vec<u8> {
        if self.is_raw {
            self.token.clone()
        } else {
            self.hello.encode(&self.token)
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("is_raw", &self.is_raw)
            .field("hello", &self.hello)
            .field("lending", &self.lending)
            .finish_non_exhaustive()
    }
}
