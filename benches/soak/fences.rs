//! Runs the transfers on this host: a checker, and two workers of which one is killed now and then.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures_util::future::try_join3;
use rdma_kit::Device;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::transfers::{Checker, worker};
use crate::usage::{self, Usage};

/// Two openings of the device.
fn rails() -> Result<Vec<Device>> {
    Ok(vec![Device::open_default()?, Device::open_default()?])
}

/// It ends with its input.
pub async fn work(address: &str) -> Result<()> {
    std::thread::spawn(|| std::process::exit(std::io::stdin().lines().count() as i32));
    worker::serve(rails()?, address).await
}

async fn start_worker(address: &str) -> Result<(Child, String)> {
    let mut child: Child = Command::new(std::env::current_exe()?)
        .args(["--work", address])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
    Ok((
        child,
        lines
            .next_line()
            .await?
            .context("a worker has ended by itself")?,
    ))
}

/// Runs for `length`, and on until `cancels` have stopped a transfer.
pub async fn check(length: Duration, cancels: u64, seed: u64) -> Result<()> {
    let (checker, mut random, start) = (
        Checker::new(rails()?)?,
        Rng::with_seed(seed),
        Instant::now(),
    );
    let (steady, steady_address) = start_worker("127.0.0.1:0").await?;
    let (mut doomed, address) = start_worker("127.0.0.1:0").await?;
    let limit: Duration = length + crate::PATIENCE + Duration::from_millis(10 * cancels);
    let goes_on = || {
        (start.elapsed() < length || checker.tally.cancelled.get() < cancels)
            && start.elapsed() < limit
    };
    let mut history: [Vec<Usage>; 2] = Default::default();
    let killing = async {
        while goes_on() {
            tokio::time::sleep(Duration::from_secs(2)).await;
            for (samples, process) in history
                .iter_mut()
                .zip([Some(std::process::id()), steady.id()])
            {
                samples.push(Usage::of(process.context("a worker has ended")?)?);
            }
            ensure!(doomed.try_wait()?.is_none(), "a worker has ended by itself");
            doomed.kill().await?;
            doomed = start_worker(&address).await?.0;
        }
        Ok(())
    };
    let runs =
        [&steady_address, &address].map(|address| checker.run(address, random.fork(), goes_on));
    let [one, other] = runs;
    try_join3(one, other, killing).await?;

    let tally = &checker.tally;
    for (name, counter) in [
        ("transfers verified", &tally.verified),
        (
            "transfers stopped by a cancel or a time-out",
            &tally.cancelled,
        ),
        ("transfers that ended midway", &tally.cancelled_midway),
        ("transfers failed by a kill or a fault", &tally.failed),
        ("peers frozen", &tally.freezes),
        ("rails broken here", &tally.rails_broken),
    ] {
        println!("{:>12} {name}", counter.get());
    }
    ensure!(
        tally.verified.get() > 0 && tally.cancelled.get() >= cancels,
        "too few transfers got through"
    );
    for (samples, name) in history.iter().zip(["the checker", "the worker that lived"]) {
        if samples.len() >= usage::MIN_SAMPLES {
            usage::check_flat(name, samples)?;
        }
    }
    Ok(())
}
