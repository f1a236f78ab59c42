//! Turns queued jobs into requests, as far as send slots, credits and the byte limit allow.

use std::ops::Range;
use std::sync::Arc;

use rdma_core::conn;
use rdma_core::{Buffer, DeviceBuffer, Memory, Refused, RemoteRegion, Work};
use slotmap::Key;

use super::jobs::{Job, JobKey, Plan};
use super::order::HEAD_START;
use super::{Channel, RECHECK, Wakeups};
use crate::itinerary::{CHUNK_PIECES, Itinerary, Piece};
use crate::pool_memory::{Loan, Registration};
use crate::wire::{Frame, RegionKey};
use crate::{Error, Page, Result};

/// The pieces of a chunk that are yet to be posted.
pub(crate) struct Listed {
    pub(super) itinerary: Arc<Itinerary>,
    pub(super) pieces: Range<usize>,
    pub(super) local: Arc<Registration>,
    pub(super) keys: Arc<[RegionKey]>,
    pub(super) fill: Option<Arc<Loan>>,
}

impl Job {
    /// Makes pages of a transfer that is too long for one request.
    pub(super) fn cut_into(&mut self, piece: usize) {
        let (length, are_read) = match (&self.plan, &self.memory) {
            (_, Some(Memory::List(_))) => (0, false),
            (Plan::Write, Some(memory)) => (memory.len(), false),
            (Plan::Read { .. }, Some(Memory::Device(_))) => (self.remote.length as usize, true),
            _ => (0, false),
        };
        if length > piece {
            let pages = [Page::new(0, 0, length)].into();
            self.plan = Plan::Pages { pages, are_read };
        }
        if let Plan::Pages { .. } = self.plan {
            self.thaws = matches!(self.memory, Some(Memory::Buffer(_)));
            self.memory = self.memory.take().map(|memory| match memory {
                Memory::Buffer(buffer) => buffer.freeze().into(),
                shared => shared,
            });
        }
    }
}

impl Channel {
    #[inline]
    pub(super) fn pump_jobs(&mut self, wakeups: &mut Wakeups) {
        while let Some(key) = self.jobs.next()
            && self.room() > self.jobs.reserve
            && self.jobs.bytes_in_flight < self.jobs.max_bytes_in_flight
        {
            match self.post_job(key, wakeups) {
                Ok(false) => return,
                Ok(true) => self.jobs.stop(key, None, wakeups),
                Err(error) => {
                    // Other refusals come before the device has seen anything.
                    if let Error::Core(rdma_core::Error::Verb { .. }) = error {
                        self.fail(&error, wakeups);
                    }
                    self.jobs.stop(key, Some(error), wakeups);
                }
            }
        }
    }

    /// Tells whether all of it is posted.
    fn post_job(&mut self, key: JobKey, wakeups: &mut Wakeups) -> Result<bool> {
        if self.probes.as_ref().is_none_or(|probes| !probes.are_needed)
            || !self.jobs.all[key].is_write()
        {
            return self.post_work(key, wakeups);
        }
        if !self.jobs.all[key].awaits_probe {
            self.jobs.all[key].awaits_probe = self.post_work(key, wakeups)?;
        }
        Ok(self.jobs.all[key].awaits_probe && self.post_probe(key)?)
    }

    /// The same, short of a probe.
    fn post_work(&mut self, key: JobKey, wakeups: &mut Wakeups) -> Result<bool> {
        let (job, shares) = (&mut self.jobs.all[key], &mut self.jobs.posted_shares);
        if let Plan::Listed(_) = job.plan {
            return self.post_listed(key);
        } else if job.has_lapsed() {
            return Err(Error::LeaseExpired);
        }
        if job.notice.is_some() && self.outbox.has_finished {
            return Err(Error::Closed);
        }
        if job.striped_before > 0 && !shares.is_empty() {
            if shares.hold_back(job.striped_before, job.share.as_deref()) {
                wakeups.schedule(&mut self.pipe, conn::now() + RECHECK);
                return Ok(false);
            }
            job.striped_before = 0;
        }
        let (number, notice) = (job.number, job.notice);
        let is_paged = matches!(job.plan, Plan::Pages { .. });
        let is_unposted: bool = !is_paged && !job.has_begun;
        if is_paged && !self.post_pages(key)? {
            return Ok(false);
        }
        let Some(notice) = notice else {
            return Ok(is_paged || self.post_lone(key, None)?);
        };
        if !self.can_begin_message() || self.gives_way_to_message(number, HEAD_START, wakeups) {
            return Ok(false);
        }
        if is_unposted && !self.has_immediates() {
            self.post_lone(key, None)?;
        }
        if (!is_paged && self.has_immediates()) || self.flow.is_none() {
            self.post_lone(key, Some(notice.immediate))?;
            if let Some(flow) = &mut self.flow {
                flow.spend_credit();
            }
        } else if !self.post_frame(Frame::Notice(notice), wakeups) {
            return Ok(false);
        }
        self.charge_message(0);
        Ok(true)
    }

    /// Posts the job's one request, or the next piece of a read into a buffer.
    fn post_lone(&mut self, key: JobKey, immediate: Option<u32>) -> Result<bool> {
        let (jobs, pipe) = (&mut self.jobs, self.pipe.as_mut().ok_or(Error::Closed)?);
        let job = &mut jobs.all[key];
        let (mut remote, mut is_last) = (job.remote, true);
        let mut word = || -> Result<Buffer> {
            Ok(jobs
                .words
                .pop()
                .map_or_else(|| self.allocator.try_allocate(8), Ok)?)
        };
        let work = match &mut job.plan {
            Plan::CompareAndSwap { expected, new } => {
                Work::compare_and_swap(word()?, remote, *expected, *new)
            }
            Plan::FetchAndAdd(addend) => Work::fetch_and_add(word()?, remote, *addend),
            // In raw mode, an empty write carries the immediate of the pages before it.
            Plan::Pages { .. } => {
                remote.length = 0;
                Work::write_inline(&[], remote).signaled()
            }
            plan => match (plan, job.memory.take()) {
                (_, None) => return Ok(false),
                (Plan::Read { offset, posted }, Some(Memory::Buffer(mut buffer))) => {
                    if *posted == 0 {
                        // The offset is within the capacity.
                        buffer.set_len(*offset)?;
                    }
                    remote = conn::remote_piece(remote, *posted, jobs.piece);
                    *posted += remote.length;
                    is_last = *posted == job.remote.length;
                    Work::read_appending(buffer, remote)
                }
                (Plan::Read { .. }, Some(memory)) => Work::read(memory, remote),
                (_, Some(memory)) => Work::write(memory, remote),
            },
        };
        let work = immediate.into_iter().fold(work, Work::immediate);
        if let Err(Refused { error, returned }) =
            pipe.queue_pair.post(work.tag(key.data().as_ffi()))
        {
            job.memory = job.memory.take().or(returned);
            return Err(error.into());
        }
        (job.has_begun, job.lone_bytes) = (true, remote.length as usize);
        job.in_flight += 1;
        jobs.bytes_in_flight += job.lone_bytes;
        Ok(is_last)
    }

    /// Like [`post_pages`](Self::post_pages). The session bounds a lane's bytes.
    fn post_listed(&mut self, key: JobKey) -> Result<bool> {
        let (jobs, pipe) = (&mut self.jobs, self.pipe.as_mut().ok_or(Error::Closed)?);
        let job: &mut Job = &mut jobs.all[key];
        let Plan::Listed(listed) = &mut job.plan else {
            return Ok(true);
        };
        let (mut batch, is_read) = (pipe.queue_pair.batch(), listed.itinerary.is_read());
        let count: usize = listed
            .pieces
            .len()
            .min((batch.room() - jobs.reserve) as usize);
        let pieces: &[Piece] = &listed.itinerary.pieces[listed.pieces.start..][..count];
        let (mut pages, mut completions) = ([(0, RemoteRegion::default()); CHUNK_PIECES], 0);
        for run in pieces.chunk_by(|one, next| one.local.region == next.local.region) {
            for (
                page,
                Piece {
                    local,
                    remote,
                    length,
                },
            ) in pages.iter_mut().zip(run)
            {
                let (start, key): RegionKey = listed.keys[remote.region];
                let (address, length) = (start.wrapping_add(remote.offset), *length as u64);
                *page = (
                    local.offset as usize,
                    RemoteRegion {
                        address,
                        length,
                        key,
                    },
                );
            }
            let region: DeviceBuffer = listed
                .local
                .region(run[0].local.region, listed.fill.as_ref());
            completions +=
                batch.push_pages(&region, is_read, &pages[..run.len()], key.data().as_ffi())?;
        }
        listed.pieces.start += count;
        // A refusal here fails the connection, whose end settles the count of requests.
        job.in_flight += completions;
        batch.submit().map_err(rdma_core::Error::from)?;
        Ok(listed.pieces.is_empty())
    }

    /// Posts as many pages as fit, behind one doorbell. Tells whether none is left.
    fn post_pages(&mut self, key: JobKey) -> Result<bool> {
        let (jobs, pipe) = (&mut self.jobs, self.pipe.as_mut().ok_or(Error::Closed)?);
        let job = &mut jobs.all[key];
        let (Plan::Pages { pages, are_read }, Some(memory)) = (&mut job.plan, &job.memory) else {
            return Ok(true);
        };
        let (mut batch, mut staged) = (pipe.queue_pair.batch(), Ok(()));
        while let Some(page) = pages.front_mut()
            && batch.room() > jobs.reserve
            && jobs.bytes_in_flight < jobs.max_bytes_in_flight
        {
            let length = page.length.min(jobs.piece);
            staged = conn::piece(memory, page.source..page.source + length).and_then(|share| {
                let remote = conn::remote_piece(job.remote, page.target, length);
                let work = match are_read {
                    true => Work::read(share, remote),
                    false => Work::write(share, remote),
                };
                Ok(batch.push(work.tag(key.data().as_ffi()))?)
            });
            if staged.is_err() {
                break;
            }
            job.has_begun = true;
            job.in_flight += 1;
            jobs.bytes_in_flight += length;
            page.source += length;
            page.target += length as u64;
            page.length -= length;
            if page.length == 0 {
                pages.pop_front();
            }
        }
        // A refusal here fails the connection, whose end settles the count of requests.
        batch.submit().map_err(rdma_core::Error::from)?;
        Ok(staged.map(|()| pages.is_empty())?)
    }
}
