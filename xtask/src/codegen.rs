//! Generates the checked-in bindings of `rdma-sys-gen`.

#[path = "../../rdma-sys-gen/build/bindings.rs"]
mod bindings;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const BANNER: &str = "// Written by `cargo xtask codegen`. Do not edit.\n";

#[derive(clap::Args)]
pub struct Options {
    /// Write nothing, and fail if the checked-in bindings are stale
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let folder = crate::workspace_root().join("rdma-sys-gen/src/generated");
    for library in [bindings::VERBS, bindings::CM] {
        for (name, code) in library.files()? {
            let path = folder.join(name);
            let code = format!("{BANNER}{code}");
            if options.check {
                ensure_current(&path, &code)?;
            } else {
                fs::write(&path, code).with_context(|| format!("cannot write {path:?}"))?;
            }
        }
    }
    let outcome = if options.check { "current" } else { "written" };
    println!("the bindings are {outcome}");
    Ok(())
}

fn ensure_current(path: &Path, code: &str) -> Result<()> {
    ensure!(
        fs::read_to_string(path).is_ok_and(|stored| stored == code),
        "{} is stale; run `cargo xtask codegen`",
        path.display()
    );
    Ok(())
}
