//! Opening sessions, from either side.

use std::net::ToSocketAddrs;
use std::rc::Rc;
use std::task::{Poll, Waker};

use rdma_core::{Buffer, Dialer, Error, Incoming, Link, ProtectionDomain, QueuePair, Result};
use slotmap::Key;

use super::connection::Connection;
use super::memory::pool_error;
use super::{Engine, SessionKey, Settings};
use crate::protocol::Hello;
use crate::session::SessionState;

/// Send slots for grants and transfers, beyond one for each credit.
const TRANSFER_SLOTS: u32 = 48;
const ACCEPTS_PER_TURN: usize = 16;

/// It lasts until its future has taken the outcome or is dropped.
pub(super) struct Dial {
    progress: Progress,
    waker: Option<Waker>,
}

enum Progress {
    Dialing(Box<(Dialer, Queues)>),
    Ended(Result<Rc<SessionState>>),
}

/// A queue pair with its receives posted, and the buffer that it can always send from.
struct Queues(QueuePair, Buffer);

pub(super) fn send_depth(domain: &ProtectionDomain, settings: &Settings) -> u32 {
    (u32::from(settings.hello.receives) + TRANSFER_SLOTS)
        .min(domain.device().limits().max_queue_depth)
}

impl Engine {
    pub(crate) fn start_dial(&mut self, address: impl ToSocketAddrs) -> Result<SessionKey> {
        // Attempts that were given up since the last turn still hold their receive buffers.
        self.drain()?;
        self.with_new_session(|engine, key| {
            let queues = engine.create_queues(key)?;
            let dialer = Dialer::new(
                address,
                &engine.settings.hello.encode(),
                engine.settings.connect_timeout,
            )?;
            engine.events.watch(&dialer, key)?;
            engine.schedule(Some(dialer.next_deadline()));
            engine.dials.insert(
                key,
                Dial {
                    progress: Progress::Dialing(Box::new((dialer, queues))),
                    waker: None,
                },
            );
            Ok(key)
        })
    }

    /// `waker` is exchanged for the stored one, which is then dropped outside the engine.
    pub(crate) fn poll_dial(
        &mut self,
        key: SessionKey,
        waker: &mut Option<Waker>,
    ) -> Poll<Result<Rc<SessionState>>> {
        if let Some(Dial {
            progress: Progress::Dialing(_),
            waker: stored,
        }) = self.dials.get_mut(key)
        {
            std::mem::swap(stored, waker);
            return Poll::Pending;
        }
        let Some(Dial {
            progress: Progress::Ended(outcome),
            ..
        }) = self.dials.remove(key)
        else {
            return Poll::Pending;
        };
        if outcome.is_err() {
            self.connections.remove(key);
        }
        Poll::Ready(outcome)
    }

    /// The future was dropped. Its waker is handed back, to be dropped outside the engine.
    pub(crate) fn abandon_dial(&mut self, key: SessionKey) -> Option<Waker> {
        let Dial { progress, waker } = self.dials.remove(key)?;
        if let Progress::Dialing(dialing) = &progress {
            self.events.unwatch(&dialing.0);
        }
        match progress {
            Progress::Ended(Ok(_)) => self.close_session(key, "nobody waited for it"),
            _ => drop(self.connections.remove(key)),
        }
        waker
    }

    pub(super) fn advance_dial(&mut self, key: SessionKey) {
        let Some(Dial {
            progress: Progress::Dialing(dialing),
            ..
        }) = self.dials.get_mut(key)
        else {
            return;
        };
        let (dialer, queues) = &mut **dialing;
        match dialer.try_connect(&mut queues.0).transpose() {
            Some(link) => self.end_dial(key, link),
            None => {
                let deadline = dialer.next_deadline();
                self.schedule(Some(deadline));
            }
        }
    }

    pub(super) fn end_dial(&mut self, key: SessionKey, link: Result<Link>) {
        if !matches!(
            self.dials.get(key),
            Some(Dial {
                progress: Progress::Dialing(_),
                ..
            })
        ) {
            return;
        }
        let Some(Dial {
            progress: Progress::Dialing(dialing),
            waker,
        }) = self.dials.remove(key)
        else {
            return;
        };
        let (dialer, queues) = *dialing;
        self.events.unwatch(&dialer);
        let outcome = link.and_then(|link| {
            let hello = Hello::decode(link.peer_data()).map_err(|reason| Error::Handshake {
                peer: link.peer_address(),
                reason,
            })?;
            self.open(key, queues, link, &hello, true)
        });
        self.dials.insert(
            key,
            Dial {
                progress: Progress::Ended(outcome),
                waker: None,
            },
        );
        self.calls.woken.extend(waker);
    }

    /// A client that cannot be served is told why, and harms no other.
    pub(super) fn accept_sessions(&mut self) {
        for _ in 0..ACCEPTS_PER_TURN {
            let Some(listener) = &mut self.listener else {
                return;
            };
            let (incoming, deadline) = (listener.try_accept(), listener.next_deadline());
            self.schedule(deadline);
            let Some(incoming) = incoming.transpose() else {
                return;
            };
            if let Err(error) = incoming.and_then(|incoming| self.accept(incoming)) {
                tracing::warn!(%error, "a session was not accepted");
            }
        }
    }

    fn accept(&mut self, incoming: Incoming) -> Result<()> {
        let hello = Hello::decode(incoming.peer_data()).map_err(Error::InvalidInput);
        let prepared = hello.and_then(|hello| {
            self.with_new_session(|engine, key| Ok((key, engine.create_queues(key)?, hello)))
        });
        let (key, mut queues, hello) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => {
                incoming.reject(&error.to_string());
                return Err(error);
            }
        };
        let link = incoming.accept(&mut queues.0, &self.settings.hello.encode());
        let opened = link.and_then(|link| self.open(key, queues, link, &hello, false));
        opened
            .map(drop)
            .inspect_err(|_| drop(self.connections.remove(key)))
    }

    /// Gives `action` the key of a new session, which is kept only if it succeeds.
    fn with_new_session<R>(
        &mut self,
        action: impl FnOnce(&mut Self, SessionKey) -> Result<R>,
    ) -> Result<R> {
        let limit = self.settings.max_sessions;
        if self.connections.len() >= limit {
            return Err(Error::InvalidInput(format!(
                "the endpoint has reached its limit of {limit} sessions; raise `max_sessions`"
            )));
        }
        let key = self.connections.insert(None);
        self.scanned.reserve(self.connections.len());
        action(self, key).inspect_err(|_| drop(self.connections.remove(key)))
    }

    fn create_queues(&mut self, key: SessionKey) -> Result<Queues> {
        let receives = self.settings.hello.receives;
        let mut queue_pair = (self.settings.queue_pair.clone())
            .send_depth(send_depth(&self.domain, &self.settings))
            .receive_depth(receives.into())
            // Credits guarantee a receive, so a retry could only hide a fault.
            .receiver_not_ready_retries(0)
            .user_data(key.data().as_ffi())
            .build(&self.domain, &mut self.completions.borrow_mut())?;
        for _ in 0..receives {
            queue_pair.receive(self.messages.try_take().map_err(pool_error)?, 0)?;
        }
        Ok(Queues(
            queue_pair,
            self.messages.try_take().map_err(pool_error)?,
        ))
    }

    fn open(
        &mut self,
        key: SessionKey,
        queues: Queues,
        link: Link,
        peer: &Hello,
        dialed: bool,
    ) -> Result<Rc<SessionState>> {
        self.events.watch(&link, key)?;
        tracing::debug!(peer = %link.peer_address(), "a session opened");
        let state = Rc::new(SessionState::new(
            self.endpoint.clone(),
            key,
            link.peer_address(),
            dialed,
        ));

        let connection = Connection::new(
            queues.0,
            queues.1,
            link,
            &self.settings.hello,
            peer,
            state.clone(),
        );
        self.schedule(Some(connection.liveness.next_check()));
        self.connections[key] = Some(Box::new(connection));
        Ok(state)
    }
}
