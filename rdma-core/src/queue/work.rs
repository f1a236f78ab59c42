//! A request for the send queue.

use crate::{Buffer, RemoteRegion};

/// One operation, ready to [post](crate::QueuePair::post). Its buffer returns with its completion.
#[derive(Debug)]
#[must_use = "work does nothing until it is posted"]
#[doc(alias = "ibv_send_wr")]
pub struct Work<'a> {
    pub(super) action: Action<'a>,
    pub(super) tag: u64,
}

#[derive(Debug)]
pub(super) enum Action<'a> {
    Send(Buffer),
    SendInline(&'a [u8]),
    Write(Buffer, RemoteRegion),
    Read(Buffer, RemoteRegion),
}

impl<'a> Work<'a> {
    /// Sends the buffer's bytes into the peer's next receive.
    #[inline]
    pub fn send(buffer: Buffer) -> Self {
        Self {
            action: Action::Send(buffer),
            tag: 0,
        }
    }

    /// Sends up to [`max_inline`](crate::QueuePair::max_inline) bytes, which are copied while
    /// posting. There is a completion only if the send fails.
    #[inline]
    pub fn send_inline(bytes: &'a [u8]) -> Self {
        Self {
            action: Action::SendInline(bytes),
            tag: 0,
        }
    }

    /// Writes the buffer's bytes to the start of `target`.
    #[inline]
    pub fn write(buffer: Buffer, target: RemoteRegion) -> Self {
        Self {
            action: Action::Write(buffer, target),
            tag: 0,
        }
    }

    /// Reads all of `source` into the buffer, replacing its contents.
    #[inline]
    pub fn read(buffer: Buffer, source: RemoteRegion) -> Self {
        Self {
            action: Action::Read(buffer, source),
            tag: 0,
        }
    }

    /// Sets the number that its [`Completion`](crate::Completion) carries; 0 by default.
    #[inline]
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    pub(super) fn into_buffer(self) -> Option<Buffer> {
        match self.action {
            Action::Send(buffer) | Action::Write(buffer, _) | Action::Read(buffer, _) => {
                Some(buffer)
            }
            Action::SendInline(_) => None,
        }
    }
}
