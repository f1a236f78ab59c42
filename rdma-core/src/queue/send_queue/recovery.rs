//! What to do when the device refuses a post.

use std::ptr;

use rdma_sys_gen as sys;

use super::{Closed, SendQueue};
use crate::queue::move_to_error;
use crate::queue::slot::{Kind, Slot};
use crate::{Memory, Operation, Refused};

pub(super) struct FailedPost {
    pub(super) code: i32,
    /// The first request that was not queued. With none, all of them were.
    pub(super) refused: *mut sys::ibv_send_wr,
}

impl SendQueue {
    #[cold]
    pub(super) fn recover(
        &mut self,
        FailedPost { code, refused }: FailedPost,
    ) -> Result<(), Refused<Vec<Memory>>> {
        let failure = self.domain.context().check("ibv_post_send", Ok(code));
        if (self.requests[..self.staged].iter()).any(|request| request.wr_id == self.last_lender) {
            // Its borrowers may be live, so every slot stays until the queue pair is gone.
            (self.staged, self.closed, self.short_limit) = (0, Some(Closed::Failed), 0);
            self.fail();
            return failure.map_err(|error| Refused {
                error,
                returned: Vec::new(),
            });
        }
        let Some((queued, returned)) = self.undo_from(refused) else {
            // Everything is queued, so everything must end through the completion queue.
            self.fail();
            return Ok(());
        };
        if queued > 0 {
            self.retire_tail();
        }
        failure.map_err(|error| Refused { error, returned })
    }

    /// Takes back the newest `staged` slots, which the device never got.
    #[cold]
    pub(super) fn discard_staged(&mut self) -> Vec<Memory> {
        // SAFETY: no completion names these slots, and the consumer pops none past a named one
        // while the reservation lasts.
        let slots: Vec<Slot> = (0..std::mem::take(&mut self.staged))
            .map(|_| unsafe { self.slots.ring.retract() })
            .collect();
        // A signal may have been among them, so the next request has one. Nor is it known any more
        // what the requests before them were.
        (self.unsignaled, self.unsignaled_are_awaited) = (self.signal_interval, true);
        slots
            .into_iter()
            .rev()
            .filter_map(|slot| slot.memory?.out_of_sink())
            .collect()
    }

    /// Moves the queue pair to the error state, which flushes what is queued.
    pub(super) fn fail(&self) {
        // SAFETY: the queue pair is live.
        if let Err(error) = unsafe { move_to_error(self.domain.context(), self.raw) } {
            crate::report!(error, %error, "memory stays queued until its queue pair is dropped");
        }
    }

    /// Undoes `refused` and what follows it, and tells how many requests came before.
    fn undo_from(&mut self, refused: *mut sys::ibv_send_wr) -> Option<(usize, Vec<Memory>)> {
        let staged = std::mem::take(&mut self.staged);
        let queued = self.requests[..staged]
            .iter()
            .position(|request| ptr::eq(request, refused))?;
        self.staged = staged - queued;
        Some((queued, self.discard_staged()))
    }

    /// The request that would have been signaled was refused, so an empty write takes its place.
    /// Datagram queues have no such request, so they fail.
    fn retire_tail(&mut self) {
        // SAFETY: the queue pair is live.
        if unsafe { (*self.raw.as_ptr()).qp_type } == sys::IBV_QPT_UD {
            return self.fail();
        }
        let marker = sys::ibv_send_wr {
            opcode: sys::IBV_WR_RDMA_WRITE,
            ..Default::default()
        };
        let Ok(staged) = self.stage_alone(
            &marker,
            Slot::new(Kind::Silent(Operation::Write, 0), None, 0),
        ) else {
            return;
        };
        // SAFETY: the marker names no memory.
        if let Err(failure) = unsafe { self.post_list(staged) } {
            self.undo_from(failure.refused);
            self.fail();
        }
    }
}
