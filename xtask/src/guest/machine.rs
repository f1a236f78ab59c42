//! One boot of one guest: its QEMU command line, and the temporary folder it reports into.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::{Job, Kernel, initrd};
use crate::interrupt;
use crate::process::system_tool;

const MEMORY: &str = "4G";
const MAX_CPUS: usize = 4;
/// With `-no-reboot`, an oops or a panic ends QEMU at once.
/// With `norandmaps`, the emulator can reuse one process's translated code for the next.
/// QEMU 7.2's `cmpxchg16b` can leave data in EFLAGS, and the kernel's allocator then crashes.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet oops=panic panic=-1 mitigations=off norandmaps clearcpuid=cx16";
const LOG_LINES: usize = 60;

/// A guest's place on the network. Two are joined by the socket at one path.
#[derive(Clone, Copy)]
pub enum Seat<'a> {
    Alone,
    First(&'a Path),
    /// It makes the socket, so it boots first.
    Second(&'a Path),
}

impl Seat<'_> {
    /// The last part of the MAC, IPv4 and IPv6 addresses.
    fn number(self) -> u8 {
        match self {
            Self::Alone | Self::First(_) => 1,
            Self::Second(_) => 2,
        }
    }

    fn cable(self) -> Option<OsString> {
        let (server, socket) = match self {
            Self::Alone => return None,
            Self::First(socket) => ("off", socket),
            Self::Second(socket) => ("on", socket),
        };
        let options = format!("stream,id=cable,server={server},addr.type=unix,addr.path=");
        Some(with_path(&options, socket))
    }
}

pub struct Machine<'a> {
    kernel: &'a Kernel,
    job: &'a Job,
    seat: Seat<'a>,
    report: TempDir,
}

impl<'a> Machine<'a> {
    pub fn new(kernel: &'a Kernel, job: &'a Job, seat: Seat<'a>) -> Result<Self> {
        interrupt::defer()?;
        let report = TempDir::with_prefix("rdma-kit-guest-")?;
        let machine = Self {
            kernel,
            job,
            seat,
            report,
        };
        fs::write(
            machine.path("initrd"),
            initrd::build(kernel, job, seat.number())?,
        )?;
        for stream in ["stdout", "stderr"] {
            File::create(machine.path(stream))?;
        }
        Ok(machine)
    }

    pub fn qemu(&self) -> Result<Command> {
        let cable = self.seat.cable();
        let guests = if cable.is_some() { 2 } else { 1 };
        let cpus = (thread::available_parallelism()?.get() / guests).clamp(1, MAX_CPUS);
        // QEMU dies with xtask even when xtask gets no chance to clean up.
        let mut qemu = system_tool("setpriv");
        qemu.args(["--pdeathsig", "KILL", "qemu-system-x86_64"]);
        qemu.args([
            "-nodefaults",
            "-no-user-config",
            "-no-reboot",
            "-display",
            "none",
        ]);
        qemu.args(["-accel", accelerator(), "-cpu", "max"]);
        qemu.args(["-smp", &cpus.to_string(), "-m", MEMORY]);
        qemu.arg("-kernel").arg(self.kernel.image());
        qemu.arg("-initrd").arg(self.path("initrd"));
        qemu.args(["-append", KERNEL_ARGUMENTS]);
        qemu.arg("-chardev")
            .arg(with_path("file,id=console,path=", &self.path("console")));
        qemu.args(["-serial", "chardev:console"]);
        // Without a `netdev`, the link is up and QEMU drops whatever is sent.
        let number = self.seat.number();
        let mut card = format!("virtio-net-pci,romfile=,mac=52:54:00:77:00:{number:02x}");
        if let Some(cable) = cable {
            qemu.arg("-netdev").arg(cable);
            card.push_str(",netdev=cable");
        }
        qemu.arg("-device").arg(card);
        share(&mut qemu, "host", Path::new("/"), ",readonly=on");
        share(&mut qemu, "report", self.report.path(), "");
        for (tag, folder) in self.job.shares() {
            share(&mut qemu, &tag, folder, "");
        }
        let log = File::create(self.path("qemu.log"))?;
        qemu.stdout(log.try_clone()?).stderr(log);
        Ok(qemu)
    }

    pub fn has_started(&self) -> bool {
        self.path("started").exists()
    }

    /// Present once the command has ended and all that it wrote has reached the host.
    pub fn exit_status(&self) -> Option<u8> {
        fs::read_to_string(self.path("status"))
            .ok()?
            .strip_suffix('\n')?
            .parse()
            .ok()
    }

    pub fn open(&self, stream: &str) -> Result<File> {
        File::open(self.path(stream)).with_context(|| format!("cannot read the guest's {stream}"))
    }

    pub fn console(&self) -> String {
        last_lines(&self.path("console"))
    }

    pub fn qemu_log(&self) -> String {
        last_lines(&self.path("qemu.log"))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.report.path().join(name)
    }
}

fn share(qemu: &mut Command, tag: &str, folder: &Path, more_options: &str) {
    let options = format!("local,id={tag},security_model=none,multidevs=remap{more_options},path=");
    qemu.arg("-fsdev").arg(with_path(&options, folder));
    qemu.arg("-device")
        .arg(format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}"));
}

/// Adds a path to a QEMU option list, in which a literal comma is written twice.
fn with_path(options: &str, path: &Path) -> OsString {
    let pieces: Vec<&[u8]> = path
        .as_os_str()
        .as_encoded_bytes()
        .split(|&byte| byte == b',')
        .collect();
    OsString::from_vec([options.as_bytes(), &pieces.join(&b",,"[..])].concat())
}

fn accelerator() -> &'static str {
    let cpu_info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let device = File::options().read(true).write(true).open("/dev/kvm");
    // Some virtual machines have the device but cannot run a guest with it.
    if device.is_ok() && can_virtualise(&cpu_info) {
        "kvm"
    } else {
        "tcg,thread=multi"
    }
}

fn can_virtualise(cpu_info: &str) -> bool {
    cpu_info
        .lines()
        .filter(|line| line.starts_with("flags"))
        .flat_map(str::split_whitespace)
        .any(|flag| matches!(flag, "vmx" | "svm"))
}

fn last_lines(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().collect();
    if lines.is_empty() {
        return "(nothing)".to_owned();
    }
    lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_in_a_path_are_doubled() {
        assert_eq!(
            with_path("local,id=a,path=", Path::new("/x,y z,")),
            "local,id=a,path=/x,,y z,,"
        );
    }

    #[test]
    fn kvm_needs_a_whole_cpu_flag() {
        assert!(can_virtualise("processor : 0\nflags : fpu vmx sse\n"));
        assert!(can_virtualise("flags : svm\n"));
        assert!(!can_virtualise(
            "model name : vmx\nflags : fpu svm_lock hypervisor\n"
        ));
    }
}
