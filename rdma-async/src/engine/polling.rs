//! Takes what the device reports to the channels.

use rdma_core::conn::Consumer;
use rdma_core::{Buffer, Completion, Device, Memory, Operation};
use slotmap::{KeyData, SlotMap};

use super::{Channel, ChannelKey, Engine, Wakeups};

struct Sorter<'a> {
    channels: &'a mut SlotMap<ChannelKey, Box<Channel>>,
    active: &'a mut Vec<ChannelKey>,
    wakeups: &'a mut Wakeups,
}

impl Engine {
    #[inline]
    pub(super) fn poll_completions(&mut self) -> bool {
        let polled = self.queues.poll_in_place(&mut Sorter {
            channels: &mut self.channels,
            active: &mut self.active,
            wakeups: &mut self.wakeups,
        });
        let worked = polled.unwrap_or_else(|error| self.fail(&error));
        if worked {
            self.queues.replenish();
            self.active.retain(|&key| {
                self.channels.get_mut(key).is_some_and(|channel| {
                    channel.pump(&mut self.wakeups);
                    channel.tell_session(&mut self.wakeups);
                    channel.is_active = channel.is_short_of_slots();
                    channel.is_active
                })
            });
        }
        worked
    }
}

impl Engine {
    /// Follows an error, and finds whose it was.
    #[cold]
    pub(super) fn failed_device(&mut self) -> Option<Device> {
        self.wakeups.poller.failed_device().or_else(|| {
            self.queues.failed_device(&mut Sorter {
                channels: &mut self.channels,
                active: &mut self.active,
                wakeups: &mut self.wakeups,
            })
        })
    }
}

impl Sorter<'_> {
    /// The channel is pumped after the poll.
    #[inline]
    fn activate(&mut self, key: u64) -> Option<(&mut Channel, &mut Wakeups)> {
        let key = KeyData::from_ffi(key).into();
        let channel = self.channels.get_mut(key)?;
        if !std::mem::replace(&mut channel.is_active, true) {
            self.active.push(key);
        }
        Some((channel, self.wakeups))
    }
}

impl Consumer for Sorter<'_> {
    #[inline]
    fn message(&mut self, key: u64, bytes: &[u8], _: bool) {
        if let Some((channel, wakeups)) = self.activate(key) {
            channel.received_in_place(bytes, wakeups);
        }
    }

    #[inline]
    fn completion(&mut self, completion: Completion, is_shared: bool) -> Option<Buffer> {
        let Some((channel, wakeups)) = self.activate(completion.user_data) else {
            match (completion.operation, completion.memory) {
                (Operation::Receive | Operation::PeerWrite, Some(Memory::Buffer(buffer))) => {
                    return is_shared.then_some(buffer);
                }
                (_, memory) => self.wakeups.waiters.discard(memory),
            }
            return None;
        };
        let buffer = channel.complete(completion, wakeups)?;
        if is_shared {
            return Some(buffer);
        }
        channel.repost(buffer, wakeups);
        None
    }
}
