//! Choosing the port and the GID that reach a peer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rdma_kit::{
    Device, Error, Gid, GidEntry, LinkLayer, NoDevice, PortState, QueuePair, Work, sys,
};

use super::{Side, pair};
use crate::support::harness::{command_for, skip};
use crate::support::{PATIENCE, assert_mentions};

roles!(PEERS: on_a_table_with_holes, on_two_ports, on_infiniband, without_the_library);

/// Runs `role` in a process of its own, where `soft0` has the given profile.
fn on_soft_device(profile: &str, role: &str) {
    if !cfg!(feature = "soft") {
        skip("the software device is not built");
    }
    assert_succeeds(
        command_for(role)
            .env("RDMA_DEVICE", "soft0")
            .env("RDMA_SOFT_PROFILE", profile),
    );
}

fn assert_succeeds(command: &mut Command) {
    let status = command.status().unwrap();
    assert!(status.success(), "{command:?}: {status}");
}

fn assert_carries_a_message((mut left, mut right): (Side, Side)) {
    right.expect_message(8);
    assert_eq!(
        left.run(Work::send(left.holding(b"reached"))).result,
        Ok(())
    );
    assert_eq!(right.next().into_buffer().unwrap()[..], *b"reached");
}

fn ip_of(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid.0).to_canonical()
}

fn is_link_local(gid: Gid) -> bool {
    Ipv6Addr::from(gid.0).is_unicast_link_local()
}

/// Connects through the GID of `local_ip`, and gives that GID's index.
fn join_through(local_ip: IpAddr, left: &mut Side, right: &mut Side) -> u8 {
    let [here, there] =
        [&left, &right].map(|side| side.queue_pair.address(Some(local_ip)).unwrap());
    assert_eq!(ip_of(here.gid), local_ip);
    left.queue_pair.connect(&here, &there).unwrap();
    right.queue_pair.connect(&there, &here).unwrap();
    here.gid_index
}

fn a_routable_gid_is_chosen_over_a_link_local_one_before_it() {
    let table = Device::open_default().unwrap().gids().unwrap();
    if !is_link_local(table[0].gid) || table.iter().all(|entry| is_link_local(entry.gid)) {
        skip("the device has no routable GID after a link-local one");
    }
    let sides = pair();
    assert!(!is_link_local(
        sides.0.queue_pair.address(None).unwrap().gid
    ));
    assert_carries_a_message(sides);
}

fn the_gid_on_the_route_to_the_peer_is_chosen_in_either_family() {
    let table = Device::open_default().unwrap().gids().unwrap();
    let routable = table
        .iter()
        .filter(|entry| !is_link_local(entry.gid))
        .map(|entry| ip_of(entry.gid));
    let (Some(v4), Some(v6)) = (
        routable.clone().find(IpAddr::is_ipv4),
        routable.clone().find(IpAddr::is_ipv6),
    ) else {
        skip("the device does not have routable GIDs of both IPv4 and IPv6")
    };
    for local_ip in [v4, v6] {
        let [mut left, mut right] = [(); 2].map(|()| Side::new(&QueuePair::builder()));
        join_through(local_ip, &mut left, &mut right);
        assert_carries_a_message((left, right));
    }
}

fn holes_in_the_gid_table_are_skipped() {
    on_soft_device("gid-holes", "on_a_table_with_holes");
}

fn on_a_table_with_holes() {
    assert_eq!(Device::open_default().unwrap().gids().unwrap()[0].index, 4);
    assert_mentions(Device::open("soft0:1:0").unwrap_err(), "no GID at index 0");
    assert_carries_a_message(pair());
}

fn a_port_that_is_down_is_listed_but_not_chosen() {
    on_soft_device("ports", "on_two_ports");
}

fn on_two_ports() {
    let finder = Device::finder().name("soft0");
    let ports = finder.list().unwrap();
    let states: Vec<_> = ports
        .iter()
        .map(|port| port.port().unwrap().state)
        .collect();
    assert_eq!(states, [PortState::Down, PortState::Active]);
    assert!(!ports[0].gids().unwrap().is_empty());
    assert_eq!(Device::open_default().unwrap().port().unwrap().number, 2);
    assert_carries_a_message(pair());

    for error in [Device::open("soft0:1"), finder.port(1).open()].map(Result::unwrap_err) {
        assert!(matches!(error, Error::NoDevice(NoDevice::NoActivePort(_))));
        assert_mentions(error, "soft0 port 1 is Down");
    }
}

fn infiniband_is_addressed_by_lid() {
    on_soft_device("infiniband", "on_infiniband");
}

fn on_infiniband() {
    let port = Device::open_default().unwrap().port().unwrap();
    assert_eq!(port.link_layer, LinkLayer::InfiniBand);
    let sides = pair();
    assert_ne!(port.lid, 0);
    assert_eq!(sides.0.queue_pair.address(None).unwrap().lid, port.lid);
    assert_carries_a_message(sides);
}

/// They land after the guest's own in its GID table, so tests beside this one never choose them.
const MOVING: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const USURPER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// Adds or deletes an address of the guest, and waits until the GID table follows.
fn change_address(device: &Device, action: &str, address: Ipv4Addr) -> Option<GidEntry> {
    assert_succeeds(Command::new("/bin/ip").args([
        "address",
        action,
        &format!("{address}/32"),
        "dev",
        "eth0",
    ]));
    let deadline = Instant::now() + PATIENCE;
    loop {
        let entry = device
            .gids()
            .unwrap()
            .into_iter()
            .find(|entry| ip_of(entry.gid) == address);
        if entry.is_some() == (action == "add") {
            return entry;
        }
        assert!(Instant::now() < deadline, "the GID table did not follow");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Whether process 1 is the script that `cargo xtask` boots a guest with.
fn in_throwaway_guest() -> bool {
    let job = std::fs::read_to_string("/proc/1/root/job.sh");
    job.is_ok_and(|job| job.contains("exec_command"))
        && Path::new("/proc/1/root/report/started").exists()
}

fn a_new_connection_finds_a_gid_whose_index_has_moved() {
    let mut left = Side::new(&QueuePair::builder());
    let device = left.domain.device().clone();
    if !in_throwaway_guest() || device.name() != "rxe0" {
        skip("it changes the host's addresses, so it runs only on rxe0 in a throwaway guest");
    }
    let before = change_address(&device, "add", MOVING).unwrap().index;
    assert_eq!(
        left.queue_pair
            .address(Some(MOVING.into()))
            .unwrap()
            .gid_index,
        before
    );
    change_address(&device, "del", MOVING);
    change_address(&device, "add", USURPER);
    let after = change_address(&device, "add", MOVING).unwrap().index;
    assert_ne!(before, after);

    // The same handle, which must not remember the table.
    let mut right = Side::new(&QueuePair::builder());
    assert_eq!(join_through(MOVING.into(), &mut left, &mut right), after);
    assert_carries_a_message((left, right));
    for address in [MOVING, USURPER] {
        change_address(&device, "del", address);
    }
}

fn without_a_loadable_libibverbs_the_program_starts_and_says_so() {
    // The loader takes the first file of that name, and gives up if it is no library.
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    assert_succeeds(
        command_for("without_the_library")
            .env("LD_LIBRARY_PATH", folder.path())
            .env_remove("LD_PRELOAD")
            .env_remove("RDMA_DEVICE"),
    );
}

fn without_the_library() {
    assert_mentions(
        Device::open("mlx5_0").unwrap_err(),
        "cannot load libibverbs.so.1",
    );
    if cfg!(feature = "soft") {
        assert_eq!(Device::open_default().unwrap().name(), "soft0");
    }
}

fn a_kernel_without_rdma_is_not_taken_for_a_missing_library() {
    if sys::Verbs::system().is_err() {
        skip("libibverbs is not installed");
    }
    if Path::new("/sys/class/infiniband").exists() || std::env::var_os("LD_PRELOAD").is_some() {
        skip("this host has RDMA support");
    }
    let message = Device::open("mlx5_0").unwrap_err().to_string();
    assert_mentions(&message, "the kernel has no RDMA support");
    assert!(!message.contains("libibverbs"), "{message}");
}

roles!(TESTS:
    a_routable_gid_is_chosen_over_a_link_local_one_before_it,
    the_gid_on_the_route_to_the_peer_is_chosen_in_either_family,
    holes_in_the_gid_table_are_skipped,
    a_port_that_is_down_is_listed_but_not_chosen,
    infiniband_is_addressed_by_lid,
    a_new_connection_finds_a_gid_whose_index_has_moved,
    without_a_loadable_libibverbs_the_program_starts_and_says_so,
    a_kernel_without_rdma_is_not_taken_for_a_missing_library,
);
