//! Sockets and timers, looked at after a sleep and otherwise once per tick of the kernel's clock.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Instant;

use rdma_core::{CompletionChannel, Error, LinkState, Listener, Pulse, Result};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use slotmap::{Key, KeyData};

use super::{Engine, SessionKey};

// A session's token is its key, whose upper half is never zero.
const CHANNEL_TOKEN: u64 = 0;
const LISTENER_TOKEN: u64 = 1;
const EVENTS_PER_TURN: usize = 32;

/// One descriptor for the completion channel and every socket.
pub(super) struct Events {
    epoll: Rc<OwnedFd>,
    last_tick: Timespec,
}

impl Events {
    pub(super) fn new(channel: &CompletionChannel, listener: Option<&Listener>) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failure)?;
        let events = Self {
            epoll: Rc::new(epoll),
            last_tick: Timespec::default(),
        };
        events.add(channel, CHANNEL_TOKEN)?;
        listener
            .map(|listener| events.add(listener, LISTENER_TOKEN))
            .transpose()?;
        Ok(events)
    }

    pub(super) fn descriptor(&self) -> Rc<OwnedFd> {
        self.epoll.clone()
    }

    pub(super) fn watch(&self, source: impl AsFd, session: SessionKey) -> Result<()> {
        self.add(source, session.data().as_ffi())
    }

    /// Closing a descriptor is not enough while a forked child still holds it.
    pub(super) fn unwatch(&self, source: impl AsFd) {
        let _ = epoll::delete(&self.epoll, source);
    }

    /// The coarse clock moves every few milliseconds, and costs a tenth of the precise one.
    #[inline]
    pub(super) fn clock_ticked(&mut self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        std::mem::replace(&mut self.last_tick, now) != now
    }

    fn add(&self, source: impl AsFd, token: u64) -> Result<()> {
        epoll::add(
            &self.epoll,
            source,
            epoll::EventData::new_u64(token),
            epoll::EventFlags::IN,
        )
        .map_err(failure)
    }
}

fn failure(errno: Errno) -> Error {
    Error::io("watch the endpoint's descriptors", errno)
}

impl Engine {
    pub(super) fn check_sockets(&mut self) -> Result<bool> {
        let mut ready = [MaybeUninit::uninit(); EVENTS_PER_TURN];
        let ready = match epoll::wait(&self.events.epoll, &mut ready, Some(&Timespec::default())) {
            Ok((ready, _)) => ready,
            Err(Errno::INTR) => return Ok(true),
            Err(errno) => return Err(failure(errno)),
        };
        let mut worked = false;
        // The channel is only here to end a sleep, and `arm` clears it.
        for token in ready
            .iter()
            .map(|event| event.data.u64())
            .filter(|&token| token != CHANNEL_TOKEN)
        {
            worked = true;
            match token {
                LISTENER_TOKEN => self.accept_sessions(),
                _ => self.check_socket(KeyData::from_ffi(token).into()),
            }
        }
        Ok(worked)
    }

    fn check_socket(&mut self, key: SessionKey) {
        match self.with_connection(key, |connection, _| connection.link.check()) {
            Some(LinkState::Closed) => self.close_session(key, "the peer closed it or exited"),
            Some(LinkState::Connecting | LinkState::Ready) => {}
            None => self.advance_dial(key),
        }
    }

    /// Only the earliest deadline is kept, so arming a timer costs nothing. Reaching it scans all.
    pub(super) fn check_timers(&mut self) -> bool {
        let now = Instant::now();
        if self
            .next_timer
            .take_if(|deadline| *deadline <= now)
            .is_none()
        {
            return false;
        }
        self.expire_calls(now);
        self.accept_sessions();
        let mut sessions = std::mem::take(&mut self.scanned);
        sessions.extend(self.connections.keys());
        for key in sessions.drain(..) {
            self.advance_dial(key);
            self.check_liveness(key, now);
        }
        self.scanned = sessions;
        true
    }

    fn check_liveness(&mut self, key: SessionKey, now: Instant) {
        let checked = self.with_connection(key, |connection, _| {
            let pulse = connection.liveness.check(now);
            if pulse == Pulse::HeartbeatDue && connection.link.state() == LinkState::Ready {
                connection.protocol.request_heartbeat();
            }
            (pulse, connection.liveness.next_check())
        });
        match checked {
            Some((Pulse::Dead, _)) => self.close_session(
                key,
                format!(
                    "the peer was silent for {:?}",
                    self.settings.hello.peer_timeout
                ),
            ),
            Some((_, next_check)) => self.schedule(Some(next_check)),
            None => {}
        }
    }
}
