//! Runs one side of a row once, and reads its figures.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::hogs;
use super::hosts::{self, Hosts};
use super::outcome::Sample;
use super::programs::{PYTHON, remedy_if_missing};
use super::rig::{Cpus, Rig, SOFT_DEVICE};
use crate::process::text_of;
use crate::soft::{self, pair};

/// perftest and UCX run for a count, not a time. These rates turn one into the other, roughly.
const NOMINAL_ROUND_TRIPS: f64 = 1e6;
const NOMINAL_MESSAGES: f64 = 8e6;
const NOMINAL_BYTES: f64 = 12e9;
const MIB: f64 = (1 << 20) as f64;

pub const NO_GPU: &str = "it needs an NVIDIA GPU";

#[derive(Clone, Copy)]
pub enum Probe {
    /// A workload of `benches/rows` in one process.
    Alone(&'static str),
    /// One with a server and a client.
    Pair(&'static str),
    /// One between pools of [`pool_bytes`], whose number its name gets.
    Pools(&'static str),
    /// The same on the first GPU.
    OnGpu(&'static str),
    /// A workload of `python/benches/paged.py`, with such pools and nothing pinned.
    Python(&'static str, Via),
    Slowest(&'static [Probe]),
    /// One that also needs the C loop.
    InC(&'static str),
    /// A package of `benches/peers`, and its workload.
    Peer(&'static str, &'static str),
    /// A pair with nothing pinned.
    Unpinned(&'static str),
    /// The same, beside a hog on each CPU.
    Busy(&'static str),
    /// A peer that runs on TCP, with nothing pinned.
    TcpPeer(&'static str, &'static str),
    /// A pair with nothing pinned, between two network namespaces.
    Apart(&'static str),
    PeerApart(&'static str, &'static str),
    /// One stream between them, counted in pieces of this size.
    Iperf(u32),
    Perftest(Perftest),
    Ucx(Ucx),
    /// A limit, for a row that has nothing to be compared with.
    PercentOfCore(f64),
}

#[derive(Clone, Copy)]
pub enum Via {
    SharedMemory,
    Tcp,
}

#[derive(Clone, Copy)]
pub enum Perftest {
    Latency,
    /// The program, and the size of a message.
    Bandwidth(&'static str, u32),
    /// The program with messages of [`pool_bytes`], counted in pages of this size. It has no other way
    /// to cover that much memory.
    OverPool(&'static str, u32),
}

#[derive(Clone, Copy)]
pub enum Ucx {
    Latency,
    MessageRate,
    Bandwidth(u32),
}

impl Probe {
    /// Why it cannot run here, with the remedy.
    pub fn obstacle(self, rig: &Rig) -> Option<String> {
        let on_verbs = || (rig.device.name == SOFT_DEVICE).then(Hosts::obstacle)?;
        match self {
            Self::Pools(_) => memory_obstacle(),
            Self::OnGpu(_) => (!Path::new("/dev/nvidiactl").exists()).then(|| NO_GPU.into()),
            Self::Python(..) => (Self::TcpPeer(PYTHON, "").obstacle(rig)).or_else(Hosts::obstacle),
            Self::Slowest(probes) => probes.iter().find_map(|probe| probe.obstacle(rig)),
            Self::Alone(_) | Self::Pair(_) | Self::PercentOfCore(_) => None,
            Self::Unpinned(_) | Self::Busy(_) => None,
            Self::InC(_) => rig.programs.c_loop().err().map(String::from),
            Self::Peer(name, workload) => {
                (Self::TcpPeer(name, workload).obstacle(rig)).or_else(on_verbs)
            }
            Self::TcpPeer(name, _) => (!rig.programs.peer(name).exists())
                .then(|| format!("{name} is not built; pass --build-peers")),
            Self::Apart(_) => Hosts::obstacle(),
            Self::PeerApart(name, workload) => {
                (Self::TcpPeer(name, workload).obstacle(rig)).or_else(Hosts::obstacle)
            }
            Self::Iperf(_) => remedy_if_missing("iperf3", "iperf3").or_else(Hosts::obstacle),
            Self::Perftest(_) => remedy_if_missing("ib_send_lat", "perftest").or_else(on_verbs),
            Self::Ucx(_) => remedy_if_missing("ucx_perftest", "ucx-utils").or_else(Hosts::obstacle),
        }
    }

    pub fn measure(self, rig: &Rig) -> Result<Sample> {
        let programs = &rig.programs;
        let sample = match self {
            Self::Alone(workload) => {
                let mut command = rig.pinned(Cpus::Both, &programs.probe);
                command.args([workload, &rig.time.as_millis().to_string(), "alone"]);
                sample_in(&text_of(&mut command)?)
            }
            Self::Pair(workload) => {
                run_pair(rig, workload, |cpus| Ok(rig.pinned(cpus, &programs.probe)))
            }
            Self::Pools(workload) | Self::OnGpu(workload) => {
                let workload: String = format!("{workload}-{}", pool_bytes(rig));
                run_pair(rig, &workload, |cpus| Ok(rig.pinned(cpus, &programs.probe)))
            }
            Self::Python(workload, via) => {
                let workload: String = format!("{workload}-{}", pool_bytes(rig));
                run_pair(rig, &workload, |_| rig.confined(&python(rig, via)))
            }
            Self::Slowest(probes) => {
                let samples = probes.iter().map(|probe| probe.measure(rig));
                (samples.collect::<Result<Vec<Sample>>>()?.into_iter())
                    .min_by(|a, b| a.per_second.total_cmp(&b.per_second))
                    .context("there is no probe")
            }
            Self::InC(workload) => run_pair(rig, workload, |cpus| {
                let library = programs.c_loop().map_err(|why| anyhow!("{why}"))?;
                Ok(rig.pin(soft::preloaded(library, "taskset")?, cpus, &programs.probe))
            }),
            Self::Peer(name, workload) => run_pair(rig, workload, |cpus| {
                rig.pinned_on_verbs(cpus, programs.peer(name))
            }),
            Self::Unpinned(workload) => {
                run_pair(rig, workload, |_| Ok(rig.unpinned(&programs.probe)))
            }
            Self::Busy(workload) => {
                hogs::beside(&rig.cpus, || Self::Unpinned(workload).measure(rig))
            }
            Self::TcpPeer(name, workload) => {
                run_pair(rig, workload, |_| Ok(rig.unpinned(programs.peer(name))))
            }
            Self::Apart(workload) => run_apart(rig, workload, &programs.probe),
            Self::PeerApart(name, workload) => run_apart(rig, workload, &programs.peer(name)),
            Self::Iperf(size) => iperf(rig).map(|bytes| rate(bytes / f64::from(size))),
            Self::Perftest(test) => test.measure(rig),
            Self::Ucx(test) => test.measure(rig),
            Self::PercentOfCore(percent) => Ok(rate(100.0 / percent)),
        }?;
        ensure!(
            sample.per_second.is_normal() && sample.per_second > 0.0,
            "a probe gave a rate of {}",
            sample.per_second
        );
        Ok(sample)
    }
}

/// A run that only shows that all works gets a smaller one, because perftest takes long to fill it.
fn pool_bytes(rig: &Rig) -> u32 {
    if rig.time < Duration::from_millis(200) {
        32 << 20
    } else {
        1 << 30
    }
}

fn python(rig: &Rig, via: Via) -> Command {
    let (profile, transports): (&str, &str) = match via {
        Via::SharedMemory => ("default", "all"),
        Via::Tcp => ("remote", "tcp,self"),
    };
    let mut command: Command = Command::new(rig.programs.peer(PYTHON));
    command.arg(crate::workspace_root().join("python/benches/paged.py"));
    command.envs([
        ("RDMA_DEVICE", SOFT_DEVICE),
        ("RDMA_SOFT_PROFILE", profile),
        ("UCX_TLS", transports),
        // Mooncake would log an address in the words that announce ours.
        ("MC_LOG_LEVEL", "ERROR"),
    ]);
    command
}

fn memory_obstacle() -> Option<String> {
    let limit: Option<u64> = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    (!rustix::process::geteuid().is_root() && limit.is_some_and(|bytes| bytes < 3 << 30))
        .then(|| "its pools need root, or `ulimit -l unlimited`".into())
}

fn run_pair(
    rig: &Rig,
    workload: &str,
    command: impl Fn(Cpus) -> Result<Command>,
) -> Result<Sample> {
    let (mut server, mut client) = (command(Cpus::Server)?, command(Cpus::Client)?);
    let milliseconds = rig.time.as_millis().to_string();
    server.args([workload, &milliseconds, "serve"]);
    client.args([workload, &milliseconds]);
    sample_in(&pair::run_client(server, client)?)
}

fn run_apart(rig: &Rig, workload: &str, program: &Path) -> Result<Sample> {
    let hosts: Hosts = Hosts::new()?;
    run_pair(rig, workload, |side| match side {
        Cpus::Server => Ok(hosts.server.enter(&Command::new(program))),
        _ => Ok(hosts.client.enter(&Command::new(program))),
    })
}

/// Bytes a second. It takes only whole seconds, so it is given an amount.
fn iperf(rig: &Rig) -> Result<f64> {
    const NOMINAL_TCP_BYTES: f64 = 6e9;
    let hosts: Hosts = Hosts::new()?;
    let serve: String = format!(
        "iperf3 --server --one-off --forceflush --bind {0} | while read line; do \
         case $line in *listening*) echo listening on {0};; esac; done",
        hosts::SERVER
    );
    let bytes: String = iterations(rig, NOMINAL_TCP_BYTES).to_string();
    let report: String = pair::run_client(
        hosts.server.enter(Command::new("sh").args(["-c", &serve])),
        (hosts.client)
            .enter(Command::new("iperf3").args(["--json", "--bytes", &bytes, "--client"])),
    )?;
    let report: serde_json::Value = serde_json::from_str(&report)?;
    let bits: Option<f64> = report["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok(bits.with_context(|| format!("no rate in {report}"))? / 8.0)
}

/// The numbers that a probe has printed.
pub fn figures_in(output: &str) -> Result<Vec<f64>> {
    numbers_after("figures ", output)
}

fn numbers_after(label: &str, output: &str) -> Result<Vec<f64>> {
    let line = (output.lines()).find_map(|line| line.strip_prefix(label));
    let words = line.with_context(|| format!("no {label}in:\n{output}"))?;
    Ok(words.split(' ').map(str::parse).collect::<Result<_, _>>()?)
}

fn sample_in(output: &str) -> Result<Sample> {
    let figures = figures_in(output)?;
    Ok(Sample {
        per_second: column(&figures, 0)?,
        percentiles: figures[1..].try_into().ok(),
        memory: (numbers_after("memory ", output).ok()).and_then(|bytes| bytes.try_into().ok()),
        cpu: (numbers_after("cpu ", output).ok()).and_then(|seconds| seconds.first().copied()),
    })
}

fn column(row: &[f64], index: usize) -> Result<f64> {
    (row.get(index).copied()).with_context(|| format!("too few columns in {row:?}"))
}

fn iterations(rig: &Rig, per_second: f64) -> u64 {
    (per_second * rig.time.as_secs_f64()).max(200.0) as u64
}

/// These tools give the median as their latency.
fn latency(p50_microseconds: f64, p99_microseconds: f64) -> Sample {
    Sample {
        per_second: 1e6 / p50_microseconds,
        percentiles: Some([p50_microseconds / 1e6, p99_microseconds / 1e6]),
        ..Sample::default()
    }
}

fn rate(per_second: f64) -> Sample {
    Sample {
        per_second,
        ..Sample::default()
    }
}

impl Perftest {
    fn measure(self, rig: &Rig) -> Result<Sample> {
        match self {
            Self::Latency => {
                let count = iterations(rig, NOMINAL_ROUND_TRIPS);
                let row = Self::run(rig, "ib_send_lat", &format!("-s 32 -n {count}"))?;
                Ok(latency(column(&row, 4)?, column(&row, 7)?))
            }
            Self::Bandwidth(program, size) => {
                let count = iterations(rig, NOMINAL_BYTES / f64::from(size));
                let row = Self::run(rig, program, &format!("-N -s {size} -n {count}"))?;
                Ok(rate(column(&row, 3)? * MIB / f64::from(size)))
            }
            Self::OverPool(program, page) => {
                let size: u32 = pool_bytes(rig);
                let count: u64 =
                    (NOMINAL_BYTES * rig.time.as_secs_f64() / f64::from(size)).max(5.0) as u64;
                let row = Self::run(rig, program, &format!("-N -s {size} -n {count}"))?;
                Ok(rate(column(&row, 3)? * MIB / f64::from(page)))
            }
        }
    }

    fn run(rig: &Rig, program: &str, arguments: &str) -> Result<Vec<f64>> {
        let side = |cpus| -> Result<Command> {
            let (mut command, device) = (rig.pinned_on_verbs(cpus, program)?, &rig.device);
            command.args(["-F", "-d", &device.name]);
            command.args(device.port.iter().flat_map(|port| ["-i", port]));
            command.args(device.gid.iter().flat_map(|gid| ["-x", gid]));
            command.args(arguments.split(' '));
            Ok(command)
        };
        pair::result_row(&pair::run(side(Cpus::Server)?, side(Cpus::Client)?)?.client)
    }
}

impl Ucx {
    fn measure(self, rig: &Rig) -> Result<Sample> {
        const PERCENTILE: usize = 1;
        const OVERALL_RATE: usize = 7;
        let run = |test: &str, size: u32, per_second: f64, percentile: u8| {
            let count = iterations(rig, per_second);
            let warm_up = count / 4;
            let line = format!("-f -t {test} -s {size} -n {count} -w {warm_up} -R {percentile}");
            let side = |cpus| {
                let mut command = rig.pinned(cpus, "ucx_perftest");
                command.args(line.split(' '));
                command.env("UCX_TLS", "posix,cma,self");
                rig.confined(&command)
            };
            pair::result_row(&pair::run(side(Cpus::Server)?, side(Cpus::Client)?)?.client)
        };
        let row = match self {
            Self::Latency => {
                // One run gives one percentile.
                let at = |rank| column(&run("tag_lat", 32, NOMINAL_ROUND_TRIPS, rank)?, PERCENTILE);
                return Ok(latency(at(50)?, at(99)?));
            }
            Self::MessageRate => run("ucp_am_bw", 32, NOMINAL_MESSAGES, 50),
            Self::Bandwidth(size) => run("tag_bw", size, NOMINAL_BYTES / f64::from(size), 50),
        };
        column(&row?, OVERALL_RATE).map(rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_found_among_other_output() {
        assert_eq!(sample_in("a warning\nfigures 2.5\n").unwrap(), rate(2.5));
        let timed = sample_in("figures 4 0.2 0.9\n").unwrap();
        assert_eq!(timed.percentiles, Some([0.2, 0.9]));
        assert_eq!(sample_in("cpu 0.5\nfigures 4\n").unwrap().cpu, Some(0.5));
        assert!(sample_in("2.5\n").is_err());
    }
}
