//! Transfers under cancels, frozen peers and dying rails. The suite runs it between two guests too.
//!
//! The checker receives every page, by its own reads and by its workers' writes. It overwrites each the
//! moment that its transfer has an outcome, and looks at it again before the next transfer takes it.

pub mod worker;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures_util::future::{try_join, try_join_all};
use rdma_kit::net::{
    self, Node, Options, Page, Peer, RemotePool, SharedPool, Transfer, TransferOptions,
};
use rdma_kit::soft::Faults;
use rdma_kit::{Device, Rights};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

const PAGE: usize = 1024;
/// Each rail counts a pool against the locked-memory limit.
const PAGES: usize = 1536;
const MOST_PAGES: usize = 160;
const TASKS_PER_WORKER: usize = 4;
const REUSED: [u8; PAGE] = [0xee; PAGE];
/// A wait that is longer counts as a hang.
const PATIENCE: Duration = Duration::from_secs(120);

/// What the checker tells a worker.
#[derive(Deserialize, Serialize)]
enum Command {
    /// With the numbers of the source and the target of each page.
    Write {
        id: u64,
        pages: Vec<(usize, usize)>,
    },
    Freeze(Duration),
    BreakRail {
        seed: u64,
    },
}

#[derive(Debug, Default)]
pub struct Tally {
    pub verified: Cell<u64>,
    /// Those that a cancel or a time-out has stopped, and of them those that had moved something.
    pub cancelled: Cell<u64>,
    pub cancelled_midway: Cell<u64>,
    pub failed: Cell<u64>,
    pub freezes: Cell<u64>,
    pub rails_broken: Cell<u64>,
}

pub struct Checker {
    pub tally: Tally,
    node: Node,
    pool: SharedPool,
    free: RefCell<VecDeque<usize>>,
}

fn count(counter: &Cell<u64>) {
    counter.update(|count| count + 1);
}

/// What every worker has in that page.
fn contents(page: usize) -> Vec<u8> {
    (page as u32).to_le_bytes().repeat(PAGE / 4)
}

fn to_pages(numbers: &[(usize, usize)]) -> impl Iterator<Item = Page> {
    (numbers.iter()).map(|(source, target)| Page::new(source * PAGE, (target * PAGE) as u64, PAGE))
}

/// A freeze outlasts the fence, and not the peer.
fn options() -> Options {
    Options::new()
        .fence_timeout(Duration::from_millis(20))
        .retrying()
        .connect_timeout(PATIENCE)
}

/// Fails one of the peer's rails on this side, or takes it down for a while. Only `soft0` can.
async fn break_rail(peer: &Peer, random: &mut Rng) -> bool {
    let rails: Vec<Device> = Vec::from_iter(peer.rails().into_iter().map(|rail| rail.device));
    let Some(faults) = Faults::of(rails[random.usize(..rails.len())].as_raw()) else {
        return false;
    };
    // What the rail has at that moment stays stuck.
    faults.hold_transfers(true);
    sleep(Duration::from_millis(random.u64(..5))).await;
    match random.bool() {
        true => faults.fail_device(),
        false => faults.set_port_up(false),
    }
    sleep(Duration::from_millis(random.u64(..50))).await;
    faults.hold_transfers(false);
    faults.set_port_up(true);
    true
}

impl Checker {
    pub fn new(rails: Vec<Device>) -> Result<Self> {
        let node: Node = Node::builder().rails(rails).build()?;
        let pool: SharedPool = SharedPool::builder()
            .regions(3, PAGES / 3 * PAGE)
            .rights(Rights::WRITE)
            .build(&node)?;
        pool.copy_in(0, &REUSED.repeat(PAGES))?;
        Ok(Self {
            tally: Tally::default(),
            node,
            pool,
            free: RefCell::new((0..PAGES).collect()),
        })
    }

    /// Loads the worker at `address`, or its successors, for as long as `goes_on`. Two can run at once.
    pub async fn run(
        &self,
        address: &str,
        mut random: Rng,
        goes_on: impl Fn() -> bool,
    ) -> Result<()> {
        while goes_on() {
            let Ok((peer, remote)) = self.join(address).await else {
                sleep(Duration::from_millis(10)).await;
                continue;
            };
            let is_lost: Cell<bool> = Cell::new(false);
            let goes_on = || goes_on() && !is_lost.get();
            let load = async |mut random: Rng| {
                while goes_on() {
                    let moving = timeout(PATIENCE, self.transfer(&peer, &remote, &mut random));
                    is_lost.set(!moving.await.context("a transfer hangs")?? || is_lost.get());
                }
                anyhow::Ok(())
            };
            let tasks = try_join_all(Vec::from_iter(
                (0..TASKS_PER_WORKER).map(|_| load(random.fork())),
            ));
            try_join(tasks, self.disturb(&peer, random.fork(), goes_on)).await?;
            // Whatever a frozen worker still has on its way gets its chance to land.
            sleep(Duration::from_millis(300)).await;
        }
        let free: Vec<usize> = self.free.borrow().iter().copied().collect();
        free.into_iter()
            .try_for_each(|page| self.check_unused(page))
    }

    async fn join(&self, address: &str) -> net::Result<(Peer, RemotePool)> {
        let peer: Peer = self.node.add_peer(address, &options()).await?;
        peer.share(&self.pool, "target")?;
        let remote: RemotePool = peer.pool("source").await?;
        Ok((peer, remote))
    }

    async fn disturb(
        &self,
        peer: &Peer,
        mut random: Rng,
        goes_on: impl Fn() -> bool,
    ) -> Result<()> {
        loop {
            sleep(Duration::from_millis(random.u64(100..900))).await;
            let command: Command = match random.u8(..3) {
                _ if !goes_on() => return Ok(()),
                0 => {
                    count(&self.tally.freezes);
                    Command::Freeze(Duration::from_millis(random.u64(10..200)))
                }
                1 => Command::BreakRail {
                    seed: random.u64(..),
                },
                _ => {
                    if break_rail(peer, &mut random).await {
                        count(&self.tally.rails_broken);
                    }
                    continue;
                }
            };
            let _may_be_lost = peer.send(&postcard::to_stdvec(&command)?).await;
        }
    }

    /// Tells whether the peer lives on.
    async fn transfer(&self, peer: &Peer, remote: &RemotePool, random: &mut Rng) -> Result<bool> {
        let length: usize = random.usize(1..=MOST_PAGES);
        let targets: Vec<usize> = self.free.borrow_mut().drain(..length).collect();
        targets
            .iter()
            .try_for_each(|&page| self.check_unused(page))?;
        let pages = Vec::from_iter(
            targets
                .iter()
                .map(|&target| (random.usize(..PAGES), target)),
        );

        let outcome: net::Result<()> = self.run_one(peer, remote, &pages, random).await;
        for &(source, target) in &pages {
            ensure!(
                outcome.is_err() || self.page(target)?[..] == contents(source),
                "a finished transfer has a wrong page"
            );
            self.pool.copy_in(target * PAGE, &REUSED)?;
        }
        self.free.borrow_mut().extend(targets);
        count(match &outcome {
            Ok(()) => &self.tally.verified,
            Err(net::Error::Cancelled | net::Error::Core(rdma_kit::Error::TimedOut(_))) => {
                &self.tally.cancelled
            }
            Err(
                net::Error::Closed | net::Error::Disconnected(_) | net::Error::TransferFailed(_),
            ) => &self.tally.failed,
            Err(_) => return Ok(outcome.map(|()| false)?),
        });
        Ok(!matches!(
            outcome,
            Err(net::Error::Closed | net::Error::Disconnected(_))
        ))
    }

    async fn run_one(
        &self,
        peer: &Peer,
        remote: &RemotePool,
        pages: &[(usize, usize)],
        random: &mut Rng,
    ) -> net::Result<()> {
        let limit: Duration = [Duration::from_millis(2), PATIENCE][random.usize(..2)];
        let transfer: Transfer = if random.bool() {
            let list = remote.prepare_read(&self.pool, to_pages(pages))?;
            list.start_with(TransferOptions::new().timeout(limit))?
        } else {
            let (transfer, pages) = (peer.expect(limit)?, pages.to_vec());
            let command: Command = Command::Write {
                id: transfer.id(),
                pages,
            };
            let _shows_in_the_outcome = peer
                .send(&postcard::to_stdvec(&command).unwrap_or_default())
                .await;
            transfer
        };
        if random.u8(..4) > 0 {
            for _ in 0..random.u32(..6) {
                tokio::task::yield_now().await;
            }
            transfer.cancel().await?;
        }
        let outcome: net::Result<()> = transfer.wait().await;
        if outcome.is_err() && transfer.moved() > 0 {
            count(&self.tally.cancelled_midway);
        }
        outcome
    }

    fn page(&self, page: usize) -> Result<[u8; PAGE]> {
        let mut bytes: [u8; PAGE] = [0; PAGE];
        self.pool.copy_out(page * PAGE, &mut bytes)?;
        Ok(bytes)
    }

    fn check_unused(&self, page: usize) -> Result<()> {
        ensure!(
            self.page(page)? == REUSED,
            "bytes have landed in page {page} after its fence"
        );
        Ok(())
    }
}
