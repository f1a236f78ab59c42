//! The examples and the command, run as a user runs them.

use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use super::{MIB, assert_mentions, limit_locked_memory};

pub fn example(name: &str) -> PathBuf {
    let suite = std::env::current_exe().unwrap();
    let program = suite
        .ancestors()
        .nth(2)
        .unwrap()
        .join("examples")
        .join(name);
    assert!(
        program.exists(),
        "build the examples first: cargo build --examples"
    );
    program
}

/// Gives the programs that this thread starts an ordinary user's locked-memory limit.
pub fn limit_programs_as_usual() {
    // Root regains the capability with each program, unless it is out of bounds.
    let _only_root_can = remove_capability_from_bounding_set(CapabilitySet::IPC_LOCK);
    limit_locked_memory(8 * MIB);
}

#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fails(output: &Output, reason: &str) {
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(String::from_utf8_lossy(&output.stderr), reason);
}

/// A program that is killed when the test is done with it.
pub struct Background(pub Child);

impl Background {
    pub fn spawn(command: &mut Command) -> Self {
        Self(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
