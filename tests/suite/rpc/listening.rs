//! Who is let in, which endpoint gets them, and dialing again.

use std::cell::Cell;
use std::io::Write;
use std::net::TcpStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, join_all};
use rdma_kit::rpc::{CallError, Cause, Listener, Method, Payload, Refusal};
use rdma_kit::{Error, registered_bytes};

use super::{ECHO, HANG, client, poll_once, run, run_until, server};
use crate::net::rig::free_address;
use crate::support::{assert_mentions, loopback};

const WHO: Method = Method::new("who");

fn bind(address: impl std::net::ToSocketAddrs) -> Listener {
    #[cfg(feature = "cm")]
    if crate::support::iwarp::is_used() {
        return Listener::bind_rdma_cm(address).unwrap();
    }
    Listener::bind(address).unwrap()
}

fn the_accept_hook_refuses_before_anything_is_made_and_handlers_see_the_token() {
    let guarded = server()
        .accept_if(|applicant| match applicant.token() {
            b"secret" if loopback().starts_with(&applicant.peer_address().ip().to_string()) => {
                Ok(())
            }
            b"panic" => panic!("as the test asked"),
            _ => Err(Refusal::new("wrong token")),
        })
        .serve_sync(WHO, |request| Ok(request.session().token().to_vec()));
    let (server, client) = (
        guarded.listen(loopback()).unwrap(),
        client().build().unwrap(),
    );
    let both = [&server, &client];
    let connect = |token: &[u8]| {
        run(
            &both,
            client.connect(server.local_address().unwrap()).token(token),
        )
    };
    for (token, expected) in [(&b""[..], "wrong token"), (b"panic", "panicked")] {
        let refused = connect(token);
        assert!(
            matches!(&refused, Err(Error::Rejected { reason, .. }) if reason.contains(expected))
        );
    }
    assert_mentions(connect(&[0; 769]).unwrap_err(), "at most 768 bytes");
    assert_eq!(server.statistics().sessions_refused, 2);
    drop(client);
    assert_eq!(registered_bytes(), 0);

    let client = super::client().build().unwrap();
    let both = [&server, &client];
    let connect = client
        .connect(server.local_address().unwrap())
        .token("secret");
    let session = run(&both, connect).unwrap();
    assert_eq!(run(&both, session.call(WHO, ())).unwrap()[..], *b"secret");
}

fn one_address_serves_many_threads_by_name_or_spread_evenly() {
    let listener = bind(loopback());
    let address = listener.local_address();
    let stop = Arc::new(tokio::sync::Semaphore::new(0));
    let threads = ["a", "b", "c"].map(|name| {
        let (listener, stop) = (listener.clone(), stop.clone());
        std::thread::spawn(move || {
            let named = server().name(name).max_sessions(3);
            let named = named.serve_sync(WHO, move |_| Payload::from(name));
            let endpoint = named.listen_on(&listener).unwrap();
            drop(endpoint.block_on(stop.acquire()).unwrap());
        })
    });
    let _silent = TcpStream::connect(address).unwrap();
    let mut browser = TcpStream::connect(address).unwrap();
    browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();

    let endpoint = client().build().unwrap();
    let ask = async |name| {
        let session = endpoint.connect(address).endpoint(name).await?;
        let reply = session.call(WHO, ()).await.unwrap();
        Ok::<_, Error>((String::from_utf8(reply.into_vec()).unwrap(), session))
    };
    let named = endpoint
        .block_on(join_all(["c", "a", "b", "c"].map(ask)))
        .unwrap();
    assert!(
        named
            .iter()
            .map(|asked| &asked.as_ref().unwrap().0)
            .eq(["c", "a", "b", "c"])
    );
    let spread = endpoint.block_on(join_all([""; 5].map(ask))).unwrap();
    let mut names: Vec<_> = spread
        .iter()
        .map(|asked| &asked.as_ref().unwrap().0)
        .collect();
    names.sort();
    assert_eq!(names, ["a", "a", "b", "b", "c"]);

    let (full, absent) = endpoint.block_on(join(ask(""), ask("d"))).unwrap();
    assert_mentions(full.unwrap_err(), "limit of 3 sessions");
    assert_mentions(absent.unwrap_err(), "no endpoint named `d`");
    let twin = server().name("a").listen_on(&listener);
    assert_mentions(twin.unwrap_err(), "named `a` already");

    stop.close();
    threads
        .into_iter()
        .for_each(|thread| thread.join().unwrap());
    drop(listener);
    bind(address);
}

fn two_endpoints_that_dial_each_other_at_once_get_matched_pairs_and_no_orphans() {
    let sides = [1u8, 2].map(|name| {
        let named = server().max_sessions(2).serve_sync(WHO, move |request| {
            Ok([&[name], request.session().token()].concat())
        });
        named.listen(loopback()).unwrap()
    });
    let both = sides.each_ref();
    let rounds: u16 = if sides[0].domain().device().name() == "soft0" {
        1_000
    } else {
        50
    };
    for round in 0..rounds {
        let ask = async |from: usize| {
            let connect = sides[from].connect(sides[1 - from].local_address().unwrap());
            let session = connect.token(round.to_le_bytes()).await.unwrap();
            session.call(WHO, ()).await.unwrap().into_vec()
        };
        let expected = |name| [&[name], &round.to_le_bytes()[..]].concat();
        assert_eq!(run(&both, join(ask(0), ask(1))), (expected(2), expected(1)));
        run_until(&both, || {
            both.iter().all(|side| side.statistics().sessions == 0)
        });
    }
}

fn connecting_waits_for_a_server_that_starts_late() {
    let address = free_address();
    let client = client().build().unwrap();
    let mut early = client.connect(address);
    assert!(poll_once(&mut early).is_pending());
    let impatient = client.connect(address).timeout(Duration::from_millis(100));
    assert_mentions(run(&[&client], impatient).unwrap_err(), "refused");

    let server = server().listen(address).unwrap();
    let both = [&server, &client];
    let session = run(&both, early).unwrap();
    assert!(run(&both, session.call(ECHO, ())).is_ok());
    let misnamed = run(&both, client.connect(address).endpoint("other"));
    assert_mentions(misnamed.unwrap_err(), "no endpoint named `other`");
}

fn after_a_restart_old_sessions_fail_and_a_reconnecting_one_runs_no_call_twice() {
    let runs = Rc::new(Cell::new(0));
    let counting = || {
        let runs = runs.clone();
        server().serve(WHO, async move |_| {
            runs.set(runs.get() + 1);
            std::future::pending::<Payload>().await
        })
    };
    let (first, client) = (
        counting().listen(loopback()).unwrap(),
        client().build().unwrap(),
    );
    let address = first.local_address().unwrap();
    let connects = join(
        client.connect(address),
        client.connect(address).reconnecting(),
    );
    let (plain, lasting) = run(&[&first, &client], connects);
    let (plain, lasting) = (plain.unwrap(), lasting.unwrap());
    let mut interrupted = lasting.call(WHO, ());
    assert!(poll_once(&mut interrupted).is_pending());
    run_until(&[&first, &client], || runs.get() == 1);

    let mut slow_watcher = Box::pin(lasting.closed());
    assert!(poll_once(&mut slow_watcher).is_pending());
    drop(first);
    run(&[&client], join(plain.closed(), lasting.closed()));
    let impatient = lasting.call(ECHO, ()).timeout(Duration::from_millis(50));
    let impatient = run(&[&client], impatient).unwrap_err();
    assert_eq!(impatient, CallError::NotSent(Cause::TimedOut));
    let mut patient = lasting.call(ECHO, vec![1; 9_000]);
    assert!(poll_once(&mut patient).is_pending());

    let second = counting().listen(address).unwrap();
    let both = [&second, &client];
    assert_eq!(run(&both, patient).unwrap()[..], [1; 9_000]);
    assert!(!lasting.is_closed() && poll_once(&mut slow_watcher).is_ready());
    let interrupted = run(&both, interrupted).unwrap_err();
    assert!(matches!(
        interrupted,
        CallError::OutcomeUnknown(Cause::Disconnected(_))
    ));
    let stale = run(&both, plain.call(ECHO, ())).unwrap_err();
    assert!(matches!(stale, CallError::NotSent(Cause::Disconnected(_))));
    assert_eq!(runs.get(), 1);

    lasting.close();
    run(&both, lasting.closed());
    assert!(
        run(&both, lasting.call(HANG, ()))
            .unwrap_err()
            .is_safe_to_retry()
    );
}

fn a_failed_redial_fails_its_calls_as_unsent_and_the_next_call_tries_again() {
    let (first, client) = (
        server().listen(loopback()).unwrap(),
        client().build().unwrap(),
    );
    let address = first.local_address().unwrap();
    let connect = client.connect(address).timeout(Duration::from_secs(2));
    let session = run(&[&first, &client], connect.reconnecting()).unwrap();
    drop(first);
    run(&[&client], session.closed());
    let unsent = run(&[&client], session.call(ECHO, ())).unwrap_err();
    assert!(unsent.is_safe_to_retry());
    assert_mentions(unsent, "cannot connect to");

    let second = server().max_payload(10).listen(address).unwrap();
    let calls = join(session.call(ECHO, [0; 11]), session.call(ECHO, [0; 10]));
    let (long, short) = run(&[&second, &client], calls);
    assert!(matches!(
        long,
        Err(CallError::NotSent(Cause::TooLarge { .. }))
    ));
    assert_eq!(short.unwrap().len(), 10);
}

roles!(TESTS:
    the_accept_hook_refuses_before_anything_is_made_and_handlers_see_the_token,
    one_address_serves_many_threads_by_name_or_spread_evenly,
    two_endpoints_that_dial_each_other_at_once_get_matched_pairs_and_no_orphans,
    connecting_waits_for_a_server_that_starts_late,
    after_a_restart_old_sessions_fail_and_a_reconnecting_one_runs_no_call_twice,
    a_failed_redial_fails_its_calls_as_unsent_and_the_next_call_tries_again,
);
