//! When two devices count as agreeing. The manual gives the reason for each difference allowed here.

use rdma_sys_gen::*;

use super::world::{Outcome, Seen};

/// soft0's status, and what rxe may give in its place.
const SEND_STATUSES: &[(ibv_wc_status, ibv_wc_status)] = &[
    (IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR),
    (IBV_WC_MW_BIND_ERR, IBV_WC_WR_FLUSH_ERR),
    (IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR),
];
const RECEIVE_STATUSES: &[(ibv_wc_status, ibv_wc_status)] = &[
    (IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_QP_OP_ERR),
    (IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR),
    (IBV_WC_LOC_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR),
    (IBV_WC_LOC_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR),
];

/// The comparison of one connection.
#[derive(Default)]
pub struct Comparison {
    /// A transfer has failed midway, and how much of it was placed is not defined.
    torn: bool,
}

impl Comparison {
    pub fn agree(&mut self, soft: &[Seen; 2], rxe: &[Seen; 2]) -> bool {
        let mut outcomes = soft
            .iter()
            .flat_map(|seen| seen.sends.iter().chain(&seen.receives));
        self.torn |= outcomes.any(|outcome| {
            matches!(
                outcome.status,
                IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_LEN_ERR | IBV_WC_RNR_RETRY_EXC_ERR
            )
        });
        soft.iter().zip(rxe).all(|(soft, rxe)| {
            (&soft.returned, soft.state) == (&rxe.returned, rxe.state)
                && (self.torn || soft.memory == rxe.memory)
                && alike(&soft.sends, &rxe.sends, SEND_STATUSES)
                && alike(&soft.receives, &rxe.receives, RECEIVE_STATUSES)
        })
    }
}

fn alike(soft: &[Outcome], rxe: &[Outcome], allowed: &[(ibv_wc_status, ibv_wc_status)]) -> bool {
    let matching = |(soft, rxe): (&Outcome, &Outcome)| {
        soft == rxe || soft.wr_id == rxe.wr_id && allowed.contains(&(soft.status, rxe.status))
    };
    soft.len() == rxe.len() && soft.iter().zip(rxe).all(matching)
}
