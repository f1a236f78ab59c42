//! What a device reports outside completion queues.

#![allow(unsafe_code, reason = "calls verbs")]

use std::collections::{HashSet, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use rdma_sys_gen as sys;

use super::{Context, Device};
use crate::{Error, Result, wait};

/// Beyond this the oldest are dropped, for the sake of programs that never look.
const MAX_UNREAD: usize = 1024;
/// Another thread may take an event off the descriptor, so a waiter looks again this often.
const RECHECK: Duration = Duration::from_millis(20);

/// An asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_async_event")]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// What it happened to.
    pub subject: EventSubject,
}

/// The object that an [`Event`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventSubject {
    /// The whole device, or an object of a kind that this version does not know.
    Device,
    /// The port of this number.
    Port(u8),
    /// The queue pair with this user data.
    QueuePair(u64),
    /// The completion queue with this user data.
    CompletionQueue(u64),
    /// The shared receive queue with this user data.
    SharedReceiveQueue(u64),
}

/// The kind of an [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_event_type")]
pub enum EventKind {
    /// The subject has failed, and cannot be used any more.
    Failed,
    /// A peer sent an invalid request, which failed the queue pair.
    InvalidRequest,
    /// A peer used a key, range or right that it was not granted, which failed the queue pair.
    AccessViolation,
    /// The first packet arrived before the queue pair was ready to send.
    Established,
    /// The send queue has drained.
    Drained,
    /// A failed queue pair will take nothing more from its shared receive queue.
    LastReceiveTaken,
    /// A shared receive queue fell below its limit, which is now off.
    LimitReached,
    /// The port became active.
    PortUp,
    /// The port stopped being active.
    PortDown,
    /// The port's LID or GID table changed.
    AddressChanged,
    /// Any other `ibv_event_type`.
    Other(u32),
}

/// What ends traffic with no completion.
#[derive(Clone, Copy)]
pub(crate) enum Failure {
    Device,
    /// Unlike the others, it may pass.
    Port,
    /// With the address of its completion channel.
    CompletionQueue {
        channel: usize,
    },
}

/// It is told by whichever thread reads the event, under the log's lock.
pub(crate) trait FailureListener: Send + Sync {
    fn note(&self, failure: Failure);
}

/// Events are acknowledged as they are read, so destroying an object never waits for one.
#[derive(Default)]
pub(super) struct EventLog(Mutex<Log>, AtomicBool);

#[derive(Default)]
struct Log {
    is_non_blocking: bool,
    unread: VecDeque<Event>,
    /// The numbers of queue pairs that have had [`EventKind::LastReceiveTaken`].
    done_receiving: HashSet<u32>,
    /// Tasks whose descriptor another reader may empty before they see it readable.
    sleepers: Vec<Waker>,
    listeners: Vec<Weak<dyn FailureListener>>,
}

impl Device {
    /// Takes the oldest event of this device and its clones, waiting up to `timeout` for one.
    ///
    /// # Errors
    /// [`Error::Verb`] or [`Error::Io`] if the event descriptor cannot be read. A time-out gives
    /// `None`.
    #[doc(alias = "ibv_get_async_event")]
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        wait_for(self.context(), timeout, |log| log.unread.pop_front())
    }

    /// Takes the oldest event without blocking. If there is none, the next one makes
    /// [`event_descriptor`](Self::event_descriptor) readable or wakes `waker`.
    ///
    /// # Errors
    /// Those of [`next_event`](Self::next_event).
    pub fn next_event_or_wake(&self, waker: &Waker) -> Result<Option<Event>> {
        wait_for(self.context(), Duration::ZERO, |log| {
            if log.unread.is_empty() && !log.sleepers.iter().any(|known| known.will_wake(waker)) {
                log.sleepers.push(waker.clone());
            }
            log.unread.pop_front()
        })
    }

    /// Notes that an engine has given this opening of the device up.
    #[doc(hidden)]
    pub fn mark_failed(&self) {
        self.context().events().1.store(true, Ordering::Relaxed);
    }

    /// Whether one has.
    #[doc(hidden)]
    pub fn has_failed(&self) -> bool {
        self.context().events().1.load(Ordering::Relaxed)
    }

    /// Moves the descriptor's events to the log, where they wait for the program.
    pub(crate) fn read_events(&self) -> Result<()> {
        wait_for(self.context(), Duration::ZERO, |_| Some(())).map(drop)
    }

    pub(crate) fn report_failures_to(&self, listener: Weak<dyn FailureListener>) {
        let mut log = (self.context().events().0.lock()).unwrap_or_else(PoisonError::into_inner);
        if log.listeners.len() == log.listeners.capacity() {
            log.listeners.retain(|other| other.strong_count() > 0);
        }
        log.listeners.push(listener);
    }

    /// The descriptor to sleep on for events. An RPC endpoint or a `net` node on this device empties
    /// it too, so beside one use [`next_event_or_wake`](Self::next_event_or_wake).
    #[doc(alias = "async_fd")]
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        descriptor(self.context())
    }
}

/// Tells whether a failed queue pair lets go of its shared receive queue within `timeout`. Some
/// drivers never say so.
pub(crate) fn wait_for_last_receive(context: &Context, queue_pair: u32, timeout: Duration) -> bool {
    let found = |log: &mut Log| log.done_receiving.remove(&queue_pair).then_some(());
    matches!(wait_for(context, timeout, found), Ok(Some(())))
}

fn descriptor(context: &Context) -> BorrowedFd<'_> {
    // SAFETY: the context owns the descriptor for as long as it is open.
    unsafe { BorrowedFd::borrow_raw((*context.as_raw()).async_fd) }
}

fn wait_for<T>(
    context: &Context,
    timeout: Duration,
    mut found: impl FnMut(&mut Log) -> Option<T>,
) -> Result<Option<T>> {
    context.origin().check()?;
    let descriptor = descriptor(context);
    let deadline = wait::deadline_after(timeout);
    loop {
        let mut log = read_pending(context, descriptor)?;
        let sleepers = match log.unread.is_empty() {
            true => Vec::new(),
            false => std::mem::take(&mut log.sleepers),
        };
        let value = found(&mut log);
        drop(log);
        sleepers.into_iter().for_each(Waker::wake);
        let now = Instant::now();
        if value.is_some() || now >= deadline {
            return Ok(value);
        }
        wait::until_readable(descriptor, deadline.min(now + RECHECK))?;
    }
}

fn read_pending<'a>(
    context: &'a Context,
    descriptor: BorrowedFd<'_>,
) -> Result<MutexGuard<'a, Log>> {
    let mut log = context
        .events()
        .0
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    if !log.is_non_blocking {
        rustix::io::ioctl_fionbio(descriptor, true)
            .map_err(|errno| Error::io("make the event descriptor non-blocking", errno))?;
        log.is_non_blocking = true;
    }
    for _ in 0..MAX_UNREAD {
        let mut raw = sys::ibv_async_event::default();
        // SAFETY: the context is open.
        let got = unsafe {
            context
                .verbs()
                .ibv_get_async_event(context.as_raw(), &mut raw)
        };
        if got == Ok(-1) && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock {
            break;
        }
        context.check("ibv_get_async_event", got)?;
        // SAFETY: an event's object cannot be destroyed until the event is acknowledged.
        let event = unsafe {
            if raw.event_type == sys::IBV_EVENT_QP_LAST_WQE_REACHED {
                log.done_receiving.insert((*raw.element.qp).qp_num);
            }
            let failure: Option<Failure> = match raw.event_type {
                sys::IBV_EVENT_DEVICE_FATAL => Some(Failure::Device),
                sys::IBV_EVENT_PORT_ERR => Some(Failure::Port),
                sys::IBV_EVENT_CQ_ERR => Some(Failure::CompletionQueue {
                    channel: (*raw.element.cq).channel.addr(),
                }),
                _ => None,
            };
            if let Some(failure) = failure {
                (log.listeners.iter().filter_map(Weak::upgrade)).for_each(|it| it.note(failure));
            }
            let event = decode(&raw);
            context.check(
                "ibv_ack_async_event",
                context.verbs().ibv_ack_async_event(&mut raw).map(|()| 0),
            )?;
            event
        };
        if log.unread.len() == MAX_UNREAD {
            log.unread.pop_front();
        }
        log.unread.push_back(event);
    }
    Ok(log)
}

/// # Safety
/// The event must not be acknowledged yet.
unsafe fn decode(raw: &sys::ibv_async_event) -> Event {
    use sys::*;
    let kind = match raw.event_type {
        IBV_EVENT_CQ_ERR | IBV_EVENT_QP_FATAL | IBV_EVENT_SRQ_ERR | IBV_EVENT_DEVICE_FATAL => {
            EventKind::Failed
        }
        IBV_EVENT_QP_REQ_ERR => EventKind::InvalidRequest,
        IBV_EVENT_QP_ACCESS_ERR => EventKind::AccessViolation,
        IBV_EVENT_COMM_EST => EventKind::Established,
        IBV_EVENT_SQ_DRAINED => EventKind::Drained,
        IBV_EVENT_QP_LAST_WQE_REACHED => EventKind::LastReceiveTaken,
        IBV_EVENT_SRQ_LIMIT_REACHED => EventKind::LimitReached,
        IBV_EVENT_PORT_ACTIVE => EventKind::PortUp,
        IBV_EVENT_PORT_ERR => EventKind::PortDown,
        IBV_EVENT_LID_CHANGE | IBV_EVENT_GID_CHANGE => EventKind::AddressChanged,
        other => EventKind::Other(other),
    };
    // SAFETY: the type selects the member of the union, and the object is still live.
    let subject = unsafe {
        match raw.event_type {
            IBV_EVENT_CQ_ERR => {
                EventSubject::CompletionQueue((*raw.element.cq).cq_context.addr() as u64)
            }
            IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
                EventSubject::QueuePair((*raw.element.qp).qp_context.addr() as u64)
            }
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                EventSubject::SharedReceiveQueue((*raw.element.srq).srq_context.addr() as u64)
            }
            IBV_EVENT_PORT_ACTIVE..=IBV_EVENT_SM_CHANGE
            | IBV_EVENT_CLIENT_REREGISTER
            | IBV_EVENT_GID_CHANGE => EventSubject::Port(raw.element.port_num as u8),
            _ => EventSubject::Device,
        }
    };
    Event { kind, subject }
}

/// User data travels in an object's context pointer, which is never followed.
pub(crate) fn as_context(user_data: u64) -> *mut std::ffi::c_void {
    std::ptr::without_provenance_mut(user_data as usize)
}
