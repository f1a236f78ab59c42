//! `cargo xtask test-rxe` and `test-siw`: the workspace's tests on the kernel's software devices.

mod build;
mod two_hosts;
mod verdict;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use self::build::TestExecutable;
use self::verdict::{BEGIN, END, Expectation, Transcript};
use crate::guest::{self, Driver, Job, Kernel, Version};
use crate::process::{Relay, Supervised};
use crate::rxe::devices::{RxeDevice, SYSFS};
use crate::shell::Script;
use crate::{cargo, interrupt, packages};

/// Those that an emulated guest takes longest over, and in which the device plays the least part.
const LONG_TESTS: &[&str] = &[
    "--skip=pool::",
    "--skip=verbs::random::",
    "--skip=a_hundred_thousand_",
    "--skip=::scale::",
    "--skip=::cluster::",
    "--skip=rpc::balancing::",
    "--skip=rpc::decoding::",
    "--skip=rpc::layers::",
    "--skip=rpc::services::",
    "--skip=rpc::streams::",
    "--skip=rpc::stress::",
    "--skip=rpc::typed::",
    "--skip=net::rendezvous::",
    "--skip=net::jobs::",
    "--skip=net::peers::membership::",
    "--skip=a_frozen_process_lands_",
    "--skip=a_message_passes_a_transfer",
    "--skip=tcp::",
    "--skip=cards::",
    "--skip=rpc::costs::",
    "--skip=siblings::",
    "--skip=more_long_hellos",
    "--skip=chunk_store::",
    "--skip=hosts::check_",
    "--skip=hosts::one_address_",
    "--skip=hosts::transfers_",
];

/// A short run on siw leaves these out too.
const LONG_TESTS_ON_SIW: &[&str] = &[
    "--skip=verbs::checking::",
    "--skip=verbs::dead_keys::",
    "--skip=verbs::injected_faults::",
    "--skip=verbs::slab::",
    "--skip=verbs::stalled_peers::",
    "--skip=rpc::cancelling::",
    "--skip=rpc::chains::",
    "--skip=rpc::clients::",
    "--skip=rpc::handlers::",
    "--skip=rpc::pieces::",
    "--skip=rpc::servers::",
    "--skip=net::cancelling::",
    "--skip=net::faults::",
    "--skip=net::lapsing::",
    "--skip=net::liveness::",
    "--skip=fabric::",
    "--skip=launcher::",
];

#[derive(clap::Args)]
pub struct RxeOptions {
    #[command(flatten)]
    tests: Options,
    /// Boot a guest with this kernel, even if the host has an rxe device [default: 6.12]
    #[arg(long, value_name = "VERSION")]
    kernel: Option<Version>,
}

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Install the missing Debian packages
    #[arg(long)]
    install: bool,
    /// Run only the suite, without its longest tests, and `net` on one runtime of the three
    #[arg(long)]
    short: bool,
    /// Fail if the tests, not counting build and boot, take longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = 1800, value_parser = value_parser!(u64).range(1..))]
    timeout: u64,
    /// Options for every test executable, such as --test-threads=1
    #[arg(last = true)]
    test_options: Vec<String>,
}

/// Where the device is.
enum Site {
    Host(RxeDevice),
    Guest(Kernel),
}

impl Site {
    fn choose(kernel: Option<Version>, install: bool) -> Result<Self> {
        if let Some(version) = kernel {
            return guest::prepare_version(version, Driver::Rxe, install).map(Self::Guest);
        }
        let devices = RxeDevice::list(Path::new(SYSFS))?;
        let Some(device) = devices.into_iter().find(|device| device.active) else {
            return guest::prepare(install).map(Self::Guest);
        };
        if packages::host_has_apt() {
            packages::require(packages::VERBS, install)?;
        }
        Ok(Self::Host(device))
    }

    fn device(&self) -> (Driver, String) {
        match self {
            Self::Host(device) => (Driver::Rxe, device.name.clone()),
            Self::Guest(kernel) => (kernel.driver, format!("{}0", kernel.driver.name())),
        }
    }
}

pub fn on_rxe(options: &RxeOptions) -> Result<()> {
    run(
        &Site::choose(options.kernel, options.tests.install)?,
        &options.tests,
    )
}

pub fn on_siw(options: &Options) -> Result<()> {
    let kernel: Kernel = guest::prepare_version(Version::default(), Driver::Siw, options.install)?;
    run(&Site::Guest(kernel), options)
}

fn run(site: &Site, options: &Options) -> Result<()> {
    let (driver, device): (Driver, String) = site.device();
    let is_siw: bool = driver == Driver::Siw;
    let mut executables = build::test_executables()?;
    executables.retain(|test| !(options.short || is_siw) || test.name == verdict::SUITE);
    let mut runs = executables.len();
    let timeout = Duration::from_secs(options.timeout);
    let mut output = Recorded {
        sink: io::stdout(),
        bytes: Vec::new(),
    };
    let outcome = match site {
        Site::Host(device) => {
            eprintln!("testing on this host's {}", device.name);
            let script = runner_script(&executables, &device.name, &[], options);
            run_on_host(&script, timeout, &mut output)
        }
        Site::Guest(kernel) => {
            eprintln!("testing on {device} in a guest");
            let mut skips: Vec<&str> = vec![two_hosts::SKIP];
            skips.extend(LONG_TESTS_ON_SIW.iter().filter(|_| is_siw && options.short));
            let script = runner_script(&executables, &device, &skips, options);
            run_in_guest(kernel, script, &executables, timeout, &mut output).and_then(|()| {
                let suite = two_hosts::suite_if_selected(&executables, options)?;
                let Some(suite) = suite.filter(|_| !is_siw) else {
                    return Ok(());
                };
                runs += 1;
                two_hosts::run(kernel, suite, options, &mut output)
            })
        }
    };
    interrupt::check()?;

    let transcript = Transcript::parse(&String::from_utf8_lossy(&output.bytes));
    let verdict = outcome.and_then(|()| {
        transcript.judge(&Expectation {
            device: &device,
            executables: runs,
            filtered: options.filter.is_some(),
        })
    });
    // Reported here, not by `main`, so that the totals are the last line in every case.
    if let Err(error) = &verdict {
        eprintln!("\nerror: {error:#}");
    }
    writeln!(io::stdout(), "{}: {}", driver.name(), transcript.totals())?;
    if verdict.is_err() {
        std::process::exit(1);
    }
    Ok(())
}

/// One script serves the host and the guest. Like cargo, it runs each test in its package's folder.
fn runner_script(
    executables: &[TestExecutable],
    device: &str,
    flags: &[&str],
    options: &Options,
) -> OsString {
    let mut script = Script::default();
    script.code(&format!(
        r#"exec 2>&1
run() {{
    echo "{BEGIN}$1"
    (cd "$2" && shift 2 && export CARGO_MANIFEST_DIR="$PWD" && exec "$@")
    echo "{END}$?"
}}
"#
    ));
    script.command(["export", &format!("RDMA_DEVICE={device}")]);
    if options.short {
        script.command(["export", "RDMA_TEST_ONE_RUNTIME=1"]);
    }
    for TestExecutable {
        name,
        path,
        package_folder,
    } in executables
    {
        let mut words = vec![
            OsStr::new(name),
            package_folder.as_os_str(),
            path.as_os_str(),
            OsStr::new(cargo::SKIP_SIMULATION),
        ];
        words.extend(flags.iter().map(OsStr::new));
        words.extend(LONG_TESTS.iter().filter(|_| options.short).map(OsStr::new));
        words.extend(options.test_options.iter().map(OsStr::new));
        if let Some(filter) = &options.filter {
            words.extend(["--", filter].map(OsStr::new));
        }
        script.code("run ").command(words);
    }
    script.into_text()
}

fn run_on_host(script: &OsStr, timeout: Duration, output: &mut dyn Write) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (source, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&source, true)?;
    let mut relay = Relay {
        source,
        sink: output,
    };
    let mut shell = Command::new("/bin/sh");
    shell
        .arg("-c")
        .arg(script)
        .env("TMPDIR", scratch.path())
        .stdin(Stdio::null())
        .stdout(writer);
    let status = Supervised::spawn(&mut shell)?.wait(timeout, || relay.advance().map(|_| true))?;
    relay.finish()?;
    let status = status.with_context(|| format!("timed out after {timeout:?} (see --timeout)"))?;
    ensure!(status.success(), "the test runner failed ({status})");
    Ok(())
}

fn run_in_guest(
    kernel: &Kernel,
    script: OsString,
    executables: &[TestExecutable],
    timeout: Duration,
    output: &mut dyn Write,
) -> Result<()> {
    let command = vec!["/bin/sh".into(), "-c".into(), script];
    let mut job = Job::new(command, crate::workspace_root(), timeout)?;
    for folder in executables.iter().filter_map(TestExecutable::target_folder) {
        job.allow_writes(folder)?;
    }
    let status = guest::run(kernel, &job, output, &mut io::stderr())?;
    ensure!(status == 0, "the test runner failed with status {status}");
    Ok(())
}

/// Passes output on, and keeps a copy.
struct Recorded<W> {
    sink: W,
    bytes: Vec<u8>,
}

impl<W: Write> Write for Recorded<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.sink.write_all(bytes)?;
        self.bytes.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}
