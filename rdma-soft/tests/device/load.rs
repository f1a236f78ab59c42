//! Many messages, threads and connections.

use std::ptr::null_mut;
use std::thread;

use rdma_sys_gen::*;

use crate::rig::*;

/// Sends numbered messages of mixed sizes both ways until the rings and bulk areas have wrapped.
#[test]
fn streams_between_threads_arrive_whole_and_in_order() {
    const MESSAGES: u64 = 1500;
    const SLOT: usize = 20_000;
    let size = |number: u64| [8, 48, 100, 3000, 4097, SLOT][number as usize % 6];
    let body = |number: u64| number.to_ne_bytes().repeat(SLOT / 8)[..size(number)].to_vec();
    let (a, b) = pair(Options {
        bytes: 8 * SLOT,
        rnr_retry: 7,
        ..Options::default()
    });
    let stream = |end: &End, sleepy: bool| {
        let (outgoing, incoming) = (
            |number: u64| number as usize % 4 * SLOT,
            |number: u64| (4 + number as usize % 4) * SLOT,
        );
        let send = |number: u64| {
            end.write(outgoing(number), &body(number));
            end.post(
                request(IBV_WR_SEND, number),
                &[end.sge(outgoing(number), size(number))],
            );
        };
        let receive = |number: u64| end.receive(number, &[end.sge(incoming(number), SLOT)]);
        (0..4).for_each(receive);
        (0..4).for_each(send);
        let mut counts = [0; 2];
        while counts != [MESSAGES; 2] {
            let wc = if sleepy {
                end.sleep_until_next()
            } else {
                end.next()
            };
            let (number, received) = (wc.wr_id, wc.opcode == IBV_WC_RECV);
            assert_eq!(
                (wc.status, number),
                (IBV_WC_SUCCESS, counts[usize::from(received)])
            );
            counts[usize::from(received)] += 1;
            if received {
                assert!(end.read(incoming(number), wc.byte_len as usize) == body(number));
                receive(number + 4);
            } else if number + 4 < MESSAGES {
                send(number + 4);
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| stream(&a, false));
        stream(&b, true);
    });
}

#[test]
fn threads_share_a_qp_and_a_cq() {
    let (a, b) = pair(Options::default());
    let add = || {
        for _ in 0..200 {
            assert_eq!(
                a.run(
                    atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, b.address(0), b.key(), [1, 0]),
                    &[a.sge(0, 8)]
                ),
                IBV_WC_SUCCESS
            );
        }
    };
    thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(add))));
    assert_eq!(b.read(0, 8), 600u64.to_ne_bytes());
}

#[test]
fn many_qps_share_an_srq() {
    const QPS: usize = 24;
    let mut a = End::new(Options {
        srq: true,
        depth: QPS as u32,
        ..Options::default()
    });
    let qps = [(); QPS].map(|()| verb!(ibv_create_qp(a.pd, &mut a.qp_init())));
    let numbers = qps.map(|qp| unsafe { (*qp).qp_num });
    assert_eq!(verb!(ibv_destroy_qp(a.qp)), 0);
    for (index, qp) in qps.into_iter().enumerate() {
        a.qp = qp;
        a.connect(numbers[index ^ 1]);
    }
    for round in 0..3 {
        for qp in qps {
            a.qp = qp;
            a.receive(0, &[a.sge(0, 8)]);
            a.post(
                ibv_send_wr {
                    send_flags: 0,
                    ..request(IBV_WR_SEND, 0)
                },
                &[],
            );
        }
        let mut receivers = [(); QPS].map(|()| if round == 1 { a.sleep_until_next() } else { a.next() }.qp_num);
        receivers.sort_unstable();
        assert_eq!(receivers, numbers);
        // Long enough for idle QPs to be parked.
        assert!(round != 0 || (0..17_000).all(|_| a.poll().is_none()));
    }
    a.qp = null_mut();
    assert_eq!(qps.map(|qp| verb!(ibv_destroy_qp(qp))), [0; QPS]);
}
