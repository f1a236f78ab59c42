//! The limits that profiles impose.

use std::ptr::null_mut;

use rdma_sys_gen::*;

use crate::rig::*;

fn profile(profile: &'static str) -> Options {
    Options {
        profile,
        ..Options::default()
    }
}

#[test]
fn absent_features_are_neither_advertised_nor_usable() {
    let (a, b) = pair(profile("no-windows,no-srq,no-atomics"));
    let mut attr = ibv_device_attr::default();
    verb!(ibv_query_device(a.context, &mut attr));
    assert_eq!(
        (
            attr.device_cap_flags & IBV_DEVICE_MEM_WINDOW,
            attr.max_srq,
            attr.atomic_cap
        ),
        (0, 0, IBV_ATOMIC_NONE)
    );
    assert_eq!(
        (unsafe { ibv_alloc_mw(a.pd, IBV_MW_TYPE_2) }, errno()),
        (null_mut(), libc::EOPNOTSUPP)
    );
    assert_eq!(
        (
            verb!(ibv_create_srq(a.pd, &mut Default::default())),
            errno()
        ),
        (null_mut(), libc::EOPNOTSUPP)
    );
    assert_eq!(
        a.try_post(
            atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, b.address(0), b.key(), [1, 0]),
            &[a.sge(0, 8)]
        ),
        libc::EINVAL
    );
}

#[test]
fn completions_of_a_destroyed_qp_stay_unless_purged() {
    for (name, kept) in [("default", true), ("purge", false)] {
        let (mut a, _b) = pair(profile(name));
        a.receive(0, &[]);
        assert_eq!(a.modify(a.step(IBV_QPS_ERR, 0)), 0);
        assert_eq!(verb!(ibv_destroy_qp(std::mem::take(&mut a.qp))), 0);
        assert_eq!(a.poll().is_some(), kept);
    }
}

#[test]
fn small_limits_are_enforced() {
    let (a, b) = pair(profile("small"));
    let mut init = a.qp_init();
    init.cap.max_inline_data = 49;
    assert!(verb!(ibv_create_qp(a.pd, &mut init)).is_null());
    assert!(verb!(ibv_create_cq(a.context, 4097, null_mut(), null_mut(), 0)).is_null());
    assert_eq!(
        a.try_post(
            one_sided(IBV_WR_RDMA_READ, b.address(0), b.key()),
            &[a.sge(0, 1); 2]
        ),
        libc::EINVAL
    );
    assert_eq!(
        a.run(request(IBV_WR_SEND, 0), &[a.sge(0, (1 << 20) + 1)]),
        IBV_WC_LOC_LEN_ERR
    );
}

#[test]
fn an_awkward_fabric_works_when_it_is_addressed_rightly() {
    let options = profile("infiniband,ports,gid-holes");
    let (a, _b) = pair(options);
    assert_eq!(
        a.run(one_sided(IBV_WR_RDMA_WRITE, 0, 0), &[]),
        IBV_WC_SUCCESS
    );
    let mut port = ibv_port_attr::default();
    assert_eq!(
        (verb!(query_port(a.context, 1, &mut port)), port.state),
        (0, IBV_PORT_DOWN)
    );
    assert_eq!(
        verb!(query_gid_ex(a.context, 2, 0, &mut Default::default())),
        libc::ENODATA
    );
    assert!(
        verb!(ibv_create_ah(
            a.pd,
            &mut ibv_ah_attr {
                dlid: 0,
                ..a.route()
            }
        ))
        .is_null()
    );
}

#[test]
fn an_unknown_name_fails_the_opening() {
    let list = verb!(ibv_get_device_list(null_mut()));
    let opened = rdma_soft::with_profile("small,tiny", || (verb!(ibv_open_device(*list)), errno()));
    assert_eq!(opened, (null_mut(), libc::EINVAL));
    verb!(ibv_free_device_list(list));
}
