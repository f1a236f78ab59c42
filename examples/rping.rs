//! Either end of `rping`, the test program of librdmacm.
//!
//! ```sh
//! cargo run --features cm --example rping -- --server 10.0.0.1    # or: rping -s -a 10.0.0.1
//! cargo run --features cm --example rping -- 10.0.0.1             # or: rping -c -V -a 10.0.0.1
//! ```
//!
//! In each round the client grants some text, which the server reads, and then a second buffer,
//! to which the server writes the text back. The server answers each grant with a message.

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rdma_kit::{
    Buffer, CompletionQueue, Device, Operation, ProtectionDomain, QueuePair, RemoteRegion,
    Revocation, Rights, Work, cm,
};

/// A message in either direction: address, key and length, each big-endian.
const MESSAGE_BYTES: usize = 16;
const MAX_SIZE: usize = u16::MAX as usize;

/// Either end of librdmacm's rping. The client checks every byte that comes back.
#[derive(Parser)]
struct Arguments {
    /// The server's IP address, on an RDMA device
    address: IpAddr,
    /// Be the server
    #[arg(long)]
    server: bool,
    /// The server's rdma_cm port
    #[arg(long, default_value_t = 7174)]
    port: u16,
    /// How many rounds there are; both ends must agree
    #[arg(long, default_value_t = 10)]
    count: u32,
    /// The bytes of the client's text; a C server needs at least this much in -S
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    size: u16,
    /// How many seconds to wait for the peer
    #[arg(long, default_value_t = 60)]
    timeout: u64,
}

struct Endpoint {
    queue_pair: QueuePair,
    completions: CompletionQueue,
    /// The peer's message may overtake the completion of our own request.
    message: Option<RemoteRegion>,
    timeout: Duration,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let timeout = Duration::from_secs(arguments.timeout);
    let bytes = if arguments.server {
        serve(&arguments, timeout)?
    } else {
        ping(&arguments, timeout)?
    };
    println!("{} rounds, {bytes} bytes each way", arguments.count);
    Ok(())
}

fn serve(arguments: &Arguments, timeout: Duration) -> Result<usize> {
    let request = cm::Listener::bind((arguments.address, arguments.port))?.accept(timeout)?;
    let mut endpoint = Endpoint::new(&request.open_device()?, timeout)?;
    let mut connection = request.accept(&mut endpoint.queue_pair, &[])?;
    connection.wait_until_ready(timeout)?;

    let mut text = endpoint.allocate(MAX_SIZE)?;
    let mut echoed = 0;
    for _ in 0..arguments.count {
        let source = endpoint.next_message()?;
        text = endpoint.run(Work::read(text, source))?;
        endpoint.send(RemoteRegion::default())?;
        let target = endpoint.next_message()?;
        text = endpoint.run(Work::write(text, target))?;
        endpoint.send(RemoteRegion::default())?;
        echoed += text.len();
    }
    connection.wait_until_closed(timeout)?;
    Ok(echoed)
}

fn ping(arguments: &Arguments, timeout: Duration) -> Result<usize> {
    let mut dialer = cm::Dialer::new((arguments.address, arguments.port), &[], timeout)?;
    let mut endpoint = Endpoint::new(&dialer.open_device()?, timeout)?;
    let mut connection = dialer.connect(&mut endpoint.queue_pair)?;

    let size = arguments.size.into();
    let (mut text, mut echo) = (endpoint.allocate(size)?, endpoint.allocate(size)?);
    let mut echoed = 0;
    for round in 0..arguments.count {
        // The C server echoes up to and including the first NUL.
        let letters = (b'a'..=b'z').cycle().skip(round as usize % 26);
        text.clear();
        text.extend_from_slice(&letters.take(size - 1).chain([0]).collect::<Vec<u8>>())?;
        echo.clear();
        echo.resize(size, b'?')?;
        text = endpoint.lend(text, Rights::READ)?;
        echo = endpoint.lend(echo, Rights::WRITE)?;
        ensure!(text[..] == echo[..], "round {round} came back changed");
        echoed += echo.len();
    }
    connection.disconnect(&mut endpoint.queue_pair)?;
    connection.wait_until_closed(timeout)?;
    Ok(echoed)
}

impl Endpoint {
    fn new(device: &Device, timeout: Duration) -> Result<Self> {
        let domain = ProtectionDomain::new(device)?;
        let mut completions = CompletionQueue::new(device, 128)?;
        let mut queue_pair = QueuePair::builder().build(&domain, &mut completions)?;
        queue_pair.receive(Buffer::allocate(&domain, MESSAGE_BYTES)?, 0)?;
        Ok(Self {
            queue_pair,
            completions,
            message: None,
            timeout,
        })
    }

    fn allocate(&self, capacity: usize) -> rdma_kit::Result<Buffer> {
        Buffer::allocate(self.queue_pair.domain(), capacity)
    }

    /// Opens `buffer` to the peer until the peer says that it is done.
    fn lend(&mut self, buffer: Buffer, rights: Rights) -> Result<Buffer> {
        let grant = self.queue_pair.grant(buffer, rights)?;
        self.send(grant.remote())?;
        self.next_message()?;
        match self.queue_pair.revoke(grant, 0)? {
            Revocation::Done(memory) => memory.into_buffer().context("the grant was of no buffer"),
            Revocation::Queued => self.next_returned_buffer(),
        }
    }

    fn send(&mut self, region: RemoteRegion) -> Result<()> {
        let length = u32::try_from(region.length)?;
        let message = [
            &region.address.to_be_bytes()[..],
            &region.key.to_be_bytes(),
            &length.to_be_bytes(),
        ]
        .concat();
        Ok(self.queue_pair.post(Work::send_inline(&message))?)
    }

    fn run(&mut self, work: Work<'_>) -> Result<Buffer> {
        self.queue_pair.post(work)?;
        self.next_returned_buffer()
    }

    fn next_message(&mut self) -> Result<RemoteRegion> {
        loop {
            if let Some(message) = self.message.take() {
                return Ok(message);
            }
            self.take_completion()?;
        }
    }

    fn next_returned_buffer(&mut self) -> Result<Buffer> {
        loop {
            if let Some(buffer) = self.take_completion()? {
                return Ok(buffer);
            }
        }
    }

    /// Keeps a message that has arrived, or gives the buffer of a request of ours.
    fn take_completion(&mut self) -> Result<Option<Buffer>> {
        let Some(completion) = self.completions.wait(self.timeout)?.next() else {
            return Ok(None);
        };
        completion.result?;
        let operation = completion.operation;
        let buffer = completion
            .into_buffer()
            .context("a completion has no buffer")?;
        if operation != Operation::Receive {
            return Ok(Some(buffer));
        }
        ensure!(
            self.message.replace(decode(&buffer)?).is_none(),
            "the peer spoke out of turn"
        );
        self.queue_pair.receive(buffer, 0)?;
        Ok(None)
    }
}

fn decode(message: &[u8]) -> Result<RemoteRegion> {
    let Ok(message) = <[u8; MESSAGE_BYTES]>::try_from(message) else {
        bail!("the peer sent {} bytes, not {MESSAGE_BYTES}", message.len());
    };
    let bits = u128::from_be_bytes(message);
    Ok(RemoteRegion {
        address: (bits >> 64) as u64,
        key: (bits >> 32) as u32,
        length: (bits as u32).into(),
    })
}
