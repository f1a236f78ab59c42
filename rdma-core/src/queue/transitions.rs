//! Which attributes each change of state needs and allows. A device only ever says EINVAL.

use rdma_sys_gen::*;

use crate::error::invalid;
use crate::{Attributes, Limits, QueueState, Result};

/// Names what is wrong with applying `attributes` in state `from`, if anything is.
pub(super) fn check(
    transport: ibv_qp_type,
    from: QueueState,
    attributes: &Attributes,
    limits: &Limits,
) -> Result<()> {
    let to = attributes.state.unwrap_or(from);
    if to == QueueState::Reset {
        return Err(invalid!(
            "a reset discards queued work, so it is done by `QueuePair::reset`"
        ));
    }
    let (required, optional) = masks(transport, from, to)
        .ok_or_else(|| invalid!("a queue pair cannot go from {from:?} to {to:?}"))?;
    let named = |mask: ibv_qp_attr_mask| {
        let fields = attributes
            .fields()
            .into_iter()
            .filter(|(_, bit, _)| mask & bit != 0);
        fields
            .map(|(name, ..)| format!("`{name}`"))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let given = attributes.mask();
    match (
        required & !given,
        given & !(required | optional | IBV_QP_STATE),
    ) {
        (0, 0) => check_values(attributes, limits),
        (0, extra) => Err(invalid!(
            "going from {from:?} to {to:?} does not take {}",
            named(extra)
        )),
        (missing, _) => Err(invalid!(
            "going from {from:?} to {to:?} also needs {}",
            named(missing)
        )),
    }
}

fn check_values(attributes: &Attributes, limits: &Limits) -> Result<()> {
    const MAX_24_BITS: u32 = 0xff_ffff;
    let small = |value: Option<u8>| value.map(u32::from);
    let bounded = [
        ("port", small(attributes.port), limits.ports.into()),
        (
            "remote_queue_pair",
            attributes.remote_queue_pair,
            MAX_24_BITS,
        ),
        ("receive_packet", attributes.receive_packet, MAX_24_BITS),
        ("send_packet", attributes.send_packet, MAX_24_BITS),
        (
            "reads_served",
            small(attributes.reads_served),
            limits.max_reads_served.into(),
        ),
        (
            "reads_issued",
            small(attributes.reads_issued),
            limits.max_reads_issued.into(),
        ),
        (
            "receiver_not_ready_timer",
            small(attributes.receiver_not_ready_timer),
            31,
        ),
        (
            "receiver_not_ready_retries",
            small(attributes.receiver_not_ready_retries),
            7,
        ),
        ("retries", small(attributes.retries), 7),
    ];
    match bounded
        .into_iter()
        .find_map(|(name, value, most)| Some((name, value.filter(|&value| value > most)?, most)))
    {
        Some((name, value, most)) => Err(invalid!("`{name}` is at most {most}, not {value}")),
        None => Ok(()),
    }
}

/// The required and the optional attributes, or `None` if there is no such transition.
fn masks(
    transport: ibv_qp_type,
    from: QueueState,
    to: QueueState,
) -> Option<(ibv_qp_attr_mask, ibv_qp_attr_mask)> {
    use QueueState::*;
    let reliable = |mask| if transport == IBV_QPT_RC { mask } else { 0 };
    let connected = |mask| if transport == IBV_QPT_UD { 0 } else { mask };
    let admission = if transport == IBV_QPT_UD {
        IBV_QP_QKEY
    } else {
        IBV_QP_ACCESS_FLAGS
    };
    let identity = IBV_QP_PKEY_INDEX | IBV_QP_PORT | admission;
    let retrying = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    let serving = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    let while_sending = admission | reliable(IBV_QP_MIN_RNR_TIMER);
    Some(match (from, to) {
        (Reset, Init) => (identity, 0),
        (Init, Init) => (0, identity),
        (Init, ReadyToReceive) => (
            connected(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
                | reliable(serving),
            IBV_QP_PKEY_INDEX | admission,
        ),
        (ReadyToReceive, ReadyToSend) => (IBV_QP_SQ_PSN | reliable(retrying), while_sending),
        (ReadyToSend | Draining | SendError, ReadyToSend) => (0, while_sending),
        (Draining, Draining) => (
            0,
            IBV_QP_PKEY_INDEX
                | admission
                | connected(IBV_QP_AV)
                | reliable(IBV_QP_PORT | retrying | serving),
        ),
        (Reset, Error) => return None,
        (ReadyToSend, Draining) | (_, Error) => (0, 0),
        _ => return None,
    })
}
