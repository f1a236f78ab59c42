//! Debian's unmodified verbs programs on the preloaded device.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Packages, build_library, pair, preloaded};
use crate::packages;
use crate::process::{system_tool, text_of};

const ITERATIONS: u32 = 500;

/// Functions of libibverbs that take no device object, and so may stay the real library's.
const HARMLESS: &[&str] = &["_str", "_rate", "_kern", "sysfs", "fork_range"];

fn command_lines() -> Vec<String> {
    let mut lines = Vec::new();
    for transport in ["rc", "uc", "ud", "srq"] {
        lines.extend(["", " -e", " -g 1"].map(|flags| format!("ibv_{transport}_pingpong{flags}")));
    }
    // Checked buffers; then `ibv_wr_*`, device memory, and a message that fills many records.
    lines.extend(
        ["-c", "-c -e", "-c -N", "-c -j", "-c -s 300000"]
            .map(|flags| format!("ibv_rc_pingpong {flags}")),
    );
    for operation in ["send", "write", "read", "atomic"] {
        lines.extend(["lat", "bw"].map(|kind| format!("ib_{operation}_{kind} -F")));
    }
    let variants = [
        "send_lat -e",
        "send_lat -c UD",
        "send_bw -c UC",
        "send_bw --use-srq",
        "write_bw -b -q 4",
        "atomic_lat -A CMP_AND_SWAP",
    ];
    lines.extend(variants.map(|variant| format!("ib_{variant} -F")));
    lines
}

pub fn run(options: &Packages) -> Result<()> {
    if packages::host_has_apt() {
        packages::require(&["ibverbs-utils", "perftest", "binutils"], options.install)?;
    }
    let library = build_library()?;
    let (mut passed, mut failed) = (0, 0);
    let mut report = |name: &str, outcome: Result<()>| {
        match outcome {
            Ok(()) => {
                passed += 1;
                println!("ok      {name}");
            }
            Err(error) => {
                failed += 1;
                println!("FAILED  {name}: {error:#}");
            }
        }
        crate::interrupt::check()
    };
    report("every verb is interposed", check_symbols(&library))?;
    report("ibv_devinfo -v", check_devinfo(&library))?;
    for line in command_lines() {
        report(&line, check_pair(&library, &line))?;
    }
    println!("programs: {passed} passed, {failed} failed");
    ensure!(failed == 0, "some programs failed");
    Ok(())
}

fn check_symbols(library: &Path) -> Result<()> {
    let exported = |path: &Path| -> Result<BTreeSet<String>> {
        let listing = text_of(
            system_tool("nm")
                .args(["--dynamic", "--defined-only", "--just-symbols"])
                .arg(path),
        )?;
        let public = listing
            .lines()
            .filter(|symbol| !symbol.contains("PRIVATE") && symbol.contains("ibv_"));
        Ok(public
            .filter_map(|symbol| symbol.split('@').next())
            .map(String::from)
            .collect())
    };
    let cache = text_of(system_tool("ldconfig").arg("-p"))?;
    let real = cache
        .split_whitespace()
        .find(|word| word.ends_with("/libibverbs.so.1"))
        .context("libibverbs is not installed")?;
    let (mut real, ours) = (exported(Path::new(real))?, exported(library)?);
    // A relic for providers, which no program calls.
    real.remove("ibv_register_driver");
    ensure!(
        real.contains("ibv_reg_mr"),
        "cannot read the symbols of libibverbs"
    );
    let missing: Vec<_> = real
        .difference(&ours)
        .filter(|name| !HARMLESS.iter().any(|part| name.contains(part)))
        .collect();
    ensure!(
        missing.is_empty(),
        "these would reach the real library: {missing:?}"
    );
    Ok(())
}

fn check_devinfo(library: &Path) -> Result<()> {
    let output = text_of(preloaded(library, "ibv_devinfo")?.arg("-v"))?;
    ensure!(
        ["soft0", "PORT_ACTIVE", "GID["]
            .iter()
            .all(|part| output.contains(part)),
        "unexpected output:\n{output}"
    );
    Ok(())
}

fn check_pair(library: &Path, line: &str) -> Result<()> {
    let (program, flags) = line.split_once(' ').unwrap_or((line, ""));
    let command = || -> Result<Command> {
        let mut command = preloaded(library, program)?;
        command
            .args(flags.split_whitespace())
            .args(["-d", "soft0", "-n", &ITERATIONS.to_string()]);
        Ok(command)
    };
    let outputs = pair::run(command()?, command()?)?;
    if program.ends_with("pingpong") {
        for output in [outputs.server, outputs.client] {
            // A failed `-c` only prints.
            ensure!(
                output.contains(&format!("{ITERATIONS} iters in"))
                    && !output.contains("invalid data"),
                "unexpected output:\n{output}"
            );
        }
    } else {
        let row = pair::result_row(&outputs.client)?;
        ensure!(
            row[1] >= ITERATIONS.into() && row[3] > 0.0,
            "unexpected result:\n{}",
            outputs.client
        );
    }
    Ok(())
}
