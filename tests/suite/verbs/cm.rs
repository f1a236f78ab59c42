//! Connecting through rdma_cm.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use rdma_kit::cm::{self, Connection, Dialer, Listener};
use rdma_kit::{Device, Error, GidKind, LinkState, QueuePair, Rights, Status, Work};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Side;
use crate::support::harness::{check_for_leaks, pass_with_leaks, skip};
use crate::support::peer::{Peer, announce};
use crate::support::{PATIENCE, assert_mentions, pattern};

roles!(PEERS: cm_server_that_sleeps);

/// The device's own address, so that no packet leaves this host.
fn own_address(wanted: fn(&IpAddr) -> bool) -> SocketAddr {
    let device = Device::open_default().unwrap();
    if device.name() == "soft0" {
        skip("rdma_cm runs in the kernel, which does not know soft0");
    }
    let table = device.gids().unwrap().into_iter();
    let routable = table
        .filter(|entry| entry.kind == GidKind::RoceV2)
        .map(|entry| Ipv6Addr::from(entry.gid.0))
        .filter(|ip| !ip.is_unicast_link_local());
    let Some(ip) = routable.map(|ip| ip.to_canonical()).find(wanted) else {
        skip("the device has no RoCE v2 address of this family")
    };
    SocketAddr::new(ip, 0)
}

/// librdmacm keeps the devices open for good, so leaks are counted from after its first use.
fn with_listener_on(address: SocketAddr, test: fn(Listener)) {
    drop(Listener::bind(address).unwrap());
    check_for_leaks(|| test(Listener::bind(address).unwrap()));
    pass_with_leaks();
}

fn with_listener(test: fn(Listener)) {
    with_listener_on(own_address(IpAddr::is_ipv4), test);
}

fn side() -> Side {
    Side::new(&QueuePair::builder())
}

/// Takes `step` each time that a descriptor is readable, and at no other time but the first.
fn drive<S, T>(subject: &mut S, mut step: impl FnMut(&mut S) -> Option<T>) -> T
where
    S: AsFd,
{
    for _ in 0..100 {
        if let Some(outcome) = step(subject) {
            return outcome;
        }
        let limit = Timespec::try_from(PATIENCE).unwrap();
        assert_eq!(
            poll(&mut [PollFd::new(subject, PollFlags::IN)], Some(&limit)),
            Ok(1)
        );
    }
    panic!("the descriptor stays readable with no progress");
}

/// A dialer whose request is on its way.
fn request(address: impl std::net::ToSocketAddrs, client: &mut Side, data: &[u8]) -> Dialer {
    let mut dialer = Dialer::new(address, data, PATIENCE).unwrap();
    drive(&mut dialer, |dialer| {
        dialer.try_resolve().unwrap().then_some(())
    });
    assert!(
        dialer
            .try_connect(&mut client.queue_pair)
            .unwrap()
            .is_none()
    );
    dialer
}

/// The client's end and the server's.
fn connect(listener: &mut Listener) -> [(Side, Connection); 2] {
    let (mut client, mut server) = (side(), side());
    let dialer = request(listener.local_address(), &mut client, b"");
    let mut accepted = listener
        .accept(PATIENCE)
        .unwrap()
        .accept(&mut server.queue_pair, b"")
        .unwrap();
    let dialed = dialer.connect(&mut client.queue_pair).unwrap();
    accepted.wait_until_ready(PATIENCE).unwrap();
    [(client, dialed), (server, accepted)]
}

fn read_and_write_both_ways(mut listener: Listener) {
    let [(mut client, _dialed), (mut server, _accepted)] = connect(&mut listener);
    drop(listener);
    for seed in 0..2 {
        let bytes = pattern(seed, 65_536);
        let grant = server.grant_to(
            &mut client,
            server.holding(&[0; 65_536]),
            Rights::READ | Rights::WRITE,
        );
        assert_eq!(
            client
                .run(Work::write(client.holding(&bytes), grant.remote()))
                .result,
            Ok(())
        );
        assert_eq!(
            client
                .run(Work::read(client.empty(65_536), grant.remote()))
                .into_buffer()
                .unwrap()[..],
            bytes
        );
        std::mem::swap(&mut client, &mut server);
    }
}

fn both_ends_send_read_and_write_after_the_listener_is_gone() {
    with_listener(read_and_write_both_ways);
}

fn ipv6_connects() {
    with_listener_on(own_address(IpAddr::is_ipv6), read_and_write_both_ways);
}

fn descriptors_alone_drive_a_connection_with_the_most_private_data() {
    with_listener(|mut listener| {
        let (question, answer) = (
            pattern(1, cm::MAX_REQUEST_DATA),
            pattern(2, cm::MAX_ACCEPT_DATA),
        );
        let (mut client, mut server) = (side(), side());
        assert!(listener.try_accept().unwrap().is_none());
        let mut dialer = request(listener.local_address(), &mut client, &question);
        let incoming = drive(&mut listener, |listener| listener.try_accept().unwrap());
        assert_eq!(incoming.peer_data(), question);
        assert_eq!(incoming.peer_address().ip(), listener.local_address().ip());
        assert!(incoming.arrived_on(server.domain.device()));
        for device in [incoming.open_device(), dialer.open_device()] {
            assert_eq!(
                device.unwrap().to_string(),
                server.domain.device().to_string()
            );
        }

        let mut accepted = incoming.accept(&mut server.queue_pair, &answer).unwrap();
        assert_eq!(accepted.check(), LinkState::Connecting);
        let dialed = drive(&mut dialer, |dialer| {
            dialer.try_connect(&mut client.queue_pair).unwrap()
        });
        assert_eq!(
            (dialed.peer_data(), dialed.peer_address()),
            (&answer[..], listener.local_address())
        );
        drive(&mut accepted, |accepted| {
            (accepted.check() == LinkState::Ready).then_some(())
        });
        drop(dialed);
        drive(&mut accepted, |accepted| {
            (accepted.check() == LinkState::Closed).then_some(())
        });
        assert_mentions(
            dialer.try_connect(&mut client.queue_pair).unwrap_err(),
            "has ended",
        );
    });
}

fn a_rejection_carries_its_data_and_a_dropped_request_none() {
    with_listener(|mut listener| {
        let mut client = side();
        for reason in [Some(pattern(1, cm::MAX_REJECT_DATA)), None] {
            let dialer = request(listener.local_address(), &mut client, b"");
            let incoming = listener.accept(PATIENCE).unwrap();
            match &reason {
                Some(reason) => incoming.reject(reason).unwrap(),
                None => drop(incoming),
            }
            match dialer.connect(&mut client.queue_pair) {
                Err(Error::CmRejected { data, .. }) => {
                    assert_eq!(data, reason.unwrap_or(vec![0; cm::MAX_REJECT_DATA]))
                }
                other => panic!("{other:?}"),
            }
        }
    });
}

fn too_much_private_data_is_refused_and_the_peer_is_not_left_waiting() {
    with_listener(|mut listener| {
        let (address, mut client) = (listener.local_address(), side());
        assert_mentions(
            Dialer::new(address, &[1; 57], PATIENCE).unwrap_err(),
            "up to 56 bytes",
        );
        type Refusal = fn(cm::Request) -> Error;
        let refusals: [(Refusal, _); 2] = [
            (
                |incoming| {
                    incoming
                        .accept(&mut side().queue_pair, &[1; 197])
                        .unwrap_err()
                },
                "up to 196 bytes",
            ),
            (
                |incoming| incoming.reject(&[1; 149]).unwrap_err(),
                "up to 148 bytes",
            ),
        ];
        for (refuse, limit) in refusals {
            let dialer = request(address, &mut client, b"");
            assert_mentions(refuse(listener.accept(PATIENCE).unwrap()), limit);
            assert!(matches!(
                dialer.connect(&mut client.queue_pair),
                Err(Error::CmRejected { .. })
            ));
        }
    });
}

fn a_mute_and_an_absent_listener_each_give_their_own_error() {
    with_listener(|mut listener| {
        let (address, moment) = (listener.local_address(), Duration::from_millis(300));
        assert!(matches!(listener.accept(moment), Err(Error::TimedOut(_))));
        assert_eq!(
            io::Error::from(Listener::bind(address).unwrap_err()).kind(),
            ErrorKind::AddrInUse
        );
        let dial = |timeout| {
            let mut client = side();
            Dialer::new(address, b"", timeout)
                .unwrap()
                .connect(&mut client.queue_pair)
                .unwrap_err()
        };
        assert!(matches!(dial(moment), Error::TimedOut(_)));
        drop(listener);
        let error = dial(PATIENCE);
        assert!(
            matches!(&error, Error::Io { cause, .. } if cause.kind() == ErrorKind::ConnectionRefused),
            "{error}"
        );
    });
}

fn an_address_that_no_device_reaches_is_passed_over() {
    with_listener(|mut listener| {
        // No RDMA device has the loopback address.
        let unusable = "127.0.0.1:1".parse().unwrap();
        let failure =
            Dialer::new(unusable, b"", PATIENCE).and_then(|mut dialer| dialer.open_device());
        assert_mentions(failure.unwrap_err(), "127.0.0.1:1");
        let _dialer = request(
            &[unusable, listener.local_address()][..],
            &mut side(),
            b"second",
        );
        assert!(
            listener
                .accept(PATIENCE)
                .unwrap()
                .peer_data()
                .starts_with(b"second")
        );
    });
}

fn disconnecting_flushes_and_tells_the_peer_whichever_end_begins() {
    with_listener(|mut listener| {
        for first in 0..2 {
            let mut ends = connect(&mut listener);
            ends.rotate_left(first);
            assert_mentions(
                ends[0].1.disconnect(&mut side().queue_pair).unwrap_err(),
                "another queue pair",
            );
            for (index, (side, connection)) in ends.iter_mut().enumerate() {
                if index == 1 {
                    connection.wait_until_closed(PATIENCE).unwrap();
                }
                side.expect_message(8);
                connection.disconnect(&mut side.queue_pair).unwrap();
                assert_eq!(side.next().result, Err(Status::Flushed));
            }
            ends[0].1.wait_until_closed(PATIENCE).unwrap();
        }
    });
}

fn a_first_message_stands_in_for_a_confirmation_that_does_not_come() {
    with_listener(|mut listener| {
        let (mut client, mut server) = (side(), side());
        let _unanswered = request(listener.local_address(), &mut client, b"");
        let mut accepted = listener
            .accept(PATIENCE)
            .unwrap()
            .accept(&mut server.queue_pair, b"")
            .unwrap();
        assert!(matches!(
            accepted.wait_until_ready(Duration::ZERO),
            Err(Error::TimedOut(_))
        ));
        accepted.note_first_message().unwrap();
        accepted.wait_until_ready(PATIENCE).unwrap();
    });
}

fn a_client_that_leaves_at_once_is_still_seen_to_connect() {
    with_listener(|mut listener| {
        let (mut client, mut server) = (side(), side());
        let dialer = request(listener.local_address(), &mut client, b"");
        let incoming = listener.accept(PATIENCE).unwrap();
        let mut accepted = incoming.accept(&mut server.queue_pair, b"").unwrap();
        drop(dialer.connect(&mut client.queue_pair).unwrap());
        accepted.wait_until_ready(PATIENCE).unwrap();
        accepted.wait_until_closed(PATIENCE).unwrap();
    });
}

fn both_ends_agree_on_read_depths_and_retry_promptly_but_not_for_ever() {
    with_listener(|mut listener| {
        let ends = connect(&mut listener);
        let [client, server] = ends
            .each_ref()
            .map(|(side, _)| side.queue_pair.query().unwrap());
        for (here, there) in [(client, server), (server, client)] {
            assert!(here.reads_issued > Some(0) && here.reads_issued <= there.reads_served);
            assert_eq!(
                (here.retries, here.receiver_not_ready_timer),
                (Some(6), Some(12))
            );
        }
    });
}

fn a_queue_pair_on_another_device_is_refused() {
    if !cfg!(feature = "soft") {
        skip("there is no second device without the software one");
    }
    with_listener(|listener| {
        let device = Device::open("soft0").unwrap();
        let domain = rdma_kit::ProtectionDomain::new(&device).unwrap();
        let mut completions = rdma_kit::CompletionQueue::new(&device, 128).unwrap();
        let mut queue_pair = QueuePair::builder()
            .build(&domain, &mut completions)
            .unwrap();
        let dialer = Dialer::new(listener.local_address(), b"", PATIENCE).unwrap();
        assert_mentions(
            dialer.connect(&mut queue_pair).unwrap_err(),
            "but the queue pair is on soft0",
        );
    });
}

fn cm_server_that_sleeps() {
    let mut listener = Listener::bind(own_address(IpAddr::is_ipv4)).unwrap();
    announce(listener.local_address());
    let mut server = side();
    let _accepted = listener
        .accept(PATIENCE)
        .unwrap()
        .accept(&mut server.queue_pair, b"")
        .unwrap();
    std::thread::sleep(4 * PATIENCE);
}

fn a_killed_peer_closes_the_connection_and_fails_the_next_request() {
    with_listener(|_| {
        let mut peer = Peer::spawn("cm_server_that_sleeps");
        let mut client = side();
        let mut dialed = Dialer::new(peer.address, b"", PATIENCE)
            .unwrap()
            .connect(&mut client.queue_pair)
            .unwrap();
        peer.kill();
        dialed.wait_until_closed(PATIENCE).unwrap();
        assert_eq!(
            client.run(Work::send(client.empty(0))).result,
            Err(Status::RetryExceeded)
        );
    });
}

fn without_a_kernel_device_rdma_cm_says_what_is_missing() {
    if std::path::Path::new("/sys/class/infiniband").exists() {
        skip("this host has RDMA support");
    }
    match Listener::bind("127.0.0.1:0").unwrap_err() {
        error @ Error::Unsupported { .. } => assert_mentions(error, "`rdma_ucm`"),
        error => assert_mentions(error, "install librdmacm"),
    }
}

roles!(TESTS:
    both_ends_send_read_and_write_after_the_listener_is_gone,
    ipv6_connects,
    descriptors_alone_drive_a_connection_with_the_most_private_data,
    a_rejection_carries_its_data_and_a_dropped_request_none,
    too_much_private_data_is_refused_and_the_peer_is_not_left_waiting,
    a_mute_and_an_absent_listener_each_give_their_own_error,
    an_address_that_no_device_reaches_is_passed_over,
    disconnecting_flushes_and_tells_the_peer_whichever_end_begins,
    a_first_message_stands_in_for_a_confirmation_that_does_not_come,
    a_client_that_leaves_at_once_is_still_seen_to_connect,
    both_ends_agree_on_read_depths_and_retry_promptly_but_not_for_ever,
    a_queue_pair_on_another_device_is_refused,
    a_killed_peer_closes_the_connection_and_fails_the_next_request,
    without_a_kernel_device_rdma_cm_says_what_is_missing,
);
