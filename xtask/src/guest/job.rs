//! What a guest is asked to do.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub struct Job {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Counted from the start of the command.
    pub timeout: Duration,
    /// The first is the working folder. None lies within an earlier one.
    writable: Vec<PathBuf>,
}

impl Job {
    /// A job that starts in `folder` and may write there.
    pub fn new(command: Vec<OsString>, folder: &Path, timeout: Duration) -> Result<Self> {
        let mut job = Self {
            command,
            timeout,
            writable: Vec::new(),
        };
        job.allow_writes(folder)?;
        Ok(job)
    }

    pub fn allow_writes(&mut self, folder: &Path) -> Result<()> {
        let folder = folder
            .canonicalize()
            .with_context(|| format!("cannot find {folder:?}"))?;
        ensure!(
            !(Path::new("/dev").starts_with(&folder)
                || folder.starts_with("/proc")
                || folder.starts_with("/sys")),
            "cannot share {folder:?} with a guest, which needs its own /dev, /proc and /sys; use another folder"
        );
        if !self
            .writable
            .iter()
            .any(|shared| folder.starts_with(shared))
        {
            self.writable.push(folder);
        }
        Ok(())
    }

    pub(super) fn working_folder(&self) -> &Path {
        &self.writable[0]
    }

    /// Each writable folder with its 9p mount tag.
    pub(super) fn shares(&self) -> impl Iterator<Item = (String, &Path)> {
        (0..)
            .zip(&self.writable)
            .map(|(index, folder)| (format!("folder{index}"), folder.as_path()))
    }
}

/// The caller's variables that a guest inherits, each as `NAME=VALUE`.
pub(super) fn inherited_variables() -> impl Iterator<Item = OsString> {
    env::vars_os()
        .map(|(name, value)| OsString::from_iter([name, "=".into(), value]))
        .filter(|variable| {
            ["PATH=", "RDMA_", "RUST_"]
                .iter()
                .any(|prefix| variable.as_encoded_bytes().starts_with(prefix.as_bytes()))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_within_a_shared_one_is_not_shared_again() {
        let (first, second) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let inner = tempfile::tempdir_in(&first).unwrap();
        let mut job = Job::new(Vec::new(), first.path(), Duration::ZERO).unwrap();
        job.allow_writes(inner.path()).unwrap();
        job.allow_writes(second.path()).unwrap();
        let shared: Vec<&Path> = job.shares().map(|(_, folder)| folder).collect();
        assert_eq!(
            shared,
            [first, second]
                .each_ref()
                .map(|folder| folder.path().canonicalize().unwrap())
        );
    }

    #[test]
    fn the_root_and_kernel_folders_are_refused() {
        for folder in ["/", "/dev", "/proc/self"] {
            let error = Job::new(Vec::new(), Path::new(folder), Duration::ZERO)
                .err()
                .unwrap();
            assert!(error.to_string().starts_with("cannot share"), "{error}");
        }
    }
}
