//! Chooses the memory that a caller grants: all of a payload where that is cheap, or else pieces.

use std::ops::Range;

use rdma_core::conn::Pipe;
use rdma_core::{Buffer, Memory, Refused, RemoteRegion, Result, ledger};

use super::bulk_memory::{BulkMemory, Role, SMALLEST_PIECE, headroom, leaves_room_for_pieces};
use super::grants::Grants;
use super::undivided::Undivided;
use crate::Payload;
use crate::payload::Run;
use crate::protocol::{Charge, Exposure, Granter, Halt, InFlight, Side, Wanted};

/// A longer request is copied piece by piece, while the server reads.
const MAX_STAGED: usize = 1 << 20;
/// The longest piece that is granted where it lies, through a window.
const MAX_IN_PLACE: usize = 64 << 20;

/// One session's, for one visit.
pub(super) struct Granting<'a> {
    pub(super) grants: &'a mut Grants,
    pub(super) pipe: &'a mut Pipe,
    pub(super) bulk: &'a BulkMemory,
    pub(super) undivided: &'a Undivided,
}

impl Granter for Granting<'_> {
    fn whole(&mut self, wanted: &mut Wanted) -> Result<Option<RemoteRegion>, Halt> {
        if !wanted.may_divide {
            return self.all_or_nothing(wanted).map(Some);
        }
        let (domain, can_grant) = (self.bulk.domain(), self.can_spare(wanted.length));
        match &mut wanted.memory {
            Some(payload) if payload.is_registered_in(domain) => {
                let memory = can_grant.then(|| payload.take_registered(domain)).flatten();
                let granted = memory.map(|memory| self.open(wanted.exposure, memory));
                Ok(granted.transpose().unwrap_or_else(|refused| {
                    wanted.memory = Some(Payload::from_registered(refused.returned));
                    None
                }))
            }
            Some(payload) if payload.has_registered_part(domain) => Ok(None),
            _ => self.in_own_buffer(wanted, can_grant),
        }
    }

    fn source(
        &mut self,
        exposure: Exposure,
        payload: &Payload,
        range: Range<usize>,
    ) -> Result<RemoteRegion, Halt> {
        let bulk = self.bulk;
        if self.pipe.has_windows()
            && let Run::InPlace(part) =
                payload.first_run(range.clone(), MAX_IN_PLACE, bulk.domain())
            && let Ok(region) = self.open(exposure, part.into())
        {
            return Ok(region);
        }
        self.piece(exposure, |size| {
            Ok(
                match payload.first_run(range.clone(), size, bulk.domain()) {
                    Run::InPlace(part) => (part.len(), part.into()),
                    Run::Copied(length) => {
                        let buffer = bulk.piece(Role::Caller, size, length)?;
                        (
                            length,
                            payload.copy_into(buffer, range.start, length)?.into(),
                        )
                    }
                },
            )
        })
    }

    fn sink(&mut self, exposure: Exposure, most: usize) -> Result<RemoteRegion, Halt> {
        let bulk = self.bulk;
        self.piece(exposure, |size| {
            let length = most.min(size);
            let buffer = bulk.piece(Role::Caller, size, length)?;
            Ok((length, zeroed(buffer, length)?))
        })
    }

    fn buffer(
        &mut self,
        exposure: Exposure,
        buffer: Buffer,
        used: usize,
    ) -> Result<RemoteRegion, Option<Buffer>> {
        // Registering a long buffer again for each short range would cost more than copying.
        let is_cheap = self.pipe.has_windows() || buffer.len() / 2 <= used;
        if !(is_cheap && self.can_spare(buffer.len())) {
            return Err(Some(buffer));
        }
        (self.open(exposure, buffer.into())).map_err(|refused| refused.returned.into_buffer())
    }
}

impl Granting<'_> {
    fn open(
        &mut self,
        exposure: Exposure,
        memory: Memory,
    ) -> Result<RemoteRegion, Refused<Memory>> {
        let granted = self.grants.open(self.pipe, exposure, memory)?;
        Ok(granted.remote)
    }

    /// Whether a grant of `length` bytes would leave enough of the locked-memory limit.
    fn can_spare(&self, length: usize) -> bool {
        // Beside a registration, asking the kernel costs little.
        let available = || ledger::read_limit().saturating_sub(ledger::locked());
        self.pipe.has_windows() || available() >= length.saturating_add(headroom())
    }

    /// Grants a buffer of the endpoint's, with a copy of a request or with room for a reply.
    fn in_own_buffer(
        &mut self,
        wanted: &Wanted,
        can_grant: bool,
    ) -> Result<Option<RemoteRegion>, Halt> {
        let (bulk, length, staged) = (self.bulk, wanted.length, &self.grants.staged);
        bulk.check(length).map_err(Halt::Failed)?;
        let counted = match &wanted.memory {
            _ if !can_grant => return Ok(None),
            None => bulk.enter(&self.grants.share, length).ok_or(Halt::Wait)?,
            // A request may wait for its handler, so one session's take only a part of the budget.
            Some(_) if length > MAX_STAGED => return Ok(None),
            Some(_) if staged.get() >= bulk.allocator.budget() / 4 => return Ok(None),
            Some(_) => Charge::new(staged, length),
        };
        let filled = (bulk.whole(Role::Caller, length)).map(|buffer| fill(buffer, wanted));
        let Some(Ok(memory)) = filled else {
            return Ok(None);
        };
        let granted = self.grants.open(self.pipe, wanted.exposure, memory).ok();
        Ok(granted.map(|granted| {
            granted.in_flight = Some(InFlight {
                _counted: counted,
                can_be_kept: true,
            });
            granted.remote
        }))
    }

    /// `make` gives the length and the memory of a piece of at most that size.
    fn piece(
        &mut self,
        exposure: Exposure,
        mut make: impl FnMut(usize) -> Result<(usize, Memory)>,
    ) -> Result<RemoteRegion, Halt> {
        let (share, has_windows) = (self.grants.share.clone(), self.pipe.has_windows());
        let device = self.bulk.domain().device();
        let (region, loan) = self.bulk.in_pieces((Role::Caller, &share), |size| {
            // Its grant locks it again, which must leave room for others' smallest pieces.
            if !has_windows && size > SMALLEST_PIECE && !leaves_room_for_pieces(size, size) {
                return Err(ledger::refusal(device, size));
            }
            let (length, memory) = make(size)?;
            let region = self.open(exposure, memory);
            Ok((region.map_err(|refused| refused.error)?, length))
        })?;
        self.grants.keep_with(exposure, loan);
        Ok(region)
    }

    /// For a server that takes no pieces.
    fn all_or_nothing(&mut self, wanted: &mut Wanted) -> Result<RemoteRegion, Halt> {
        let (bulk, undivided) = (self.bulk, self.undivided);
        let kind = (wanted.exposure.side == Side::Source).then_some(wanted.depth);
        let own = (wanted.memory.as_mut()).and_then(|it| it.take_registered(bulk.domain()));
        let memory = match own {
            Some(memory) => Ok(memory),
            None => (undivided
                .lend(bulk, kind, wanted.length)
                .ok_or(Halt::Wait)?)
            .and_then(|(buffer, in_flight)| {
                wanted.in_flight = Some(in_flight);
                fill(buffer, wanted)
            }),
        };
        let error = match memory.map(|memory| self.grants.open(self.pipe, wanted.exposure, memory))
        {
            Ok(Ok(granted)) => {
                granted.in_flight = wanted.in_flight.take();
                granted.counted = Some(undivided.count_grant(kind));
                return Ok(granted.remote);
            }
            Ok(Err(Refused { error, returned })) => {
                wanted.memory = Some(Payload::from_registered(returned));
                error
            }
            Err(error) => error,
        };
        // A grant may lock memory, or hold a buffer that does.
        let will_pass = undivided.will_end_a_grant(wanted.depth) || bulk.will_unlock_memory();
        Err(match ledger::is_crowded_out(&error) && will_pass {
            true => Halt::Wait,
            false => Halt::Failed(error.to_string()),
        })
    }
}

fn fill(buffer: Buffer, wanted: &Wanted) -> Result<Memory> {
    match &wanted.memory {
        Some(request) => Ok(request.copy_into(buffer, 0, wanted.length)?.into()),
        None => zeroed(buffer, wanted.length),
    }
}

/// Otherwise a server that writes nothing could pass off another call's bytes as its reply.
fn zeroed(mut buffer: Buffer, length: usize) -> Result<Memory> {
    buffer.resize(length, 0).map(|()| buffer.into())
}
