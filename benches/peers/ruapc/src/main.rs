//! The 32 B echo with 32 calls in flight, on ruapc.

#[allow(unused, reason = "shared with probes that have more workloads")]
#[path = "../../../rows/probe/mod.rs"]
mod probe;

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use ruapc::{Client, Context, Endpoint, ListenMode, Router, Server, SocketPoolConfig, Transport};
use tokio::task::{JoinSet, LocalSet};

use probe::payload::SMALL_BYTES;
use probe::{Figures, Role, Stopwatch, Task};

const IN_FLIGHT: usize = 32;

/// It allocates for every call.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A string is the cheapest way to carry bytes in its MessagePack.
#[ruapc::service]
trait EchoService {
    async fn echo(&self, context: &Context, request: &String) -> ruapc::Result<String>;
}

struct Echo;

impl EchoService for Echo {
    async fn echo(&self, _: &Context, request: &String) -> ruapc::Result<String> {
        Ok(request.clone())
    }
}

fn main() -> Result<()> {
    let task = Task::begin()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    LocalSet::new().block_on(&runtime, async {
        match task.role {
            Role::Server => serve().await,
            Role::Client(server) => probe::finish(measure(server, task.time).await?),
            Role::Alone => bail!("it needs a server"),
        }
    })
}

fn settings() -> Result<SocketPoolConfig> {
    let mut settings = SocketPoolConfig {
        listen_mode: ListenMode::UNIFIED,
        ..Default::default()
    };
    let rdma = settings.rdma.get_or_insert_with(Default::default);
    rdma.path.device_filter = vec![probe::device_name()?];
    // Its polling thread shares the CPU with its runtime, and the default window is only 4 messages.
    rdma.polling.poll_spin_us = 0;
    rdma.polling.dispatch_workers = 1;
    rdma.connection.recv_queue_len = 64;
    Ok(settings)
}

async fn serve() -> Result<()> {
    let mut router = Router::default();
    Arc::new(Echo).ruapc_export(&mut router);
    let server = Server::create(router, &settings()?)?;
    probe::announce(server.listen("127.0.0.1:0".parse()?).await?);
    server.join().await;
    Ok(())
}

async fn measure(server: SocketAddr, time: Duration) -> Result<Figures> {
    let endpoint = Endpoint::rdma(Transport::TCP, [server])?;
    let context = Context::create(&settings()?)?.with_endpoint(endpoint);
    let client = Client {
        timeout: 3 * probe::PATIENCE,
        connect_timeout: 3 * probe::PATIENCE,
        ..Client::default()
    };
    // The first call connects.
    client.echo(&context, &String::new()).await?;
    let stopwatch = Rc::new(RefCell::new(Stopwatch::for_rate(time)));
    let mut callers = JoinSet::new();
    for caller in 0..IN_FLIGHT {
        let (client, context, stopwatch) = (client.clone(), context.clone(), stopwatch.clone());
        callers.spawn_local(async move {
            // Two requests in turn, so that a stale reply shows and formatting is not timed.
            let requests = [0, 1].map(|turn| format!("{:SMALL_BYTES$}", 2 * caller + turn));
            loop {
                for request in &requests {
                    let reply = client.echo(&context, request).await?;
                    ensure!(reply == *request, "a reply arrived wrong");
                    if let Some(figures) = stopwatch.borrow_mut().tick() {
                        return Ok(figures);
                    }
                }
            }
        });
    }
    callers.join_next().await.context("no caller")??
}
