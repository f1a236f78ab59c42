//! Making a channel, and its part in the handshake.

use std::net::SocketAddr;
use std::task::{Poll, Waker};

use rdma_core::conn::{Depths, Detour, Dial, Handshake, Pipe, Queues, Request, Terms, Trailer};
use rdma_core::drive::deadline_after;
use rdma_core::{QueueAddress, TransportKind};
use rdma_mempool::Allocator;
use slotmap::Key;

use super::buffers::{self, SendBuffers};
use super::{Channel, ChannelKey, Engine, Wakeups};
use crate::wire::{Flow, Hello, JobId};
use crate::{Error, Options, Result};

/// When the receiver is not ready, as it may be if it shares its receives.
const RETRIES_WITHOUT_LIMIT: u8 = 7;

/// A channel's handshake, until its outcome is taken.
#[derive(Default)]
pub(super) struct Setup {
    /// A dialer's has what the listener said.
    outcome: Option<Result<Option<Greeting>>>,
    /// Not a waiter, which would keep the node's other futures from polling for themselves.
    waker: Option<Waker>,
    /// Where a dial that has ended is to go on.
    pub(super) detour: Option<Box<Detour>>,
    /// Known from the handshake on, and kept beyond the pipe.
    transport: Option<TransportKind>,
}

/// What the peer has said in the handshake. Raw mode has only the token.
pub(crate) struct Greeting {
    pub(crate) address: SocketAddr,
    pub(crate) token: Vec<u8>,
    pub(crate) hello: Option<(Hello, Trailer)>,
    pub(crate) job: Option<JobId>,
}

impl Greeting {
    pub(crate) fn read((address, data): (SocketAddr, &[u8]), is_raw: bool) -> Result<Self, String> {
        let decoded = (!is_raw).then(|| Hello::decode(data)).transpose()?;
        Ok(Self {
            address,
            token: decoded.map_or(data, |(_, token, _)| token).into(),
            hello: decoded.map(|(hello, _, rest)| (hello, Trailer::decode(rest))),
            job: decoded.and_then(|(.., rest)| JobId::decode(Trailer::tail(rest))),
        })
    }
}

/// How a channel comes to its peer, which decides whether it can share its receives.
#[derive(Clone, Copy)]
pub(crate) enum Role<'a> {
    Dialer,
    Listener(&'a Greeting),
}

impl Engine {
    /// Makes a channel, which can receive by the end of its handshake. It must be
    /// [released](Self::release).
    pub(crate) fn create(
        &mut self,
        options: &Options,
        allocator: &Allocator,
        role: Role<'_>,
    ) -> Result<ChannelKey> {
        if let Some(reason) = &self.stopped {
            return Err(Error::Disconnected(reason.as_str().into()));
        }
        options.check()?;
        if let Some(lane) = &options.lane {
            self.sessions.check_alive(lane.session)?;
        }
        // Through rdma_cm it is we who tell the peer to retry.
        let peer_retries = match (options.handshake, role) {
            (Handshake::Tcp, Role::Dialer) => None,
            (Handshake::Tcp, Role::Listener(Greeting { hello, .. })) => {
                Some(hello.is_some_and(|(_, trailer)| trailer.allows_shared_receives()))
            }
            _ => Some(true),
        };
        let depths = Depths {
            sends: options.send_depth,
            receives: options.hello.receives.into(),
            sharing: buffers::sharing(options, allocator).filter(|_| peer_retries != Some(false)),
        };
        let mut settings = options.queue_pair.clone();
        if !options.is_raw {
            settings = settings.receiver_not_ready_retries(RETRIES_WITHOUT_LIMIT);
        }
        let buffers = SendBuffers::new(allocator, &options.hello, depths.sharing.is_some())?;
        let channel = Channel::new(options, allocator.clone(), buffers);
        let key = self.channels.insert(channel.into());
        // The driver has not armed a completion queue that is made here.
        self.wakeups.waiters.wake_driver();
        let create = match depths.sharing.is_some() && peer_retries.is_none() {
            true => Queues::create_either,
            false => Queues::create,
        };
        let (queues, domain) = (&mut self.queues, allocator.domain());
        let pipe = create(queues, key.data().as_ffi(), &settings, domain, depths);
        let made = pipe.map_err(Error::from).and_then(|pipe| {
            let is_undecided: bool = pipe.is_undecided();
            self.channels[key].adopt(pipe);
            self.channels[key].open_probe(options.lane.as_ref())?;
            match is_undecided {
                true => Ok(()),
                false => self.channels[key].post_receives(&mut self.queues),
            }
        });
        if made.is_err() {
            self.release(key);
        }
        made.map(|()| key)
    }

    /// The listener has accepted. The peer may send at once, so this opens the channel.
    pub(super) fn take_answer(&mut self, key: ChannelKey) {
        let outcome = self.channels[key].answered(&mut self.queues, &mut self.wakeups);
        self.on(key, |channel, wakeups| {
            if let Err(error) = &outcome {
                channel.fail(error, wakeups);
            }
            channel.settle_handshake(outcome.map(Some), wakeups);
        });
    }
}

impl Channel {
    /// Starts the handshake, whose outcome [`poll_connected`](Self::poll_connected) gives.
    pub(crate) fn dial(&mut self, dial: Dial, wakeups: &mut Wakeups) -> Result<()> {
        let timeout = (!self.is_raw).then_some(self.hello.peer_timeout);
        wakeups.poller.dial(self.live_pipe()?, dial, timeout)?;
        wakeups.note_timers();
        Ok(())
    }

    /// Like [`dial`](Self::dial), on the listener's side.
    pub(crate) fn accept(
        &mut self,
        request: Request,
        greeting: &Greeting,
        options: &Options,
        wakeups: &mut Wakeups,
    ) -> Result<()> {
        let terms = self.agree(greeting.hello);
        (wakeups.poller).accept(self.live_pipe()?, request, options.greeting(), terms)?;
        self.setup.transport = self.pipe.as_ref().map(Pipe::transport);
        wakeups.note_timers();
        if terms.is_none() {
            wakeups.schedule(&mut self.pipe, deadline_after(options.connect_timeout));
        }
        Ok(())
    }

    /// Ready once both sides can receive, or never will.
    pub(crate) fn poll_connected(
        &mut self,
        waker: &Waker,
        wakeups: &mut Wakeups,
    ) -> Poll<Result<Option<Greeting>>> {
        let waker = self.setup.outcome.is_none().then(|| waker.clone());
        (wakeups.waiters).discard(std::mem::replace(&mut self.setup.waker, waker));
        self.setup.outcome.take().map_or(Poll::Pending, Poll::Ready)
    }

    pub(crate) fn take_detour(&mut self) -> Option<Box<Detour>> {
        self.setup.detour.take()
    }

    pub(crate) fn transport(&self) -> TransportKind {
        (self.setup.transport).unwrap_or(TransportKind::of(self.allocator.domain().device()))
    }

    /// For a program that exchanges addresses by itself.
    pub(crate) fn address(&mut self) -> Result<QueueAddress> {
        Ok(self.live_pipe()?.address()?)
    }

    /// Opens it with no handshake.
    pub(crate) fn connect(&mut self, local: &QueueAddress, remote: &QueueAddress) -> Result<()> {
        Ok(self.live_pipe()?.connect(local, remote)?)
    }

    fn post_receives(&mut self, queues: &mut Queues) -> Result<()> {
        let (hello, pipe) = (self.hello, self.pipe.as_mut().ok_or(Error::Closed)?);
        let take = || buffers::keep(&self.allocator, hello.buffer_size as usize);
        queues.promise(pipe, hello.receives.into(), take)
    }

    fn answered(&mut self, queues: &mut Queues, wakeups: &mut Wakeups) -> Result<Greeting> {
        let is_raw = self.is_raw;
        let peer = self.live_pipe()?.peer().ok_or(Error::Closed)?;
        let greeting = Greeting::read(peer, is_raw).map_err(|why| Error::handshake(peer.0, why))?;
        let (_, trailer) = greeting.hello.unzip();
        if (wakeups.poller).choose(queues, self.live_pipe()?, trailer.unwrap_or_default()) {
            self.post_receives(queues)?;
            self.live_pipe()?.confirm_choice()?;
        }
        self.setup.transport = self.pipe.as_ref().map(Pipe::transport);
        let terms = self.agree(greeting.hello);
        wakeups.poller.open(self.live_pipe()?, terms);
        Ok(greeting)
    }

    /// Only the first outcome counts.
    #[cold]
    pub(super) fn settle_handshake(
        &mut self,
        outcome: Result<Option<Greeting>>,
        wakeups: &mut Wakeups,
    ) {
        self.setup.outcome.get_or_insert(outcome);
        wakeups.waiters.wake_task(self.setup.waker.take());
        wakeups.note_timers();
    }

    pub(super) fn agree(&mut self, peer: Option<(Hello, Trailer)>) -> Option<Terms> {
        let (peer, trailer) = peer?;
        self.flow = Some(Flow::new(self.hello, peer));
        self.outbox.peer_reads_messages = trailer.reads_lent_messages();
        self.outbox.peer_takes_tags = trailer.takes_tags();
        Some(Terms {
            timeout: self.hello.peer_timeout,
            peer_timeout: peer.peer_timeout,
            trailer,
        })
    }

    fn live_pipe(&mut self) -> Result<&mut Pipe> {
        self.check_alive()?;
        self.pipe.as_mut().ok_or(Error::Closed)
    }
}
