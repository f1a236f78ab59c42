//! The TCP handshake, and a peer in another process.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rdma_kit::{
    Dialer, Error, Link, LinkState, Listener, QueuePair, RemoteRegion, Rights, Status, Work,
};

use super::Side;
use crate::net::rig::free_address;
use crate::support::harness::skip;
use crate::support::peer::{Peer, announce};
use crate::support::{PATIENCE, assert_mentions, loopback, pattern};

const EXPOSED_BYTES: usize = 300_000;

roles!(PEERS: passive_target);

/// Grants one buffer, and then never touches the device again.
fn passive_target() {
    let mut listener = Listener::bind(loopback()).unwrap();
    announce(listener.local_address());
    let mut side = Side::new(&QueuePair::builder());
    let mut link = listener
        .accept(PATIENCE)
        .unwrap()
        .accept(&mut side.queue_pair, b"")
        .unwrap();
    link.wait_until_ready(PATIENCE).unwrap();
    let grant = side
        .queue_pair
        .grant(side.holding(&pattern(1, EXPOSED_BYTES)), Rights::READ_WRITE)
        .unwrap();
    let words = [grant.remote().address, grant.remote().key.into()].map(u64::to_le_bytes);
    side.queue_pair
        .post(Work::send_inline(words.as_flattened()))
        .unwrap();
    std::thread::sleep(4 * PATIENCE);
}

fn dial_passive_target() -> (Peer, Side, Link, RemoteRegion) {
    let peer = Peer::spawn("passive_target");
    let mut side = Side::new(&QueuePair::builder().ack_timeout(Duration::from_millis(100)));
    side.expect_message(16);
    let link = Dialer::new(peer.address, b"", PATIENCE)
        .unwrap()
        .connect(&mut side.queue_pair)
        .unwrap();
    let message = side.next().into_buffer().unwrap();
    let [address, key] = [0, 1].map(|index| u64::from_le_bytes(message.as_chunks().0[index]));
    (
        peer,
        side,
        link,
        RemoteRegion {
            address,
            length: EXPOSED_BYTES as u64,
            key: key as u32,
        },
    )
}

fn greet_each_other(mut listener: Listener, address: String) {
    let dialing = std::thread::spawn(move || {
        let mut side = Side::new(&QueuePair::builder());
        side.expect_message(8);
        let link = Dialer::new(address, b"who?", PATIENCE)
            .unwrap()
            .connect(&mut side.queue_pair)
            .unwrap();
        assert_eq!(link.peer_data(), b"me");
        assert_eq!(side.next().into_buffer().unwrap()[..], *b"hello");
    });
    let mut side = Side::new(&QueuePair::builder());
    let incoming = listener.accept(PATIENCE).unwrap();
    assert_eq!(incoming.peer_data(), b"who?");
    let mut link = incoming.accept(&mut side.queue_pair, b"me").unwrap();
    link.wait_until_ready(PATIENCE).unwrap();
    side.queue_pair.post(Work::send_inline(b"hello")).unwrap();
    dialing.join().unwrap();
}

fn dial(address: std::net::SocketAddr, timeout: Duration) -> Result<Link, Error> {
    Dialer::new(address, b"", timeout)?.connect(&mut Side::new(&QueuePair::builder()).queue_pair)
}

fn a_host_name_connects_and_both_sides_get_each_others_data() {
    super::require_inline();
    let listener = Listener::bind(loopback()).unwrap();
    let address = format!("localhost:{}", listener.local_address().port());
    greet_each_other(listener, address);
}

fn ipv6_connects() {
    super::require_inline();
    let Ok(listener) = Listener::bind("[::1]:0") else {
        skip("this host has no IPv6 loopback")
    };
    let address = listener.local_address().to_string();
    greet_each_other(listener, address);
}

fn silent_and_http_clients_delay_nobody() {
    super::require_inline();
    let listener = Listener::bind(loopback()).unwrap();
    let address = listener.local_address();
    let _silent = TcpStream::connect(address).unwrap();
    let mut browser = TcpStream::connect(address).unwrap();
    browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    greet_each_other(listener, address.to_string());
    browser.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(browser.read(&mut [0]).unwrap(), 0);
}

fn a_retrying_dialer_waits_for_a_late_listener_and_reports_an_absent_one() {
    let address = free_address();
    let dial = move |timeout| {
        let dialer = Dialer::new(address, b"", timeout).unwrap().retrying();
        dialer.connect(&mut Side::new(&QueuePair::builder()).queue_pair)
    };
    assert_mentions(dial(Duration::from_millis(200)).unwrap_err(), "refused");

    let dialing = std::thread::spawn(move || dial(PATIENCE));
    std::thread::sleep(Duration::from_millis(200));
    let incoming = Listener::bind(address).unwrap().accept(PATIENCE).unwrap();
    let mut side = Side::new(&QueuePair::builder());
    let _link = incoming.accept(&mut side.queue_pair, b"late").unwrap();
    assert_eq!(dialing.join().unwrap().unwrap().peer_data(), b"late");
}

fn a_rejection_carries_its_reason() {
    let mut listener = Listener::bind(loopback()).unwrap();
    let address = listener.local_address();
    let rejecting = std::thread::spawn(move || {
        listener
            .accept(PATIENCE)
            .unwrap()
            .reject("closed for lunch")
    });
    assert!(
        matches!(dial(address, PATIENCE), Err(Error::Rejected { reason, .. }) if reason == "closed for lunch")
    );
    rejecting.join().unwrap();
}

fn a_mute_a_foreign_and_an_absent_server_each_give_their_own_error() {
    let server = TcpListener::bind(loopback()).unwrap();
    let address = server.local_addr().unwrap();
    assert!(matches!(
        dial(address, Duration::from_millis(200)),
        Err(Error::TimedOut(_))
    ));
    let answering = std::thread::spawn(move || {
        let (mut client, _) = server
            .accept()
            .and_then(|_timed_out| server.accept())
            .unwrap();
        client.write_all(b"SSH-2.0\r\n").unwrap();
        client
    });
    assert_mentions(
        dial(address, PATIENCE).unwrap_err(),
        "does not speak the rdma-kit handshake",
    );
    answering.join().unwrap();
    assert_mentions(
        dial(address, PATIENCE).unwrap_err(),
        &format!("cannot connect to {address}"),
    );
}

fn a_sleeping_process_serves_reads_and_writes() {
    super::require_inline();
    let (_peer, mut side, _link, region) = dial_passive_target();
    let read = side
        .run(Work::read(side.empty(EXPOSED_BYTES), region))
        .into_buffer()
        .unwrap();
    assert!(read[..] == pattern(1, EXPOSED_BYTES));
    assert_eq!(
        side.run(Work::write(
            side.holding(&pattern(2, EXPOSED_BYTES)),
            region
        ))
        .result,
        Ok(())
    );
    assert!(
        side.run(Work::read(read, region)).into_buffer().unwrap()[..] == pattern(2, EXPOSED_BYTES)
    );
}

fn a_killed_peer_closes_the_link_and_fails_the_next_request() {
    super::require_inline();
    let (mut peer, mut side, mut link, region) = dial_passive_target();
    assert_eq!(link.check(), LinkState::Ready);
    peer.kill();
    let failed = side.run(Work::read(side.empty(EXPOSED_BYTES), region));
    assert_eq!(
        (failed.result, failed.into_buffer().unwrap().len()),
        (Err(Status::RetryExceeded), 0)
    );
    assert_eq!(link.check(), LinkState::Closed);
}

roles!(TESTS:
    a_host_name_connects_and_both_sides_get_each_others_data,
    ipv6_connects,
    silent_and_http_clients_delay_nobody,
    a_retrying_dialer_waits_for_a_late_listener_and_reports_an_absent_one,
    a_rejection_carries_its_reason,
    a_mute_a_foreign_and_an_absent_server_each_give_their_own_error,
    a_sleeping_process_serves_reads_and_writes,
    a_killed_peer_closes_the_link_and_fails_the_next_request,
);
