//! What a node keeps for each [`Peer`](crate::Peer): a *session*.
//!
//! A session has a channel on each *rail*, of which one carries its records. Pages move on *lanes*:
//! further channels, each between one pool of ours and one of the peer's, on one rail. So ending a
//! lane stops its bytes for certain, and costs nothing but a new lane.

mod fences;
mod lane;
mod mail;
mod pace;
mod rails;
mod reservations;
mod routes;
mod serving;
mod session;
mod staging;
#[cfg(all(test, feature = "tokio"))]
mod tests;
mod transfers;

use std::collections::HashMap;
use std::task::Poll;
use std::time::Instant;

use rdma_core::{Device, conn};
use slotmap::{Key, KeyData, SlotMap};

pub use rails::Rail;
pub(crate) use rails::is_up;
pub(crate) use session::{Errand, Session, SessionSettings};
pub(crate) use transfers::{Gate, Order};

use super::{ChannelKey, Engine};
use crate::tables::Deadlines;
pub(crate) use crate::tables::SessionKey;
use crate::wire::Secret;
use crate::{Error, Result};

const MAX_REASON: usize = 1024;

#[derive(Default)]
pub(super) struct Sessions {
    /// Each is taken out while it is visited.
    all: SlotMap<SessionKey, Option<Box<Session>>>,
    /// Those that were accepted, until they end.
    by_secret: HashMap<Secret, SessionKey>,
    deadlines: Deadlines,
    staging: staging::Staging,
}

/// A channel, and the handle that keeps it in the engine. That must be dropped outside the lock.
pub(crate) struct Link {
    pub(crate) key: ChannelKey,
    pub(crate) _handle: Box<dyn Send>,
}

impl Sessions {
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.earliest()
    }

    pub(super) fn check_alive(&self, key: SessionKey) -> Result<()> {
        let session: Option<&Session> = self.all.get(key).and_then(Option::as_deref);
        session.ok_or(Error::Closed)?.check_alive()
    }

    pub(super) fn any_is_closing(&self) -> bool {
        self.all
            .values()
            .flatten()
            .any(|session| session.is_closing())
    }
}

/// A peer's reason, fit for a log.
fn quote(reason: &str) -> String {
    let start: &str = &reason[..reason.floor_char_boundary(MAX_REASON)];
    format!("the peer reports: {}", conn::printable(start.as_bytes()))
}

impl Engine {
    /// It must be given its first rail, and in the end be [released](Session::release).
    pub(crate) fn open_session(&mut self, settings: SessionSettings) -> SessionKey {
        let make = |key: SessionKey| Some(Box::new(Session::new(key, settings)));
        let key: SessionKey = self.sessions.all.insert_with_key(make);
        if !settings.has_dialed {
            self.sessions
                .by_secret
                .entry(settings.secret)
                .or_insert(key);
        }
        key
    }

    pub(crate) fn session_of(&self, secret: &Secret) -> Option<SessionKey> {
        self.sessions.by_secret.get(secret).copied()
    }

    /// Runs `action` on a session, and then does all that follows from it. It gives `None` only once
    /// the session has ended and been released.
    pub(crate) fn in_session<R>(
        &mut self,
        key: SessionKey,
        action: impl FnOnce(&mut Session, &mut Self) -> R,
    ) -> Option<R> {
        let result: Option<R> = self.visit(key, action);
        self.visit_active();
        result
    }

    /// The same, for an action that changes nothing while it is pending.
    pub(crate) fn poll_session<T>(
        &mut self,
        key: SessionKey,
        action: impl FnOnce(&mut Session, &mut super::Wakeups) -> Poll<T>,
    ) -> Poll<Option<T>> {
        let Some(Some(session)) = self.sessions.all.get_mut(key) else {
            return Poll::Ready(None);
        };
        let output: T = std::task::ready!(action(session, &mut self.wakeups));
        if session.stream.has_output() {
            self.in_session(key, |_, _| ());
        }
        Poll::Ready(Some(output))
    }

    /// The pool's last handle is gone.
    pub(crate) fn forget_pool(&mut self, pool: u64) {
        self.in_each_session(|session, engine| session.forget_routes_of(pool, engine));
    }

    /// Visits those whose channels have had news.
    #[cold]
    pub(super) fn visit_active(&mut self) {
        while let Some(key) = self.wakeups.active_sessions.pop() {
            self.visit(key, |_, _| ());
        }
    }

    pub(super) fn visit_due(&mut self) {
        for id in self.sessions.deadlines.due(conn::now()) {
            self.visit(KeyData::from_ffi(id).into(), |_, _| ());
        }
    }

    /// A port that is down may come back before a request's retries are spent, but other rails are quicker.
    pub(super) fn leave_ports_that_are_down(&mut self) {
        let devices = self.allocators.iter().map(|it| it.domain().device());
        let down: Vec<Device> = devices.filter(|it| !rails::is_up(it)).cloned().collect();
        if !down.is_empty() {
            self.in_each_session(|session, engine| session.leave(&down, engine));
        }
    }

    /// Each finds that the engine has stopped.
    pub(super) fn end_sessions(&mut self) {
        self.in_each_session(|_, _| ());
    }

    fn in_each_session(&mut self, action: impl Fn(&mut Session, &mut Self)) {
        for key in Vec::from_iter(self.sessions.all.keys()) {
            self.in_session(key, &action);
        }
    }

    fn visit<R>(
        &mut self,
        key: SessionKey,
        action: impl FnOnce(&mut Session, &mut Self) -> R,
    ) -> Option<R> {
        let mut session: Box<Session> = self.sessions.all.get_mut(key)?.take()?;
        let result: R = action(&mut session, self);
        session.advance(self);
        self.move_line(key);

        let (deadline, id): (Option<Instant>, u64) = (session.next_deadline(), key.data().as_ffi());
        if std::mem::replace(&mut session.known_deadline, deadline) != deadline {
            match deadline {
                Some(deadline) => self.sessions.deadlines.set(id, deadline),
                None => self.sessions.deadlines.cancel(id),
            }
            self.set_own_timer();
        }
        if session.has_ended() && self.session_of(&session.settings.secret) == Some(key) {
            self.sessions.by_secret.remove(&session.settings.secret);
        }
        if session.has_ended() && session.is_released {
            self.sessions.all.remove(key);
            self.wakeups.waiters.discard(session);
        } else {
            self.sessions.all[key] = Some(session);
        }
        Some(result)
    }

    /// Ends a channel of a session at once. It tells whether the device has stopped moving its bytes,
    /// for one that does not share its receives.
    fn cut(&mut self, key: ChannelKey, reason: &str) -> bool {
        let channel = &mut self.channels[key];
        channel.session = None;
        channel.fail(reason, &mut self.wakeups);
        if channel.pipe.is_some() {
            self.destroy(&[key]);
        }
        !self.channels[key].runs_on
    }

    fn attach(&mut self, link: &Link, session: SessionKey) {
        self.channels[link.key].session = Some(session);
    }
}
