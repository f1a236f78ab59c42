//! Registered memory for large payloads, handed out so that no transfer can starve.
//!
//! The pools may be emptied by transfers that wait on the peer, or by payloads that the
//! application keeps. So each role may always have one transfer in flight, in a buffer registered
//! for it alone. No role's transfer waits for another of the same role, so each keeps moving.

use std::cell::Cell;
use std::rc::Rc;

use rdma_core::{Buffer, Error, ProtectionDomain, Result};
use rdma_mempool::Pool;

use super::Settings;
use crate::Payload;

pub(super) const MAX_MESSAGE_BUFFERS: usize = 1 << 20;

/// What a large payload needs a buffer for.
#[derive(Clone, Copy)]
pub(super) enum Role {
    OutgoingRequest,
    IncomingRequest,
    OutgoingReply,
    IncomingReply,
}

/// Adds to a counter for as long as it lives.
pub(super) struct Charge {
    counter: Rc<Cell<usize>>,
    amount: usize,
}

impl Charge {
    fn new(counter: &Rc<Cell<usize>>, amount: usize) -> Self {
        counter.set(counter.get() + amount);
        Self {
            counter: counter.clone(),
            amount,
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.counter.set(self.counter.get() - self.amount);
    }
}

/// Stands for one transfer in flight in a buffer of ours.
pub(super) struct Loan {
    _in_flight: Charge,
    pooled: bool,
}

impl Loan {
    /// A buffer outside the pools is not handed on, so that pinned memory stays bounded.
    pub(super) fn deliver(self, buffer: Buffer) -> Payload {
        if self.pooled {
            buffer.into()
        } else {
            buffer[..].into()
        }
    }
}

pub(super) struct BulkMemory {
    domain: ProtectionDomain,
    /// By rising buffer size.
    pools: Vec<Pool>,
    in_flight: [Rc<Cell<usize>>; 4],
    admitted_bytes: Rc<Cell<usize>>,
    max_admitted_bytes: usize,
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
            in_flight: Default::default(),
            admitted_bytes: Rc::default(),
            max_admitted_bytes: settings.request_memory,
        })
    }

    /// An empty buffer for `length` bytes, or `None` until another transfer of the role has ended.
    pub(super) fn lend(&self, role: Role, length: usize) -> Option<Result<(Buffer, Loan)>> {
        let in_flight = &self.in_flight[role as usize];
        let mut fitting = self
            .pools
            .iter()
            .filter(|pool| pool.buffer_size() >= length);
        let (buffer, pooled) = match fitting.find_map(|pool| pool.try_take().ok()) {
            Some(buffer) => (Ok(buffer), true),
            None if in_flight.get() == 0 => (Buffer::allocate(&self.domain, length), false),
            None => return None,
        };
        Some(buffer.map(|buffer| {
            (
                buffer,
                Loan {
                    _in_flight: Charge::new(in_flight, 1),
                    pooled,
                },
            )
        }))
    }

    /// Takes `payload` as a registered buffer, copying it only if it is not one. With `None` the
    /// payload is left for another try.
    pub(super) fn stage(
        &self,
        role: Role,
        payload: &mut Payload,
    ) -> Option<Result<(Buffer, Option<Loan>)>> {
        if payload.is_registered_in(&self.domain) {
            return std::mem::take(payload)
                .into_buffer()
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

    /// Counts a large request against the server's budget, or gives `None` until there is room.
    pub(super) fn admit(&self, length: usize) -> Option<Charge> {
        let admitted = self.admitted_bytes.get();
        (admitted == 0 || admitted.saturating_add(length) <= self.max_admitted_bytes)
            .then(|| Charge::new(&self.admitted_bytes, length))
    }
}

pub(super) fn pool_error(error: rdma_mempool::Error) -> Error {
    match error {
        rdma_mempool::Error::Core(error) => error,
        other => Error::io("take a message buffer", other),
    }
}
