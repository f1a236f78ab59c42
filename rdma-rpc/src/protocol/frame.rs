//! The bytes of a message: the credits that it returns, then its frames.

use rdma_core::RemoteRegion;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Slot, Violation};
use crate::method::MethodId;

/// A message that returns no credit and has no frame.
pub(super) const EMPTY_MESSAGE: [u8; 2] = [0; 2];
/// What a message holds besides the payload of its only frame.
pub(super) const MAX_OVERHEAD: usize =
    EMPTY_MESSAGE.len() + size_of::<Header>() + size_of::<MethodId>();

const REQUEST: u8 = 1;
const LARGE_REQUEST: u8 = 2;
const CANCEL: u8 = 3;
const SINK: u8 = 4;
const PULLED: u8 = 5;
const OFFER: u8 = 6;
const REPLY: u8 = 7;
const WRITTEN: u8 = 8;
const FAILED: u8 = 9;

const TRUNCATED: Violation = Violation("a frame has the wrong length");

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    kind: u8,
    failure: u8,
    slot: U16,
    length: U16,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Region {
    address: U64,
    length: U64,
    key: U32,
}

/// Why the server ends a call without a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    UnknownMethod = 1,
    Refused,
    Handler,
    Panicked,
    Cancelled,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Frame<'a> {
    pub(super) slot: Slot,
    pub(super) body: Body<'a>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Body<'a> {
    Request {
        method: MethodId,
        payload: &'a [u8],
    },
    LargeRequest {
        method: MethodId,
        source: RemoteRegion,
    },
    Cancel,
    Sink(RemoteRegion),
    Pulled,
    Offer(u64),
    Reply(&'a [u8]),
    Written,
    Failed(Failure, &'a [u8]),
}

/// The frames of one message.
pub(crate) struct Frames<'a>(&'a [u8]);

/// Splits a message into the credits that it returns and its frames.
#[inline]
pub(super) fn open(message: &[u8]) -> Result<(u16, Frames<'_>), Violation> {
    let (returned, frames) =
        U16::ref_from_prefix(message).map_err(|_| Violation("a message has no header"))?;
    Ok((returned.get(), Frames(frames)))
}

#[inline]
pub(super) fn set_returned_credits(message: &mut [u8], returned: u16) {
    message[..EMPTY_MESSAGE.len()].copy_from_slice(&returned.to_le_bytes());
}

impl<'a> Frames<'a> {
    #[inline]
    pub(crate) fn next_frame(&mut self) -> Result<Option<Frame<'a>>, Violation> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let (header, rest) = Header::ref_from_prefix(self.0).map_err(|_| TRUNCATED)?;
        let (body, rest) = rest
            .split_at_checked(header.length.get().into())
            .ok_or(TRUNCATED)?;
        self.0 = rest;
        let with_method = || {
            U64::ref_from_prefix(body)
                .map(|(method, rest)| (method.get(), rest))
                .map_err(|_| TRUNCATED)
        };
        let body = match header.kind {
            REQUEST => with_method().map(|(method, payload)| Body::Request { method, payload })?,
            REPLY => Body::Reply(body),
            LARGE_REQUEST => {
                let (method, rest) = with_method()?;
                Body::LargeRequest {
                    method,
                    source: Region::decode(rest)?,
                }
            }
            SINK => Body::Sink(Region::decode(body)?),
            OFFER => Body::Offer(U64::ref_from_bytes(body).map_err(|_| TRUNCATED)?.get()),
            FAILED => Body::Failed(Failure::decode(header.failure), body),
            CANCEL | PULLED | WRITTEN if !body.is_empty() => return Err(TRUNCATED),
            CANCEL => Body::Cancel,
            PULLED => Body::Pulled,
            WRITTEN => Body::Written,
            _ => return Err(Violation("a frame is of an unknown kind")),
        };
        Ok(Some(Frame {
            slot: header.slot.get(),
            body,
        }))
    }
}

impl Frame<'_> {
    /// Appends the frame to the vector that `with_room` gives for its length.
    #[inline(always)]
    pub(super) fn encode<'v>(&self, with_room: impl FnOnce(usize) -> &'v mut Vec<u8>) {
        let (word, region);
        let (kind, failure, fixed, rest): (u8, u8, &[u8], &[u8]) = match self.body {
            Body::Request { method, payload } => {
                word = method.to_le_bytes();
                (REQUEST, 0, &word, payload)
            }
            Body::LargeRequest { method, source } => {
                (word, region) = (method.to_le_bytes(), Region::new(source));
                (LARGE_REQUEST, 0, &word, region.as_bytes())
            }
            Body::Cancel => (CANCEL, 0, &[], &[]),
            Body::Sink(target) => {
                region = Region::new(target);
                (SINK, 0, &[], region.as_bytes())
            }
            Body::Pulled => (PULLED, 0, &[], &[]),
            Body::Offer(length) => {
                word = length.to_le_bytes();
                (OFFER, 0, &word, &[])
            }
            Body::Reply(payload) => (REPLY, 0, &[], payload),
            Body::Written => (WRITTEN, 0, &[], &[]),
            Body::Failed(failure, message) => (FAILED, failure as u8, &[], message),
        };
        let length = fixed.len() + rest.len();
        let header = Header {
            kind,
            failure,
            slot: self.slot.into(),
            length: U16::new(length as u16),
        };
        let message = with_room(size_of::<Header>() + length);
        message.extend_from_slice(header.as_bytes());
        message.extend_from_slice(fixed);
        message.extend_from_slice(rest);
    }
}

impl Body<'_> {
    /// The length of the request or reply that the frame carries or announces.
    #[inline]
    pub(super) fn payload_length(&self) -> u64 {
        match self {
            Self::Request { payload, .. } | Self::Reply(payload) => payload.len() as u64,
            Self::LargeRequest { source, .. } => source.length,
            Self::Offer(length) => *length,
            Self::Cancel | Self::Sink(_) | Self::Pulled | Self::Written | Self::Failed(..) => 0,
        }
    }
}

impl Region {
    fn new(region: RemoteRegion) -> Self {
        Self {
            address: region.address.into(),
            length: region.length.into(),
            key: region.key.into(),
        }
    }

    fn decode(bytes: &[u8]) -> Result<RemoteRegion, Violation> {
        let raw = Self::ref_from_bytes(bytes).map_err(|_| TRUNCATED)?;
        Ok(RemoteRegion {
            address: raw.address.get(),
            length: raw.length.get(),
            key: raw.key.get(),
        })
    }
}

impl Failure {
    /// A newer peer's code counts as a handler's error, the one that promises the least.
    fn decode(code: u8) -> Self {
        [
            Self::UnknownMethod,
            Self::Refused,
            Self::Panicked,
            Self::Cancelled,
        ]
        .into_iter()
        .find(|failure| *failure as u8 == code)
        .unwrap_or(Self::Handler)
    }
}
