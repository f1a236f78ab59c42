//! RPC beside raw verbs on the same device: `cargo xtask bench`.

mod measure;
mod raw;
mod rpc;

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use rdma_kit::Device;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use measure::{Rate, Workload};

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Arguments {
    /// Measure this row only
    #[arg(long)]
    only: Option<Workload>,
    /// How often to measure each side of each row
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// How long each measurement lasts
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u64).range(1..=60_000))]
    milliseconds: u64,
    /// Be the second process
    #[arg(long, hide = true, requires = "only")]
    serve: Option<Stack>,
    #[arg(long, hide = true)]
    cpu: Option<usize>,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Stack {
    Rpc,
    Raw,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let (Some(stack), Some(workload)) = (arguments.serve, arguments.only) {
        pin_to(arguments.cpu)?;
        return match stack {
            Stack::Rpc => rpc::serve(announce),
            Stack::Raw => raw::serve(workload, announce),
        };
    }
    let allowed = sched_getaffinity(None)?;
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let (client_cpu, server_cpu) = cpus
        .next()
        .zip(cpus.next())
        .context("two polling processes need two CPUs")?;
    pin_to(Some(client_cpu))?;

    let device = Device::open_default()?;
    let software = device.name().starts_with("soft") || device.name().starts_with("rxe");
    println!(
        "device: {}{}",
        device.name(),
        if software {
            " (software: these are not NIC figures)"
        } else {
            ""
        }
    );
    println!(
        "two pinned processes; medians of {} interleaved runs of {} ms\n",
        arguments.repeats, arguments.milliseconds
    );
    println!(
        "{:<28}{:>14}{:>14}   RPC / raw (range)",
        "", "RPC", "raw verbs"
    );
    for &workload in Workload::value_variants()
        .iter()
        .filter(|&&workload| arguments.only.is_none_or(|only| only == workload))
    {
        let time = Duration::from_millis(arguments.milliseconds);
        let figure =
            |stack| run(stack, workload, server_cpu, time).map(|rate| workload.figure(rate));
        let runs = (0..arguments.repeats).map(|_| Ok((figure(Stack::Rpc)?, figure(Stack::Raw)?)));
        print_row(workload, &runs.collect::<Result<Vec<_>>>()?);
    }
    Ok(())
}

fn run(stack: Stack, workload: Workload, server_cpu: usize, time: Duration) -> Result<Rate> {
    let mut server = Command::new(std::env::current_exe()?)
        .args([
            "--serve",
            &name_of(stack),
            "--only",
            &name_of(workload),
            "--cpu",
            &server_cpu.to_string(),
        ])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let line = server
        .stdout
        .take()
        .and_then(|output| BufReader::new(output).lines().next());
    let address = line.context("the server did not start")??.parse()?;
    let rate = match stack {
        Stack::Rpc => rpc::measure(workload, address, time),
        Stack::Raw => raw::measure(workload, address, time),
    };
    server.wait()?;
    rate
}

/// Tells the first process where to connect, and exits when it closes our input.
fn announce(address: SocketAddr) {
    println!("{address}");
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(0);
    });
}

fn print_row(workload: Workload, runs: &[(f64, f64)]) {
    let spread = |value: fn(&(f64, f64)) -> f64| {
        let mut values: Vec<f64> = runs.iter().map(value).collect();
        values.sort_by(f64::total_cmp);
        (
            values[0],
            values[values.len() / 2],
            values[values.len() - 1],
        )
    };
    let (title, unit) = workload.title_and_unit();
    let [ours, raw] = [spread(|run| run.0), spread(|run| run.1)]
        .map(|(_, median, _)| format!("{median:.2} {unit}"));
    let (low, ratio, high) = spread(|run| run.0 / run.1);
    println!("{title:<28}{ours:>14}{raw:>14}   {ratio:.2} ({low:.2} to {high:.2})");
}

fn name_of(value: impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}

fn pin_to(cpu: Option<usize>) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu.context("no CPU was named")?);
    Ok(sched_setaffinity(None, &set)?)
}
