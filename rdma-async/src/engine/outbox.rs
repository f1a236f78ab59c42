//! Posting sends. Our own frames go before the program's messages.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rdma_core::Completion;
use rdma_core::conn::Sending;

use super::buffers::{SendBuffers, Source};
use super::channel::Ending;
use super::order::EarlierWrites;
use super::{Channel, Wakeups};
use crate::handoff::WaiterKey;
use crate::tables::dequeue;
use crate::wire::{Flow, Frame, HEADER_BYTES, Head};
use crate::{Error, Result};

// The tags of sends.
const SILENT: u64 = 0;
const COUNTED: u64 = 1;
const COUNTED_SPARE: u64 = 2;

/// A future that waits for its turn to send.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    pub(super) waiter: WaiterKey,
    /// The number of the last job that started before it.
    pub(super) last_job: u64,
    /// The writes that it had to wait for when it started.
    pub(super) follows: Option<EarlierWrites>,
}

pub(super) struct Outbox {
    /// Only the first may send.
    pub(super) senders: VecDeque<Sender>,
    /// The sender that later work gives way to, and since when.
    pub(super) head_start: Option<(WaiterKey, Instant)>,
    /// The last barrier that this side has reached.
    pub(super) barrier: u64,
    /// Set while writes keep the peer from being told of it.
    pub(super) barrier_follows: Option<EarlierWrites>,
    pub(super) control: VecDeque<Frame>,
    pub(super) owes_heartbeat: bool,
    buffers: SendBuffers,
    /// Sends whose completions are still to come.
    pub(super) in_flight: u32,
    pub(super) has_finished: bool,
    has_said_bye: bool,
    /// Whether it understands [lent messages](super::lent_messages).
    pub(super) peer_reads_messages: bool,
    pub(super) peer_takes_tags: bool,
}

impl Outbox {
    pub(super) fn new(buffers: SendBuffers) -> Self {
        Self {
            senders: VecDeque::new(),
            head_start: None,
            barrier: 0,
            barrier_follows: None,
            control: VecDeque::new(),
            owes_heartbeat: false,
            buffers,
            in_flight: 0,
            has_finished: false,
            has_said_bye: false,
            peer_reads_messages: false,
            peer_takes_tags: false,
        }
    }

    pub(super) fn wake_all(&self, wakeups: &mut Wakeups) {
        for sender in &self.senders {
            wakeups.waiters.wake(sender.waiter);
        }
    }

    pub(super) fn finish(&mut self, wakeups: &mut Wakeups) {
        self.buffers.finish(&mut wakeups.send_bytes);
        self.control.clear();
        self.wake_all(wakeups);
    }
}

impl Channel {
    #[inline]
    pub(super) fn pump_control(&mut self, wakeups: &mut Wakeups) {
        while let Some(&frame) = self.outbox.control.front()
            && self.has_credit()
            && self.post_frame(frame, wakeups)
        {
            dequeue(&mut self.outbox.control);
        }
        if self.flow.as_ref().is_some_and(Flow::is_refund_due)
            || (self.outbox.owes_heartbeat && self.has_credit())
        {
            self.post_frame(Frame::Nothing, wakeups);
        }
    }

    #[inline]
    pub(super) fn pump_senders(&mut self, wakeups: &mut Wakeups) {
        if self.closes_by.is_some() {
            self.pump_closing(wakeups);
        } else if let Some(&first) = self.outbox.senders.front()
            && (self.outbox.has_finished
                || (self.can_send() && !self.is_behind_writes(first, wakeups)))
        {
            wakeups.waiters.wake(first.waiter);
        }
    }

    #[inline]
    pub(super) fn is_behind_writes(&mut self, sender: Sender, wakeups: &mut Wakeups) -> bool {
        (sender.follows).is_some_and(|writes| self.could_overtake(writes, wakeups))
    }

    fn pump_closing(&mut self, wakeups: &mut Wakeups) {
        let senders = &self.outbox.senders;
        if let Some(first) = senders.front() {
            wakeups.waiters.wake(first.waiter);
        }
        let has_messages = senders.iter().any(|sender| sender.follows.is_some());
        if !self.outbox.has_said_bye
            && self.jobs.is_idle()
            && !self.is_sending_part()
            && self.earlier_writes(wakeups).is_none()
            && !(has_messages
                && self.gives_way_to_message(u64::MAX, self.head_start_at_close(), wakeups))
        {
            let bye = Some(Frame::Bye.encode());
            self.outbox.has_said_bye = self.flow.is_none()
                || (self.can_send() && self.post(bye, &[], None, true, wakeups));
            if self.outbox.has_said_bye && self.probes.is_some() {
                self.jobs.add_probe();
            }
        }
        self.end_if_delivered(wakeups);
    }

    /// The completion of the last send proves that the peer has all of them. On iWARP that of a probe
    /// does, which is needless once the peer has closed too.
    #[inline]
    pub(super) fn end_if_delivered(&mut self, wakeups: &mut Wakeups) {
        if self.outbox.has_said_bye
            && self.outbox.in_flight == 0
            && (self.jobs.is_idle() || self.has_closed())
        {
            self.end(Ending::Closed, Duration::ZERO, wakeups);
        }
    }

    #[inline]
    pub(super) fn sent(&mut self, completion: Completion, wakeups: &mut Wakeups) {
        self.outbox.in_flight -= u32::from(completion.tag != SILENT);
        if completion.result.is_ok() {
            self.end_if_delivered(wakeups);
        }
        let source = match completion.tag {
            COUNTED_SPARE => Source::Spare,
            _ => Source::Allocator,
        };
        if let Some(buffer) = completion.into_buffer() {
            (self.outbox.buffers).give_back(buffer, source, &mut wakeups.send_bytes);
        }
    }

    #[inline]
    pub(super) fn can_send(&self) -> bool {
        self.room() > 0 && self.has_credit() && self.outbox.control.is_empty()
    }

    #[inline]
    pub(super) fn can_begin_message(&self) -> bool {
        self.can_send() && self.flow.as_ref().is_none_or(Flow::is_window_open)
    }

    #[inline]
    pub(super) fn charge_message(&mut self, length: usize) {
        if let Some(flow) = &mut self.flow {
            flow.sent_message(length);
        }
    }

    /// The longest message that needs only one send.
    #[inline]
    pub(super) fn frame_payload(&self) -> usize {
        match &self.flow {
            Some(flow) => flow.local.buffer_size.min(flow.peer.buffer_size) as usize - HEADER_BYTES,
            None => self.hello.buffer_size as usize,
        }
    }

    /// Follows a send that found no buffer. If no completion is to bring one, it gives the shorter
    /// payload that can go all the same.
    #[cold]
    pub(super) fn spare_payload(&self) -> Option<usize> {
        let is_stuck = self.outbox.in_flight == 0 && self.flow.is_some();
        let payload = self.outbox.buffers.spare_size().filter(|_| is_stuck)? - HEADER_BYTES;
        (payload < self.frame_payload()).then_some(payload)
    }

    #[inline]
    pub(super) fn message_limit(&self) -> u64 {
        match &self.flow {
            Some(flow) => flow.peer.max_message_size,
            None => self.hello.buffer_size.into(),
        }
    }

    #[inline]
    pub(crate) fn check_length(&self, length: usize) -> Result<()> {
        match (length as u64, self.message_limit()) {
            (length, limit) if length > limit => Err(Error::TooLarge { length, limit }),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn send_whole(
        &mut self,
        bytes: &[u8],
        immediate: Option<u32>,
        wakeups: &mut Wakeups,
    ) -> bool {
        // Raw mode has no last frame whose completion could stand for the others.
        let is_raw = self.flow.is_none();
        let head = (!is_raw).then(|| Frame::Whole.encode());
        let is_sent =
            self.can_begin_message() && self.post(head, bytes, immediate, is_raw, wakeups);
        if is_sent {
            self.charge_message(bytes.len());
        }
        is_sent
    }

    pub(super) fn post_frame(&mut self, frame: Frame, wakeups: &mut Wakeups) -> bool {
        self.post(Some(frame.encode()), &[], None, false, wakeups)
    }

    /// Posts one send, for which there must be credit. Tells whether it could.
    pub(super) fn post(
        &mut self,
        mut head: Option<Head>,
        payload: &[u8],
        immediate: Option<u32>,
        is_signaled: bool,
        wakeups: &mut Wakeups,
    ) -> bool {
        let can_post = self.room() > 0 && !self.outbox.has_said_bye;
        let Some(pipe) = self.pipe.as_mut().filter(|_| can_post) else {
            return false;
        };
        if let (Some(head), Some(flow)) = (&mut head, &self.flow) {
            head.carry(flow.refund());
        }
        let parts = [head.as_ref().map_or(&[][..], Head::bytes), payload];
        let signal = is_signaled.then_some(COUNTED);
        let sent = pipe.send(parts, Sending { immediate, signal }, |length| match (self
            .outbox
            .buffers)
            .take(length, &self.allocator, &mut wakeups.send_bytes)?
        {
            (buffer, Source::Allocator) => Some((buffer, COUNTED)),
            (buffer, Source::Spare) => Some((buffer, COUNTED_SPARE)),
        });
        match sent {
            Ok(Some(tag)) => {
                self.flow.as_mut().map(Flow::send_frame);
                self.outbox.owes_heartbeat = false;
                self.outbox.in_flight += u32::from(tag != SILENT);
                return true;
            }
            Ok(None) => {}
            Err(error) => self.fail(error, wakeups),
        }
        false
    }

    #[inline]
    fn has_credit(&self) -> bool {
        self.flow.as_ref().is_none_or(Flow::has_credit)
    }
}
