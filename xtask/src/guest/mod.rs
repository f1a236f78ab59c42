//! Throwaway QEMU guests that see the host's files and have one of the kernel's software devices.

mod initrd;
mod job;
mod kernel;
mod machine;
mod siw;

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

pub use self::job::Job;
pub use self::kernel::{Kernel, Version, cache_folder};
use self::machine::{Machine, Seat};
use crate::packages;
use crate::process::{Relay, Supervised};

/// The name of the rxe device in a guest.
pub const DEVICE: &str = "rxe0";

const PACKAGES: &[&str] = &["qemu-system-x86", "busybox-static", "kmod", "iproute2"];
/// An emulated kernel sometimes crashes while it boots.
const BOOT_ATTEMPTS: u32 = 3;
const BOOT_TIMEOUT: Duration = Duration::from_secs(90);

/// The kind of device that a guest has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    Rxe,
    Siw,
}

impl Driver {
    /// Its device is this and a 0.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rxe => "rxe",
            Self::Siw => "siw",
        }
    }
}

/// Makes sure that this host can boot a guest, and gives the kernel to boot.
pub fn prepare(install: bool) -> Result<Kernel> {
    prepare_version(Version::default(), Driver::Rxe, install)
}

pub fn prepare_version(version: Version, driver: Driver, install: bool) -> Result<Kernel> {
    ensure!(
        cfg!(target_arch = "x86_64") && packages::host_has_apt(),
        "a guest needs an x86-64 Debian host; elsewhere, use `cargo xtask rxe up`"
    );
    let tools: &[&str] = if driver == Driver::Siw {
        siw::PACKAGES
    } else {
        &[]
    };
    packages::require(&[PACKAGES, packages::VERBS, tools].concat(), install)?;
    Kernel::obtain(version.metapackage(), driver, install)
}

/// Runs the job in a new guest and gives its exit status. Only a boot is ever repeated.
pub fn run(
    kernel: &Kernel,
    job: &Job,
    stdout: &mut dyn Write,
    stderr: &mut dyn Write,
) -> Result<u8> {
    let (machine, qemu) = boot(kernel, job, Seat::Alone)?;
    follow(&machine, qemu, job.timeout, || true, stdout, stderr)
}

/// Like [`run`], with a cable to a second guest that runs `other_job` meanwhile, and may crash.
pub fn run_beside(
    kernel: &Kernel,
    [job, other_job]: [&Job; 2],
    stdout: &mut dyn Write,
    stderr: &mut dyn Write,
) -> Result<u8> {
    let folder = tempfile::tempdir()?;
    let cable = folder.path().join("cable");
    let (other, _running) = boot(kernel, other_job, Seat::Second(&cable))?;
    let (machine, qemu) = boot(kernel, job, Seat::First(&cable))?;
    let other_goes_on = || other.exit_status().is_none();
    let status = follow(&machine, qemu, job.timeout, other_goes_on, stdout, stderr);
    for stream in ["stdout", "stderr"] {
        std::io::copy(&mut other.open(stream)?, stderr)?;
    }
    if let Some(status) = other.exit_status() {
        bail!("the second guest's command ended early, with status {status}");
    }
    // Always, because a test runner's status is 0 even if its tests have lost the second guest.
    let (console, log): (String, String) = (other.console(), other.qemu_log());
    writeln!(stderr, "the second guest's console ends with:\n{console}")?;
    writeln!(stderr, "its QEMU's log ends with:\n{log}")?;
    status
}

fn boot<'a>(kernel: &'a Kernel, job: &'a Job, seat: Seat<'a>) -> Result<(Machine<'a>, Supervised)> {
    let mut console = String::new();
    for attempt in 1..=BOOT_ATTEMPTS {
        if attempt > 1 {
            eprintln!("the guest did not boot; attempt {attempt} of {BOOT_ATTEMPTS}");
        }
        let machine = Machine::new(kernel, job, seat)?;
        let mut qemu = Supervised::spawn(&mut machine.qemu()?)?;
        let exit = qemu.wait(BOOT_TIMEOUT, || Ok(!machine.has_started()))?;
        if machine.has_started() {
            return Ok((machine, qemu));
        }
        if let Some(status) = exit.filter(|status| !status.success()) {
            bail!("QEMU failed ({status}):\n{}", machine.qemu_log());
        }
        console = machine.console();
    }
    bail!("the guest did not boot in {BOOT_ATTEMPTS} attempts; its console ends with:\n{console}")
}

fn follow(
    machine: &Machine,
    mut qemu: Supervised,
    timeout: Duration,
    is_wanted: impl Fn() -> bool,
    stdout: &mut dyn Write,
    stderr: &mut dyn Write,
) -> Result<u8> {
    let mut stdout = Relay {
        source: machine.open("stdout")?,
        sink: stdout,
    };
    let mut stderr = Relay {
        source: machine.open("stderr")?,
        sink: stderr,
    };
    let exit = qemu.wait(timeout, || {
        stdout.advance()?;
        stderr.advance()?;
        Ok(machine.exit_status().is_none() && is_wanted())
    })?;
    drop(qemu);
    stdout.finish()?;
    stderr.finish()?;
    match (machine.exit_status(), exit) {
        (Some(status), _) => Ok(status),
        (None, None) => bail!(
            "timed out after {timeout:?} (see --timeout); the guest's console ends with:\n{}",
            machine.console()
        ),
        (None, Some(status)) if status.success() => bail!(
            "the guest crashed or powered off; its console ends with:\n{}",
            machine.console()
        ),
        (None, Some(status)) => bail!("QEMU failed ({status}):\n{}", machine.qemu_log()),
    }
}
