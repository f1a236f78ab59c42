//! The loop of `echo.c`, with no `unsafe`.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use rdma_kit::mempool::Pool;
use rdma_kit::{Buffer, Work};

use super::{BATCH, Queues, RECEIVE_BYTES, RECEIVES, count_turns};
use crate::WINDOW;
use crate::probe::Figures;
use crate::probe::payload::{self, SMALL_BYTES};

pub struct Echo {
    pub queues: Queues,
    sent: u64,
    received: u64,
    messages: [[u8; SMALL_BYTES]; BATCH],
}

impl Echo {
    pub fn new() -> Result<Self> {
        let mut queues = Queues::new()?;
        let pool = Pool::new(queues.queue_pair.domain(), RECEIVE_BYTES, RECEIVES)?;
        for _ in 0..RECEIVES {
            queues.queue_pair.receive(pool.try_take()?, 0)?;
        }
        Ok(Self {
            queues,
            sent: 0,
            received: 0,
            messages: Default::default(),
        })
    }

    /// Posts the next messages as one list.
    #[inline]
    pub fn send(&mut self, count: usize) -> Result<()> {
        let mut batch = self.queues.queue_pair.batch();
        for message in &mut self.messages[..count] {
            *message = payload::small(self.sent);
            self.sent += 1;
            batch.push(Work::send_inline(message))?;
        }
        Ok(batch.submit()?)
    }

    /// Polls once, and answers each message with one of its own. Gives how many there were.
    #[inline(never)]
    pub fn turn(&mut self) -> Result<usize> {
        let mut count = 0;
        for completion in self.queues.completions.poll()? {
            completion.result?;
            let buffer: Buffer = completion.into_buffer().context("not a receive")?;
            payload::verify_small(&buffer, self.received)?;
            self.received += 1;
            self.queues.queue_pair.receive(buffer, 0)?;
            count += 1;
            if count == BATCH {
                break;
            }
        }
        if count > 0 {
            self.send(count)?;
        }
        Ok(count)
    }
}

pub fn serve() -> Result<()> {
    let mut echo = Echo::new()?;
    echo.queues.accept()?;
    loop {
        echo.turn()?;
    }
}

pub fn measure(server: SocketAddr, time: Duration) -> Result<Figures> {
    let mut echo = Echo::new()?;
    echo.queues.connect(server)?;
    (0..WINDOW / BATCH).try_for_each(|_| echo.send(BATCH))?;
    count_turns(time, || echo.turn())
}
