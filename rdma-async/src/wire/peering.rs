//! The tokens by which connections become the rails and lanes of two peers.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAGIC: &[u8] = b"RPEER1";
/// The longest token of a program that fits in a handshake behind any [`Purpose`].
pub(crate) const MAX_PEER_TOKEN: usize = 959;

/// Names a session, and is known only to its two sides.
pub(crate) type Secret = [u8; 16];

/// What a dialer wants. The program's token follows it.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) enum Purpose {
    /// The first rail of a new session, on the listener's first working device from `device` on.
    Session {
        secret: Secret,
        rail: u8,
        device: u8,
        /// That of the listener, if the address had one.
        incarnation: Option<u64>,
    },
    Rail {
        secret: Secret,
        rail: u8,
        device: u8,
    },
    Lane(Secret, LaneName),
}

/// The side that starts a lane's transfers numbers it.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct LaneName {
    pub(crate) id: u64,
    pub(crate) rail: u8,
    /// The number of the other side's pool.
    pub(crate) pool: u32,
    pub(crate) is_dialers: bool,
}

/// What a listener says of itself. The program's token follows it.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Answer {
    pub(crate) devices: u8,
    /// The one that it has taken.
    pub(crate) device: u8,
}

impl Purpose {
    pub(crate) fn encode(&self, token: &[u8]) -> Vec<u8> {
        encode(self, token)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        decode(bytes)
    }
}

impl Answer {
    pub(crate) fn encode(&self, token: &[u8]) -> Vec<u8> {
        encode(self, token)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        decode::<Self>(bytes).filter(|(answer, _)| answer.device < answer.devices)
    }
}

fn encode(value: &impl Serialize, token: &[u8]) -> Vec<u8> {
    // These types cannot fail to encode.
    [
        MAGIC,
        &postcard::to_stdvec(value).unwrap_or_default(),
        token,
    ]
    .concat()
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<(T, &[u8])> {
    postcard::take_from_bytes(bytes.strip_prefix(MAGIC)?).ok()
}
