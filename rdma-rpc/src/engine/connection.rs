//! Everything that one open session owns.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use rdma_core::{Buffer, Link, Liveness, QueuePair};

use super::CallKey;
use super::grants::WaitingGrants;
use super::serving::Served;
use crate::protocol::{Hello, Protocol};
use crate::session::SessionState;

pub(super) struct Connection {
    /// First, so that the device has stopped before anything else is dropped.
    pub(super) queue_pair: QueuePair,
    pub(super) link: Link,
    pub(super) protocol: Protocol<CallKey>,
    pub(super) liveness: Liveness,
    pub(super) state: Rc<SessionState>,
    /// Calls that wait for a slot, oldest first. Those that have ended meanwhile are skipped.
    pub(super) waiting: VecDeque<CallKey>,
    pub(super) ended_while_waiting: usize,
    pub(super) grants: WaitingGrants,
    pub(super) served: Served,
    /// Kept back so that the session can send even when no more memory can be registered.
    pub(super) send_buffer: Option<Buffer>,
    pub(super) listed_busy: bool,
    /// Once set, nothing more is taken from the peer or sent to it.
    pub(super) broken: bool,
}

impl Connection {
    pub(super) fn new(
        queue_pair: QueuePair,
        send_buffer: Buffer,
        link: Link,
        local: &Hello,
        peer: &Hello,
        state: Rc<SessionState>,
    ) -> Self {
        Self {
            queue_pair,
            link,
            protocol: Protocol::new(local, peer),
            liveness: Liveness::new(Instant::now(), local.peer_timeout, peer.peer_timeout),
            state,
            waiting: VecDeque::new(),
            ended_while_waiting: 0,
            grants: WaitingGrants::default(),
            served: Served::default(),
            send_buffer: Some(send_buffer),
            listed_busy: false,
            broken: false,
        }
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        !self.broken && (self.protocol.can_transmit() || self.has_waiting_transfers())
    }

    #[inline]
    pub(super) fn has_waiting_transfers(&self) -> bool {
        !self.grants.is_empty() || self.served.has_waiting()
    }
}
