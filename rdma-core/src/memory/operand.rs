//! The local memory of a request, and how the device is told of it.

#![allow(unsafe_code, reason = "registers memory for a peer")]

use rdma_sys_gen as sys;

use super::registration::Keys;
use super::{MemoryOptions, Registration};
use crate::error::invalid;
use crate::{Buffer, DeviceBuffer, Frozen, ProtectionDomain, Result, Rights};

/// What a request or a grant takes, and gives back. Each kind converts into it.
#[derive(Debug)]
#[non_exhaustive]
pub enum Memory {
    /// Its length is sent, and its capacity is received into.
    Buffer(Buffer),
    /// It can only be read.
    Frozen(Frozen),
    /// All of it is sent or received into.
    Device(DeviceBuffer),
    /// A scatter/gather list of the other kinds, which are filled in order.
    #[doc(alias = "ibv_sge")]
    List(Vec<Memory>),
}

#[derive(Clone, Copy)]
pub(crate) enum Usage {
    Source,
    /// The device writes up to `most` bytes, after the first `skip`.
    Sink {
        skip: usize,
        most: u64,
    },
}

/// What [`Memory::describe`] found.
pub(crate) struct Description {
    pub(crate) ranges: usize,
    pub(crate) bytes: u64,
    /// Only then may the CPU copy it inline.
    pub(crate) on_host: bool,
    /// Whether any of it is not pinned.
    pub(crate) on_demand: bool,
}

/// One contiguous piece.
pub(crate) struct Segment<'a> {
    pub(crate) keys: &'a Keys,
    pub(crate) address: u64,
    pub(crate) len: usize,
    /// `None` if the device must not write to it.
    capacity: Option<usize>,
    /// `None` if the CPU must not touch it.
    pub(crate) on_host: Option<*mut u8>,
}

impl Memory {
    /// The buffer, if it is one.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.try_into_buffer().ok()
    }

    /// A `match` in the caller would keep this on the stack, to look for what is left to drop.
    #[inline(always)]
    pub(crate) fn try_into_buffer(self) -> Result<Buffer, Self> {
        match self {
            Self::Buffer(buffer) => Ok(buffer),
            other => Err(other),
        }
    }

    /// The bytes that a send or a grant of it covers.
    pub fn len(&self) -> usize {
        match self {
            Self::Buffer(buffer) => buffer.len(),
            Self::Frozen(frozen) => frozen.len(),
            Self::Device(buffer) => buffer.len(),
            Self::List(pieces) => pieces.iter().map(Self::len).fold(0, usize::saturating_add),
        }
    }

    /// Whether a send or a grant of it covers nothing.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Checks it for a request of `domain`, and writes its pieces that are not empty to `ranges`.
    /// The caller must refuse a total that does not fit in 32 bits.
    #[inline(always)]
    pub(crate) fn describe(
        &self,
        domain: &ProtectionDomain,
        usage: Usage,
        ranges: &mut [sys::ibv_sge],
    ) -> Result<Description> {
        let mut description = Description {
            ranges: 0,
            bytes: 0,
            on_host: true,
            on_demand: false,
        };
        match self {
            Self::List(pieces) => pieces
                .iter()
                .try_for_each(|piece| description.add(piece.segment(domain)?, usage, ranges))?,
            single => description.add(single.segment(domain)?, usage, ranges)?,
        }
        Ok(description)
    }

    #[inline(always)]
    pub(crate) fn segment(&self, domain: &ProtectionDomain) -> Result<Segment<'_>> {
        let on_host = |keys, start: *mut u8, len, capacity| Segment {
            keys,
            address: start.expose_provenance() as u64,
            len,
            capacity,
            on_host: Some(start),
        };
        let foreign = || invalid!("the memory belongs to another protection domain");
        Ok(match self {
            Self::Buffer(buffer) => on_host(
                buffer.keys_in(domain).ok_or_else(foreign)?,
                buffer.start(),
                buffer.length(),
                Some(buffer.capacity()),
            ),
            Self::Frozen(frozen) => {
                let (keys, start) = frozen.place_in(domain).ok_or_else(foreign)?;
                Segment {
                    on_host: (!frozen.is_of_file()).then_some(start),
                    ..on_host(keys, start, frozen.len(), None)
                }
            }
            Self::Device(buffer) if buffer.keys().domain != *domain => return Err(foreign()),
            Self::Device(buffer) => Segment {
                keys: buffer.keys(),
                address: buffer.address(),
                len: buffer.len(),
                capacity: Some(buffer.len()),
                on_host: None,
            },
            Self::List(_) => {
                return Err(invalid!(
                    "a list can be neither granted nor put in another list"
                ));
            }
        })
    }

    /// Sets the buffers' lengths for the `bytes` that the device wrote, and gives what is left over.
    #[inline]
    pub(crate) fn set_filled(&mut self, bytes: usize) -> usize {
        match self {
            Self::Buffer(buffer) => bytes - buffer.set_filled(bytes),
            other => other.set_others_filled(bytes),
        }
    }

    /// Zeroes those of the first `bytes` that the CPU can write, and gives what is left over.
    pub(crate) fn zero_front(&mut self, bytes: usize) -> usize {
        match self {
            Self::Buffer(buffer) => {
                let own = bytes.min(buffer.len());
                buffer[..own].fill(0);
                bytes - own
            }
            Self::List(pieces) => {
                (pieces.iter_mut()).fold(bytes, |left, piece| piece.zero_front(left))
            }
            Self::Device(buffer) => bytes.saturating_sub(buffer.len()),
            Self::Frozen(_) => bytes,
        }
    }

    fn set_others_filled(&mut self, bytes: usize) -> usize {
        match self {
            Self::List(pieces) => pieces
                .iter_mut()
                .fold(bytes, |left, piece| piece.set_filled(left)),
            Self::Device(buffer) => bytes.saturating_sub(buffer.len()),
            Self::Buffer(_) | Self::Frozen(_) => bytes,
        }
    }

    /// Registers exactly its bytes for a peer, and tells what the peer must call the first.
    ///
    /// # Safety
    /// The memory must live until the registration is deregistered. With rights to change it, no
    /// reference to its bytes may exist until then.
    pub(crate) unsafe fn register_for_peer(
        &self,
        domain: &ProtectionDomain,
        rights: Rights,
    ) -> Result<(Registration, u64)> {
        let segment = self.segment(domain)?;
        let local = if rights.can_change() {
            sys::IBV_ACCESS_LOCAL_WRITE
        } else {
            0
        };
        let access = rights.bits() | local | (segment.keys.access & MemoryOptions::all().bits());
        // SAFETY: the caller keeps the memory.
        unsafe {
            match self {
                Self::Device(buffer) => buffer.register_again(access),
                _ => Ok((
                    Registration::of_range(
                        domain,
                        std::ptr::with_exposed_provenance_mut(segment.address as usize),
                        segment.len,
                        access,
                    )?,
                    segment.address,
                )),
            }
        }
    }
}

impl Buffer {
    /// The short way to describe most receives: the whole capacity, if it is ordinary memory of
    /// `domain` that one range can name.
    #[inline(always)]
    pub(crate) fn pinned_room(&self, domain: &ProtectionDomain) -> Option<sys::ibv_sge> {
        let keys = self.keys();
        let is_ordinary = keys.domain == *domain && keys.access & sys::IBV_ACCESS_ON_DEMAND == 0;
        (is_ordinary && (1..=i32::MAX as usize).contains(&self.capacity())).then(|| sys::ibv_sge {
            addr: self.start().expose_provenance() as u64,
            length: self.capacity() as u32,
            lkey: keys.local,
        })
    }
}

impl Segment<'_> {
    #[inline]
    pub(crate) fn is_on_demand(&self) -> bool {
        self.keys.access & sys::IBV_ACCESS_ON_DEMAND != 0
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.capacity.is_some()
    }
}

impl Description {
    #[inline(always)]
    fn add(
        &mut self,
        segment: Segment<'_>,
        usage: Usage,
        ranges: &mut [sys::ibv_sge],
    ) -> Result<()> {
        let (offset, length) = match (usage, segment.capacity) {
            (Usage::Source, _) => (0, segment.len as u64),
            (Usage::Sink { skip, most }, Some(capacity)) => (
                skip,
                (capacity.saturating_sub(skip) as u64).min(most - self.bytes),
            ),
            (Usage::Sink { .. }, None) => {
                return Err(invalid!("frozen bytes cannot be written to"));
            }
        };
        // Providers differ on empty ranges, and some take a length of 0 for 2 GiB.
        if length == 0 {
            return Ok(());
        }
        let most = ranges.len();
        let range = ranges.get_mut(self.ranges).ok_or_else(|| {
            invalid!("the list has more than {most} pieces, which is this queue's `max_segments`")
        })?;
        *range = sys::ibv_sge {
            addr: segment.address + offset as u64,
            length: length as u32,
            lkey: segment.keys.local,
        };
        self.ranges += 1;
        self.on_demand |= segment.is_on_demand();
        self.bytes = self.bytes.saturating_add(length);
        self.on_host &= segment.on_host.is_some();
        Ok(())
    }
}

impl From<Buffer> for Memory {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self::Buffer(buffer)
    }
}

impl From<Frozen> for Memory {
    fn from(frozen: Frozen) -> Self {
        Self::Frozen(frozen)
    }
}

impl From<DeviceBuffer> for Memory {
    fn from(buffer: DeviceBuffer) -> Self {
        Self::Device(buffer)
    }
}

impl From<Vec<Self>> for Memory {
    fn from(pieces: Vec<Self>) -> Self {
        Self::List(pieces)
    }
}
