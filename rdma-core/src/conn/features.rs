//! The bytes that follow an engine's hello, which peers of the first release ignore.

use std::hash::{BuildHasher, Hash, RandomState};

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Device, QueueAddress, QueuePair};

bitflags::bitflags! {
    /// What a side understands. A feature is used only if both have it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct Features: u32 {
        /// The dialer repeats *ready* on the socket, so that no proxy takes it for idle.
        const PINGS = 1 << 0;
        /// All connections with the same two tokens share their heartbeats.
        const SHARED_HEARTBEATS = 1 << 1;
        /// In a mesh, a rank tells rank 0 its own address as well as its port.
        const MESH_ADDRESSES = 1 << 2;
        /// It retries without limit when the receiver is not ready, so its peer may promise more
        /// receives than it posts. A dialer may name a [`Second`] queue pair that does so.
        const SHARED_RECEIVES = 1 << 3;
        /// In `net`, a message may be lent, for the receiver to read.
        const LENT_MESSAGES = 1 << 4;
        /// In a mesh, it takes the parts of broadcasts and all-gathers.
        const PARTS = 1 << 5;
        /// In `net`, an offer may have a tag.
        const TAGS = 1 << 6;
        /// An RPC payload may be granted in pieces, as the server asks for them.
        const PIECES = 1 << 8;
        /// An RPC listener has further call slots, for streams. Only one with streams announces it.
        const STREAM_SLOTS = 1 << 16;
    }
}

impl Features {
    /// Those that every side announces.
    pub(super) const USUAL: Self = Self::all().difference(Self::STREAM_SLOTS);

    /// Less those that `queue_pair` is not set up for.
    pub(super) fn on(mut self, queue_pair: &QueuePair) -> Self {
        self.set(
            Self::SHARED_RECEIVES,
            queue_pair
                .settings()
                .retries_for_ever(queue_pair.domain().device().limits()),
        );
        self
    }
}

/// It goes into a token, because a heartbeat says nothing of the way through other ports.
pub(super) fn port_of(queue_pair: &QueuePair) -> (usize, u8) {
    let device: &Device = queue_pair.domain().device();
    (device.as_raw().addr(), device.port_number())
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Raw {
    features: U32,
    token: U64,
}

/// A dialer's other queue pair, which a listener that knows of it connects to instead. It follows
/// the dialer's trailer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Second {
    number: U32,
    first_packet: U32,
}

const TAIL_OFFSET: usize = size_of::<Raw>() + size_of::<Second>();

impl Second {
    pub(super) fn of(queue_pair: &QueuePair) -> Self {
        Self {
            number: queue_pair.number().into(),
            first_packet: queue_pair.first_packet().into(),
        }
    }

    /// In all else the two have the same address.
    pub(super) fn put_into(self, address: &mut QueueAddress) {
        (address.queue_pair, address.first_packet) = (self.number.get(), self.first_packet.get());
    }
}

/// A side's feature bits, and its token for shared heartbeats. The default is a peer with neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trailer {
    pub(super) features: Features,
    pub(super) token: u64,
    pub(super) second: Option<Second>,
}

impl Trailer {
    /// Reads what follows a hello. Unknown bits and further bytes are ignored, and the zeros with
    /// which rdma_cm pads mean no features.
    pub fn decode(bytes: &[u8]) -> Self {
        Raw::ref_from_prefix(bytes).map_or_else(
            |_| Self::default(),
            |(raw, rest)| Self {
                features: Features::from_bits_truncate(raw.features.get()),
                token: raw.token.get(),
                second: (Second::read_from_prefix(rest).ok())
                    .map(|(second, _)| second)
                    .filter(|second| second.number != 0),
            },
        )
    }

    /// The [tail](super::Dial::tail) in what follows a dialer's hello. rdma_cm pads it with zeros.
    pub fn tail(bytes: &[u8]) -> &[u8] {
        bytes.get(TAIL_OFFSET..).unwrap_or_default()
    }

    /// Adds `tail` to a `hello` whose trailer starts at `start`, if there is room within `limit`.
    pub(super) fn append_tail(hello: &mut Vec<u8>, start: usize, tail: &[u8], limit: usize) {
        if !tail.is_empty() && start + TAIL_OFFSET + tail.len() <= limit {
            hello.resize(start + TAIL_OFFSET, 0);
            hello.extend_from_slice(tail);
        }
    }

    /// Whether this peer lets us promise it receives that others may take first.
    pub fn allows_shared_receives(&self) -> bool {
        self.features.contains(Features::SHARED_RECEIVES)
    }

    /// Names `second` after this trailer, with which `hello` ends, if there is room within `limit`.
    pub(super) fn offer(&mut self, second: Second, hello: &mut Vec<u8>, limit: usize) {
        if self.allows_shared_receives() && hello.len() + size_of::<Second>() <= limit {
            hello.extend_from_slice(second.as_bytes());
            self.second = Some(second);
        }
    }

    /// Whether this peer, as rank 0 of a mesh, takes a rank's own address.
    pub fn takes_mesh_addresses(&self) -> bool {
        self.features.contains(Features::MESH_ADDRESSES)
    }

    /// Whether this peer, in `net`, understands a message that is lent to it.
    pub fn reads_lent_messages(&self) -> bool {
        self.features.contains(Features::LENT_MESSAGES)
    }

    /// Whether this peer, in a mesh, takes the parts of broadcasts and all-gathers.
    pub fn takes_parts(&self) -> bool {
        self.features.contains(Features::PARTS)
    }

    /// Whether this peer, in `net`, takes the tags of offers.
    pub fn takes_tags(&self) -> bool {
        self.features.contains(Features::TAGS)
    }

    /// Whether this peer, in RPC, moves payloads in pieces.
    pub fn takes_pieces(&self) -> bool {
        self.features.contains(Features::PIECES)
    }

    /// Whether this peer, as an RPC listener, has call slots for streams.
    pub fn has_stream_slots(&self) -> bool {
        self.features.contains(Features::STREAM_SLOTS)
    }

    /// Appends our trailer to `hello`, and gives what the peer will read. A hello that leaves no
    /// room within `limit` goes without.
    ///
    /// The token stands for this engine as seen by `whom`. A third party cannot guess it, and so
    /// cannot draw another's heartbeats to itself.
    pub(super) fn append(
        hello: &mut Vec<u8>,
        limit: usize,
        features: Features,
        secret: &RandomState,
        whom: impl Hash,
    ) -> Self {
        let length = hello.len();
        if length + size_of::<Raw>() <= limit {
            let raw = Raw {
                features: features.bits().into(),
                token: secret.hash_one(whom).into(),
            };
            hello.extend_from_slice(raw.as_bytes());
        }
        Self::decode(&hello[length..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trailer_matches_its_golden_bytes_and_later_additions_are_ignored() {
        let trailer = Trailer::decode(b"\x7f\x01\x01\x80\x08\x07\x06\x05\x04\x03\x02\x01more");
        assert_eq!(trailer.features, Features::all());
        assert_eq!(trailer.token, 0x0102_0304_0506_0708);
    }

    #[test]
    fn a_second_queue_pair_follows_the_trailer_if_it_fits() {
        let first = b"\x08\0\0\0\0\0\0\0\0\0\0\0";
        let (mut trailer, mut hello) = (Trailer::decode(first), first.to_vec());
        let second = Second {
            number: 0x0102.into(),
            first_packet: 0x0304.into(),
        };
        trailer.offer(second, &mut hello, 19);
        assert_eq!((trailer.second, hello.len()), (None, 12));
        trailer.offer(second, &mut hello, 20);
        assert_eq!(hello[12..], [2, 1, 0, 0, 4, 3, 0, 0]);
        assert_eq!(Trailer::decode(&hello).second, Some(second));
    }

    #[test]
    fn a_tail_leaves_room_for_a_second_queue_pair_and_names_none() {
        let mut hello = b"hi\x08\0\0\0\0\0\0\0\0\0\0\0".to_vec();
        Trailer::append_tail(&mut hello, 2, b"tail", 25);
        assert_eq!(Trailer::tail(&hello[2..]), b"");
        Trailer::append_tail(&mut hello, 2, b"tail", 26);
        assert_eq!(Trailer::tail(&hello[2..]), b"tail");
        assert_eq!(Trailer::decode(&hello[2..]).second, None);
    }

    #[test]
    fn padding_and_a_full_hello_mean_no_features() {
        assert_eq!(Trailer::decode(&[]), Trailer::default());
        assert_eq!(Trailer::decode(&[0; 20]), Trailer::default());
        let (mut hello, secret) = (vec![7; 45], RandomState::new());
        assert_eq!(
            Trailer::append(&mut hello, 56, Features::all(), &secret, 1),
            Trailer::default()
        );
        assert_eq!(hello.len(), 45);
        let sent = Trailer::append(&mut hello, 57, Features::all(), &secret, 1);
        assert_eq!(sent.features, Features::all());
        assert_eq!(Trailer::decode(&hello[45..]), sent);
    }
}
