//! Reads this host's RDMA devices from sysfs.

use std::fmt;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};

/// Exists only while the kernel's RDMA core is loaded.
pub const SYSFS: &str = "/sys/class/infiniband";

#[derive(Debug, PartialEq)]
pub struct RxeDevice {
    pub name: String,
    pub netdev: String,
    pub active: bool,
}

impl RxeDevice {
    /// Gives `None` for an absent device and for one of another driver.
    pub fn read(sysfs: &Path, name: &str) -> Option<Self> {
        let attribute = |path: &str| fs::read_to_string(sysfs.join(name).join(path)).ok();
        // Any device can be named `rxe0`, but only rxe is a channel adapter with a `parent`.
        let netdev = attribute("parent")?.trim().to_owned();
        attribute("node_type")?
            .trim()
            .ends_with(": CA")
            .then(|| Self {
                name: name.to_owned(),
                netdev,
                active: attribute("ports/1/state")
                    .is_some_and(|state| state.trim().ends_with(": ACTIVE")),
            })
    }

    /// Every rxe device, in order of name.
    pub fn list(sysfs: &Path) -> Result<Vec<Self>> {
        let entries = match fs::read_dir(sysfs) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot read {sysfs:?}"))?,
        };
        let mut devices = Vec::new();
        for entry in entries {
            devices.extend(Self::read(sysfs, &entry?.file_name().to_string_lossy()));
        }
        devices.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(devices)
    }
}

impl fmt::Display for RxeDevice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.active { "active" } else { "down" };
        write!(formatter, "{} on {}: {state}", self.name, self.netdev)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rxe_is_known_by_its_attributes_and_not_its_name() {
        let sysfs = tempfile::tempdir().unwrap();
        for (name, node_type, parent, state) in [
            ("rxe0", "1: CA\n", None, "4: ACTIVE\n"),
            ("rxe1", "4: RNIC\n", Some("eth0\n"), "4: ACTIVE\n"),
            ("roce", "1: CA\n", Some("eth1\n"), "4: ACTIVE\n"),
            ("idle", "1: CA\n", Some("eth2\n"), "1: DOWN\n"),
        ] {
            let device = sysfs.path().join(name);
            fs::create_dir_all(device.join("ports/1")).unwrap();
            fs::write(device.join("node_type"), node_type).unwrap();
            fs::write(device.join("ports/1/state"), state).unwrap();
            if let Some(parent) = parent {
                fs::write(device.join("parent"), parent).unwrap();
            }
        }
        let found: Vec<String> = RxeDevice::list(sysfs.path())
            .unwrap()
            .iter()
            .map(RxeDevice::to_string)
            .collect();
        assert_eq!(found, ["idle on eth2: down", "roce on eth1: active"]);
        assert_eq!(RxeDevice::list(&sysfs.path().join("absent")).unwrap(), []);
    }
}
