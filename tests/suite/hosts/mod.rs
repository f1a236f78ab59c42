//! Every layer between two hosts, on a network that fails. `cargo xtask test-rxe` provides them.

mod check;
mod devices;
mod fences;
mod network;
pub mod other_host;
pub mod traffic;

use std::cell::Cell;
use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{join, join3};
use rdma_kit::rpc::Endpoint;
use rdma_kit::{Device, Mtu};

use crate::examples::EXAMPLES;
use crate::net::rig::{on_one_runtime, pause};
use crate::support::harness::{Role, skip};
use crate::support::programs::{example, output_of};
use crate::support::{PATIENCE, assert_mentions};
use devices::{ONE_NIC, STOP_SERVERS, TWO_NICS, assert_reached, serve};
use network::{DISORDERLY, LINK_DOWN, LOSSY, Network, THERE_V4, THERE_V6};
use traffic::Traffic;

/// The default of both layers.
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// For a check that is made a few times in each time-out, in an emulated guest.
const LEEWAY: Duration = Duration::from_secs(4);

pub fn in_two_guests() -> bool {
    std::env::var_os("RDMA_TEST_TWO_GUESTS").is_some()
}

pub fn peers() -> Vec<Role> {
    [other_host::PEERS, devices::PEERS, fences::PEERS].concat()
}

fn without_leaks(body: impl AsyncFn()) {
    // librdmacm keeps the devices open for good.
    #[cfg(feature = "cm")]
    drop(
        rdma_kit::cm::Listener::bind(crate::verbs::cm::own_address(std::net::IpAddr::is_ipv6))
            .unwrap(),
    );
    on_one_runtime(body);
}

/// Runs `test` with a driven endpoint.
fn between_hosts(peer_timeout: Duration, test: impl AsyncFn(&mut Network, &Endpoint)) {
    if !in_two_guests() {
        skip("it needs the two guests of `cargo xtask test-rxe`");
    }
    network::revive_device();
    without_leaks(async || {
        let mut network = Network::new();
        let builder = crate::rpc::client().peer_timeout(peer_timeout);
        let endpoint = builder.connect_timeout(PATIENCE).build().unwrap();
        let testing = test(&mut network, &endpoint);
        (rdma_kit::tokio::run_until(&endpoint, testing).await).unwrap();
    });
}

async fn assert_reaches(endpoint: &Endpoint, host: &str) {
    let traffic = Traffic::open(endpoint, host, PATIENCE).await.unwrap();
    traffic.assert_works(1).await;
}

/// Busy and silent waits alike must fail in time after `cut`.
async fn assert_all_fail_after(traffic: &Traffic, cut: impl FnOnce()) {
    let has_ended = Cell::new(false);
    let ending = |_: &Vec<_>| has_ended.set(true);
    let cutting = async {
        pause(Duration::from_millis(300)).await;
        assert!(!has_ended.get(), "the waits ended before the cut");
        cut();
        Instant::now()
    };
    let (busy, silent, cut_at) = join3(
        traffic.run(|_| true).inspect(ending),
        traffic.wait_in_silence().inspect(ending),
        cutting,
    )
    .await;
    let took = cut_at.elapsed();
    assert_eq!((busy.len(), silent.len()), (5, 2));
    assert!(busy.iter().all(Result::is_err), "{busy:?}");
    for (outcome, reason) in silent
        .into_iter()
        .zip(["the session ended", "the connection is lost"])
    {
        assert_mentions(format!("{:#}", outcome.unwrap_err()), reason);
    }
    assert!(took < PEER_TIMEOUT + LEEWAY, "it took {took:?}");
}

fn either_address_family_carries_every_kind_of_traffic() {
    between_hosts(PATIENCE, async |_, endpoint| {
        assert_reaches(endpoint, THERE_V4).await;
        assert_reaches(endpoint, THERE_V6).await;
    });
}

fn a_host_name_works_where_there_is_only_ipv6() {
    between_hosts(PATIENCE, async |network, endpoint| {
        network.both("ip address del 10.77.0.$GUEST/24 dev eth0");
        network.here("echo fd77::2 there >$TMPDIR/hosts && mount --bind $TMPDIR/hosts /etc/hosts");
        assert_reaches(endpoint, "there").await;
    });
}

fn hosts_with_unequal_mtus_transfer_on_the_smaller() {
    between_hosts(PATIENCE, async |network, endpoint| {
        network.here("ip link set eth0 mtu 1500");
        let port = Device::open_default().unwrap().port().unwrap();
        assert_eq!(port.mtu, Mtu::Bytes1024);
        assert_reaches(endpoint, THERE_V4).await;
    });
}

fn the_examples_work_across_hosts() {
    between_hosts(PATIENCE, async |network, _| {
        for (port, (name, verdict)) in (7100..).zip(EXAMPLES) {
            let (program, address) = (example(name), format!("{THERE_V4}:{port}"));
            let (mut client, mut server) = (Command::new(&program), format!("--listen {address}"));
            client.args(["--connect", &address]);
            if name == "file_copy" {
                client.arg("Cargo.lock");
                server.push_str(" $TMPDIR/copy");
            }
            let program = program.to_str().unwrap().replace('\'', r"'\''");
            network.there(&format!("timeout 60 '{program}' {server} >/dev/null &"));
            assert_mentions(output_of(&mut client), verdict);
        }
    });
}

fn data_is_right_under_loss_and_errors_are_timely_when_the_link_goes_down() {
    between_hosts(PEER_TIMEOUT, async |network, endpoint| {
        let traffic = Traffic::open(endpoint, THERE_V4, PEER_TIMEOUT).await;
        let traffic = traffic.unwrap();
        network.both(LOSSY);
        traffic.assert_works(3).await;
        assert_all_fail_after(&traffic, || network.here(LINK_DOWN)).await;
        network.repair();
    });
}

fn data_is_right_or_an_error_comes_under_reordering() {
    between_hosts(PEER_TIMEOUT, async |network, endpoint| {
        let traffic = Traffic::open(endpoint, THERE_V4, PEER_TIMEOUT).await;
        let traffic = traffic.unwrap();
        network.both(DISORDERLY);
        // A packet out of order costs a retry, so long transfers can use them all up.
        let outcomes = traffic.run(|round| round < 2).await;
        assert!(outcomes.iter().any(Result::is_ok), "{outcomes:#?}");
        network.repair();
    });
}

fn a_link_flap_damages_no_data_and_new_connections_work() {
    between_hosts(PATIENCE, async |network, endpoint| {
        let traffic = Traffic::open(endpoint, THERE_V4, PATIENCE).await.unwrap();
        let is_over = Cell::new(false);
        let flapping = async {
            pause(Duration::from_millis(300)).await;
            network.here(LINK_DOWN);
            pause(Duration::from_secs(1)).await;
            network.repair();
            is_over.set(true);
        };
        // Each kind may outlast the flap or fail, but must end.
        join(traffic.run(|_| !is_over.get()), flapping).await;
        // rdma_cm may need a new device by now.
        let traffic = Traffic::open_without_cm(endpoint, THERE_V4, PATIENCE).await;
        traffic.unwrap().assert_works(1).await;
    });
}

fn each_side_uses_the_nic_and_the_address_that_reach_the_other() {
    const NICS: &str = "RDMA_DEVICE= RDMA_DEVICES=^rxe0";
    between_hosts(PATIENCE, async |network, _| {
        network.both(TWO_NICS);
        serve(network, 7200, &format!("{NICS} HOST=10.79.0.2"));
        serve(network, 7210, &format!("{NICS} HOST={THERE_V4}"));
        serve(network, 7220, &format!("{NICS} HOST=0.0.0.0 ALL=1"));
        serve(network, 7230, &format!("{NICS} HOST=0.0.0.0"));
        for (port, host) in [(7200, "10.79.0.2"), (7210, THERE_V4), (7220, THERE_V4)] {
            assert_reached(port, &format!("{NICS} HOST={host}"), ["rxe2 RDMA"; 3]);
        }
        let (hopeless, tried) = (
            "HOPELESS=1 HOST=10.77.0.2",
            "the listener tried rxe1 port 1 at 10.78.0.2",
        );
        assert_reached(
            7230,
            &format!("{NICS} {hopeless}"),
            ["rxe2 RDMA", tried, "`all_devices`"],
        );
        // Two NICs that cannot reach each other are an error, unless the program asks for more.
        let apart = format!("RDMA_DEVICE=rxe1 RDMA_TCP=1 {hopeless}");
        assert_reached(7210, &apart, ["the dialer has 10.78.0.1"; 3]);
        assert_reached(
            7210,
            &format!("{NICS} PINNED=1 {hopeless}"),
            [tried, tried, "rxe2 RDMA"],
        );
        assert_reached(
            7210,
            &format!("{apart} LAST_RESORT=1"),
            ["soft0 TCP", tried, tried],
        );
        network.there(STOP_SERVERS);
        network.both(ONE_NIC);
    });
}

fn one_address_takes_clients_with_and_without_a_nic_even_under_loss() {
    between_hosts(PATIENCE, async |network, _| {
        let (there, without_nic) = (format!("HOST={THERE_V4}"), "RDMA_DEVICE=soft0 RDMA_TCP=1");
        serve(network, 7300, &format!("{there} RDMA_TCP=1"));
        serve(network, 7310, &there);
        serve(network, 7320, &format!("{there} {without_nic}"));
        assert_reached(
            7300,
            &format!("{there} RDMA_TCP=1 LANDS=1"),
            ["rxe0 RDMA"; 3],
        );
        let remedy = "set RDMA_TCP=1";
        assert_reached(
            7310,
            &format!("{there} {without_nic}"),
            ["soft0 TCP", remedy, remedy],
        );
        assert_reached(7320, &there, [remedy; 3]);
        network.both(DISORDERLY);
        assert_reached(
            7300,
            &format!("{there} {without_nic} LANDS=1"),
            ["soft0 TCP"; 3],
        );
        assert_reached(
            7320,
            &format!("{there} RDMA_TCP=1 PINNED=1 LANDS=1"),
            ["soft0 TCP"; 3],
        );
        network.repair();
        network.there(STOP_SERVERS);
    });
}

fn check_names_the_cause_of_each_misconfiguration() {
    let tool = option_env!("CARGO_BIN_EXE_rdma-kit").filter(|_| cfg!(feature = "cli"));
    let tool = tool.unwrap_or_else(|| skip("it needs the `cli` feature"));
    between_hosts(PATIENCE, async |network, _| {
        check::misconfigure(network, tool)
    });
}

fn transfers_land_nothing_after_a_fence_while_peers_freeze_and_rails_die() {
    between_hosts(PATIENCE, async |network, _| fences::soak(network).await);
}

fn a_host_that_dies_without_warning_fails_everything_in_time() {
    between_hosts(PEER_TIMEOUT, async |network, endpoint| {
        let traffic = Traffic::open(endpoint, THERE_V6, PEER_TIMEOUT).await;
        let traffic = traffic.unwrap();
        traffic.assert_works(1).await;
        assert_all_fail_after(&traffic, || network.crash_the_other_guest()).await;
    });
}

// In order: the last one ends the other guest.
roles!(TESTS:
    either_address_family_carries_every_kind_of_traffic,
    a_host_name_works_where_there_is_only_ipv6,
    hosts_with_unequal_mtus_transfer_on_the_smaller,
    the_examples_work_across_hosts,
    data_is_right_under_loss_and_errors_are_timely_when_the_link_goes_down,
    data_is_right_or_an_error_comes_under_reordering,
    a_link_flap_damages_no_data_and_new_connections_work,
    each_side_uses_the_nic_and_the_address_that_reach_the_other,
    one_address_takes_clients_with_and_without_a_nic_even_under_loss,
    check_names_the_cause_of_each_misconfiguration,
    transfers_land_nothing_after_a_fence_while_peers_freeze_and_rails_die,
    a_host_that_dies_without_warning_fails_everything_in_time,
);
