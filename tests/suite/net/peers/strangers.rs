//! A peer that speaks the records by hand, to try keys that it was not given and to break the rules.

use rdma_kit::RemoteRegion;
use rdma_kit::net::{Connection, PeerListener, RemoteMemory};
use serde::Serialize;

use super::*;
use crate::net::impostor::{HELLO, frame};
use crate::net::rig::{empty, holding, next, on_one_runtime};
use crate::support::harness::skip;
use crate::support::{assert_mentions, iwarp};

roles!(TESTS:
    a_key_works_only_on_lanes_to_its_own_pool,
    a_pool_that_only_writes_to_a_peer_is_not_open_to_it,
    records_that_break_the_rules_end_that_peer_alone,
);

// The kinds of records.
const MESSAGE: u8 = 0;
const REFUND: u8 = 1;
const POOL: u8 = 2;
const OPEN_LANE: u8 = 3;
const KEYS: u8 = 4;
const EXPECT: u8 = 7;

type Keys = (u8, u64, bool, bool, Vec<(u64, u32)>);

struct Stranger {
    rail: Connection,
    secret: [u8; 16],
    place: std::net::SocketAddr,
    sent: u64,
}

fn encoded(value: impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(&value).unwrap()
}

fn token(purpose: impl Serialize) -> Options {
    options().token([&b"RPEER1"[..], &encoded(purpose)].concat())
}

impl Stranger {
    async fn join(listener: &PeerListener) -> (Self, Peer) {
        let (secret, place) = (fastrand::u128(..).to_le_bytes(), listener.local_address());
        let options = token((0u8, secret, 0u8, 0u8, None::<u64>));
        let rail = Node::new()
            .unwrap()
            .connect_with(place, &options)
            .await
            .unwrap();
        (
            Self {
                rail,
                secret,
                place,
                sent: 0,
            },
            listener.accept().await.unwrap(),
        )
    }

    async fn lane(&self, id: u64, pool: u32, is_own: bool) -> rdma_kit::net::Result<Connection> {
        // It is raw, because a plain connection would not take a lane's first frame.
        let purpose = [
            &b"RPEER1"[..],
            &encoded((2u8, self.secret, id, 0u8, pool, is_own)),
        ]
        .concat();
        let hello = [
            &HELLO[..HELLO.len() - 2],
            &(purpose.len() as u16).to_le_bytes(),
            &purpose,
        ]
        .concat();
        let options = options().raw().token(hello);
        let lane = self.rail.node().connect_with(self.place, &options).await?;
        // On iWARP the listener waits for a first frame.
        lane.send(&frame(6, &[], &[])).await.map(|()| lane)
    }

    async fn say(&mut self, record: &[u8]) {
        for bytes in [&(record.len() as u32).to_le_bytes(), record]
            .concat()
            .chunks(1 << 16)
        {
            // It may have been thrown out already.
            let _ = self
                .rail
                .send(&[&self.sent.to_le_bytes(), &[0; 8], bytes].concat())
                .await;
            self.sent += bytes.len() as u64;
        }
    }

    /// The records that it waits for are short, and each is the last of its piece.
    async fn hear(&self, kind: u8) -> Vec<u8> {
        loop {
            let piece = next(&self.rail).await;
            let mut rest = &piece[16..];
            while let Some((length, after)) = rest.split_first_chunk() {
                let record;
                (record, rest) = after.split_at(u32::from_le_bytes(*length) as usize);
                if record[0] == kind {
                    return record.into();
                }
            }
        }
    }

    async fn keys(&self) -> RemoteMemory {
        let (.., keys): Keys = postcard::from_bytes(&self.hear(KEYS).await).unwrap();
        RemoteMemory::from(RemoteRegion {
            address: keys[0].0,
            length: 8,
            key: keys[0].1,
        })
    }
}

async fn can_read(connection: &Connection, memory: &RemoteMemory) -> bool {
    connection.read(empty(connection, 8), memory).await.is_ok()
}

fn a_key_works_only_on_lanes_to_its_own_pool() {
    on_one_runtime(async || {
        let node = Node::new().unwrap();
        let listener = node.listen_for_peers(loopback(), &options()).await.unwrap();
        let (secret, public) = (
            filled(&node, 1, 8, Rights::READ),
            zeroed(&node, 8, Rights::READ_WRITE),
        );
        let ((friend, to_friend), (other, to_other)) = (
            Stranger::join(&listener).await,
            Stranger::join(&listener).await,
        );
        to_friend.share(&secret, "secret").unwrap();
        let reason = match iwarp::is_used() {
            true => "rejected the connection",
            false => "not wanted",
        };
        assert_mentions(other.lane(1, 0, true).await.unwrap_err(), reason);
        to_other.share(&public, "public").unwrap();

        let lane = friend.lane(1, 0, true).await.unwrap();
        let key = friend.keys().await;
        assert!(lane.read(empty(&lane, 8), &key).await.unwrap()[..] == pattern(1, 8));
        let others_lane = other.lane(1, 0, true).await.unwrap();
        assert!(can_read(&others_lane, &other.keys().await).await);
        assert!(!can_read(&others_lane, &key).await);
        assert!(!can_read(&other.rail, &key).await);

        // On iWARP a write that is refused may still complete.
        let _ = lane.write(holding(&lane, &[0; 8]), &key).await;
        assert!(!can_read(&lane, &key).await);
        assert!(contents(&secret) == pattern(1, 8));

        let again = friend.lane(2, 0, true).await.unwrap();
        assert!(can_read(&again, &friend.keys().await).await);
        to_friend.close().await.ok();
        assert!(!can_read(&again, &key).await);
    });
}

fn a_pool_that_only_writes_to_a_peer_is_not_open_to_it() {
    if iwarp::is_used() {
        skip("an iWARP queue pair cannot refuse remote access");
    }
    on_one_runtime(async || {
        let node = Node::new().unwrap();
        let listener = node.listen_for_peers(loopback(), &options()).await.unwrap();
        let pool = filled(&node, 1, 8, Rights::READ_WRITE);
        let ((friend, to_friend), (mut other, to_other)) = (
            Stranger::join(&listener).await,
            Stranger::join(&listener).await,
        );
        to_friend.share(&pool, "pool").unwrap();
        let _lane = friend.lane(1, 0, true).await.unwrap();
        let key = friend.keys().await;

        other
            .say(&encoded((POOL, "bait", Rights::WRITE.bits(), vec![8u64])))
            .await;
        let _write = to_other
            .pool("bait")
            .await
            .unwrap()
            .prepare_write(&pool, whole(8))
            .unwrap()
            .start()
            .unwrap();
        let (_, id, ..): (u8, u64, u8, u32) =
            postcard::from_bytes(&other.hear(OPEN_LANE).await).unwrap();
        assert!(!can_read(&other.lane(id, 0, false).await.unwrap(), &key).await);
    });
}

fn records_that_break_the_rules_end_that_peer_alone() {
    on_one_runtime(async || {
        let node = Node::new().unwrap();
        let listener = node.listen_for_peers(loopback(), &options()).await.unwrap();
        let honest = (
            node.add_peer(listener.address(), &options()).await.unwrap(),
            listener.accept().await.unwrap(),
        );
        let pool = |regions: Vec<u64>| encoded((POOL, "tag", 4u32, regions));
        for (records, cause) in [
            (vec![vec![200]], "malformed"),
            (vec![vec![]], "malformed"),
            (vec![vec![0; 2 << 20]], "above the size limit"),
            (
                vec![encoded((MESSAGE, vec![0u8; 600_000])); 3],
                "beyond the window",
            ),
            (vec![encoded((REFUND, 1u64))], "more than it was sent"),
            (vec![pool(vec![])], "beyond the limits"),
            (vec![pool(vec![u64::MAX, 2])], "beyond the limits"),
            (vec![pool(vec![1; 5000])], "beyond the limits"),
            (vec![pool(vec![1]); 257], "beyond the limits"),
            (
                vec![encoded((OPEN_LANE, 1u64, 0u8, 0u32))],
                "must dial itself",
            ),
            (vec![encoded((EXPECT, 6u64))], "out of order"),
        ] {
            let (mut stranger, peer) = Stranger::join(&listener).await;
            for record in records {
                stranger.say(&record).await;
            }
            assert_mentions(peer.closed().await.unwrap_err(), cause);
        }
        let (stranger, _peer) = Stranger::join(&listener).await;
        for (purpose, cause) in [
            (token((1u8, [0u8; 16], 1u8, 0u8)), "given this peer up"),
            (token((1u8, stranger.secret, 16u8, 0u8)), "at most 16 rails"),
            (
                token((2u8, stranger.secret, 1u64, 200u8, 0u32, true)),
                "rail is down",
            ),
        ] {
            assert_mentions(
                node.connect_with(stranger.place, &purpose)
                    .await
                    .unwrap_err(),
                cause,
            );
        }
        assert_go_on(&honest.0, &honest.1).await;
    });
}
