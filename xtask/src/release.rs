//! `cargo xtask test-release`: what a new user gets from the packaged crates and from git.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo;
use crate::process::{output_of, text_of};

/// A user of `rdma-core` alone must build none of these.
const HEAVY: [&str; 5] = ["async-io", "bindgen", "clap", "serde", "tokio"];
/// What the README's program needs besides us.
const RUNTIME: &str = "tokio = { version = \"1\", features = [\"macros\", \"rt-multi-thread\"] }\n";

pub fn run() -> Result<()> {
    let (root, folder) = (crate::workspace_root(), tempfile::tempdir()?);
    let target = root.join("target/release-check");
    let cargo_in = |folder: &Path, arguments: &[&str]| {
        let mut command = cargo::command();
        command
            .current_dir(folder)
            .args(arguments)
            .env("CARGO_TARGET_DIR", &target);
        text_of(&mut command)
    };
    let readme = fs::read_to_string(root.join("README.md"))?;
    let program = first_program(&readme).context("the README has no program")?;
    let new_project = |name: &str, dependencies: &str| -> Result<_> {
        let project = folder.path().join(name);
        fs::create_dir_all(project.join("src"))?;
        let package = format!("[package]\nname = \"{name}\"\nedition = \"2024\"\n");
        fs::write(
            project.join("Cargo.toml"),
            format!("{package}[dependencies]\n{dependencies}"),
        )?;
        fs::write(project.join("src/main.rs"), program)?;
        Ok(project)
    };
    let greets = |project: &Path| {
        let output = cargo_in(project, &["run", "--quiet"])?;
        ensure!(
            output.trim() == "hello, world",
            "the README's program printed {output:?}"
        );
        Ok(())
    };

    println!("packaging the crates");
    let packages = target.join("package");
    let _may_be_absent = fs::remove_dir_all(&packages);
    cargo_in(
        root,
        &[
            "package",
            "--workspace",
            "--exclude=xtask",
            "--locked",
            "--no-verify",
        ],
    )?;
    let patches = unpack(&packages, &folder.path().join("crates"))?;
    println!("running the README's program from them");
    greets(&new_project(
        "from-crates",
        &format!("{RUNTIME}rdma-kit = \"*\"\n{patches}"),
    )?)?;

    println!("running it from git, at the last commit");
    let clone = folder.path().join("repository");
    output_of(
        Command::new("git")
            .args(["clone", "--quiet"])
            .args([root, &clone]),
    )?;
    let url = format!("file://{}", clone.display());
    greets(&new_project(
        "from-git",
        &format!("{RUNTIME}rdma-kit.git = {url:?}"),
    )?)?;

    println!("checking what rdma-core alone builds");
    let lean = new_project("lean", &format!("rdma-core.git = {url:?}"))?;
    let tree = cargo_in(&lean, &["tree", "--prefix=none", "--edges=normal,build"])?;
    let names = || tree.lines().filter_map(|line| line.split(' ').next());
    ensure!(
        names().any(|name| name == "rdma-core") && !names().any(|name| HEAVY.contains(&name)),
        "rdma-core alone builds:\n{tree}"
    );

    println!("installing the command from git");
    let install = [
        "install",
        "--debug",
        "--locked",
        "--root=.",
        "--features=cli",
        "--git",
        &url,
        "rdma-kit",
    ];
    cargo_in(folder.path(), &install)?;
    let tool = || Command::new(folder.path().join("bin/rdma-kit"));
    ensure!(
        text_of(tool().arg("devices"))?.contains("soft0"),
        "it lists no software device"
    );
    ensure!(
        text_of(tool().args(["perf", "--seconds=0.02"]))?.contains("rpc bandwidth"),
        "it measures nothing"
    );
    check_python(folder.path(), &url)?;
    println!("all passed");
    Ok(())
}

fn check_python(folder: &Path, url: &str) -> Result<()> {
    println!("making a wheel from git, and running an example with it");
    let venv: PathBuf = folder.join("venv");
    output_of(Command::new("python3").args(["-m", "venv"]).arg(&venv))?;
    let python = |arguments: &[&str]| {
        let mut command: Command = Command::new(venv.join("bin/python"));
        text_of(command.current_dir(folder).args(arguments))
    };
    let source: String = format!("git+{url}#subdirectory=python");
    python(&["-m", "pip", "wheel", "--wheel-dir=wheels", &source, "numpy"])?;
    let from_wheels: [&str; 5] = ["-m", "pip", "install", "--no-index", "--find-links=wheels"];
    python(&[&from_wheels[..], &["rdma-kit", "numpy"]].concat())?;
    let output: String = python(&["repository/python/examples/paged_copy.py"])?;
    ensure!(
        output.contains("both ways"),
        "the example printed {output:?}"
    );
    Ok(())
}

fn first_program(readme: &str) -> Option<&str> {
    let (_attributes, rest) = readme.split_once("```rust")?.1.split_once('\n')?;
    Some(rest.split_once("```")?.0)
}

/// Gives the section of a manifest that puts the unpacked crates in place of the registry's.
fn unpack(packages: &Path, folder: &Path) -> Result<String> {
    fs::create_dir(folder)?;
    let mut patches = String::from("[patch.crates-io]\n");
    for entry in fs::read_dir(packages)? {
        let file_name = entry?.file_name().to_string_lossy().into_owned();
        if let Some(stem) = file_name.strip_suffix(".crate")
            && let Some((name, _version)) = stem.rsplit_once('-')
        {
            output_of(
                Command::new("tar")
                    .arg("-xf")
                    .arg(packages.join(&file_name))
                    .current_dir(folder),
            )?;
            patches += &format!("{name}.path = {:?}\n", folder.join(stem));
        }
    }
    Ok(patches)
}
