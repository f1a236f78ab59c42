//! Runs a test on each runtime, and connects pairs.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::pin::pin;
use std::time::{Duration, Instant};

use async_io::Timer;
use futures_util::future::{Either, select};
use rdma_kit::net::{Connection, Message, Node, Options};
use rdma_kit::soft::{DEVICE_NAME, Faults};
use rdma_kit::{Buffer, Device};
use tokio::runtime::{Builder, Runtime};

use crate::support::harness::{check_for_leaks, pass_with_leaks, skip};
use crate::support::{PATIENCE, loopback};

/// Long enough for something that is about to happen to do so.
pub const MOMENT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub enum Executor {
    TokioOneThread,
    TokioThreads,
    AsyncIo,
}

impl Executor {
    pub fn run(self, test: impl Future<Output = ()>) {
        let test = async { within(4 * PATIENCE, test).await.expect("the test is stuck") };
        match self {
            Self::TokioOneThread => {
                tokio_runtime(&mut Builder::new_current_thread()).block_on(test)
            }
            Self::TokioThreads => {
                tokio_runtime(Builder::new_multi_thread().worker_threads(2)).block_on(test)
            }
            Self::AsyncIo => async_io::block_on(test),
        }
    }
}

pub fn tokio_runtime(builder: &mut Builder) -> Runtime {
    builder.enable_all().build().unwrap()
}

pub fn on_each_runtime(test: impl AsyncFn()) {
    // The short forms that CI runs set it.
    if std::env::var_os("RDMA_TEST_ONE_RUNTIME").is_some() {
        return on(&[Executor::TokioThreads], test);
    }
    on(
        &[
            Executor::TokioOneThread,
            Executor::TokioThreads,
            Executor::AsyncIo,
        ],
        test,
    );
}

/// For what does not depend on the runtime, and is slow.
pub fn on_one_runtime(test: impl AsyncFn()) {
    on(&[Executor::TokioOneThread], test);
}

pub fn on(executors: &[Executor], test: impl AsyncFn()) {
    without_leaks(|| {
        for executor in executors {
            eprintln!("on {executor:?}");
            executor.run(test());
        }
    });
}

/// The reactors keep descriptors for good, so leaks are counted from after their first use.
pub fn without_leaks(body: impl FnOnce()) {
    drop(tokio_runtime(&mut Builder::new_current_thread()));
    turn_async_io();
    check_for_leaks(|| {
        body();
        turn_async_io();
        // A node's own thread ends a moment after its last handle.
        async_io::block_on(eventually("all memory is deregistered", || {
            rdma_kit::registered_bytes() == 0
        }));
    });
    pass_with_leaks();
}

/// Starts its reactor, and has it drop the wakers of cancelled timers, which keep tokio's descriptors.
fn turn_async_io() {
    let (socket, _other) = async_io::Async::<std::os::unix::net::UnixStream>::pair().unwrap();
    async_io::block_on(socket.writable()).unwrap();
}

pub async fn within<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    match select(pin!(future), Timer::after(limit)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

pub async fn pause(time: Duration) {
    Timer::after(time).await;
}

pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        pause(Duration::from_millis(1)).await;
    }
}

/// The defaults, but a stalled test machine is not taken for a frozen peer.
pub fn options() -> Options {
    Options::new()
        .peer_timeout(PATIENCE)
        .connect_timeout(PATIENCE)
}

/// A client and a server, each on a node and a device context of its own.
pub async fn pair() -> (Connection, Connection) {
    pair_with(&options()).await
}

pub async fn pair_with(options: &Options) -> (Connection, Connection) {
    pair_on(&Node::new().unwrap(), &Node::new().unwrap(), options).await
}

pub async fn pair_on(client: &Node, server: &Node, options: &Options) -> (Connection, Connection) {
    let listener = server.listen_with(loopback(), options).await.unwrap();
    let client = client.connect_with(listener.local_address(), options).await;
    (client.unwrap(), listener.accept().await.unwrap())
}

pub async fn next(connection: &Connection) -> Message {
    connection.receive().await.unwrap().expect("a message")
}

pub async fn assert_works(one: &Connection, other: &Connection) {
    for (from, to) in [(one, other), (other, one)] {
        from.send(b"still there").await.unwrap();
        assert_eq!(&next(to).await[..], b"still there");
    }
}

pub fn holding(connection: &Connection, bytes: &[u8]) -> Buffer {
    let mut buffer = empty(connection, bytes.len());
    buffer.extend_from_slice(bytes).unwrap();
    buffer
}

pub fn empty(connection: &Connection, capacity: usize) -> Buffer {
    connection.allocator().try_allocate(capacity).unwrap()
}

pub fn is_soft0() -> bool {
    Device::open_default().unwrap().name() == DEVICE_NAME
}

/// For a time limit that a test waits out, but must first beat. Other devices may be emulated.
pub fn brief() -> Duration {
    Duration::from_secs(if is_soft0() { 1 } else { 4 })
}

pub fn require_soft0() {
    if !is_soft0() {
        skip("only the software device can provoke this");
    }
}

pub fn faults(node: &Node) -> Faults {
    Faults::of(node.device().as_raw()).expect("the device is soft0")
}

/// The bytes of the node's allocator that anything holds.
pub fn in_use(node: &Node) -> usize {
    node.allocator().statistics().in_use
}

/// An address of this host on which nothing listens, and which no other test is given for a minute.
pub fn free_address() -> SocketAddr {
    let listener = TcpListener::bind(loopback()).unwrap();
    let address = listener.local_addr().unwrap();
    // The side that closes first stays in TIME_WAIT. Then only a listener that names the port gets it.
    let _client = TcpStream::connect(address).unwrap();
    drop(listener.accept().unwrap());
    address
}
