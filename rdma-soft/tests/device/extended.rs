//! The extended verbs, device memory and dma-bufs.

use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use rdma_sys_gen::*;

use crate::rig::*;

fn extension(end: &End) -> &verbs_context {
    unsafe {
        &*end
            .context
            .byte_sub(offset_of!(verbs_context, context))
            .cast()
    }
}

/// Replaces the end's QP with one that can build WRITEs.
fn extend_qp(end: &mut End) -> *mut ibv_qp_ex {
    assert!(verb!(ibv_qp_to_qp_ex(end.qp)).is_null());
    assert_eq!(verb!(ibv_destroy_qp(end.qp)), 0);
    let mut init = ibv_qp_init_attr_ex {
        send_cq: end.cq,
        recv_cq: end.cq,
        cap: end.qp_init().cap,
        qp_type: IBV_QPT_RC,
        comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd: end.pd,
        send_ops_flags: IBV_QP_EX_WITH_RDMA_WRITE.into(),
        ..Default::default()
    };
    end.qp = unsafe { extension(end).create_qp_ex.unwrap()(end.context, &mut init) };
    verb!(ibv_qp_to_qp_ex(end.qp))
}

#[test]
fn a_batch_is_posted_whole_or_not_at_all() {
    let (mut a, b) = (
        End::new(Options {
            depth: 2,
            ..Options::default()
        }),
        End::new(Options::default()),
    );
    let qp = extend_qp(&mut a);
    a.connect(b.qp_num());
    b.connect(a.qp_num());
    let batch = |bytes: &[u8]| unsafe {
        (*qp).wr_start.unwrap()(qp);
        for (offset, mut byte) in bytes.iter().copied().enumerate() {
            ((*qp).wr_id, (*qp).wr_flags) = (byte.into(), IBV_SEND_SIGNALED);
            (*qp).wr_rdma_write.unwrap()(qp, b.key(), b.address(offset));
            (*qp).wr_set_inline_data.unwrap()(qp, (&raw mut byte).cast(), 1);
        }
        (*qp).wr_complete.unwrap()(qp)
    };
    assert_eq!((batch(&[1, 2, 3]), batch(&[4, 5])), (libc::ENOMEM, 0));
    assert_eq!(
        (a.next().wr_id, a.next().wr_id, b.read(0, 3)),
        (4, 5, vec![4, 5, 0])
    );
    unsafe {
        (*qp).wr_start.unwrap()(qp);
        (*qp).wr_send.unwrap()(qp);
        assert_eq!((*qp).wr_complete.unwrap()(qp), libc::EOPNOTSUPP);
    }
}

#[test]
fn an_extended_cq_is_read_field_by_field() {
    let mut a = End::new(Options::default());
    let create = |wc_flags: u32| unsafe {
        let mut init = ibv_cq_init_attr_ex {
            cqe: 8,
            wc_flags: wc_flags.into(),
            ..Default::default()
        };
        extension(&a).create_cq_ex.unwrap()(a.context, &mut init)
    };
    assert_eq!(
        (create(IBV_WC_EX_WITH_CVLAN), errno()),
        (null_mut(), libc::EOPNOTSUPP)
    );
    let cq = create(IBV_WC_STANDARD_FLAGS);
    assert_eq!(
        (verb!(ibv_destroy_qp(a.qp)), verb!(ibv_destroy_cq(a.cq))),
        (0, 0)
    );
    a.cq = cq.cast();
    a.qp = verb!(ibv_create_qp(a.pd, &mut a.qp_init()));
    a.connect(a.qp_num());
    a.receive(9, &[a.sge(0, 8)]);
    a.post(
        ibv_send_wr {
            send_flags: 0,
            ..with_key(IBV_WR_SEND_WITH_IMM, 77)
        },
        &[a.sge(8, 5)],
    );
    unsafe {
        wait_for(|| {
            ((*cq).start_poll.unwrap()(cq, &mut ibv_poll_cq_attr::default()) == 0).then_some(())
        });
        let fields = [
            (*cq).read_opcode,
            (*cq).read_byte_len,
            (*cq).read_imm_data,
            (*cq).read_qp_num,
        ]
        .map(|read| read.unwrap()(cq));
        assert_eq!(
            ((*cq).wr_id, (*cq).status, fields),
            (9, IBV_WC_SUCCESS, [IBV_WC_RECV, 5, 77, a.qp_num()])
        );
        assert_eq!((*cq).next_poll.unwrap()(cq), libc::ENOENT);
        (*cq).end_poll.unwrap()(cq);
    }
}

#[test]
fn a_peer_writes_into_device_memory() {
    let (a, b) = pair(Options::default());
    a.write(0, &pattern(8));
    unsafe {
        let dm = extension(&b).alloc_dm.unwrap()(
            b.context,
            &mut ibv_alloc_dm_attr {
                length: 64,
                ..Default::default()
            },
        );
        let mr =
            extension(&b).reg_dm_mr.unwrap()(b.pd, dm, 16, 32, ALL_ACCESS | IBV_ACCESS_ZERO_BASED);
        assert_eq!(
            a.run(one_sided(IBV_WR_RDMA_WRITE, 4, (*mr).rkey), &[a.sge(0, 8)]),
            IBV_WC_SUCCESS
        );
        let mut bytes = vec![0; 8];
        let mut copy =
            |offset| (*dm).memcpy_from_dm.unwrap()(bytes.as_mut_ptr().cast(), dm, offset, 8);
        assert_eq!((copy(57), copy(20)), (libc::EFAULT, 0));
        assert_eq!(bytes, pattern(8));
        let free = || extension(&b).free_dm.unwrap()(dm);
        assert_eq!(
            (free(), verb!(ibv_dereg_mr(mr)), free()),
            (libc::EBUSY, 0, 0)
        );
    }
}

#[test]
fn a_peer_writes_into_a_mappable_descriptor() {
    let (a, b) = pair(Options::default());
    let file = File::from(
        rustix::fs::memfd_create(c"buffer", rustix::fs::MemfdFlags::ALLOW_SEALING).unwrap(),
    );
    file.set_len(1 << 17).unwrap();
    rustix::fs::fcntl_add_seals(&file, rustix::fs::SealFlags::SHRINK).unwrap();
    let access = (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE) as i32;
    let register = |length, iova| {
        verb!(ibv_reg_dmabuf_mr(
            b.pd,
            0x1_0010,
            length,
            iova,
            file.as_raw_fd(),
            access
        ))
    };
    assert!(register(1 << 16, 0x10).is_null() && register(64, 0x11).is_null());
    let mr = register(64, 0x10);
    a.write(0, &pattern(8));
    assert_eq!(
        a.run(
            one_sided(IBV_WR_RDMA_WRITE, 0x18, unsafe { (*mr).rkey }),
            &[a.sge(0, 8)]
        ),
        IBV_WC_SUCCESS
    );
    let mut bytes = vec![0; 8];
    file.read_exact_at(&mut bytes, 0x1_0018).unwrap();
    assert_eq!((bytes, verb!(ibv_dereg_mr(mr))), (pattern(8), 0));
}

#[test]
fn a_missing_verb_says_so() {
    let a = End::new(Options::default());
    assert_eq!(
        verb!(ibv_attach_mcast(a.qp, &ibv_gid::default(), 0)),
        libc::EOPNOTSUPP
    );
    assert_eq!(
        (verb!(ibv_import_pd(a.context, 0)), errno()),
        (null_mut(), libc::EOPNOTSUPP)
    );
}
