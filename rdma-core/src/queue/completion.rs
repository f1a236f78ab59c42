//! The end of a work request.

use rdma_sys_gen as sys;

use crate::{Buffer, Memory, Sender};

/// A finished work request, with the memory that it had taken.
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias = "ibv_wc")]
pub struct Completion {
    /// The [`user_data`](crate::QueuePairBuilder::user_data) of its queue pair.
    pub user_data: u64,
    /// The tag that it was posted with.
    pub tag: u64,
    /// What it was.
    pub operation: Operation,
    /// How it ended. After an error on a reliable connection, everything else is flushed.
    pub result: Result<(), Status>,
    /// Its memory. After a receive, a read or an atomic, buffers end where the new bytes do.
    pub memory: Option<Memory>,
    /// The bytes that arrived; 0 on an error, and for a send or a write. A datagram's count
    /// includes its [header](crate::DATAGRAM_HEADER_BYTES).
    pub length: u32,
    /// The immediate value that came with a receive.
    pub immediate: Option<u32>,
    /// The key of the grant that the peer's send has ended.
    pub invalidated: Option<u32>,
    /// Who sent a datagram.
    pub sender: Option<Sender>,
    /// The device's clock, on a queue with [timestamps](crate::CompletionQueueBuilder::timestamps).
    /// Work in the middle of a batch has one only if it is [signaled](crate::Work::signaled).
    pub timestamp: Option<u64>,
}

impl Completion {
    /// Its buffer, if its memory is one.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.memory?.into_buffer()
    }

    /// What the word was before an atomic that succeeded, if it landed in a buffer.
    pub fn old_value(&self) -> Option<u64> {
        match (self.operation, &self.memory) {
            (Operation::Atomic, Some(Memory::Buffer(buffer))) => {
                buffer.first_chunk().copied().map(u64::from_ne_bytes)
            }
            _ => None,
        }
    }
}

/// The kind of a work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// A send.
    Send,
    /// A receive.
    Receive,
    /// A receive that the peer's write with an immediate used up, leaving its memory empty.
    PeerWrite,
    /// A compare-and-swap or a fetch-and-add.
    Atomic,
    /// A [raw](crate::QueuePair::post_raw) request.
    Raw,
    /// A read of the peer's memory.
    Read,
    /// A write to the peer's memory.
    Write,
    /// A grant, which has a completion only if it fails.
    Grant,
    /// A revocation. Its memory is safe to use whatever the result, and absent if quarantined.
    Revoke,
}

/// Why a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[doc(alias = "ibv_wc_status")]
pub enum Status {
    /// The queue pair failed or was dropped. The request may or may not have taken effect.
    #[error("the request was flushed, because its queue pair failed or was closed")]
    Flushed,
    /// A message was longer than the buffer that was to receive it.
    #[error("the message is longer than the receive buffer")]
    LocalLength,
    /// The local device refused a key or range.
    #[error("the local device refused the memory of the request")]
    LocalProtection,
    /// The peer refused the key, the range or the right.
    #[error(
        "the peer refused the access: the key is revoked, or the range or right was not granted"
    )]
    RemoteAccess,
    /// The peer could not accept the request.
    #[error("the peer found the request invalid; its receive buffer may be too small")]
    RemoteInvalidRequest,
    /// The peer's device failed while it handled the request.
    #[error(
        "the peer's device could not complete the request; its receive buffer may be too small"
    )]
    RemoteOperation,
    /// The peer did not answer.
    #[error("the peer did not answer; it is gone or unreachable")]
    RetryExceeded,
    /// The peer had no receive posted.
    #[error("the peer had no receive posted")]
    ReceiverNotReady,
    /// Any other `ibv_wc_status`.
    #[error("the request failed with completion status {0}")]
    Other(u32),
}

impl Status {
    #[inline]
    pub(super) fn check(code: sys::ibv_wc_status) -> Result<(), Self> {
        if code == sys::IBV_WC_SUCCESS {
            Ok(())
        } else {
            Err(Self::from_code(code))
        }
    }

    #[cold]
    fn from_code(code: sys::ibv_wc_status) -> Self {
        match code {
            sys::IBV_WC_WR_FLUSH_ERR => Self::Flushed,
            sys::IBV_WC_LOC_LEN_ERR => Self::LocalLength,
            sys::IBV_WC_LOC_PROT_ERR => Self::LocalProtection,
            sys::IBV_WC_REM_ACCESS_ERR => Self::RemoteAccess,
            sys::IBV_WC_REM_INV_REQ_ERR => Self::RemoteInvalidRequest,
            sys::IBV_WC_REM_OP_ERR => Self::RemoteOperation,
            sys::IBV_WC_RETRY_EXC_ERR => Self::RetryExceeded,
            sys::IBV_WC_RNR_RETRY_EXC_ERR => Self::ReceiverNotReady,
            other => Self::Other(other),
        }
    }
}
