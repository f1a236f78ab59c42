//! A reliable connection's life: create, connect, post, tear down.

#![allow(unsafe_code, reason = "calls verbs")]

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rdma_sys_gen as sys;

use super::attachments::Attachment;
use super::completion_queue::RawCompletionQueue;
use super::receive_queue::ReceiveQueue;
use super::ring::ring;
use super::send_queue::{SendLimits, SendQueue};
use super::transition::{Transition, move_to_error};
use super::{Batch, QueueAddress, QueuePairBuilder, Work};
use crate::device::Route;
use crate::grant::Windows;
use crate::{Buffer, CompletionQueue, Error, ProtectionDomain, Refused, Result};

/// One end of a reliable connection (RC).
///
/// Dropping it stops the device and revokes its windows. Unfinished requests then end on the
/// completion queue, as [`Flushed`](crate::Status::Flushed) if the device did not report them.
#[doc(alias = "ibv_qp")]
pub struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    sends: SendQueue,
    receives: ReceiveQueue,
    windows: Arc<Windows>,
    destroyed: Arc<AtomicBool>,
    completions: Arc<RawCompletionQueue>,
    domain: ProtectionDomain,
    settings: QueuePairBuilder,
    first_packet: u32,
}

// SAFETY: verbs may be called from any thread.
unsafe impl Send for QueuePair {}
// SAFETY: whatever changes the queue pair takes `&mut self`.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// Starts from the default settings.
    pub fn builder() -> QueuePairBuilder {
        QueuePairBuilder::default()
    }

    pub(super) fn create(
        settings: &QueuePairBuilder,
        domain: &ProtectionDomain,
        completions: &mut CompletionQueue,
    ) -> Result<Self> {
        let max_message_size = domain.device().port()?.max_message_size;
        let (shared, raw_completions) = (completions.shared().clone(), completions.as_raw());
        let attachments = completions.attachments()?;
        let reserved = settings.send_depth + settings.receive_depth;
        let id = attachments.vacancy(reserved)?;
        let (raw, granted) = create_raw(settings, domain, raw_completions)?;

        // Some providers silently give less than was asked.
        let depth = settings.send_depth.min(granted.max_send_wr);
        let limits = SendLimits {
            depth,
            max_inline: granted.max_inline_data,
            max_message_size,
        };
        let (send_slots, sends) = ring(depth);
        let (receive_slots, receives) = ring(settings.receive_depth.min(granted.max_recv_wr));
        // SAFETY: `Drop` detaches the windows, then destroys `raw` or leaks the slots.
        let queue_pair = unsafe {
            Self {
                raw,
                sends: SendQueue::new(raw, domain.clone(), send_slots, id, limits),
                receives: ReceiveQueue::new(raw, domain.clone(), receive_slots, id),
                windows: Arc::new(Windows::new(domain, raw)),
                destroyed: Arc::default(),
                completions: shared,
                domain: domain.clone(),
                settings: settings.clone(),
                first_packet: RandomState::new().hash_one(()) as u32 & 0xff_ffff,
            }
        };
        attachments.insert(Attachment {
            id,
            user_data: settings.user_data,
            sends,
            receives,
            windows: queue_pair.windows.clone(),
            destroyed: queue_pair.destroyed.clone(),
            reserved,
        });
        queue_pair.apply(Transition::to_init(domain.device().port_number()))?;
        Ok(queue_pair)
    }

    /// What the peer needs in order to connect.
    ///
    /// `local_ip` is this host's address on a route to the peer, if one is known, and selects the
    /// GID. [`Dialer`](crate::Dialer) and [`Listener`](crate::Listener) exchange addresses for you.
    pub fn address(&self, local_ip: Option<IpAddr>) -> Result<QueueAddress> {
        self.address_on(Route {
            local_ip,
            peer: None,
        })
    }

    pub(crate) fn address_on(&self, route: Route) -> Result<QueueAddress> {
        let device = self.domain.device();
        let (port, entry) = (device.port()?, device.choose_gid(route)?);
        Ok(QueueAddress {
            gid: entry.gid,
            gid_index: entry.index,
            lid: port.lid,
            queue_pair: self.number(),
            first_packet: self.first_packet,
            mtu: port.mtu.min(self.settings.mtu),
            reads_served: device.limits().max_reads_served,
        })
    }

    /// Connects to `remote`. `local` is the [`address`](Self::address) that the peer was given.
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(&mut self, local: &QueueAddress, remote: &QueueAddress) -> Result<()> {
        if (local.queue_pair, local.first_packet) != (self.number(), self.first_packet) {
            return Err(Error::InvalidInput(
                "the local address is another queue pair's; are the two addresses swapped?".into(),
            ));
        }
        let device = self.domain.device();
        let reads_issued = device.limits().max_reads_issued.min(remote.reads_served);
        self.apply(Transition::to_receiving(&device.port()?, local, remote))?;
        self.apply(Transition::to_sending(
            local.first_packet,
            reads_issued,
            self.settings.retry,
        ))?;
        self.sends.set_connected();
        Ok(())
    }

    /// Posts one request. A refusal gives its buffer back, and there is no completion.
    #[inline]
    #[doc(alias = "ibv_post_send")]
    pub fn post(&mut self, work: Work<'_>) -> Result<(), Refused<Option<Buffer>>> {
        let mut batch = self.batch();
        batch.push(work)?;
        batch.submit().map_err(
            |Refused {
                 error,
                 mut returned,
             }| Refused {
                error,
                returned: returned.pop(),
            },
        )
    }

    /// Starts a list of requests that are posted together.
    #[inline]
    pub fn batch(&mut self) -> Batch<'_> {
        Batch::new(self.sends())
    }

    /// Offers the buffer's whole capacity for the peer's next send.
    #[inline]
    #[doc(alias = "ibv_post_recv")]
    pub fn receive(&mut self, buffer: Buffer, tag: u64) -> Result<(), Refused<Option<Buffer>>> {
        self.receives.post(buffer, tag)
    }

    /// How many more requests the send queue takes. Polling its completion queue makes room.
    #[inline]
    pub fn send_room(&self) -> u32 {
        self.sends.room()
    }

    /// How many more receives can be posted.
    #[inline]
    pub fn receive_room(&self) -> u32 {
        self.receives.room()
    }

    /// The most bytes that [`Work::send_inline`] takes.
    #[inline]
    pub fn max_inline(&self) -> usize {
        self.sends.max_inline()
    }

    /// The domain whose buffers it takes.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// The raw queue pair, valid while this handle lives.
    pub fn as_raw(&self) -> *mut sys::ibv_qp {
        self.raw.as_ptr()
    }

    /// The only way to the send queue: a forgotten [`Batch`] may have left dangling requests.
    #[inline]
    pub(crate) fn sends(&mut self) -> &mut SendQueue {
        if self.sends.has_staged() {
            self.sends.discard_staged();
        }
        &mut self.sends
    }

    pub(crate) fn windows(&self) -> &Arc<Windows> {
        &self.windows
    }

    pub(crate) fn uses_windows(&self) -> bool {
        self.settings.uses_windows(self.domain.device().limits())
    }

    fn number(&self) -> u32 {
        // SAFETY: the queue pair is live, and its number never changes.
        unsafe { (*self.as_raw()).qp_num }
    }

    fn apply(&self, transition: Transition) -> Result<()> {
        // SAFETY: the queue pair is live.
        unsafe { transition.apply(self.domain.context(), self.raw) }
    }
}

/// No attribute gives the inline limit, so this asks for less until the device agrees.
fn create_raw(
    settings: &QueuePairBuilder,
    domain: &ProtectionDomain,
    completions: *mut sys::ibv_cq,
) -> Result<(NonNull<sys::ibv_qp>, sys::ibv_qp_cap)> {
    let context = domain.context();
    let mut max_inline_data = settings.max_inline;
    loop {
        let mut attributes = sys::ibv_qp_init_attr {
            send_cq: completions,
            recv_cq: completions,
            qp_type: sys::IBV_QPT_RC,
            cap: sys::ibv_qp_cap {
                max_send_wr: settings.send_depth,
                max_recv_wr: settings.receive_depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            },
            ..Default::default()
        };
        // SAFETY: the domain and the completion queue are live, and of one context.
        match context.created("ibv_create_qp", unsafe {
            context
                .verbs()
                .ibv_create_qp(domain.as_raw(), &mut attributes)
        }) {
            Err(_) if max_inline_data > 0 => max_inline_data = max_inline_data / 4 * 3,
            created => return created.map(|raw| (raw, attributes.cap)),
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let context = self.domain.context();
        self.windows.detach();
        // SAFETY: the queue pair is live until the destroy, and executes nothing once it is in the
        // error state or destroyed. Windows go first, because some devices refuse to destroy a
        // queue pair that has bound ones.
        let destroyed = unsafe {
            if move_to_error(context, self.raw).is_ok() {
                self.windows.deallocate_all();
            }
            let destroyed = context.destroyed(
                "ibv_destroy_qp",
                context.verbs().ibv_destroy_qp(self.as_raw()),
            );
            if destroyed {
                self.windows.deallocate_all();
            }
            destroyed
        };
        if destroyed {
            // A forgotten batch's slots must be settled before the completion queue takes the rest.
            self.sends();
            self.destroyed.store(true, Ordering::Release);
            self.completions
                .has_destroyed
                .store(true, Ordering::Release);
        } else {
            self.sends.leak();
            self.receives.leak();
            std::mem::forget((self.completions.clone(), self.windows.clone()));
        }
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("device", self.domain.device())
            .field("number", &self.number())
            .finish()
    }
}
