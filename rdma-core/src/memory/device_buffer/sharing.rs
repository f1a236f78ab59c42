//! Memory that `net` lets many requests or peers change at once. None of it is public API.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rdma_sys_gen as sys;

use super::{Backing, DeviceBuffer, DeviceRegion, Registered};
use crate::error::invalid;
use crate::{
    Buffer, Error, MemoryOptions, ProtectionDomain, Refused, RemoteRegion, Result, Rights,
};

/// Where memory begins.
#[derive(Clone, Copy, Debug)]
pub enum Location<'a> {
    /// At this exposed address.
    Address(usize),
    /// At this offset in a dma-buf.
    DmaBuf(BorrowedFd<'a>, u64),
}

impl DeviceBuffer {
    /// Registers memory once, for requests and with `rights` for the peers of the whole domain.
    ///
    /// # Safety
    /// As for [`from_raw_range`](Self::from_raw_range). With the right to write, it counts as a grant.
    #[doc(hidden)]
    pub unsafe fn open_to_peers(
        domain: &ProtectionDomain,
        (location, length): (Location<'_>, usize),
        (rights, options): (Rights, MemoryOptions),
        owner: impl Any + Send + Sync,
    ) -> Result<(Self, RemoteRegion)> {
        let backing: Backing = match location {
            Location::Address(start) => Backing::Range {
                start,
                _owner: Box::new(owner),
            },
            Location::DmaBuf(descriptor, offset) => Backing::DmaBuf {
                descriptor: (descriptor.try_clone_to_owned())
                    .map_err(|cause| Error::io("duplicate the dma-buf's descriptor", cause))?,
                offset,
                _owner: Box::new(owner),
            },
        };
        let local: sys::ibv_access_flags = options.local_access(domain)? & !sys::IBV_ACCESS_MW_BIND;
        let buffer: Self = Self::new(domain, backing, length, local | rights.bits())?;
        let remote: RemoteRegion = RemoteRegion {
            address: buffer.address(),
            length: length as u64,
            key: buffer.keys().remote,
        };
        domain.context().tags().remember(remote.key);
        #[cfg(feature = "checking")]
        if let Some(checker) = domain.checker() {
            let addresses = remote.address..remote.address + remote.length;
            let permit = checker.permit_grant(remote.key, addresses, rights.bits());
            return Ok((buffer.guarded_by(permit), remote));
        }
        Ok((buffer, remote))
    }

    /// Lets many reads fill the present length of `buffer` at once, with no further registration.
    #[doc(hidden)]
    pub fn from_buffer(domain: &ProtectionDomain, buffer: Buffer) -> Result<Self, Refused<Buffer>> {
        let Some(keys) = buffer.keys_in(domain).cloned() else {
            return Err(Refused {
                error: invalid!("the memory belongs to another protection domain"),
                returned: buffer,
            });
        };
        Ok(Self {
            range: 0..buffer.length(),
            region: Arc::new(DeviceRegion {
                keys,
                address: buffer.start().expose_provenance() as u64,
                backing: Arc::new(Registered::by_itself(Backing::Host(buffer))),
                _guards: None,
            }),
        })
    }

    /// Undoes that, if this is the last share.
    #[doc(hidden)]
    pub fn into_buffer(self) -> Option<Buffer> {
        match Arc::into_inner(Arc::into_inner(self.region)?.backing)?.release()? {
            Backing::Host(buffer) => Some(buffer),
            _ => None,
        }
    }
}
