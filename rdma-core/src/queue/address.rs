//! What two queue pairs must know of each other.

use crate::{Gid, Mtu};

/// One end of a connection, as plain data for any channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct QueueAddress {
    /// The port's global address.
    pub gid: Gid,
    /// Where that is in its own table.
    pub gid_index: u8,
    /// The port's InfiniBand address; 0 on Ethernet.
    pub lid: u16,
    /// The queue pair's 24-bit number.
    pub queue_pair: u32,
    /// The 24-bit sequence number of its first packet.
    pub first_packet: u32,
    /// The largest MTU that it can use. A connection uses the smaller of the two.
    pub mtu: Mtu,
    /// How many of the peer's reads it serves at once.
    pub reads_served: u8,
}
