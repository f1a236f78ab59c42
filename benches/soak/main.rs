//! A long run of mixed traffic under cancels, kills and device faults. `cargo xtask soak` starts it.
//!
//! It runs in rounds. Each opens sessions and connections to every server, loads them while
//! servers are killed and faults are injected, closes them, and then takes stock. Transfers follow, in
//! processes of their own. Every process has the usual limit of locked memory.

mod calls;
mod chains;
mod chaos;
mod connections;
mod fences;
#[path = "../../tests/suite/support/locked_memory.rs"]
mod locked_memory;
mod server;
mod transfers;
mod usage;

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use fastrand::Rng;
use futures_util::future::{try_join_all, try_join4};
use rdma_kit::net::Node;
use rdma_kit::rpc::Endpoint;

use chains::Links;
use server::Server;
use usage::Usage;

const SERVERS: usize = 3;
const LOCKED_MEMORY_LIMIT: usize = 8 << 20;
const ROUND: Duration = Duration::from_secs(4);
/// A wait that is longer counts as a hang.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Parser)]
struct Arguments {
    #[arg(long)]
    seconds: Option<u64>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Be a server, on these two ports
    #[arg(long, num_args = 2)]
    serve: Option<Vec<u16>>,
    /// Go on with the transfers until this many have been cancelled
    #[arg(long, default_value_t = 1)]
    cancels: u64,
    /// Run the transfers alone
    #[arg(long)]
    only_transfers: bool,
    /// Be their worker, on this address
    #[arg(long)]
    work: Option<String>,
    /// What `cargo bench` passes
    #[arg(long, hide = true)]
    bench: bool,
}

/// What has happened so far.
#[derive(Default)]
struct Tally {
    calls_verified: Cell<u64>,
    chains_verified: Cell<u64>,
    lists_verified: Cell<u64>,
    oversized_verified: Cell<u64>,
    calls_cancelled: Cell<u64>,
    calls_failed: Cell<u64>,
    messages_verified: Cell<u64>,
    leases_verified: Cell<u64>,
    leases_expired: Cell<u64>,
    kills: Cell<u64>,
    faults: Cell<u64>,
}

impl Tally {
    fn print(&self) {
        for (name, counter) in [
            ("calls verified", &self.calls_verified),
            ("of them through several servers", &self.chains_verified),
            ("of them with lists", &self.lists_verified),
            (
                "of them above the locked-memory limit",
                &self.oversized_verified,
            ),
            ("calls cancelled", &self.calls_cancelled),
            (
                "calls failed by a deadline, a kill or a fault",
                &self.calls_failed,
            ),
            ("messages verified", &self.messages_verified),
            ("leases verified", &self.leases_verified),
            ("leases expired", &self.leases_expired),
            ("servers killed", &self.kills),
            ("faults injected", &self.faults),
        ] {
            println!("{:>12} {name}", counter.get());
        }
    }
}

fn count(counter: &Cell<u64>) {
    counter.update(|count| count + 1);
}

/// Bytes that no other payload is likely to have.
fn random_bytes(random: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    random.fill(&mut bytes);
    bytes
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    locked_memory::limit_locked_memory(LOCKED_MEMORY_LIMIT);
    usage::return_large_blocks();
    if let Some(address) = &arguments.work {
        return fences::work(address).await;
    }
    match (arguments.serve.as_deref(), arguments.seconds) {
        (_, Some(seconds)) if arguments.only_transfers => {
            fences::check(
                Duration::from_secs(seconds) / 3,
                arguments.cancels,
                arguments.seed,
            )
            .await
        }
        (Some(&[calls, connections]), _) => server::serve(calls, connections).await,
        (_, Some(seconds)) => {
            let endpoint = calls::serving(Endpoint::builder()).build()?;
            let links: Links = Links::default();
            let endpoint: &Endpoint = links.endpoint.get_or_init(|| endpoint);
            let soaking = soak(&links, Duration::from_secs(seconds), arguments.seed);
            rdma_kit::tokio::run_until(endpoint, soaking).await??;
            let mut transfers = tokio::process::Command::new(std::env::current_exe()?);
            transfers
                .args(std::env::args().skip(1))
                .arg("--only-transfers");
            ensure!(
                transfers.kill_on_drop(true).status().await?.success(),
                "the transfers failed"
            );
            Ok(())
        }
        _ => {
            println!("run `cargo xtask soak`");
            Ok(())
        }
    }
}

async fn soak(links: &Links, length: Duration, seed: u64) -> Result<()> {
    let device = links.endpoint().domain().device();
    println!("soaking {} for {length:?} with seed {seed}", device.name());
    let node = Node::builder().device(device).build()?;
    let mut servers = try_join_all((0..SERVERS).map(|_| Server::start([0, 0]))).await?;
    let (mut random, tally, start) = (Rng::with_seed(seed), Tally::default(), Instant::now());
    let mut history: [Vec<Usage>; 2] = Default::default();
    while history[0].len() < usage::MIN_SAMPLES || start.elapsed() < length {
        let before = tally.calls_verified.get();
        let playing = round(links, &node, &mut servers, &mut random, &tally);
        tokio::time::timeout(PATIENCE, playing)
            .await
            .context("a round hangs")??;
        ensure!(tally.calls_verified.get() > before, "no call got through");
        for (samples, process) in history
            .iter_mut()
            .zip([std::process::id(), servers[0].id()?])
        {
            samples.push(Usage::of(process)?);
        }
        if history[0].len().is_multiple_of(15) {
            println!(
                "{:.0?}: {} calls",
                start.elapsed(),
                tally.calls_verified.get()
            );
        }
    }
    tally.print();
    for (samples, name) in history.iter().zip(["the client", "the server that lived"]) {
        usage::check_flat(name, samples)?;
    }
    if tally.messages_verified.get() == 0 || tally.leases_verified.get() == 0 {
        bail!("no connection got anything through");
    }
    let kinds = [
        &tally.chains_verified,
        &tally.lists_verified,
        &tally.oversized_verified,
    ];
    ensure!(
        kinds.iter().all(|kind| kind.get() > 0),
        "one kind of call never got through"
    );
    Ok(())
}

async fn round(
    links: &Links,
    node: &Node,
    servers: &mut [Server],
    random: &mut Rng,
    tally: &Tally,
) -> Result<()> {
    let (endpoint, end): (&Endpoint, Instant) = (links.endpoint(), Instant::now() + ROUND);
    let calls: Vec<_> = (servers.iter())
        .map(|server| calls::load(endpoint, server.calls(), end, random.fork(), tally))
        .collect();
    let connections: Vec<_> = (servers.iter())
        .map(|server| connections::load(node, server.connections(), end, random.fork(), tally))
        .collect();
    let addresses = servers.iter().map(Server::calls).collect();
    let chains = chains::load(links, addresses, end, random.fork(), tally);
    // The first server lives on, so that what it leaks adds up.
    let chaos = chaos::cause(node.device(), &mut servers[1..], end, random.fork(), tally);
    try_join4(
        try_join_all(calls),
        chains,
        try_join_all(connections),
        chaos,
    )
    .await?;

    while endpoint.statistics().sessions + node.connections() > 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    // Together, because they have sessions with each other.
    try_join_all(servers.iter_mut().map(Server::wait_until_idle))
        .await
        .map(drop)
}
