//! The 32 B echo with 32 calls in flight, on rrppcc.

#[allow(unused, reason = "shared with probes that have more workloads")]
#[path = "../../../rows/probe/mod.rs"]
mod probe;
mod sysfs;

use std::cell::Cell;
use std::future::poll_fn;
use std::net::{SocketAddr, UdpSocket};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rrppcc::{MsgBuf, Nexus, Rpc};

use probe::payload::{self, SMALL_BYTES};
use probe::{Figures, Role, Stopwatch, Task};

const IN_FLIGHT: usize = 32;
/// rrppcc queues any more.
const CALLS_PER_SESSION: usize = 8;
const ECHO: u8 = 1;
const RPC_ID: u16 = 1;

fn main() -> Result<()> {
    let task = Task::begin()?;
    let address = UdpSocket::bind("127.0.0.1:0")?.local_addr()?;
    let nexus = Nexus::new(address);
    let mut rpc = Rpc::new(&nexus, RPC_ID, &probe::device_name()?, 1);
    match task.role {
        Role::Server => {
            rpc.set_handler(ECHO, async |request| {
                let mut reply = request.pre_resp_buf();
                fill(&mut reply, bytes_of(request.req_buf()));
                reply
            });
            probe::announce(address);
            loop {
                rpc.progress();
            }
        }
        Role::Client(server) => probe::finish(measure(&rpc, server, task.time)?),
        Role::Alone => bail!("it needs a server"),
    }
}

fn measure(rpc: &Rpc, server: SocketAddr, time: Duration) -> Result<Figures> {
    let mut context = Context::from_waker(Waker::noop());
    let mut sessions = Vec::new();
    for _ in 0..IN_FLIGHT / CALLS_PER_SESSION {
        let session = rpc.create_session(server, RPC_ID);
        {
            let mut connecting = pin!(session.connect());
            while connecting.as_mut().poll(&mut context).is_pending() {}
        }
        ensure!(session.is_connected(), "the server refused a session");
        sessions.push(session);
    }
    let started = Cell::new(0);
    let keep_calling = async |index: usize| -> Result<()> {
        let session = &sessions[index / CALLS_PER_SESSION];
        let [mut request, mut reply] = [(); 2].map(|()| rpc.alloc_msgbuf(SMALL_BYTES));
        loop {
            let number = started.replace(started.get() + 1);
            fill(&mut request, &payload::small(number));
            let call = session.request(ECHO, &request, &mut reply);
            yield_once().await;
            call.await;
            payload::verify_small(bytes_of(&reply), number)?;
        }
    };
    let mut callers = Vec::from_iter((0..IN_FLIGHT).map(|index| Box::pin(keep_calling(index))));

    // Only the oldest call is polled, so that the new calls of a burst of replies leave together.
    let mut stopwatch = Stopwatch::for_rate(time);
    loop {
        let before = started.get();
        let oldest = &mut callers[before as usize % IN_FLIGHT];
        if let Poll::Ready(failure) = oldest.as_mut().poll(&mut context) {
            failure?;
        }
        if started.get() != before
            && let Some(figures) = stopwatch.tick()
        {
            return Ok(figures);
        }
    }
}

fn yield_once() -> impl Future<Output = ()> {
    let mut state = Poll::Pending;
    poll_fn(move |_| std::mem::replace(&mut state, Poll::Ready(())))
}

fn bytes_of(buffer: &MsgBuf) -> &[u8] {
    // SAFETY: a buffer holds `len` bytes, and this one is not being received into.
    unsafe { std::slice::from_raw_parts(buffer.as_ptr(), buffer.len()) }
}

fn fill(buffer: &mut MsgBuf, bytes: &[u8]) {
    buffer.set_len(bytes.len());
    // SAFETY: `set_len` has checked the capacity, and the buffer is not in flight.
    unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.as_mut_ptr(), bytes.len()) };
}
