//! The queue pairs of one completion queue: whose slots a device's entry retires.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::ring::Consumer;
use super::slot::{Kind, Slot, WorkId};
use super::{Completion, Operation, Status};
use crate::grant::Windows;
use crate::{Error, Result};

/// The parts of an `ibv_wc` that matter.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) id: WorkId,
    pub(super) result: Result<(), Status>,
    pub(super) received: u32,
    pub(super) immediate: Option<u32>,
}

/// A completion queue's side of one queue pair.
pub(super) struct Attachment {
    pub(super) id: WorkId,
    pub(super) user_data: u64,
    pub(super) sends: Consumer<Slot>,
    pub(super) receives: Consumer<Slot>,
    pub(super) windows: Arc<Windows>,
    /// Set once the device has destroyed the queue pair.
    pub(super) destroyed: Arc<AtomicBool>,
    pub(super) reserved: u32,
}

pub(super) struct Attachments {
    by_queue: Vec<Option<Attachment>>,
    generation: u16,
    unreserved: u32,
}

impl Attachments {
    pub(super) fn new(capacity: u32) -> Self {
        Self {
            by_queue: Vec::new(),
            generation: 0,
            unreserved: capacity,
        }
    }

    /// The id for a queue pair that can have `needed` requests flushed at once, if they fit.
    pub(super) fn vacancy(&self, needed: u32) -> Result<WorkId> {
        if needed > self.unreserved {
            return Err(Error::CompletionQueueFull {
                needed,
                free: self.unreserved,
            });
        }
        let queue = self
            .by_queue
            .iter()
            .position(Option::is_none)
            .unwrap_or(self.by_queue.len());
        let queue = queue.try_into().map_err(|_| {
            Error::InvalidInput("a completion queue serves at most 65,536 queue pairs".into())
        })?;
        Ok(WorkId::new(queue, self.generation))
    }

    /// Fills the place that [`vacancy`](Self::vacancy) just gave.
    pub(super) fn insert(&mut self, attachment: Attachment) {
        let queue = usize::from(attachment.id.queue());
        if queue == self.by_queue.len() {
            self.by_queue.push(None);
        }
        self.generation = self.generation.wrapping_add(1);
        self.unreserved -= attachment.reserved;
        self.by_queue[queue] = Some(attachment);
    }

    /// Retires the oldest request that `entry` proves finished, and tells whether that used the
    /// entry up. One entry also stands for every unsignaled request before its own.
    #[inline]
    pub(super) fn retire(&mut self, entry: Entry) -> (Option<Completion>, bool) {
        let owner = self
            .by_queue
            .get_mut(usize::from(entry.id.queue()))
            .and_then(Option::as_mut);
        let Some(owner) = owner.filter(|owner| owner.id == entry.id.owner()) else {
            return (None, true);
        };
        let ring = if entry.id.is_receive() {
            &mut owner.receives
        } else {
            &mut owner.sends
        };
        let (entry, used_up) = match ring.position(entry.id.sequence()) {
            Some(0) => (entry, true),
            Some(_) if !entry.id.is_receive() => (
                Entry {
                    result: Ok(()),
                    ..entry
                },
                false,
            ),
            _ => return (None, true),
        };
        (
            ring.pop().and_then(|slot| owner.complete(slot, entry)),
            used_up,
        )
    }

    /// The queues whose queue pairs the device has destroyed.
    pub(super) fn destroyed(&self) -> Vec<u16> {
        let destroyed = self
            .by_queue
            .iter()
            .flatten()
            .filter(|owner| owner.destroyed.load(Ordering::Acquire));
        destroyed.map(|owner| owner.id.queue()).collect()
    }

    /// Frees a destroyed queue pair's room, and ends the requests whose entries the device purged.
    pub(super) fn remove(&mut self, queue: u16, completions: &mut VecDeque<Completion>) {
        let Some(mut owner) = self.by_queue[usize::from(queue)].take() else {
            return;
        };
        self.unreserved += owner.reserved;
        let flushed = Entry {
            id: owner.id,
            result: Err(Status::Flushed),
            received: 0,
            immediate: None,
        };
        while let Some(slot) = owner.sends.pop().or_else(|| owner.receives.pop()) {
            // These are unsignaled or silent when they succeed, so nothing says that they failed.
            let silent = matches!(slot.kind, Kind::InlineSend | Kind::Bind(_) | Kind::Marker);
            completions.extend(owner.complete(slot, flushed).filter(|_| !silent));
        }
    }
}

impl Attachment {
    #[inline]
    fn complete(&self, slot: Slot, entry: Entry) -> Option<Completion> {
        let Slot {
            mut buffer,
            tag,
            kind,
        } = slot;
        let Entry {
            result,
            received,
            immediate,
            ..
        } = entry;
        let mut fill = |length: u32| {
            if let Some(buffer) = &mut buffer {
                buffer.set_filled(if result.is_ok() { length } else { 0 });
            }
        };
        let operation = match kind {
            Kind::Receive => {
                fill(received);
                Operation::Receive
            }
            Kind::InlineSend | Kind::Marker if result.is_ok() => return None,
            Kind::Send | Kind::InlineSend => Operation::Send,
            Kind::Write | Kind::Marker => Operation::Write,
            Kind::Read { length } => {
                fill(length);
                Operation::Read
            }
            Kind::Bind(window) => {
                drop(self.windows.bind_ended(window));
                result.err().map(|_| Operation::Grant)?
            }
            Kind::Invalidate(window) => {
                buffer = self.windows.invalidate_ended(window, result.is_ok());
                Operation::Revoke
            }
        };
        Some(Completion {
            user_data: self.user_data,
            tag,
            operation,
            result,
            buffer,
            immediate,
        })
    }
}
