//! The workloads through the public RPC interface, with default settings and busy polling.

use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Poll, ready};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rdma_kit::mempool::Pool;
use rdma_kit::rpc::{Call, Endpoint, EndpointBuilder, Method};

use crate::measure::{LARGE_BYTES, Rate, Stopwatch, Workload, small_payload, stamp, stamp_of};

const ECHO: Method = Method::new("echo");
/// Replies with the small payload of the request's stamp.
const TAKE: Method = Method::new("take");

fn polling() -> EndpointBuilder {
    Endpoint::builder().spin_time(Duration::MAX)
}

pub fn serve(announce: fn(SocketAddr)) -> Result<()> {
    let endpoint = polling()
        .serve(ECHO, async |request| Ok(request.into_payload()))
        .serve(TAKE, async |request| {
            Ok(small_payload(
                stamp_of(&request).ok_or("a damaged request")?,
            ))
        })
        .listen("127.0.0.1:0")?;
    announce(endpoint.local_address().context("not listening")?);
    Ok(endpoint.block_on(pending())?)
}

pub fn measure(workload: Workload, server: SocketAddr, time: Duration) -> Result<Rate> {
    let endpoint = polling().build()?;
    let session = endpoint.block_on(endpoint.connect(server))??;
    let stopwatch = Stopwatch::new(workload, time);
    if workload != Workload::Bulk {
        return endpoint.block_on(keep_in_flight(workload, stopwatch, |number| {
            Ok(session.call(ECHO, small_payload(number)))
        }))?;
    }
    let pool = Pool::new(endpoint.domain(), LARGE_BYTES, workload.in_flight())?;
    endpoint.block_on(keep_in_flight(workload, stopwatch, |number| {
        let mut request = pool.try_take()?;
        request.set_len(LARGE_BYTES)?;
        stamp(&mut request, number);
        Ok(session.call(TAKE, request))
    }))?
}

/// Starts a new call whenever the oldest one ends.
async fn keep_in_flight(
    workload: Workload,
    mut stopwatch: Stopwatch,
    call: impl Fn(u64) -> Result<Call>,
) -> Result<Rate> {
    let window = workload.in_flight() as u64;
    let mut calls = (0..window).map(&call).collect::<Result<Vec<_>>>()?;
    let (mut oldest, mut unstarted) = (0, calls.len());
    poll_fn(|context| {
        for call in &mut calls[..std::mem::take(&mut unstarted)] {
            ensure_pending(Pin::new(call).poll(context))?;
        }
        loop {
            // The window is a power of two.
            let place = &mut calls[(oldest & (window - 1)) as usize];
            verify(&ready!(Pin::new(&mut *place).poll(context))?, oldest)?;
            if let Some(rate) = stopwatch.tick() {
                return Poll::Ready(Ok(rate));
            }
            *place = call(oldest + window)?;
            ensure_pending(Pin::new(place).poll(context))?;
            oldest += 1;
        }
    })
    .await
}

fn verify(reply: &[u8], number: u64) -> Result<()> {
    ensure!(
        reply == small_payload(number),
        "call {number} got the wrong reply"
    );
    Ok(())
}

fn ensure_pending<T: std::fmt::Debug>(first_poll: Poll<T>) -> Result<()> {
    ensure!(
        first_poll.is_pending(),
        "a call ended unsent: {first_poll:?}"
    );
    Ok(())
}
