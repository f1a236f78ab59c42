//! What ranks tell each other while they meet.

use std::net::{Ipv6Addr, SocketAddr};

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The token of a rank that dials another. The program's own token follows it.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Introduction {
    pub(super) rank: U32,
    pub(super) size: U32,
}

/// Where a rank listens. Port 0 stands for a rank that has not arrived.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Seat {
    ip: [u8; 16],
    port: U16,
}

impl Seat {
    pub(super) fn new(address: SocketAddr) -> Self {
        let ip = match address {
            SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
            SocketAddr::V6(address) => *address.ip(),
        };
        Self {
            ip: ip.octets(),
            port: address.port().into(),
        }
    }

    /// Where to dial it. A rank that reached rank 0 by loopback is on rank 0's host.
    pub(super) fn address(self, mut first_rank: SocketAddr) -> Option<SocketAddr> {
        let ip = Ipv6Addr::from(self.ip).to_canonical();
        if !ip.is_loopback() || first_rank.ip().is_loopback() {
            // This keeps the scope of a link-local address.
            first_rank.set_ip(ip);
        }
        first_rank.set_port(self.port.get());
        (first_rank.port() != 0).then_some(first_rank)
    }
}
