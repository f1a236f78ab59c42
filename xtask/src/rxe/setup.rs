//! Adds, lists and removes the rxe devices of this host.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::geteuid;

use super::devices::{RxeDevice, SYSFS};
use crate::process::{output_of, system_tool};

const USE_A_GUEST: &str = "`cargo xtask rxe run` and `cargo xtask test-rxe` use a guest instead";
const NETDEVS: &str = "/sys/class/net";

/// Keeps a name from being taken for a path or an option.
pub fn parse_name(name: &str) -> Result<String> {
    ensure!(
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && !name.contains(|c: char| c == '/' || c.is_whitespace()),
        "a name starts with a letter or a digit, and has no space or slash"
    );
    Ok(name.to_owned())
}

pub fn up(name: &str, netdev: Option<String>) -> Result<()> {
    if let Some(device) = existing(name)? {
        ensure!(
            netdev.is_none_or(|netdev| netdev == device.netdev),
            "{name} is already attached to {}; remove it with `cargo xtask rxe down {name}`",
            device.netdev
        );
        println!("{device}");
        return Ok(());
    }
    require_root()?;
    if !Path::new("/sys/module/rdma_rxe").exists() {
        output_of(system_tool("modprobe").arg("rdma_rxe"))
            .with_context(|| format!("this kernel cannot load Soft-RoCE ({USE_A_GUEST})"))?;
    }
    let netdev = netdev
        .or_else(default_netdev)
        .context("no network interface is up; name one with --netdev")?;
    ensure!(
        Path::new(NETDEVS).join(&netdev).exists(),
        "there is no network interface {netdev}"
    );
    if let Some(other) = RxeDevice::list(Path::new(SYSFS))?
        .iter()
        .find(|device| device.netdev == netdev)
    {
        bail!("{netdev} already has the rxe device {}", other.name);
    }
    rdma_link(&["add", name, "type", "rxe", "netdev", &netdev])?;
    let device =
        existing(name)?.with_context(|| format!("{name} was added, but is not in {SYSFS}"))?;
    println!("{device}");
    Ok(())
}

pub fn down(name: &str) -> Result<()> {
    require_rdma()?;
    if existing(name)?.is_none() {
        println!("there is no {name}");
        return Ok(());
    }
    require_root()?;
    rdma_link(&["delete", name])?;
    println!("{name} removed");
    Ok(())
}

pub fn status() -> Result<()> {
    require_rdma()?;
    let devices = RxeDevice::list(Path::new(SYSFS))?;
    ensure!(
        !devices.is_empty(),
        "this host has no rxe device; add one with `cargo xtask rxe up`"
    );
    for device in devices {
        println!("{device}");
    }
    Ok(())
}

/// The rxe device of that name. Fails if the name belongs to another kind of device.
fn existing(name: &str) -> Result<Option<RxeDevice>> {
    let device = RxeDevice::read(Path::new(SYSFS), name);
    ensure!(
        device.is_some() || !Path::new(SYSFS).join(name).exists(),
        "{name} is not an rxe device, so it is left alone"
    );
    Ok(device)
}

fn require_rdma() -> Result<()> {
    ensure!(
        Path::new(SYSFS).exists(),
        "this kernel has no RDMA support loaded; `cargo xtask rxe up` tries to load it, and {USE_A_GUEST}"
    );
    Ok(())
}

fn require_root() -> Result<()> {
    ensure!(
        geteuid().is_root(),
        "only root can add or remove a device; run this through sudo"
    );
    Ok(())
}

fn rdma_link(arguments: &[&str]) -> Result<()> {
    output_of(system_tool("rdma").arg("link").args(arguments))
        .with_context(|| format!("cannot run iproute2's `rdma link {}`", arguments.join(" ")))?;
    Ok(())
}

fn default_netdev() -> Option<String> {
    let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
    default_route_netdev(&routes)
        .map(str::to_owned)
        .or_else(|| {
            fs::read_dir(NETDEVS)
                .ok()?
                .flatten()
                .filter(|netdev| {
                    fs::read(netdev.path().join("operstate")).is_ok_and(|state| state == b"up\n")
                })
                .filter_map(|netdev| netdev.file_name().into_string().ok())
                .min()
        })
}

fn default_route_netdev(routes: &str) -> Option<&str> {
    routes.lines().find_map(
        |route| match route.split_whitespace().collect::<Vec<_>>()[..] {
            [netdev, "00000000", _, _, _, _, _, "00000000", ..] => Some(netdev),
            _ => None,
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_route_has_no_destination_and_no_mask() {
        let others = "Iface Destination Gateway Flags RefCnt Use Metric Mask\n\
                      tun0 00000000 00000000 0001 0 0 0 00000080\n\
                      eth0 00004D0A 00000000 0001 0 0 0 00FFFFFF\n";
        assert_eq!(default_route_netdev(others), None);
        let routes = format!("{others}eth1 00000000 01004D0A 0003 0 0 0 00000000 0 0 0\n");
        assert_eq!(default_route_netdev(&routes), Some("eth1"));
    }

    #[test]
    fn paths_and_options_are_not_names() {
        for name in ["", "..", "-f", "a/b", "a b"] {
            assert!(parse_name(name).is_err(), "{name:?}");
        }
        assert_eq!(parse_name("eth0.10").unwrap(), "eth0.10");
    }
}
