//! Peers, their shared pools and their transfers.

mod fences;
mod membership;
mod pools;
mod rails;
mod strangers;
mod transfers;

use std::time::Duration;

use rdma_kit::Rights;
use rdma_kit::net::{Node, Options, Page, PageList, Peer, RemotePool, SharedPool};

use super::rig::options;
use crate::support::harness::Role;
use crate::support::{loopback, pattern};

pub const PAGE: usize = 4096;
const NEVER: Duration = Duration::MAX;

pub fn tests() -> Vec<Role> {
    [
        pools::TESTS,
        transfers::TESTS,
        fences::TESTS,
        rails::TESTS,
        membership::TESTS,
        strangers::TESTS,
    ]
    .concat()
}

pub fn peers() -> Vec<Role> {
    [fences::PEERS, rails::PEERS, membership::PEERS].concat()
}

/// The dialer's handle and the listener's, each on a node of its own.
pub async fn pair() -> (Peer, Peer) {
    pair_on(&Node::new().unwrap(), &Node::new().unwrap(), &options()).await
}

pub async fn pair_on(dialer: &Node, listener: &Node, options: &Options) -> (Peer, Peer) {
    let listener = listener
        .listen_for_peers(loopback(), options)
        .await
        .unwrap();
    let dialed = dialer.add_peer(listener.address(), options).await.unwrap();
    (dialed, listener.accept().await.unwrap())
}

/// Runs `test` with either as the one that has dialed.
async fn both_ways(test: impl AsyncFn(Peer, Peer)) {
    let (dialer, listener) = pair().await;
    test(dialer, listener).await;
    let (dialer, listener) = pair().await;
    test(listener, dialer).await;
}

pub fn zeroed(node: &Node, bytes: usize, rights: Rights) -> SharedPool {
    SharedPool::builder()
        .regions(1, bytes)
        .rights(rights)
        .build(node)
        .unwrap()
}

pub fn filled(node: &Node, seed: u64, bytes: usize, rights: Rights) -> SharedPool {
    let pool = zeroed(node, bytes, rights);
    pool.copy_in(0, &pattern(seed, bytes)).unwrap();
    pool
}

pub fn contents(pool: &SharedPool) -> Vec<u8> {
    let mut bytes = vec![0; pool.regions().iter().sum::<u64>() as usize];
    pool.copy_out(0, &mut bytes).unwrap();
    bytes
}

/// `owner` and `user` are the two ends.
pub async fn share(owner: &Peer, pool: &SharedPool, user: &Peer) -> RemotePool {
    let tag = fastrand::u64(..).to_string();
    owner.share(pool, &tag).unwrap();
    user.pool(&tag).await.unwrap()
}

/// Starts a transfer, which must succeed.
pub async fn complete(list: &PageList) {
    list.start().unwrap().wait().await.unwrap();
}

pub fn whole(bytes: usize) -> [Page; 1] {
    [Page::new(0, 0, bytes)]
}

/// What `target` becomes.
pub fn after(mut target: Vec<u8>, source: &[u8], pages: &[Page]) -> Vec<u8> {
    for page in pages {
        target[page.target as usize..][..page.length]
            .copy_from_slice(&source[page.source..][..page.length]);
    }
    target
}

/// Pages of random lengths in random order, some of them neighbours, whose targets do not overlap.
pub fn scattered(seed: u64, bytes: usize, longest: usize) -> Vec<Page> {
    let (mut random, mut pages, mut target) =
        (fastrand::Rng::with_seed(seed), Vec::<Page>::new(), 0);
    while target + 2 * longest < bytes {
        let length = random.usize(..=longest);
        let next = pages.last().map(|last| last.source + last.length);
        let source = next.filter(|next| next + length <= bytes && random.bool());
        pages.push(Page::new(
            source.unwrap_or_else(|| random.usize(..=bytes - length)),
            target as u64,
            length,
        ));
        target += length + random.usize(..2) * random.usize(..longest);
    }
    random.shuffle(&mut pages);
    pages
}

/// A transfer each way, and a message.
pub async fn assert_go_on(one: &Peer, other: &Peer) {
    for (mover, owner) in [(one, other), (other, one)] {
        let (source, target) = (
            filled(owner.node(), 77, PAGE, Rights::READ),
            zeroed(mover.node(), PAGE, Rights::empty()),
        );
        let list = share(owner, &source, mover)
            .await
            .prepare_read(&target, whole(PAGE))
            .unwrap();
        complete(&list).await;
        assert!(contents(&target) == pattern(77, PAGE));
        mover.send(b"still there").await.unwrap();
        assert_eq!(&owner.receive().await.unwrap().unwrap()[..], b"still there");
    }
}
