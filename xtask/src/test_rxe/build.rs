//! Builds the workspace's test executables on the host.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::interrupt;
use crate::process::Supervised;

const BUILD_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Debug, PartialEq)]
pub struct TestExecutable {
    /// The name of its cargo target.
    pub name: String,
    pub path: PathBuf,
    pub package_folder: PathBuf,
}

impl TestExecutable {
    /// `TARGET`, for an executable in `TARGET/PROFILE/deps`.
    pub fn target_folder(&self) -> Option<&Path> {
        self.path.ancestors().nth(3)
    }

    fn from_cargo_message(message: &Value) -> Option<Self> {
        // Examples and binaries are executables too, but not built with the test profile.
        if message["profile"]["test"] != true {
            return None;
        }
        Some(Self {
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str()?.into(),
            package_folder: Path::new(message["manifest_path"].as_str()?)
                .parent()?
                .to_owned(),
        })
    }
}

/// Builds the examples too, because tests run them.
pub fn test_executables() -> Result<Vec<TestExecutable>> {
    interrupt::defer()?;
    let messages = NamedTempFile::new()?;
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .args(["test", "--no-run", "--locked", "--all-features"])
        .args(["--workspace", "--exclude", "xtask"])
        // Its tests use no device, and its features would replace the checked-in bindings.
        .args(["--exclude", "rdma-sys-gen"])
        .args([
            "--message-format=json-render-diagnostics",
            "--manifest-path",
        ])
        .arg(crate::workspace_root().join("Cargo.toml"))
        .stdin(Stdio::null())
        .stdout(messages.reopen()?);
    let status = Supervised::spawn(&mut cargo)?.wait(BUILD_TIMEOUT, || Ok(true))?;
    let status =
        status.with_context(|| format!("the build did not finish in {BUILD_TIMEOUT:?}"))?;
    ensure!(status.success(), "the tests do not build");
    Ok(executables_in(&std::fs::read_to_string(&messages)?))
}

fn executables_in(messages: &str) -> Vec<TestExecutable> {
    let mut executables: Vec<TestExecutable> = messages
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .filter_map(|message| TestExecutable::from_cargo_message(&message))
        // It runs the compiler, which a guest cannot, and uses no device.
        .filter(|executable| executable.name != "misuse")
        .collect();
    executables.sort_by(|a, b| a.path.cmp(&b.path));
    executables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn examples_and_libraries_are_not_tests() {
        let messages = r#"
{"manifest_path":"/k/Cargo.toml","target":{"name":"kit"},"profile":{"test":false},"executable":null}
{"manifest_path":"/k/Cargo.toml","target":{"name":"copy"},"profile":{"test":false},"executable":"/t/debug/examples/copy"}
{"manifest_path":"/k/Cargo.toml","target":{"name":"suite"},"profile":{"test":true},"executable":"/t/debug/deps/suite-1"}
{"reason":"build-finished","success":true}"#;
        let suite = TestExecutable {
            name: "suite".to_owned(),
            path: "/t/debug/deps/suite-1".into(),
            package_folder: "/k".into(),
        };
        assert_eq!(suite.target_folder(), Some(Path::new("/t")));
        assert_eq!(executables_in(messages), [suite]);
    }
}
