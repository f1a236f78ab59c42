//! What may overtake what.

use std::cell::Cell;
use std::future::pending;
use std::pin::pin;

use futures_util::future::{LocalBoxFuture, join, join_all, join3, join4, select};
use futures_util::{AsyncWriteExt, FutureExt};
use rdma_kit::net::{Connection, Error, Node, Offer, Options, Page, RemoteMemory, Stream, Stripes};
use rdma_kit::{Buffer, Rights};

use super::rig::*;
use crate::support::assert_mentions;
use crate::support::iwarp::cause_unless_lost;

/// Many times what [`narrow`] lets onto the device.
pub const SIZE: usize = 64 << 10;

pub fn narrow() -> Options {
    options().send_depth(8).bytes_in_flight(1000)
}

/// Zeroed memory of the server's, and the client's lease of it.
pub async fn target(client: &Connection, server: &Connection) -> (Offer<Buffer>, RemoteMemory) {
    let offer = server.offer(holding(server, &[0; SIZE]), Rights::READ_WRITE);
    (offer.await.unwrap(), client.next_offer().await.unwrap())
}

/// Polls it once, which must not end it.
pub fn start<'a, T>(future: impl Future<Output = T> + 'a) -> LocalBoxFuture<'a, T> {
    let mut future = future.boxed_local();
    assert!((&mut future).now_or_never().is_none(), "it had to wait");
    future
}

fn count(offer: &Offer<Buffer>, value: u8) -> usize {
    let mut bytes = vec![0; SIZE];
    offer.copy_out(0, &mut bytes).unwrap();
    bytes.iter().filter(|&&byte| byte == value).count()
}

fn pages() -> impl Iterator<Item = Page> {
    (0..SIZE)
        .step_by(256)
        .map(|offset| Page::new(offset, offset as u64, 256))
}

#[derive(Clone, Copy, Debug)]
enum Write {
    Long,
    WithImmediate,
    Paged,
    ManySmall,
}

const WRITES: [Write; 4] = [
    Write::Long,
    Write::WithImmediate,
    Write::Paged,
    Write::ManySmall,
];

impl Write {
    async fn fill(self, client: &Connection, remote: &RemoteMemory, value: u8) {
        let source = holding(client, &[value; SIZE]).freeze();
        match self {
            Self::Long => drop(client.write(source, remote).await.unwrap()),
            Self::WithImmediate => {
                let writing = client.write_with_immediate(source, remote, 1);
                writing.await.unwrap();
            }
            Self::Paged => {
                let writing = client.write_pages(source, remote, pages(), 1);
                writing.await.unwrap();
            }
            Self::ManySmall => {
                let (source, step) = (source.slice(0..256).unwrap(), 256);
                let parts = (0..SIZE as u64).step_by(step);
                let parts = Vec::from_iter(parts.map(|at| remote.slice(at..).unwrap()));
                let mut writes = Vec::from_iter(
                    (parts.iter()).map(|part| client.write(source.clone(), part).boxed_local()),
                );
                // `join_all` need not start so many in its first poll.
                writes.retain_mut(|write| write.now_or_never().map(Result::unwrap).is_none());
                for write in writes {
                    write.await.unwrap();
                }
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Signal {
    Message,
    LongMessage,
    Bytes,
    Notice,
    Finish,
}

impl Signal {
    async fn give(self, client: &Connection, remote: &RemoteMemory) {
        match self {
            Self::Message => client.send(b"done").await.unwrap(),
            Self::LongMessage => client.send(&[7; 10_000]).await.unwrap(),
            Self::Bytes => {
                let mut stream = Stream::from(client.clone());
                stream.write_all(b"done").await.unwrap();
            }
            Self::Notice => {
                let writing = client.write_with_immediate(empty(client, 0), remote, 2);
                writing.await.unwrap();
            }
            Self::Finish => client.finish().await.unwrap(),
        }
    }
}

/// Reads up to the first thing that is not the notice of a [`Write`].
async fn await_signal(server: &Connection) {
    while (server.receive().await.unwrap()).is_some_and(|message| message.immediate() == Some(1)) {}
}

fn no_signal_overtakes_a_write_even_if_its_future_is_dropped() {
    use Signal::*;
    on_one_runtime(async || {
        let nodes = [(); 2].map(|()| Node::new().unwrap());
        for signal in [Message, LongMessage, Bytes, Notice, Finish] {
            let cases = WRITES.map(|write| (write, false)).into_iter();
            for (write, drops) in cases.chain([(Write::Long, true), (Write::Paged, true)]) {
                let (client, server) = pair_on(&nodes[0], &nodes[1], &narrow()).await;
                let (offer, remote) = target(&client, &server).await;
                let writing = Some(start(write.fill(&client, &remote, 1))).filter(|_| !drops);
                let checking = async {
                    await_signal(&server).await;
                    assert_eq!(count(&offer, 1), SIZE, "{signal:?} after {write:?}");
                };
                join3(signal.give(&client, &remote), checking, join_all(writing)).await;
            }
        }
    });
}

fn a_raw_message_follows_a_write_too() {
    on_each_runtime(async || {
        let (client, server) = pair_with(&narrow().raw()).await;
        let memory = holding(&server, &[0; SIZE]);
        let grant = server.grant(memory, Rights::WRITE).await.unwrap();
        assert_works(&server, &client).await;
        let remote = grant.remote().into();
        let checking = async {
            await_signal(&server).await;
            assert_eq!(grant.load(SIZE - 8).unwrap().to_ne_bytes(), [1; 8]);
        };
        let writing = Write::Long.fill(&client, &remote, 1);
        join3(writing, Signal::Message.give(&client, &remote), checking).await;
    });
}

fn no_write_or_read_overtakes_a_write() {
    on_one_runtime(async || {
        let (client, server) = pair_with(&narrow()).await;
        let (offer, remote) = target(&client, &server).await;
        let end = remote.slice(SIZE as u64 - 8..).unwrap();
        for first in WRITES {
            for second in WRITES {
                let read = client.read(empty(&client, 8), &end);
                let writes = join(
                    first.fill(&client, &remote, 1),
                    second.fill(&client, &remote, 2),
                );
                assert_eq!(join(writes, read).await.1.unwrap()[..], [2; 8]);
                assert_eq!(count(&offer, 2), SIZE, "{second:?} after {first:?}");
            }
            let small = client.write(holding(&client, &[3; 8]), &end);
            join(first.fill(&client, &remote, 1), small)
                .await
                .1
                .unwrap();
            assert_eq!(count(&offer, 3), 8, "after {first:?}");
        }
    });
}

fn a_withdrawn_or_refused_write_holds_nothing_up() {
    on_one_runtime(async || {
        let (client, server) = pair_with(&narrow()).await;
        let (offer, remote) = target(&client, &server).await;
        let first = start(Write::Long.fill(&client, &remote, 1));
        let withdrawn = start(Write::Paged.fill(&client, &remote, 2));
        let refused = client.write(holding(&client, &[3; SIZE + 1]), &remote);
        assert_mentions(refused.await.unwrap_err(), "do not fit");
        let sending = start(client.send(b"done"));
        drop(withdrawn);
        let checking = async {
            assert_eq!(&next(&server).await[..], b"done");
            assert_eq!(count(&offer, 1), SIZE);
        };
        join3(sending, checking, first).await.0.unwrap();
    });
}

fn no_message_follows_a_write_that_the_device_refused() {
    on_one_runtime(async || {
        let (client, server) = pair_with(&narrow()).await;
        let lease = client.request_memory(SIZE, Rights::READ).await.unwrap();
        let forbidden = RemoteMemory::from(lease.region());
        let writing = client.write(holding(&client, &[1; SIZE]), &forbidden);
        let (written, sent) = join(writing, client.send(b"done")).await;
        assert_mentions(
            written.unwrap_err(),
            cause_unless_lost("refused the access"),
        );
        assert_mentions(sent.unwrap_err(), cause_unless_lost("refused the access"));
        let received = server.receive().await;
        assert!(matches!(received, Err(Error::Disconnected(_))));
    });
}

fn close_delivers_a_message_that_waited_for_a_write() {
    on_each_runtime(async || {
        let (client, server) = pair_with(&narrow()).await;
        let (mut offer, remote) = target(&client, &server).await;
        let ((), sent, closed, late) = join4(
            Write::Long.fill(&client, &remote, 1),
            client.send(b"done"),
            client.close(),
            client.send(b"late"),
        )
        .await;
        sent.and(closed).unwrap();
        assert!(matches!(late, Err(Error::Closed)));
        assert_eq!(&next(&server).await[..], b"done");
        assert_eq!(server.receive().await.unwrap(), None);
        let landed = offer.returned().await.unwrap_err().memory.unwrap();
        assert!(landed[..] == [1; SIZE]);
    });
}

fn close_waits_for_a_message_whose_task_is_late_but_not_for_ever() {
    on_one_runtime(async || {
        for is_polled in [true, false] {
            let (client, server) = pair_with(&narrow()).await;
            let (_offer, remote) = target(&client, &server).await;
            let writing = start(Write::Long.fill(&client, &remote, 1));
            let (sending, closing) = (start(client.send(b"done")), start(client.close()));
            writing.await;
            if is_polled {
                pause(4 * MOMENT).await;
                sending.await.and(closing.await).unwrap();
                assert_eq!(&next(&server).await[..], b"done");
            } else {
                closing.await.unwrap();
                assert!(matches!(sending.await, Err(Error::Closed)));
            }
            assert_eq!(server.receive().await.unwrap(), None);
        }
    });
}

fn endless_writes_starve_neither_a_message_nor_a_finish() {
    const ROUNDS: usize = 20;
    on_one_runtime(async || {
        for signal in [Signal::Message, Signal::Finish] {
            let (client, server) = pair_with(&narrow().window(1)).await;
            let ((_offer, remote), notices) = (target(&client, &server).await, Cell::new(0));
            let writer = async || {
                for _ in 0..ROUNDS {
                    let source = holding(&client, &[1; 4000]);
                    if let Err(failed) = client.write_with_immediate(source, &remote, 1).await {
                        return assert!(matches!(failed.error, Error::Closed));
                    }
                }
            };
            let counting = async {
                let mut before = 0;
                while let Some(message) = server.receive().await.unwrap()
                    && message.written().is_some()
                {
                    before += 1;
                }
                notices.set(before);
            };
            let writers = join_all([(); 3].map(|()| writer()));
            let writers = start(writers).then(|_| pending::<()>());
            select(writers, pin!(join(signal.give(&client, &remote), counting))).await;
            assert!((3..ROUNDS).contains(&notices.get()), "{notices:?}");
        }
    });
}

fn a_message_that_cannot_go_or_is_not_polled_stops_no_write() {
    on_one_runtime(async || {
        let (client, server) = pair_with(&narrow().window(1)).await;
        let (offer, remote) = target(&client, &server).await;
        client.send(b"fills the window").await.unwrap();
        let neglected = start(client.send(b"neglected"));
        Write::Long.fill(&client, &remote, 1).await;
        assert_eq!(&next(&server).await[..], b"fills the window");
        Write::Paged.fill(&client, &remote, 2).await;
        assert_eq!(next(&server).await.immediate(), Some(1));
        assert_eq!(count(&offer, 2), SIZE);
        neglected.await.unwrap();
        assert_eq!(&next(&server).await[..], b"neglected");
    });
}

fn new_bytes_do_not_take_the_place_of_an_abandoned_stream_write() {
    on_one_runtime(async || {
        let (client, server) = pair_with(&narrow()).await;
        let (offer, remote) = target(&client, &server).await;
        let mut stream = Stream::from(client.clone());
        let first = start(Write::Long.fill(&client, &remote, 1));
        drop(start(stream.write(b"abandoned")));
        let second = start(Write::Long.fill(&client, &remote, 2));
        let checking = async {
            assert_eq!(&next(&server).await[..], b"done");
            assert_eq!(count(&offer, 2), SIZE);
        };
        let (written, ..) = join4(stream.write(b"done"), checking, first, second).await;
        assert_eq!(written.unwrap(), 4);
    });
}

fn nothing_overtakes_a_striped_write_on_a_faster_lane() {
    require_soft0();
    on_one_runtime(async || {
        let [fast, slow, there] = [(); 3].map(|()| Node::new().unwrap());
        let (near, far) = pair_on(&fast, &there, &options()).await;
        let (slow_near, slow_far) = pair_on(&slow, &there, &options()).await;
        let client = Stripes::new([near.clone(), slow_near]).unwrap();
        let server = Stripes::new([far.clone(), slow_far]).unwrap();
        let offer = server.offer(holding(&far, &[0; SIZE]), Rights::WRITE);
        let (offer, remote) = (offer.await.unwrap(), [client.next_offer().await.unwrap()]);
        let striped = async |value: u8, halves: [usize; 2]| {
            let lanes = client.lanes().iter();
            let sources = lanes.map(|lane| holding(lane, &[value; SIZE / 2]).freeze());
            let (sources, half) = (Vec::from_iter(sources), SIZE / 2);
            let pages = halves.map(|index| Page::new(0, (index * half) as u64, half));
            let writing = client.write_pages(&sources, &remote, pages, 1);
            writing.await.unwrap();
        };

        faults(&slow).hold_transfers(true);
        drop(start(striped(1, [0, 1])));
        drop(start(striped(2, [0, 1])));
        eventually("the same lane goes on", || count(&offer, 2) == SIZE / 2).await;
        drop(start(striped(3, [1, 0])));
        let mut sending = start(near.send(b"done"));
        assert!(within(MOMENT, &mut sending).await.is_none());
        assert_eq!(count(&offer, 3), 0);
        faults(&slow).hold_transfers(false);
        join(sending, await_signal(&far)).await.0.unwrap();
        assert_eq!(count(&offer, 3), SIZE);

        faults(&slow).hold_transfers(true);
        drop(start(striped(4, [0, 1])));
        let mut sending = start(near.send(b"done"));
        let mut writing = start(near.write(holding(&near, &[5; SIZE]), &remote[0]));
        assert!(
            within(MOMENT, join(&mut sending, &mut writing))
                .await
                .is_none()
        );
        assert_eq!(count(&offer, 5), 0);
        faults(&slow).hold_transfers(false);
        let (sent, written) = join(sending, writing).await;
        sent.unwrap();
        written.unwrap();
        assert_eq!(count(&offer, 5), SIZE);
    });
}

roles!(TESTS:
    no_signal_overtakes_a_write_even_if_its_future_is_dropped,
    a_raw_message_follows_a_write_too,
    no_write_or_read_overtakes_a_write,
    a_withdrawn_or_refused_write_holds_nothing_up,
    no_message_follows_a_write_that_the_device_refused,
    close_delivers_a_message_that_waited_for_a_write,
    close_waits_for_a_message_whose_task_is_late_but_not_for_ever,
    endless_writes_starve_neither_a_message_nor_a_finish,
    a_message_that_cannot_go_or_is_not_polled_stops_no_write,
    new_bytes_do_not_take_the_place_of_an_abandoned_stream_write,
    nothing_overtakes_a_striped_write_on_a_faster_lane,
);
