//! The workspace's tests under AddressSanitizer.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cargo;
use crate::process::{Supervised, text_of};

/// With the build.
const TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Options {
    /// Options for every test executable, such as a filter
    #[arg(last = true)]
    test_options: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let host =
        text_of(Command::new("rustup").args(["run", "nightly", "rustc", "--print=host-tuple"]))
            .context("the sanitizer needs a nightly compiler: rustup toolchain install nightly")?;
    let nightly = |subcommand: &str| {
        let mut cargo = Command::new("rustup");
        cargo
            .args([
                "run",
                "nightly",
                "cargo",
                subcommand,
                "--locked",
                "--workspace",
            ])
            .args(["--exclude", "xtask", "--target", host.trim()])
            .env("RUSTFLAGS", "-Zsanitizer=address")
            .env("RDMA_DEVICE", "soft0")
            .current_dir(crate::workspace_root())
            .stdin(Stdio::null());
        cargo
    };
    let mut examples = nightly("build");
    examples.arg("--examples");
    let mut tests = nightly("test");
    // The other targets are loom's, which switches stacks unseen, and the compile-fail tests.
    tests
        .args(["--no-fail-fast", "--lib", "--test=suite", "--test=device"])
        .args(["--", cargo::SKIP_SIMULATION])
        .args(&options.test_options);
    for mut command in [examples, tests] {
        let status = Supervised::spawn(&mut command)?.wait(TIMEOUT, || Ok(true))?;
        ensure!(
            status.is_some_and(|status| status.success()),
            "the tests failed or hung under the sanitizer"
        );
    }
    Ok(())
}
