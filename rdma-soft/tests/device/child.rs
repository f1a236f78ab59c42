//! Runs part of a test in another process, by starting this executable again.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::{env, io, thread};

use crate::rig::*;

const ROLE: &str = "RDMA_SOFT_TEST_CHILD";

/// A process that dies with this value.
pub struct Process(pub Child);

impl Process {
    /// Gives `None` in the child itself, which has come to the same call of the same test.
    fn start() -> Option<Self> {
        if env::var_os(ROLE).is_some() {
            // Its default action ends a child that hangs or is forgotten.
            unsafe { libc::alarm(4 * PATIENCE.as_secs() as u32) };
            return None;
        }
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([
            thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
            "--include-ignored",
        ]);
        command
            .env(ROLE, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        Some(Self(command.spawn().unwrap()))
    }

    pub fn signal(&self, signal: i32) {
        assert_eq!(unsafe { libc::kill(self.0.id() as i32, signal) }, 0);
    }

    /// The values of one field of `/proc/PID/task/*/status`.
    pub fn thread_status(&self, field: &str) -> Vec<String> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap();
        let statuses = threads
            .map(|thread| std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap());
        statuses
            .map(|status| {
                status
                    .lines()
                    .find_map(|line| line.strip_prefix(field))
                    .unwrap()
                    .trim()
                    .into()
            })
            .collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// For a test that changes or measures the whole process.
pub fn alone(test: impl FnOnce()) {
    let Some(mut child) = Process::start() else {
        test();
        return eprintln!("finished");
    };
    let output = io::read_to_string(child.0.stderr.take().unwrap()).unwrap();
    assert!(
        child.0.wait().unwrap().success() && output.ends_with("finished\n"),
        "{output}"
    );
}

/// A connected peer in another process, which never calls a verb again.
pub struct Passive {
    pub process: Process,
    pub address: u64,
    pub key: u32,
    _output: BufReader<ChildStderr>,
}

pub fn connect_to_passive(options: Options) -> (End, Passive) {
    let (child, end) = (Process::start(), End::new(options));
    let Some(mut process) = child else {
        let mut lines = io::stdin().lines();
        end.connect(lines.next().unwrap().unwrap().parse().unwrap());
        eprintln!("{} {} {}", end.qp_num(), end.address(0), end.key());
        lines.next();
        std::process::exit(0);
    };
    writeln!(process.0.stdin.as_ref().unwrap(), "{}", end.qp_num()).unwrap();
    let (mut output, mut line) = (
        BufReader::new(process.0.stderr.take().unwrap()),
        String::new(),
    );
    output.read_line(&mut line).unwrap();
    let numbers: Vec<u64> = line
        .split_whitespace()
        .map(|word| word.parse().expect(&line))
        .collect();
    end.connect(numbers[0] as u32);
    (
        end,
        Passive {
            process,
            address: numbers[1],
            key: numbers[2] as u32,
            _output: output,
        },
    )
}
