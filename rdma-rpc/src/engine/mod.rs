//! Runs the sessions' protocols on verbs.
//!
//! Only a turn works on the engine. Sessions and futures leave their wishes in their own protocol
//! and on the [`Agenda`], so handlers and wakers can run in the middle of a turn, as long as no
//! protocol is borrowed.

mod accepting;
mod channel;
mod completions;
mod dialing;
mod events;
mod grants;
mod memory;
mod receives;
mod sizing;
mod teardown;
mod timers;
mod transfers;
mod transmit;

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rdma_core::{Buffer, CompletionQueue, Error, QueuePairBuilder, Result};
use rdma_mempool::Pool;
use slotmap::SlotMap;

pub(crate) use accepting::{AcceptHook, Door};
use channel::Channel;
use events::Events;
use memory::BulkMemory;
pub(crate) use memory::BulkSource;
use receives::Receives;
use sizing::Sizes;
use timers::Timers;
use transmit::SendBuffers;

use crate::agenda::{Agenda, Order};
use crate::handlers::Handlers;
use crate::protocol::{Admission, Hello};

slotmap::new_key_type! {
    /// Names a connection. A session that reconnects gets a new one.
    pub(crate) struct ChannelKey;
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) hello: Hello,
    pub(crate) name: String,
    pub(crate) max_sessions: usize,
    pub(crate) request_memory: usize,
    pub(crate) receive_memory: usize,
    pub(crate) bulk: BulkSource,
    pub(crate) queue_pair: QueuePairBuilder,
}

pub(crate) struct Engine {
    /// `None` only while its queue pair is being made.
    channels: SlotMap<ChannelKey, Option<Box<Channel>>>,
    handlers: Handlers,
    /// Receive buffers are posted again after the replies have left, off the critical path.
    spent: Vec<(ChannelKey, Buffer)>,
    receives: Receives,
    resources: Resources,
    /// Apart, so that completions are handled as they are polled.
    completions: Rc<RefCell<CompletionQueue>>,
    /// Channels to close at the end of the turn, and why.
    doomed: Vec<(ChannelKey, Arc<str>)>,
    /// Room for the busy channels while they are visited.
    visiting: Vec<ChannelKey>,
    door: Option<Door>,
    accept_hook: Option<AcceptHook>,
    events: Events,
    timers: Timers,
    skipped_clock: bool,
    sizes: Sizes,
    settings: Settings,
    agenda: Rc<Agenda>,
}

/// What the channels share.
struct Resources {
    send_buffers: SendBuffers,
    bulk: BulkMemory,
    admission: Admission,
    woken: Vec<Waker>,
}

impl Engine {
    pub(crate) fn new(
        agenda: Rc<Agenda>,
        settings: Settings,
        handlers: Handlers,
        door: Option<Door>,
        accept_hook: Option<AcceptHook>,
    ) -> Result<Self> {
        settings.hello.check().map_err(Error::InvalidInput)?;
        let domain = &agenda.domain;
        let sizes = Sizes::new(&settings, domain.device().limits())?;
        let mut completions = CompletionQueue::new(domain.device(), sizes.completions)?;
        let message_size = settings.hello.message_size.into();
        let messages = Pool::new(domain, message_size, sizes.message_buffers);
        let messages = messages.map_err(memory::pool_error)?;
        Ok(Self {
            channels: SlotMap::with_key(),
            handlers,
            spent: Vec::new(),
            receives: Receives::new(domain, &mut completions, messages.clone(), &sizes)?,
            resources: Resources {
                send_buffers: SendBuffers::new(messages),
                bulk: BulkMemory::new(domain, &settings.bulk)?,
                admission: Admission::new(settings.request_memory, settings.hello.max_payload),
                woken: Vec::new(),
            },
            events: Events::new(completions.channel(), door.as_ref())?,
            completions: Rc::new(completions.into()),
            doomed: Vec::new(),
            visiting: Vec::new(),
            door,
            accept_hook,
            timers: Timers::default(),
            skipped_clock: false,
            sizes,
            settings,
            agenda,
        })
    }

    pub(crate) fn descriptor(&self) -> Rc<OwnedFd> {
        self.events.descriptor()
    }

    /// Sends what futures have queued, takes in what has arrived, sends what handlers have
    /// answered, looks after sockets and timers, and wakes futures. Tells whether there was any work.
    #[inline]
    pub(crate) fn turn(&mut self) -> Result<bool> {
        let just_slept = self.agenda.is_armed();
        let mut worked = self.visit_busy() | self.repost();
        worked |= self.poll_completions()? | self.handlers.poll_woken();
        worked |= self.visit_busy();
        // A future that has its reply goes before the clock, but never twice in a row.
        self.skipped_clock = !(self.resources.woken.is_empty() | self.skipped_clock | just_slept);
        if !self.skipped_clock && (self.events.are_due(!worked) | just_slept) {
            worked |= self.check_sockets()? | self.check_timers();
        }
        if self.agenda.has_orders() || !self.doomed.is_empty() || self.timers.shutdown.is_some() {
            worked |= self.do_rare_work()?;
        }
        Ok(self.wake_futures() | worked)
    }

    pub(crate) fn arm(&mut self) -> Result<()> {
        self.completions.borrow_mut().arm()
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.timers.earliest()
    }

    #[inline(never)]
    fn do_rare_work(&mut self) -> Result<bool> {
        let mut worked = self.close_doomed()?;
        while let Some(order) = self.agenda.next_order() {
            worked = true;
            match order {
                Order::Dial(session) => {
                    // Sessions that were closed before it still hold their room.
                    self.close_doomed()?;
                    self.start_dial(session);
                }
                Order::Close(session) => self.doom(session.key.get(), "this side closed it"),
                Order::Spawn(task) => self.handlers.spawn(task),
                Order::ShutDown(deadline) => self.begin_shutdown(deadline),
            }
        }
        Ok(worked | self.close_doomed()? | self.finish_shutdown()?)
    }

    #[inline]
    fn wake_futures(&mut self) -> bool {
        let any = !self.resources.woken.is_empty();
        if any {
            self.resources.woken.drain(..).for_each(Waker::wake);
        }
        any
    }
}

#[inline]
fn find(
    channels: &mut SlotMap<ChannelKey, Option<Box<Channel>>>,
    key: ChannelKey,
) -> Option<&mut Channel> {
    channels.get_mut(key)?.as_deref_mut()
}
