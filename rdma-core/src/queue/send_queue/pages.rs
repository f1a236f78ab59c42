//! The short way for many reads or writes on one region.
//!
//! A send queue finishes in order. So only the last request holds the memory and has a completion, and
//! those before it *borrow* that hold.

use rdma_sys_gen as sys;

use super::SendQueue;
use crate::error::invalid;
use crate::queue::slot::{Kind, Slot};
use crate::queue::transport::Rc;
use crate::queue::work::Work;
use crate::{DeviceBuffer, Operation, RemoteRegion, Result};

impl SendQueue {
    /// Gives how many completions carry `tag`. After an error nothing is staged, not even earlier work.
    pub(in crate::queue) fn stage_pages(
        &mut self,
        memory: &DeviceBuffer,
        is_read: bool,
        pages: &[(usize, RemoteRegion)],
        tag: u64,
    ) -> Result<u32> {
        // On iWARP every request needs a completion, and every read a region, of its own.
        let length: usize = if self.domain.device().limits().is_iwarp {
            1
        } else {
            usize::MAX
        };
        let mut runs = pages.chunks(length);
        let staged = runs.try_fold(0, |count, run| {
            self.stage_run(memory, is_read, run, tag)
                .map(|()| count + 1)
        });
        staged.inspect_err(|_| drop(self.discard_staged()))
    }

    fn stage_run(
        &mut self,
        memory: &DeviceBuffer,
        is_read: bool,
        run: &[(usize, RemoteRegion)],
        tag: u64,
    ) -> Result<()> {
        let [borrowers @ .., (offset, remote)] = run else {
            return Ok(());
        };
        let most: u64 = self.limits.max_message_size.into();
        let fits = |(offset, remote): &(usize, RemoteRegion)| {
            (1..=most).contains(&remote.length)
                && memory.len().checked_sub(*offset) >= Some(remote.length as usize)
        };
        self.check_room()?;
        let share: DeviceBuffer = (run.len() <= self.room() as usize && run.iter().all(fits))
            .then(|| memory.slice(*offset..offset + remote.length as usize))
            .flatten()
            .ok_or_else(|| {
                invalid!("the pages do not fit in the memory, a message or the queue")
            })?;
        let (opcode, operation, last): (sys::ibv_wr_opcode, Operation, Work<'_, Rc>) = match is_read
        {
            true => (
                sys::IBV_WR_RDMA_READ,
                Operation::Read,
                Work::read(share, *remote),
            ),
            false => (
                sys::IBV_WR_RDMA_WRITE,
                Operation::Write,
                Work::write(share, *remote),
            ),
        };
        let range_of = |(offset, remote): &(usize, RemoteRegion)| sys::ibv_sge {
            addr: memory.address() + *offset as u64,
            length: remote.length as u32,
            lkey: memory.local_key(),
        };
        for page in borrowers {
            // SAFETY: there is room, and so a request with at least one range. The range is within
            // `memory`, which the last request checks and holds. If that is not staged, the caller
            // discards these, and if it is refused by the device, `recover` keeps it.
            unsafe {
                let request: *mut sys::ibv_send_wr = self.link_next();
                (*request).sg_list.write(range_of(page));
                ((*request).opcode, (*request).num_sge, (*request).send_flags) = (opcode, 1, 0);
                ((*request).wr.rdma.remote_addr, (*request).wr.rdma.rkey) =
                    (page.1.address, page.1.key);
                self.push(Slot::new(Kind::Silent(operation, 0), None, 0));
            }
        }
        let (header, _, share, _) = last.tag(tag).into_parts();
        // SAFETY: it has no inline bytes.
        unsafe { self.stage(header, &[], share, None) }?;
        if !borrowers.is_empty() {
            self.last_lender = self.requests[self.staged - 1].wr_id;
            #[cfg(feature = "checking")]
            if let Some(checker) = self.domain.checker() {
                let permit =
                    checker.permit_request(&Vec::from_iter(run.iter().map(range_of)), is_read);
                // SAFETY: a slot has just been staged.
                unsafe { self.slots.ring.newest() }.permit = Some(permit);
            }
        }
        Ok(())
    }
}
