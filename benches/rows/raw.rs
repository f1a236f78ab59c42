//! The baseline: the same workloads as a C programmer would write them, straight on the verbs.
//!
//! Only set-up uses `rdma-core`. Sends are inline, batched and signaled once in a while.

#![allow(unsafe_code, reason = "the baseline calls verbs itself")]

use std::net::SocketAddr;
use std::ptr::null_mut;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rdma_kit::{Buffer, Rights, Work, sys};

use crate::BULK_WINDOW;
use crate::probe::payload::{self, LARGE_BYTES, SMALL_BYTES};
use crate::probe::{Figures, Stopwatch};
use crate::verbs::{BATCH, Queues, RECEIVE_BYTES, RECEIVES};

const SIGNAL_INTERVAL: u64 = 64;
const SEND_ID: u64 = u64::MAX;

struct Verbs {
    /// First, so that the device stops before `memory` is freed.
    queues: Queues,
    memory: Buffer,
    base: *mut u8,
    entries: [sys::ibv_wc; BATCH],
    requests: [sys::ibv_send_wr; BATCH],
    ranges: [sys::ibv_sge; BATCH],
    sent: u64,
}

impl Verbs {
    fn new(bytes: usize) -> Result<Self> {
        let queues = Queues::new()?;
        let mut memory = Buffer::allocate(queues.queue_pair.domain(), bytes)?;
        memory.set_len(bytes)?;
        let base = memory.as_mut_ptr();
        Ok(Self {
            queues,
            memory,
            base,
            entries: Default::default(),
            requests: Default::default(),
            ranges: Default::default(),
            sent: 0,
        })
    }

    fn for_messages() -> Result<Self> {
        let verbs = Self::new(RECEIVES * RECEIVE_BYTES)?;
        (0..RECEIVES as u64).try_for_each(|index| verbs.receive(index))?;
        Ok(verbs)
    }

    fn range(&self, offset: usize, length: usize) -> sys::ibv_sge {
        // SAFETY: the region lives as long as `memory`.
        let lkey = unsafe { (*self.memory.as_raw()).lkey };
        sys::ibv_sge {
            addr: self.base.wrapping_add(offset).expose_provenance() as u64,
            length: length as u32,
            lkey,
        }
    }

    /// # Safety
    /// The range must lie in `memory`, and no posted request may name it.
    unsafe fn bytes(&mut self, offset: usize, length: usize) -> &mut [u8] {
        // SAFETY: the caller vouches for the range.
        unsafe { std::slice::from_raw_parts_mut(self.base.add(offset), length) }
    }

    fn receive(&self, index: u64) -> Result<()> {
        let mut range = self.range(index as usize * RECEIVE_BYTES, SMALL_BYTES);
        let mut request = sys::ibv_recv_wr {
            wr_id: index,
            next: null_mut(),
            sg_list: &mut range,
            num_sge: 1,
        };
        // SAFETY: the range lies in `memory`, and is left alone until it completes.
        let code = unsafe {
            sys::ibv_post_recv(
                self.queues.queue_pair.as_raw(),
                &mut request,
                &mut null_mut(),
            )
        };
        ensure!(code == 0, "ibv_post_recv failed");
        Ok(())
    }

    fn send(&mut self, messages: &[[u8; SMALL_BYTES]]) -> Result<()> {
        let mut first = null_mut();
        for ((message, request), range) in messages
            .iter()
            .zip(&mut self.requests)
            .zip(&mut self.ranges)
            .rev()
        {
            self.sent += 1;
            (range.addr, range.length) = (
                message.as_ptr().expose_provenance() as u64,
                SMALL_BYTES as u32,
            );
            (
                request.wr_id,
                request.next,
                request.sg_list,
                request.num_sge,
            ) = (SEND_ID, first, range, 1);
            request.opcode = sys::IBV_WR_SEND;
            request.send_flags = sys::IBV_SEND_INLINE
                | if self.sent.is_multiple_of(SIGNAL_INTERVAL) {
                    sys::IBV_SEND_SIGNALED
                } else {
                    0
                };
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: inline bytes are copied during the call.
        let code =
            unsafe { sys::ibv_post_send(self.queues.queue_pair.as_raw(), first, &mut null_mut()) };
        ensure!(code == 0, "ibv_post_send failed");
        Ok(())
    }

    fn read(&self, index: u64, address: u64, key: u32) -> Result<()> {
        let offset = index as usize * LARGE_BYTES;
        let mut range = self.range(offset, LARGE_BYTES);
        let mut request = sys::ibv_send_wr {
            wr_id: index,
            sg_list: &mut range,
            num_sge: 1,
            opcode: sys::IBV_WR_RDMA_READ,
            send_flags: sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (address + offset as u64, key);
        // SAFETY: the range lies in `memory`, and is left alone until it completes.
        let code = unsafe {
            sys::ibv_post_send(
                self.queues.queue_pair.as_raw(),
                &mut request,
                &mut null_mut(),
            )
        };
        ensure!(code == 0, "ibv_post_send failed");
        Ok(())
    }

    /// Spins until there are completions, and puts the ids of those that are not sends in `ids`.
    fn poll<'a>(&mut self, ids: &'a mut [u64; BATCH]) -> Result<&'a [u64]> {
        loop {
            // SAFETY: `entries` has room for the batch.
            let polled = unsafe {
                sys::ibv_poll_cq(
                    self.queues.completions.as_raw(),
                    BATCH as i32,
                    self.entries.as_mut_ptr(),
                )
            };
            let mut count = 0;
            for entry in &self.entries[..usize::try_from(polled)?] {
                ensure!(
                    entry.status == sys::IBV_WC_SUCCESS,
                    "a request ended with status {}",
                    entry.status
                );
                ids[count] = entry.wr_id;
                count += usize::from(entry.wr_id != SEND_ID);
            }
            if count > 0 {
                return Ok(&ids[..count]);
            }
        }
    }

    /// Answers each message with what `answer` makes of it, until that is `None`.
    fn exchange(
        &mut self,
        mut answer: impl FnMut(&[u8]) -> Result<Option<[u8; SMALL_BYTES]>>,
    ) -> Result<()> {
        let (mut ids, mut messages) = ([0; BATCH], [[0; SMALL_BYTES]; BATCH]);
        loop {
            let received = self.poll(&mut ids)?;
            for (message, &index) in messages.iter_mut().zip(received) {
                // SAFETY: this receive has completed.
                let bytes = unsafe { self.bytes(index as usize * RECEIVE_BYTES, SMALL_BYTES) };
                let Some(next) = answer(bytes)? else {
                    return Ok(());
                };
                *message = next;
            }
            self.send(&messages[..received.len()])?;
            received.iter().try_for_each(|&index| self.receive(index))?;
        }
    }
}

pub fn serve_echoes() -> Result<()> {
    let mut verbs = Verbs::for_messages()?;
    verbs.queues.accept()?;
    verbs.exchange(|message| Ok(message.try_into().ok()))
}

pub fn measure_echoes(server: SocketAddr, in_flight: usize, time: Duration) -> Result<Figures> {
    let mut verbs = Verbs::for_messages()?;
    verbs.queues.connect(server)?;
    let window = in_flight as u64;
    let mut stopwatch = Stopwatch::for_window(in_flight, time);
    (0..window).try_for_each(|number| verbs.send(&[payload::small(number)]))?;
    let (mut oldest, mut figures) = (0, None);
    verbs.exchange(|reply| {
        payload::verify_small(reply, oldest)?;
        oldest += 1;
        figures = stopwatch.tick();
        Ok(figures
            .is_none()
            .then(|| payload::small(oldest + window - 1)))
    })?;
    figures.context("the exchange ended early")
}

pub fn serve_reads() -> Result<()> {
    let mut queues = Queues::new()?;
    queues.accept()?;
    let mut source = Buffer::allocate(queues.queue_pair.domain(), BULK_WINDOW * LARGE_BYTES)?;
    source.resize(source.capacity(), 0x5a)?;
    source
        .chunks_mut(LARGE_BYTES)
        .zip(1..)
        .for_each(|(chunk, number)| payload::stamp(chunk, number));
    let grant = queues.queue_pair.grant(source, Rights::READ)?;
    let words = [grant.remote().address, grant.remote().key.into()].map(u64::to_le_bytes);
    queues
        .queue_pair
        .post(Work::send_inline(words.as_flattened()))?;
    // Polling, as the owner of an RPC payload does, lets a software device serve reads at once.
    loop {
        queues.completions.poll()?.for_each(drop);
    }
}

pub fn measure_reads(server: SocketAddr, time: Duration) -> Result<Figures> {
    let mut verbs = Verbs::new(BULK_WINDOW * LARGE_BYTES)?;
    let mut ids = [0; BATCH];
    verbs.receive(0)?;
    verbs.queues.connect(server)?;
    verbs.poll(&mut ids)?;
    // SAFETY: the receive has completed.
    let words = unsafe { verbs.bytes(0, 16) }.as_chunks().0;
    let (address, key) = (
        u64::from_le_bytes(words[0]),
        u64::from_le_bytes(words[1]) as u32,
    );

    let mut stopwatch = Stopwatch::for_rate(time);
    (0..BULK_WINDOW as u64).try_for_each(|index| verbs.read(index, address, key))?;
    loop {
        for &index in verbs.poll(&mut ids)? {
            // SAFETY: this read has completed.
            let landed = unsafe { verbs.bytes(index as usize * LARGE_BYTES, LARGE_BYTES) };
            ensure!(
                payload::stamp_of(landed, LARGE_BYTES) == Some(index + 1),
                "read {index} brought the wrong bytes"
            );
            payload::stamp(landed, u64::MAX);
            if let Some(figures) = stopwatch.tick() {
                return Ok(figures);
            }
            verbs.read(index, address, key)?;
        }
    }
}
