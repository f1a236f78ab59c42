//! Small calls and their handlers.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use rdma_kit::mempool::Pool;
use rdma_kit::rpc::{CallError, Endpoint, HandlerError, Method};

use super::{ECHO, HANG, Local, client, poll_once, remote, server};
use crate::support::{allocations, assert_mentions, pattern};

const TEST: Method = Method::new("test");

fn five_hundred_calls_against_three_credits_each_get_their_own_reply() {
    let (_peer, endpoint, session) = remote(client().credits(3).message_size(256).max_calls(100));
    let request = |number: usize| pattern(number as u64, number % 209);
    let replies = endpoint
        .block_on(join_all(
            (0..512).map(|number| session.call(ECHO, request(number))),
        ))
        .unwrap();
    for (number, reply) in replies.into_iter().enumerate() {
        assert_eq!(reply.unwrap()[..], request(number));
    }
}

fn the_calls_of_one_turn_reach_the_server_in_one_message() {
    let served = Rc::new(Cell::new(0));
    let count = served.clone();
    let counting = server().credits(4).serve(TEST, async move |_| {
        count.set(count.get() + 1);
        Ok(())
    });
    let local = Local::new(counting, client());
    let mut calls: Vec<_> = (0..15).map(|_| local.session.call(TEST, [0; 32])).collect();
    calls
        .iter_mut()
        .for_each(|call| assert!(poll_once(call).is_pending()));
    // With four credits and one turn of the client, they could not travel one by one.
    local.client.progress().unwrap();
    super::run_until(&[&local.server], || served.get() > 0);
    assert_eq!(served.get(), 15);
}

fn a_full_batch_leaves_before_its_turn_ends_and_the_rest_after() {
    let served = Rc::new(Cell::new(0));
    let count = served.clone();
    let counting = server().serve(TEST, async move |_| {
        count.set(count.get() + 1);
        Ok(())
    });
    let local = Local::new(counting, client());
    let mut calls = join_all((0..20).map(|_| local.session.call(TEST, ())));
    assert!(poll_once(&mut calls).is_pending());
    super::run_until(&[&local.server], || served.get() > 0);
    assert_eq!(served.get(), 16);
    assert!(local.run(calls).iter().all(Result::is_ok));
}

fn an_unknown_method_an_error_and_a_panic_each_fail_one_call() {
    let failing = server().serve(TEST, async |request| match &request[..] {
        b"panic" => panic!("as the test asked"),
        b"long" => Err::<(), _>(HandlerError::from("é".repeat(10_000))),
        _ => Err("no such key".into()),
    });
    let local = Local::new(failing, client());
    assert_eq!(
        local.call(Method::new("absent"), ()),
        Err(CallError::UnknownMethod)
    );
    assert_eq!(
        local.call(Method::new("absent"), vec![0; 100_000]),
        Err(CallError::UnknownMethod)
    );
    assert_eq!(
        local.call(TEST, ()),
        Err(CallError::Failed("no such key".into()))
    );
    assert_eq!(local.call(TEST, "panic"), Err(CallError::Panicked));
    assert!(
        matches!(local.call(TEST, "long"), Err(CallError::Failed(message)) if !message.is_empty() && message.chars().all(|letter| letter == 'é'))
    );
    local.assert_echoes();
}

fn a_slow_handler_holds_up_no_other_call() {
    let local = Local::new(server(), client());
    let mut slow = local.session.call(HANG, ());
    assert!(poll_once(&mut slow).is_pending());
    local.assert_echoes();
    assert!(poll_once(&mut slow).is_pending());
}

fn a_handler_calls_its_caller_back() {
    let asking = client().serve(TEST, async |request| {
        let session = request.session().clone();
        Ok(session.call(ECHO, request.into_payload()).await?)
    });
    let local = Local::new(asking, server());
    for len in [0, 100, 200_000] {
        assert!(local.call(TEST, pattern(1, len)) == Ok(pattern(1, len)));
    }
}

fn driving_an_endpoint_from_its_own_future_is_an_error() {
    let endpoint = client().build().unwrap();
    assert_mentions(
        endpoint
            .block_on(async { endpoint.block_on(async {}) })
            .unwrap()
            .unwrap_err(),
        "await instead",
    );
}

fn bad_settings_are_named() {
    for (builder, reason) in [
        (client().credits(2), "credits must be at least 3"),
        (
            client().max_calls(u16::MAX),
            "max_calls must be at most 32768",
        ),
        (client().name("n".repeat(65)), "name has at most 64 bytes"),
        (
            client().message_size(10),
            "message_size must be at least 256",
        ),
        (client().max_calls(0), "max_calls must be at least 1"),
        (client().max_sessions(0), "max_sessions must be at least 1"),
        (
            server().serve(ECHO, async |_| Ok(())),
            "`echo` and `echo` are the same method",
        ),
    ] {
        assert_mentions(builder.build().unwrap_err(), reason);
    }
    assert_mentions(
        Endpoint::builder().listen("nowhere").unwrap_err(),
        "cannot resolve",
    );
}

fn small_calls_allocate_nothing_on_either_side() {
    let local = Local::new(server(), client());
    let allocated = allocations::in_steady_state(100, || {
        assert_eq!(
            local.run(local.session.call(ECHO, [1; 32])).unwrap().len(),
            32
        );
        assert_eq!(
            local
                .run(local.session.call(ECHO, [1; 2_000]))
                .unwrap()
                .len(),
            2_000
        );
    });
    assert_eq!(allocated, 0);
}

/// Without windows each grant is a registration, for which the device allocates.
fn with_windows_large_calls_allocate_nothing_on_either_side() {
    let local = Local::new(server(), client().queue_pair(crate::verbs::with_windows()));
    let [pool, warm_up] =
        [1, 4].map(|buffers| Pool::new(local.client.domain(), 50_000, buffers).unwrap());
    let call = |pool: &Pool| {
        let mut large = pool.try_take().unwrap();
        large.set_len(50_000).unwrap();
        local.session.call(ECHO, large)
    };
    // Now and then a request arrives before the last reply's write has completed. So the warm-up
    // must have calls that overlap, too.
    for reply in local.run(join_all([(); 4].map(|()| call(&warm_up)))) {
        reply.unwrap();
    }
    let allocated = allocations::in_steady_state(50, || {
        assert_eq!(local.run(call(&pool)).unwrap().len(), 50_000);
    });
    assert_eq!(allocated, 0);
}

fn timers_allocate_nothing_on_either_side() {
    // The short time-out makes every round meet a timer. Silence is counted in checks, and each
    // round breaks it. So many rounds also take in a ping.
    let timeout = Duration::from_millis(400);
    // A window that widened in the counted rounds would register more receives.
    let local = Local::new(
        server().peer_timeout(timeout).credits(3),
        client().credits(3),
    );
    let allocated = allocations::in_steady_state(12, || {
        std::thread::sleep(timeout / 4);
        assert!(local.run(local.session.call(ECHO, ())).is_ok());
    });
    assert_eq!(allocated, 0);
}

roles!(TESTS:
    five_hundred_calls_against_three_credits_each_get_their_own_reply,
    the_calls_of_one_turn_reach_the_server_in_one_message,
    a_full_batch_leaves_before_its_turn_ends_and_the_rest_after,
    an_unknown_method_an_error_and_a_panic_each_fail_one_call,
    a_slow_handler_holds_up_no_other_call,
    a_handler_calls_its_caller_back,
    driving_an_endpoint_from_its_own_future_is_an_error,
    bad_settings_are_named,
    small_calls_allocate_nothing_on_either_side,
    with_windows_large_calls_allocate_nothing_on_either_side,
    timers_allocate_nothing_on_either_side,
);
