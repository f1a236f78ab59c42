//! Where probes run: the device, and a CPU for each side.

use std::cell::OnceCell;
use std::env;
use std::ffi::OsStr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::hosts::Host;
use super::programs::Programs;
use crate::soft;

pub const SOFT_DEVICE: &str = "soft0";

pub struct Rig {
    pub programs: Programs,
    pub device: Device,
    /// Of one measurement.
    pub time: Duration,
    /// All that the harness may use, which are at least two.
    pub cpus: Vec<usize>,
    namespace: OnceCell<Host>,
}

/// The parts of `RDMA_DEVICE`.
pub struct Device {
    pub name: String,
    pub port: Option<String>,
    pub gid: Option<String>,
    whole: String,
}

#[derive(Clone, Copy)]
pub enum Cpus {
    Client,
    Server,
    Both,
}

impl Device {
    pub fn is_soft_roce(&self) -> bool {
        self.name.starts_with("rxe")
    }
}

impl Rig {
    pub fn new(programs: Programs, time: Duration) -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let cpus: Vec<usize> = (0..CpuSet::MAX_CPU)
            .filter(|&cpu| allowed.is_set(cpu))
            .collect();
        ensure!(cpus.len() >= 2, "two polling processes need two CPUs");
        let named = env::var("RDMA_DEVICE").ok().filter(|name| !name.is_empty());
        let whole = named.unwrap_or_else(|| SOFT_DEVICE.into());
        let mut parts = whole.split(':').map(String::from);
        Ok(Self {
            programs,
            device: Device {
                name: parts.next().unwrap_or_default(),
                port: parts.next(),
                gid: parts.next(),
                whole: whole.clone(),
            },
            time,
            cpus,
            namespace: OnceCell::new(),
        })
    }

    pub fn unpinned(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("RDMA_DEVICE", &self.device.whole);
        command
    }

    /// A command for a program that has the software device built in, or needs no device.
    pub fn pinned(&self, cpus: Cpus, program: impl AsRef<OsStr>) -> Command {
        self.pin(Command::new("taskset"), cpus, program)
    }

    /// The same command in a network namespace, for a program that listens on every address.
    pub fn confined(&self, command: &Command) -> Result<Command> {
        let host: &Host = match self.namespace.get() {
            Some(host) => host,
            None => Host::alone().map(|made| self.namespace.get_or_init(|| made))?,
        };
        Ok(host.confine(command))
    }

    /// A command for a program that links to libibverbs. A kernel's device needs this host's network.
    pub fn pinned_on_verbs(&self, cpus: Cpus, program: impl AsRef<OsStr>) -> Result<Command> {
        if self.device.name != SOFT_DEVICE {
            return Ok(self.pinned(cpus, program));
        }
        let mut taskset = soft::preloaded(self.programs.soft_library()?, "taskset")?;
        // In its namespace it has no privilege. Any profile ends the default of an InfiniBand port.
        taskset.env("RDMA_SOFT_PROFILE", "infiniband,no-memlock");
        self.confined(&self.pin(taskset, cpus, program))
    }

    pub fn pin(&self, mut taskset: Command, cpus: Cpus, program: impl AsRef<OsStr>) -> Command {
        let (client, server) = (self.cpus[0], self.cpus[1]);
        let list = match cpus {
            Cpus::Client => client.to_string(),
            Cpus::Server => server.to_string(),
            Cpus::Both => format!("{client},{server}"),
        };
        taskset.args(["-c", &list]).arg(program);
        taskset.env("RDMA_DEVICE", &self.device.whole);
        taskset
    }
}
