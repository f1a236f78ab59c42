//! Protocol machines joined by queues, and the bytes that they exchange.

mod bytes;
mod device;
mod idle;
mod peer;
mod queued;
mod simulation;

use std::time::{Duration, Instant};

use super::*;
use crate::payload::StreamPart;

const HELLO: Hello = Hello {
    message_size: 256,
    credits: 4,
    max_calls: 3,
    max_payload: 0x0304,
    peer_timeout: Duration::from_secs(5),
    has_stream_slots: false,
    takes_pieces: false,
};

fn machine() -> Protocol {
    let mut protocol = Protocol::default();
    protocol.open(&HELLO, &HELLO);
    protocol
}

fn of_stream(part: StreamPart) -> Box<Extras> {
    Box::new(Extras {
        of_stream: Some(part),
        ..Extras::default()
    })
}

fn messages(protocol: &mut Protocol, most: usize) -> Vec<Vec<u8>> {
    let send = || {
        let message = protocol.next_message()?.to_vec();
        protocol.message_sent();
        Some(message)
    };
    std::iter::from_fn(send).take(most).collect()
}

/// Method 0 is the only unknown one.
fn requests<'a>(
    protocol: &mut Protocol,
    message: &'a [u8],
    now: Instant,
) -> Result<Vec<Arrival<&'a [u8]>>, Violation> {
    let mut frames = protocol.receive(message)?;
    let find = |method| (method != 0).then_some(0);
    std::iter::from_fn(|| protocol.next_request(&mut frames, find, || now).transpose()).collect()
}
