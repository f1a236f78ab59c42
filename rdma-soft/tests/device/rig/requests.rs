//! Signaled send requests with no list.

use rdma_sys_gen::*;

use super::End;

pub fn atomic(
    opcode: ibv_wr_opcode,
    remote_addr: u64,
    rkey: u32,
    [compare_add, swap]: [u64; 2],
) -> ibv_send_wr {
    let mut wr = request(opcode, 0);
    wr.wr.atomic = ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
        remote_addr,
        compare_add,
        swap,
        rkey,
    };
    wr
}

pub fn with_key(opcode: ibv_wr_opcode, key: u32) -> ibv_send_wr {
    let mut wr = request(opcode, 0);
    wr.__bindgen_anon_1.invalidate_rkey = key;
    wr
}

pub fn datagram(ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) -> ibv_send_wr {
    let mut wr = request(IBV_WR_SEND, 0);
    wr.wr.ud = ibv_send_wr__bindgen_ty_2__bindgen_ty_3 {
        ah,
        remote_qpn,
        remote_qkey,
    };
    wr
}

pub fn request(opcode: ibv_wr_opcode, wr_id: u64) -> ibv_send_wr {
    ibv_send_wr {
        wr_id,
        opcode,
        send_flags: IBV_SEND_SIGNALED,
        ..Default::default()
    }
}

pub fn one_sided(opcode: ibv_wr_opcode, remote_addr: u64, rkey: u32) -> ibv_send_wr {
    let mut wr = request(opcode, 0);
    wr.wr.rdma.remote_addr = remote_addr;
    wr.wr.rdma.rkey = rkey;
    wr
}

impl End {
    pub fn range(&self, offset: usize, length: u64, mw_access_flags: u32) -> ibv_mw_bind_info {
        ibv_mw_bind_info {
            mr: self.mr,
            addr: self.address(offset),
            length,
            mw_access_flags,
        }
    }

    /// The request that binds a type 2 window, and the key that it will have.
    pub fn bind_request(mw: *mut ibv_mw, bind_info: ibv_mw_bind_info) -> (ibv_send_wr, u32) {
        let (mut wr, rkey) = (
            request(IBV_WR_BIND_MW, 0),
            ibv_inc_rkey(unsafe { (*mw).rkey }),
        );
        wr.__bindgen_anon_2.bind_mw = ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
            mw,
            rkey,
            bind_info,
        };
        (wr, rkey)
    }
}
