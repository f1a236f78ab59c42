//! Transfers over several devices, some of which are slow, far or dead.

use rdma_kit::net::{Error, PageList};
use rdma_kit::soft::Faults;
use rdma_kit::{Device, EventKind};

use super::*;
use crate::net::rig::{
    MOMENT, eventually, on_each_runtime, on_one_runtime, pause, require_soft0, within,
};
use crate::siblings::{folder_with, playing, set_state};
use crate::support::programs::output_of;
use crate::support::{MIB, PATIENCE, assert_mentions};

roles!(TESTS:
    every_rail_takes_a_part_and_the_pool_is_registered_on_each,
    a_slow_rail_gets_less,
    when_a_rail_dies_on_either_side_its_pages_go_over_the_others,
    a_rail_that_only_falls_silent_is_found_out,
    messages_arrive_once_while_rails_die,
    a_port_that_goes_down_is_noticed_even_if_another_reads_its_event,
    a_rail_that_is_down_at_first_joins_later,
    with_no_rail_left_the_peer_is_lost,
    a_pool_keeps_to_the_rails_near_it,
);
roles!(PEERS: moves_on_siblings);

const BYTES: usize = MIB;

/// Each opening of a device is a rail of its own.
fn node_with(rails: usize) -> (Node, Vec<Device>) {
    let devices = Vec::from_iter((0..rails).map(|_| Device::open_default().unwrap()));
    (
        Node::builder().rails(devices.clone()).build().unwrap(),
        devices,
    )
}

fn faults_of(device: &Device) -> Faults {
    Faults::of(device.as_raw()).unwrap()
}

fn up(peer: &Peer) -> usize {
    peer.rails().iter().filter(|rail| rail.is_up).count()
}

fn moved(peer: &Peer) -> Vec<u64> {
    Vec::from_iter(peer.rails().iter().map(|rail| rail.moved))
}

/// Moves `list` until `rail` has carried some of it.
async fn until_used(peer: &Peer, list: &PageList, rail: usize) {
    let before = moved(peer)[rail];
    for _ in 0..2000 {
        complete(list).await;
        if moved(peer)[rail] > before {
            return;
        }
        pause(Duration::from_millis(2)).await;
    }
    panic!("rail {rail} is never used: {:?}", peer.rails());
}

struct Rig {
    mover: Peer,
    owner: Peer,
    /// The mover's and the owner's.
    devices: [Vec<Device>; 2],
    target: SharedPool,
    list: PageList,
}

async fn rig(is_read: bool, mover_dials: bool, options: &Options) -> Rig {
    let ((here, ours), (there, theirs)) = (node_with(2), node_with(2));
    let (mover, owner) = match mover_dials {
        true => pair_on(&here, &there, options).await,
        false => {
            let (dialer, listener) = pair_on(&there, &here, options).await;
            (listener, dialer)
        }
    };
    let (local, far) = (
        filled(&here, 1, BYTES, Rights::empty()),
        filled(&there, 1, BYTES, Rights::READ_WRITE),
    );
    let remote = share(&owner, &far, &mover).await;
    let (list, target) = match is_read {
        true => (remote.prepare_read(&local, whole(BYTES)).unwrap(), local),
        false => (remote.prepare_write(&local, whole(BYTES)).unwrap(), far),
    };
    eventually("both rails are up", || up(&mover) == 2 && up(&owner) == 2).await;
    for rail in [0, 1] {
        until_used(&mover, &list, rail).await;
    }
    target.copy_in(0, &vec![0; BYTES]).unwrap();
    Rig {
        mover,
        owner,
        devices: [ours, theirs],
        target,
        list,
    }
}

fn every_rail_takes_a_part_and_the_pool_is_registered_on_each() {
    on_one_runtime(async || {
        for (here, there) in [(3, 3), (1, 3), (2, 1)] {
            let ((node, _), (other, _)) = (node_with(here), node_with(there));
            let before = rdma_kit::registered_bytes();
            let source = filled(&node, 1, BYTES / 2, Rights::empty());
            assert!(rdma_kit::registered_bytes() <= before + here * BYTES / 2);
            let (mover, owner) = pair_on(&node, &other, &options()).await;
            let target = zeroed(&other, BYTES, Rights::WRITE);
            let halves = [0, BYTES / 2].map(|start| Page::new(0, start as u64, BYTES / 2));
            let list = share(&owner, &target, &mover)
                .await
                .prepare_write(&source, halves)
                .unwrap();
            eventually("all rails are up", || up(&mover) == here.max(there)).await;
            for rail in 0..here.max(there) {
                until_used(&mover, &list, rail).await;
            }
            assert!(contents(&target) == pattern(1, BYTES / 2).repeat(2));
            assert_eq!(moved(&mover).iter().sum::<u64>() % BYTES as u64, 0);
            mover.close().await.unwrap();
        }
    });
}

fn a_slow_rail_gets_less() {
    require_soft0();
    on_one_runtime(async || {
        let rig = rig(false, true, &options()).await;
        let (slow, before) = (faults_of(&rig.devices[0][1]), moved(&rig.mover));
        let transfers = Vec::from_iter((0..200).map(|_| rig.list.start().unwrap()));
        // It works for a fiftieth of the time.
        let mut all = std::pin::pin!(futures_util::future::try_join_all(
            transfers.iter().map(|it| it.wait())
        ));
        loop {
            slow.hold_transfers(true);
            let outcome = within(MOMENT, all.as_mut()).await;
            slow.hold_transfers(false);
            if outcome.transpose().unwrap().is_some() {
                break;
            }
            pause(MOMENT / 50).await;
        }
        let [fast, slow] = [0, 1].map(|rail| moved(&rig.mover)[rail] - before[rail]);
        assert!(fast > 3 * slow, "{fast} against {slow}");
    });
}

fn when_a_rail_dies_on_either_side_its_pages_go_over_the_others() {
    require_soft0();
    on_one_runtime(async || {
        // The first rail also carries the records.
        for case in 0..16 {
            let (is_read, side, rail, is_fatal) =
                (case & 1 > 0, case >> 1 & 1, case >> 2 & 1, case & 8 > 0);
            let rig = rig(is_read, case % 3 == 0, &options()).await;
            let device = faults_of(&rig.devices[side][rail]);
            device.hold_transfers(true);
            let (before, expected) = (moved(&rig.mover), rig.owner.expect(NEVER).unwrap());
            let options = rdma_kit::net::TransferOptions::new().notice("once");
            let transfers = [
                rig.list
                    .start_with(options.expected_as(expected.id()))
                    .unwrap(),
                rig.list.start().unwrap(),
            ];
            pause(MOMENT / 10).await;
            match is_fatal {
                true => device.fail_device(),
                false => device.set_port_up(false),
            }
            for transfer in transfers.iter().chain([&expected]) {
                transfer.wait().await.unwrap();
                assert_eq!(transfer.moved(), BYTES as u64);
            }
            assert!(contents(&rig.target) == pattern(1, BYTES), "case {case}");
            assert_eq!(
                moved(&rig.mover).iter().sum::<u64>() - before.iter().sum::<u64>(),
                2 * BYTES as u64
            );
            assert_eq!(&rig.owner.receive().await.unwrap().unwrap()[..], b"once");

            device.hold_transfers(false);
            device.set_port_up(true);
            eventually("the rail is back", || up(&rig.mover) == 2).await;
            until_used(&rig.mover, &rig.list, rail).await;
            assert_go_on(&rig.mover, &rig.owner).await;
        }
    });
}

fn a_rail_that_only_falls_silent_is_found_out() {
    require_soft0();
    on_one_runtime(async || {
        let rig = rig(false, true, &options().peer_timeout(Duration::from_secs(1))).await;
        faults_of(&rig.devices[1][0]).hold_transfers(true);
        rig.mover.send(b"through").await.unwrap();
        for _ in 0..4 {
            complete(&rig.list).await;
        }
        assert_eq!(&rig.owner.receive().await.unwrap().unwrap()[..], b"through");
        // What was stuck on the rail must not come after all.
        rig.target.copy_in(0, &vec![0; BYTES]).unwrap();
        faults_of(&rig.devices[1][0]).hold_transfers(false);
        eventually("the rail is back", || up(&rig.mover) == 2).await;
        assert_go_on(&rig.mover, &rig.owner).await;
        assert!(contents(&rig.target) == vec![0; BYTES]);
    });
}

fn messages_arrive_once_while_rails_die() {
    require_soft0();
    on_each_runtime(async || {
        let rig = rig(false, true, &options()).await;
        for round in 0..6 {
            let device = faults_of(&rig.devices[round / 2 % 2][round % 2]);
            for number in 0..100 {
                rig.mover.send(&pattern(number, 3000)).await.unwrap();
                if number == 50 {
                    device.set_port_up(false);
                }
            }
            for number in 0..100 {
                assert!(rig.owner.receive().await.unwrap().unwrap()[..] == pattern(number, 3000));
            }
            eventually("the rail is down", || up(&rig.mover) == 1).await;
            device.set_port_up(true);
            eventually("the rail is back", || {
                up(&rig.mover) == 2 && up(&rig.owner) == 2
            })
            .await;
        }
    });
}

fn a_port_that_goes_down_is_noticed_even_if_another_reads_its_event() {
    require_soft0();
    // On one thread, the test reads the event before the node can.
    on_one_runtime(async || {
        let rig = rig(false, true, &options().peer_timeout(NEVER)).await;
        let device = &rig.devices[0][1];
        faults_of(device).set_port_up(false);
        while device.next_event(PATIENCE).unwrap().unwrap().kind != EventKind::PortDown {}
        eventually("the rail is down", || up(&rig.mover) == 1).await;
    });
}

fn a_rail_that_is_down_at_first_joins_later() {
    require_soft0();
    on_one_runtime(async || {
        for side in [0, 1] {
            let nodes = [node_with(2), node_with(2)];
            faults_of(&nodes[side].1[0]).set_port_up(false);
            let (dialer, listener) = pair_on(&nodes[0].0, &nodes[1].0, &options()).await;
            assert_go_on(&dialer, &listener).await;
            assert_eq!(up(&dialer), 1);
            faults_of(&nodes[side].1[0]).set_port_up(true);
            eventually("both rails are up", || {
                up(&dialer) == 2 && up(&listener) == 2
            })
            .await;
            for peer in [&dialer, &listener] {
                assert!(!peer.rails()[0].device.is(&peer.rails()[1].device));
            }
        }
    });
}

fn with_no_rail_left_the_peer_is_lost() {
    require_soft0();
    on_one_runtime(async || {
        let rig = rig(
            true,
            true,
            &options().peer_timeout(Duration::from_millis(500)),
        )
        .await;
        for device in &rig.devices[0] {
            faults_of(device).set_port_up(false);
        }
        let error = rig.list.start().unwrap().wait().await.unwrap_err();
        assert!(matches!(error, Error::Disconnected(_)), "{error}");
        assert_mentions(rig.owner.closed().await.unwrap_err(), "lost");
        assert!(rig.target.slice(0..BYTES).is_ok());
    });
}

fn a_pool_keeps_to_the_rails_near_it() {
    let folder = folder_with(&[
        ("soft0/device/numa_node", "0"),
        ("soft1/device/numa_node", "1"),
    ]);
    output_of(&mut playing("moves_on_siblings", &folder));
}

fn moves_on_siblings() {
    on_one_runtime(async || {
        let node = || {
            Node::builder()
                .rails(["soft0", "soft1"].map(|name| Device::open(name).unwrap()))
                .build()
                .unwrap()
        };
        let (mover, owner) = pair_on(&node(), &node(), &options()).await;
        eventually("both rails are up", || up(&mover) == 2 && up(&owner) == 2).await;
        let source = SharedPool::builder()
            .regions(1, BYTES)
            .numa_node(1)
            .build(mover.node())
            .unwrap();
        let target = zeroed(owner.node(), BYTES, Rights::WRITE);
        let list = share(&owner, &target, &mover)
            .await
            .prepare_write(&source, whole(BYTES))
            .unwrap();
        for _ in 0..10 {
            complete(&list).await;
        }
        assert_eq!(moved(&mover), [0, 10 * BYTES as u64]);

        set_state("soft1", "failed");
        until_used(&mover, &list, 0).await;
        set_state("soft1", "up");
        until_used(&mover, &list, 1).await;
    });
}
