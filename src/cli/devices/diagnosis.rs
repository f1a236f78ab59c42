//! What usually goes wrong, and what to do about it.

use indicatif::HumanBytes;
use rdma_kit::{Device, Error, LinkLayer, NoDevice, PortState, Result};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;

/// The defaults work with less, but large payloads and many connections do not.
const AMPLE_LOCKED_MEMORY: u64 = 64 << 20;

#[derive(Serialize)]
pub struct Problem {
    pub problem: String,
    pub remedy: &'static str,
}

pub fn of_machine() -> Vec<Problem> {
    [missing_devices(), low_locked_memory()]
        .into_iter()
        .flatten()
        .collect()
}

fn missing_devices() -> Option<Problem> {
    let (problem, remedy) = match Device::system_names().err()? {
        Error::NoDevice(NoDevice::NoLibrary(cause)) => (
            cause.to_string(),
            "install the library and its drivers; on Debian, libibverbs1 and ibverbs-providers",
        ),
        Error::NoDevice(NoDevice::NoKernelSupport) => (
            "the kernel has no RDMA support".into(),
            "run `modprobe ib_uverbs` on the host, or use a kernel that has the module",
        ),
        Error::NoDevice(_) => (
            "libibverbs finds no device".into(),
            "load the NIC's driver and install its provider; in a container, pass /dev/infiniband in; \
             or add Soft-RoCE with `rdma link add rxe0 type rxe netdev INTERFACE`",
        ),
        other => (other.to_string(), "check your access to /dev/infiniband"),
    };
    Some(Problem { problem, remedy })
}

fn low_locked_memory() -> Option<Problem> {
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    let limit = getrlimit(Resource::Memlock).current?;
    (!is_exempt && limit < AMPLE_LOCKED_MEMORY).then(|| Problem {
        problem: format!(
            "the locked-memory limit lets a program register only {}",
            HumanBytes(limit)
        ),
        remedy: "raise `memlock` in /etc/security/limits.conf and log in again; for a service, set \
                 LimitMEMLOCK=infinity; for a container, pass --ulimit memlock=-1",
    })
}

pub fn of_port(device: &Device) -> Result<Option<Problem>> {
    let port = device.port()?;
    let is_routable = device
        .gids()?
        .iter()
        .any(|entry| !entry.gid.is_link_local());
    let (problem, remedy) = match port.state {
        PortState::Active if port.link_layer == LinkLayer::Ethernet && !is_routable => (
            "has no routable GID",
            "give its network interface an IP address with `ip address add`",
        ),
        PortState::Active => return Ok(None),
        PortState::Initializing => (
            "has a link, but is not configured",
            "start a subnet manager, such as opensm, on the fabric",
        ),
        _ => (
            "is down",
            "check the cable, and bring its network interface up with `ip link set INTERFACE up`",
        ),
    };
    let problem = format!("{}:{} {problem}", device.name(), port.number);
    Ok(Some(Problem { problem, remedy }))
}
