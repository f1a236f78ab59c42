//! Runs cargo in the workspace.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Leaves out the one long test that uses no device, from runs that only change the device.
pub const SKIP_SIMULATION: &str = "--skip=protocol::tests::simulation::";

pub fn command() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command
        .current_dir(crate::workspace_root())
        .stdin(Stdio::null());
    command
}

/// Builds part of a package, and gives the file that `pick` finds in cargo's messages.
pub fn build(
    subcommand: &str,
    package: &str,
    arguments: &[&str],
    pick: impl Fn(&Value) -> Option<&str>,
) -> Result<PathBuf> {
    let output = command()
        .args([subcommand, "--quiet", "--package", package])
        .args(["--message-format", "json-render-diagnostics"])
        .args(arguments)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "cannot build {package}");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    messages
        .map_while(Result::ok)
        .find_map(|message| pick(&message).map(PathBuf::from))
        .context("cargo did not name what it built")
}
