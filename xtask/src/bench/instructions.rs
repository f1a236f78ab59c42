//! Instructions per operation, from callgrind, with the software device's share set apart.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tempfile::NamedTempFile;

use super::manual;
use super::probe::figures_in;
use super::programs::{Programs, remedy_if_missing};
use super::rig::SOFT_DEVICE;
use crate::process::text_of;
use crate::soft;

const C_WORKLOAD: &str = "count-verbs-c";
const WORKLOADS: [(&str, &str); 6] = [
    (
        "count-verbs-safe",
        "Safe verbs: a send, a receive and their polling",
    ),
    (C_WORKLOAD, "The same in C"),
    ("count-client-single", "One RPC, client, 1 in flight"),
    ("count-server-single", "One RPC, server, 1 in flight"),
    ("count-client-window", "One RPC, client, 64 in flight"),
    ("count-server-window", "One RPC, server, 64 in flight"),
];

/// The device is entered only through these function pointers, so none of it is inlined elsewhere.
const DEVICE_ENTRIES: &str = "rdma_soft::abi::";

#[derive(Debug, Default, PartialEq)]
struct Count {
    total: u64,
    device: u64,
}

pub fn run(programs: &Programs, write_docs: bool) -> Result<()> {
    if let Some(remedy) = remedy_if_missing("valgrind", "valgrind") {
        bail!(remedy);
    }
    let mut table =
        String::from("| 32 B operation | Above the device | In `soft0` |\n|---|--:|--:|\n");
    for (workload, title) in WORKLOADS {
        let (count, operations) = count(programs, workload)?;
        let [above, device] = [count.total - count.device, count.device]
            .map(|instructions| (instructions as f64 / operations).round());
        table += &format!("| {title} | {above} | {device} |\n");
    }
    let text = format!(
        "Instructions per operation, on {}.\n\n{table}",
        std::env::consts::ARCH
    );
    print!("{text}");
    if write_docs {
        manual::write_section("instructions", &text)?;
    }
    Ok(())
}

fn count(programs: &Programs, workload: &str) -> Result<(Count, f64)> {
    let mut valgrind = if workload == C_WORKLOAD {
        let library = programs.c_loop().map_err(|why| anyhow!("{why}"))?;
        soft::preloaded(library, "valgrind")?
    } else {
        Command::new("valgrind")
    };
    let profile = NamedTempFile::new()?;
    valgrind
        .args([
            "--tool=callgrind",
            "--fair-sched=yes",
            "--compress-strings=no",
        ])
        .arg("--toggle-collect=rows::counting::counted*")
        .arg(format!("--callgrind-out-file={}", profile.path().display()))
        .arg(&programs.probe)
        .args([workload, "0", "alone"])
        .env("RDMA_DEVICE", SOFT_DEVICE);
    let operations = figures_in(&text_of(&mut valgrind)?)?[0];
    let count = count_in(&fs::read_to_string(&profile)?)?;
    ensure!(
        0 < count.device && count.device < count.total,
        "callgrind did not recognise the functions of {workload}: {count:?}"
    );
    Ok((count, operations))
}

/// In a profile, a `calls=` line is followed by the position and the inclusive cost of those calls.
fn count_in(profile: &str) -> Result<Count> {
    let (mut count, mut caller, mut callee) = (Count::default(), "", "");
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        match line.split_once(['=', ':']) {
            Some(("fn", name)) => caller = name,
            Some(("cfn", name)) => callee = name,
            Some(("totals", total)) => count.total = total.trim().parse()?,
            Some(("calls", _))
                if callee.starts_with(DEVICE_ENTRIES) && !caller.contains("rdma_soft::") =>
            {
                let costs = lines.next().context("the profile ends within a call")?;
                count.device += costs.split(' ').nth(1).map_or(Ok(0), str::parse)?;
            }
            _ => {}
        }
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_device_is_counted_once_with_all_that_it_calls() {
        let profile = "\
fn=rows::turn\n0 7\ncfn=rdma_soft::abi::post\ncalls=2 0\n0 30\ncfn=memcpy\ncalls=1 0\n0 3\n\
fn=rdma_soft::abi::post\n0 10\ncfn=rdma_soft::abi::queue\ncalls=2 0\n0 20\n\
totals: 40\n";
        let expected = Count {
            total: 40,
            device: 30,
        };
        assert_eq!(count_in(profile).unwrap(), expected);
    }
}
