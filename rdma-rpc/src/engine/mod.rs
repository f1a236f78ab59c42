//! Runs the protocol on verbs.
//!
//! The engine never calls user code: it queues [`Job`]s for the handlers and wakers for the
//! futures, and the endpoint runs both once the engine is no longer borrowed.

mod calls;
mod connection;
mod events;
mod grants;
mod memory;
mod receive;
mod serving;
mod setup;
mod teardown;
mod transmit;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rdma_core::{
    Buffer, CompletionQueue, Error, Listener, ProtectionDomain, QueuePairBuilder, Result,
};
use rdma_mempool::Pool;
use slotmap::{SecondaryMap, SlotMap};

use calls::Calls;
pub(crate) use calls::Outcome;
use connection::Connection;
use events::Events;
use memory::BulkMemory;
pub(crate) use serving::{Answer, Job, cancelled};
use setup::Dial;

use crate::endpoint::Shared;
use crate::method::MethodId;
use crate::protocol::Hello;

slotmap::new_key_type! {
    pub(crate) struct SessionKey;
    pub(crate) struct CallKey;
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) hello: Hello,
    pub(crate) max_sessions: usize,
    pub(crate) connect_timeout: Duration,
    pub(crate) request_memory: usize,
    pub(crate) bulk_buffers: Vec<(usize, usize)>,
    pub(crate) queue_pair: QueuePairBuilder,
}

pub(crate) struct Engine {
    /// `None` while the session is being dialed.
    connections: SlotMap<SessionKey, Option<Box<Connection>>>,
    dials: SecondaryMap<SessionKey, Dial>,
    listener: Option<Listener>,
    calls: Calls,
    /// Sessions with something to send, or a transfer that waits for room or memory.
    busy: Vec<SessionKey>,
    /// Receive buffers are posted again after the replies have left, off the critical path.
    spent: Vec<(SessionKey, Buffer)>,
    /// Sessions to close at the end of the turn, and why.
    doomed: Vec<(SessionKey, Arc<str>)>,
    pub(crate) jobs: VecDeque<Job>,
    /// The served methods, sorted. A job names its handler by its index here.
    methods: Vec<MethodId>,
    /// Apart, so that completions are handled as they are polled.
    completions: Rc<RefCell<CompletionQueue>>,
    messages: Pool,
    bulk: BulkMemory,

    events: Events,
    /// No timer is due before this.
    next_timer: Option<Instant>,
    /// Room for the sessions that a timer visits, so that it allocates nothing.
    scanned: Vec<SessionKey>,
    settings: Settings,
    domain: ProtectionDomain,
    endpoint: Weak<Shared>,
}

impl Engine {
    pub(crate) fn new(
        domain: ProtectionDomain,
        settings: Settings,
        methods: Vec<MethodId>,
        listener: Option<Listener>,
    ) -> Result<Self> {
        settings.hello.check().map_err(Error::InvalidInput)?;
        if settings.max_sessions == 0 {
            return Err(Error::InvalidInput(
                "max_sessions must be at least 1".into(),
            ));
        }
        let receives = usize::from(settings.hello.receives);
        let entries = settings
            .max_sessions
            .saturating_mul(receives + setup::send_depth(&domain, &settings) as usize);
        let device = domain.device();

        let completions = CompletionQueue::new(
            device,
            entries.min(device.limits().max_completions as usize) as u32,
        )?;
        // One set of buffers to receive into, and at most one send buffer per credit.
        let buffers = settings
            .max_sessions
            .saturating_mul(2 * receives)
            .min(memory::MAX_MESSAGE_BUFFERS);
        Ok(Self {
            connections: SlotMap::with_key(),
            dials: SecondaryMap::new(),
            calls: Calls::default(),
            busy: Vec::new(),
            spent: Vec::new(),
            doomed: Vec::new(),
            jobs: VecDeque::new(),
            methods,

            messages: Pool::new(&domain, settings.hello.message_size.into(), buffers)
                .map_err(memory::pool_error)?,
            bulk: BulkMemory::new(&domain, &settings)?,

            events: Events::new(completions.channel(), listener.as_ref())?,
            completions: Rc::new(completions.into()),
            listener,
            next_timer: None,
            scanned: Vec::new(),
            settings,
            domain,
            endpoint: Weak::new(),
        })
    }

    /// Gives sessions their way back to the endpoint.
    pub(crate) fn adopt(&mut self, endpoint: Weak<Shared>) {
        self.endpoint = endpoint;
    }

    pub(crate) fn descriptor(&self) -> Rc<OwnedFd> {
        self.events.descriptor()
    }

    /// The first half of a turn: sends what futures have queued, and takes in what has arrived.
    #[inline]
    pub(crate) fn begin_turn(&mut self) -> Result<bool> {
        let sent = self.transmit() | self.repost();
        Ok(self.poll_completions()? | sent)
    }

    /// The second half: sends what handlers have answered, and looks after sockets and timers.
    #[inline]
    pub(crate) fn end_turn(&mut self, just_slept: bool) -> Result<bool> {
        let mut worked = self.transmit();
        if self.events.clock_ticked() | just_slept {
            worked |= self.check_sockets()? | self.check_timers();
        }
        if !self.doomed.is_empty() {
            self.close_doomed()?;
            worked = true;
        }
        Ok(worked)
    }

    pub(crate) fn arm(&mut self) -> Result<()> {
        self.completions.borrow_mut().arm()
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.next_timer
    }

    /// Swaps the wakers that are due into `empty`.
    #[inline]
    pub(crate) fn take_woken(&mut self, empty: &mut Vec<Waker>) {
        std::mem::swap(&mut self.calls.woken, empty);
    }

    #[inline]
    pub(crate) fn has_woken(&self) -> bool {
        !self.calls.woken.is_empty()
    }

    #[inline]
    fn schedule(&mut self, deadline: Option<Instant>) {
        if let Some(deadline) = deadline {
            self.next_timer = Some(
                self.next_timer
                    .map_or(deadline, |earliest| earliest.min(deadline)),
            );
        }
    }

    /// Runs `action` on an open session, and makes sure that what it queues gets sent.
    #[inline(always)]
    fn with_connection<R>(
        &mut self,
        key: SessionKey,
        action: impl FnOnce(&mut Connection, &mut Context<'_>) -> R,
    ) -> Option<R> {
        let connection = self.connections.get_mut(key)?.as_deref_mut()?;
        let result = action(
            connection,
            &mut Context {
                calls: &mut self.calls,
                jobs: &mut self.jobs,
                methods: &self.methods,
                bulk: &self.bulk,
            },
        );
        if !connection.listed_busy && connection.is_busy() {
            connection.listed_busy = true;
            self.busy.push(key);
        }
        Some(result)
    }
}

/// The parts of the engine that a connection works with.
struct Context<'a> {
    calls: &'a mut Calls,
    jobs: &'a mut VecDeque<Job>,
    methods: &'a [MethodId],
    bulk: &'a BulkMemory,
}
