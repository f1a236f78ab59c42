//! The work queues of one completion queue: whose slots a device's entry retires.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rdma_sys_gen as sys;
use rustc_hash::FxHashMap;

use super::raw_completion_queue::{Entry, RawCompletionQueue};
use super::ring::{Consumer, Producer, ring};
use super::slot::{Kind, Slot, Slots, Ticket, WorkId};
use super::{Completion, DATAGRAM_HEADER_BYTES, Operation, Status};
use crate::error::invalid;
use crate::grant::Windows;
use crate::{Buffer, Error, Memory, Result};

/// The queue pair, or the shared receive queue, that a work queue is part of.
#[derive(Clone)]
pub(super) struct Owner {
    pub(super) user_data: u64,
    /// `None` for a shared receive queue.
    pub(super) number: Option<u32>,
    pub(super) datagrams: bool,
    pub(super) windows: Option<Arc<Windows>>,
}

/// A work queue's hold on its slots and on its room. Forgetting it keeps both for good.
pub(super) struct Tenancy {
    ended: Arc<AtomicBool>,
    completions: Arc<RawCompletionQueue>,
    _slots: Arc<dyn Any + Send + Sync>,
}

impl Tenancy {
    /// Call it once nothing more is posted, and the device can no longer touch what was.
    pub(super) fn end(self) {
        self.ended.store(true, Ordering::Release);
        self.completions
            .needs_tidying
            .store(true, Ordering::Release);
    }
}

struct Attachment {
    id: WorkId,
    owner: Owner,
    slots: Consumer<Slot>,
    shared: Option<SharedReceives>,
    ended: Arc<AtomicBool>,
    reserved: u32,
}

struct SharedReceives {
    /// By ticket: receives that were taken out of the ring on the way to a later one.
    overtaken: Vec<Option<Slot>>,
    /// How many there are. Mostly none, and looking one up in a deep queue misses the caches.
    overtaken_count: usize,
    tickets: Producer<Ticket>,
}

/// A queue pair that may take shared receives.
struct Taker {
    queue: usize,
    user_data: u64,
    datagrams: bool,
}

/// A receive that has nothing to report but its bytes.
pub(super) struct Message {
    pub(super) user_data: u64,
    pub(super) tag: u64,
    pub(super) buffer: Buffer,
}

pub(super) struct Attachments {
    by_queue: Vec<Option<Attachment>>,
    vacant: Vec<usize>,
    /// The work queue that was attached last for each queue pair's number.
    by_number: FxHashMap<u32, Taker>,
    generation: u16,
    unreserved: u32,
}

impl Attachments {
    pub(super) fn new(capacity: u32) -> Self {
        Self {
            by_queue: Vec::new(),
            vacant: Vec::new(),
            by_number: FxHashMap::default(),
            generation: 0,
            unreserved: capacity,
        }
    }

    /// Reserves room for all `depth` requests of a work queue to be flushed at once.
    pub(super) fn attach(
        &mut self,
        completions: &Arc<RawCompletionQueue>,
        owner: Owner,
        depth: u32,
    ) -> Result<(Slots, Tenancy)> {
        if depth > self.unreserved {
            return Err(Error::CompletionQueueFull {
                needed: depth,
                free: self.unreserved,
            });
        }
        let queue = self.vacant.pop().unwrap_or(self.by_queue.len());
        if queue == WorkId::MAX_QUEUES {
            return Err(invalid!(
                "a completion queue serves at most {} work queues",
                WorkId::MAX_QUEUES
            ));
        }
        if queue == self.by_queue.len() {
            self.by_queue.push(None);
        }
        self.generation = self.generation.wrapping_add(1);
        self.unreserved -= depth;
        let taker = Taker {
            queue,
            user_data: owner.user_data,
            datagrams: owner.datagrams,
        };
        self.by_number
            .extend(owner.number.map(|number| (number, taker)));
        let (id, ended, (producer, slots)) = (
            WorkId::new(queue, self.generation),
            Arc::<AtomicBool>::default(),
            ring(depth),
        );
        let tenancy = Tenancy {
            ended: ended.clone(),
            completions: completions.clone(),
            _slots: producer.keep_items(),
        };
        self.by_queue[queue] = Some(Attachment {
            id,
            owner,
            slots,
            shared: None,
            ended,
            reserved: depth,
        });
        Ok((Slots { ring: producer, id }, tenancy))
    }

    /// Lets the receives of a work queue end in any order, and gives the supply of their tickets.
    pub(super) fn share(&mut self, id: WorkId, depth: u32) -> Consumer<Ticket> {
        let (mut tickets, supply) = ring(depth);
        (0..depth).for_each(|ticket| tickets.push_if_room(ticket));
        if let Some(queue) = &mut self.by_queue[id.queue()] {
            queue.shared = Some(SharedReceives {
                overtaken: (0..depth).map(|_| None).collect(),
                overtaken_count: 0,
                tickets,
            });
        }
        supply
    }

    /// The short way for most entries: a plain message in the oldest receive's buffer. It changes
    /// nothing if it gives `None`.
    #[inline(always)]
    pub(super) fn retire_message(&mut self, entry: &Entry) -> Option<Message> {
        let id = WorkId(entry.raw.wr_id);
        if !entry.is_plain_message() {
            return None;
        }
        let queue = self.by_queue.get_mut(id.queue())?.as_mut()?;
        if queue.id != id.first() || queue.owner.datagrams {
            return None;
        }
        // Only with the named receive in the ring is the oldest one sure not to be retracted.
        let is_in_ring = match &queue.shared {
            Some(shared) => {
                let entry = shared.overtaken.get(id.sequence() as usize)?;
                shared.overtaken_count == 0 || entry.is_none()
            }
            None => queue.slots.position(id.sequence()) == Some(0),
        };
        if !is_in_ring {
            return None;
        }
        let slot = queue.slots.front()?;
        let (Kind::Receive(ticket), Some(Memory::Buffer(_))) = (slot.kind, &slot.memory) else {
            return None;
        };
        let user_data = match &mut queue.shared {
            None => queue.owner.user_data,
            Some(shared) if ticket == id.sequence() => {
                let taker = self.by_number.get(&entry.raw.qp_num);
                let user_data = taker.filter(|taker| !taker.datagrams)?.user_data;
                shared.tickets.push_if_room(ticket);
                user_data
            }
            Some(_) => return None,
        };
        let (tag, memory) = (slot.tag, slot.memory.take());
        queue.slots.forget_while(1, |_| true);
        let mut buffer = memory?.into_buffer()?;
        buffer.set_filled(entry.raw.byte_len as usize);
        Some(Message {
            user_data,
            tag,
            buffer,
        })
    }

    /// Retires the oldest request that `entry` proves finished, and sets `used_up` unless there
    /// are more. One entry also stands for every unsignaled send before its own.
    #[inline]
    pub(super) fn retire(&mut self, entry: &Entry, used_up: &mut bool) -> Option<Completion> {
        *used_up = true;
        let id = WorkId(entry.raw.wr_id);
        let queue = self
            .by_queue
            .get_mut(id.queue())?
            .as_mut()
            .filter(|queue| queue.id == id.first())?;
        if queue.shared.is_some() {
            return self.retire_shared(id, entry);
        }
        let mut position = queue.slots.position(id.sequence())?;
        position -= queue.slots.forget_while(position, Slot::is_void);
        let slot = queue.slots.pop()?;
        if position > 0 {
            *used_up = false;
            return queue.owner.complete_skipped(slot);
        }
        match (Status::check(entry.raw.status), slot.kind) {
            (Ok(()), Kind::Receive(_)) => Some(queue.owner.received(slot, entry)),
            (result, _) => queue.owner.complete(slot, result, Some(entry)),
        }
    }

    /// A shared queue's receives end in any order, and belong to the queue pair that took them.
    fn retire_shared(&mut self, id: WorkId, entry: &Entry) -> Option<Completion> {
        let slot = self.by_queue[id.queue()]
            .as_mut()?
            .take_out_of_order(id.sequence())?;
        let queue = self
            .by_number
            .get(&entry.raw.qp_num)
            .map_or(id.queue(), |taker| taker.queue);
        self.by_queue[queue].as_ref()?.owner.complete(
            slot,
            Status::check(entry.raw.status),
            Some(entry),
        )
    }

    /// The work queues whose tenancies have ended.
    pub(super) fn ended(&self) -> Vec<usize> {
        let ended = self
            .by_queue
            .iter()
            .flatten()
            .filter(|queue| queue.ended.load(Ordering::Acquire));
        ended.map(|queue| queue.id.queue()).collect()
    }

    /// Frees a work queue's room, and ends the requests whose entries the device purged.
    pub(super) fn remove(
        &mut self,
        queue: usize,
        completions: &mut VecDeque<Completion>,
        released: &mut Vec<Memory>,
    ) {
        let Some(Attachment {
            owner,
            mut slots,
            shared,
            reserved,
            ..
        }) = self.by_queue[queue].take()
        else {
            return;
        };
        self.unreserved += reserved;
        self.vacant.push(queue);
        if let Some(number) = owner.number.filter(|number| {
            self.by_number
                .get(number)
                .is_some_and(|it| it.queue == queue)
        }) {
            self.by_number.remove(&number);
        }
        let overtaken = shared
            .into_iter()
            .flat_map(|shared| shared.overtaken)
            .flatten();
        for slot in overtaken.chain(std::iter::from_fn(|| slots.pop())) {
            match (slot.kind, &owner.windows) {
                // These are silent when they succeed, so nothing says that they failed.
                (Kind::Silent(_), _) => {}
                (Kind::Bind(window), Some(windows)) => released.extend(windows.bind_ended(window)),
                _ => completions.extend(owner.complete(slot, Err(Status::Flushed), None)),
            }
        }
    }
}

impl Attachment {
    fn take_out_of_order(&mut self, ticket: Ticket) -> Option<Slot> {
        let shared = self.shared.as_mut()?;
        while shared.overtaken.get(ticket as usize)?.is_none() {
            let slot = self.slots.pop()?;
            let Kind::Receive(own) = slot.kind else {
                return None;
            };
            shared.overtaken[own as usize] = Some(slot);
            shared.overtaken_count += 1;
        }
        shared.overtaken_count -= 1;
        shared.tickets.push_if_room(ticket);
        shared.overtaken[ticket as usize].take()
    }
}

impl Owner {
    /// For a request that a later one's entry has passed over.
    fn complete_skipped(&self, slot: Slot) -> Option<Completion> {
        // These always have their own entries, so without one they are not known to have succeeded.
        let unproven = matches!(slot.kind, Kind::Receive(_) | Kind::Invalidate(_));
        self.complete(
            slot,
            if unproven {
                Err(Status::Flushed)
            } else {
                Ok(())
            },
            None,
        )
    }

    /// `entry` is the request's own, if it had one.
    fn complete(
        &self,
        slot: Slot,
        result: Result<(), Status>,
        entry: Option<&Entry>,
    ) -> Option<Completion> {
        if let (Kind::Receive(_), Ok(()), Some(entry)) = (slot.kind, result, entry) {
            return Some(self.received(slot, entry));
        }
        let Slot {
            mut memory,
            tag,
            kind,
            ..
        } = slot;
        let mut fill = |skip: usize, length: u32| {
            memory
                .as_mut()
                .map(|memory| memory.set_filled(skip + length as usize));
            length
        };
        let (operation, length) = match kind {
            Kind::Receive(_) => (Operation::Receive, fill(0, 0)),
            Kind::Silent(_) if result.is_ok() => return None,
            Kind::Outgoing(operation) | Kind::Silent(operation) => (operation, 0),
            Kind::Fetching {
                operation,
                skip,
                length,
            } => (
                operation,
                fill(skip, if result.is_ok() { length } else { 0 }),
            ),
            Kind::Bind(window) => {
                drop(self.windows.as_ref()?.bind_ended(window));
                result.err().map(|_| (Operation::Grant, 0))?
            }
            Kind::Invalidate(window) => {
                memory = self
                    .windows
                    .as_ref()?
                    .invalidate_ended(window, result.is_ok());
                (Operation::Revoke, 0)
            }
        };
        let timestamp = entry.and_then(|entry| entry.timestamp);
        Some(Completion {
            user_data: self.user_data,
            tag,
            operation,
            result,
            memory,
            length,
            immediate: None,
            invalidated: None,
            sender: None,
            timestamp,
        })
    }

    /// For a receive that succeeded.
    #[inline(always)]
    fn received(&self, slot: Slot, entry: &Entry) -> Completion {
        let Slot {
            mut memory, tag, ..
        } = slot;
        let (length, invalidated) = (entry.raw.byte_len, entry.invalidated());
        // A write with an immediate uses up a receive, but puts nothing in its memory.
        let (operation, filled) = match entry.raw.opcode {
            sys::IBV_WC_RECV_RDMA_WITH_IMM => (Operation::PeerWrite, 0),
            _ => (Operation::Receive, length),
        };
        if let Some(memory) = &mut memory {
            memory.set_filled(filled as usize);
            // The device left these bytes as they were, and they now count as the datagram's.
            if self.datagrams && !entry.sender().has_header {
                memory.zero_front(DATAGRAM_HEADER_BYTES);
            }
        }
        if let (Some(key), Some(windows)) = (invalidated, &self.windows) {
            windows.invalidated_by_peer(key);
        }
        Completion {
            user_data: self.user_data,
            tag,
            operation,
            result: Ok(()),
            memory,
            length,
            immediate: entry.immediate(),
            invalidated,
            sender: self.datagrams.then(|| entry.sender()),
            timestamp: entry.timestamp,
        }
    }
}
