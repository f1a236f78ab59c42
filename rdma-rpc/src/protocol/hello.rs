//! The limits that each side announces in the handshake.

use std::time::Duration;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::credits::MIN_RECEIVES;

const MAGIC: [u8; 3] = *b"RPC";
const VERSION: u8 = 1;
const MIN_MESSAGE_SIZE: u16 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) message_size: u16,
    pub(crate) receives: u16,
    pub(crate) max_calls: u16,
    pub(crate) max_payload: usize,
    pub(crate) peer_timeout: Duration,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Raw {
    magic: [u8; 3],
    version: u8,
    message_size: U16,
    receives: U16,
    max_calls: U16,
    peer_timeout_ms: U32,
    max_payload: U64,
}

impl Hello {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let raw = Raw {
            magic: MAGIC,
            version: VERSION,
            message_size: self.message_size.into(),
            receives: self.receives.into(),
            max_calls: self.max_calls.into(),
            peer_timeout_ms: u32::try_from(self.peer_timeout.as_millis())
                .unwrap_or(u32::MAX)
                .into(),
            max_payload: (self.max_payload as u64).into(),
        };
        raw.as_bytes().into()
    }

    /// Trailing bytes are ignored, so that a later release can add to them.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, String> {
        const NOT_RPC: &str = "one side is not an RPC endpoint";
        match bytes.strip_prefix(&MAGIC) {
            Some([VERSION, ..]) => {}
            Some([version, ..]) => {
                return Err(format!(
                    "RPC version {version} cannot talk to version {VERSION}"
                ));
            }
            _ => return Err(NOT_RPC.into()),
        }
        let (raw, _) = Raw::ref_from_prefix(bytes).map_err(|_| NOT_RPC)?;
        let hello = Self {
            message_size: raw.message_size.get(),
            receives: raw.receives.get(),
            max_calls: raw.max_calls.get(),
            max_payload: raw.max_payload.get().try_into().unwrap_or(usize::MAX),
            peer_timeout: Duration::from_millis(raw.peer_timeout_ms.get().into()),
        };
        hello.check().map(|()| hello)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let minimums = [
            ("message_size", self.message_size, MIN_MESSAGE_SIZE),
            ("credits", self.receives, MIN_RECEIVES),
            ("max_calls", self.max_calls, 1),
        ];
        match minimums.into_iter().find(|(_, value, least)| value < least) {
            Some((name, value, least)) => {
                Err(format!("{name} must be at least {least}, not {value}"))
            }
            None => Ok(()),
        }
    }
}
