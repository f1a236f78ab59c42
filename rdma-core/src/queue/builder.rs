//! The settings of a queue pair.

use std::time::Duration;

use super::transition::Retry;
use crate::{CompletionQueue, Error, Limits, Mtu, ProtectionDomain, QueuePair, Result};

/// Configures a [`QueuePair`]. The defaults suit any device.
#[derive(Clone, Debug)]
#[must_use]
pub struct QueuePairBuilder {
    pub(super) send_depth: u32,
    pub(super) receive_depth: u32,
    pub(super) max_inline: u32,
    pub(super) mtu: Mtu,
    pub(super) retry: Retry,
    memory_windows: bool,
    trust_windows: bool,
    pub(super) user_data: u64,
}

impl Default for QueuePairBuilder {
    fn default() -> Self {
        Self {
            send_depth: 64,
            receive_depth: 64,
            max_inline: 128,
            mtu: Mtu::Bytes4096,
            retry: Retry {
                ack_timeout: Duration::from_millis(250),
                receiver_not_ready: 7,
            },
            memory_windows: true,
            trust_windows: false,
            user_data: 0,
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

    /// The inline size to ask for; 128 by default. The device may give less, or more.
    pub fn max_inline(self, max_inline: u32) -> Self {
        Self { max_inline, ..self }
    }

    /// The largest MTU to use. By default it is the smaller of the two ports'.
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu, ..self }
    }

    /// How long to wait for an acknowledgement; 250 ms by default. It is rounded up to the
    /// device's next step, and the connection fails after seven such waits in a row.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.retry.ack_timeout = timeout;
        self
    }

    /// How often to try again when the peer has no receive posted: 0 to 6, or the default 7 for
    /// no limit.
    #[doc(alias = "rnr_retry")]
    pub fn receiver_not_ready_retries(mut self, retries: u8) -> Self {
        self.retry.receiver_not_ready = retries;
        self
    }

    /// Whether grants use memory windows where the device has sound ones; true by default.
    pub fn memory_windows(self, memory_windows: bool) -> Self {
        Self {
            memory_windows,
            ..self
        }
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

    pub(super) fn uses_windows(&self, limits: &Limits) -> bool {
        self.memory_windows
            && limits.memory_windows
            && (limits.windows_are_bounded || self.trust_windows)
    }

    /// The number that its completions carry, to tell queue pairs apart; 0 by default.
    pub fn user_data(self, user_data: u64) -> Self {
        Self { user_data, ..self }
    }

    /// Creates the queue pair, ready for receives and for [`connect`](QueuePair::connect).
    #[doc(alias = "ibv_create_qp")]
    pub fn build(
        &self,
        domain: &ProtectionDomain,
        completions: &mut CompletionQueue,
    ) -> Result<QueuePair> {
        let device = domain.device();
        let most = device.limits().max_queue_depth;
        let problem = if device.as_raw() != completions.device().as_raw() {
            "the domain and the completion queue come from different `Device::open` calls".into()
        } else if let Some(depth) = [self.send_depth, self.receive_depth]
            .into_iter()
            .find(|depth| !(1..=most).contains(depth))
        {
            format!(
                "a work queue on {} is 1 to {most} deep, not {depth}",
                device.name()
            )
        } else if self.retry.receiver_not_ready > 7 {
            format!(
                "receiver-not-ready retries are 0 to 7, not {}",
                self.retry.receiver_not_ready
            )
        } else {
            return QueuePair::create(self, domain, completions);
        };
        Err(Error::InvalidInput(problem))
    }
}
