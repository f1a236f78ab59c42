//! The global routing header that precedes a received datagram.

use crate::host;
use crate::wire::Header;

pub(super) const GRH_LEN: usize = 40;

/// Every GID of the host ends in its GUID and has a prefix of which only the first byte varies
/// with the slot, so a route fits a record's address: the source's first byte, then the destination's.
pub(crate) fn pack_route(sgid: [u8; 16], dgid: [u8; 16]) -> u64 {
    u64::from(sgid[0]) << 8 | u64::from(dgid[0])
}

pub(super) fn routing_header(header: &Header) -> [u8; GRH_LEN] {
    const IP_VERSION_6: u8 = 0x60;
    const NEXT_HEADER_IBA: u8 = 0x1b;
    let [high, low] = (header.length as u16).to_be_bytes();
    let mut grh = [0; GRH_LEN];
    grh[..8].copy_from_slice(&[IP_VERSION_6, 0, 0, 0, high, low, NEXT_HEADER_IBA, u8::MAX]);
    grh[8..24].copy_from_slice(&host::gid_starting_with((header.address >> 8) as u8));
    grh[24..].copy_from_slice(&host::gid_starting_with(header.address as u8));
    grh
}
