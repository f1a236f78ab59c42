//! One paged read or write over several connections.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Poll;

use rdma_core::{Memory, Rights};

use crate::engine::{Channel, OfferTerms, RemoteLease, Share};
use crate::page::share_out;
use crate::transfers::{paged_job, read_on};
use crate::wire::{Notice, Scope};
use crate::{Connection, Error, Failed, Message, Offer, Operand, Page, RemoteMemory, Result, join};

/// How many writes may have landed on some lanes and not on all.
const MAX_INCOMPLETE: usize = 1 << 16;

/// Tells the writes of all of this process's stripes apart.
static WRITES: AtomicU64 = AtomicU64::new(0);

/// Connections to one peer, on one device or several, that share the pages of each write. Clones
/// share them. The peer makes its own `Stripes` of their other ends, in any order.
#[derive(Clone, Debug)]
pub struct Stripes(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    lanes: Vec<Connection>,
    /// By group: how many notices have come, and their bytes.
    incomplete: Mutex<HashMap<u64, (u32, u64)>>,
    /// The lanes take turns to be asked first.
    first_lane: AtomicUsize,
}

impl Stripes {
    /// Bundles one or more connections.
    ///
    /// # Errors
    /// Invalid input if there is none, or one is raw.
    pub fn new(lanes: impl IntoIterator<Item = Connection>) -> Result<Self> {
        let lanes = Vec::from_iter(lanes);
        if lanes.is_empty() {
            return Err(Error::invalid("stripes need at least one connection"));
        }
        lanes
            .iter()
            .try_for_each(|lane| lane.with(|channel, _| channel.check_framed("stripes")))?;
        Ok(Self(Arc::new(Inner {
            lanes,
            incomplete: Mutex::default(),
            first_lane: AtomicUsize::new(0),
        })))
    }

    /// The connections, in the order given.
    pub fn lanes(&self) -> &[Connection] {
        &self.0.lanes
    }

    /// Lends memory to all lanes, which must share a protection domain on this side. The
    /// peer takes it with [`next_offer`](Self::next_offer).
    ///
    /// Its key works on every connection of that domain. Across devices, register the memory on each
    /// as a device buffer, and make an [offer](Connection::offer) on each lane instead.
    ///
    /// # Errors
    /// Those of [`Connection::offer`], or the lanes' domains differ. The memory comes back with the error.
    pub async fn offer<M: Operand>(
        &self,
        memory: M,
        rights: Rights,
    ) -> Result<Offer<M>, Failed<M>> {
        self.lend(memory, rights, None).await
    }

    /// Like [`offer`](Self::offer), with a number for [`RemoteMemory::tag`].
    ///
    /// # Errors
    /// The same, and those of [`Connection::offer_tagged`].
    pub async fn offer_tagged<M: Operand>(
        &self,
        memory: M,
        rights: Rights,
        tag: u64,
    ) -> Result<Offer<M>, Failed<M>> {
        self.lend(memory, rights, Some(tag)).await
    }

    async fn lend<M: Operand>(
        &self,
        memory: M,
        rights: Rights,
        tag: Option<u64>,
    ) -> Result<Offer<M>, Failed<M>> {
        let first = &self.lanes()[0];
        if self
            .lanes()
            .iter()
            .any(|lane| lane.domain() != first.domain())
        {
            return Err(Failed {
                error: Error::invalid(
                    "the lanes are in different protection domains; make an offer on each",
                ),
                memory: Some(memory),
            });
        }
        first
            .lend(
                memory,
                rights,
                OfferTerms {
                    tag,
                    ..OfferTerms::new(Scope::Domain)
                },
            )
            .await
    }

    /// Takes an offer from any lane. One that the peer's stripes have made works on every lane.
    /// Dropping the future loses none.
    ///
    /// # Errors
    /// The error of the first lane that ends.
    pub async fn next_offer(&self) -> Result<RemoteMemory> {
        let take = async |lane: &Connection| {
            let lease: RemoteLease = lane.until(Channel::poll_offer).await?;
            Ok(Some(lane.hold_for(self.lanes(), lease)))
        };
        self.first_of(take).await?.ok_or(Error::Closed)
    }

    /// Like [`Connection::write_pages`], with the bytes shared evenly among the lanes. The peer's
    /// [`receive`](Self::receive) gives one notice when all have landed.
    ///
    /// `sources` and `targets` each have one entry for all lanes, or one for each lane, which are
    /// then views of the same bytes. Once polled it runs to its end, even if the future is dropped.
    ///
    /// What starts later on any lane waits until it has landed on all. A later striped write waits
    /// only where it writes the same bytes through another lane.
    ///
    /// # Errors
    /// Those of [`Connection::write_pages`], for the first lane that fails. The peer then gets no
    /// notice, though other lanes may have written their pages. The sources stay the caller's.
    pub async fn write_pages<M: Operand + Clone>(
        &self,
        sources: &[M],
        targets: &[RemoteMemory],
        pages: impl IntoIterator<Item = Page>,
        immediate: u32,
    ) -> Result<()> {
        let lanes = self.lanes();
        if [sources.len(), targets.len()]
            .iter()
            .any(|&count| count != 1 && count != lanes.len())
        {
            return Err(Error::invalid(format_args!(
                "{0} lanes take 1 or {0} sources, and 1 or {0} targets",
                lanes.len()
            )));
        }
        let notice = Notice {
            parts: lanes.len() as u32,
            group: WRITES.fetch_add(1, Ordering::Relaxed),
            ..Notice::lone(immediate, 0)
        };
        let mut writes = Vec::new();
        let runs = share_out(pages.into_iter().collect(), lanes.len());
        // The views are of the same bytes, so the addresses of one stand for all.
        let addresses = |page: &Page| {
            let start = targets[0].region().address.saturating_add(page.target);
            start..start.saturating_add(page.length as u64)
        };
        let shares = runs.iter().map(|run| run.iter().map(addresses).collect());
        let shares = Share::of_each(shares.collect());
        for (index, (pages, share)) in runs.into_iter().zip(shares).enumerate() {
            let (lane, source): (_, Memory) =
                (&lanes[index], sources[index % sources.len()].clone().into());
            let through = if targets.len() == 1 {
                lanes
            } else {
                &lanes[index..=index]
            };
            let job = paged_job(
                through,
                &source,
                &targets[index % targets.len()],
                pages,
                Some(notice),
            )?;
            writes.push(lane.run(Ok(job.striped(share)), Some(source)));
        }
        join::all(writes)
            .await
            .into_iter()
            .try_for_each(|(result, _)| result.map(drop))
    }

    /// Like [`Connection::read_pages`], with the bytes shared evenly among the lanes. They must share a
    /// protection domain, and `source` must be an offer of the peer's stripes.
    ///
    /// # Errors
    /// Those of [`Connection::read_pages`], for the first lane that fails.
    pub async fn read_pages<M: Operand>(
        &self,
        target: M,
        source: &RemoteMemory,
        pages: impl IntoIterator<Item = Page>,
    ) -> Result<M, Failed<M>> {
        read_on(self.lanes(), target, source, pages.into_iter().collect()).await
    }

    /// Takes the next message from any lane, or the notice of a write that has landed on all. Gives
    /// `None` once every lane has finished. Dropping the future loses nothing.
    ///
    /// # Errors
    /// The error of the first lane that fails, or invalid input if the peer stripes over other lanes.
    pub async fn receive(&self) -> Result<Option<Message>> {
        loop {
            let message = self.first_of(Connection::receive).await?;
            match message.as_ref().and_then(|message| message.notice) {
                Some(part) if part.parts > 1 => {
                    if let Some(whole) = self.gather(part)? {
                        return Ok(Some(Message::notice(whole)));
                    }
                }
                _ => return Ok(message),
            }
        }
    }

    fn gather(&self, part: Notice) -> Result<Option<Notice>> {
        let mut incomplete = self
            .0
            .incomplete
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if part.parts as usize != self.lanes().len() || incomplete.len() > MAX_INCOMPLETE {
            return Err(Error::invalid(
                "the peer stripes its writes over other lanes than these",
            ));
        }
        let (count, bytes) = incomplete.remove(&part.group).unwrap_or_default();
        let (count, bytes) = (count + 1, bytes.saturating_add(part.bytes));
        if count < part.parts {
            incomplete.insert(part.group, (count, bytes));
        }
        Ok((count == part.parts).then(|| Notice::lone(part.immediate, bytes)))
    }

    /// The first value or error of any lane, or `None` if all give that.
    async fn first_of<'a, T, F: Future<Output = Result<Option<T>>>>(
        &'a self,
        ask: impl Fn(&'a Connection) -> F,
    ) -> Result<Option<T>> {
        let mut asked = Vec::from_iter(self.lanes().iter().map(|lane| Box::pin(ask(lane))));
        asked.rotate_left(self.0.first_lane.fetch_add(1, Ordering::Relaxed) % self.lanes().len());
        poll_fn(|context| {
            let mut index = 0;
            while let Some(future) = asked.get_mut(index) {
                match future.as_mut().poll(context) {
                    Poll::Pending => index += 1,
                    Poll::Ready(Ok(None)) => drop(asked.remove(index)),
                    outcome => return outcome,
                }
            }
            if asked.is_empty() {
                Poll::Ready(Ok(None))
            } else {
                Poll::Pending
            }
        })
        .await
    }
}
