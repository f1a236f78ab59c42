//! What the two processes say to each other.

use rdma_kit::rpc::Method;
use serde::{Deserialize, Serialize};

/// A file offset, with the bytes that belong there as its bulk.
pub const WRITE: Method<u64, ()> = Method::new("file.write");
/// The sender's [`Digest`]. The receiver keeps the file only if its own is the same.
pub const COMMIT: Method<Digest, ()> = Method::new("file.commit");

pub const CHUNK_BYTES: usize = 512 << 10;
/// Also each side's number of buffers: a call's buffer is back in its pool when the call returns.
pub const CALLS_IN_FLIGHT: usize = 6;

/// A size and a checksum that do not depend on the order in which chunks arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub size: u64,
    pub checksum: u64,
}

impl Digest {
    pub fn of_chunk(offset: u64, bytes: &[u8]) -> Self {
        Self {
            size: bytes.len() as u64,
            checksum: xxhash_rust::xxh3::xxh3_64_with_seed(bytes, offset),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            size: self.size + other.size,
            checksum: self.checksum.wrapping_add(other.checksum),
        }
    }
}
