//! Two real peers, of which one also says what makes no sense, or leaves a lane half made.

use std::task::{Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use rdma_core::{Device, Rights};

use super::lane::MAX_LANE_CHUNKS;
use super::serving::MAX_LANES;
use crate::itinerary::{CHUNK_BYTES, CHUNK_PIECES};
use crate::pool_memory::imitation::LateCopier;
use crate::wire::{Outcome, Record};
use crate::{
    Connection, Node, Options, Page, PageList, Peer, Result, SharedPool, Transfer, TransferOptions,
};

const SEEDS: u64 = 400;
const STEPS: usize = 60;
const KINDS: u8 = 64;
const REGION: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(30);

/// On a thread of its own, because an engine that has panicked can hold up its runtime for good.
fn run(test: impl AsyncFnOnce() + Send + 'static) {
    let (sender, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().build().unwrap().block_on(test());
        sender.send(())
    });
    ended.recv_timeout(10 * PATIENCE).expect("it has failed");
}

async fn in_time<T>(future: impl Future<Output = T>) -> T {
    (tokio::time::timeout(PATIENCE, future).await).expect("it is stuck")
}

fn node() -> Node {
    let device: Device = Device::open("soft0").unwrap();
    Node::builder().device(&device).build().unwrap()
}

/// The dialer's handle and the listener's.
async fn pair([dialer, listener]: &[Node; 2]) -> [Peer; 2] {
    let options: Options = Options::new()
        .peer_timeout(PATIENCE)
        .fence_timeout(Duration::from_millis(2));
    let listener = listener.listen_for_peers("127.0.0.1:0", &options).await;
    let listener = listener.unwrap();
    let dialed: Peer = dialer.add_peer(listener.address(), &options).await.unwrap();
    [dialed, listener.accept().await.unwrap()]
}

fn pool(node: &Node, rights: Rights) -> SharedPool {
    let builder = SharedPool::builder().regions(2, REGION).rights(rights);
    builder.build(node).unwrap()
}

/// Mostly small, so that it names a lane or a chunk that exists, and else at some limit.
fn number(random: &mut Rng) -> u64 {
    let limits: [usize; 4] = [REGION, CHUNK_BYTES, isize::MAX as usize, usize::MAX];
    match random.u8(..10) {
        0 => random.u64(..) >> random.u8(..64),
        1 | 2 => (limits[random.usize(..4)] as u64).wrapping_add_signed(random.i64(-2..=2)),
        _ => random.u64(..5),
    }
}

fn identity(random: &mut Rng, known: &[u64]) -> u64 {
    match (random.choice(known), random.u8(..4)) {
        (None, _) | (_, 0) => number(random),
        (Some(id), 1) => id.wrapping_add_signed(random.i64(-8..=8)),
        (Some(&id), _) => id,
    }
}

/// `kind` is below [`KINDS`]. Records that always end the session have few of those.
fn senseless<'a>(kind: u8, random: &mut Rng, known: &[u64], text: &'a str) -> Record<'a> {
    let lane: u64 = if random.bool() { 1 } else { number(random) };
    let (chunk, id): (u64, u64) = (number(random), identity(random, known));
    let text: &str = &text[..text.floor_char_boundary(random.usize(..3) * random.usize(..1500))];
    let count: usize = match random.u8(..20) {
        0 => [0, CHUNK_PIECES, CHUNK_PIECES + 1, 5000][random.usize(..4)],
        _ => random.usize(1..3),
    };
    match kind {
        0 => Record::Bye,
        1 => Record::Refund(number(random)),
        2 => Record::Expect(id),
        3..5 => Record::Message(text.as_bytes()),
        5..7 => Record::Pool {
            tag: text,
            rights: random.u32(..),
            regions: (0..count).map(|_| number(random).max(1)).collect(),
        },
        7..10 => Record::OpenLane {
            lane,
            rail: (number(random) / 4) as u8,
            pool: number(random) as u32,
        },
        10..16 => {
            let is_staged: bool = random.bool();
            let count: usize = [count, 2 - usize::from(is_staged)][random.usize(..2)];
            Record::Keys {
                lane,
                is_near: random.bool(),
                is_staged,
                keys: (0..count)
                    .map(|_| (number(random), number(random) as u32))
                    .collect(),
            }
        }
        16..20 => Record::CloseLane(lane),
        20..24 => Record::LaneClosed { lane, reason: text },
        24..27 => Record::Progress {
            transfer: id,
            moved: number(random),
        },
        27..34 => Record::Ended {
            transfer: id,
            moved: number(random),
            outcome: match random.u8(..4) {
                0 => Outcome::Landed,
                1 => Outcome::Cancelled,
                2 => Outcome::TimedOut,
                _ => Outcome::Failed(text.into()),
            },
            notice: random.bool().then_some(text.as_bytes()),
        },
        34..38 => Record::Cancel(id),
        38..42 => Record::Stopped(id),
        42..49 => Record::Reserve {
            lane,
            chunk,
            is_read: random.bool(),
            pieces: (0..count)
                .map(|_| [number(random) / 3, number(random), number(random)])
                .map(|[region, offset, length]| (region as usize, offset, length as usize))
                .collect(),
        },
        49..55 => Record::Reserved {
            lane,
            chunk,
            offset: number(random),
        },
        55..59 => Record::Release { lane, chunk },
        _ => Record::Stored { lane, chunk },
    }
}

/// Reads and writes between each side's pool and the other's, of three chunks each.
async fn lists(peers: &[Peer; 2], pools: &[SharedPool; 2]) -> Vec<PageList> {
    let pages = (0..2 * CHUNK_PIECES + 1).map(|it| Page::new(it * 200, it as u64 * 250, 100));
    let mut lists: Vec<PageList> = Vec::new();
    for side in [0, 1] {
        peers[1 - side].share(&pools[1 - side], "pool").unwrap();
        let remote = peers[side].pool("pool").await.unwrap();
        lists.push(remote.prepare_read(&pools[side], pages.clone()).unwrap());
        lists.push(remote.prepare_write(&pools[side], pages.clone()).unwrap());
    }
    lists
}

async fn play(seed: u64, nodes: &[Node; 2], pools: &[SharedPool; 2], copier: &LateCopier) {
    let (mut random, text): (Rng, String) = (Rng::with_seed(seed), "\u{20ac}\n".repeat(800));
    let peers: [Peer; 2] = pair(nodes).await;
    let lists: Vec<PageList> = lists(&peers, pools).await;
    let (mut transfers, mut known): (Vec<Transfer>, Vec<u64>) = (Vec::new(), Vec::new());
    let liar: &Peer = &peers[random.usize(..2)];
    // With all kinds from the start, few sessions would live to be busy.
    let kinds: [u8; 3] = [(); 3].map(|()| random.u8(..KINDS));
    let first_lie: usize = random.usize(..2) * STEPS / 2;
    for step in 0..STEPS {
        let (peer, list) = (&peers[random.usize(..2)], &lists[random.usize(..4)]);
        let started = match random.u8(..16) {
            0..3 => list.start_with(TransferOptions::new().notice("notice")),
            3 => list.start_with(TransferOptions::new().expected_as(identity(&mut random, &known))),
            4 => peer.expect(Duration::from_millis(random.u64(..20))),
            5 if !transfers.is_empty() => {
                drop(transfers.swap_remove(random.usize(..transfers.len())));
                continue;
            }
            5..9 => {
                tokio::time::sleep(Duration::ZERO).await;
                continue;
            }
            9..11 => {
                copier.end_copies();
                tokio::task::yield_now().await;
                continue;
            }
            _ if step < first_lie => continue,
            _ => {
                let kind: u8 = kinds[random.usize(..3)];
                let record: Record<'_> = senseless(kind, &mut random, &known, &text);
                let times: usize = [2, MAX_LANE_CHUNKS + 1]
                    .get(random.usize(..16))
                    .map_or(1, |&it| it);
                let _ =
                    liar.with(|session, _| (0..times).for_each(|_| session.stream.push(&record)));
                continue;
            }
        };
        known.extend(started.as_ref().map(Transfer::id));
        transfers.extend(started);
    }
    for transfer in &transfers {
        transfer.cancel().await.unwrap();
    }
    for peer in &peers {
        let _however_it_ends = peer.close().await;
    }
}

#[test]
fn senseless_records_harm_only_their_own_session() {
    run(async || {
        let (nodes, copier) = ([node(), node()], LateCopier::default());
        let make = |is_staged: bool| {
            nodes.each_ref().map(|node| {
                let pool: SharedPool = pool(node, Rights::READ_WRITE);
                if is_staged {
                    copier.stage(pool.memory_for(node).unwrap(), node.device());
                }
                pool
            })
        };
        let kinds: [[SharedPool; 2]; 2] = [make(false), make(true)];
        for seed in 0..SEEDS {
            println!("seed {seed}");
            let pools = [0, 1].map(|side| kinds[(seed >> side & 1) as usize][side].clone());
            in_time(play(seed, &nodes, &pools, &copier)).await;
        }
        // The nodes have survived, and have their slots back.
        for pools in &kinds {
            let peers: [Peer; 2] = pair(&nodes).await;
            for list in lists(&peers, pools).await {
                let transfer: Transfer = list.start().unwrap();
                let wait = || tokio::time::timeout(Duration::from_millis(1), transfer.wait());
                let outcome = in_time(async {
                    loop {
                        copier.end_copies();
                        if let Ok(outcome) = wait().await {
                            return outcome;
                        }
                    }
                });
                outcome.await.unwrap();
            }
        }
    });
}

#[test]
fn lanes_that_are_closed_while_they_are_dialed_count_against_the_limit() {
    run(async || {
        let [dialer, _listener] = pair(&[node(), node()]).await;
        dialer
            .share(&pool(dialer.node(), Rights::READ), "pool")
            .unwrap();
        let errands = dialer.with(|session, engine| {
            for lane in 0..2 * MAX_LANES as u64 {
                session.take_lane_request(lane, 0, 0, engine).unwrap();
                session.close_served(lane, "", engine);
            }
            let next = || match session.poll_errand(Waker::noop(), &mut engine.wakeups) {
                Poll::Ready(errand) => errand,
                Poll::Pending => None,
            };
            Vec::from_iter(std::iter::from_fn(next))
        });
        assert_eq!(errands.unwrap().len(), MAX_LANES);
    });
}

/// The serving end and the other of a lane that neither session has taken yet.
async fn loose_lane(peers: &[Peer; 2], pools: &[SharedPool; 2]) -> Result<[Connection; 2]> {
    let nodes = peers.each_ref().map(Peer::node);
    let [serving, other] = [0, 1].map(|side| {
        let session = peers[side].with(|session, _| session.key).unwrap();
        let memory = pools[side].memory_for(nodes[side]).unwrap();
        let registration = memory.on(nodes[side].device()).unwrap();
        (Options::new().peer_timeout(Duration::MAX)).for_lane(session, &registration, side == 0)
    });
    let listener = nodes[0].listen_with("127.0.0.1:0", &serving).await?;
    let dialed = nodes[1].connect_with(listener.local_address(), &other);
    let dialed = dialed.await?;
    Ok([listener.accept().await?, dialed])
}

#[test]
fn a_lane_that_no_session_takes_ends_at_once() {
    run(async || {
        let peers = pair(&[node(), node()]).await;
        let pools = peers.each_ref().map(|it| pool(it.node(), Rights::READ));
        let [serving, other] = loose_lane(&peers, &pools).await.unwrap();
        drop(serving);
        assert_eq!(peers[0].node().connections(), 1);
        in_time(other.closed()).await.unwrap_err();
    });
}

#[test]
fn closing_ends_the_lanes_that_are_still_being_made_and_refuses_more() {
    run(async || {
        let peers = [pair(&[node(), node()]).await, pair(&[node(), node()]).await];
        // The far end belongs to another session, so it is not what ends the lane.
        let [[owner, _], [far, _]] = &peers;
        let ends = [owner.clone(), far.clone()];
        let pools = ends.each_ref().map(|it| pool(it.node(), Rights::READ));
        let [_serving, other] = loose_lane(&ends, &pools).await.unwrap();
        owner.close().await.unwrap();
        let error = in_time(other.closed()).await.unwrap_err();
        assert!(error.to_string().contains("being removed"), "{error}");
        let error = loose_lane(&ends, &pools).await.unwrap_err();
        assert!(error.to_string().contains("closed"), "{error}");
    });
}
