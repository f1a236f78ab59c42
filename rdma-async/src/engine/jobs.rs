//! Reads, writes and atomics, from their first poll to their result.

use std::collections::VecDeque;
use std::task::Poll;

use rdma_core::{Buffer, Completion, Memory, Operation, QueuePair, RemoteRegion};
use slotmap::KeyData;

use super::posting::Listed;
use super::shares::{PostedShares, striped_writes_started};
use super::{Channel, ChannelKey, Engine, LeaseGuard, Share, Wakeups};
use crate::handoff::{Wait, WaiterKey};
use crate::tables::{Table, dequeue};
use crate::wire::Notice;
use crate::{Error, Page, Result};

slotmap::new_key_type! {
    pub(crate) struct JobKey;
}

pub(crate) enum Plan {
    Write,
    /// A buffer takes one piece at a time, from `offset` on.
    Read {
        offset: usize,
        posted: u64,
    },
    CompareAndSwap {
        expected: u64,
        new: u64,
    },
    FetchAndAdd(u64),
    /// Shares of frozen or device memory, many at a time. The pages are in bounds.
    Pages {
        pages: VecDeque<Page>,
        are_read: bool,
    },
    /// A chunk of a transfer. Its session takes its outcome.
    Listed(Box<Listed>),
}

pub(crate) struct Job {
    pub(super) plan: Plan,
    pub(super) remote: RemoteRegion,
    /// `None` while the device has it.
    pub(super) memory: Option<Memory>,
    /// Whether `memory` is a buffer that was frozen to be shared among pieces.
    pub(super) thaws: bool,
    pub(super) lease: Option<LeaseGuard>,
    pub(super) notice: Option<Notice>,
    pub(super) share: Option<Box<Share>>,
    /// A channel counts its jobs from 1.
    pub(super) number: u64,
    /// How many striped writes had started before it, or 0 once it cannot overtake them.
    pub(super) striped_before: u64,
    pub(super) in_flight: u32,
    /// The length of a request that has the whole of `memory`.
    pub(super) lone_bytes: usize,
    /// From then on it runs to its end, even if its future is dropped.
    pub(super) has_begun: bool,
    /// Whether only its probe is left to post.
    pub(super) awaits_probe: bool,
    is_queued: bool,
    is_done: bool,
    failure: Option<Error>,
    old_value: u64,
    /// `None` once its future is dropped.
    waiter: Option<WaiterKey>,
}

impl Job {
    pub(crate) fn new(
        plan: Plan,
        (remote, lease): (RemoteRegion, Option<LeaseGuard>),
        notice: Option<Notice>,
    ) -> Self {
        Self {
            plan,
            remote,
            memory: None,
            thaws: false,
            lease,
            notice,
            share: None,
            number: 0,
            striped_before: 0,
            in_flight: 0,
            lone_bytes: 0,
            // Each lane of a striped write must do its part, if any does.
            has_begun: notice.is_some_and(|notice| notice.parts > 1),
            awaits_probe: false,
            is_queued: true,
            is_done: false,
            failure: None,
            old_value: 0,
            waiter: None,
        }
    }

    pub(crate) fn striped(self, share: Share) -> Self {
        let share = Some(Box::new(share));
        Self { share, ..self }
    }

    pub(super) fn is_write(&self) -> bool {
        match &self.plan {
            Plan::Write => true,
            Plan::Pages { are_read, .. } => !are_read,
            Plan::Listed(listed) => !listed.itinerary.is_read(),
            _ => false,
        }
    }

    /// Whether its lease has expired or been recalled.
    #[inline]
    pub(super) fn has_lapsed(&self) -> bool {
        self.lease.as_ref().is_some_and(LeaseGuard::has_lapsed)
    }
}

#[derive(Default)]
pub(super) struct Jobs {
    pub(super) all: Table<JobKey, Job>,
    /// Those with something left to post, in order, among keys that are stale.
    pub(super) queue: VecDeque<JobKey>,
    /// The number of the last job, and of the last that is no read.
    pub(super) last_job: u64,
    pub(super) last_write: u64,
    pub(super) posted_shares: PostedShares,
    /// The engine's count, when the queue was last searched for such leases.
    lapsed_leases: u64,
    unfinished: usize,
    pub(super) bytes_in_flight: usize,
    pub(super) max_bytes_in_flight: usize,
    /// The most that one request moves.
    pub(super) piece: usize,
    /// Send slots that are left to frames.
    pub(super) reserve: u32,
    /// For the results of atomics and probes.
    pub(super) words: Vec<Buffer>,
}

impl Jobs {
    pub(super) fn new(max_bytes_in_flight: usize) -> Self {
        Self {
            max_bytes_in_flight,
            ..Self::default()
        }
    }

    pub(super) fn fit(&mut self, queue_pair: &QueuePair) {
        self.piece = queue_pair
            .max_message_size()
            .min(self.max_bytes_in_flight / 2)
            .max(1);
        self.reserve = queue_pair.send_room() / 8;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unfinished == 0
    }

    pub(super) fn has_requests_in_flight(&self) -> bool {
        !self.is_idle() && (self.all.keys().into_iter()).any(|key| self.all[key].in_flight > 0)
    }

    /// Queues a job that is nothing but a probe.
    pub(super) fn add_probe(&mut self) {
        let job: Job = Job {
            awaits_probe: true,
            ..Job::new(Plan::Write, Default::default(), None)
        };
        self.unfinished += 1;
        self.queue.push_back(self.all.insert(job));
    }

    /// For a chunk.
    pub(super) fn take_ended(&mut self, key: JobKey) -> Option<Result<()>> {
        let job: Job = self.all.get(key)?.is_done.then(|| self.all.remove(key))??;
        Some(job.failure.map_or(Ok(()), Err))
    }

    /// Notes that the job will post nothing more.
    pub(super) fn stop(&mut self, key: JobKey, failure: Option<Error>, wakeups: &mut Wakeups) {
        let job = &mut self.all[key];
        if std::mem::take(&mut job.is_queued)
            && let Some(share) = &job.share
        {
            self.posted_shares.push(Share::clone(share));
        }
        job.failure = job.failure.take().or(failure);
        self.settle(key, wakeups);
    }

    /// Fails the jobs whose leases have lapsed. Their owners must not wait for them to reach the
    /// head of the queue.
    pub(super) fn stop_lapsed(&mut self, wakeups: &mut Wakeups) {
        if std::mem::replace(&mut self.lapsed_leases, wakeups.lapsed_leases)
            == wakeups.lapsed_leases
        {
            return;
        }
        for key in self.queue.clone() {
            if (self.all.get(key)).is_some_and(|job| job.is_queued && job.has_lapsed()) {
                self.stop(key, Some(Error::LeaseExpired), wakeups);
            }
        }
    }

    /// The oldest job that has something to post.
    #[inline]
    pub(super) fn next(&mut self) -> Option<JobKey> {
        while let Some(&key) = self.queue.front() {
            if self.all.get(key).is_some_and(|job| job.is_queued) {
                return Some(key);
            }
            dequeue(&mut self.queue);
        }
        None
    }

    fn settle(&mut self, key: JobKey, wakeups: &mut Wakeups) {
        let job = &mut self.all[key];
        if job.is_queued || job.in_flight > 0 || job.is_done {
            return;
        }
        (job.is_done, job.lease) = (true, None);
        if let Some(share) = &job.share {
            share.note_ended();
        }
        self.unfinished -= 1;
        match job.waiter {
            Some(waiter) => wakeups.waiters.wake(waiter),
            None if matches!(job.plan, Plan::Listed(_)) => {}
            None => wakeups.waiters.discard(self.all.remove(key)),
        }
    }
}

impl Channel {
    pub(super) fn submit_listed(&mut self, listed: Listed, wakeups: &mut Wakeups) -> JobKey {
        self.submit(
            Job::new(Plan::Listed(listed.into()), Default::default(), None),
            wakeups,
        )
    }

    fn submit(&mut self, mut job: Job, wakeups: &mut Wakeups) -> JobKey {
        let refusal = self.admit_work().and_then(|()| match job.notice {
            Some(_) if self.outbox.has_finished => Err(Error::Closed),
            Some(Notice { parts: 2.., .. }) => self.check_framed("striping"),
            Some(_) if self.is_raw => self.check_immediates(),
            _ => Ok(()),
        });
        self.jobs.last_job += 1;
        (job.number, job.striped_before) = (self.jobs.last_job, striped_writes_started());
        if !matches!(
            job.plan,
            Plan::Read { .. } | Plan::Pages { are_read: true, .. }
        ) {
            self.jobs.last_write = job.number;
        }
        if let Some(share) = &job.share {
            share.note_queued();
        }
        job.cut_into(self.jobs.piece);
        self.jobs.unfinished += 1;
        let key = self.jobs.all.insert(job);
        match refusal {
            Ok(()) => self.jobs.queue.push_back(key),
            Err(error) => self.jobs.stop(key, Some(error), wakeups),
        }
        key
    }

    #[inline]
    pub(super) fn job_progressed(&mut self, completion: Completion, wakeups: &mut Wakeups) {
        let key = KeyData::from_ffi(completion.tag).into();
        let failure = completion.result.err().map(|_| self.error());
        let Some(job) = self.jobs.all.get_mut(key).filter(|job| job.in_flight > 0) else {
            return wakeups.waiters.discard(completion.memory);
        };
        job.in_flight -= 1;
        wakeups.waiters.note_traffic();
        let is_probe: bool = completion.operation == Operation::Read && job.is_write();
        self.jobs.bytes_in_flight -= match (&job.plan, &completion.memory) {
            _ if is_probe => 0,
            (Plan::Pages { .. }, Some(share)) => share.len(),
            _ => std::mem::take(&mut job.lone_bytes),
        };
        match job.plan {
            _ if is_probe => self.jobs.words.extend(completion.into_buffer()),
            // The last share must be gone before the job can thaw or drop its memory.
            Plan::Pages { .. } | Plan::Listed(_) => drop(completion),
            Plan::Write | Plan::Read { .. } => job.memory = completion.memory,
            Plan::CompareAndSwap { .. } | Plan::FetchAndAdd(_) => {
                job.old_value = completion.old_value().unwrap_or_default();
                self.jobs.words.extend(completion.into_buffer());
            }
        }
        match failure {
            Some(_) => self.jobs.stop(key, failure, wakeups),
            None => self.jobs.settle(key, wakeups),
        }
    }

    /// No more completions will come.
    pub(super) fn fail_jobs(&mut self, wakeups: &mut Wakeups) {
        for key in self.jobs.all.keys() {
            if !self.jobs.all[key].is_done {
                self.jobs.all[key].in_flight = 0;
                self.jobs.stop(key, Some(self.error()), wakeups);
            }
        }
        self.jobs.queue = VecDeque::new();
        self.jobs.words.clear();
    }
}

/// Gives an atomic's old value, and the job's memory.
pub(crate) struct Finishing {
    channel: ChannelKey,
    unsubmitted: Option<Job>,
    key: JobKey,
}

impl Finishing {
    pub(crate) fn new(channel: ChannelKey, job: Job, memory: Option<Memory>) -> Self {
        Self {
            channel,
            unsubmitted: Some(Job { memory, ..job }),
            key: JobKey::default(),
        }
    }
}

impl Wait<Engine> for Finishing {
    type Output = (Result<u64>, Option<Memory>);

    const SPINS_AT_ONCE: bool = false;

    fn begin(&mut self, engine: &mut Engine, me: WaiterKey) {
        if let Some(mut job) = self.unsubmitted.take() {
            job.waiter = Some(me);
            if job.lease.as_ref().is_some_and(|lease| lease.is_foreign) {
                engine.lanes.insert(self.channel);
            }
            self.key = engine.on(self.channel, |channel, wakeups| {
                channel.submit(job, wakeups)
            });
        }
    }

    #[inline]
    fn attempt(&mut self, engine: &mut Engine, _: WaiterKey) -> Poll<Self::Output> {
        let jobs = &mut engine.channels[self.channel].jobs.all;
        let is_done = jobs[self.key].is_done;
        let Some(job) = is_done.then(|| jobs.remove(self.key)).flatten() else {
            return Poll::Pending;
        };
        let memory = match job.memory {
            Some(Memory::Frozen(frozen)) if job.thaws => frozen.thaw().ok().map(Memory::from),
            memory => memory,
        };
        Poll::Ready((job.failure.map_or(Ok(job.old_value), Err), memory))
    }

    fn abandon(&mut self, engine: &mut Engine, _: WaiterKey) {
        engine.on(self.channel, |channel, wakeups| {
            let job = &mut channel.jobs.all[self.key];
            job.waiter = None;
            if job.is_done {
                wakeups.waiters.discard(channel.jobs.all.remove(self.key));
            } else if !job.has_begun {
                channel.jobs.stop(self.key, None, wakeups);
                let Jobs { all, queue, .. } = &mut channel.jobs;
                // Behind a stalled job, cancelled ones would pile up.
                if queue.len() > 2 * all.len() {
                    queue.retain(|&key| all.get(key).is_some());
                }
            }
        });
    }
}
