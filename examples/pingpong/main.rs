//! Either end of `ibv_rc_pingpong` or `ibv_ud_pingpong`, the test programs of libibverbs.
//!
//! ```sh
//! cargo run --example pingpong -- rc             # or: ibv_rc_pingpong -c -g 1
//! cargo run --example pingpong -- rc 10.0.0.1    # or: ibv_rc_pingpong -c -g 1 10.0.0.1
//! ```
//!
//! The client sends first, and the two take turns. The C programs send from the buffer that they
//! receive into, so either of their ends is an echo.

#![forbid(unsafe_code)]

mod exchange;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use rdma_kit::transport::{Rc, Transport, Ud};
use rdma_kit::{
    AddressHandle, Buffer, CompletionQueue, DATAGRAM_HEADER_BYTES, Device, Operation,
    ProtectionDomain, QueueAddress, QueuePair, Work,
};

use self::exchange::Exchange;

/// `ibv_rc_pingpong -c` wants a zero at the start of each page, and no page is smaller.
const PAGE: usize = 4096;

/// Either end of libibverbs' ping-pong programs. The server echoes, and the client checks every
/// byte that comes back. Set RDMA_DEVICE to choose the device.
#[derive(Parser)]
#[command(name = "pingpong")]
struct Arguments {
    transport: Kind,
    /// The server's host; without it, be the server
    host: Option<String>,
    /// The server's TCP port
    #[arg(short, long, default_value_t = 18515)]
    port: u16,
    /// The bytes of a message; both ends must agree, and a datagram must fit the MTU
    #[arg(short, long, default_value_t = 1024)]
    size: usize,
    /// How many rounds there are; both ends must agree
    #[arg(short = 'n', long, default_value_t = 1000)]
    iters: u32,
    /// As the server of a C client, which echoes too: send new bytes each round, and check them
    #[arg(long, conflicts_with = "host")]
    lead: bool,
    /// How many seconds to wait for the peer
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..))]
    timeout: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// A reliable connection
    Rc,
    /// Unreliable datagrams
    Ud,
}

/// What differs between the two transports.
trait Protocol: Transport + Sized {
    /// The bytes before the message in a receive buffer.
    const HEADER: usize;
    type Destination;

    fn join(
        queue_pair: &mut QueuePair<Self>,
        local: &QueueAddress,
        remote: &QueueAddress,
    ) -> rdma_kit::Result<Self::Destination>;
    fn message(buffer: Buffer, destination: &Self::Destination) -> Work<'static, Self>;
}

impl Protocol for Rc {
    const HEADER: usize = 0;
    type Destination = ();

    fn join(
        queue_pair: &mut QueuePair,
        local: &QueueAddress,
        remote: &QueueAddress,
    ) -> rdma_kit::Result<()> {
        queue_pair.connect(local, remote)
    }

    fn message(buffer: Buffer, (): &()) -> Work<'static> {
        Work::send(buffer)
    }
}

impl Protocol for Ud {
    const HEADER: usize = DATAGRAM_HEADER_BYTES;
    type Destination = AddressHandle;

    /// The default queue key is that of the C program.
    fn join(
        queue_pair: &mut QueuePair<Ud>,
        _: &QueueAddress,
        remote: &QueueAddress,
    ) -> rdma_kit::Result<AddressHandle> {
        queue_pair.handle_for(remote)
    }

    fn message(buffer: Buffer, destination: &AddressHandle) -> Work<'static, Ud> {
        Work::send_to(buffer, destination)
    }
}

struct Endpoint<T: Protocol> {
    queue_pair: QueuePair<T>,
    completions: CompletionQueue,
    destination: T::Destination,
    /// `None` while a send has it.
    outgoing: Option<Buffer>,
    /// The peer's message may overtake the completion of our own.
    arrived: Option<Vec<u8>>,
    timeout: Duration,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let bytes = match arguments.transport {
        Kind::Rc => play::<Rc>(&arguments)?,
        Kind::Ud => play::<Ud>(&arguments)?,
    };
    println!("{} rounds, {bytes} bytes each way", arguments.iters);
    Ok(())
}

fn play<T: Protocol>(arguments: &Arguments) -> Result<usize> {
    let mut endpoint = Endpoint::<T>::connect(arguments)?;
    let mut bytes = 0;
    let mut sent = None;
    for round in 0..arguments.iters as usize {
        let byte = |index| {
            if index % PAGE == 0 {
                0
            } else {
                (index + round) as u8
            }
        };
        let fresh: Vec<u8> = (0..arguments.size).map(byte).collect();
        if arguments.host.is_some() {
            endpoint.send(sent.insert(fresh.clone()))?;
        }
        let message = endpoint.receive()?;
        ensure!(
            sent.take().is_none_or(|sent| sent == message),
            "a message came back changed in round {round}"
        );
        if arguments.lead {
            endpoint.send(sent.insert(fresh))?;
        } else if arguments.host.is_none() {
            endpoint.send(&message)?;
        }
        bytes += message.len();
    }
    Ok(bytes)
}

impl<T: Protocol> Endpoint<T> {
    fn connect(arguments: &Arguments) -> Result<Self> {
        let timeout = Duration::from_secs(arguments.timeout);
        let device = Device::open_default()?;
        let domain = ProtectionDomain::new(&device)?;
        let mut completions = CompletionQueue::new(&device, 128)?;
        let mut queue_pair: QueuePair<T> =
            QueuePair::builder().build_as(&domain, &mut completions, None)?;
        queue_pair.receive(
            Buffer::allocate(&domain, arguments.size.saturating_add(T::HEADER))?,
            0,
        )?;
        let outgoing = Some(Buffer::allocate(&domain, arguments.size)?);

        let destination;
        if let Some(host) = &arguments.host {
            let mut exchange = Exchange::dial(host, arguments.port, timeout)?;
            let local = queue_pair.address(exchange.local_ip())?;
            exchange.send_address(&local)?;
            destination = T::join(&mut queue_pair, &local, &exchange.receive_address()?)?;
            exchange.send_done()?;
        } else {
            let mut exchange = Exchange::accept(arguments.port, timeout)?;
            let local = queue_pair.address(exchange.local_ip())?;
            destination = T::join(&mut queue_pair, &local, &exchange.receive_address()?)?;
            exchange.send_address(&local)?;
            exchange.receive_done()?;
        }
        Ok(Self {
            queue_pair,
            completions,
            destination,
            outgoing,
            arrived: None,
            timeout,
        })
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        let mut buffer = self.outgoing.take().context("an earlier send has failed")?;
        buffer.clear();
        buffer.extend_from_slice(message)?;
        self.queue_pair
            .post(T::message(buffer, &self.destination))?;
        while self.outgoing.is_none() {
            self.take_completion()?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Vec<u8>> {
        loop {
            if let Some(message) = self.arrived.take() {
                return Ok(message);
            }
            self.take_completion()?;
        }
    }

    fn take_completion(&mut self) -> Result<()> {
        let Some(completion) = self.completions.wait(self.timeout)?.next() else {
            return Ok(());
        };
        completion.result?;
        let operation = completion.operation;
        let buffer = completion
            .into_buffer()
            .context("a completion has no buffer")?;
        if operation != Operation::Receive {
            self.outgoing = Some(buffer);
            return Ok(());
        }
        let message = buffer
            .get(T::HEADER..)
            .context("a datagram has no header")?;
        ensure!(
            self.arrived.replace(message.into()).is_none(),
            "the peer spoke out of turn"
        );
        // Before we answer, because a datagram that finds no receive is lost.
        Ok(self.queue_pair.receive(buffer, 0)?)
    }
}
