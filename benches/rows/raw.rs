//! The baseline: the same workloads as a C programmer would write them, straight on the verbs.
//!
//! Only set-up uses `rdma-core`. Sends are inline, batched and signaled once in a while.

#![allow(unsafe_code, reason = "the baseline calls verbs itself")]

use std::net::SocketAddr;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rdma_kit::{
    Buffer, CompletionQueue, Device, Dialer, Listener, ProtectionDomain, QueuePair, Rights, Work,
    sys,
};

use crate::measure::{
    LARGE_BYTES, PATIENCE, Rate, SMALL_BYTES, Stopwatch, Workload, small_payload, stamp, stamp_of,
};

const RECEIVES: usize = 128;
const SEND_DEPTH: u32 = 256;
const SIGNAL_INTERVAL: u64 = 64;
const BATCH: usize = 16;
/// Each receive has a cache line of its own.
const STRIDE: usize = 64;
const SEND_ID: u64 = u64::MAX;

struct Verbs {
    /// First, so that the device stops before `memory` is freed.
    queue_pair: QueuePair,
    completions: CompletionQueue,
    memory: Buffer,
    base: *mut u8,
    entries: [sys::ibv_wc; BATCH],
    requests: [sys::ibv_send_wr; BATCH],
    ranges: [sys::ibv_sge; BATCH],
    sent: u64,
}

impl Verbs {
    fn new(bytes: usize) -> Result<Self> {
        let domain = ProtectionDomain::new(&Device::open_default()?)?;
        let mut completions = CompletionQueue::new(domain.device(), SEND_DEPTH + RECEIVES as u32)?;
        let queue_pair = QueuePair::builder()
            .send_depth(SEND_DEPTH)
            .receive_depth(RECEIVES as u32)
            .build(&domain, &mut completions)?;
        let mut memory = Buffer::allocate(&domain, bytes)?;
        memory.set_len(bytes)?;
        let base = memory.as_mut_ptr();
        Ok(Self {
            queue_pair,
            completions,
            memory,
            base,
            entries: Default::default(),
            requests: Default::default(),
            ranges: Default::default(),
            sent: 0,
        })
    }

    fn for_messages() -> Result<Self> {
        let verbs = Self::new(RECEIVES * STRIDE)?;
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
        let mut range = self.range(index as usize * STRIDE, SMALL_BYTES);
        let mut request = sys::ibv_recv_wr {
            wr_id: index,
            next: null_mut(),
            sg_list: &mut range,
            num_sge: 1,
        };
        // SAFETY: the range lies in `memory`, and is left alone until it completes.
        let code =
            unsafe { sys::ibv_post_recv(self.queue_pair.as_raw(), &mut request, &mut null_mut()) };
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
        let code = unsafe { sys::ibv_post_send(self.queue_pair.as_raw(), first, &mut null_mut()) };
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
        let code =
            unsafe { sys::ibv_post_send(self.queue_pair.as_raw(), &mut request, &mut null_mut()) };
        ensure!(code == 0, "ibv_post_send failed");
        Ok(())
    }

    /// Spins until there are completions, and puts the ids of those that are not sends in `ids`.
    fn poll<'a>(&mut self, ids: &'a mut [u64; BATCH]) -> Result<&'a [u64]> {
        let mut since = None;
        for spins in 1u64.. {
            // SAFETY: `entries` has room for the batch.
            let polled = unsafe {
                sys::ibv_poll_cq(
                    self.completions.as_raw(),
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
            if spins % 0x1_0000 == 0 && since.get_or_insert_with(Instant::now).elapsed() > PATIENCE
            {
                break;
            }
        }
        anyhow::bail!("the peer stopped answering")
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
                let bytes = unsafe { self.bytes(index as usize * STRIDE, SMALL_BYTES) };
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

/// It runs until the first process ends it.
pub fn serve(workload: Workload, announce: fn(SocketAddr)) -> Result<()> {
    let mut listener = Listener::bind("127.0.0.1:0")?;
    announce(listener.local_address());
    let mut verbs = Verbs::for_messages()?;
    let mut link = listener
        .accept(PATIENCE)?
        .accept(&mut verbs.queue_pair, b"")?;
    link.wait_until_ready(PATIENCE)?;
    if workload != Workload::Bulk {
        // The client leaves with messages in flight, and reports any earlier failure itself.
        let _client_left = verbs.exchange(|message| Ok(message.try_into().ok()));
        return Ok(());
    }
    let mut source = Buffer::allocate(
        verbs.queue_pair.domain(),
        workload.in_flight() * LARGE_BYTES,
    )?;
    source.resize(source.capacity(), 0x5a)?;
    source
        .chunks_mut(LARGE_BYTES)
        .zip(1..)
        .for_each(|(chunk, number)| stamp(chunk, number));
    let grant = verbs.queue_pair.grant(source, Rights::READ)?;
    let words = [grant.remote().address, grant.remote().key.into()].map(u64::to_le_bytes);
    verbs
        .queue_pair
        .post(Work::send_inline(words.as_flattened()))?;
    // Polling, as the owner of an RPC payload does, lets a software device serve reads at once.
    loop {
        verbs.completions.poll()?.for_each(drop);
    }
}

pub fn measure(workload: Workload, server: SocketAddr, time: Duration) -> Result<Rate> {
    let dialer = Dialer::new(server, b"", PATIENCE)?;
    if workload == Workload::Bulk {
        return measure_reads(dialer, workload, time);
    }
    let mut verbs = Verbs::for_messages()?;
    let _link = dialer.connect(&mut verbs.queue_pair)?;
    let window = workload.in_flight() as u64;
    let mut stopwatch = Stopwatch::new(workload, time);
    (0..window).try_for_each(|number| verbs.send(&[small_payload(number)]))?;
    let (mut oldest, mut rate) = (0, None);
    verbs.exchange(|reply| {
        ensure!(
            reply == small_payload(oldest),
            "message {oldest} came back wrong"
        );
        oldest += 1;
        rate = stopwatch.tick();
        Ok(rate.is_none().then(|| small_payload(oldest + window - 1)))
    })?;
    rate.ok_or_else(|| anyhow::anyhow!("the exchange ended early"))
}

fn measure_reads(dialer: Dialer, workload: Workload, time: Duration) -> Result<Rate> {
    let mut verbs = Verbs::new(workload.in_flight() * LARGE_BYTES)?;
    let mut ids = [0; BATCH];
    verbs.receive(0)?;
    let _link = dialer.connect(&mut verbs.queue_pair)?;
    verbs.poll(&mut ids)?;
    // SAFETY: the receive has completed.
    let words = unsafe { verbs.bytes(0, 16) }.as_chunks().0;
    let (address, key) = (
        u64::from_le_bytes(words[0]),
        u64::from_le_bytes(words[1]) as u32,
    );

    let mut stopwatch = Stopwatch::new(workload, time);
    (0..workload.in_flight() as u64).try_for_each(|index| verbs.read(index, address, key))?;
    loop {
        for &index in verbs.poll(&mut ids)? {
            // SAFETY: this read has completed.
            let landed = unsafe { verbs.bytes(index as usize * LARGE_BYTES, LARGE_BYTES) };
            ensure!(
                stamp_of(landed) == Some(index + 1),
                "read {index} brought the wrong bytes"
            );
            stamp(landed, 0);
            if let Some(rate) = stopwatch.tick() {
                return Ok(rate);
            }
            verbs.read(index, address, key)?;
        }
    }
}
