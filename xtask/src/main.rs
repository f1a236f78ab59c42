//! Development tasks: `cargo xtask --help` lists them.

mod codegen;

use std::path::Path;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development tasks of rdma-kit")]
enum Task {
    /// Write the bindings of rdma-sys-gen from the installed headers
    Codegen(codegen::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Codegen(options) => codegen::run(&options),
    }
}

fn workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is a folder of the workspace")
}
