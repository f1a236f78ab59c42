//! Messages on one reliable queue pair.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::acceptor::Request;
use super::connector::Connector;
use super::features::Trailer;
use super::neighbour::Neighbour;
use super::peers::{PeerId, Seat};
use super::slab::Mark;
use super::socket::Socket;
use super::timers::Timer;
use crate::connect::Addresses;
use crate::queue::WindowKind;
use crate::{Buffer, QueueAddress, QueuePair, Result, TransportKind, Work};

/// The longest message whose two parts are joined on the stack.
const MAX_JOINED: usize = 256;
/// The longest piece of a transfer. See [`piece`](super::piece).
const MAX_PIECE: usize = 2 << 20;
/// The tag of a receive that is not shared.
pub(super) const OWN_RECEIVE: u64 = 1;

/// One connection's queue pair, with its socket and its timers. [`Queues`](super::Queues) makes
/// it, and [`Poller`](super::Poller) connects and closes it.
#[derive(Debug)]
pub struct Pipe {
    /// For grants and transfers. It is first, so that it stops before the peer is told.
    pub queue_pair: QueuePair,
    pub(super) key: u64,
    pub(super) state: PipeState,
    pub(super) place: Place,
    pub(super) receives: Receives,
    /// A dialer's other queue pair, which shares its receives.
    pub(super) second: Option<Box<Self>>,
    /// What such a dialer connects by, once the listener has answered.
    pub(super) addresses: Option<Box<Addresses>>,
    pub(super) connector: Option<Box<Connector>>,
    pub(super) acceptance: Option<Box<(Arc<Neighbour>, Acceptance)>>,
    pub(super) socket: Option<Socket>,
    /// What followed our hello, if we dialed.
    pub(super) trailer: Trailer,
    /// The engine's.
    pub(super) timer: Timer,
    /// The connector's, and later that of pings.
    pub(super) socket_timer: Timer,
    pub(super) seat: Option<Seat>,
    /// The peer that it joins once it is confirmed, and the two time-outs.
    pub(super) next_seat: Option<(PeerId, (Duration, Duration))>,
    pub(super) heard: Arc<AtomicBool>,
    /// Whether it has sent since the poller last asked, and since the engine did.
    pub(super) has_sent: [bool; 2],
}

/// A listener's answer, which may have to wait until the dialer's neighbour has been found.
#[derive(Debug)]
pub(super) struct Acceptance {
    pub(super) request: Request,
    pub(super) hello: Vec<u8>,
}

/// How far a pipe has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PipeState {
    /// Both sides can receive.
    Open,
    /// Its queue pair is not connected, or the engine has yet to read the peer's hello.
    Connecting,
    /// Accepted, but the peer may not be able to receive yet.
    Confirming,
    /// The engine sends nothing more, and is about to close it.
    Stopped,
}

/// Which completion queue a pipe is on, and the entries that it counts for there.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) queue: usize,
    pub(super) entries: u32,
    pub(super) is_sharing: bool,
}

/// The accounts of a receive queue. A buffer counts as posted until it is replaced.
#[derive(Debug, Default)]
pub(super) struct Receives {
    pub(super) posted: u32,
    pub(super) promised: u32,
    pub(super) marks: Vec<Mark>,
}

/// What few sends need.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sending {
    /// Immediate data.
    pub immediate: Option<u32>,
    /// The tag of an inline send that is to have a completion. Others have none, and tag 0.
    pub signal: Option<u64>,
}

impl Pipe {
    pub(super) fn new(queue_pair: QueuePair, key: u64, place: Place) -> Self {
        Self {
            queue_pair,
            key,
            state: PipeState::Connecting,
            place,
            receives: Receives::default(),
            second: None,
            addresses: None,
            connector: None,
            acceptance: None,
            socket: None,
            trailer: Trailer::default(),
            timer: Timer::default(),
            socket_timer: Timer::default(),
            seat: None,
            next_seat: None,
            heard: Arc::default(),
            has_sent: [false; 2],
        }
    }

    /// How far it has come.
    #[inline]
    pub fn state(&self) -> PipeState {
        self.state
    }

    /// The peer's address and its data in the handshake, from then until its socket closes.
    pub fn peer(&self) -> Option<(SocketAddr, &[u8])> {
        self.socket.as_ref().map(Socket::peer)
    }

    /// What carries its traffic, from the handshake until its socket closes.
    pub fn transport(&self) -> TransportKind {
        let link = self.socket.as_ref().and_then(Socket::link);
        link.map_or_else(
            || TransportKind::of(self.queue_pair.domain().device()),
            |link| link.transport(),
        )
    }

    /// This host's address on the route to the peer, after a handshake.
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.socket.as_ref()?.local_ip()
    }

    /// What a peer needs, for a program that exchanges addresses by itself.
    pub fn address(&self) -> Result<QueueAddress> {
        self.queue_pair.address(None)
    }

    /// Opens it with no handshake, and so with nothing to tell of the peer's exit.
    pub fn connect(&mut self, local: &QueueAddress, remote: &QueueAddress) -> Result<()> {
        self.queue_pair.connect(local, remote)?;
        self.state = PipeState::Open;
        Ok(())
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.queue_pair.domain().device().limits().is_iwarp
    }

    /// Whether it has [two queue pairs](super::Queues::create_either).
    pub fn is_undecided(&self) -> bool {
        self.second.is_some()
    }

    /// Ends a handshake that has waited for [`Poller::choose`](super::Poller::choose). The peer may
    /// send from now on, so the receives must be posted.
    pub fn confirm_choice(&mut self) -> Result<()> {
        match (self.addresses.take(), &mut self.socket) {
            (Some(addresses), Some(Socket::Tcp(link))) => {
                link.confirm(&mut self.queue_pair, *addresses)
            }
            _ => Ok(()),
        }
    }

    /// Whether its receives come from a shared queue. Its requests may then end after its close.
    pub fn is_sharing(&self) -> bool {
        self.place.is_sharing
    }

    /// For one that does not share. After its close, the result tells whether its queue pair has
    /// stopped, so that no byte moves through it any more.
    pub fn proof_of_end(&self) -> impl Fn() -> bool + use<> {
        let windows = self.queue_pair.windows().clone();
        move || !windows.runs_on.load(Ordering::Relaxed)
    }

    /// The same for all open pipes between two engines.
    #[inline]
    pub fn peer_id(&self) -> u64 {
        self.seat.map_or(0, |seat| seat.peer)
    }

    /// When the engine's timer is due.
    #[inline]
    pub fn timer(&self) -> Option<Instant> {
        self.timer.deadline()
    }

    /// The receives that [`Queues`](super::Queues) keeps posted for it.
    #[inline]
    pub fn promised_receives(&self) -> u32 {
        self.receives.promised
    }

    /// Posts the buffer of one of its own receives again, unless it was surplus.
    #[inline(always)]
    pub fn replace(&mut self, buffer: Buffer) -> Result<()> {
        if self.receives.posted > self.receives.promised {
            self.receives.posted -= 1;
            return Ok(());
        }
        (self.queue_pair.receive(buffer, OWN_RECEIVE)).map_err(|refused| {
            self.receives.posted = self.receives.posted.saturating_sub(1);
            refused.error
        })
    }

    /// The longest piece of a read or a write.
    pub fn largest_piece(&self) -> usize {
        self.queue_pair.max_message_size().min(MAX_PIECE)
    }

    /// Whether its grants go through memory windows. Otherwise each one locks its range again.
    pub fn has_windows(&self) -> bool {
        self.queue_pair.uses_windows(WindowKind::Connection)
    }

    /// Notes a message from the peer.
    #[inline]
    pub fn heard(&self) {
        self.heard.store(true, Ordering::Relaxed);
    }

    /// Tells whether it has sent anything since this was last asked.
    pub fn take_has_sent(&mut self) -> bool {
        std::mem::take(&mut self.has_sent[1])
    }

    /// Sends `head` and `body` as one message: inline if they fit, and otherwise in the buffer
    /// that `take` gives for their length, with its tag.
    ///
    /// It gives the tag of the send, or `None` if there is no send slot or no buffer.
    #[inline(always)]
    pub fn send(
        &mut self,
        [head, body]: [&[u8]; 2],
        sending: Sending,
        take: impl FnOnce(usize) -> Option<(Buffer, u64)>,
    ) -> Result<Option<u64>> {
        if self.queue_pair.send_room() == 0 {
            return Ok(None);
        }
        let length = head.len() + body.len();
        let is_inline = length <= self.queue_pair.max_inline();
        let tag = if is_inline && head.is_empty() {
            self.post_inline(body, sending)?
        } else if is_inline && length <= MAX_JOINED {
            let mut joined = [0; MAX_JOINED];
            joined[..head.len()].copy_from_slice(head);
            joined[head.len()..length].copy_from_slice(body);
            self.post_inline(&joined[..length], sending)?
        } else if let Some((buffer, tag)) = take(length) {
            let work = Work::send(filled(buffer, [head, body])?).tag(tag);
            (self.queue_pair).post(sending.immediate.into_iter().fold(work, Work::immediate))?;
            tag
        } else {
            return Ok(None);
        };
        self.has_sent = [true; 2];
        Ok(Some(tag))
    }

    /// Sends `message` if it fits inline and there is a send slot, and tells whether it did.
    #[inline(always)]
    pub fn send_inline(&mut self, message: &[u8]) -> Result<bool> {
        let has_sent = self.queue_pair.try_send_inline(&[message])?;
        self.has_sent = if has_sent { [true; 2] } else { self.has_sent };
        Ok(has_sent)
    }

    /// Sends the buffers that `next` gives, with their tags, behind one doorbell while there are
    /// send slots, and tells how many.
    #[inline]
    pub fn send_all(
        &mut self,
        mut next: impl FnMut() -> Option<Result<(Buffer, u64)>>,
    ) -> Result<u64> {
        let (mut batch, mut sent) = (self.queue_pair.batch(), 0);
        while batch.room() > 0
            && let Some(next) = next()
        {
            let (buffer, tag) = next?;
            batch.push(Work::send(buffer).tag(tag))?;
            sent += 1;
        }
        batch.submit()?;
        if sent > 0 {
            self.has_sent = [true; 2];
        }
        Ok(sent)
    }

    #[inline(always)]
    fn post_inline(&mut self, bytes: &[u8], sending: Sending) -> Result<u64> {
        if sending.signal.is_none() && sending.immediate.is_none() {
            return self.queue_pair.send_inline(&[bytes]).map(|()| 0);
        }
        let work = Work::send_inline(bytes);
        let work = match sending.signal {
            Some(tag) => work.signaled().tag(tag),
            None => work,
        };
        (self.queue_pair).post(sending.immediate.into_iter().fold(work, Work::immediate))?;
        Ok(sending.signal.unwrap_or_default())
    }
}

#[inline(always)]
fn filled(mut buffer: Buffer, [head, body]: [&[u8]; 2]) -> Result<Buffer> {
    buffer.clear();
    if !head.is_empty() {
        buffer.extend_from_slice(head)?;
    }
    buffer.extend_from_slice(body).map(|()| buffer)
}
