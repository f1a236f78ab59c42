//! Atomics, shared receive queues, UC and UD.

use rdma_sys_gen::*;

use crate::rig::*;

#[test]
fn atomics_return_the_old_value() {
    let (a, b) = pair(Options::default());
    let steps = [
        (IBV_WR_ATOMIC_FETCH_AND_ADD, [5, 0], 0u64),
        (IBV_WR_ATOMIC_CMP_AND_SWP, [4, 9], 5),
        (IBV_WR_ATOMIC_CMP_AND_SWP, [5, 7], 5),
    ];
    for (opcode, operands, old) in steps {
        assert_eq!(
            a.run(
                atomic(opcode, b.address(8), b.key(), operands),
                &[a.sge(0, 8)]
            ),
            IBV_WC_SUCCESS
        );
        assert_eq!(a.read(0, 8), old.to_ne_bytes());
    }
    assert_eq!(b.read(8, 8), 7u64.to_ne_bytes());
    assert_eq!(
        a.run(
            atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, b.address(4), b.key(), [1, 0]),
            &[a.sge(0, 8)]
        ),
        IBV_WC_REM_INV_REQ_ERR
    );
}

#[test]
fn an_srq_reports_its_limit_and_outlives_a_failed_qp() {
    let (a, b) = pair(Options {
        srq: true,
        ..Options::default()
    });
    (0..3).for_each(|id| b.receive(id, &[b.sge(0, 8)]));
    let mut attr = ibv_srq_attr {
        srq_limit: 2,
        ..Default::default()
    };
    assert_eq!(
        verb!(ibv_modify_srq(b.srq, &mut attr, IBV_SRQ_LIMIT as i32)),
        0
    );
    for (id, limit) in [(0, 2), (1, 0)] {
        assert_eq!(
            (
                a.run(request(IBV_WR_SEND, 0), &[a.sge(0, 8)]),
                b.next().wr_id
            ),
            (IBV_WC_SUCCESS, id)
        );
        assert_eq!(
            (verb!(ibv_query_srq(b.srq, &mut attr)), attr.srq_limit),
            (0, limit)
        );
    }
    assert_eq!(b.async_event(), IBV_EVENT_SRQ_LIMIT_REACHED);
    assert_eq!(b.modify(b.step(IBV_QPS_ERR, 0)), 0);
    assert_eq!(b.async_event(), IBV_EVENT_QP_LAST_WQE_REACHED);
    assert!(b.poll().is_none());
}

#[test]
fn uc_drops_what_it_cannot_place_and_goes_on() {
    let (a, b) = pair(Options {
        transport: IBV_QPT_UC,
        bytes: 40_000,
        ..Options::default()
    });
    a.write(0, &pattern(40_000));
    assert_eq!(a.try_post(request(IBV_WR_RDMA_READ, 0), &[]), libc::EINVAL);
    assert_eq!(
        a.run(request(IBV_WR_SEND, 0), &[a.sge(0, 40_000)]),
        IBV_WC_SUCCESS
    );
    assert_eq!(
        a.run(
            one_sided(IBV_WR_RDMA_WRITE, b.address(8), 0),
            &[a.sge(0, 8)]
        ),
        IBV_WC_SUCCESS
    );
    assert_eq!(
        a.run(
            one_sided(IBV_WR_RDMA_WRITE, b.address(0), b.key()),
            &[a.sge(0, 1)]
        ),
        IBV_WC_SUCCESS
    );
    wait_for(|| (b.state() == IBV_QPS_RTS && b.read(0, 1) == [1]).then_some(()));
    assert_eq!(b.read(1, 15), [0; 15]);
    b.receive(0, &[b.sge(0, 40_000)]);
    assert_eq!(
        (
            a.run(request(IBV_WR_SEND, 0), &[a.sge(0, 30_000)]),
            b.next().byte_len
        ),
        (IBV_WC_SUCCESS, 30_000)
    );
}

#[test]
fn a_datagram_carries_its_route_and_can_be_answered() {
    let (a, b) = pair(Options {
        transport: IBV_QPT_UD,
        ..Options::default()
    });
    let ah = verb!(ibv_create_ah(a.pd, &mut a.route()));
    a.write(0, &pattern(100));
    b.receive(0, &[b.sge(0, 140)]);
    assert_eq!(
        a.run(datagram(ah, b.qp_num(), QKEY + 1), &[a.sge(0, 1)]),
        IBV_WC_SUCCESS
    );
    assert_eq!(
        a.run(datagram(ah, b.qp_num(), QKEY), &[a.sge(0, 100)]),
        IBV_WC_SUCCESS
    );
    let mut wc = b.next();
    assert_eq!(
        (wc.byte_len, wc.src_qp, wc.wc_flags, b.read(40, 100)),
        (140, a.qp_num(), IBV_WC_GRH, pattern(100))
    );

    let back = verb!(ibv_create_ah_from_wc(
        b.pd,
        &mut wc,
        b.address(0) as *mut _,
        1
    ));
    a.receive(0, &[a.sge(0, 40)]);
    assert_eq!(
        (b.run(datagram(back, wc.src_qp, QKEY), &[]), a.next().src_qp),
        (IBV_WC_SUCCESS, b.qp_num())
    );
    assert_eq!(
        a.run(datagram(ah, b.qp_num(), QKEY), &[a.sge(0, 4097)]),
        IBV_WC_LOC_LEN_ERR
    );
    assert_eq!([ah, back].map(|ah| verb!(ibv_destroy_ah(ah))), [0, 0]);
}
