//! Paged reads and writes, on one connection and striped.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rdma_kit::net::{Connection, Message, Node, Page, Stripes};
use rdma_kit::{DeviceBuffer, Rights};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::rig::*;
use crate::support::{assert_mentions, pattern};

const PAGE: usize = 200;
const PAGES: usize = 2000;
const BYTES: usize = PAGE * PAGES;

/// A source, pages that shuffle it, and what the target must then hold.
fn shuffle(seed: u64) -> (Vec<u8>, Vec<Page>, Vec<u8>) {
    let mut order = Vec::from_iter(0..PAGES);
    fastrand::Rng::with_seed(seed).shuffle(&mut order);
    let (source, mut expected) = (pattern(seed, BYTES), vec![0; BYTES]);
    let pages = Vec::from_iter((0..).zip(order).map(|(from, to)| {
        expected[to * PAGE..][..PAGE].copy_from_slice(&source[from * PAGE..][..PAGE]);
        Page::new(from * PAGE, (to * PAGE) as u64, PAGE)
    }));
    (source, pages, expected)
}

fn assert_notice(notice: &Message, immediate: u32, bytes: usize) {
    assert_eq!(
        (notice.immediate(), notice.written()),
        (Some(immediate), Some(bytes as u64))
    );
}

fn thousands_of_pages_have_landed_when_their_one_notice_comes() {
    on_each_runtime(async || {
        let (client, server) = pair().await;
        let offer = server
            .offer(holding(&server, &vec![0; BYTES]), Rights::WRITE)
            .await
            .unwrap();
        let remote = client.next_offer().await.unwrap();
        let (source, pages, expected) = shuffle(1);
        let checking = async {
            assert_notice(&next(&server).await, 77, BYTES);
            let mut landed = vec![0; BYTES];
            offer.copy_out(0, &mut landed).unwrap();
            assert!(landed == expected);
        };
        let writing = client.write_pages(holding(&client, &source), &remote, pages, 77);
        let buffer = futures_util::future::join(writing, checking)
            .await
            .0
            .unwrap();
        assert!(buffer[..] == source);

        for bad in [
            Page::new(BYTES, 0, 1),
            Page::new(0, BYTES as u64, 1),
            Page::new(1, 1, usize::MAX),
        ] {
            let pages = [Page::new(0, 0, 8), bad];
            let refused = client
                .write_pages(holding(&client, &[0; 8]), &remote, pages, 1)
                .await;
            assert_mentions(refused.unwrap_err(), "lies outside");
        }
        client.write_pages(buffer, &remote, [], 78).await.unwrap();
        assert_notice(&next(&server).await, 78, 0);
        assert_eq!(offer.load(0).unwrap().to_ne_bytes(), expected[..8]);
    });
}

fn raw_mode_ends_pages_with_an_immediate() {
    on_one_runtime(async || {
        let (client, server) = pair_with(&options().raw()).await;
        let grant = server
            .grant(holding(&server, b"......"), Rights::WRITE)
            .await
            .unwrap();
        assert_works(&server, &client).await;
        let pages = [Page::new(0, 4, 2), Page::new(2, 0, 2)];
        client
            .write_pages(holding(&client, b"abcd"), &grant.remote().into(), pages, 3)
            .await
            .unwrap();
        assert_notice(&next(&server).await, 3, 0);
        let mut landed = [0; 6];
        grant.copy_out(0, &mut landed).unwrap();
        assert_eq!(&landed, b"cd..ab");
    });
}

async fn stripes(nodes: [(&Node, &Node); 3]) -> (Stripes, Stripes) {
    let (mut near, mut far) = (Vec::new(), Vec::new());
    for (here, there) in nodes {
        let (client, server) = pair_on(here, there, &options()).await;
        near.push(client);
        far.insert(0, server);
    }
    (Stripes::new(near).unwrap(), Stripes::new(far).unwrap())
}

fn a_striped_write_gives_one_notice() {
    on_each_runtime(async || {
        let (here, there) = (Node::new().unwrap(), Node::new().unwrap());
        let (client, server) = stripes([(&here, &there); 3]).await;
        let target = holding(&server.lanes()[0], &vec![0; BYTES]);
        let mut offer = server.offer(target, Rights::WRITE).await.unwrap();
        let remote = [client.next_offer().await.unwrap()];
        let (source, pages, expected) = shuffle(2);
        let source = [holding(&client.lanes()[0], &source).freeze()];
        client
            .write_pages(&source, &remote, pages, 5)
            .await
            .unwrap();
        assert_notice(&server.receive().await.unwrap().unwrap(), 5, BYTES);
        drop(remote);
        assert!(offer.returned().await.unwrap()[..] == expected);
        client.lanes()[1].send(b"plain").await.unwrap();
        assert_eq!(&server.receive().await.unwrap().unwrap()[..], b"plain");
        drop(client);
        assert_eq!(server.receive().await.unwrap(), None);
    });
}

fn pages_are_read_on_one_connection_and_on_stripes() {
    on_each_runtime(async || {
        let (client, server) = (Node::new().unwrap(), Node::new().unwrap());
        let (reader, owner) = stripes([(&client, &server); 3]).await;
        let (source, pages, expected) = shuffle(3);
        let _offer = owner
            .offer(holding(&owner.lanes()[0], &source), Rights::READ)
            .await
            .unwrap();
        let (remote, lane) = (reader.next_offer().await.unwrap(), &reader.lanes()[1]);
        let read = async |is_striped, pages: &[Page]| {
            let (target, pages) = (holding(lane, &vec![7; BYTES + 3]), pages.iter().copied());
            match is_striped {
                true => reader.read_pages(target, &remote, pages).await,
                false => lane.read_pages(target, &remote, pages).await,
            }
        };
        for is_striped in [false, true] {
            assert!(
                read(is_striped, &pages).await.unwrap()[..] == [&expected[..], &[7; 3]].concat()
            );
            for (bad, cause) in [
                (Page::new(BYTES, 8, 1), "lies outside"),
                (Page::new(0, BYTES as u64, 4), "lies outside"),
                (Page::new(100, 7, 2), "overlap"),
            ] {
                let refused = read(is_striped, &[Page::new(0, 0, 8), bad])
                    .await
                    .unwrap_err();
                assert_mentions(&refused, cause);
                assert!(refused.memory.unwrap()[..] == vec![7; BYTES + 3]);
            }
        }
        let frozen = lane
            .read_pages(holding(lane, b"x").freeze(), &remote, [])
            .await;
        assert_mentions(frozen.unwrap_err(), "into a `Buffer`");
        let foreign = lane
            .read_pages(holding(&owner.lanes()[0], b"x"), &remote, [])
            .await;
        assert_mentions(foreign.unwrap_err(), "another protection domain");
    });
}

fn offers_carry_their_tags() {
    on_one_runtime(async || {
        let (client, server) = (Node::new().unwrap(), Node::new().unwrap());
        let (holder, owner) = stripes([(&client, &server); 3]).await;
        let (lane, rights) = (&owner.lanes()[0], Rights::READ);
        let _offers = [
            lane.offer_tagged(holding(lane, b"a"), rights, u64::MAX)
                .await,
            lane.offer(holding(lane, b"b"), rights).await,
            owner.offer_tagged(holding(lane, b"c"), rights, 0).await,
        ];
        for tag in [Some(u64::MAX), None, Some(0)] {
            assert_eq!(holder.next_offer().await.unwrap().tag(), tag);
        }
    });
}

fn an_offer_of_stripes_works_on_each_of_their_lanes_and_on_no_other_connection() {
    on_one_runtime(async || {
        let (here, there) = (Node::new().unwrap(), Node::new().unwrap());
        let (client, server) = stripes([(&here, &there); 3]).await;
        let (outsider, _far_end) = pair_on(&here, &there, &options()).await;
        let memory = holding(&server.lanes()[0], &[0]);
        let offer = server.offer(memory, Rights::READ_WRITE).await.unwrap();
        let remote = client.next_offer().await.unwrap();
        for (lane, count) in client.lanes().iter().zip(0..) {
            assert_eq!(
                lane.read(empty(lane, 1), &remote).await.unwrap()[..],
                [count]
            );
            lane.write(holding(lane, &[count + 1]), &remote)
                .await
                .unwrap();
        }
        let refused = outsider.read(empty(&outsider, 1), &remote).await;
        assert_mentions(refused.unwrap_err(), "another connection");
        assert_eq!(offer.recall().await.unwrap()[..], [3]);
        for lane in client.lanes() {
            let late = lane.read(empty(lane, 1), &remote).await;
            assert_mentions(late.unwrap_err(), "lease on the remote memory is over");
        }

        let lone = server.lanes()[0].offer(holding(&server.lanes()[0], &[0]), Rights::READ);
        let (_offer, remote) = (lone.await.unwrap(), client.next_offer().await.unwrap());
        let other = &client.lanes()[0];
        let refused = other.read(empty(other, 1), &remote).await;
        assert_mentions(refused.unwrap_err(), "another connection");
    });
}

/// The software device takes a sealed memfd for a dma-buf.
fn dma_buf(bytes: &[u8]) -> File {
    let file = File::from(memfd_create("dma-buf", MemfdFlags::ALLOW_SEALING).unwrap());
    file.write_all_at(bytes, 0).unwrap();
    fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    file
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; BYTES];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

fn view(lane: &Connection, file: &File) -> DeviceBuffer {
    DeviceBuffer::from_dma_buf(lane.domain(), file, 0, BYTES).unwrap()
}

fn dma_bufs_are_striped_across_devices_and_the_notice_waits_for_the_slowest() {
    require_soft0();
    on_one_runtime(async || {
        let nodes = [(); 6].map(|()| Node::new().unwrap());
        let (client, server) =
            stripes([0, 2, 4].map(|index| (&nodes[index], &nodes[index + 1]))).await;
        let (source, pages, expected) = shuffle(3);
        let (source, target) = (dma_buf(&source), dma_buf(&vec![0; BYTES]));
        let refused = server
            .offer(view(&server.lanes()[0], &target), Rights::WRITE)
            .await;
        assert_mentions(refused.unwrap_err(), "different protection domains");
        let (mut offers, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        for lane in server.lanes() {
            offers.push(
                lane.offer(view(lane, &target), Rights::READ_WRITE)
                    .await
                    .unwrap(),
            );
        }
        for lane in client.lanes() {
            sources.push(view(lane, &source));
            targets.push(lane.next_offer().await.unwrap());
        }
        faults(&nodes[2]).hold_transfers(true);
        assert!(
            within(MOMENT, client.write_pages(&sources, &targets, pages, 6))
                .await
                .is_none()
        );
        assert!(within(MOMENT, server.receive()).await.is_none());
        faults(&nodes[2]).hold_transfers(false);
        assert_notice(&server.receive().await.unwrap().unwrap(), 6, BYTES);
        assert!(contents(&target) == expected);
    });
}

fn a_long_read_lands_in_a_dma_buf() {
    require_soft0();
    on_one_runtime(async || {
        let (client, server) = pair_with(&options().bytes_in_flight(100_000)).await;
        let (bytes, file) = (pattern(4, BYTES), dma_buf(&vec![0; BYTES]));
        let _offer = server
            .offer(holding(&server, &bytes).freeze(), Rights::READ)
            .await
            .unwrap();
        let remote = client.next_offer().await.unwrap();
        client.read(view(&client, &file), &remote).await.unwrap();
        assert!(contents(&file) == bytes);
    });
}

roles!(TESTS:
    thousands_of_pages_have_landed_when_their_one_notice_comes,
    raw_mode_ends_pages_with_an_immediate,
    a_striped_write_gives_one_notice,
    pages_are_read_on_one_connection_and_on_stripes,
    offers_carry_their_tags,
    an_offer_of_stripes_works_on_each_of_their_lanes_and_on_no_other_connection,
    dma_bufs_are_striped_across_devices_and_the_notice_waits_for_the_slowest,
    a_long_read_lands_in_a_dma_buf,
);
