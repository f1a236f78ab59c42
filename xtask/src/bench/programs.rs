//! Builds and finds the programs that are measured.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::rows::Row;
use crate::process::{output_of, text_of};
use crate::{cargo, soft};

/// What the baselines need, and the peer crates in order to build.
pub const PACKAGES: &[&str] = &[
    "gcc",
    "iperf3",
    "iproute2",
    "libc6-dev",
    "libclang-dev",
    "libibverbs-dev",
    "librdmacm-dev",
    "make",
    "perftest",
    "pkg-config",
    "python3-venv",
    "ucx-utils",
    "valgrind",
];

/// The peer that is an interpreter, with our package and its baselines.
pub const PYTHON: &str = "python";

pub struct Programs {
    /// `benches/rows`.
    pub probe: PathBuf,
    target_folder: PathBuf,
    soft_library: OnceCell<PathBuf>,
    /// Or why it cannot be built.
    c_loop: OnceCell<Result<PathBuf, String>>,
}

impl Programs {
    /// A peer is built the first time only if `build_peers`; after that it is kept up to date.
    pub fn build(rows: &[&Row], build_peers: bool) -> Result<Self> {
        let arguments = ["--no-run", "--bench", "rows"];
        let probe = cargo::build("bench", "rdma-kit", &arguments, |artifact| {
            let executable = artifact["executable"].as_str()?;
            (artifact["target"]["name"] == "rows").then_some(executable)
        })?;
        let programs = Self::built_beside(&probe)?;
        for peer in BTreeSet::from_iter(rows.iter().flat_map(|row| row.peers())) {
            if build_peers || programs.peer(peer).exists() {
                programs.build_peer(peer)?;
            }
        }
        Ok(programs)
    }

    pub fn built_beside(probe: &Path) -> Result<Self> {
        // It lies in TARGET/PROFILE/deps.
        let target_folder = probe.ancestors().nth(3).context("no target folder")?;
        Ok(Self {
            probe: probe.into(),
            target_folder: target_folder.into(),
            soft_library: OnceCell::new(),
            c_loop: OnceCell::new(),
        })
    }

    pub fn soft_library(&self) -> Result<&Path> {
        match self.soft_library.get() {
            Some(library) => Ok(library),
            None => soft::build_library().map(|built| &**self.soft_library.get_or_init(|| built)),
        }
    }

    /// Where a peer's probe is, once it is built.
    pub fn peer(&self, name: &str) -> PathBuf {
        self.target_folder.join(match name {
            PYTHON => "peers/python/bin/python".into(),
            _ => format!("peers/release/{name}-probe"),
        })
    }

    fn build_python(&self) -> Result<()> {
        let folder: PathBuf = self.target_folder.join("peers/python");
        output_of(Command::new("python3").args(["-m", "venv"]).arg(folder))?;
        let mut install: Command = Command::new(self.peer(PYTHON));
        install
            .args(["-m", "pip", "install", "--no-deps", "./python"])
            .args(["--requirement", "python/benches/requirements.txt"]);
        output_of(install.current_dir(crate::workspace_root())).map(drop)
    }

    fn build_peer(&self, name: &str) -> Result<()> {
        if name == PYTHON {
            return self.build_python();
        }
        let mut build = cargo::command();
        build
            .args(["build", "--release", "--locked", "--manifest-path"])
            .arg(format!("benches/peers/{name}/Cargo.toml"))
            .arg("--target-dir")
            .arg(self.target_folder.join("peers"));
        if self.peer(name).exists() {
            build.arg("--quiet");
        }
        let status = build.status().context("cannot run cargo")?;
        ensure!(
            status.success(),
            "cannot build the peer {name}; --install brings the packages that it needs"
        );
        Ok(())
    }

    /// The shared library of `echo.c`.
    pub fn c_loop(&self) -> Result<&Path, &str> {
        let built = self.c_loop.get_or_init(|| {
            self.build_c_loop().map_err(|error| {
                format!(
                    "the C loop needs a C compiler and libibverbs-dev; pass --install ({error:#})"
                )
            })
        });
        built.as_deref().map_err(String::as_str)
    }

    fn build_c_loop(&self) -> Result<PathBuf> {
        let host = text_of(Command::new("rustc").args(["--print", "host-tuple"]))?;
        let compiler = cc::Build::new()
            .cargo_metadata(false)
            .host(host.trim())
            .target(host.trim())
            .opt_level(3)
            .debug(false)
            .try_get_compiler()?;
        let library = self.target_folder.join("libecho.so");
        output_of(
            compiler
                .to_command()
                .args(["-shared", "-fno-semantic-interposition", "-o"])
                .arg(&library)
                .arg(crate::workspace_root().join("benches/rows/verbs/echo.c")),
        )?;
        Ok(library)
    }
}

/// What to do about a program that is not on the search path.
pub fn remedy_if_missing(program: &str, package: &str) -> Option<String> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&search_path).any(|folder| folder.join(program).is_file());
    (!found).then(|| format!("{program} is missing; install {package}, or pass --install"))
}
