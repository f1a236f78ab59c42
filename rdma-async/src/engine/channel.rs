//! One connection's state, and its life from dialing to the end.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use rdma_core::conn::{self, News, Pipe, PipeState};
use rdma_core::drive::deadline_after;
use rdma_core::{Buffer, Completion, Device, Operation, Status};
use rdma_mempool::Allocator;

use super::borrowing::Borrowing;
use super::buffers::SendBuffers;
use super::inbox::Inbox;
use super::jobs::Jobs;
use super::lending::Lending;
use super::outbox::Outbox;
use super::parts::Parts;
use super::probe::Probes;
use super::setup::Setup;
use super::{SessionKey, Wakeups};
use crate::handoff::{Signal, WaiterKey};
use crate::wire::{Flow, Hello, Violation};
use crate::{Error, Options, Result};

/// A peer's last messages can reach the completion queue just after the sign of its going.
/// A fuzzer, which ends a connection for each input, cannot wait that long.
const DRAIN_TIME: Duration = Duration::from_millis(if cfg!(fuzzing) { 0 } else { 20 });

#[derive(Clone, Debug)]
pub(super) enum Ending {
    Closed,
    Lost(Arc<str>),
    /// A symptom, whose cause may yet be reported.
    Unexplained(&'static str),
}

pub(crate) struct Channel {
    /// `None` once it is closed.
    pub(super) pipe: Option<Pipe>,
    pub(super) setup: Setup,
    /// Once nothing more is posted: why, and when the pipe goes.
    ending: Option<(Ending, Instant)>,
    pub(super) is_raw: bool,
    pub(super) hello: Hello,
    /// `None` in raw mode.
    pub(super) flow: Option<Flow>,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    pub(super) jobs: Jobs,
    pub(super) borrowing: Borrowing,
    pub(super) lending: Lending,
    /// Only on iWARP, and for lanes.
    pub(super) probes: Option<Box<Probes>>,
    /// Only in a mesh.
    pub(super) parts: Option<Box<Parts>>,
    /// For a rail or a lane.
    pub(super) session: Option<SessionKey>,
    /// For a lane, from before its handshake.
    pub(super) lane_of: Option<SessionKey>,
    pub(super) allocator: Allocator,
    /// Raised for anything but messages and jobs.
    pub(super) news: Signal,
    /// Once closing has begun, when it is given up.
    pub(super) closes_by: Option<Instant>,
    /// Whether its pipe is closed, and it waits for the memory of its requests.
    pub(super) is_draining: bool,
    /// Whether the device would neither stop nor destroy its queue pair.
    pub(super) runs_on: bool,
    /// Whether the peer has left and given no reason, as when it exits.
    pub(super) was_abandoned: bool,
    pub(super) is_orphan: bool,
    pub(super) is_active: bool,
}

impl Channel {
    pub(super) fn new(options: &Options, allocator: Allocator, buffers: SendBuffers) -> Self {
        Self {
            pipe: None,
            setup: Setup::default(),
            ending: None,
            is_raw: options.is_raw,
            hello: options.hello,
            flow: None,
            inbox: Inbox::default(),
            outbox: Outbox::new(buffers),
            jobs: Jobs::new(options.bytes_in_flight),
            borrowing: Borrowing::default(),
            lending: Lending::new(options.lending),
            probes: None,
            parts: None,
            session: None,
            lane_of: options.lane.as_ref().map(|lane| lane.session),
            runs_on: false,
            was_abandoned: false,
            allocator,
            news: Signal::default(),
            closes_by: None,
            is_draining: false,
            is_orphan: false,
            is_active: false,
        }
    }

    pub(super) fn adopt(&mut self, pipe: Pipe) -> &mut Pipe {
        self.jobs.fit(&pipe.queue_pair);
        self.pipe.insert(pipe)
    }

    #[inline]
    pub(super) fn state(&self) -> Option<PipeState> {
        self.pipe.as_ref().map(Pipe::state)
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.state() == Some(PipeState::Open)
    }

    pub(super) fn device(&self) -> &Device {
        self.allocator.domain().device()
    }

    #[inline]
    pub(super) fn tell_session(&self, wakeups: &mut Wakeups) {
        if let Some(session) = self.session {
            wakeups.activate(session);
        }
    }

    /// Posts whatever waits and can go.
    #[inline]
    pub(super) fn pump(&mut self, wakeups: &mut Wakeups) {
        if self.is_open() {
            self.pump_lending(wakeups);
            self.pump_control(wakeups);
            self.pump_jobs(wakeups);
            if self.outbox.barrier_follows.is_some() {
                self.pump_barrier(wakeups);
            }
            if self.is_sending_part() {
                self.pump_part(wakeups);
            }
            self.pump_senders(wakeups);
        }
    }

    /// Send slots, or none unless the channel is open.
    #[inline]
    pub(super) fn room(&self) -> u32 {
        match &self.pipe {
            Some(pipe) if self.is_open() => pipe.queue_pair.send_room(),
            _ => 0,
        }
    }

    #[inline]
    pub(super) fn is_short_of_slots(&self) -> bool {
        self.is_open() && self.room() <= self.jobs.reserve
    }

    /// Gives the buffer of a receive, unless it keeps that.
    #[inline]
    pub(super) fn complete(
        &mut self,
        completion: Completion,
        wakeups: &mut Wakeups,
    ) -> Option<Buffer> {
        if let Err(status) = completion.result {
            let ending = match status {
                Status::Flushed => Ending::Unexplained("its queue pair has failed"),
                _ => Ending::Lost(status.to_string().into()),
            };
            self.end(ending, DRAIN_TIME, wakeups);
        }
        match completion.operation {
            Operation::Receive | Operation::PeerWrite => return self.received(completion, wakeups),
            Operation::Send => self.sent(completion, wakeups),
            Operation::Revoke => self.revoked(completion.tag, completion.memory, wakeups),
            _ => self.job_progressed(completion, wakeups),
        }
        None
    }

    /// This host's address on the route to the peer, after a handshake.
    pub(crate) fn local_ip(&self) -> Option<IpAddr> {
        self.pipe.as_ref()?.local_ip()
    }

    pub(super) fn take_news(&mut self, news: News, wakeups: &mut Wakeups) {
        match news {
            // That is the engine's, which has the queues.
            News::Answered => {}
            News::Accepted => {}
            News::Unconnected(error) => self.settle_handshake(Err(error.into()), wakeups),
            News::Moved(detour) => {
                self.setup.detour = Some(detour);
                self.settle_handshake(Err(Error::Closed), wakeups);
            }
            News::Confirmed => self.settle_handshake(Ok(None), wakeups),
            News::Closed(reason) => self.peer_has_left(reason, wakeups),
            News::Timer => self.check_timers(conn::now(), wakeups),
            News::HeartbeatDue => self.outbox.owes_heartbeat = true,
            News::Silent(reason) => self.fail(reason, wakeups),
        }
    }

    /// Whether it is due to be destroyed.
    pub(super) fn has_expired(&self) -> bool {
        (self.ending.as_ref()).is_some_and(|(_, time)| *time <= conn::now())
    }

    /// What the peer is told of a failure. To raw mode's peer, every end is a close.
    pub(super) fn farewell(&self) -> Option<&str> {
        match &self.ending {
            Some((Ending::Lost(reason), _)) if !self.is_raw => Some(reason),
            _ => None,
        }
    }

    /// Takes no more work, and ends once what was accepted is done.
    pub(crate) fn close(&mut self, wakeups: &mut Wakeups) {
        if self.closes_by.is_none() {
            let deadline = deadline_after(self.hello.peer_timeout);
            self.closes_by = Some(deadline);
            wakeups.schedule(&mut self.pipe, deadline);
            self.outbox.wake_all(wakeups);
        }
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closes_by.is_some() && self.ending.is_none() && self.pipe.is_some()
    }

    pub(crate) fn poll_ended(&mut self, wakeups: &mut Wakeups, me: WaiterKey) -> Poll<Result<()>> {
        match self.pend_until_ended(wakeups, me) {
            Poll::Ready(Err(Error::Closed)) => Poll::Ready(Ok(())),
            other => other,
        }
    }

    /// Waits for news, of which there is none after the end.
    pub(super) fn pend_until_ended<T>(
        &mut self,
        wakeups: &mut Wakeups,
        me: WaiterKey,
    ) -> Poll<Result<T>> {
        match self.has_ended() {
            true => Poll::Ready(Err(self.error())),
            false => self.news.pend(&mut wakeups.waiters, me),
        }
    }

    #[inline]
    pub(super) fn has_closed(&self) -> bool {
        matches!(self.ending, Some((Ending::Closed, _)))
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.pipe.is_none() && !self.is_draining
    }

    /// Whether new work is taken.
    #[inline]
    pub(crate) fn check_alive(&self) -> Result<()> {
        match (&self.ending, self.closes_by) {
            (None, None) => Ok(()),
            _ => Err(self.error()),
        }
    }

    /// Like [`check_alive`](Self::check_alive), for work that can wait. While only a symptom is
    /// known, the work is taken: the channel's end fails it in a moment, with the cause if any came.
    #[inline]
    pub(super) fn admit_work(&self) -> Result<()> {
        match (&self.ending, &self.pipe) {
            (Some((Ending::Unexplained(_), _)), Some(_)) => Ok(()),
            _ => self.check_alive(),
        }
    }

    #[inline]
    pub(super) fn has_immediates(&self) -> bool {
        self.allocator.domain().device().limits().immediates
    }

    pub(super) fn check_immediates(&self) -> Result<()> {
        match self.has_immediates() {
            true => Ok(()),
            false => Err(Error::Core(rdma_core::Error::Unsupported {
                device: self.allocator.domain().device().name().into(),
                what: "immediates",
            })),
        }
    }

    pub(crate) fn check_framed(&self, what: &str) -> Result<()> {
        match self.flow {
            Some(_) => Ok(()),
            None => Err(Error::invalid(format_args!("raw mode has no {what}"))),
        }
    }

    #[cold]
    pub(crate) fn error(&self) -> Error {
        match self.ending.as_ref().map(|(ending, _)| ending) {
            None | Some(Ending::Closed) => Error::Closed,
            Some(Ending::Lost(reason)) => Error::Disconnected(reason.clone()),
            Some(Ending::Unexplained(reason)) => Error::Disconnected((*reason).into()),
        }
    }

    #[cold]
    pub(crate) fn fail(&mut self, reason: impl Display, wakeups: &mut Wakeups) {
        let ending = Ending::Lost(reason.to_string().into());
        self.end(ending, Duration::ZERO, wakeups);
    }

    #[cold]
    pub(super) fn blame_peer(&mut self, violation: Violation, wakeups: &mut Wakeups) {
        self.inbox.is_distrusted = true;
        self.fail(
            format_args!("the peer broke the protocol: {violation}"),
            wakeups,
        );
    }

    /// Stops posting, and has the queue pair destroyed within `delay`.
    #[cold]
    pub(super) fn end(&mut self, ending: Ending, delay: Duration, wakeups: &mut Wakeups) {
        let Some(pipe) = &mut self.pipe else { return };
        wakeups.poller.stop(pipe);
        let time = deadline_after(delay);
        let (known, earliest) = self.ending.get_or_insert((ending.clone(), time));
        let is_vague = |ending: &Ending| matches!(ending, Ending::Unexplained(_));
        if is_vague(known) && !is_vague(&ending) {
            *known = ending;
        }
        *earliest = time.min(*earliest);
        wakeups.schedule(&mut self.pipe, *earliest);
        wakeups.poller.look_again();
        self.tell_session(wakeups);
    }

    /// Whether the device has yet to give back memory that the program may want.
    pub(super) fn awaits_memory(&self) -> bool {
        self.jobs.has_requests_in_flight() || self.lending.has_revocations_in_flight()
    }

    /// The queue pair is gone, and its completions are in.
    pub(super) fn finish(&mut self, wakeups: &mut Wakeups) {
        rdma_core::report!(debug, ending = ?self.ending, "a connection ended");
        self.settle_handshake(Err(self.error()), wakeups);
        self.inbox.finish(wakeups);
        self.outbox.finish(wakeups);
        self.fail_jobs(wakeups);
        self.probes = None;
        self.borrowing.finish();
        self.end_leases(wakeups);
        self.tell_session(wakeups);
        self.news.raise(&mut wakeups.waiters);
    }

    fn peer_has_left(&mut self, reason: Option<String>, wakeups: &mut Wakeups) {
        let is_expected = self.has_closed();
        self.was_abandoned = reason.is_none();
        let ending = match (reason, &mut self.ending) {
            // What this side has found is often only a result of the peer's going.
            (Some(reason), Some((Ending::Lost(found), _))) => {
                *found = format!("{found}; {reason}").into();
                return;
            }
            (Some(reason), _) => Ending::Lost(reason.into()),
            (None, _) if self.is_raw => Ending::Closed,
            (None, _) => Ending::Unexplained("the peer has exited, or given it up"),
        };
        self.end(ending, DRAIN_TIME * u32::from(!is_expected), wakeups);
    }

    fn check_timers(&mut self, now: Instant, wakeups: &mut Wakeups) {
        if self.state() == Some(PipeState::Confirming) {
            self.fail("the peer did not finish the handshake in time", wakeups);
        } else if self.is_open() {
            self.review_leases(now, wakeups);
            self.jobs.stop_lapsed(wakeups);
            self.expire_leases(now, wakeups);
            if self.closes_by.is_some_and(|deadline| deadline <= now) {
                self.fail("the peer did not take the last messages in time", wakeups);
            }
        }
        if let Some(time) = (self.ending.as_ref().map(|(_, time)| *time)).or(self.closes_by) {
            wakeups.schedule(&mut self.pipe, time);
        }
    }
}
