//! Registered memory for large payloads.
//!
//! A payload gets one buffer, which the application may keep, only if that can be spared. Otherwise
//! it moves through a few pieces. A piece waits for no handler, so neither memory that the
//! application keeps nor a chain of calls can stop a transfer.

use std::alloc::Layout;
use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use rdma_core::{Buffer, Error, ProtectionDomain, Result, conn, ledger};
use rdma_mempool::Allocator;

use crate::payload::PAGE;
use crate::protocol::{Charge, Halt};

/// Tried in turn. The last comes from a reserve, which nothing else can take.
const PIECE_SIZES: [usize; 3] = [256 << 10, 64 << 10, SMALLEST_PIECE];
pub(super) const SMALLEST_PIECE: usize = 16 << 10;
/// The bytes of pieces that one session has in flight in each role.
const SESSION_PIECES: usize = 1 << 20;
/// The most that all of an endpoint's pieces take, and that whole buffers leave of the limit.
const MAX_FOR_PIECES: usize = 64 << 20;
/// Grants of whole payloads may hold the last pages. They usually end soon, but could be waiting
/// for the very call that waits for them.
const SHORTAGE_PATIENCE: Duration = Duration::from_secs(3);
const HOLDER: &str = "RPC payloads";

/// How many there are of [`BulkMemory`] in the process.
static COUNT: AtomicUsize = AtomicUsize::new(0);
/// How many pieces the whole process has in flight in each role.
static LOANS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// A caller's pieces wait for the server's, so each role has a reserve of its own.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Caller,
    Server,
}

/// Where the user wants large payloads to live.
#[derive(Clone, Debug)]
pub(crate) enum BulkSource {
    Default,
    Budget(usize),
    Allocator(Allocator),
}

pub(super) struct BulkMemory {
    pub(super) allocator: Allocator,
    /// Whether the user chose the budget, so that nothing larger is taken.
    pub(super) is_strict: bool,
    pieces: Allocator,
    reserves: [OnceCell<Allocator>; 2],
    /// The bytes of the pieces in flight in each role.
    lent: [Rc<Cell<usize>>; 2],
    waits_for_others: Cell<bool>,
    /// The first refusal since a piece was last made.
    short_since: Cell<Option<Instant>>,
}

/// What one session has in flight in one role. It is bounded, or a peer that has frozen could hold
/// all of the endpoint's memory.
#[derive(Clone, Default)]
pub(super) struct Share {
    pieces: Rc<Cell<usize>>,
    /// Short payloads and long ones are counted apart, so that neither holds up the other.
    payloads: [Rc<Cell<usize>>; 2],
}

/// Stands for a piece in flight.
pub(super) struct Loan {
    _counted: [Charge; 2],
    role: Role,
}

impl BulkMemory {
    pub(super) fn new(domain: &ProtectionDomain, source: &BulkSource) -> Result<Self> {
        let own = |budget: Option<usize>| -> Result<Allocator> {
            let builder = Allocator::builder(domain);
            let builder = budget
                .into_iter()
                .fold(builder, |it, bytes| it.budget(bytes));
            Ok(builder.build().map_err(pool_error)?.held_by(HOLDER))
        };
        let allocator = match source {
            BulkSource::Default => own(None)?,
            BulkSource::Budget(bytes) => own(Some(*bytes))?,
            BulkSource::Allocator(allocator) if allocator.domain() == domain => allocator.clone(),
            BulkSource::Allocator(_) => {
                return Err(Error::InvalidInput(
                    "the allocator is not of the endpoint's domain".into(),
                ));
            }
        };
        let for_pieces = (ledger::limit() / 8 * 3).clamp(PIECE_SIZES[0], MAX_FOR_PIECES);
        let pieces = own(Some(for_pieces))?;
        COUNT.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            allocator,
            is_strict: !matches!(source, BulkSource::Default),
            pieces,
            reserves: Default::default(),
            lent: Default::default(),
            waits_for_others: Cell::new(false),
            short_since: Cell::new(None),
        })
    }

    pub(super) fn domain(&self) -> &ProtectionDomain {
        self.allocator.domain()
    }

    /// Refuses a payload above a budget that the user chose.
    pub(super) fn check(&self, requested: usize) -> Result<(), String> {
        let budget = self.allocator.budget();
        if self.is_strict && requested > budget {
            return Err(rdma_mempool::Error::TooLarge { requested, budget }.to_string());
        }
        Ok(())
    }

    /// Lets a payload begin to arrive. A session has two long ones under way at least, so that one
    /// can move while the other is set up.
    pub(super) fn enter(&self, share: &Share, length: usize) -> Option<Charge> {
        let unit = (self.allocator.budget() / 8).max(1);
        let is_long = length > unit / 8;
        let held = &share.payloads[usize::from(is_long)];
        (held.get() < unit << u8::from(is_long)).then(|| Charge::new(held, length.min(unit)))
    }

    /// An empty, page-aligned buffer for `length` bytes, if one can be spared.
    pub(super) fn whole(&self, role: Role, length: usize) -> Option<Buffer> {
        // Holding a longer one would leave no room for the next payload of its size.
        if !self.is_strict && length > self.allocator.budget() / 2 {
            return None;
        }
        let _is_tried_again = self.reserve(role);
        let layout = Layout::from_size_align(length, PAGE).ok()?;
        let headroom = if self.is_strict { 0 } else { headroom() };
        self.allocator.try_allocate_leaving(layout, headroom).ok()
    }

    /// Tries `attempt` with each size of piece, until it gives something and that thing's length.
    pub(super) fn in_pieces<T>(
        &self,
        (role, share): (Role, &Share),
        mut attempt: impl FnMut(usize) -> Result<(T, usize)>,
    ) -> Result<(T, Loan), Halt> {
        let (own, lent) = (&share.pieces, &self.lent[role as usize]);
        let loans: &AtomicUsize = &LOANS[role as usize];
        let (mut halt, had_loans) = (Halt::Wait, loans.load(Ordering::Relaxed) > 0);
        for size in PIECE_SIZES
            .into_iter()
            .filter(|_| own.get() < SESSION_PIECES)
        {
            match attempt(size) {
                Ok((made, length)) => {
                    let _counted = [own, lent].map(|counter| Charge::new(counter, length));
                    loans.fetch_add(1, Ordering::Relaxed);
                    self.short_since.set(None);
                    return Ok((made, Loan { _counted, role }));
                }
                Err(_) if own.get() > 0 => break,
                Err(_) if lent.get() > 0 || size > SMALLEST_PIECE => {}
                Err(error)
                    if ledger::is_crowded_out(&error)
                        && (had_loans || self.is_shortage_young()) =>
                {
                    self.waits_for_others.set(true)
                }
                Err(error) => halt = Halt::Failed(error.to_string()),
            }
        }
        Err(halt)
    }

    fn is_shortage_young(&self) -> bool {
        let since: Instant = self.short_since.get().unwrap_or_else(conn::now);
        self.short_since.set(Some(since));
        conn::now() < since + SHORTAGE_PATIENCE
    }

    /// Whether a piece has had to wait for another endpoint's since this was last asked. Their end
    /// wakes nobody here.
    pub(super) fn take_wait_for_others(&self) -> bool {
        self.waits_for_others.take()
    }

    /// An empty buffer for a piece of that `size`, of which `length` bytes are needed.
    pub(super) fn piece(&self, role: Role, size: usize, length: usize) -> Result<Buffer> {
        let reserve = self.reserve(role);
        let taken = match size {
            SMALLEST_PIECE => reserve?.try_allocate(size),
            _ => {
                (self.pieces).try_allocate_leaving(length.next_power_of_two(), left_by_piece(size))
            }
        };
        taken.map_err(pool_error)
    }

    /// Whether a read or write of ours is in flight in memory that can be unlocked afterwards.
    pub(super) fn will_unlock_memory(&self) -> bool {
        self.lent[Role::Server as usize].get() > 0
    }

    /// It is registered when the role first needs memory, and stays so.
    fn reserve(&self, role: Role) -> Result<&Allocator> {
        let reserve = &self.reserves[role as usize];
        if let Some(reserve) = reserve.get() {
            return Ok(reserve);
        }
        let memory = MmapMut::map_anon(2 * SMALLEST_PIECE)
            .map_err(|error| Error::io("map a buffer", error))?;
        let built = ledger::on_behalf_of(HOLDER, || {
            Allocator::builder(self.domain()).build_in(memory)
        });
        built
            .map_err(pool_error)
            .map(|built| reserve.get_or_init(|| built))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        LOANS[self.role as usize].fetch_sub(1, Ordering::Relaxed);
    }
}

impl Drop for BulkMemory {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What a piece above the smallest leaves of the limit. Every endpoint of the process must still be able
/// to register a reserve, and to grant it.
fn left_by_piece(size: usize) -> usize {
    (2 * size).max(headroom().min(COUNT.load(Ordering::Relaxed) * 4 * SMALLEST_PIECE))
}

/// Whether `bytes` more can be locked, and leave what a piece of that `size` must.
pub(super) fn leaves_room_for_pieces(bytes: usize, size: usize) -> bool {
    let fits = || (ledger::available() >= bytes + left_by_piece(size)).then_some(());
    ledger::with_reclaim(|()| true, || fits().ok_or(())).is_ok()
}

/// What memory that may wait for a handler leaves of the limit, for pieces and messages.
pub(super) fn headroom() -> usize {
    (ledger::limit() / 4).min(MAX_FOR_PIECES)
}

pub(super) fn pool_error(error: rdma_mempool::Error) -> Error {
    match error {
        rdma_mempool::Error::Core(error) => error,
        other => Error::io("take a buffer", other),
    }
}
