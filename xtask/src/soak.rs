//! `cargo xtask soak`: builds `benches/soak`, and runs it here or in a guest.

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cargo;
use crate::guest::{self, Job};
use crate::process::Supervised;

/// For the last rounds, each of which fails by itself if it hangs.
const OVERTIME: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Options {
    /// How long to run; fractions work
    #[arg(long)]
    minutes: f64,
    /// Chooses the sizes, cancels, kills and faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The transfers take a further third of the time, and go on until this many are cancelled
    #[arg(long, default_value_t = 1000)]
    cancels: u64,
    /// Run on Soft-RoCE, in a guest
    #[arg(long)]
    rxe: bool,
    /// Install the missing Debian packages
    #[arg(long)]
    install: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let length = Duration::try_from_secs_f64(options.minutes * 60.0)
        .with_context(|| format!("cannot run for {} minutes", options.minutes))?;
    // Only `soft0` has the checking mode.
    let checking = (!options.rxe).then_some("--features=checking");
    let target = Vec::from_iter(["--bench=soak", "--no-run"].into_iter().chain(checking));
    let program = cargo::build("bench", "rdma-kit", &target, |message| {
        (message["executable"].as_str()).filter(|_| message["target"]["name"] == "soak")
    })?;
    let arguments = [
        format!("--seconds={:.0}", length.as_secs_f64()),
        format!("--seed={}", options.seed),
        format!("--cancels={}", options.cancels),
    ];
    let timeout = (length.saturating_mul(2).saturating_add(OVERTIME))
        .saturating_add(Duration::from_millis(options.cancels.saturating_mul(10)));
    let passed = if options.rxe {
        let kernel = guest::prepare(options.install)?;
        let device = format!("RDMA_DEVICE={}", guest::DEVICE);
        let command = ["env".into(), device.into(), program.into()].into_iter();
        let command = command.chain(arguments.map(OsString::from)).collect();
        let job = Job::new(command, crate::workspace_root(), timeout)?;
        guest::run(&kernel, &job, &mut io::stdout(), &mut io::stderr())? == 0
    } else {
        let mut soak = Supervised::spawn(Command::new(program).args(arguments))?;
        let status = soak.wait(timeout, || Ok(true))?;
        status.is_some_and(|status| status.success())
    };
    ensure!(passed, "the soak test failed with seed {}", options.seed);
    Ok(())
}
