//! The bytes of a request or a reply.

use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;

use rdma_core::{Buffer, ProtectionDomain};
use serde::Serialize;

/// Payloads up to this size live in the value itself.
const INLINE_BYTES: usize = 64;
/// Bounds what a thread keeps for reuse.
const MAX_SPARE_BYTES: usize = 64 << 10;
const MAX_SPARES: usize = 256;

thread_local! {
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Owned bytes, made from a slice, a `Vec` or a [`Buffer`].
///
/// A large payload made from a `Buffer` of the endpoint's domain is sent with no copy. Small
/// payloads reuse their storage, so steady traffic allocates nothing.
pub struct Payload(Storage);

enum Storage {
    Inline { len: u32, bytes: Inline },
    Heap(Reused),
    Registered(Buffer),
}

/// Aligned like the other kinds, so that a move loads what the last one stored.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct Inline([u8; INLINE_BYTES]);

struct Reused(Vec<u8>);

impl Drop for Reused {
    fn drop(&mut self) {
        if (INLINE_BYTES..=MAX_SPARE_BYTES).contains(&self.0.capacity()) {
            let _thread_is_exiting = SPARES.try_with(|spares| {
                let mut spares = spares.borrow_mut();
                if spares.len() < MAX_SPARES {
                    spares.push(std::mem::take(&mut self.0));
                }
            });
        }
    }
}

impl Payload {
    /// The bytes as a vector, copied unless they are in one already.
    pub fn into_vec(mut self) -> Vec<u8> {
        match &mut self.0 {
            Storage::Heap(Reused(bytes)) => std::mem::take(bytes),
            _ => self.to_vec(),
        }
    }

    /// The registered buffer that holds the bytes, if one does. A payload that was given one to
    /// land in has it, and so do most large ones.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        match self.0 {
            Storage::Registered(buffer) => Ok(buffer),
            other => Err(Self(other)),
        }
    }

    /// Lets go of any storage outside the value.
    #[inline]
    pub(crate) fn release(&mut self) {
        if !matches!(self.0, Storage::Inline { .. }) {
            *self = Self::default();
        }
    }

    pub(crate) fn is_registered_in(&self, domain: &ProtectionDomain) -> bool {
        matches!(&self.0, Storage::Registered(buffer) if buffer.domain() == domain)
    }

    /// Replaces the bytes, in place if it can.
    #[inline(always)]
    pub(crate) fn assign(&mut self, source: &[u8]) {
        match &mut self.0 {
            Storage::Inline { len, bytes } if source.len() <= INLINE_BYTES => {
                bytes.0[..source.len()].copy_from_slice(source);
                *len = source.len() as u32;
            }
            _ => self.replace(source),
        }
    }

    /// Moves the bytes out, and leaves any in their place.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Self {
        match self.0 {
            Storage::Inline { len, bytes } => Self(Storage::Inline { len, bytes }),
            _ => std::mem::take(self),
        }
    }

    /// Moves the bytes into `buffer`, if there is one and they fit.
    pub(crate) fn moved_into(self, buffer: Option<Buffer>) -> Self {
        let filled = buffer.and_then(|mut buffer| {
            buffer.clear();
            buffer.extend_from_slice(&self).ok().map(|()| buffer)
        });
        filled.map_or(self, Self::from)
    }

    pub(crate) fn joining(front: &[u8], back: &[u8]) -> Self {
        let mut storage = spare_vector(front.len() + back.len());
        storage.reserve_exact(front.len() + back.len());
        storage.extend_from_slice(front);
        storage.extend_from_slice(back);
        storage.into()
    }

    #[inline]
    pub(crate) fn serialized(value: &(impl Serialize + ?Sized)) -> postcard::Result<Self> {
        let mut bytes = [0; INLINE_BYTES];
        match postcard::to_slice(value, &mut bytes).map(|used| used.len() as u32) {
            Ok(len) => Ok(Self(Storage::Inline {
                len,
                bytes: Inline(bytes),
            })),
            Err(postcard::Error::SerializeBufferFull) => {
                postcard::to_extend(value, spare_vector(0)).map(Self::from)
            }
            Err(error) => Err(error),
        }
    }

    #[inline(never)]
    fn replace(&mut self, source: &[u8]) {
        *self = source.into();
    }
}

/// An empty vector for about `length` bytes.
fn spare_vector(length: usize) -> Vec<u8> {
    let spare = SPARES.try_with(|spares| spares.borrow_mut().pop_if(|_| length <= MAX_SPARE_BYTES));
    let mut storage = spare.ok().flatten().unwrap_or_default();
    storage.clear();
    storage
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::Inline { len, bytes } => &bytes.0[..*len as usize],
            Storage::Heap(Reused(bytes)) => bytes,
            Storage::Registered(buffer) => buffer,
        }
    }
}

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Default for Payload {
    #[inline]
    fn default() -> Self {
        Self(Storage::Inline {
            len: 0,
            bytes: Inline([0; INLINE_BYTES]),
        })
    }
}

impl From<&[u8]> for Payload {
    #[inline]
    fn from(source: &[u8]) -> Self {
        if source.len() > INLINE_BYTES {
            return Self::joining(source, &[]);
        }
        let mut bytes = [0; INLINE_BYTES];
        bytes[..source.len()].copy_from_slice(source);
        Self(Storage::Inline {
            len: source.len() as u32,
            bytes: Inline(bytes),
        })
    }
}

impl<const N: usize> From<&[u8; N]> for Payload {
    #[inline]
    fn from(bytes: &[u8; N]) -> Self {
        bytes[..].into()
    }
}

impl<const N: usize> From<[u8; N]> for Payload {
    #[inline]
    fn from(bytes: [u8; N]) -> Self {
        bytes[..].into()
    }
}

impl From<&str> for Payload {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Storage::Heap(Reused(bytes)))
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<Buffer> for Payload {
    fn from(buffer: Buffer) -> Self {
        Self(Storage::Registered(buffer))
    }
}

impl From<&Vec<u8>> for Payload {
    fn from(bytes: &Vec<u8>) -> Self {
        bytes[..].into()
    }
}

impl From<()> for Payload {
    fn from((): ()) -> Self {
        Self::default()
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.len())
    }
}
