//! The contract, enforced.

use std::ptr::null_mut;

use libc::{EBUSY, EFAULT, EHOSTUNREACH, EINVAL, ENOMEM};
use rdma_sys_gen::*;

use crate::rig::*;

#[test]
fn a_transition_needs_exactly_its_attributes() {
    let a = End::new(Options::default());
    assert_eq!(
        (a.try_receive(0, &[]), a.modify(a.step(IBV_QPS_RTR, 0))),
        (EINVAL, EINVAL)
    );
    for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
        let (before, (attr, mask)) = (a.state(), a.step(state, a.qp_num()));
        assert_eq!(a.try_post(request(IBV_WR_SEND, 0), &[]), EINVAL);
        for bit in (1..32)
            .map(|shift| 1 << shift)
            .filter(|bit| mask & bit != 0)
        {
            assert_eq!(a.modify((attr, mask & !bit)), EINVAL);
        }
        assert_eq!(
            (a.modify((attr, mask | IBV_QP_QKEY)), a.state()),
            (EINVAL, before)
        );
        assert_eq!((a.modify((attr, mask)), a.state()), (0, state));
    }
}

#[test]
fn a_route_must_be_global_and_name_this_host() {
    let a = End::new(Options::default());
    assert_eq!(a.modify(a.step(IBV_QPS_INIT, 0)), 0);
    let (mut attr, mask) = a.step(IBV_QPS_RTR, a.qp_num());
    unsafe { attr.ah_attr.grh.dgid.raw[15] ^= 1 };
    assert_eq!(a.modify((attr, mask)), EHOSTUNREACH);
    attr.ah_attr.is_global = 0;
    assert_eq!(a.modify((attr, mask)), EINVAL);
}

#[test]
fn a_bad_key_range_or_right_fails_both_ends_and_changes_nothing() {
    for case in 0..4 {
        let (a, b) = pair(Options::default());
        let read_only = verb!(reg_mr(
            b.pd,
            b.address(0) as *mut _,
            64,
            IBV_ACCESS_REMOTE_READ
        ));
        let (address, key) = [
            (b.address(0), b.key() ^ 1),
            (b.address(8192 - 7), b.key()),
            (u64::MAX - 3, b.key()),
            (b.address(0), unsafe { (*read_only).rkey }),
        ][case];
        a.write(0, &[1; 8]);
        assert_eq!(
            a.run(one_sided(IBV_WR_RDMA_WRITE, address, key), &[a.sge(0, 8)]),
            IBV_WC_REM_ACCESS_ERR
        );
        assert_eq!(
            (a.state(), b.state(), b.async_event()),
            (IBV_QPS_ERR, IBV_QPS_ERR, IBV_EVENT_QP_ACCESS_ERR)
        );
        assert!(b.read(0, 8192) == [0; 8192]);
        assert_eq!(verb!(ibv_dereg_mr(read_only)), 0);
    }
}

#[test]
fn a_local_error_waits_for_earlier_requests() {
    let (a, b) = pair(Options::default());
    let write = one_sided(IBV_WR_RDMA_WRITE, b.address(0), b.key());
    a.post(write, &[a.sge(0, 8)]);
    a.post(
        ibv_send_wr {
            send_flags: 0,
            ..write
        },
        &[a.sge(8190, 8)],
    );
    a.post(
        ibv_send_wr {
            send_flags: 0,
            ..write
        },
        &[a.sge(0, 8)],
    );
    assert_eq!(
        [(); 3].map(|()| a.next().status),
        [IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR]
    );
}

#[test]
fn a_short_receive_fails_both_ends() {
    let (a, b) = pair(Options::default());
    b.receive(0, &[b.sge(0, 7)]);
    assert_eq!(
        a.run(request(IBV_WR_SEND, 0), &[a.sge(0, 8)]),
        IBV_WC_REM_INV_REQ_ERR
    );
    assert_eq!(b.next().status, IBV_WC_LOC_LEN_ERR);
}

#[test]
fn a_missing_receive_exhausts_limited_retries_and_waits_with_unlimited_ones() {
    for rnr_retry in [0, 3] {
        let (a, b) = pair(Options {
            rnr_retry,
            ..Options::default()
        });
        a.arm(false);
        a.post(request(IBV_WR_SEND, 0), &[]);
        a.await_event();
        assert_eq!(
            (a.next().status, b.state()),
            (IBV_WC_RNR_RETRY_EXC_ERR, IBV_QPS_RTS)
        );
    }
    let (a, b) = pair(Options {
        rnr_retry: 7,
        ..Options::default()
    });
    assert_eq!(
        a.run(one_sided(IBV_WR_RDMA_WRITE, 0, 0), &[]),
        IBV_WC_SUCCESS
    );
    a.post(request(IBV_WR_SEND, 0), &[]);
    assert!(b.state() == IBV_QPS_RTS && a.poll().is_none());
    b.receive(0, &[]);
    assert_eq!(
        (a.next().status, b.next().status),
        (IBV_WC_SUCCESS, IBV_WC_SUCCESS)
    );
}

#[test]
fn a_receive_posted_after_the_message_came_is_too_late() {
    let (a, b) = pair(Options::default());
    assert_eq!(
        a.run(one_sided(IBV_WR_RDMA_WRITE, 0, 0), &[]),
        IBV_WC_SUCCESS
    );
    a.post(request(IBV_WR_SEND, 0), &[]);
    b.receive(0, &[]);
    assert_eq!(a.next().status, IBV_WC_RNR_RETRY_EXC_ERR);
}

#[test]
fn send_slots_are_freed_only_by_polling() {
    let (a, b) = pair(Options {
        depth: 4,
        ..Options::default()
    });
    let signaled = one_sided(IBV_WR_RDMA_WRITE_WITH_IMM, 0, 0);
    for send_flags in [0, 0, IBV_SEND_SIGNALED, 0] {
        b.receive(0, &[]);
        a.post(
            ibv_send_wr {
                send_flags,
                ..signaled
            },
            &[],
        );
        b.next();
    }
    let write = one_sided(IBV_WR_RDMA_WRITE, 0, 0);
    assert_eq!((a.state(), a.try_post(write, &[])), (IBV_QPS_RTS, ENOMEM));
    a.next();
    assert_eq!([(); 4].map(|()| a.try_post(write, &[])), [0, 0, 0, ENOMEM]);
}

#[test]
fn requests_of_the_wrong_shape_are_not_posted() {
    let (a, _b) = pair(Options::default());
    let inline = |opcode| ibv_send_wr {
        send_flags: IBV_SEND_INLINE,
        ..request(opcode, 0)
    };
    assert_eq!(a.try_post(inline(IBV_WR_SEND), &[a.sge(0, 49)]), EINVAL);
    assert_eq!(a.try_post(inline(IBV_WR_RDMA_READ), &[a.sge(0, 8)]), EINVAL);
    assert_eq!(
        a.try_post(request(IBV_WR_SEND, 0), &[a.sge(0, 1); 3]),
        EINVAL
    );
    assert_eq!(a.try_post(request(IBV_WR_TSO, 0), &[]), EINVAL);
    assert_eq!(a.try_receive(0, &[a.sge(0, 1); 3]), EINVAL);
}

#[test]
fn error_flushes_and_reset_discards() {
    let (a, b) = pair(Options::default());
    a.receive(1, &[]);
    assert_eq!(a.modify(a.step(IBV_QPS_ERR, 0)), 0);
    a.post(
        ibv_send_wr {
            send_flags: 0,
            ..request(IBV_WR_SEND, 2)
        },
        &[],
    );
    a.receive(3, &[]);
    assert_eq!(
        [(); 3].map(|()| a.next()).map(|wc| (wc.wr_id, wc.status)),
        [1, 2, 3].map(|id| (id, IBV_WC_WR_FLUSH_ERR))
    );

    b.receive(4, &[]);
    for (end, peer) in [(&a, &b), (&b, &a)] {
        assert_eq!(end.modify(end.step(IBV_QPS_RESET, 0)), 0);
        end.connect(peer.qp_num());
    }
    b.receive(5, &[]);
    assert_eq!(
        (a.run(request(IBV_WR_SEND, 0), &[]), b.next().wr_id),
        (IBV_WC_SUCCESS, 5)
    );
}

#[test]
fn an_overrun_ruins_the_cq() {
    let a = End::new(Options {
        cqe: 2,
        ..Options::default()
    });
    a.connect(a.qp_num());
    (0..3).for_each(|id| a.receive(id, &[]));
    assert_eq!(a.modify(a.step(IBV_QPS_ERR, 0)), 0);
    assert_eq!(a.async_event(), IBV_EVENT_CQ_ERR);
    assert!(unsafe { ibv_poll_cq(a.cq, 1, &mut ibv_wc::default()) } < 0);
}

#[test]
fn parents_in_use_are_not_destroyed() {
    let a = End::new(Options {
        srq: true,
        ..Options::default()
    });
    let refusals = [
        verb!(ibv_dealloc_pd(a.pd)),
        verb!(ibv_destroy_cq(a.cq)),
        verb!(ibv_destroy_comp_channel(a.channel)),
        verb!(ibv_destroy_srq(a.srq)),
    ];
    assert_eq!(refusals, [EBUSY; 4]);
}

#[test]
fn registration_checks_rights_and_memory() {
    static CONSTANT: [u8; 8] = [1; 8];
    let a = End::new(Options::default());
    let refusal = |address: u64, length: usize, access: u32| {
        verb!(reg_mr(a.pd, address as *mut _, length, access))
            .is_null()
            .then(errno)
    };
    assert_eq!(
        refusal(a.address(0), 8, IBV_ACCESS_REMOTE_WRITE),
        Some(EINVAL)
    );
    assert_eq!(refusal(a.address(0), 0, 0), Some(EINVAL));
    assert_eq!(refusal(4096, 8, 0), Some(EFAULT));
    assert_eq!(
        refusal(CONSTANT.as_ptr() as u64, 8, IBV_ACCESS_LOCAL_WRITE),
        Some(EFAULT)
    );
}

#[test]
fn an_event_comes_once_per_arming_and_only_for_what_was_asked() {
    let (a, b) = pair(Options::default());
    let send = |flags: u32| {
        b.receive(0, &[]);
        a.run(
            ibv_send_wr {
                send_flags: IBV_SEND_SIGNALED | flags,
                ..request(IBV_WR_SEND, 0)
            },
            &[],
        );
        b.next();
    };
    b.arm(true);
    send(0);
    assert!(!b.has_event());
    send(IBV_SEND_SOLICITED);
    send(IBV_SEND_SOLICITED);
    b.await_event();
    assert_eq!(
        unsafe { libc::fcntl((*b.channel).fd, libc::F_SETFL, libc::O_NONBLOCK) },
        0
    );
    assert_eq!(
        (
            verb!(ibv_get_cq_event(
                b.channel,
                &mut null_mut(),
                &mut null_mut()
            )),
            errno()
        ),
        (-1, libc::EAGAIN)
    );
}
