//! Registered memory for large payloads, handed out so that no transfer can starve.
//!
//! The pools may be emptied by transfers that wait on the peer, or by payloads that the
//! application keeps. So each role may always have one transfer in flight, in a buffer registered
//! for it alone. No role's transfer waits for another of the same role, so each keeps moving.
//!
//! At the locked-memory limit, every role waits for the server's reads and writes, which the device
//! ends alone. Only a caller waits for grants too, or two peers could wait for each other.

use std::cell::Cell;
use std::rc::Rc;

use rdma_core::{Buffer, Error, ProtectionDomain, Result};
use rdma_mempool::Pool;

use super::Settings;
use crate::Payload;
use crate::protocol::{Charge, Depth, Loan, MAX_DEPTH};

/// What a large payload needs a buffer for.
#[derive(Clone, Copy)]
pub(super) enum Role {
    IncomingRequest,
    OutgoingReply,
    IncomingReply,
    /// It may wait for the server's handlers, and so for deeper calls.
    OutgoingRequest(Depth),
}

impl Role {
    const COUNT: usize = Self::OutgoingRequest(MAX_DEPTH).index() + 1;

    const fn index(self) -> usize {
        match self {
            Self::IncomingRequest => 0,
            Self::OutgoingReply => 1,
            Self::IncomingReply => 2,
            Self::OutgoingRequest(depth) => 3 + depth as usize,
        }
    }
}

/// Whether `error` could pass once other memory is unlocked.
pub(super) fn is_crowded_out(error: &Error) -> bool {
    matches!(error, Error::LockedMemory { requested, limit, .. } if requested <= limit)
}

/// A buffer outside the pools is not handed on, so that pinned memory stays bounded.
pub(super) fn deliver(buffer: Buffer, loan: Option<Loan>) -> Payload {
    if loan.is_none_or(|loan| loan.pooled) {
        buffer.into()
    } else {
        buffer[..].into()
    }
}

pub(super) struct BulkMemory {
    domain: ProtectionDomain,
    /// By rising buffer size.
    pools: Vec<Pool>,
    /// For each role, the transfers in flight in the pools' buffers, and outside them.
    pooled: [Rc<Cell<usize>>; Role::COUNT],
    unpooled: [Rc<Cell<usize>>; Role::COUNT],
    /// The grants of all sessions.
    pub(super) grants: Rc<Cell<usize>>,
}

impl BulkMemory {
    pub(super) fn new(domain: &ProtectionDomain, settings: &Settings) -> Result<Self> {
        let pools = settings
            .bulk_buffers
            .iter()
            .map(|&(size, count)| Pool::new(domain, size, count).map_err(pool_error));
        let mut pools = pools.collect::<Result<Vec<_>>>()?;
        pools.sort_by_key(Pool::buffer_size);
        Ok(Self {
            domain: domain.clone(),
            pools,
            pooled: std::array::from_fn(|_| Rc::default()),
            unpooled: std::array::from_fn(|_| Rc::default()),
            grants: Rc::default(),
        })
    }

    /// An empty buffer for `length` bytes, or `None` until another transfer has ended.
    pub(super) fn lend(&self, role: Role, length: usize) -> Option<Result<(Buffer, Loan)>> {
        let loan = |pooled| {
            let in_flight = if pooled { &self.pooled } else { &self.unpooled };
            Loan {
                _in_flight: Charge::new(&in_flight[role.index()], 1),
                pooled,
            }
        };
        let fitting = &self.pools[self
            .pools
            .partition_point(|pool| pool.buffer_size() < length)..];
        if let Some(buffer) = fitting.iter().find_map(|pool| pool.try_take().ok()) {
            return Some(Ok((buffer, loan(true))));
        }
        // What fits no pool gains nothing by waiting for pooled transfers, which may never pause.
        let awaits_pool = !fitting.is_empty() && self.pooled[role.index()].get() > 0;
        if awaits_pool || self.unpooled[role.index()].get() > 0 {
            return None;
        }
        match Buffer::allocate(&self.domain, length) {
            Err(error) if is_crowded_out(&error) && self.will_unlock_memory() => None,
            allocated => Some(allocated.map(|buffer| (buffer, loan(false)))),
        }
    }

    /// Whether a read or write of ours is in flight in memory that is registered for it alone.
    pub(super) fn will_unlock_memory(&self) -> bool {
        [Role::IncomingRequest, Role::OutgoingReply]
            .into_iter()
            .any(|role| self.unpooled[role.index()].get() > 0)
    }

    /// Takes `payload` as a registered buffer, copying it only if it is not one. Unless that
    /// succeeds, the payload is left for another try.
    pub(super) fn stage(
        &self,
        role: Role,
        payload: &mut Payload,
    ) -> Option<Result<(Buffer, Option<Loan>)>> {
        if payload.is_registered_in(&self.domain) {
            return std::mem::take(payload)
                .into_buffer()
                .ok()
                .map(|buffer| Ok((buffer, None)));
        }
        Some(
            self.lend(role, payload.len())?
                .and_then(|(mut buffer, loan)| {
                    buffer.extend_from_slice(&std::mem::take(payload))?;
                    Ok((buffer, Some(loan)))
                }),
        )
    }
}

pub(super) fn pool_error(error: rdma_mempool::Error) -> Error {
    match error {
        rdma_mempool::Error::Core(error) => error,
        other => Error::io("take a message buffer", other),
    }
}
