//! The soak's transfers between two guests, over two rails of which one comes and goes.

#[path = "../../../benches/soak/transfers/mod.rs"]
#[allow(dead_code, reason = "only the soak prints every count")]
mod transfers;

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join;
use rdma_kit::Device;

use super::devices::{ONE_NIC, STOP_SERVERS, TWO_NICS, play_there};
use super::network::{Network, THERE_V4, shell};
use crate::net::rig::pause;
use crate::support::PATIENCE;

roles!(PEERS: transfers_worker);

const CANCELS: u64 = 1000;

fn rails() -> Vec<Device> {
    ["rxe0", "rxe2"]
        .map(|name| Device::open(name).unwrap())
        .into()
}

#[tokio::main(flavor = "current_thread")]
async fn transfers_worker() {
    (transfers::worker::serve(rails(), &format!("{THERE_V4}:7400")).await).unwrap();
}

pub async fn soak(network: &mut Network) {
    network.both(TWO_NICS);
    play_there(network, "transfers_worker", "");
    let (checker, start) = (transfers::Checker::new(rails()).unwrap(), Instant::now());
    let tally = &checker.tally;
    let is_enough = || {
        tally.cancelled.get() >= CANCELS
            && tally.rails_broken.get() >= 3
            && tally.freezes.get() >= 3
    };
    let goes_on = || !is_enough() && start.elapsed() < 10 * PATIENCE;
    let flapping = async {
        while goes_on() {
            for state in ["down", "up"] {
                pause(Duration::from_secs(2)).await;
                network.here(&format!("ip link set joined {state}"));
            }
            tally.rails_broken.update(|count| count + 1);
        }
    };
    let address = format!("{THERE_V4}:7400");
    join(checker.run(&address, Rng::with_seed(1), goes_on), flapping)
        .await
        .0
        .unwrap();
    assert!(is_enough() && tally.verified.get() > 0, "{tally:?}");
    drop(checker);
    network.there(STOP_SERVERS);
    network.there(ONE_NIC);
    // It waits for the node to close the device, which needs this thread.
    tokio::task::spawn_blocking(|| shell(1, ONE_NIC))
        .await
        .unwrap();
}
