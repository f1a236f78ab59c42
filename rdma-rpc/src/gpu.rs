//! Bulk from and into a GPU's memory. It passes through host memory.

use std::ops::Range;
use std::pin::pin;

use futures_util::{StreamExt, stream};
use rdma_core::cuda::GpuBuffer;

use crate::payload::Pages;
use crate::{Cause, Payload, Request, ServerRequest};

/// Two ranges of this size are in host memory at a time: one arrives while the other is copied.
const RANGE_BYTES: usize = 1 << 20;

/// Copies the bytes to the host, and blocks meanwhile. The kernels that write them must have ended.
impl TryFrom<&GpuBuffer> for Payload {
    type Error = rdma_core::Error;

    fn try_from(source: &GpuBuffer) -> Result<Self, Self::Error> {
        let mut pages: Pages = Pages::to_overwrite(source.len())
            .map_err(|cause| rdma_core::Error::io("allocate a payload", cause))?;
        source.copy_out(0, &mut pages).map(|()| pages.into())
    }
}

impl<Q> Request<Q> {
    /// Pulls the bulk to the start of `target`, a range at a time. Kernels see it when this ends, and
    /// nothing more lands once the future is dropped.
    ///
    /// # Errors
    /// Those of [`pull_range`](Self::pull_range), and [`Cause::Memory`] if `target` is too short or the
    /// driver fails.
    pub async fn pull_into_gpu(&self, target: &GpuBuffer) -> Result<(), Cause> {
        pull_all(self.bulk_len(), target, |range| self.pull_range(range)).await
    }
}

impl<Q> ServerRequest<Q> {
    /// Like [`Request::pull_into_gpu`].
    ///
    /// # Errors
    /// The same as there.
    pub async fn pull_into_gpu(&self, target: &GpuBuffer) -> Result<(), Cause> {
        pull_all(self.bulk_len(), target, |range| self.pull_range(range)).await
    }
}

async fn pull_all<F: Future<Output = Result<Payload, Cause>>>(
    length: usize,
    target: &GpuBuffer,
    pull: impl Fn(Range<usize>) -> F,
) -> Result<(), Cause> {
    if length > target.len() {
        let room: usize = target.len();
        return Err(Cause::memory(format_args!(
            "{length} bytes of bulk do not fit in a GPU buffer of {room}"
        )));
    }
    // Even empty bulk is pulled, because a call that is over has no length either.
    let pulls = (0..length.max(1))
        .step_by(RANGE_BYTES)
        .map(|start| pull(start..length.min(start + RANGE_BYTES)));
    let (mut ranges, mut offset) = (pin!(stream::iter(pulls).buffered(2)), 0);
    while let Some(bytes) = ranges.next().await.transpose()? {
        target.copy_in(offset, &bytes).map_err(Cause::memory)?;
        offset += bytes.len();
    }
    Ok(())
}
