//! Runs the comparison of soft0 with Soft-RoCE in a guest.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;

use super::Packages;
use crate::cargo;
use crate::guest::{self, Job};

const TIMEOUT: Duration = Duration::from_secs(1800);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    packages: Packages,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// How many sequences to play
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    sequences: u32,
}

pub fn run(options: &Options) -> Result<()> {
    // Emulation is slow enough without a debug build.
    let tests = cargo::build(
        "test",
        "rdma-soft",
        &[
            "--test",
            "device",
            "--no-run",
            "--config",
            "profile.test.package.rdma-soft.opt-level=1",
        ],
        |artifact| artifact["executable"].as_str(),
    )?;
    let command: Vec<OsString> = vec![
        "env".into(),
        format!("RDMA_SOFT_SEEDS={}+{}", options.seed, options.sequences).into(),
        tests.into(),
        "--ignored".into(),
        "--nocapture".into(),
        "differential".into(),
    ];
    let job = Job::new(command, crate::workspace_root(), TIMEOUT)?;
    let kernel = guest::prepare(options.packages.install)?;
    let mut output = Vec::new();
    let status = guest::run(&kernel, &job, &mut output, &mut io::stderr());
    let output = String::from_utf8_lossy(&output);
    print!("{output}");
    ensure!(status? == 0, "soft0 and Soft-RoCE differ");
    ensure!(
        output.contains(&format!("{} sequences agree", options.sequences)),
        "the comparison did not run"
    );
    Ok(())
}
