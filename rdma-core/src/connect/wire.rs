//! The bytes of the handshake. `docs/wire-format.md` describes them.

use std::borrow::Cow;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::offer::{Cause, MAX_OFFER, Offer};
use crate::{Gid, Mtu, QueueAddress};

const MAGIC: [u8; 4] = *b"RDMK";
const VERSION: u8 = 1;
/// The most application data that a hello or an accept carries.
pub(crate) const MAX_DATA: usize = 1024;
const MAX_BODY: usize = size_of::<Address>() + MAX_DATA;
pub(super) const MAX_MESSAGE: usize = size_of::<Header>() + MAX_OFFER + MAX_BODY;

const HELLO: u8 = 1;
const ACCEPT: u8 = 2;
const REJECT: u8 = 3;
const READY: u8 = 4;
/// These kinds are of version 2, and the others stay of version 1.
const HELLO_WITH_OFFER: u8 = 5;
const ACCEPT_OVER_TCP: u8 = 6;
const MOVE: u8 = 7;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: u8,
    kind: u8,
    length: U16,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Address {
    gid: [u8; 16],
    queue_pair: U32,
    first_packet: U32,
    lid: U16,
    gid_index: u8,
    mtu: u8,
    reads_served: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Hello(PeerInfo),
    Accept(PeerInfo),
    Reject(String),
    Ready,
    HelloWithOffer(Offer, PeerInfo),
    AcceptOverTcp(Cause, PeerInfo),
    /// Dial again from the port with this GID.
    Move(Gid),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct PeerInfo {
    pub(super) address: QueueAddress,
    pub(super) data: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Malformed {
    #[error("it does not speak the rdma-kit handshake")]
    Magic,
    #[error("handshake version {0} is not supported; this side speaks version {VERSION}")]
    Version(u8),
    #[error("it sent a malformed message")]
    Body,
}

const READY_MESSAGE: [u8; size_of::<Header>()] = zerocopy::transmute!(Header {
    magic: MAGIC,
    version: VERSION,
    kind: READY,
    length: U16::ZERO,
});

impl Message {
    pub(super) fn encode(&self) -> Cow<'static, [u8]> {
        let (kind, body): (u8, Vec<u8>) = match self {
            Self::Hello(info) => (HELLO, info.encode()),
            Self::Accept(info) => (ACCEPT, info.encode()),
            Self::Reject(reason) => (
                REJECT,
                reason[..reason.floor_char_boundary(MAX_DATA)].into(),
            ),
            Self::HelloWithOffer(offer, info) => {
                (HELLO_WITH_OFFER, [offer.encode(), info.encode()].concat())
            }
            Self::AcceptOverTcp(cause, info) => (
                ACCEPT_OVER_TCP,
                [vec![*cause as u8], info.encode()].concat(),
            ),
            Self::Move(gid) => (MOVE, gid.0.into()),
            // It is also the ping, and so must not allocate.
            Self::Ready => return Cow::Borrowed(&READY_MESSAGE),
        };
        let header = Header {
            magic: MAGIC,
            version: version_of(kind),
            kind,
            length: U16::new(body.len() as u16),
        };
        [header.as_bytes(), &body].concat().into()
    }

    /// The first message in `bytes` and its length, or `None` if more bytes are needed.
    pub(super) fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, Malformed> {
        if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
            return Err(Malformed::Magic);
        }
        let Ok((header, rest)) = Header::ref_from_prefix(bytes) else {
            return Ok(None);
        };
        // A rejection reads the same in every version, so that a mismatch can be explained.
        if header.version != version_of(header.kind) && header.kind != REJECT {
            return Err(Malformed::Version(header.version));
        }
        let length = usize::from(header.length.get());
        if length > MAX_BODY + MAX_OFFER * usize::from(header.version != VERSION) {
            return Err(Malformed::Body);
        }
        let Some(body) = rest.get(..length) else {
            return Ok(None);
        };
        let message = match header.kind {
            HELLO => Self::Hello(PeerInfo::decode(body)?),
            ACCEPT => Self::Accept(PeerInfo::decode(body)?),
            REJECT => Self::Reject(printable(body)),
            READY if body.is_empty() => Self::Ready,
            HELLO_WITH_OFFER => {
                let (offer, info) = Offer::decode(body).ok_or(Malformed::Body)?;
                Self::HelloWithOffer(offer, PeerInfo::decode(info)?)
            }
            ACCEPT_OVER_TCP => {
                let (&cause, info) = body.split_first().ok_or(Malformed::Body)?;
                Self::AcceptOverTcp(Cause::from_code(cause), PeerInfo::decode(info)?)
            }
            MOVE => Self::Move(Gid(body.try_into().map_err(|_| Malformed::Body)?)),
            _ => return Err(Malformed::Body),
        };
        Ok(Some((message, size_of::<Header>() + length)))
    }
}

fn version_of(kind: u8) -> u8 {
    VERSION + u8::from((HELLO_WITH_OFFER..=MOVE).contains(&kind))
}

/// A peer's text, with its control characters escaped so that it can go into a log.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        match character.is_control() {
            true => text.extend(character.escape_default()),
            false => text.push(character),
        }
    }
    text
}

impl PeerInfo {
    fn encode(&self) -> Vec<u8> {
        let QueueAddress {
            gid,
            gid_index,
            lid,
            queue_pair,
            first_packet,
            mtu,
            reads_served,
        } = self.address;
        let address = Address {
            gid: gid.0,
            queue_pair: queue_pair.into(),
            first_packet: first_packet.into(),
            lid: lid.into(),
            gid_index,
            mtu: mtu as u8,
            reads_served,
        };
        [address.as_bytes(), &self.data].concat()
    }

    fn decode(body: &[u8]) -> Result<Self, Malformed> {
        let (raw, data) = Address::ref_from_prefix(body).map_err(|_| Malformed::Body)?;
        if (raw.queue_pair.get() | raw.first_packet.get()) >> 24 != 0 || data.len() > MAX_DATA {
            return Err(Malformed::Body);
        }
        let address = QueueAddress {
            gid: Gid(raw.gid),
            gid_index: raw.gid_index,
            lid: raw.lid.get(),
            queue_pair: raw.queue_pair.get(),
            first_packet: raw.first_packet.get(),
            mtu: Mtu::from_code(raw.mtu.into()),
            reads_served: raw.reads_served,
        };
        Ok(Self {
            address,
            data: data.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const GOLDEN_HELLO: &[u8] = b"RDMK\x01\x01\x1f\x00\
        \x07\x07\x07\x07\x07\x07\x07\x07\x07\x07\x07\x07\x07\x07\x07\x07\
        \x56\x34\x12\x00\xef\xcd\xab\x00\x02\x01\x03\x05\x10hi";

    #[test]
    fn a_hello_matches_its_golden_bytes_and_may_arrive_in_pieces() {
        let address = QueueAddress {
            gid: Gid([7; 16]),
            gid_index: 3,
            lid: 0x102,
            queue_pair: 0x12_3456,
            first_packet: 0xab_cdef,
            mtu: Mtu::Bytes4096,
            reads_served: 16,
        };
        let hello = Message::Hello(PeerInfo {
            address,
            data: b"hi".into(),
        });
        assert_eq!(hello.encode(), GOLDEN_HELLO);
        for cut in 0..GOLDEN_HELLO.len() {
            assert_eq!(Message::decode(&GOLDEN_HELLO[..cut]), Ok(None));
        }
        assert_eq!(
            Message::decode(GOLDEN_HELLO),
            Ok(Some((hello, GOLDEN_HELLO.len())))
        );
    }

    #[test]
    fn the_messages_of_version_2_match_their_golden_bytes() {
        let Ok(Some((Message::Hello(info), _))) = Message::decode(GOLDEN_HELLO) else {
            panic!("the golden hello is one");
        };
        let (gid, body) = (Gid([9; 16]), &GOLDEN_HELLO[8..]);
        let offer = Offer {
            tcp: crate::Tcp::WithoutRdma,
            kind: super::super::PortKind::Roce,
            others: vec![super::super::OfferedPort {
                gid,
                kind: super::super::PortKind::Software,
            }],
        };
        for (message, bytes) in [
            (
                Message::HelloWithOffer(offer, info.clone()),
                [b"RDMK\x02\x05\x33\x00\x01\x02\x01\x00", &gid.0[..], body].concat(),
            ),
            (
                Message::AcceptOverTcp(Cause::OtherUser, info),
                [b"RDMK\x02\x06\x20\x00\x01", body].concat(),
            ),
            (
                Message::Move(gid),
                [b"RDMK\x02\x07\x10\x00", &gid.0[..]].concat(),
            ),
        ] {
            assert_eq!(message.encode(), bytes);
            for (index, byte) in (0..bytes.len()).flat_map(|at| [(at, 0), (at, 200)]) {
                let mut damaged = bytes.clone();
                damaged[index] = byte;
                crate::connect::fuzzing::handshake(&damaged);
            }
            assert_eq!(Message::decode(&bytes), Ok(Some((message, bytes.len()))));
        }
    }

    #[test]
    fn strangers_are_told_apart_from_their_first_bytes() {
        assert_eq!(Message::decode(b"G"), Err(Malformed::Magic));
        assert_eq!(
            Message::decode(b"RDMK\x02\x01\x00\x00"),
            Err(Malformed::Version(2))
        );
        assert_eq!(
            Message::decode(b"RDMK\x01\x01\xff\xff"),
            Err(Malformed::Body)
        );
        assert_eq!(
            Message::decode(b"RDMK\x02\x03\x02\x00no"),
            Ok(Some((Message::Reject("no".into()), 10)))
        );
    }

    #[test]
    fn a_reason_cannot_forge_a_line_of_a_log() {
        let bytes = Message::Reject("no\n\x1b[2Jé".into()).encode();
        let expected = Message::Reject(r"no\n\u{1b}[2Jé".into());
        assert_eq!(Message::decode(&bytes), Ok(Some((expected, bytes.len()))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_message_never_claims_more_bytes_than_arrived(index in 0..GOLDEN_HELLO.len(), byte: u8, extra: Vec<u8>) {
            let mut bytes = [GOLDEN_HELLO, &extra].concat();
            bytes[index] = byte;
            crate::connect::fuzzing::handshake(&bytes);
        }
    }
}
