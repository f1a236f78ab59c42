//! The device's queue pair: creating it, and keeping alive what it may touch until it is destroyed.

#![allow(unsafe_code, reason = "calls verbs")]

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rdma_sys_gen as sys;

use super::raw_completion_queue::RawCompletionQueue;
use super::windows::Windows;
use super::work_queues::Reservation;
use crate::device::{Context, as_context};
use crate::ledger::{self, Charge};
use crate::{Attributes, Error, ProtectionDomain, QueuePairBuilder, QueueState, Result};

pub(super) struct RawQueuePair {
    raw: NonNull<sys::ibv_qp>,
    pub(super) capacity: sys::ibv_qp_cap,
    /// `None` only during `Drop`.
    parents: Option<Parents>,
    /// Ended once the device can no longer touch their memory.
    pub(super) reservations: Vec<Reservation>,
    pub(super) windows: Arc<Windows>,
    pub(super) domain: ProtectionDomain,
    charge: Option<Charge>,
    /// Whether iWARP's request to connect it is unanswered.
    pub(super) is_dialing: bool,
}

/// What must outlive the device's queue pair.
pub(super) struct Parents {
    pub(super) sends: Arc<RawCompletionQueue>,
    pub(super) receives: Arc<RawCompletionQueue>,
    pub(super) settings: QueuePairBuilder,
}

// SAFETY: verbs may be called on a queue pair from any thread.
unsafe impl Send for RawQueuePair {}
// SAFETY: as above; providers lock what they share.
unsafe impl Sync for RawQueuePair {}

impl RawQueuePair {
    /// The parents must be of the domain's context.
    pub(super) fn create(
        domain: &ProtectionDomain,
        transport: sys::ibv_qp_type,
        parents: Parents,
    ) -> Result<Self> {
        let (context, settings) = (domain.context(), &parents.settings);
        let takes_inline: bool = context.limits().takes_inline;
        let mut max_inline_data: u32 = if takes_inline { settings.max_inline } else { 0 };
        loop {
            let mut attributes = sys::ibv_qp_init_attr {
                qp_context: as_context(settings.user_data),
                send_cq: parents.sends.as_raw(),
                recv_cq: parents.receives.as_raw(),
                srq: settings
                    .shared_receives
                    .as_ref()
                    .map_or(ptr::null_mut(), |shared| shared.as_raw()),
                qp_type: transport,
                cap: sys::ibv_qp_cap {
                    max_send_wr: settings.send_depth,
                    max_recv_wr: settings.own_receive_depth(),
                    max_send_sge: settings.max_segments,
                    max_recv_sge: settings.max_segments,
                    max_inline_data,
                },
                sq_sig_all: 0,
            };
            let bytes = sys::queue_memory::queue_pair(&attributes.cap);
            let create = || {
                // SAFETY: the domain and the parents are live, and of one context.
                let created =
                    unsafe { (context.verbs()).ibv_create_qp(domain.as_raw(), &mut attributes) };
                context.created("ibv_create_qp", created)
            };
            match ledger::pin_queue(domain.device(), bytes, create) {
                Err(error @ Error::LockedMemory { .. }) => return Err(error),
                // No attribute gives the inline limit, so ask for less until the device agrees.
                Err(_) if max_inline_data > 0 => max_inline_data = max_inline_data / 4 * 3,
                Err(error) => return Err(error),
                Ok((raw, charge)) => {
                    attributes.cap.max_inline_data *= u32::from(takes_inline);
                    // SAFETY: `Drop` detaches the windows first.
                    let windows = Arc::new(unsafe { Windows::new(domain, raw) });
                    return Ok(Self {
                        raw,
                        capacity: attributes.cap,
                        parents: Some(parents),
                        reservations: Vec::new(),
                        windows,
                        domain: domain.clone(),
                        charge,
                        is_dialing: false,
                    });
                }
            }
        }
    }

    pub(super) fn as_non_null(&self) -> NonNull<sys::ibv_qp> {
        self.raw
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: the queue pair is live, and its number never changes.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    pub(super) fn reports_to(
        &self,
        sends: &Arc<RawCompletionQueue>,
        receives: &Arc<RawCompletionQueue>,
    ) -> bool {
        self.parents.as_ref().is_some_and(|parents| {
            Arc::ptr_eq(&parents.sends, sends) && Arc::ptr_eq(&parents.receives, receives)
        })
    }

    /// The caller must not reset it this way, because that loses completions.
    pub(super) fn modify(&self, attributes: &Attributes) -> Result<()> {
        // SAFETY: the queue pair is live.
        unsafe { modify(self.domain.context(), self.raw, attributes) }
    }

    pub(super) fn query(&self) -> Result<sys::ibv_qp_attr> {
        let context = self.domain.context();
        let every_attribute = Attributes::default()
            .fields()
            .iter()
            .map(|(_, bit, _)| bit)
            .sum::<u32>();
        let (mut attributes, mut creation) = Default::default();
        // SAFETY: the queue pair is live.
        let queried = unsafe {
            context.verbs().ibv_query_qp(
                self.raw.as_ptr(),
                &mut attributes,
                every_attribute as i32,
                &mut creation,
            )
        };
        context.check("ibv_query_qp", queried).map(|()| attributes)
    }

    /// A device that cannot be asked is taken to be in the state that it was last moved to.
    pub(super) fn state(&self) -> Result<QueueState> {
        Ok(QueueState::from_code(match self.query() {
            // SAFETY: the queue pair is live.
            Err(Error::Unsupported { .. }) => unsafe { (*self.raw.as_ptr()).state },
            queried => queried?.qp_state,
        }))
    }

    /// Fails the queue pair and revokes its windows, which some devices want gone before it is.
    pub(super) fn stop(&self) -> Result<()> {
        self.domain.context().origin().check()?;
        match self.modify(&Attributes::moving_to(QueueState::Error)) {
            Err(error) if !self.is_reset() => return Err(error),
            _ => {}
        }
        self.windows.detach();
        // SAFETY: it is in the error or the reset state.
        if unsafe { self.windows.deallocate_all() } {
            Ok(())
        } else {
            Err(Error::Quarantined)
        }
    }

    /// Drops it without blocking. siw keeps a queue pair that is dialing for up to 10 s.
    pub(super) fn destroy(self) {
        if self.is_dialing && self.stop().is_ok() {
            crate::wait::drop_elsewhere(self);
        }
    }

    /// There is no way from this state to the error state, and a reset that failed may leave it here.
    fn is_reset(&self) -> bool {
        self.state().is_ok_and(|state| state == QueueState::Reset)
    }

    /// Discards all queued work, which then ends on the completion queues.
    ///
    /// Every step is taken even if an earlier attempt came past it. Being in the reset state does
    /// not show that the work queues are empty: only the move to it empties them.
    pub(super) fn reset(&mut self) -> Result<()> {
        self.stop()?;
        self.modify(&Attributes::moving_to(QueueState::Reset))?;
        // irdma reports success and stays in the error state.
        if self.query()?.qp_state != sys::IBV_QPS_RESET {
            return Err(self.domain.context().unsupported("resetting a queue pair"));
        }
        self.reservations.drain(..).for_each(Reservation::end);
        // SAFETY: `Drop` detaches the windows first, and `stop` has detached the old ones.
        self.windows = Arc::new(unsafe { Windows::new(&self.domain, self.raw) });
        Ok(())
    }
}

impl Drop for RawQueuePair {
    fn drop(&mut self) {
        let context = self.domain.context();
        // In a forked child, a thread that is gone may hold their lock.
        if !context.origin().is_inherited() {
            self.windows.detach();
        }
        let stopped = self.stop().is_ok();
        // SAFETY: the queue pair is live, and is not used again.
        if !context.destroyed("ibv_destroy_qp", unsafe {
            context.verbs().ibv_destroy_qp(self.raw.as_ptr())
        }) {
            self.windows.runs_on.store(!stopped, Ordering::Relaxed);
            std::mem::forget((
                self.parents.take(),
                std::mem::take(&mut self.reservations),
                self.windows.clone(),
                self.charge.take(),
            ));
            return;
        }
        if !stopped {
            // SAFETY: it is destroyed.
            unsafe { self.windows.deallocate_all() };
        }
        self.reservations.drain(..).for_each(Reservation::end);
    }
}

/// # Safety
/// `queue_pair` must be a live queue pair of `context`.
unsafe fn modify(
    context: &Context,
    queue_pair: NonNull<sys::ibv_qp>,
    attributes: &Attributes,
) -> Result<()> {
    let verb = match attributes.state {
        Some(QueueState::Init) => "ibv_modify_qp to INIT",
        Some(QueueState::ReadyToReceive) => "ibv_modify_qp to RTR",
        Some(QueueState::ReadyToSend) => "ibv_modify_qp to RTS",
        _ => "ibv_modify_qp",
    };
    // SAFETY: the caller passes a live queue pair.
    context.check(verb, unsafe {
        context.verbs().ibv_modify_qp(
            queue_pair.as_ptr(),
            &mut attributes.to_raw(),
            attributes.mask() as i32,
        )
    })
}

/// Stops a queue pair and flushes its requests.
///
/// # Safety
/// `queue_pair` must be a live queue pair of `context`.
pub(super) unsafe fn move_to_error(
    context: &Context,
    queue_pair: NonNull<sys::ibv_qp>,
) -> Result<()> {
    // SAFETY: the caller passes a live queue pair.
    unsafe {
        modify(
            context,
            queue_pair,
            &Attributes::moving_to(QueueState::Error),
        )
    }
}
