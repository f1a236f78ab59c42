//! The state changes of an RC queue pair.

#![allow(unsafe_code, reason = "calls verbs")]

use std::ptr::NonNull;
use std::time::Duration;

use rdma_sys_gen as sys;

use super::QueueAddress;
use crate::device::Context;
use crate::{Port, Result, Rights};

/// rxe takes 7 for "never give up", and would not report a dead peer.
const RETRIES: u8 = 6;
/// 0.64 ms.
const RNR_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 64;

/// How a connection recovers from loss.
#[derive(Clone, Copy, Debug)]
pub(super) struct Retry {
    pub(super) ack_timeout: Duration,
    pub(super) receiver_not_ready: u8,
}

pub(super) struct Transition {
    verb: &'static str,
    attributes: sys::ibv_qp_attr,
    mask: sys::ibv_qp_attr_mask,
}

impl Transition {
    pub(super) fn to_init(port: u8) -> Self {
        Self {
            verb: "ibv_modify_qp to INIT",
            attributes: sys::ibv_qp_attr {
                qp_state: sys::IBV_QPS_INIT,
                port_num: port,
                // Keys decide what a peer can reach, and only grants have remote keys.
                qp_access_flags: Rights::all().bits(),
                ..Default::default()
            },
            mask: sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS,
        }
    }

    pub(super) fn to_receiving(port: &Port, local: &QueueAddress, remote: &QueueAddress) -> Self {
        let other_subnet = local.gid.0[..8] != remote.gid.0[..8];
        let route = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: remote.gid.0 },
            sgid_index: local.gid_index,
            hop_limit: HOP_LIMIT,
            ..Default::default()
        };
        Self {
            verb: "ibv_modify_qp to RTR",
            attributes: sys::ibv_qp_attr {
                qp_state: sys::IBV_QPS_RTR,
                path_mtu: local.mtu.min(remote.mtu) as sys::ibv_mtu,
                dest_qp_num: remote.queue_pair,
                rq_psn: remote.first_packet,
                max_dest_rd_atomic: local.reads_served,
                min_rnr_timer: RNR_TIMER,
                ah_attr: sys::ibv_ah_attr {
                    grh: route,
                    is_global: (port.needs_global_route || other_subnet).into(),
                    dlid: remote.lid,
                    port_num: port.number,
                    ..Default::default()
                },
                ..Default::default()
            },
            mask: sys::IBV_QP_AV
                | sys::IBV_QP_PATH_MTU
                | sys::IBV_QP_DEST_QPN
                | sys::IBV_QP_RQ_PSN
                | sys::IBV_QP_MAX_DEST_RD_ATOMIC
                | sys::IBV_QP_MIN_RNR_TIMER,
        }
    }

    pub(super) fn to_sending(first_packet: u32, reads_issued: u8, retry: Retry) -> Self {
        Self {
            verb: "ibv_modify_qp to RTS",
            attributes: sys::ibv_qp_attr {
                qp_state: sys::IBV_QPS_RTS,
                sq_psn: first_packet,
                timeout: timeout_code(retry.ack_timeout),
                retry_cnt: RETRIES,
                rnr_retry: retry.receiver_not_ready,
                max_rd_atomic: reads_issued,
                ..Default::default()
            },
            mask: sys::IBV_QP_SQ_PSN
                | sys::IBV_QP_TIMEOUT
                | sys::IBV_QP_RETRY_CNT
                | sys::IBV_QP_RNR_RETRY
                | sys::IBV_QP_MAX_QP_RD_ATOMIC,
        }
    }

    /// # Safety
    /// `queue_pair` must be a live queue pair of `context`.
    pub(super) unsafe fn apply(
        mut self,
        context: &Context,
        queue_pair: NonNull<sys::ibv_qp>,
    ) -> Result<()> {
        let mask = (self.mask | sys::IBV_QP_STATE) as i32;
        // SAFETY: the caller passes a live queue pair.
        context.check(self.verb, unsafe {
            context
                .verbs()
                .ibv_modify_qp(queue_pair.as_ptr(), &mut self.attributes, mask)
        })
    }
}

/// Stops a queue pair and flushes its requests.
///
/// # Safety
/// `queue_pair` must be a live queue pair of `context`.
pub(crate) unsafe fn move_to_error(
    context: &Context,
    queue_pair: NonNull<sys::ibv_qp>,
) -> Result<()> {
    let attributes = sys::ibv_qp_attr {
        qp_state: sys::IBV_QPS_ERR,
        ..Default::default()
    };
    // SAFETY: the caller passes a live queue pair.
    unsafe {
        Transition {
            verb: "ibv_modify_qp to ERR",
            attributes,
            mask: 0,
        }
        .apply(context, queue_pair)
    }
}

/// The smallest `n` with 4.096 µs × 2ⁿ ≥ `timeout`; never 0, which turns the timer off.
fn timeout_code(timeout: Duration) -> u8 {
    (1..31)
        .find(|code| 4096 << code >= timeout.as_nanos())
        .unwrap_or(31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_rounded_up_and_never_switched_off() {
        let codes = [
            Duration::ZERO,
            Duration::from_millis(67),
            Duration::from_millis(68),
            Duration::MAX,
        ]
        .map(timeout_code);
        assert_eq!(codes, [1, 14, 15, 31]);
    }
}
