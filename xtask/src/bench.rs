//! Builds the benchmark with optimisation, and runs it.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, ensure};

#[derive(clap::Args)]
pub struct Options {
    /// Passed to the benchmark, which explains them with --help
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<()> {
    let status = Command::new(env!("CARGO"))
        .current_dir(crate::workspace_root())
        .args(["bench", "--package", "rdma-kit", "--bench", "rows", "--"])
        .args(&options.arguments)
        .status()
        .context("cannot start cargo")?;
    ensure!(status.success(), "the benchmark failed ({status})");
    Ok(())
}
