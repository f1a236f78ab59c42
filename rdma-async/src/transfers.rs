//! One-sided operations.

use std::collections::VecDeque;
use std::ops::Range;
use std::slice;

use rdma_core::{Buffer, DeviceBuffer, Memory, Rights};

use crate::engine::{Finishing, Job, Plan};
use crate::operand::give_back;
use crate::wire::Notice;
use crate::{Connection, Error, Failed, Operand, Page, RemoteMemory, Result, handoff, join, page};

/// Each takes its memory when it is first polled, and any number can wait: they reach the device in
/// that order as it has room, and long ones in pieces. One whose future is dropped is withdrawn if
/// it has not begun, and otherwise runs to its end. Its memory is freed only after that.
///
/// No later write, notice or message overtakes a write. A write may overtake an earlier read, atomic
/// or message that has not been awaited.
impl Connection {
    /// Reads all of `source` into `memory`, replacing a buffer's contents.
    ///
    /// # Errors
    /// Those of [`write`](Self::write). The memory may hold part of the source.
    pub async fn read<M: Operand>(&self, memory: M, source: &RemoteMemory) -> Result<M, Failed<M>> {
        let memory = memory.into();
        let job = self.read_job(&memory, 0, source);
        give_back(self.run(job, Some(memory)).await)
    }

    /// Reads all of `source` into `buffer` at `offset`, and keeps the rest of its contents. Its
    /// length grows if the source reaches beyond it.
    ///
    /// # Errors
    /// Those of [`read`](Self::read). An offset beyond the length is refused as invalid input.
    pub async fn read_part(
        &self,
        buffer: Buffer,
        offset: usize,
        source: &RemoteMemory,
    ) -> Result<Buffer, Failed<Buffer>> {
        let (length, memory) = (buffer.len(), buffer.into());
        let job = match offset <= length {
            true => self.read_job(&memory, offset, source),
            false => Err(Error::invalid(format_args!(
                "offset {offset} is beyond the buffer's {length} bytes"
            ))),
        };
        let (mut result, mut memory) = self.run(job, Some(memory)).await;
        if let Some(Memory::Buffer(buffer)) = &mut memory {
            let restored = buffer.set_len(buffer.len().max(length));
            result = result.and_then(|done| Ok(restored.map(|()| done)?));
        }
        give_back((result, memory))
    }

    /// Writes the memory's bytes to the start of `target`.
    ///
    /// # Errors
    /// A wrong range, right or domain is refused as invalid input, and a lease that is over with
    /// [`Error::LeaseExpired`]; the connection lives on. Any other error has ended it. [`Failed::memory`]
    /// has the memory, unless the device would not let go of it.
    pub async fn write<M: Operand>(
        &self,
        memory: M,
        target: &RemoteMemory,
    ) -> Result<M, Failed<M>> {
        give_back(self.write_whole(memory.into(), target, None).await)
    }

    /// Like [`write`](Self::write), for the bytes of `range` alone. All of the memory comes back.
    ///
    /// # Errors
    /// Those of [`write`](Self::write). A range beyond the memory's length is refused as invalid input.
    pub async fn write_part<M: Operand>(
        &self,
        memory: M,
        range: Range<usize>,
        target: &RemoteMemory,
    ) -> Result<M, Failed<M>> {
        let (memory, page) = (memory.into(), Page::new(range.start, 0, range.len()));
        let job = match range.start <= range.end {
            true => paged_job(slice::from_ref(self), &memory, target, [page].into(), None),
            false => Err(Error::invalid(format_args!(
                "the range {range:?} is reversed"
            ))),
        };
        give_back(self.run(job, Some(memory)).await)
    }

    /// Like [`write`](Self::write), and the peer then [receives](Self::receive) a notice with
    /// `immediate`. Like a message, that waits while the peer has too much unread, and so do the
    /// operations behind it.
    ///
    /// # Errors
    /// Those of [`write`](Self::write), and [`Error::Closed`] after [`finish`](Self::finish).
    pub async fn write_with_immediate<M: Operand>(
        &self,
        memory: M,
        target: &RemoteMemory,
        immediate: u32,
    ) -> Result<M, Failed<M>> {
        give_back(
            self.write_whole(memory.into(), target, Some(immediate))
                .await,
        )
    }

    /// Writes any number of scattered pages, many behind each doorbell. When all have landed, the
    /// peer [receives](Self::receive) one notice with `immediate` and their total length.
    ///
    /// In raw mode the notice is an empty write with the immediate.
    ///
    /// # Errors
    /// Those of [`write_with_immediate`](Self::write_with_immediate). If any page is out of bounds, none is
    /// written.
    pub async fn write_pages<M: Operand>(
        &self,
        source: M,
        target: &RemoteMemory,
        pages: impl IntoIterator<Item = Page>,
        immediate: u32,
    ) -> Result<M, Failed<M>> {
        let (source, notice) = (source.into(), Notice::lone(immediate, 0));
        let job = paged_job(
            slice::from_ref(self),
            &source,
            target,
            pages.into_iter().collect(),
            Some(notice),
        );
        give_back(self.run(job, Some(source)).await)
    }

    /// Reads any number of scattered pages of `source` into a [`Buffer`] or a
    /// [`DeviceBuffer`], many behind each doorbell. Neighbours are merged. The targets lie within the
    /// memory's present length, and its other bytes are kept.
    ///
    /// # Errors
    /// Those of [`read`](Self::read). If a page is out of bounds or two targets overlap, none is read.
    pub async fn read_pages<M: Operand>(
        &self,
        target: M,
        source: &RemoteMemory,
        pages: impl IntoIterator<Item = Page>,
    ) -> Result<M, Failed<M>> {
        read_on(
            slice::from_ref(self),
            target,
            source,
            pages.into_iter().collect(),
        )
        .await
    }

    /// Sets the aligned word at the start of `target` to `new` if it is `expected`, and gives what it was.
    ///
    /// # Errors
    /// Those of [`write`](Self::write), or the word is not aligned, or the device has no atomics.
    pub async fn compare_and_swap(
        &self,
        target: &RemoteMemory,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        self.atomic(Plan::CompareAndSwap { expected, new }, target)
            .await
    }

    /// Adds to the aligned word at the start of `target`, wrapping, and gives what it was.
    ///
    /// # Errors
    /// Those of [`compare_and_swap`](Self::compare_and_swap).
    pub async fn fetch_and_add(&self, target: &RemoteMemory, addend: u64) -> Result<u64> {
        self.atomic(Plan::FetchAndAdd(addend), target).await
    }

    pub(crate) async fn run(
        &self,
        job: Result<Job>,
        memory: Option<Memory>,
    ) -> (Result<u64>, Option<Memory>) {
        match job {
            Ok(job) => handoff::wait(self.shared(), Finishing::new(self.key(), job, memory)).await,
            Err(error) => (Err(error), memory),
        }
    }

    /// Only a buffer can have an `offset`, which is within its length.
    fn read_job(&self, memory: &Memory, offset: usize, source: &RemoteMemory) -> Result<Job> {
        let room = match memory {
            Memory::Buffer(buffer) => (buffer.capacity() - offset) as u64,
            Memory::Device(buffer) => buffer.len() as u64,
            _ => u64::MAX,
        };
        let length = source.len();
        if length > room {
            return Err(Error::invalid(format_args!(
                "{length} bytes do not fit in memory of {room}"
            )));
        }
        let access = source.access(slice::from_ref(self), Rights::READ, length)?;
        Ok(Job::new(Plan::Read { offset, posted: 0 }, access, None))
    }

    async fn write_whole(
        &self,
        memory: Memory,
        target: &RemoteMemory,
        immediate: Option<u32>,
    ) -> (Result<u64>, Option<Memory>) {
        let length = memory.len() as u64;
        let notice = immediate.map(|immediate| Notice::lone(immediate, length));
        let access = target.access(slice::from_ref(self), Rights::WRITE, length);
        self.run(
            access.map(|access| Job::new(Plan::Write, access, notice)),
            Some(memory),
        )
        .await
    }

    async fn atomic(&self, plan: Plan, target: &RemoteMemory) -> Result<u64> {
        let access = target.access(slice::from_ref(self), Rights::ATOMIC, 8);
        self.run(access.map(|access| Job::new(plan, access, None)), None)
            .await
            .0
    }
}

/// Checks the pages, for a job on one of `lanes`.
pub(crate) fn paged_job(
    lanes: &[Connection],
    source: &Memory,
    target: &RemoteMemory,
    pages: VecDeque<Page>,
    mut notice: Option<Notice>,
) -> Result<Job> {
    for page in &pages {
        page.check([source.len() as u64, target.len()])?;
        if let Some(notice) = &mut notice {
            notice.bytes = notice.bytes.saturating_add(page.length as u64);
        }
    }
    let access = target.access(lanes, Rights::WRITE, target.len())?;
    let mut pages: Vec<Page> = pages.into();
    pages.dedup_by(|next, last| last.absorb(next));
    let plan = Plan::Pages {
        pages: pages.into(),
        are_read: false,
    };
    Ok(Job::new(plan, access, notice))
}

/// Shares a paged read among `lanes`.
pub(crate) async fn read_on<M: Operand>(
    lanes: &[Connection],
    target: M,
    source: &RemoteMemory,
    pages: Vec<Page>,
) -> Result<M, Failed<M>> {
    let (shares, was_buffer): (DeviceBuffer, bool) = match target.into() {
        Memory::Device(buffer) => (buffer, false),
        Memory::Buffer(buffer) => match DeviceBuffer::from_buffer(lanes[0].domain(), buffer) {
            Ok(shares) => (shares, true),
            Err(refused) => {
                return give_back::<M, ()>((
                    Err(refused.error.into()),
                    Some(refused.returned.into()),
                ));
            }
        },
        other => {
            let error: Error = Error::invalid("pages are read into a `Buffer` or a `DeviceBuffer`");
            return give_back::<M, ()>((Err(error), Some(other)));
        }
    };
    let read = async {
        if lanes.iter().any(|lane| lane.domain() != shares.domain()) {
            return Err(Error::invalid(
                "the memory belongs to another protection domain",
            ));
        }
        let pages: Vec<Page> = page::tidy(pages, [source.len(), shares.len() as u64])?;
        let mut reads = Vec::new();
        for (lane, mut pages) in lanes.iter().zip(page::share_out(pages, lanes.len())) {
            // A job's pages go from local to remote.
            for page in &mut pages {
                *page = Page::new(page.target as usize, page.source as u64, page.length);
            }
            let access = source.access(lanes, Rights::READ, source.len())?;
            let job: Job = Job::new(
                Plan::Pages {
                    pages,
                    are_read: true,
                },
                access,
                None,
            );
            reads.push(lane.run(Ok(job), Some(shares.clone().into())));
        }
        (join::all(reads).await.into_iter()).try_for_each(|(result, _)| result.map(drop))
    };
    let result: Result<()> = read.await;
    give_back(match was_buffer {
        true => (result, shares.into_buffer().map(Memory::from)),
        false => (result, Some(shares.into())),
    })
}
