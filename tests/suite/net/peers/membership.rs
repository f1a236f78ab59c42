//! Peers that come and go.

use rdma_kit::net::{Error, Refusal, TransferOptions};

use super::*;
use crate::net::rig::{Executor, eventually, free_address, on_each_runtime, on_one_runtime};
use crate::support::peer::{self as process, announce};
use crate::support::programs::output_of;
use crate::support::{MIB, assert_mentions, iwarp, namespace};

roles!(TESTS:
    peers_are_added_and_removed_while_others_carry_on,
    closing_delivers_the_last_messages_and_ends_the_rest,
    a_peer_that_exits_is_lost_at_once_and_its_successor_is_added,
    an_address_is_short_text_and_names_one_listener,
    the_hook_sees_each_peer_once_with_its_own_token,
    the_longest_tokens_arrive_and_longer_ones_are_refused_at_once,
    peers_and_plain_connections_refuse_each_other,
    peers_outlive_their_listener,
    dropped_pools_leave_no_lanes_behind,
    a_wildcard_gives_an_address_that_can_be_dialed,
);
roles!(PEERS: shares_a_pool);

fn peers_are_added_and_removed_while_others_carry_on() {
    on_each_runtime(async || {
        let (hub, workers) = (Node::new().unwrap(), Node::new().unwrap());
        let (pool, target) = (
            filled(&hub, 1, MIB, Rights::READ),
            zeroed(&workers, MIB, Rights::empty()),
        );
        let listener = hub.listen_for_peers(loopback(), &options()).await.unwrap();
        let join = async || {
            let worker = workers
                .add_peer(listener.address(), &options())
                .await
                .unwrap();
            let served = listener.accept().await.unwrap();
            let list = share(&served, &pool, &worker)
                .await
                .prepare_read(&target, whole(MIB))
                .unwrap();
            (worker, served, list)
        };
        let steady = join().await;
        for round in 0..8 {
            let ours = steady.2.start().unwrap();
            let (worker, served, list) = join().await;
            let theirs = list.start().unwrap();
            match round % 2 {
                0 => served.close().await.unwrap(),
                _ => drop(served),
            }
            worker.closed().await.unwrap();
            assert!(matches!(theirs.wait().await, Ok(()) | Err(Error::Closed)));
            assert!(matches!(list.start(), Err(Error::Closed)));
            ours.wait().await.unwrap();
        }
        assert!(contents(&target) == pattern(1, MIB));
        eventually("only one rail and one lane are left", || {
            hub.connections() == 2
        })
        .await;
    });
}

fn closing_delivers_the_last_messages_and_ends_the_rest() {
    on_each_runtime(async || {
        both_ways(async |leaver, stayer| {
            let (source, target) = (
                filled(leaver.node(), 1, PAGE, Rights::empty()),
                zeroed(stayer.node(), PAGE, Rights::WRITE),
            );
            let list = share(&stayer, &target, &leaver)
                .await
                .prepare_write(&source, whole(PAGE))
                .unwrap();
            let never = stayer.expect(NEVER).unwrap();
            list.start_with(TransferOptions::new().notice("landed"))
                .unwrap()
                .wait()
                .await
                .unwrap();
            leaver.send(&pattern(2, 500_000)).await.unwrap();
            leaver.close().await.unwrap();
            assert_eq!(&stayer.receive().await.unwrap().unwrap()[..], b"landed");
            assert!(stayer.receive().await.unwrap().unwrap()[..] == pattern(2, 500_000));
            assert!(stayer.receive().await.unwrap().is_none());
            assert!(matches!(never.wait().await, Err(Error::Closed)));
            assert!(matches!(stayer.pool("none").await, Err(Error::Closed)));
            assert!(matches!(leaver.send(b"late").await, Err(Error::Closed)));
            never.cancel().await.unwrap();
            stayer.close().await.unwrap();
        })
        .await;
    });
}

fn shares_a_pool() {
    Executor::TokioOneThread.run(async {
        let node = Node::new().unwrap();
        let listener = node.listen_for_peers(loopback(), &options()).await.unwrap();
        announce(listener.local_address());
        let peer = listener.accept().await.unwrap();
        peer.share(&filled(&node, 1, MIB, Rights::READ), "weights")
            .unwrap();
        peer.closed().await.unwrap();
    });
}

fn a_peer_that_exits_is_lost_at_once_and_its_successor_is_added() {
    on_one_runtime(async || {
        let node = Node::new().unwrap();
        let target = zeroed(&node, MIB, Rights::empty());
        for _ in 0..2 {
            let mut worker = process::Peer::spawn("shares_a_pool");
            // Neither the silence nor the grace could end it within the test's time.
            let peer = node
                .add_peer(worker.address, &options().peer_timeout(NEVER))
                .await
                .unwrap();
            let list = peer
                .pool("weights")
                .await
                .unwrap()
                .prepare_read(&target, whole(MIB))
                .unwrap();
            complete(&list).await;
            assert!(contents(&target) == pattern(1, MIB));
            let reads = Vec::from_iter((0..500).map(|_| list.start().unwrap()));
            worker.kill();
            assert!(matches!(
                reads[499].wait().await,
                Err(Error::Disconnected(_))
            ));
            target.slice_mut(0..MIB).unwrap().fill(0);
        }
    });
}

fn an_address_is_short_text_and_names_one_listener() {
    on_one_runtime(async || {
        let (node, place) = (Node::new().unwrap(), free_address());
        let old = node
            .listen_for_peers(place, &options())
            .await
            .unwrap()
            .address()
            .to_owned();
        assert!(
            old.len() < 40 && old.starts_with(&place.to_string()),
            "{old}"
        );
        let listener = node.listen_for_peers(place, &options()).await.unwrap();
        assert_mentions(
            node.add_peer(&old, &options()).await.unwrap_err(),
            "earlier listener",
        );
        for address in [
            format!(" {} \r\n", listener.address().to_uppercase()),
            place.to_string(),
        ] {
            let dialed = node.add_peer(address, &options()).await.unwrap();
            assert_go_on(&dialed, &listener.accept().await.unwrap()).await;
        }
        for (address, cause) in [
            ("", "host:port"),
            ("host", "host:port"),
            ("tcp://host:1", "neither"),
        ] {
            assert_mentions(node.add_peer(address, &options()).await.unwrap_err(), cause);
        }
    });
}

fn the_hook_sees_each_peer_once_with_its_own_token() {
    on_one_runtime(async || {
        let (node, seen) = (
            Node::new().unwrap(),
            std::sync::Arc::new(std::sync::Mutex::new(Vec::new())),
        );
        let log = seen.clone();
        let guarded = options().token("hub").accept_if(move |applicant| {
            log.lock().unwrap().push(applicant.token().to_vec());
            (applicant.token() == b"friend")
                .then_some(())
                .ok_or(Refusal::new("not a friend"))
        });
        let listener = node.listen_for_peers(loopback(), &guarded).await.unwrap();
        let refused = node
            .add_peer(listener.address(), &options().token("foe"))
            .await;
        assert_mentions(refused.unwrap_err(), "not a friend");
        let dialed = node
            .add_peer(listener.address(), &options().token("friend"))
            .await
            .unwrap();
        let accepted = listener.accept().await.unwrap();
        assert_eq!(
            (dialed.token(), accepted.token()),
            (&b"hub"[..], &b"friend"[..])
        );
        assert_go_on(&dialed, &accepted).await;
        assert_eq!(*seen.lock().unwrap(), [&b"foe"[..], b"friend"]);
    });
}

fn the_longest_tokens_arrive_and_longer_ones_are_refused_at_once() {
    on_one_runtime(async || {
        let node = Node::new().unwrap();
        let answer = vec![1; if iwarp::is_used() { 159 } else { 959 }];
        let answering = options().token(&answer[..]);
        let listener = node.listen_for_peers(loopback(), &answering).await.unwrap();
        let longest = options().token([2; 959]);
        let dialed = node.add_peer(listener.address(), &longest).await.unwrap();
        let accepted = listener.accept().await.unwrap();
        assert!(dialed.token() == answer && accepted.token() == [2; 959]);
        assert_go_on(&dialed, &accepted).await;

        let longer = options().token([2; 960]);
        let refused = node.add_peer(listener.address(), &longer).await;
        assert_mentions(refused.unwrap_err(), "at most 959 bytes");
        let refused = node.listen_for_peers(loopback(), &longer).await;
        assert_mentions(refused.unwrap_err(), "at most 959 bytes");
    });
}

fn peers_and_plain_connections_refuse_each_other() {
    on_one_runtime(async || {
        let node = Node::new().unwrap();
        let for_peers = node.listen_for_peers(loopback(), &options()).await.unwrap();
        assert_mentions(
            node.connect(for_peers.local_address()).await.unwrap_err(),
            "add_peer",
        );
        let plain = node.listen(loopback()).await.unwrap();
        assert_mentions(
            node.add_peer(plain.local_address(), &options())
                .await
                .unwrap_err(),
            "no peers",
        );
        assert_mentions(
            node.add_peer(for_peers.address(), &options().raw())
                .await
                .unwrap_err(),
            "`raw`",
        );
    });
}

fn peers_outlive_their_listener() {
    on_one_runtime(async || {
        let node = Node::new().unwrap();
        let listener = node.listen_for_peers(loopback(), &options()).await.unwrap();
        let (address, place) = (listener.address().to_owned(), listener.local_address());
        let dialed = node.add_peer(&address, &options()).await.unwrap();
        let accepted = listener.accept().await.unwrap();
        drop(listener);
        assert_mentions(
            node.add_peer(&address, &options()).await.unwrap_err(),
            "not accepting",
        );
        assert_go_on(&dialed, &accepted).await;
        drop(accepted);
        let listener = node.listen_for_peers(place, &options()).await.unwrap();
        let _dialed = node.add_peer(listener.address(), &options()).await.unwrap();
        let accepted = listener.accept().await.unwrap();
        drop(listener);
        accepted.close().await.unwrap();
        node.listen_for_peers(place, &options()).await.unwrap();
    });
}

fn dropped_pools_leave_no_lanes_behind() {
    on_one_runtime(async || {
        both_ways(async |reader, owner| {
            let remote = share(
                &owner,
                &filled(owner.node(), 1, PAGE, Rights::READ),
                &reader,
            )
            .await;
            for _ in 0..20 {
                let target = zeroed(reader.node(), PAGE, Rights::empty());
                complete(&remote.prepare_read(&target, whole(PAGE)).unwrap()).await;
            }
            eventually("only the rail is left", || {
                reader.node().connections() + owner.node().connections() == 2
            })
            .await;
        })
        .await;
    });
}

fn a_wildcard_gives_an_address_that_can_be_dialed() {
    namespace::enter();
    namespace::add_address("10.9.8.7/32");
    output_of(
        std::process::Command::new("ip").args("route add default dev lo src 10.9.8.7".split(' ')),
    );
    on_one_runtime(async || {
        let node = Node::new().unwrap();
        let listener = node
            .listen_for_peers("0.0.0.0:0", &options())
            .await
            .unwrap();
        assert!(
            listener.address().starts_with("10.9.8.7:"),
            "{}",
            listener.address()
        );
        let dialed = node.add_peer(listener.address(), &options()).await.unwrap();
        assert_go_on(&dialed, &listener.accept().await.unwrap()).await;
    });
}
