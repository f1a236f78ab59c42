//! What a connection receives.

use std::ops::Deref;

use crate::wire::Notice;

/// A message from the peer, or the notice of its write with an immediate. It derefs to its bytes,
/// of which a notice has none.
///
/// It is ordinary memory, so keeping it holds up nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(crate) bytes: Vec<u8>,
    immediate: Option<u32>,
    pub(crate) notice: Option<Notice>,
}

impl Message {
    /// The immediate value that it came with.
    pub fn immediate(&self) -> Option<u32> {
        self.immediate
    }

    /// For a notice, how many bytes the peer has written. All of them have landed.
    pub fn written(&self) -> Option<u64> {
        self.notice.map(|notice| notice.bytes)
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
        }
    }

    pub(crate) fn notice(notice: Notice) -> Self {
        Self {
            bytes: Vec::new(),
            immediate: Some(notice.immediate),
            notice: Some(notice),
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
