//! `cargo xtask soft` and `cargo xtask test-soft`: the software device, preloaded and checked.

mod differential;
pub mod pair;
mod profiles;
mod programs;
mod sanitizer;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo;

#[derive(clap::Args)]
pub struct RunOptions {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(clap::Subcommand)]
pub enum Check {
    /// Run Debian's verbs programs between two processes
    Programs(Packages),
    /// Run the workspace's tests under each profile
    Profiles(profiles::Options),
    /// Play random verbs on soft0 and on Soft-RoCE in a guest, and compare what happens
    Differential(differential::Options),
    /// Run the tests under AddressSanitizer, with the nightly compiler
    Sanitizer(sanitizer::Options),
}

#[derive(clap::Args)]
pub struct Packages {
    /// Install the missing Debian packages
    #[arg(long)]
    install: bool,
}

/// Becomes the command, so that its signals and status are its own.
pub fn run(options: &RunOptions) -> Result<()> {
    let (program, arguments) = options.command.split_first().context("no command")?;
    let error = preloaded(&build_library()?, program)?
        .args(arguments)
        .exec();
    Err(error).with_context(|| format!("cannot start {}", program.display()))
}

pub fn check(check: &Check) -> Result<()> {
    match check {
        Check::Programs(packages) => programs::run(packages),
        Check::Profiles(options) => profiles::run(options),
        Check::Sanitizer(options) => sanitizer::run(options),
        Check::Differential(options) => differential::run(options),
    }
}

/// Builds `librdma_soft.so`, and gives its path.
pub fn build_library() -> Result<PathBuf> {
    let arguments = [
        "--lib",
        "--release",
        "--crate-type",
        "cdylib",
        "--",
        "--cfg",
        "preload",
    ];
    cargo::build("rustc", "rdma-soft", &arguments, |artifact| {
        let library = artifact["filenames"][0].as_str()?;
        (artifact["target"]["name"] == "rdma_soft").then_some(library)
    })
}

/// A command whose verbs go to the software device.
pub fn preloaded(library: &Path, program: impl AsRef<OsStr>) -> Result<Command> {
    let mut command = Command::new(program);
    let mut preload = OsString::from(library);
    if library.to_string_lossy().contains(' ') {
        // `LD_PRELOAD` is split at spaces, but the search path is not.
        preload = library
            .file_name()
            .context("the library has no name")?
            .into();
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let others = env::split_paths(&inherited).filter(|folder| !folder.as_os_str().is_empty());
        command.env(
            "LD_LIBRARY_PATH",
            env::join_paths(
                library
                    .parent()
                    .map(PathBuf::from)
                    .into_iter()
                    .chain(others),
            )?,
        );
    }
    ensure!(
        !library.to_string_lossy().contains(':'),
        "the loader cannot preload {}, whose path has a colon; set CARGO_TARGET_DIR",
        library.display()
    );
    if let Some(others) = env::var_os("LD_PRELOAD") {
        preload.push(":");
        preload.push(others);
    }
    command.env("LD_PRELOAD", preload);
    Ok(command)
}
