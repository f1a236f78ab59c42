//! One echo loop, written with the safe verbs and in C, on queues that are set up alike.

pub mod c;
pub mod safe;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use rdma_kit::{CompletionQueue, Device, Dialer, Link, Listener, ProtectionDomain, QueuePair};

use crate::probe::{Figures, PATIENCE, Stopwatch, announce};

pub const RECEIVES: usize = 128;
/// Each receive has a cache line of its own.
pub const RECEIVE_BYTES: usize = 64;
/// The most completions of one poll, and so the most sends of one post.
pub const BATCH: usize = 16;
const SEND_DEPTH: u32 = 256;

/// One end of a connection.
pub struct Queues {
    pub queue_pair: QueuePair,
    pub completions: CompletionQueue,
    link: Option<Link>,
}

impl Queues {
    pub fn new() -> Result<Self> {
        let domain = ProtectionDomain::new(&Device::open_default()?)?;
        let mut completions = CompletionQueue::new(domain.device(), SEND_DEPTH + RECEIVES as u32)?;
        let queue_pair = QueuePair::builder()
            .send_depth(SEND_DEPTH)
            .receive_depth(RECEIVES as u32)
            .build(&domain, &mut completions)?;
        Ok(Self {
            queue_pair,
            completions,
            link: None,
        })
    }

    pub fn accept(&mut self) -> Result<()> {
        let mut listener = Listener::bind("127.0.0.1:0")?;
        announce(listener.local_address());
        let incoming = listener.accept(PATIENCE)?;
        let link = incoming.accept(&mut self.queue_pair, b"")?;
        self.link.insert(link).wait_until_ready(PATIENCE)?;
        Ok(())
    }

    pub fn connect(&mut self, server: SocketAddr) -> Result<()> {
        let dialer = Dialer::new(server, b"", PATIENCE)?;
        self.link = Some(dialer.connect(&mut self.queue_pair)?);
        Ok(())
    }
}

/// The rate of the messages that calls of `turn` receive.
fn count_turns(time: Duration, mut turn: impl FnMut() -> Result<usize>) -> Result<Figures> {
    let mut stopwatch = Stopwatch::for_rate(time);
    loop {
        if let Some(figures) = (0..turn()?).find_map(|_| stopwatch.tick()) {
            return Ok(figures);
        }
    }
}
