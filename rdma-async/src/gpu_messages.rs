//! Messages from and into a GPU's memory.

use rdma_core::cuda::GpuBuffer;

use crate::engine::Arrival;
use crate::{Connection, Message, Result};

/// These mix freely with [`send`](Self::send) and [`receive`](Self::receive). The bytes pass through
/// host memory, and the thread blocks while they are copied. For bulk data use a [`Transfer`](crate::Transfer).
impl Connection {
    /// Sends all of `source` as one message. The kernels that write it must have ended.
    ///
    /// # Errors
    /// Those of [`send`](Self::send) and of [`GpuBuffer::copy_out`].
    pub async fn send_from_gpu(&self, source: &GpuBuffer) -> Result<()> {
        self.with(|channel, _| channel.check_length(source.len()))?;
        let mut bytes: Vec<u8> = vec![0; source.len()];
        source.copy_out(0, &mut bytes)?;
        self.send(&bytes).await
    }

    /// Puts the next message at the start of `target`, where kernels then see it. It gives its length, and
    /// what [`receive`](Self::receive) would, less the bytes. Dropping the future loses no message.
    ///
    /// # Errors
    /// Those of [`receive`](Self::receive) and of [`GpuBuffer::copy_in`]. A target that is too short is
    /// refused as invalid input, and the message can still be received.
    pub async fn receive_into_gpu(&self, target: &GpuBuffer) -> Result<Option<(usize, Message)>> {
        let room: usize = target.len();
        let mut message: Message = loop {
            match self
                .until(|channel, wakeups, me| channel.poll_arrival(room, wakeups, me))
                .await?
            {
                // That asks for a copy.
                Some(Arrival::Lent(lease)) => drop(self.hold(lease)),
                Some(Arrival::Copied(message)) => break message,
                None => return Ok(None),
            }
        };
        let bytes: Vec<u8> = std::mem::take(&mut message.bytes);
        target.copy_in(0, &bytes)?;
        Ok(Some((bytes.len(), message)))
    }
}
