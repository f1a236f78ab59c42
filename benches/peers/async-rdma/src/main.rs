//! The 32 B ping-pong and the time to connect, on async-rdma.
//!
//! A workload that ends in `-raw` runs without the crate's agent, which is what posts receives
//! ahead of time, and what makes each connection sleep for a second.

#[allow(unused, reason = "shared with probes that have more workloads")]
#[path = "../../../rows/probe/mod.rs"]
mod probe;

use std::alloc::Layout;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use async_rdma::{LocalMr, LocalMrReadAccess, LocalMrWriteAccess, MTU, Rdma, RdmaBuilder};

use probe::payload::{self, SMALL_BYTES};
use probe::{Figures, PATIENCE, Role, Stopwatch, Task};

const MESSAGE: Layout = Layout::new::<[u8; SMALL_BYTES]>();

fn main() -> Result<()> {
    let task = Task::begin()?;
    let (raw, latency) = (
        task.workload.ends_with("-raw"),
        task.workload.starts_with("latency"),
    );
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        match task.role {
            Role::Server if latency => echo(raw).await,
            Role::Server => accept_all(raw).await,
            Role::Client(server) if latency => probe::finish(ping(server, raw, task.time).await?),
            Role::Client(server) => probe::finish(time_connecting(server, raw, task.time).await?),
            Role::Alone => bail!("it needs a server"),
        }
    })
}

fn settings(raw: bool) -> Result<RdmaBuilder> {
    Ok(RdmaBuilder::default()
        .set_dev(&probe::device_name()?)
        .set_mtu(MTU::MTU4096)
        // The shortest wait after a message that found no receive, and no limit on retries.
        .set_min_rnr_timer(1)
        .set_rnr_retry(7)
        // It can miss a completion event, and then waits this long.
        .set_cc_evnet_timeout(Duration::from_millis(1))
        .set_raw(raw))
}

async fn listen(raw: bool) -> Result<Rdma> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    probe::announce(address);
    Ok(settings(raw)?.listen(address).await?)
}

/// The server cannot tell when it has begun to listen.
async fn connect(server: SocketAddr, raw: bool) -> Result<Rdma> {
    let start = Instant::now();
    loop {
        match settings(raw)?.connect(server).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                anyhow::ensure!(start.elapsed() < PATIENCE, error);
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            outcome => return Ok(outcome?),
        }
    }
}

/// Sends a message and gives the next one that arrives.
async fn exchange(connection: &Rdma, raw: bool, message: &LocalMr) -> Result<LocalMr> {
    Ok(if raw {
        tokio::try_join!(
            connection.receive_raw(MESSAGE),
            connection.send_raw(message)
        )?
        .0
    } else {
        tokio::try_join!(connection.receive(), connection.send(message))?.0
    })
}

async fn echo(raw: bool) -> Result<()> {
    let connection = listen(raw).await?;
    let mut message = match raw {
        true => connection.receive_raw(MESSAGE).await?,
        false => connection.receive().await?,
    };
    loop {
        message = exchange(&connection, raw, &message).await?;
    }
}

async fn ping(server: SocketAddr, raw: bool, time: Duration) -> Result<Figures> {
    let connection = connect(server, raw).await?;
    let mut message = connection.alloc_local_mr(MESSAGE)?;
    let (mut stopwatch, mut number) = (Stopwatch::for_latency(time), 0);
    loop {
        (message.as_mut_slice()).copy_from_slice(&payload::small(number));
        let reply = exchange(&connection, raw, &message).await?;
        payload::verify_small(&reply.as_slice(), number)?;
        number += 1;
        if let Some(figures) = stopwatch.tick() {
            return Ok(figures);
        }
    }
}

async fn accept_all(raw: bool) -> Result<()> {
    let mut first = listen(raw).await?;
    let mut others = Vec::new();
    loop {
        others.push(first.listen().await?);
    }
}

/// Later connections share the first one's device, memory and completion queue.
async fn time_connecting(server: SocketAddr, raw: bool, time: Duration) -> Result<Figures> {
    let mut first = connect(server, raw).await?;
    probe::time_connections(time, async || Ok(first.new_connect(server).await?)).await
}
