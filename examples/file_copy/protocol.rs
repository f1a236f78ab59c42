//! What the two processes say to each other.

use rdma_kit::rpc::Method;

/// An 8-byte file offset, then the bytes that belong there.
pub const WRITE: Method = Method::new("file.write");
/// The sender's [`Digest`]. The receiver keeps the file only if its own is the same.
pub const COMMIT: Method = Method::new("file.commit");

pub const OFFSET_BYTES: usize = size_of::<u64>();
pub const REQUEST_BYTES: usize = OFFSET_BYTES + (512 << 10);
/// Also each side's number of buffers: a call's buffer is back in its pool when the call returns.
pub const CALLS_IN_FLIGHT: usize = 6;

/// A size and a checksum that do not depend on the order in which chunks arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

    pub fn to_bytes(self) -> Vec<u8> {
        [self.size.to_le_bytes(), self.checksum.to_le_bytes()].concat()
    }
}
