//! The settings of a queue pair.

use std::sync::Arc;
use std::time::Duration;

use rdma_sys_gen as sys;

use super::shared_receive_queue::RawSharedQueue;
use super::transport::Transport;
use super::windows::WindowKind;
use crate::device::{FLOW_LABELS, Fabric, HOP_LIMITS, RETRY_COUNTS};
use crate::error::invalid;
use crate::{
    CompletionQueue, Device, Limits, Mtu, ProtectionDomain, QueuePair, Result, SharedReceiveQueue,
    Tcp,
};

/// Configures a [`QueuePair`]. The defaults suit any device.
#[derive(Clone, Debug)]
#[must_use]
pub struct QueuePairBuilder {
    pub(super) send_depth: u32,
    receive_depth: u32,
    pub(super) shared_receives: Option<Arc<RawSharedQueue>>,
    pub(super) max_segments: u32,
    pub(super) max_inline: u32,
    pub(super) mtu: Mtu,
    pub(super) fabric: Fabric,
    pub(super) receiver_not_ready_retries: u8,
    pub(super) queue_key: u32,
    pub(super) serves_peer: bool,
    memory_windows: bool,
    trust_windows: bool,
    pub(super) user_data: u64,
    /// What holds if neither the program nor the operator has spoken of TCP.
    usual_tcp: Tcp,
}

impl Default for QueuePairBuilder {
    fn default() -> Self {
        Self {
            send_depth: 64,
            receive_depth: 64,
            shared_receives: None,
            max_segments: 1,
            max_inline: 128,
            mtu: Mtu::Bytes4096,
            fabric: Fabric::default(),
            receiver_not_ready_retries: 7,
            queue_key: 0x1111_1111,
            serves_peer: true,
            memory_windows: true,
            trust_windows: false,
            user_data: 0,
            usual_tcp: Tcp::Never,
        }
    }
}

impl QueuePairBuilder {
    /// How many sends, reads, writes, grants and revocations can be queued; 64 by default.
    pub fn send_depth(self, send_depth: u32) -> Self {
        Self { send_depth, ..self }
    }

    /// How many receives can be posted; 64 by default.
    pub fn receive_depth(self, receive_depth: u32) -> Self {
        Self {
            receive_depth,
            ..self
        }
    }

    /// Takes receives from `queue` instead of having its own. When the queue pair is dropped, a
    /// later poll of the completion queue destroys it, once the device has let go of `queue`.
    pub fn shared_receives(self, queue: &SharedReceiveQueue) -> Self {
        Self {
            shared_receives: Some(queue.raw().clone()),
            ..self
        }
    }

    /// The longest scatter/gather list; 1 by default.
    #[doc(alias = "max_send_sge", alias = "max_recv_sge")]
    pub fn max_segments(self, max_segments: u32) -> Self {
        Self {
            max_segments,
            ..self
        }
    }

    /// The InfiniBand service level or Ethernet priority of its packets; by default
    /// `RDMA_SERVICE_LEVEL`, or 0.
    pub fn service_level(mut self, service_level: u8) -> Self {
        self.fabric.service_level = Some(service_level);
        self
    }

    /// The IP traffic class of its packets, whose upper six bits are the DSCP; by default
    /// `RDMA_TRAFFIC_CLASS`, or 0.
    pub fn traffic_class(mut self, traffic_class: u8) -> Self {
        self.fabric.traffic_class = Some(traffic_class);
        self
    }

    /// The key of its InfiniBand partition, with or without the bit of full membership; by default
    /// `RDMA_PARTITION_KEY`, or the first in the port's table.
    #[doc(alias = "pkey")]
    pub fn partition_key(mut self, partition_key: u16) -> Self {
        self.fabric.partition_key = Some(partition_key);
        self
    }

    /// How many routers its packets may pass, at least 1; by default `RDMA_HOP_LIMIT`, or 64.
    /// For RoCE v2 the kernel uses that of the IP route instead.
    pub fn hop_limit(mut self, hop_limit: u8) -> Self {
        self.fabric.hop_limit = Some(hop_limit);
        self
    }

    /// The 20-bit label by which switches spread traffic; by default `RDMA_FLOW_LABEL`, or 0, with
    /// which the driver gives each connection its own.
    pub fn flow_label(mut self, flow_label: u32) -> Self {
        self.fabric.flow_label = Some(flow_label);
        self
    }

    /// The key that datagrams must carry to reach it; `0x1111_1111` by default.
    #[doc(alias = "qkey")]
    pub fn queue_key(self, queue_key: u32) -> Self {
        Self { queue_key, ..self }
    }

    /// The inline size to ask for; 128 by default. The device may give less, or more.
    pub fn max_inline(self, max_inline: u32) -> Self {
        Self { max_inline, ..self }
    }

    /// The largest MTU to use. By default it is the smaller of the two ports'.
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu, ..self }
    }

    /// How long to wait for an acknowledgement; by default `RDMA_ACK_TIMEOUT`, or 1 s. It is
    /// rounded up to the device's next step.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.fabric.ack_timeout = Some(timeout);
        self
    }

    /// How often to send again after such a wait before the connection fails, 0 to 7; by default
    /// `RDMA_RETRIES`, or 6. Soft-RoCE takes 7 for no limit.
    #[doc(alias = "retry_cnt")]
    pub fn retries(mut self, retries: u8) -> Self {
        self.fabric.retries = Some(retries);
        self
    }

    /// When a handshake may go on to carry the connection over TCP. Both sides must allow it.
    ///
    /// By default that is [`Tcp::Never`], or [`Tcp::WithoutRdma`] with `RDMA_TCP=1`, for a `Server`, and
    /// for the client of a declared service. `RDMA_TCP=0` forbids it whatever this says.
    pub fn tcp(mut self, tcp: Tcp) -> Self {
        self.fabric.tcp = Some(tcp);
        self
    }

    /// Allows TCP, unless the program or the operator has said otherwise.
    #[doc(hidden)]
    pub fn allow_tcp_by_default(&mut self) {
        self.usual_tcp = Tcp::WithoutRdma;
    }

    /// What holds for TCP on `device`.
    #[doc(hidden)]
    pub fn tcp_on(&self, device: &Device) -> Tcp {
        let chosen: Option<Tcp> = self.fabric.or(device.context().fabric).tcp;
        match cfg!(feature = "soft") {
            true => chosen.unwrap_or(self.usual_tcp),
            false => Tcp::Never,
        }
    }

    /// How often to try again when the peer has no receive posted: 0 to 6, or the default 7 for
    /// no limit.
    #[doc(alias = "rnr_retry")]
    pub fn receiver_not_ready_retries(mut self, retries: u8) -> Self {
        self.receiver_not_ready_retries = retries;
        self
    }

    /// Whether its sends wait for a receive without limit. On iWARP a missing receive is fatal.
    #[doc(hidden)]
    pub fn retries_for_ever(&self, limits: &Limits) -> bool {
        self.receiver_not_ready_retries == 7 && !limits.is_iwarp
    }

    /// Whether grants use memory windows where the device has sound ones; true by default.
    pub fn memory_windows(self, memory_windows: bool) -> Self {
        Self {
            memory_windows,
            ..self
        }
    }

    /// Has it refuse the peer's reads, writes and atomics, whatever their key. iWARP ignores this.
    #[doc(hidden)]
    pub fn refuse_remote_access(mut self) -> Self {
        self.serves_peer = false;
        self
    }

    /// Uses windows even where they are not [bounded](crate::Limits::windows_are_bounded).
    ///
    /// # Safety
    /// The peer must never reach outside the range of a grant, because the device may let it.
    #[allow(unsafe_code, reason = "gives up a check that safety rests on")]
    pub unsafe fn trust_peer_with_windows(self) -> Self {
        Self {
            trust_windows: true,
            ..self
        }
    }

    /// The number that its completions carry, to tell queue pairs apart; 0 by default.
    pub fn user_data(self, user_data: u64) -> Self {
        Self { user_data, ..self }
    }

    /// Creates a reliable queue pair, ready for receives and for [`connect`](QueuePair::connect).
    ///
    /// # Errors
    /// [`Error::InvalidInput`](crate::Error::InvalidInput) if a setting is beyond the device's
    /// limits, or the domain and the queues do not belong together.
    /// [`Error::CompletionQueueFull`](crate::Error::CompletionQueueFull) if the completion queue
    /// has no room for its depths, and [`Error::Verb`](crate::Error::Verb) if the device refuses.
    #[doc(alias = "ibv_create_qp")]
    pub fn build(
        &self,
        domain: &ProtectionDomain,
        completions: &mut CompletionQueue,
    ) -> Result<QueuePair> {
        self.build_as(domain, completions, None)
    }

    /// Creates a queue pair of any [transport](crate::transport), whose receives may end on a
    /// completion queue of their own. One for datagrams is ready to send at once.
    ///
    /// # Errors
    /// Those of [`build`](Self::build), and [`Error::Unsupported`](crate::Error::Unsupported) if
    /// the device lacks the transport, or for shared receives on an unreliable connection.
    pub fn build_as<T: Transport>(
        &self,
        domain: &ProtectionDomain,
        completions: &mut CompletionQueue,
        receive_completions: Option<&mut CompletionQueue>,
    ) -> Result<QueuePair<T>> {
        QueuePair::create(self, domain, completions, receive_completions)
    }

    pub(super) fn own_receive_depth(&self) -> u32 {
        if self.shared_receives.is_some() {
            0
        } else {
            self.receive_depth
        }
    }

    pub(super) fn uses_windows(&self, kind: WindowKind, limits: &Limits) -> bool {
        let present = if kind == WindowKind::Domain {
            limits.domain_windows
        } else {
            limits.memory_windows
        };
        self.memory_windows && present && (limits.windows_are_bounded || self.trust_windows)
    }

    pub(super) fn check(
        &self,
        transport: sys::ibv_qp_type,
        domain: &ProtectionDomain,
        sends: &CompletionQueue,
        receives: &CompletionQueue,
    ) -> Result<()> {
        let (device, limits) = (domain.device(), domain.device().limits());
        check_range(
            device,
            "`send_depth`",
            self.send_depth,
            limits.max_queue_depth,
        )?;
        check_range(
            device,
            "`receive_depth`",
            self.receive_depth,
            limits.max_queue_depth,
        )?;
        check_range(
            device,
            "`max_segments`",
            self.max_segments,
            limits.max_segments,
        )?;
        if [sends, receives]
            .iter()
            .any(|queue| queue.device().as_raw() != device.as_raw())
        {
            return Err(invalid!(
                "the domain and the completion queue come from different `Device::open` calls"
            ));
        }
        if self.receiver_not_ready_retries > 7 {
            return Err(invalid!(
                "receiver-not-ready retries are 0 to 7, not {}",
                self.receiver_not_ready_retries
            ));
        }
        for (name, value, range) in [
            (
                "hop_limit",
                self.fabric.hop_limit.map(u32::from),
                HOP_LIMITS,
            ),
            ("flow_label", self.fabric.flow_label, FLOW_LABELS),
            ("retries", self.fabric.retries.map(u32::from), RETRY_COUNTS),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                let (least, most): (u32, u32) = range.into_inner();
                return Err(invalid!("`{name}` is {least} to {most}, not {value}"));
            }
        }
        match &self.shared_receives {
            Some(_) if transport == sys::IBV_QPT_UC => Err(device
                .context()
                .unsupported("shared receive queues on unreliable connections")),
            Some(shared)
                if shared.domain != *domain
                    || !Arc::ptr_eq(&shared.completions, receives.raw()) =>
            {
                Err(invalid!(
                    "the shared receive queue was built with another domain or completion queue"
                ))
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn check_range(device: &Device, what: &str, value: u32, most: u32) -> Result<()> {
    if (1..=most).contains(&value) {
        Ok(())
    } else {
        Err(invalid!(
            "{what} is 1 to {most} on {}, not {value}",
            device.name()
        ))
    }
}
