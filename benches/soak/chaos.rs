//! Kills servers, and on the software device provokes faults.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use rdma_kit::Device;
use rdma_kit::soft::{Faults, Verb};
use rustix::io::Errno;
use tokio::time::sleep;

use crate::server::Server;
use crate::{Tally, count};

/// Those whose failure costs one connection or one operation.
const VERBS: [Verb; 6] = [
    Verb::PostSend,
    Verb::PostRecv,
    Verb::RegMr,
    Verb::AllocMw,
    Verb::CreateQp,
    Verb::ModifyQp,
];

pub async fn cause(
    device: &Device,
    servers: &mut [Server],
    end: Instant,
    mut random: Rng,
    tally: &Tally,
) -> Result<()> {
    let faults = Faults::of(device.as_raw());
    loop {
        sleep(Duration::from_millis(random.u64(100..700))).await;
        if Instant::now() >= end {
            return Ok(());
        }
        match (random.u8(..4), &faults) {
            (0, _) => {
                servers[random.usize(..servers.len())].restart().await?;
                count(&tally.kills);
            }
            (_, Some(faults)) => {
                inject(faults, &mut random).await;
                count(&tally.faults);
            }
            (_, None) => {}
        }
    }
}

async fn inject(faults: &Faults, random: &mut Rng) {
    let hold = match random.u8(..4) {
        0 => Faults::hold_transfers,
        1 => Faults::hold_completions,
        _ => {
            let nth = NonZeroU32::MIN.saturating_add(random.u32(..4));
            let verb = VERBS[random.usize(..VERBS.len())];
            return faults.fail(verb, nth, Errno::IO.raw_os_error());
        }
    };
    hold(faults, true);
    sleep(Duration::from_millis(random.u64(..30))).await;
    hold(faults, false);
}
