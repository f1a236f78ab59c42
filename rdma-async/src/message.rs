//! What a connection receives.

use std::num::NonZeroU64;
use std::ops::Deref;

use crate::wire::Notice;

/// A message from the peer, or the notice of its write or transfer. It derefs to its bytes, of which
/// the notice of a write has none.
///
/// It is ordinary memory, so keeping it holds up nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(crate) bytes: Vec<u8>,
    immediate: Option<u32>,
    pub(crate) notice: Option<Notice>,
    transfer: Option<NonZeroU64>,
}

impl Message {
    /// The immediate value that it came with.
    pub fn immediate(&self) -> Option<u32> {
        self.immediate
    }

    /// For a notice, how many bytes the peer has moved. All of them have landed.
    pub fn written(&self) -> Option<u64> {
        self.notice.map(|notice| notice.bytes)
    }

    /// For the notice of a transfer, its [identity](crate::Transfer::id).
    pub fn transfer(&self) -> Option<u64> {
        self.transfer.map(NonZeroU64::get)
    }

    /// Its bytes, with no copy.
    pub fn into_vec(self) -> Vec<u8> {
        self.bytes
    }

    #[inline]
    pub(crate) fn sent(bytes: Vec<u8>, immediate: Option<u32>) -> Self {
        Self {
            bytes,
            immediate,
            notice: None,
            transfer: None,
        }
    }

    pub(crate) fn notice(notice: Notice) -> Self {
        Self {
            bytes: Vec::new(),
            immediate: Some(notice.immediate),
            notice: Some(notice),
            transfer: None,
        }
    }

    pub(crate) fn of_transfer(id: u64, moved: u64, bytes: Vec<u8>) -> Self {
        Self {
            notice: Some(Notice::lone(0, moved)),
            transfer: NonZeroU64::new(id),
            ..Self::sent(bytes, None)
        }
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
