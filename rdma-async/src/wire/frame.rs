//! The contents of one SEND: a header, up to five words, and for some kinds a payload.

use std::time::Duration;

use rdma_core::{RemoteRegion, Rights};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Violation;
use super::flow::Refund;

pub(crate) const HEADER_BYTES: usize = size_of::<Header>();
const MALFORMED: Violation = "it sent a malformed frame";

const WHOLE: u8 = 1;
const FIRST: u8 = 2;
const MORE: u8 = 3;
const ABORT: u8 = 4;
const NOTICE: u8 = 5;
const NOTHING: u8 = 6;
const FINISH: u8 = 7;
const BYE: u8 = 8;
const BARRIER: u8 = 9;
const REQUEST: u8 = 10;
const LEND: u8 = 11;
const DECLINE: u8 = 12;
const RENEW: u8 = 13;
const RENEWED: u8 = 14;
const RELEASE: u8 = 15;
const RECALL: u8 = 16;
const PROBE: u8 = 17;
const PART: u8 = 18;
const TAG: u8 = 19;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    kind: u8,
    flag: u8,
    credits: U16,
    window: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LongestHead(Header, [U64; 5]);

/// A frame's bytes up to its payload.
pub(crate) struct Head {
    raw: LongestHead,
    words: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// The payload is a message.
    Whole,
    /// The payload begins a message of this length.
    First(u64),
    /// The payload continues it.
    More,
    /// The sender has given up the message that it began.
    Abort,
    Notice(Notice),
    /// A heartbeat, or only a refund.
    Nothing,
    /// No more messages follow.
    Finish,
    /// Nothing more follows.
    Bye,
    /// The sender has reached the barrier of this number.
    Barrier(u64),
    Lease(u64, LeaseFrame),
    /// On iWARP, the address and the key of a byte that may be read.
    Probe(u64, u32),
    /// The payload begins or continues the sender's part of a broadcast or an all-gather.
    Part {
        length: u64,
        root: u64,
    },
}

/// The writes before it have landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Notice {
    pub(crate) immediate: u32,
    pub(crate) bytes: u64,
    /// A striped write sends this many notices, which have the same `group`.
    pub(crate) parts: u32,
    pub(crate) group: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeaseFrame {
    Request(LeaseRequest),
    /// An offer, or the answer to a request.
    Lend(LeaseGrant),
    Decline(Decline),
    Renew,
    /// Whether it was.
    Renewed(bool),
    Release(Release),
    /// The owner wants its memory back.
    Recall,
    /// That of the offer which follows.
    Tag(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Release {
    Dropped,
    HandedBack,
    Expired,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LeaseRequest {
    pub(crate) length: u64,
    pub(crate) rights: Rights,
    pub(crate) duration: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LeaseGrant {
    pub(crate) region: RemoteRegion,
    pub(crate) rights: Rights,
    pub(crate) duration: Duration,
    pub(crate) scope: Scope,
}

/// What a key is meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Connection,
    /// Every connection to the owner's protection domain.
    Domain,
    /// Reading the connection's next message.
    Message,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decline {
    Quota,
    Rights,
    Memory,
}

impl Notice {
    /// For a write that is not striped.
    pub(crate) fn lone(immediate: u32, bytes: u64) -> Self {
        Self {
            immediate,
            bytes,
            parts: 1,
            group: 0,
        }
    }
}

impl Decline {
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::Quota => "it would exceed the peer's `lending_quota` or its number of leases",
            Self::Rights => "the peer's `lending_rights` or its device do not allow those rights",
            Self::Memory => "the peer cannot register that much",
        }
    }
}

impl Frame {
    #[inline]
    pub(crate) fn encode(self) -> Head {
        match self {
            Self::Whole => Head::new(WHOLE, 0, []),
            Self::First(length) => Head::new(FIRST, 0, [length]),
            Self::More => Head::new(MORE, 0, []),
            Self::Abort => Head::new(ABORT, 0, []),
            Self::Notice(notice) => {
                let first = pack(notice.immediate, notice.parts);
                Head::new(NOTICE, 0, [first, notice.bytes, notice.group])
            }
            Self::Nothing => Head::new(NOTHING, 0, []),
            Self::Finish => Head::new(FINISH, 0, []),
            Self::Bye => Head::new(BYE, 0, []),
            Self::Barrier(number) => Head::new(BARRIER, 0, [number]),
            Self::Lease(id, frame) => frame.encode(id),
            Self::Probe(address, key) => Head::new(PROBE, 0, [address, key.into()]),
            Self::Part { length, root } => Head::new(PART, 0, [length, root]),
        }
    }

    /// Also gives the payload.
    #[inline]
    pub(crate) fn decode(bytes: &[u8]) -> Result<(Refund, Self, &[u8]), Violation> {
        let (header, mut rest) = Header::ref_from_prefix(bytes).map_err(|_| MALFORMED)?;
        let frame = match header.kind {
            WHOLE => Self::Whole,
            FIRST => Self::First(word(&mut rest)?),
            MORE => Self::More,
            _ => Self::decode_control(header, &mut rest)?,
        };
        let refund = Refund {
            credits: header.credits.get(),
            window: header.window.get(),
        };
        Ok((refund, frame, rest))
    }

    fn decode_control(header: &Header, rest: &mut &[u8]) -> Result<Self, Violation> {
        let frame = match header.kind {
            ABORT => Self::Abort,
            NOTICE => {
                let (immediate, parts) = unpack(word(rest)?);
                Self::Notice(Notice {
                    immediate,
                    parts,
                    bytes: word(rest)?,
                    group: word(rest)?,
                })
            }
            NOTHING => Self::Nothing,
            FINISH => Self::Finish,
            BYE => Self::Bye,
            BARRIER => Self::Barrier(word(rest)?),
            PROBE => Self::Probe(word(rest)?, word(rest)?.try_into().map_err(|_| MALFORMED)?),
            PART => {
                let (length, root) = (word(rest)?, word(rest)?);
                return Ok(Self::Part { length, root });
            }
            _ => Self::Lease(word(rest)?, LeaseFrame::decode(header, rest)?),
        };
        rest.is_empty().then_some(frame).ok_or(MALFORMED)
    }
}

impl LeaseFrame {
    fn encode(self, id: u64) -> Head {
        let micros = |duration: Duration| u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
        match self {
            Self::Request(LeaseRequest {
                length,
                rights,
                duration,
            }) => {
                let words = [id, length, rights.bits().into(), micros(duration)];
                Head::new(REQUEST, 0, words)
            }
            Self::Lend(terms) => {
                let (region, duration) = (terms.region, micros(terms.duration));
                let access = pack(terms.rights.bits(), region.key);
                let words = [id, region.length, access, duration, region.address];
                Head::new(LEND, terms.scope as u8, words)
            }
            Self::Decline(why) => Head::new(DECLINE, why as u8, [id]),
            Self::Renew => Head::new(RENEW, 0, [id]),
            Self::Renewed(renewed) => Head::new(RENEWED, renewed.into(), [id]),
            Self::Release(why) => Head::new(RELEASE, why as u8, [id]),
            Self::Recall => Head::new(RECALL, 0, [id]),
            Self::Tag(tag) => Head::new(TAG, 0, [id, tag]),
        }
    }

    fn decode(header: &Header, rest: &mut &[u8]) -> Result<Self, Violation> {
        Ok(match header.kind {
            REQUEST | LEND => {
                let (length, (rights, key)) = (word(rest)?, unpack(word(rest)?));
                let rights = Rights::from_bits(rights).ok_or(MALFORMED)?;
                let duration = Duration::from_micros(word(rest)?);
                if header.kind == REQUEST {
                    return Ok(Self::Request(LeaseRequest {
                        length,
                        rights,
                        duration,
                    }));
                }
                let address = word(rest)?;
                address.checked_add(length).ok_or(MALFORMED)?;
                let scopes = [Scope::Connection, Scope::Domain, Scope::Message];
                Self::Lend(LeaseGrant {
                    region: RemoteRegion {
                        address,
                        length,
                        key,
                    },
                    rights,
                    duration,
                    scope: *scopes.get(usize::from(header.flag)).ok_or(MALFORMED)?,
                })
            }
            DECLINE => {
                let reasons = [Decline::Quota, Decline::Rights, Decline::Memory];
                Self::Decline(*reasons.get(usize::from(header.flag)).ok_or(MALFORMED)?)
            }
            RENEW => Self::Renew,
            RENEWED => Self::Renewed(header.flag != 0),
            RELEASE => {
                let reasons = [Release::Dropped, Release::HandedBack, Release::Expired];
                Self::Release(*reasons.get(usize::from(header.flag)).ok_or(MALFORMED)?)
            }
            RECALL => Self::Recall,
            TAG => Self::Tag(word(rest)?),
            _ => return Err(MALFORMED),
        })
    }
}

impl Head {
    #[inline]
    fn new<const WORDS: usize>(kind: u8, flag: u8, words: [u64; WORDS]) -> Self {
        let mut raw = LongestHead::new_zeroed();
        (raw.0.kind, raw.0.flag) = (kind, flag);
        raw.1[..WORDS].copy_from_slice(&words.map(U64::new));
        Self { raw, words: WORDS }
    }

    #[inline]
    pub(crate) fn carry(&mut self, refund: Refund) {
        (self.raw.0.credits, self.raw.0.window) = (refund.credits.into(), refund.window.into());
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.raw.as_bytes()[..HEADER_BYTES + 8 * self.words]
    }
}

#[inline]
fn word(rest: &mut &[u8]) -> Result<u64, Violation> {
    let (word, after) = rest.split_first_chunk().ok_or(MALFORMED)?;
    *rest = after;
    Ok(u64::from_le_bytes(*word))
}

fn pack(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn unpack(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    const REFUND: Refund = Refund {
        credits: 0x102,
        window: 0x0304_0506,
    };

    /// Each kind, with its kind, flag and words on the wire.
    fn golden() -> Vec<(Frame, [u8; 2], Vec<u64>)> {
        let lease = |frame| Frame::Lease(9, frame);
        let (rights, duration) = (Rights::READ_WRITE, Duration::from_millis(2));
        let notice = Notice {
            immediate: 1,
            parts: 2,
            bytes: 3,
            group: 4,
        };
        let request = LeaseFrame::Request(LeaseRequest {
            length: 7,
            rights,
            duration,
        });
        let lend = |scope| {
            LeaseFrame::Lend(LeaseGrant {
                region: RemoteRegion {
                    address: 8,
                    length: 7,
                    key: 5,
                },
                rights,
                duration,
                scope,
            })
        };
        let lent = vec![9, 7, 5 << 32 | 6, 2000, 8];
        let release = LeaseFrame::Release(Release::HandedBack);
        vec![
            (Frame::Whole, [1, 0], vec![]),
            (Frame::First(77), [2, 0], vec![77]),
            (Frame::More, [3, 0], vec![]),
            (Frame::Abort, [4, 0], vec![]),
            (Frame::Notice(notice), [5, 0], vec![2 << 32 | 1, 3, 4]),
            (Frame::Nothing, [6, 0], vec![]),
            (Frame::Finish, [7, 0], vec![]),
            (Frame::Bye, [8, 0], vec![]),
            (Frame::Barrier(3), [9, 0], vec![3]),
            (lease(request), [10, 0], vec![9, 7, 6, 2000]),
            (lease(lend(Scope::Domain)), [11, 1], lent.clone()),
            (lease(lend(Scope::Message)), [11, 2], lent),
            (
                lease(LeaseFrame::Decline(Decline::Memory)),
                [12, 2],
                vec![9],
            ),
            (lease(LeaseFrame::Renew), [13, 0], vec![9]),
            (lease(LeaseFrame::Renewed(true)), [14, 1], vec![9]),
            (lease(release), [15, 1], vec![9]),
            (lease(LeaseFrame::Recall), [16, 0], vec![9]),
            (Frame::Probe(8, 5), [17, 0], vec![8, 5]),
            (Frame::Part { length: 7, root: 2 }, [18, 0], vec![7, 2]),
        ]
    }

    #[test]
    fn every_frame_matches_its_golden_bytes_and_is_refused_when_cut() {
        for (frame, start, words) in golden() {
            let words = words.into_iter().flat_map(u64::to_le_bytes);
            let bytes = Vec::from_iter(start.into_iter().chain([2, 1, 6, 5, 4, 3]).chain(words));
            let mut head = frame.encode();
            head.carry(REFUND);
            assert_eq!(head.bytes(), bytes);
            assert_eq!(Frame::decode(&bytes), Ok((REFUND, frame, &[][..])));
            for cut in 0..bytes.len() {
                assert_eq!(Frame::decode(&bytes[..cut]), Err(MALFORMED));
            }
        }
    }

    #[test]
    fn only_the_frames_of_messages_and_parts_have_a_payload() {
        for (frame, ..) in golden() {
            let bytes = [frame.encode().bytes(), b"extra"].concat();
            let payload = Frame::decode(&bytes).ok().map(|(.., payload)| payload);
            let has_one = matches!(
                frame,
                Frame::Whole | Frame::First(_) | Frame::More | Frame::Part { .. }
            );
            assert_eq!(payload, has_one.then_some(&b"extra"[..]));
        }
    }
}
