//! Calling from other threads.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::join_all;
use rdma_kit::rpc::{CallError, Cause, Client, ClientCall, Endpoint, Method, Payload};
use rdma_kit::{Block, Buffer, Home, registered_bytes, sys};
use tower_service::Service;

use super::{ECHO, HANG, Local, MAKE, client, poll_once, run, server};
use crate::net::rig::free_address;
use crate::support::peer::Peer;
use crate::support::{PATIENCE, assert_mentions, domain, loopback, pattern, threads_named};

fn block_on<F: Future>(future: F) -> F::Output {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    runtime.unwrap().block_on(future)
}

/// The threads behind clients end after the last one, whose endpoint is then gone.
fn wait_for_the_clients_thread() {
    let is_running = || threads_named("rpc-") > 0;
    let deadline = Instant::now() + PATIENCE;
    while is_running() {
        assert!(Instant::now() < deadline, "the thread is still running");
        std::thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(registered_bytes(), 0);
}

fn tasks_on_many_threads_share_one_client_and_its_thread_ends_with_it() {
    let peer = Peer::spawn("rpc_server");
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(3)
        .build()
        .unwrap();
    runtime.block_on(async {
        let client = Client::connect(peer.address).await.unwrap();
        let tasks = (0..200).map(|seed| {
            let (client, request) = (client.clone(), pattern(seed, 1 << (seed % 15)));
            tokio::spawn(async move { client.call(ECHO, &request).await.unwrap()[..] == request })
        });
        assert!(join_all(tasks).await.into_iter().all(Result::unwrap));

        let landing = Buffer::allocate(client.domain(), 9_000).unwrap();
        let address = landing.as_ptr().addr();
        let made = client
            .call(MAKE, 9_000usize.to_le_bytes())
            .reply_into(landing);
        assert_eq!(made.await.unwrap().as_ptr().addr(), address);
        let expired = client.call(HANG, ()).timeout(Duration::from_millis(20));
        assert_mentions(expired.await.unwrap_err(), "it timed out");

        let mut service = client.service(ECHO);
        drop(client);
        poll_fn(|context| service.poll_ready(context))
            .await
            .unwrap();
        let last = service.call(Payload::from("tower"));
        drop(service);
        assert_eq!(last.await.unwrap()[..], *b"tower");
    });
    wait_for_the_clients_thread();
}

fn a_client_that_cannot_connect_or_is_given_up_leaves_no_thread() {
    let address = free_address();
    let connect = |timeout| {
        Client::connect_with(client, move |endpoint| {
            endpoint.connect(address).timeout(timeout)
        })
    };
    assert_mentions(
        block_on(connect(Duration::from_millis(50))).unwrap_err(),
        "refused",
    );
    assert!(poll_once(&mut Box::pin(connect(10 * PATIENCE))).is_pending());
    let unbuilt = Client::connect_with(|| Endpoint::builder().credits(0), |_| unreachable!());
    assert_mentions(block_on(unbuilt).unwrap_err(), "credits must be");
    wait_for_the_clients_thread();
}

fn further_clients_take_no_further_thread() {
    let peer = Peer::spawn("rpc_server");
    let connect = || block_on(Client::connect(peer.address)).unwrap();
    let (first, threads) = (connect(), threads_named(""));
    let others = [(); 8].map(|()| connect());
    for client in others.iter().chain([&first]) {
        assert_eq!(&block_on(client.call(ECHO, "hi")).unwrap()[..], b"hi");
    }
    assert_eq!(threads_named(""), threads);
}

fn a_client_with_handlers_is_called_back() {
    const ASK: Method = Method::new("ask");
    let asking = server().serve(ASK, async |request| {
        Ok(request.session().call(ECHO, "back").await?)
    });
    let endpoint = asking.listen(loopback()).unwrap();
    let address = endpoint.local_address().unwrap();
    let connect = Client::connect_with(server, move |endpoint| endpoint.connect(address));
    let client = run(&[&endpoint], connect).unwrap();
    assert_eq!(
        &run(&[&endpoint], client.call(ASK, ())).unwrap()[..],
        b"back"
    );
    drop((client, endpoint));
    wait_for_the_clients_thread();
}

fn a_shared_session_cancels_dropped_calls_and_fails_the_rest_with_its_endpoint() {
    const DOUBLE: Method<u32, u32> = Method::new("double");
    let doubling = server().serve_sync(DOUBLE, |number| 2 * *number);
    let local = Local::new(doubling, client().max_calls(1));
    let shared = local.session.client();
    let mut dropped = shared.call(HANG, ());
    assert!(poll_once(&mut dropped).is_pending());
    local.run_until(|| local.server.statistics().requests_received == 1);
    drop(dropped);
    let other = shared.clone();
    let thread = std::thread::spawn(move || block_on(other.call(DOUBLE, &21)));
    local.run_until(|| thread.is_finished());
    assert_eq!(thread.join().unwrap(), Ok(42));

    let (mut sent, mut queued) = (shared.call(HANG, ()), shared.call(ECHO, ()));
    assert!(poll_once(&mut sent).is_pending());
    local.run_until(|| local.server.statistics().requests_received == 3);
    assert!(poll_once(&mut queued).is_pending());
    drop(local);
    assert!(matches!(
        run(&[], sent),
        Err(CallError::OutcomeUnknown(Cause::Disconnected(_)))
    ));
    for unsent in [queued, shared.call(ECHO, ())] {
        assert!(matches!(
            run(&[], unsent),
            Err(CallError::NotSent(Cause::Disconnected(_)))
        ));
    }
}

/// Counts its wake-ups, and panics after one by the driver if it is to.
#[derive(Default)]
struct Task {
    wakes: AtomicUsize,
    panics: bool,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.wakes.fetch_add(1, Ordering::SeqCst);
        assert!(!(self.panics && is_on_the_driver()), "as planned");
    }
}

impl Task {
    /// Polls until `call` is ready, or has not asked to be polled again.
    fn run(self: &Arc<Self>, call: &mut ClientCall) -> Poll<Result<Payload, CallError>> {
        let (waker, deadline) = (self.clone().into(), Instant::now() + PATIENCE);
        loop {
            assert!(Instant::now() < deadline, "the call never rests");
            self.wakes.store(0, Ordering::SeqCst);
            let polled = call.poll_unpin(&mut Context::from_waker(&waker));
            if polled.is_ready() || self.wakes.load(Ordering::SeqCst) == 0 {
                return polled;
            }
        }
    }

    /// Polls again only when it is woken.
    fn finish(self: &Arc<Self>, mut call: ClientCall) -> Result<Payload, CallError> {
        loop {
            if let Poll::Ready(outcome) = self.run(&mut call) {
                return outcome;
            }
            self.wait();
        }
    }

    fn wait(&self) {
        let deadline = Instant::now() + PATIENCE;
        while self.wakes.load(Ordering::SeqCst) == 0 {
            assert!(Instant::now() < deadline, "the task is never woken");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn is_on_the_driver() -> bool {
    std::thread::current().name() == Some("rpc-driver")
}

fn a_waker_that_panics_keeps_no_other_call_asleep() {
    let peer = Peer::spawn("rpc_server");
    let client = block_on(Client::connect(peer.address)).unwrap();
    let (wakes, deadline) = (0.into(), Instant::now() + Duration::from_millis(300));
    let bad = Arc::new(Task {
        wakes,
        panics: true,
    });
    // The good one is between two bad ones, whichever way they are woken.
    let good = Arc::<Task>::default();
    let mut calls = [(); 3].map(|()| client.call(HANG, ()).deadline(deadline));
    let polled = [&bad, &good, &bad].into_iter().zip(&mut calls);
    let waiting = polled.map(|(task, call)| task.run(call).is_pending());
    if Vec::from_iter(waiting)[1] {
        good.wait();
    }
    let later = client.call(HANG, ()).timeout(Duration::from_millis(20));
    assert_mentions(good.finish(later).unwrap_err(), "it timed out");
}

fn a_pool_that_panics_on_the_driver_stops_no_other_client() {
    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    struct Panicking;
    impl Home for Panicking {
        fn take_back(_: Block) {
            let panics = is_on_the_driver() && !HAS_PANICKED.swap(true, Ordering::SeqCst);
            assert!(!panics, "as planned");
        }

        fn tag(&self) -> u64 {
            0
        }
    }
    let peers = [(); 2].map(|()| Peer::spawn("rpc_server"));
    let connect = |peer: &Peer| block_on(Client::connect(peer.address)).unwrap();
    let ([first, second], [leaving, _staying]) = (peers.each_ref().map(connect), peers);
    let block = Block::carve(first.domain(), 1 << 16, 1, Panicking).unwrap();
    let mut request = Buffer::from(block.into_iter().next().unwrap());
    request.resize(1 << 16, 1).unwrap();
    let mut abandoned = first.call(HANG, ()).bulk(request);
    let (task, deadline) = (Arc::<Task>::default(), Instant::now() + PATIENCE);
    assert!(task.run(&mut abandoned).is_pending());
    drop(leaving);
    while !HAS_PANICKED.load(Ordering::SeqCst) {
        assert!(Instant::now() < deadline, "the buffer never came back");
        std::thread::sleep(Duration::from_millis(5));
    }
    let later = second.call(HANG, ()).timeout(Duration::from_millis(20));
    assert_mentions(task.finish(later).unwrap_err(), "it timed out");
}

/// The device fails in each of the first turns of a call, of which one is the last before it rests.
#[allow(unsafe_code, reason = "replaces a verb of the device")]
fn a_call_learns_of_a_device_that_fails_in_any_of_its_turns() {
    type PollVerb = unsafe extern "C" fn(*mut sys::ibv_cq, i32, *mut sys::ibv_wc) -> i32;
    static REAL: std::sync::OnceLock<PollVerb> = std::sync::OnceLock::new();
    thread_local!(static POLLS_LEFT: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });
    unsafe extern "C" fn poll(queue: *mut sys::ibv_cq, most: i32, to: *mut sys::ibv_wc) -> i32 {
        match POLLS_LEFT.replace(POLLS_LEFT.get().saturating_sub(1)) {
            1 => -1,
            // SAFETY: the arguments are the caller's own.
            _ => unsafe { REAL.get().unwrap()(queue, most, to) },
        }
    }
    let (peer, domain) = (Peer::spawn("rpc_server"), domain());
    // SAFETY: the context is live, and has no queue to poll yet.
    let real = unsafe { (*domain.device().as_raw()).ops.poll_cq.replace(poll) };
    REAL.set(real.unwrap()).unwrap();
    let mut failures = 0;
    for polls in 1..=40 {
        let (domain, address) = (domain.clone(), peer.address);
        let settings = move || client().domain(&domain).spin_time(Duration::ZERO);
        let connect = Client::connect_with(settings, move |endpoint| endpoint.connect(address));
        let (mut call, task) = (
            block_on(connect).unwrap().call(HANG, ()),
            Arc::<Task>::default(),
        );
        POLLS_LEFT.set(polls);
        let polled = task.run(&mut call);
        if POLLS_LEFT.replace(0) == 0 {
            assert!(matches!(polled, Poll::Ready(Err(_))), "at poll {polls}");
            failures += 1;
        }
    }
    assert!(failures >= 3, "only {failures} polls failed");
}

roles!(TESTS:
    a_waker_that_panics_keeps_no_other_call_asleep,
    a_pool_that_panics_on_the_driver_stops_no_other_client,
    a_call_learns_of_a_device_that_fails_in_any_of_its_turns,
    further_clients_take_no_further_thread,
    a_client_with_handlers_is_called_back,
    tasks_on_many_threads_share_one_client_and_its_thread_ends_with_it,
    a_client_that_cannot_connect_or_is_given_up_leaves_no_thread,
    a_shared_session_cancels_dropped_calls_and_fails_the_rest_with_its_endpoint,
);
