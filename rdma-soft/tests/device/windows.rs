//! Memory windows.

use rdma_sys_gen::*;

use crate::rig::*;

fn write(from: &End, to: &End, offset: usize, key: u32) -> ibv_wc_status {
    from.run(
        one_sided(IBV_WR_RDMA_WRITE, to.address(offset), key),
        &[from.sge(0, 8)],
    )
}

fn bind(end: &End, mw: *mut ibv_mw) -> u32 {
    let (wr, key) = End::bind_request(mw, end.range(64, 8, IBV_ACCESS_REMOTE_WRITE));
    assert_eq!(end.run(wr, &[]), IBV_WC_SUCCESS);
    unsafe { (*mw).rkey = key };
    key
}

#[test]
fn a_type_2_window_ends_with_each_kind_of_revocation() {
    for way in ["local", "remote", "dealloc"] {
        let (a, b) = pair(Options::default());
        let mw = unsafe { ibv_alloc_mw(b.pd, IBV_MW_TYPE_2) };
        let key = bind(&b, mw);
        assert_eq!(
            (write(&a, &b, 64, key), verb!(ibv_dereg_mr(b.mr))),
            (IBV_WC_SUCCESS, libc::EBUSY)
        );
        match way {
            "local" => assert_eq!(b.run(with_key(IBV_WR_LOCAL_INV, key), &[]), IBV_WC_SUCCESS),
            "remote" => {
                b.receive(0, &[b.sge(0, 8)]);
                assert_eq!(
                    (
                        a.run(with_key(IBV_WR_SEND_WITH_INV, key), &[]),
                        b.next().wc_flags
                    ),
                    (IBV_WC_SUCCESS, IBV_WC_WITH_INV)
                );
            }
            _ => assert_eq!(unsafe { ibv_dealloc_mw(mw) }, 0),
        }
        a.write(0, &[1; 8]);
        assert_eq!(
            (write(&a, &b, 64, key), b.read(64, 8)),
            (IBV_WC_REM_ACCESS_ERR, vec![0; 8])
        );
        assert!(way == "dealloc" || unsafe { ibv_dealloc_mw(mw) } == 0);
    }
}

#[test]
fn a_type_2_window_is_reused_only_after_invalidation() {
    let (a, b) = pair(Options::default());
    let mw = unsafe { ibv_alloc_mw(b.pd, IBV_MW_TYPE_2) };
    for _ in 0..300 {
        let key = bind(&b, mw);
        assert_eq!(
            (
                write(&a, &b, 64, key),
                b.run(with_key(IBV_WR_LOCAL_INV, key), &[])
            ),
            (IBV_WC_SUCCESS, IBV_WC_SUCCESS)
        );
    }
    bind(&b, mw);
    assert_eq!(
        b.run(End::bind_request(mw, b.range(0, 8, 0)).0, &[]),
        IBV_WC_MW_BIND_ERR
    );
    assert_eq!(unsafe { ibv_dealloc_mw(mw) }, 0);
}

#[test]
fn a_type_1_window_moves_and_keeps_to_its_range() {
    let (a, b) = pair(Options::default());
    let mw = unsafe { ibv_alloc_mw(b.pd, IBV_MW_TYPE_1) };
    for offset in [0, 64] {
        let mut bind = ibv_mw_bind {
            wr_id: 0,
            send_flags: IBV_SEND_SIGNALED,
            bind_info: b.range(offset, 8, IBV_ACCESS_REMOTE_WRITE),
        };
        assert_eq!(
            unsafe { (*b.context).ops.bind_mw.unwrap()(b.qp, mw, &mut bind) },
            0
        );
        assert_eq!(
            (
                b.next().opcode,
                write(&a, &b, offset, unsafe { (*mw).rkey })
            ),
            (IBV_WC_BIND_MW, IBV_WC_SUCCESS)
        );
    }
    assert_eq!(
        write(&a, &b, 65, unsafe { (*mw).rkey }),
        IBV_WC_REM_ACCESS_ERR
    );
    assert_eq!(unsafe { ibv_dealloc_mw(mw) }, 0);
}
