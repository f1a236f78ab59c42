//! Several software devices, which the folder `RDMA_SOFT_DEVICES` describes.

use std::path::PathBuf;
use std::process::{Command, Output};

use rdma_kit::{Device, EventKind, PortState, ProtectionDomain, QueuePair, Status, Work};
use tempfile::TempDir;

use crate::rpc::{ECHO, HANG, Local, client, server};
use crate::support::harness::command_for;
use crate::support::programs::output_of;
use crate::support::{PATIENCE, assert_mentions};
use crate::verbs::{Side, join};

const VARIABLE: &str = "RDMA_SOFT_DEVICES";

pub fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    folder
}

pub fn playing(role: &str, folder: &TempDir) -> Command {
    let mut command = command_for(role);
    command
        .env(VARIABLE, folder.path())
        .env("RDMA_DEVICE", "soft0");
    command
}

pub fn set_state(device: &str, state: &str) {
    let folder = PathBuf::from(std::env::var_os(VARIABLE).unwrap());
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("echo {state} > {device}/state")]);
    output_of(shell.current_dir(folder));
}

fn domain_on(name: &str) -> ProtectionDomain {
    ProtectionDomain::new(&Device::open(name).unwrap()).unwrap()
}

fn each_has_its_speed_and_node_and_the_search_goes_by_them() {
    let folder = folder_with(&[
        ("soft0/device/numa_node", "0\n"),
        ("soft1/device/numa_node", "1\n"),
        ("soft1/speed", "\u{feff} 25 \r\n\r\n"),
        ("soft2/speed", "400"),
        ("soft2/state", "DOWN\n"),
        ("soft10/speed", "200\n"),
        ("notes.txt", "a file is no device"),
    ]);
    output_of(&mut playing("searches_siblings", &folder));
}

fn searches_siblings() {
    let finder = || Device::finder().name("soft*");
    let mut devices = finder().list().unwrap();
    devices.retain(|it| it.port().unwrap().number == it.limits().ports);
    let shown = devices.iter().map(|device| {
        let port = device.port().unwrap();
        let (speed, node) = (port.megabits_per_second, device.attributes().numa_node);
        (device.name(), speed / 1000, node, port.state)
    });
    assert_eq!(
        Vec::from_iter(shown),
        [
            ("soft0", 100, Some(0), PortState::Active),
            ("soft1", 25, Some(1), PortState::Active),
            ("soft2", 400, None, PortState::Down),
            ("soft10", 200, None, PortState::Active),
        ]
    );
    assert_ne!(devices[0].attributes().guid, devices[1].attributes().guid);
    assert_eq!(finder().open().unwrap().name(), "soft10");
    assert_eq!(finder().numa_node(1).open().unwrap().name(), "soft1");
}

fn another_process_takes_one_down_and_brings_it_back() {
    output_of(&mut playing(
        "loses_a_port",
        &folder_with(&[("soft1/state", "")]),
    ));
}

fn loses_a_port() {
    let settings = QueuePair::builder().ack_timeout(PATIENCE / 1000).retries(1);
    let connect = |name| {
        let [mut side, mut peer] =
            [name, "soft0"].map(|it| Side::in_domain(domain_on(it), &settings));
        join(&mut side.queue_pair, &mut peer.queue_pair);
        peer.expect_message(8);
        (side, peer)
    };
    let send = |side: &mut Side| side.run(Work::send(side.holding(b"x"))).result;
    let ((mut cut, _first), (mut other, _second)) = (connect("soft1"), connect("soft0"));
    let device = cut.domain.device().clone();
    let next_event = || device.next_event(PATIENCE).unwrap().unwrap().kind;
    set_state("soft1", "down");
    assert_eq!(next_event(), EventKind::PortDown);
    assert_eq!(send(&mut cut), Err(Status::RetryExceeded));
    assert_eq!(send(&mut other), Ok(()));
    set_state("soft1", "up");
    assert!((0..3).any(|_| next_event() == EventKind::PortUp));
    let (mut again, _third) = connect("soft1");
    assert_eq!(send(&mut again), Ok(()));
}

fn another_process_fails_one_under_a_call() {
    output_of(&mut playing(
        "loses_a_device",
        &folder_with(&[("soft1/state", "up")]),
    ));
}

fn loses_a_device() {
    let local = Local::new(server(), client().domain(&domain_on("soft1")));
    assert_eq!(&local.run(local.session.call(ECHO, "x")).unwrap()[..], b"x");
    let call = local.session.call(HANG, ());
    set_state("soft1", "failed");
    let failure = match local.client.block_on(call) {
        Ok(outcome) => outcome.unwrap_err().to_string(),
        Err(error) => error.to_string(),
    };
    assert_mentions(failure, "soft1");
    assert!(Device::open("soft1").is_err() && Device::open("soft0").is_ok());
}

fn a_bad_description_is_refused_and_named() {
    for (file, text, reason) in [
        ("soft0/speed", "fast", "speed\" must hold one of 10, 25"),
        (
            "soft0/state",
            "off",
            "state\" must hold one of up, down, failed",
        ),
        (
            "mlx5_0/speed",
            "100",
            "\"mlx5_0\" is not one of soft0 to soft15",
        ),
    ] {
        let folder = folder_with(&[(file, text)]);
        let output: Output = playing("opens_soft0", &folder).output().unwrap();
        assert!(!output.status.success());
        assert_mentions(String::from_utf8_lossy(&output.stderr), reason);
    }
}

fn opens_soft0() {
    Device::open("soft0").unwrap();
}

roles!(PEERS: searches_siblings, loses_a_port, loses_a_device, opens_soft0);

roles!(TESTS:
    each_has_its_speed_and_node_and_the_search_goes_by_them,
    another_process_takes_one_down_and_brings_it_back,
    another_process_fails_one_under_a_call,
    a_bad_description_is_refused_and_named,
);
