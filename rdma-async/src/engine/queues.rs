//! A node's completion queues. It starts with a small one, and adds larger ones as they fill.

use std::time::Duration;

use rdma_core::{
    Completion, CompletionChannel, CompletionQueue, Device, Error, ProtectionDomain, QueuePair,
    QueuePairBuilder, Result,
};

const FIRST_CAPACITY: u32 = 1024;
const GROWTH: u32 = 8;

pub(super) struct CompletionQueues {
    queues: Vec<CompletionQueue>,
    channel: CompletionChannel,
    next_capacity: u32,
}

impl CompletionQueues {
    pub(super) fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            queues: Vec::new(),
            channel: CompletionChannel::new(device)?,
            next_capacity: FIRST_CAPACITY,
        })
    }

    pub(super) fn channel(&self) -> &CompletionChannel {
        &self.channel
    }

    /// `entries` is the sum of the queue pair's depths.
    pub(super) fn attach(
        &mut self,
        settings: &QueuePairBuilder,
        domain: &ProtectionDomain,
        entries: u32,
    ) -> Result<QueuePair> {
        for queue in self.queues.iter_mut().rev() {
            match settings.build(domain, queue) {
                Err(Error::CompletionQueueFull { .. }) => {}
                built => return built,
            }
        }
        let device = domain.device();
        let capacity = self
            .next_capacity
            .max(entries)
            .min(device.limits().max_completions);
        let mut queue = CompletionQueue::builder(capacity)
            .channel(&self.channel)
            .build(device)?;
        let queue_pair = settings.build(domain, &mut queue)?;
        self.queues.push(queue);
        self.next_capacity = capacity.saturating_mul(GROWTH);
        Ok(queue_pair)
    }

    /// Tells whether any queue had anything.
    #[inline]
    pub(super) fn poll(&mut self, mut handle: impl FnMut(Completion)) -> Result<bool> {
        let mut worked = false;
        for queue in &mut self.queues {
            let completions = queue.poll()?;
            worked |= !completions.is_idle();
            completions.for_each(&mut handle);
        }
        Ok(worked)
    }

    pub(super) fn clear_events(&self) -> Result<()> {
        while self.channel.next_event(Duration::ZERO)?.is_some() {}
        Ok(())
    }

    pub(super) fn arm(&mut self) -> Result<()> {
        self.queues.iter_mut().try_for_each(CompletionQueue::arm)
    }

    /// Gives up every queue, for a device that cannot be polled any more.
    pub(super) fn take_all(&mut self) -> Vec<CompletionQueue> {
        std::mem::take(&mut self.queues)
    }
}
