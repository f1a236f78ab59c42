//! Ending sessions.

use std::fmt::Display;
use std::sync::Arc;

use rdma_core::{Error, Result};

use super::{Engine, Job, SessionKey};
use crate::Cause;

/// Other sessions may keep the queue from ever being empty.
const MAX_DRAIN_POLLS: usize = 256;

impl Engine {
    /// Closes a session at the end of the turn, after taking in what it has already received.
    pub(crate) fn close_session(&mut self, key: SessionKey, reason: impl Display) {
        self.doomed.push((key, reason.to_string().into()));
    }

    /// Closes a session whose queue pair has failed, or whose peer cannot be trusted.
    #[cold]
    pub(super) fn break_session(&mut self, key: SessionKey, reason: impl Display) {
        match self.connections.get_mut(key) {
            Some(Some(connection)) if !connection.broken => {
                connection.broken = true;
                self.close_session(key, reason);
            }
            Some(None) => self.fail_dial(key, reason),
            _ => {}
        }
    }

    fn fail_dial(&mut self, key: SessionKey, reason: impl Display) {
        let cause = std::io::Error::other(reason.to_string());
        self.end_dial(key, Err(Error::io("open the session", cause)));
    }

    pub(super) fn close_doomed(&mut self) -> Result<()> {
        // A reply that came before the peer left still counts.
        self.drain()?;
        for (key, reason) in std::mem::take(&mut self.doomed) {
            self.close_now(key, reason);
        }
        // Brings the closed sessions' buffers home before their callers are woken.
        self.drain()
    }

    /// Ends everything, so that every pending future is woken.
    pub(crate) fn shut_down(&mut self, reason: &str) {
        let sessions: Vec<SessionKey> = self.connections.keys().collect();
        for key in sessions {
            self.fail_dial(key, reason);
            self.close_now(key, reason.into());
        }
    }

    fn close_now(&mut self, key: SessionKey, reason: Arc<str>) {
        let Some(connection) = self.connections.get_mut(key).and_then(Option::take) else {
            return;
        };
        self.connections.remove(key);
        tracing::debug!(peer = %connection.link.peer_address(), %reason, "a session ended");
        self.events.unwatch(&connection.link);
        drop(connection.queue_pair);
        let cause = Cause::Disconnected(reason);
        self.calls
            .disconnect(key, |slot| connection.protocol.is_sent(slot), &cause);
        connection.state.end(cause);
        self.jobs.push_back(Job::Closed { session: key });
    }

    pub(super) fn drain(&mut self) -> Result<()> {
        for _ in 0..MAX_DRAIN_POLLS {
            if !self.poll_completions()? {
                break;
            }
        }
        Ok(())
    }
}
