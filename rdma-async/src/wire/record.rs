//! What two peers tell each other, as one stream of bytes that outlives the connections which carry it.

use serde::{Deserialize, Serialize};

use super::Violation;

/// The longest message or notice.
pub(crate) const MAX_MESSAGE: usize = 1 << 20;
pub(crate) const MAX_TAG: usize = 1024;
pub(crate) const MAX_POOLS: usize = 256;
pub(crate) const MAX_RAILS: usize = 16;
/// How many transfers each side may have, and how many it may expect.
pub(crate) const MAX_TRANSFERS: usize = 1 << 16;

const MAX_RECORD: usize = MAX_MESSAGE + 4096;
/// An honest peer never lets this much go unacknowledged.
const MAX_UNACKNOWLEDGED: usize = 64 << 20;
const ACKNOWLEDGE_AFTER: u64 = 16 << 10;
/// The offset of a piece, and how much its sender has received.
const PIECE_HEADER: usize = 16;

/// The address and the key of a region.
pub(crate) type RegionKey = (u64, u32);

#[derive(Debug, Deserialize, Serialize, PartialEq)]
pub(crate) enum Record<'a> {
    Message(&'a [u8]),
    /// Messages and notices of this cost have been read.
    Refund(u64),
    /// The sender shares its next pool.
    Pool {
        tag: &'a str,
        rights: u32,
        regions: Vec<u64>,
    },
    /// The listener asks the dialer for a lane.
    OpenLane {
        lane: u64,
        rail: u8,
        pool: u32,
    },
    /// The lane may be used.
    Keys {
        lane: u64,
        is_near: bool,
        /// The one key is then that of a ring, whose slots must be reserved.
        is_staged: bool,
        keys: Vec<RegionKey>,
    },
    CloseLane(u64),
    /// No byte moves through the lane any more.
    LaneClosed {
        lane: u64,
        reason: &'a str,
    },
    /// A transfer of this identity may be started, once.
    Expect(u64),
    Progress {
        transfer: u64,
        moved: u64,
    },
    Ended {
        transfer: u64,
        moved: u64,
        outcome: Outcome,
        notice: Option<&'a [u8]>,
    },
    Cancel(u64),
    /// Answers that, once nothing of the transfer can land.
    Stopped(u64),
    /// Nothing more follows.
    Bye,
    /// Asks for a slot for these regions, offsets and lengths.
    Reserve {
        lane: u64,
        chunk: u64,
        is_read: bool,
        pieces: Vec<(usize, u64, usize)>,
    },
    /// For a read, the slot holds the pieces.
    Reserved {
        lane: u64,
        chunk: u64,
        offset: u64,
    },
    /// The slot has been read or written.
    Release {
        lane: u64,
        chunk: u64,
    },
    /// The pieces that were written are in the pool.
    Stored {
        lane: u64,
        chunk: u64,
    },
}

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
pub(crate) enum Outcome {
    Landed,
    Cancelled,
    TimedOut,
    Failed(String),
}

/// Both directions. A record is its length in four bytes, and then its bytes.
#[derive(Default)]
pub(crate) struct RecordStream {
    /// From the offset `first` on.
    outgoing: Vec<u8>,
    first: u64,
    acknowledged: u64,
    /// How far the present carrier has been given it.
    sent: u64,
    incoming: Vec<u8>,
    received: u64,
    /// What the peer has been told of that.
    told: u64,
    owes_acknowledgement: bool,
}

impl RecordStream {
    pub(crate) fn push(&mut self, record: &Record<'_>) {
        let start: usize = self.outgoing.len();
        self.outgoing.extend([0; 4]);
        let _cannot_fail = postcard::to_io(record, &mut self.outgoing);
        let length: u32 = (self.outgoing.len() - start - 4) as u32;
        self.outgoing[start..][..4].copy_from_slice(&length.to_le_bytes());
    }

    pub(crate) fn is_delivered(&self) -> bool {
        self.acknowledged == self.end()
    }

    pub(crate) fn acknowledge_now(&mut self) {
        self.owes_acknowledgement = true;
    }

    /// The last carrier may have lost whatever is unacknowledged.
    pub(crate) fn change_carrier(&mut self) {
        (self.sent, self.owes_acknowledgement) = (self.acknowledged, true);
    }

    pub(crate) fn has_output(&self) -> bool {
        self.sent < self.end() || self.owes_acknowledgement
    }

    /// Offers `send` pieces of at most `most` bytes, and tells whether it has taken all.
    pub(crate) fn drain(&mut self, most: usize, mut send: impl FnMut(&[u8]) -> bool) -> bool {
        while self.has_output() {
            let rest: &[u8] = &self.outgoing[(self.sent - self.first) as usize..];
            let bytes: &[u8] = &rest[..rest.len().min(most - PIECE_HEADER)];
            if !send(
                &[
                    &self.sent.to_le_bytes(),
                    &self.received.to_le_bytes(),
                    bytes,
                ]
                .concat(),
            ) {
                return false;
            }
            self.sent += bytes.len() as u64;
            (self.told, self.owes_acknowledgement) = (self.received, false);
        }
        true
    }

    /// Takes a piece from any carrier, past or present.
    pub(crate) fn take_piece(&mut self, piece: &[u8]) -> Result<(), Violation> {
        const MALFORMED: Violation = "it sent a piece that does not fit the stream";
        let (offset, rest) = piece.split_first_chunk().ok_or(MALFORMED)?;
        let (acknowledged, bytes) = rest.split_first_chunk().ok_or(MALFORMED)?;
        let known: u64 =
            (self.received.checked_sub(u64::from_le_bytes(*offset))).ok_or(MALFORMED)?;
        let new: &[u8] = &bytes[known.min(bytes.len() as u64) as usize..];
        self.incoming.extend_from_slice(new);
        self.received += new.len() as u64;
        self.owes_acknowledgement |= self.received - self.told >= ACKNOWLEDGE_AFTER;

        self.acknowledged = self.acknowledged.max(u64::from_le_bytes(*acknowledged));
        if self.acknowledged > self.end() {
            return Err(MALFORMED);
        }
        self.sent = self.sent.max(self.acknowledged);
        let spent: usize = (self.acknowledged - self.first) as usize;
        if 2 * spent >= self.outgoing.len() {
            self.outgoing.drain(..spent);
            self.first = self.acknowledged;
            rdma_core::conn::shrink(&mut self.outgoing);
        }
        Ok(())
    }

    /// Takes the bytes of the records that are complete, for [`Record::split`].
    pub(crate) fn take_records(&mut self) -> Result<Vec<u8>, Violation> {
        // Here, because a peer can also ask by dialing lanes, and send no piece at all.
        if self.end() - self.acknowledged > MAX_UNACKNOWLEDGED as u64 {
            return Err("it asks without taking the answers");
        }
        let mut end: usize = 0;
        while let Some(length) = self.incoming[end..].first_chunk() {
            let length: usize = u32::from_le_bytes(*length) as usize;
            if length > MAX_RECORD {
                return Err("it sent a record above the size limit");
            } else if end + 4 + length > self.incoming.len() {
                break;
            }
            end += 4 + length;
        }
        if end == 0 {
            return Ok(Vec::new());
        }
        let rest: Vec<u8> = self.incoming.split_off(end);
        Ok(std::mem::replace(&mut self.incoming, rest))
    }

    fn end(&self) -> u64 {
        self.first + self.outgoing.len() as u64
    }
}

impl<'a> Record<'a> {
    pub(crate) fn split(mut bytes: &'a [u8]) -> impl Iterator<Item = Result<Self, Violation>> {
        std::iter::from_fn(move || {
            let (length, rest) = bytes.split_first_chunk()?;
            let record: &[u8];
            (record, bytes) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            Some(postcard::from_bytes(record).map_err(|_| "it sent a malformed record"))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn records_arrive_once_and_in_order_whatever_becomes_of_the_carriers() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut sender, mut receiver) = (RecordStream::default(), RecordStream::default());
            let mut carriers = vec![VecDeque::<Vec<u8>>::new()];
            let text = |number: usize| vec![number as u8; number * 37 % 3000];
            let (mut pushed, mut arrived) = (0, 0);
            for step in 0..100_000 {
                let is_calm = step > 2000;
                match random.u8(..20) {
                    0..4 if !is_calm => {
                        sender.push(&Record::Message(&text(pushed)));
                        pushed += 1;
                    }
                    4 if !is_calm => {
                        // The old one still delivers some of what it has.
                        let old = carriers.last_mut().unwrap();
                        old.truncate(random.usize(..=old.len()));
                        carriers.push(VecDeque::new());
                        sender.change_carrier();
                    }
                    5 => drop(receiver.drain(64, |piece| sender.take_piece(piece).is_ok())),
                    6..9 => drop(sender.drain(random.usize(17..4096), |piece| {
                        carriers.last_mut().unwrap().push_back(piece.into());
                        true
                    })),
                    _ => {
                        let index = carriers.len() - 1 - random.usize(..carriers.len().min(2));
                        if let Some(piece) = carriers[index].pop_front() {
                            receiver.take_piece(&piece).unwrap();
                        }
                    }
                }
                for record in Record::split(&receiver.take_records().unwrap()) {
                    assert_eq!(record.unwrap(), Record::Message(&text(arrived)));
                    arrived += 1;
                }
                if is_calm && arrived == pushed {
                    break;
                }
            }
            assert_eq!(arrived, pushed, "seed {seed}");
        }
    }

    /// A lane's keys and its end are answers too, and asking for those takes no piece.
    #[test]
    fn answers_do_not_pile_up_for_a_peer_that_sends_no_piece() {
        let (mut stream, answer) = (RecordStream::default(), [0; 1 << 16]);
        while stream.end() <= MAX_UNACKNOWLEDGED as u64 {
            stream.take_records().unwrap();
            stream.push(&Record::Message(&answer));
        }
        assert!(stream.take_records().is_err());
    }

    #[test]
    fn gaps_false_acknowledgements_and_long_records_are_refused() {
        let piece = |offset: u64, acknowledged: u64, bytes: &[u8]| {
            [&offset.to_le_bytes(), &acknowledged.to_le_bytes(), bytes].concat()
        };
        for bad in [piece(1, 0, b"x"), piece(0, 1, b""), vec![0; 15]] {
            assert!(RecordStream::default().take_piece(&bad).is_err());
        }
        let mut stream = RecordStream::default();
        stream.take_piece(&piece(0, 0, &[0xff; 4])).unwrap();
        assert!(stream.take_records().is_err());
    }
}
