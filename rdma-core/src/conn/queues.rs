//! An engine's completion queues, and the receives that its pipes are promised.
//!
//! It starts with a small queue and adds larger ones as they fill, so that few are polled. Each may
//! have a shared receive queue beside it. A posted receive cannot be taken back: a surplus serves
//! the next promise, or is not replaced once it is used, or goes with its queue after the last pipe.

use std::time::Duration;

use rdma_sys_gen::queue_memory;

use super::pipe::{OWN_RECEIVE, Pipe, Place};
use super::slab::{Mark, SharedSlab, Sharing};
use crate::{
    Buffer, Completion, CompletionChannel, CompletionQueue, Device, Error, Polled,
    ProtectionDomain, QueuePairBuilder, Result, ledger,
};

const GROWTH: u32 = 8;
/// On a NIC, the first completion queue takes this part of the locked-memory limit. So a process can
/// have many engines with few pipes each, as its RPC clients are.
const FIRST_LIMIT_SHARE: usize = 64;

/// How many pipes the queues are made for.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    /// Those of the first queue.
    pub first: u32,
    /// Those of all queues together.
    pub most: u32,
}

/// The size of one pipe.
#[derive(Clone, Copy, Debug)]
pub struct Depths {
    /// That of its send queue.
    pub sends: u32,
    /// That of its receive queue, or its standing share of a shared one.
    pub receives: u32,
    /// Without it, its receives are its own.
    pub sharing: Option<Sharing>,
}

/// What a [poll](Queues::poll_in_place) reports to.
pub trait Consumer {
    /// A message in a shared receive. Its place is taken already, so its credit may be returned at
    /// once. `is_last` says that nothing follows it in this batch.
    fn message(&mut self, key: u64, bytes: &[u8], is_last: bool);
    /// Anything else. The buffer of a receive is given back if it `is_shared`, and otherwise is for
    /// [`Pipe::replace`].
    fn completion(&mut self, completion: Completion, is_shared: bool) -> Option<Buffer>;
}

/// The queues of one engine, which announce their work on one channel for each device.
#[derive(Debug)]
pub struct Queues {
    /// A pipe goes to the first with room, so the large ones empty again.
    queues: Vec<Option<Queue>>,
    channels: Vec<CompletionChannel>,
    growth: Growth,
    /// Those promised to the pipes that do not share.
    own_receives: usize,
}

#[derive(Debug)]
struct Queue {
    shared: Option<SharedSlab>,
    completions: CompletionQueue,
    device: Device,
    /// The entries that pipes can count for, and do.
    capacity: u32,
    used: u32,
}

impl Queues {
    /// There is no queue until the first pipe.
    pub fn new(device: &Device, growth: Growth) -> Result<Self> {
        Ok(Self {
            queues: Vec::new(),
            channels: vec![CompletionChannel::new(device)?],
            growth,
            own_receives: 0,
        })
    }

    /// Makes a pipe whose completions carry `key`, which is not 0, 1 or `u64::MAX`. That may add a queue,
    /// which is not armed.
    pub fn create(
        &mut self,
        key: u64,
        settings: &QueuePairBuilder,
        domain: &ProtectionDomain,
        depths: Depths,
    ) -> Result<Pipe> {
        self.place(key, settings, domain, depths, depths.sharing.is_some())
    }

    /// It goes on a queue that suits `depths`, whether or not it `is_sharing`.
    fn place(
        &mut self,
        key: u64,
        settings: &QueuePairBuilder,
        domain: &ProtectionDomain,
        depths: Depths,
        is_sharing: bool,
    ) -> Result<Pipe> {
        let entries = depths.sends.saturating_add(depths.receives);
        let settings = settings.clone().send_depth(depths.sends).user_data(key);
        let place = |queue| Place {
            queue,
            entries,
            is_sharing,
        };
        let mut full = 0;
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let Some(queue) = queue.as_mut().filter(|queue| queue.suits(domain, depths)) else {
                continue;
            };
            if queue.used.saturating_add(entries) <= queue.capacity {
                match queue.attach(key, place(index), &settings, domain, depths) {
                    // A queue pair that the device would not destroy keeps its room.
                    Err(Error::CompletionQueueFull { .. }) => {}
                    attached => return attached,
                }
            }
            full += 1;
        }
        let index = (self.queues.iter().position(Option::is_none)).unwrap_or(self.queues.len());
        let mut queue = self.build_queue(full, domain, depths)?;
        let pipe = queue.attach(key, place(index), &settings, domain, depths)?;
        (self.queues).resize_with(self.queues.len().max(index + 1), || None);
        self.queues[index] = Some(queue);
        Ok(pipe)
    }

    /// Like [`create`](Self::create), for a TCP dialer that cannot know yet whether the listener
    /// retries. A queue pair cannot change its mind about sharing, so the pipe has one of each kind
    /// until [`Poller::choose`](super::Poller::choose). Promise it nothing while it
    /// [is undecided](Pipe::is_undecided).
    pub fn create_either(
        &mut self,
        key: u64,
        settings: &QueuePairBuilder,
        domain: &ProtectionDomain,
        depths: Depths,
    ) -> Result<Pipe> {
        let mut pipe = self.place(key, settings, domain, depths, false)?;
        // The device may have room for one alone, and the first kind suits every listener.
        pipe.second = (self.create(key, settings, domain, depths).ok()).map(Box::new);
        Ok(pipe)
    }

    /// Keeps `count` more receives posted for `pipe`. Those that `take` gave before a failure stay
    /// posted as a surplus.
    pub fn promise<E: From<Error>>(
        &mut self,
        pipe: &mut Pipe,
        count: u32,
        mut take: impl FnMut() -> Result<(Buffer, Option<Mark>), E>,
    ) -> Result<(), E> {
        if let Some((shared, completions)) = self.shared(pipe.place) {
            shared.promise(completions, count, take)?;
        } else {
            while pipe.receives.posted < pipe.receives.promised + count {
                let (buffer, mark) = take()?;
                (pipe.queue_pair.receive(buffer, OWN_RECEIVE)).map_err(Error::from)?;
                pipe.receives.marks.extend(mark);
                pipe.receives.posted += 1;
            }
            self.own_receives += count as usize;
        }
        pipe.receives.promised += count;
        Ok(())
    }

    /// The buffers that all receives on its device take once `pipe` is promised `count` more.
    pub fn buffers_after(&self, pipe: &Pipe, count: u32) -> usize {
        let Place {
            queue, is_sharing, ..
        } = pipe.place;
        let slabs = self.queues.iter().enumerate().filter_map(|(index, it)| {
            let more = count * u32::from(is_sharing && index == queue);
            let it = (it.as_ref()).filter(|it| it.device.is(pipe.queue_pair.domain().device()))?;
            Some(it.shared.as_ref()?.buffers_after(more) as usize)
        });
        slabs.sum::<usize>() + self.own_receives + (count * u32::from(!is_sharing)) as usize
    }

    /// The receives that are kept for the pipes: those promised, as far as there are buffers.
    pub fn backed_receives(&self) -> usize {
        let slabs = self.queues.iter().flatten().flat_map(|queue| &queue.shared);
        slabs.map(|slab| slab.backed() as usize).sum::<usize>() + self.own_receives
    }

    /// Takes back the promise of `count` receives.
    pub fn withdraw(&mut self, pipe: &mut Pipe, count: u32) {
        pipe.receives.promised -= count;
        if !pipe.place.is_sharing {
            self.own_receives -= count as usize;
        } else if let Some((shared, _)) = self.shared(pipe.place) {
            shared.withdraw(count);
        }
    }

    /// Hands one batch of each queue to `consumer`, and tells whether any had one.
    #[inline(always)]
    pub fn poll_in_place(&mut self, consumer: &mut impl Consumer) -> Result<bool> {
        match &mut self.queues[..] {
            [Some(queue)] => queue.poll_in_place(consumer),
            queues => poll_each_in_place(queues, consumer),
        }
    }

    /// Posts again what the last poll has taken, for an engine that returns credits after it.
    #[inline]
    pub fn replenish(&mut self) {
        for queue in self.queues.iter_mut().flatten() {
            if let Some(shared) = &mut queue.shared {
                shared.replenish(&mut queue.completions);
            }
        }
    }

    /// Acknowledges the events that have made the poller's descriptor readable.
    pub fn clear_events(&self) -> Result<()> {
        for channel in &self.channels {
            while channel.next_event(Duration::ZERO)?.is_some() {}
        }
        Ok(())
    }

    /// Has the next completion of any queue make the poller's descriptor readable.
    pub fn arm(&mut self) -> Result<()> {
        let mut queues = self.queues.iter_mut().flatten();
        queues.try_for_each(|queue| queue.completions.arm())
    }

    /// Destroys the queues that have no pipe, except the first. Every completion of their pipes
    /// must have been polled.
    pub fn trim(&mut self) {
        for queue in self.queues.iter_mut().skip(1) {
            queue.take_if(|queue| queue.used == 0);
        }
        while self.queues.pop_if(|queue| queue.is_none()).is_some() {}
    }

    /// Like [`trim`](Self::trim), for every queue with shared receives, the first too.
    pub fn free_unused_receives(&mut self) {
        for queue in &mut self.queues {
            queue.take_if(|queue| queue.used == 0 && queue.shared.is_some());
        }
        while self.queues.pop_if(|queue| queue.is_none()).is_some() {}
    }

    /// Gives up every queue, for a device that cannot be polled any more.
    pub fn take_all(&mut self) -> impl Send + use<> {
        std::mem::take(&mut self.queues)
    }

    /// Follows an error, and finds the device that gives it again.
    #[cold]
    pub fn failed_device(&mut self, consumer: &mut impl Consumer) -> Option<Device> {
        let mut channels = self.channels.iter();
        if let Some(channel) = channels.find(|it| it.next_event(Duration::ZERO).is_err()) {
            return Some(channel.device().clone());
        }
        self.queues.iter_mut().flatten().find_map(|queue| {
            let works: bool =
                queue.completions.arm().is_ok() && queue.poll_in_place(consumer).is_ok();
            (!works).then(|| queue.device.clone())
        })
    }

    /// The places of the queues stay empty until their pipes have been closed, which comes next.
    pub(super) fn take_those_of(&mut self, device: &Device) -> impl Send + use<> {
        let is_it = |other: &Device| other.as_raw() == device.as_raw();
        self.channels.retain(|channel| !is_it(channel.device()));
        let queues = self.queues.iter_mut();
        Vec::from_iter(queues.filter_map(|queue| queue.take_if(|queue| is_it(&queue.device))))
    }

    pub(super) fn channels(&mut self) -> &mut Vec<CompletionChannel> {
        &mut self.channels
    }

    pub(super) fn channel_of(&self, device: &Device) -> Option<&CompletionChannel> {
        (self.channels.iter()).find(|channel| channel.device().as_raw() == device.as_raw())
    }

    /// Tells whether that leaves a queue for [`trim`](Self::trim).
    pub(super) fn detach(&mut self, pipe: &mut Pipe) -> bool {
        let is_left = (pipe.second.take()).is_some_and(|mut second| self.detach(&mut second));
        self.withdraw(pipe, pipe.receives.promised);
        let Some(Some(queue)) = self.queues.get_mut(pipe.place.queue) else {
            return false;
        };
        queue.used -= pipe.place.entries;
        is_left || (queue.used == 0 && pipe.place.queue > 0)
    }

    fn shared(&mut self, place: Place) -> Option<(&mut SharedSlab, &mut CompletionQueue)> {
        let queue = self.queues.get_mut(place.queue)?;
        let queue = queue.as_mut().filter(|_| place.is_sharing)?;
        Some((queue.shared.as_mut()?, &mut queue.completions))
    }

    /// It is made for pipes like the one that needs it, which has found so many queues `full`.
    fn build_queue(&self, full: u32, domain: &ProtectionDomain, depths: Depths) -> Result<Queue> {
        let (device, limits) = (domain.device(), domain.device().limits());
        let unknown = || Error::InvalidInput(format!("the engine does not use {device}"));
        let channel: &CompletionChannel = self.channel_of(device).ok_or_else(unknown)?;
        let Growth { mut first, most } = self.growth;
        let entries = depths.sends.saturating_add(depths.receives).max(1);
        let extra = (depths.sharing).map_or(0, |sharing| sharing.extra + sharing.spare());
        let cap = (depths.sharing.and_then(|sharing| sharing.cap))
            .map(|cap| cap.min(limits.max_shared_queue_depth));
        if limits.pins_queues {
            let affordable: u32 =
                queue_memory::completions_within(ledger::read_limit() / FIRST_LIMIT_SHARE);
            // A dialer may have two queue pairs.
            first = first.min((affordable.saturating_sub(cap.unwrap_or(extra)) / entries).max(2));
        }
        let earlier = (self.queues.iter().flatten()).filter(|queue| queue.suits(domain, depths));
        let earlier = earlier.fold(0u32, |sum, queue| {
            sum.saturating_add(queue.capacity / entries)
        });
        let mut pipes = first
            .saturating_mul(GROWTH.saturating_pow(full))
            .min(most.saturating_sub(earlier))
            .min(limits.max_completions.saturating_sub(cap.unwrap_or(extra)) / entries);
        if depths.sharing.is_some() && cap.is_none() {
            let room = limits.max_shared_queue_depth.saturating_sub(extra);
            pipes = pipes.min(room / depths.receives.max(1));
        }
        let pipes = pipes.max(1);
        let capacity = pipes * entries;
        let depth = (pipes * depths.receives + extra).min(cap.unwrap_or(u32::MAX));
        // Beside a capped queue, any of the pipes may have its own receives.
        let beyond = if cap.is_some() { depth } else { extra };
        let mut completions =
            CompletionQueue::builder(capacity.saturating_add(beyond).min(limits.max_completions))
                .channel(channel)
                .build(device)?;
        let shared = (depths.sharing)
            .map(|sharing| SharedSlab::new(domain, &mut completions, depth, sharing))
            .transpose()?;
        Ok(Queue {
            shared,
            completions,
            device: device.clone(),
            capacity,
            used: 0,
        })
    }
}

#[inline(never)]
fn consume(consumer: &mut impl Consumer, completion: Completion, shared: &mut SharedSlab) {
    let is_shared = completion.tag != OWN_RECEIVE;
    if let Some(buffer) = consumer.completion(completion, is_shared) {
        shared.give_back(buffer);
    }
}

#[inline(never)]
fn poll_each_in_place(queues: &mut [Option<Queue>], consumer: &mut impl Consumer) -> Result<bool> {
    let mut queues = queues.iter_mut().flatten();
    queues.try_fold(false, |worked, queue| {
        Ok(worked | queue.poll_in_place(consumer)?)
    })
}

impl Queue {
    #[inline(always)]
    fn poll_in_place(&mut self, consumer: &mut impl Consumer) -> Result<bool> {
        let Self {
            shared: Some(shared),
            completions,
            ..
        } = self
        else {
            return self.poll_unshared(consumer);
        };
        shared.replenish(completions);
        let mut batch = completions.poll()?;
        if batch.is_idle() {
            return Ok(false);
        }
        while let Some(polled) = batch.next_in_place() {
            match polled {
                Polled::Message(message) => {
                    shared.note_spent();
                    consumer.message(message.user_data, message.bytes, message.is_last);
                    if message.is_last {
                        break;
                    }
                }
                Polled::Completion(completion) => consume(consumer, completion, shared),
            }
        }
        shared.take_returned(completions);
        Ok(true)
    }

    #[inline(never)]
    fn poll_unshared(&mut self, consumer: &mut impl Consumer) -> Result<bool> {
        let batch = self.completions.poll()?;
        let worked = !batch.is_idle();
        batch.for_each(|completion| drop(consumer.completion(completion, false)));
        Ok(worked)
    }

    /// A pipe with its own receives can go anywhere on its device.
    fn suits(&self, domain: &ProtectionDomain, depths: Depths) -> bool {
        let size = (self.shared.as_ref()).map(|shared| shared.sharing.buffer_size);
        self.device.is(domain.device())
            && (depths.sharing).is_none_or(|sharing| size == Some(sharing.buffer_size))
    }

    fn attach(
        &mut self,
        key: u64,
        place: Place,
        settings: &QueuePairBuilder,
        domain: &ProtectionDomain,
        depths: Depths,
    ) -> Result<Pipe> {
        let settings = match self.shared.as_ref().filter(|_| place.is_sharing) {
            Some(shared) => settings
                .clone()
                .shared_receives(shared.queue())
                .receive_depth(1),
            None => settings.clone().receive_depth(depths.receives),
        };
        let queue_pair = settings.build(domain, &mut self.completions)?;
        self.used += place.entries;
        Ok(Pipe::new(queue_pair, key, place))
    }
}
