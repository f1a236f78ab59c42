//! Two protocol machines joined by queues, and the bytes that they exchange.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use proptest::prelude::*;

use super::*;

const REGION: RemoteRegion = RemoteRegion {
    address: 0x0102,
    length: 0x0304,
    key: 0x0506,
};
const HELLO: Hello = Hello {
    message_size: 256,
    receives: 4,
    max_calls: 3,
    max_payload: 0x0304,
    peer_timeout: Duration::from_secs(5),
};

type Call = u32;

fn machine() -> Protocol<Call> {
    Protocol::new(&HELLO, &HELLO)
}

fn messages(protocol: &mut Protocol<Call>) -> Vec<Vec<u8>> {
    let mut sent = Vec::new();
    protocol.transmit(|message| {
        sent.push(message.into());
        true
    });
    sent
}

fn events<'a>(
    protocol: &mut Protocol<Call>,
    message: &'a [u8],
) -> Result<Vec<Event<'a, Call>>, Violation> {
    let mut frames = protocol.receive(message)?;
    let mut events = Vec::new();
    while let Some(frame) = frames.next_frame()? {
        events.extend(protocol.accept(frame)?);
    }
    Ok(events)
}

#[test]
fn the_hello_matches_its_golden_bytes() {
    let golden = b"RPC\x01\x00\x01\x04\x00\x03\x00\x88\x13\0\0\x04\x03\0\0\0\0\0\0";
    assert_eq!(HELLO.encode(), golden);
    assert_eq!(
        Hello::decode(&[&golden[..], b"added later"].concat()),
        Ok(HELLO)
    );
    assert!(
        Hello::decode(
            &Hello {
                receives: 1,
                ..HELLO
            }
            .encode()
        )
        .is_err()
    );
}

#[test]
fn every_frame_matches_its_golden_bytes() {
    const METHOD: &[u8] = b"\x09\0\0\0\0\0\0\0";
    const RANGE: &[u8] = b"\x02\x01\0\0\0\0\0\0\x04\x03\0\0\0\0\0\0\x06\x05\0\0";
    let golden: [(Body<'_>, &[&[u8]]); 9] = [
        (
            Body::Request {
                method: 9,
                payload: b"hi",
            },
            &[b"\x01\0\x07\0\x0a\0", METHOD, b"hi"],
        ),
        (
            Body::LargeRequest {
                method: 9,
                source: REGION,
            },
            &[b"\x02\0\x07\0\x1c\0", METHOD, RANGE],
        ),
        (Body::Cancel, &[b"\x03\0\x07\0\0\0"]),
        (Body::Sink(REGION), &[b"\x04\0\x07\0\x14\0", RANGE]),
        (Body::Pulled, &[b"\x05\0\x07\0\0\0"]),
        (Body::Offer(9), &[b"\x06\0\x07\0\x08\0", METHOD]),
        (Body::Reply(b"ok"), &[b"\x07\0\x07\0\x02\0ok"]),
        (Body::Written, &[b"\x08\0\x07\0\0\0"]),
        (
            Body::Failed(Failure::Refused, b"no"),
            &[b"\x09\x02\x07\0\x02\0no"],
        ),
    ];
    for (body, parts) in golden {
        let (frame, mut message) = (Frame { slot: 7, body }, vec![3, 0]);
        frame.encode(|_| &mut message);
        assert_eq!(message[2..], parts.concat());
        let (credits, mut frames) = frame::open(&message).unwrap();
        assert_eq!(
            (credits, frames.next_frame(), frames.next_frame()),
            (3, Ok(Some(frame)), Ok(None))
        );
    }
}

#[test]
fn frames_share_a_message_until_it_is_full() {
    let mut caller = machine();
    for (call, len) in [(0, 100), (1, 126), (2, 0)] {
        let slot = caller.reserve(call).unwrap();
        caller.request(slot, 0, &vec![0; len]);
    }
    assert_eq!(
        messages(&mut caller)
            .iter()
            .map(Vec::len)
            .collect::<Vec<_>>(),
        [256, 16]
    );
}

#[test]
fn a_peer_that_sends_past_its_credits_is_caught() {
    let mut protocol = machine();
    let verdicts = [(); 5].map(|()| events(&mut protocol, &frame::EMPTY_MESSAGE).is_ok());
    assert_eq!(verdicts, [true, true, true, true, false]);
}

#[test]
fn a_peer_that_never_takes_its_replies_cannot_grow_the_outbox_for_ever() {
    let mut server = machine();
    let request = b"\x01\0\0\0\x08\0\0\0\0\0\0\0\0\0";
    let flood = (0..100u16).try_for_each(|round| {
        // One credit back for each message of ours: just enough to be granted more.
        let returned = u16::from(round > 0 && round % 2 == 0);
        events(
            &mut server,
            &[&returned.to_le_bytes()[..], request].concat(),
        )?;
        server.reply(0, &[0; 240]);
        server.reposted();
        messages(&mut server);
        Ok(())
    });
    assert_eq!(
        flood,
        Err(Violation("it reuses slots without taking their replies"))
    );
}

/// What an endpoint would do next for a slot.
enum Duty {
    Pull(Slot),
    Answer(Slot),
    Write(Slot),
    Sink(Call),
}

/// One side, with the work that its events have left to do and the messages on their way to it.
struct Side {
    protocol: Protocol<Call>,
    inbox: VecDeque<Vec<u8>>,
    spent: usize,
    duties: VecDeque<Duty>,
    open: Vec<(Call, Slot)>,
    cancelled: BTreeSet<Call>,
    started: Call,
}

impl Side {
    fn new() -> Self {
        Self {
            protocol: machine(),
            inbox: VecDeque::new(),
            spent: 0,
            duties: VecDeque::new(),
            open: Vec::new(),
            cancelled: BTreeSet::new(),
            started: 0,
        }
    }

    fn start(&mut self, choice: u8) {
        let Some(slot) = self.protocol.reserve(self.started) else {
            return;
        };
        match choice {
            ..200 => self.protocol.request(slot, 0, &vec![0; choice.into()]),
            _ => self.protocol.large_request(slot, 0, REGION),
        }
        self.open.push((self.started, slot));
        self.started += 1;
    }

    fn cancel(&mut self, choice: u8) {
        if let Some(&(call, slot)) = self.open.get(usize::from(choice) % 4) {
            assert!(self.protocol.cancel(slot));
            self.cancelled.insert(call);
        }
    }

    fn receive(&mut self) -> bool {
        let Some(message) = self.inbox.pop_front() else {
            return false;
        };
        self.spent += 1;
        for event in events(&mut self.protocol, &message).unwrap() {
            match event {
                Event::Request { slot, .. } => self.duties.push_back(Duty::Answer(slot)),
                Event::LargeRequest { slot, .. } => self.duties.push_back(Duty::Pull(slot)),
                Event::Sink { slot, .. } => self.duties.push_back(Duty::Write(slot)),
                Event::Offer { call, .. } => self.duties.push_back(Duty::Sink(call)),
                Event::Cancel { slot } => {
                    self.duties.retain(|duty| !matches!(duty, Duty::Pull(own) | Duty::Answer(own) | Duty::Write(own) if *own == slot));
                    self.protocol.fail(slot, Failure::Cancelled, "");
                }
                Event::Ended { call, ending } => {
                    assert!(
                        !matches!(ending, Ending::Failed(..)) || self.cancelled.contains(&call)
                    );
                    assert_eq!(
                        self.open.extract_if(.., |(open, _)| *open == call).count(),
                        1,
                        "a call ended twice"
                    );
                }
                Event::Pulled { .. } => {}
            }
        }
        true
    }

    fn work(&mut self, choice: u8) -> bool {
        let Some(duty) = self
            .duties
            .remove(usize::from(choice) % self.duties.len().max(1))
        else {
            return false;
        };
        match duty {
            Duty::Pull(slot) => {
                self.protocol.pulled(slot);
                self.duties.push_back(Duty::Answer(slot));
            }
            Duty::Answer(slot) if choice < 200 => {
                self.protocol.reply(slot, &vec![0; choice.into()])
            }
            Duty::Answer(slot) => self.protocol.offer(slot, REGION.length as usize),
            Duty::Write(slot) => self.protocol.written(slot),
            Duty::Sink(call) => {
                if let Some(&(_, slot)) = self
                    .open
                    .iter()
                    .find(|(open, _)| *open == call && !self.cancelled.contains(open))
                {
                    self.protocol.sink(slot, REGION);
                }
            }
        }
        true
    }

    fn repost(&mut self) -> bool {
        (0..std::mem::take(&mut self.spent))
            .map(|_| self.protocol.reposted())
            .count()
            > 0
    }

    fn send_to(&mut self, peer: &mut Self) -> bool {
        let sent = messages(&mut self.protocol);
        let any = !sent.is_empty();
        peer.inbox.extend(sent);
        assert!(
            peer.inbox.len() + peer.spent <= HELLO.receives.into(),
            "a message found no receive"
        );
        any
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn under_any_schedule_every_call_ends_once_and_the_line_falls_quiet(steps in prop::collection::vec((any::<bool>(), 0..10, any::<u8>()), 0..300)) {
        let (mut left, mut right) = (Side::new(), Side::new());
        for (is_left, action, choice) in steps {
            let (side, peer) = if is_left { (&mut left, &mut right) } else { (&mut right, &mut left) };
            match action {
                0 | 1 => side.start(choice),
                2 if choice < 128 => side.cancel(choice),
                2 => side.protocol.request_heartbeat(),
                3 | 4 => drop(side.receive()),
                5 | 6 => drop(side.work(choice)),
                7 => drop(side.repost()),
                _ => drop(side.send_to(peer)),
            }
        }
        let turn = |side: &mut Side, peer: &mut Side| side.receive() | side.work(0) | side.repost() | side.send_to(peer);
        prop_assert!((0..200).any(|_| !(turn(&mut left, &mut right) | turn(&mut right, &mut left))), "credits go back and forth for ever");
        prop_assert!(left.open.is_empty() && right.open.is_empty(), "a call is stuck");
    }

    #[test]
    fn a_garbled_message_is_a_violation_or_names_only_real_calls_and_slots(frames in prop::collection::vec((0u8..11, 0u8..5, prop::sample::select(vec![0u8, 1, 8, 20, 28]), 0u8..4), 0..6)) {
        let mut protocol = machine();
        let slot = protocol.reserve(77).unwrap();
        protocol.large_request(slot, 0, REGION);
        let bytes = frames.iter().flat_map(|&(kind, slot, length, fill)| [vec![kind, fill, slot, 0, length, 0], vec![fill / 3; length.into()]].concat());
        let message: Vec<u8> = frame::EMPTY_MESSAGE.into_iter().chain(bytes).collect();
        for event in events(&mut protocol, &message).unwrap_or_default() {
            match event {
                Event::Pulled { call } | Event::Offer { call, .. } | Event::Ended { call, .. } => prop_assert_eq!(call, 77),
                Event::Request { slot, .. } | Event::LargeRequest { slot, .. } | Event::Cancel { slot } | Event::Sink { slot, .. } => prop_assert!(slot < HELLO.max_calls),
            }
        }
    }
}
