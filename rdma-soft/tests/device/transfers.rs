//! Reliable connections when all goes well.

use rdma_sys_gen::*;

use crate::rig::*;

const LARGE: usize = 700_001;
const SIZES: [usize; 8] = [0, 1, 48, 49, 512, 16_384, 16_385, LARGE];

#[test]
fn sends_of_every_size_are_gathered_and_scattered() {
    let (a, b) = pair(Options {
        bytes: LARGE + 8,
        ..Options::default()
    });
    for size in SIZES {
        a.write(0, &pattern(size));
        b.write(0, &vec![0; size + 8]);
        b.receive(
            7,
            &[b.sge(0, size / 3), b.sge(size / 3 + 8, size - size / 3)],
        );
        let mut wr = request(IBV_WR_SEND_WITH_IMM, 1);
        wr.__bindgen_anon_1.imm_data = 99;
        assert_eq!(
            a.run(wr, &[a.sge(0, size / 2), a.sge(size / 2, size - size / 2)]),
            IBV_WC_SUCCESS
        );
        let wc = b.next();
        assert_eq!(
            (wc.wr_id, wc.opcode, wc.byte_len as usize),
            (7, IBV_WC_RECV, size)
        );
        assert_eq!(
            (wc.wc_flags, unsafe { wc.__bindgen_anon_1.imm_data }),
            (IBV_WC_WITH_IMM, 99)
        );
        assert!(
            [b.read(0, size / 3), b.read(size / 3 + 8, size - size / 3)].concat() == pattern(size)
        );
        assert_eq!(b.read(size / 3, 8), [0; 8]);
    }
}

#[test]
fn a_passive_target_is_written_and_read() {
    let (a, b) = pair(Options {
        bytes: LARGE,
        ..Options::default()
    });
    for size in SIZES {
        a.write(0, &pattern(size));
        assert_eq!(
            a.run(
                one_sided(IBV_WR_RDMA_WRITE, b.address(0), b.key()),
                &[a.sge(0, size)]
            ),
            IBV_WC_SUCCESS
        );
        assert!(b.read(0, size) == pattern(size));
        a.write(0, &vec![0; size]);
        assert_eq!(
            a.run(
                one_sided(IBV_WR_RDMA_READ, b.address(0), b.key()),
                &[a.sge(0, size)]
            ),
            IBV_WC_SUCCESS
        );
        assert!(a.read(0, size) == pattern(size));
    }
}

#[test]
fn sleepers_are_woken_for_every_message() {
    let (a, b) = pair(Options::default());
    for round in 0..2000 {
        b.receive(round, &[b.sge(0, 8)]);
        a.arm(false);
        b.arm(false);
        a.post(request(IBV_WR_SEND, round), &[a.sge(0, 8)]);
        for end in [&a, &b] {
            end.await_event();
            assert_eq!(
                end.poll().map(|wc| (wc.wr_id, wc.status)),
                Some((round, IBV_WC_SUCCESS))
            );
        }
    }
}

#[test]
fn a_send_waits_for_a_peer_that_is_not_yet_ready() {
    let (a, b) = (End::new(Options::default()), End::new(Options::default()));
    assert_eq!(a.modify(a.step(IBV_QPS_INIT, 0)), 0);
    assert_eq!(a.modify(a.step(IBV_QPS_RTR, b.qp_num())), 0);
    let (attr, mask) = a.step(IBV_QPS_RTS, 0);
    assert_eq!(a.modify((ibv_qp_attr { timeout: 0, ..attr }, mask)), 0);
    a.post(request(IBV_WR_SEND, 1), &[]);
    assert_eq!(b.modify(b.step(IBV_QPS_INIT, 0)), 0);
    b.receive(2, &[]);
    assert!(a.poll().is_none() && b.poll().is_none());
    assert_eq!(b.modify(b.step(IBV_QPS_RTR, a.qp_num())), 0);
    assert_eq!((a.next().status, b.next().wr_id), (IBV_WC_SUCCESS, 2));
}

#[test]
fn a_vanished_peer_exhausts_the_retries() {
    let (a, b) = pair(Options::default());
    drop(b);
    a.arm(false);
    a.post(request(IBV_WR_SEND, 1), &[]);
    a.await_event();
    assert_eq!(
        (a.next().status, a.state()),
        (IBV_WC_RETRY_EXC_ERR, IBV_QPS_ERR)
    );
}
