//! Names, proxies, restarts and limits, as a real cluster has them.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rdma_kit::rpc::{CallError, Cause, Client, Endpoint, Session};

use super::{ECHO, Local, client, poll_once, remote, run, run_until, server};
use crate::net::rig::free_address;
use crate::support::relay::Relay;
use crate::support::{assert_mentions, loopback, namespace, pattern};

/// Longer than a tick of the kernel's coarse clock.
const TICK: Duration = Duration::from_millis(30);

fn drive_for(endpoints: &[&Endpoint], time: Duration) {
    let start = Instant::now();
    run_until(endpoints, || start.elapsed() > time);
}

#[track_caller]
fn assert_echoes(endpoints: &[&Endpoint], session: &Session) {
    assert_eq!(
        &run(endpoints, session.call(ECHO, "hello")).unwrap()[..],
        b"hello"
    );
}

fn a_name_may_appear_late_and_move_when_its_server_restarts() {
    namespace::enter();
    let (first, client) = (
        server().listen("127.0.0.2:7471").unwrap(),
        client().build().unwrap(),
    );
    let mut connecting = client.connect_by_name("store:7471").reconnecting();
    assert!(poll_once(&mut connecting).is_pending());
    drive_for(&[&first, &client], Duration::from_millis(200));
    namespace::set_hosts("127.0.0.2 store");
    let session = run(&[&first, &client], connecting).unwrap();
    assert_echoes(&[&first, &client], &session);

    drop(first);
    let second = server().listen("127.0.0.3:7471").unwrap();
    namespace::set_hosts("127.0.0.3 store");
    std::thread::sleep(TICK);
    assert_echoes(&[&second, &client], &session);
    assert_eq!(session.peer_address(), second.local_address().unwrap());

    let absent = client.connect_by_name("absent:7471").timeout(10 * TICK);
    assert_mentions(
        run(&[&client], absent).unwrap_err(),
        "cannot resolve `absent:7471`",
    );
}

fn every_form_of_address_reaches_a_server() {
    namespace::enter();
    namespace::add_address("fe80::1/64");
    namespace::set_hosts("127.0.0.9 mixed\n::1 mixed");
    let client = client().build().unwrap();
    for (listen, names) in [
        (
            "0.0.0.0:1001",
            &[
                "127.0.0.1:1001",
                " LocalHost:1001\n",
                "[::ffff:127.0.0.1]:1001",
            ][..],
        ),
        (
            "[::]:1002",
            &[
                "[::1]:1002",
                "127.0.0.1:1002",
                "[fe80::1%lo]:1002",
                "[fe80::1%1]:1002",
            ],
        ),
        ("[::1]:1003", &["mixed:1003"]),
        ("127.0.0.9:1004", &["mixed:1004"]),
    ] {
        let server = server().listen(listen).unwrap();
        for name in names {
            let session = run(&[&server, &client], client.connect_by_name(name));
            assert_echoes(&[&server, &client], &session.expect(name));
        }
    }
    assert_mentions(
        run(&[&client], client.connect_by_name("::1")).unwrap_err(),
        "in brackets",
    );
}

fn a_client_gives_up_on_a_resolver_that_hangs() {
    struct Hanging(mpsc::Receiver<()>);
    impl ToSocketAddrs for Hanging {
        type Iter = std::option::IntoIter<SocketAddr>;
        fn to_socket_addrs(&self) -> std::io::Result<Self::Iter> {
            _ = self.0.recv();
            Ok(None.into_iter())
        }
    }
    let (_release, released) = mpsc::channel();
    let failed = run(&[], Client::connect(Hanging(released))).unwrap_err();
    assert_mentions(failed, "cannot resolve the peer's address: timed out");
}

fn a_session_waits_for_the_server_behind_a_proxy_and_is_not_cut_as_idle() {
    let backend = free_address();
    let relay = Relay::new(loopback(), backend, Duration::from_secs(3));
    let client = client().build().unwrap();
    let mut connecting = client.connect(relay.address);
    assert!(poll_once(&mut connecting).is_pending());
    run_until(&[&client], || relay.turned_away() >= 2);
    let server = server().listen(backend).unwrap();
    let session = run(&[&server, &client], connecting).unwrap();
    drive_for(&[&server, &client], Duration::from_secs(4));
    assert_echoes(&[&server, &client], &session);
    assert_eq!(relay.cut(), 0);
}

fn calls_on_a_session_whose_server_has_gone_unnoticed_are_not_sent() {
    // More than a full batch, than there are slots, and than fits in a message.
    for (count, length) in [(1, 8), (200, 8), (3, 50_000)] {
        let Local {
            server,
            client,
            session,
        } = Local::new(server(), client());
        assert_echoes(&[&server, &client], &session);
        drop(server);
        std::thread::sleep(TICK);
        let calls = (0..count).map(|_| session.call(ECHO, vec![1; length]));
        let outcomes = run(&[&client], join_all(calls));
        let unsent =
            |it: &&Result<_, _>| matches!(it, Err(CallError::NotSent(Cause::Disconnected(_))));
        assert_eq!(
            outcomes.iter().filter(unsent).count(),
            count,
            "{outcomes:?}"
        );
    }
}

fn a_reconnecting_session_takes_such_calls_to_the_restarted_server() {
    let (mut current, client) = (
        server().listen(loopback()).unwrap(),
        client().build().unwrap(),
    );
    let address = current.local_address().unwrap();
    let session = run(&[&current, &client], client.connect(address).reconnecting()).unwrap();
    for _ in 0..3 {
        drop(current);
        current = server().listen(address).unwrap();
        std::thread::sleep(TICK);
        let request = |seed: u64| pattern(seed, 1 << (seed % 15));
        let calls = (0..200).map(|seed| session.call(ECHO, request(seed)));
        for (reply, seed) in run(&[&current, &client], join_all(calls))
            .into_iter()
            .zip(0..)
        {
            assert!(reply.unwrap()[..] == request(seed));
        }
        assert_eq!(current.statistics().requests_received, 200);
    }
}

fn a_call_that_finds_no_credit_at_a_frozen_server_times_out_as_not_sent() {
    let (peer, endpoint, session) = remote(client());
    peer.freeze();
    let errors = [(); 6].map(|()| {
        let call = session.call(ECHO, ()).timeout(10 * TICK);
        endpoint.block_on(call).unwrap().unwrap_err()
    });
    assert_eq!(errors[0], CallError::OutcomeUnknown(Cause::TimedOut));
    assert_eq!(errors[5], CallError::NotSent(Cause::TimedOut));
    peer.thaw();
    assert_echoes(&[&endpoint], &session);
}

fn a_client_that_was_paused_learns_why_it_was_dropped() {
    let local = Local::new(server().peer_timeout(10 * TICK), client());
    local.assert_echoes();
    run_until(&[&local.server], || local.server.statistics().sessions == 0);
    let error = local.call(ECHO, ()).unwrap_err();
    assert!(error.is_safe_to_retry(), "{error}");
    assert_mentions(
        error,
        "the other side reports: the peer was silent for 300ms",
    );
}

fn a_server_that_is_short_of_descriptors_serves_a_client_or_tells_it_the_limit() {
    let (mut served, mut refused) = (0, 0);
    for spare in 0..8 {
        let (peer, endpoint, first) = remote(client());
        assert_echoes(&[&endpoint], &first);
        peer.limit_descriptors(spare);
        match run(&[&endpoint], endpoint.connect(peer.address)) {
            Ok(session) => {
                assert_echoes(&[&endpoint], &session);
                served += 1;
            }
            Err(error) => {
                assert_mentions(error, "ulimit -n");
                refused += 1;
            }
        }
        assert_echoes(&[&endpoint], &first);
    }
    assert!(
        served > 0 && refused > 0,
        "{served} served, {refused} refused"
    );
}

roles!(TESTS:
    a_name_may_appear_late_and_move_when_its_server_restarts,
    every_form_of_address_reaches_a_server,
    a_client_gives_up_on_a_resolver_that_hangs,
    a_session_waits_for_the_server_behind_a_proxy_and_is_not_cut_as_idle,
    calls_on_a_session_whose_server_has_gone_unnoticed_are_not_sent,
    a_reconnecting_session_takes_such_calls_to_the_restarted_server,
    a_call_that_finds_no_credit_at_a_frozen_server_times_out_as_not_sent,
    a_client_that_was_paused_learns_why_it_was_dropped,
    a_server_that_is_short_of_descriptors_serves_a_client_or_tells_it_the_limit,
);
