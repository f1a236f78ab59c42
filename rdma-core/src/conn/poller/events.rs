//! What a poller reports to its engine.

use std::time::Duration;

#[cfg(doc)]
use super::{Pipe, Poller};
use crate::Error;
use crate::conn::connector::Detour;

/// What a [look](Poller::look) has found.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// For [`Poller::handle`], unless the pipe of that key has been closed.
    Pipe(u64, Signal),
    /// The engine's own [descriptor](Poller::watch) is readable, or its own timer is due.
    Engine,
    /// A peak has passed. The engine shrinks what it can, and then calls [`Poller::trimmed`].
    Trim,
}

/// What concerns one pipe.
#[derive(Clone, Copy, Debug)]
pub struct Signal(pub(super) Cause);

impl Signal {
    /// Asks for news of the pipe's socket, without waiting for a look.
    pub const SOCKET: Self = Self(Cause::Readable);
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Cause {
    Readable,
    SocketTimer,
    Timer,
    Heartbeat,
    Silence(Duration),
}

/// What an engine has to act on.
#[derive(Debug)]
pub enum News {
    /// The listener has accepted. Read its [hello](Pipe::peer), and then [open](Poller::open) the pipe.
    Answered,
    /// Dialing has failed.
    Unconnected(Error),
    /// Dialing needs another port, or another queue pair. Close the pipe, and dial again from one
    /// made there.
    Moved(Box<Detour>),
    /// A listener's answer has gone out, which [`Poller::accept`] had to put off. [`Closed`](Self::Closed)
    /// comes in its place if the dialer was turned away.
    Accepted,
    /// The dialer can receive, so the pipe is open.
    Confirmed,
    /// The peer has closed the pipe or exited. There is a reason if something went wrong.
    Closed(Option<String>),
    /// The engine's timer is due.
    Timer,
    /// Send the peer anything.
    HeartbeatDue,
    /// The peer has been silent for too long, and counts as dead. This says so.
    Silent(String),
}
