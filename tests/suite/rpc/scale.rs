//! Many sessions, and what each costs the others.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use rdma_kit::rpc::{Endpoint, EndpointBuilder, Method, Payload, Session};
use rdma_kit::soft::Faults;
use rdma_kit::{Device, ProtectionDomain, QueuePair, registered_bytes};
use rustix::process::{Resource, getrlimit};

use super::{ECHO, Local, MAKE, client, poll_once, run, run_until, server};
use crate::support::{MIB, allow_descriptors, limit_locked_memory, loopback, pattern};

/// These tests are about numbers that an emulated guest would take minutes to reach.
fn soft_domain(profile: &str) -> ProtectionDomain {
    let device = rdma_kit::soft::with_profile(profile, || Device::open("soft0"));
    ProtectionDomain::new(&device.unwrap()).unwrap()
}

/// With the default retries, which let its peers promise more receives than they post.
fn retrying(builder: EndpointBuilder) -> EndpointBuilder {
    (builder.queue_pair(QueuePair::builder()))
        .domain(&soft_domain("default"))
        .max_sessions(1_000)
}

/// Has each session echo so many payloads that fill a message, all at once.
fn burst(endpoints: &[&Endpoint], sessions: &[Session], each: usize) {
    let sessions = sessions.iter().cycle().take(each * sessions.len());
    let payloads = Vec::from_iter((0..7).map(|seed| pattern(seed, 4_000)));
    let calls = sessions
        .zip(payloads.iter().cycle())
        .map(async |(session, sent)| {
            assert!(session.call(ECHO, sent.clone()).await.unwrap()[..] == sent[..]);
        });
    run(endpoints, join_all(calls));
}

fn connect_all(server: &Endpoint, client: &Endpoint, count: usize) -> Vec<Session> {
    let connects = (0..count).map(|_| client.connect(server.local_address().unwrap()));
    let sessions = run(&[server, client], join_all(connects));
    sessions.into_iter().map(Result::unwrap).collect()
}

fn a_server_holds_a_thousand_sessions_of_at_most_four_messages_each() {
    allow_descriptors(7_000);
    // The default size makes 16 KiB a session, which the usual locked-memory limit does not allow.
    let roomy = getrlimit(Resource::Memlock)
        .current
        .is_none_or(|limit| limit >= 64 * MIB as u64);
    let (size, per_session) = if roomy || rustix::process::geteuid().is_root() {
        (4_352, 16 << 10)
    } else {
        (544, 2 << 10)
    };
    let [server, client] = [server(), client()].map(|builder| {
        let builder = builder.domain(&soft_domain("default"));
        builder.max_sessions(1_000).message_size(size)
    });
    let (server, client) = (server.listen(loopback()).unwrap(), client.build().unwrap());
    let mut sessions: Vec<_> = (0..10)
        .flat_map(|_| connect_all(&server, &client, 100))
        .collect();
    assert_eq!(server.statistics().sessions, 1_000);
    let calls =
        (sessions.iter().zip(0..)).map(|(session, seed)| session.call(ECHO, pattern(seed, 32)));
    let replies = run(&[&server, &client], join_all(calls));
    assert!(
        (replies.into_iter().zip(0..)).all(|(reply, seed)| reply.unwrap()[..] == pattern(seed, 32))
    );
    assert!(
        registered_bytes() <= 2 * 1_000 * per_session,
        "{}",
        registered_bytes()
    );

    // The last few outlive the trimming that follows the others, and are on the largest queue.
    let (both, peak) = ([&server, &client], registered_bytes());
    let last = sessions.split_off(995);
    drop(sessions);
    run_until(&both, || server.statistics().sessions == 5);
    let start = Instant::now();
    run_until(&both, || start.elapsed() > Duration::from_millis(500));
    drop(last);
    run_until(&both, || server.statistics().sessions == 0);
    assert_eq!(server.statistics().receive_buffers, 0);
    run_until(&both, || registered_bytes() < peak / 2);
}

fn a_thousand_busy_sessions_leave_most_of_the_usual_limit_to_bulk() {
    allow_descriptors(7_000);
    limit_locked_memory(8 * MIB);
    let server = retrying(server()).listen(loopback()).unwrap();
    let client = retrying(client()).build().unwrap();
    let both = [&server, &client];
    let sessions = Vec::from_iter((0..10).flat_map(|_| connect_all(&server, &client, 100)));
    burst(&both, &sessions, 2);
    assert!(registered_bytes() < 2 * MIB, "{}", registered_bytes());
    let reply = run(&both, sessions[999].call(ECHO, pattern(1, MIB)));
    assert!(reply.unwrap()[..] == pattern(1, MIB));
}

fn a_peer_that_never_retries_keeps_its_receives_beside_those_that_do() {
    limit_locked_memory(8 * MIB);
    let sharing = retrying(server()).listen(loopback()).unwrap();
    let strict = server().domain(&soft_domain("default"));
    let strict = strict.listen(loopback()).unwrap();
    let crowd = retrying(client()).build().unwrap();
    let mut sessions = connect_all(&sharing, &crowd, 60);
    let shared = sharing.statistics().receive_buffers;
    assert!(shared < 60 * 3, "{shared}");
    sessions.extend(connect_all(&sharing, &strict, 5));
    sessions.extend(connect_all(&strict, &sharing, 5));
    assert_eq!(sharing.statistics().receive_buffers, shared + 10 * 3);
    burst(&[&crowd, &strict, &sharing], &sessions, 8);
}

fn a_frozen_peer_with_many_sessions_leaves_send_buffers_to_others() {
    limit_locked_memory(8 * MIB);
    let [frozen, live] = [(); 2].map(|()| retrying(server()).listen(loopback()).unwrap());
    let client = retrying(client()).build().unwrap();
    let (stuck, others) = (
        connect_all(&frozen, &client, 150),
        connect_all(&live, &client, 1),
    );
    let faults = Faults::of(frozen.domain().device().as_raw()).unwrap();
    faults.hold_transfers(true);
    let calls = stuck.iter().chain(&stuck);
    let mut calls = Vec::from_iter(calls.map(|session| session.call(ECHO, vec![0; 4_000])));
    assert!(calls.iter_mut().all(|call| poll_once(call).is_pending()));
    burst(&[&client, &live], &others, 50);
    assert!(registered_bytes() < 3 * MIB / 2, "{}", registered_bytes());
    faults.hold_transfers(false);
    let replies = run(&[&client, &frozen], join_all(calls));
    assert!(replies.iter().all(Result::is_ok));
}

fn on_a_device_with_small_queues_more_sessions_work_than_one_queue_holds() {
    allow_descriptors(3_000);
    let server = server().domain(&soft_domain("small")).max_sessions(2_000);
    let client = client().domain(&soft_domain("default")).max_sessions(2_000);
    let server = server.message_size(256).listen(loopback()).unwrap();
    let client = client.message_size(256).build().unwrap();
    let both = [&server, &client];
    let sessions = Vec::from_iter((0..4).flat_map(|_| connect_all(&server, &client, 100)));
    // Each has at least sixteen send slots.
    assert!(400 * 16 > server.domain().device().limits().max_completions);
    let calls = sessions.iter().map(|session| session.call(ECHO, ()));
    let replies = run(&both, join_all(calls));
    assert_eq!(replies.iter().filter(|reply| reply.is_ok()).count(), 400);
}

fn a_busy_session_gets_more_receives_and_gives_them_back_when_idle() {
    let local = Local::new(server().peer_timeout(Duration::from_secs(2)), client());
    let buffers = || [&local.server, &local.client].map(|side| side.statistics().receive_buffers);
    assert_eq!(buffers(), [3, 3]);
    (0..100).for_each(|_| local.assert_echoes());
    assert_eq!(buffers(), [16, 16]);
    local.run_until(|| buffers() == [3, 3]);
    local.assert_echoes();
}

fn idle_sessions_to_one_peer_share_their_heartbeats_and_all_give_their_receives_back() {
    let timeout = Duration::from_secs(1);
    let [server, client] = [server(), client()].map(|side| side.peer_timeout(timeout));
    let (server, client) = (server.listen(loopback()).unwrap(), client.build().unwrap());
    let (both, sessions) = ([&server, &client], connect_all(&server, &client, 20));
    // One after another, so that only the last ten calls must be quick for a session to be busy at the end.
    for session in sessions.iter().flat_map(|session| [session; 10]) {
        run(&both, session.call(ECHO, ())).unwrap();
    }
    let buffers = || both.map(|side| side.statistics().receive_buffers);
    assert!(buffers()[0] > 60);
    run_until(&both, || buffers() == [60, 60]);

    let (sent, start) = (|| client.statistics().messages_sent, Instant::now());
    let before = sent();
    run_until(&both, || start.elapsed() > 3 * timeout);
    // One session has four heartbeats in each time-out.
    assert!((1..60).contains(&(sent() - before)), "{}", sent() - before);
    assert_eq!(client.statistics().sessions, 20);
}

fn a_session_with_thousands_of_calls_waiting_holds_up_no_other() {
    const LOG: Method = Method::new("log");
    let order = Rc::new(RefCell::new(Vec::new()));
    let log = order.clone();
    let logging = server().serve_sync(LOG, move |request| {
        log.borrow_mut().push(request[0]);
        Ok(())
    });
    let local = Local::new(logging, client());
    let modest = local.connect(&local.client);
    let mut flood: Vec<_> = (0..5_000).map(|_| local.session.call(LOG, [0])).collect();
    assert!(flood.iter_mut().all(|call| poll_once(call).is_pending()));
    local.run(modest.call(LOG, [1])).unwrap();
    assert!(flood.into_iter().all(|call| local.run(call).is_ok()));
    let place = order.borrow().iter().position(|&who| who == 1).unwrap();
    assert!(place < 1_000, "it was served after {place} others");
}

fn a_stream_of_short_transfers_keeps_no_long_one_waiting() {
    const KEEP: Method = Method::new("keep");
    let tight = server().request_memory(64 << 10).bulk_memory(64 << 10);
    let keeping = tight.serve(KEEP, async |request| {
        let _held = request;
        std::future::pending::<Payload>().await
    });
    let local = Local::new(keeping, client());
    let other = local.connect(&local.client);
    let mut kept = other.call(KEEP, vec![0; 5_000]);
    assert!(poll_once(&mut kept).is_pending());
    local.run_until(|| local.server.statistics().requests_received == 1);

    let mut long = local.session.call(ECHO, vec![0; 64 << 10]);
    let mut stream = stream::iter(0..2_000)
        .map(|_| other.call(ECHO, vec![0; 5_000]))
        .buffered(4);
    let passed = (0..2_000).take_while(|_| {
        assert!(local.run(stream.next()).unwrap().is_ok());
        poll_once(&mut long).map(Result::unwrap).is_pending()
    });
    assert!(passed.count() < 500);
}

fn a_long_write_lets_other_replies_through() {
    const KEEP: Method = Method::new("keep");
    let (kept, calling) = (Rc::new(RefCell::new(None)), soft_domain("default"));
    let faults = Faults::of(calling.device().as_raw()).unwrap();
    let shared = kept.clone();
    let keeping =
        server()
            .domain(&soft_domain("default"))
            .serve_later(KEEP, move |_, responder| {
                shared.replace(Some(responder));
            });
    let local = Local::new(keeping, client().domain(&calling));
    let mut short = local.session.call(KEEP, ());
    let mut long = local.session.call(MAKE, (3 * MIB).to_le_bytes());
    assert!(poll_once(&mut short).is_pending() && poll_once(&mut long).is_pending());
    // The client's device stands still whenever the server runs, so the write cannot get ahead.
    run_until(&[], || {
        faults.hold_transfers(false);
        local.client.progress().unwrap();
        faults.hold_transfers(true);
        local.server.progress().unwrap();
        local.server.statistics().bytes_written > 0
    });
    kept.take().unwrap().reply(Ok(()));
    local.server.progress().unwrap();
    faults.hold_transfers(false);

    run(&[&local.client], short).unwrap();
    (0..100).for_each(|_| _ = local.client.progress().unwrap());
    assert!(poll_once(&mut long).is_pending());
    assert_eq!(local.run(long).unwrap().len(), 3 * MIB);
}

roles!(TESTS:
    idle_sessions_to_one_peer_share_their_heartbeats_and_all_give_their_receives_back,
    a_stream_of_short_transfers_keeps_no_long_one_waiting,
    a_long_write_lets_other_replies_through,
    a_server_holds_a_thousand_sessions_of_at_most_four_messages_each,
    a_thousand_busy_sessions_leave_most_of_the_usual_limit_to_bulk,
    a_peer_that_never_retries_keeps_its_receives_beside_those_that_do,
    a_frozen_peer_with_many_sessions_leaves_send_buffers_to_others,
    on_a_device_with_small_queues_more_sessions_work_than_one_queue_holds,
    a_busy_session_gets_more_receives_and_gives_them_back_when_idle,
    a_session_with_thousands_of_calls_waiting_holds_up_no_other,
);
