//! The work-request builders of an extended queue pair.

use core::ffi::{c_int, c_void};

use libc::EOPNOTSUPP;

use crate::verbs::*;

forward! {
    fn ibv_wr_atomic_cmp_swp(qp: *mut ibv_qp_ex, rkey: u32, remote: u64, compare: u64, swap: u64)
        = (*qp).wr_atomic_cmp_swp, else not_requested();
    fn ibv_wr_atomic_fetch_add(qp: *mut ibv_qp_ex, rkey: u32, remote: u64, add: u64)
        = (*qp).wr_atomic_fetch_add, else not_requested();
    fn ibv_wr_atomic_write(qp: *mut ibv_qp_ex, rkey: u32, remote: u64, value: *const c_void)
        = (*qp).wr_atomic_write, else not_requested();
    fn ibv_wr_bind_mw(qp: *mut ibv_qp_ex, mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info)
        = (*qp).wr_bind_mw, else not_requested();
    fn ibv_wr_local_inv(qp: *mut ibv_qp_ex, rkey: u32) = (*qp).wr_local_inv, else not_requested();
    fn ibv_wr_rdma_read(qp: *mut ibv_qp_ex, rkey: u32, remote: u64)
        = (*qp).wr_rdma_read, else not_requested();
    fn ibv_wr_rdma_write(qp: *mut ibv_qp_ex, rkey: u32, remote: u64)
        = (*qp).wr_rdma_write, else not_requested();
    fn ibv_wr_rdma_write_imm(qp: *mut ibv_qp_ex, rkey: u32, remote: u64, immediate: __be32)
        = (*qp).wr_rdma_write_imm, else not_requested();
    fn ibv_wr_send(qp: *mut ibv_qp_ex) = (*qp).wr_send, else not_requested();
    fn ibv_wr_send_imm(qp: *mut ibv_qp_ex, immediate: __be32)
        = (*qp).wr_send_imm, else not_requested();
    fn ibv_wr_send_inv(qp: *mut ibv_qp_ex, rkey: u32) = (*qp).wr_send_inv, else not_requested();
    fn ibv_wr_send_tso(qp: *mut ibv_qp_ex, header: *mut c_void, header_size: u16, mss: u16)
        = (*qp).wr_send_tso, else not_requested();
    fn ibv_wr_set_ud_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32)
        = (*qp).wr_set_ud_addr, else not_requested();
    fn ibv_wr_set_xrc_srqn(qp: *mut ibv_qp_ex, remote_srqn: u32)
        = (*qp).wr_set_xrc_srqn, else not_requested();
    fn ibv_wr_set_inline_data(qp: *mut ibv_qp_ex, data: *mut c_void, length: usize)
        = (*qp).wr_set_inline_data, else not_requested();
    fn ibv_wr_set_inline_data_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_data_buf)
        = (*qp).wr_set_inline_data_list, else not_requested();
    fn ibv_wr_set_sge(qp: *mut ibv_qp_ex, lkey: u32, address: u64, length: u32)
        = (*qp).wr_set_sge, else not_requested();
    fn ibv_wr_set_sge_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_sge)
        = (*qp).wr_set_sge_list, else not_requested();
    fn ibv_wr_start(qp: *mut ibv_qp_ex) = (*qp).wr_start, else not_requested();
    fn ibv_wr_abort(qp: *mut ibv_qp_ex) = (*qp).wr_abort, else not_requested();
    fn ibv_wr_complete(qp: *mut ibv_qp_ex) -> c_int = (*qp).wr_complete, else EOPNOTSUPP;
}

/// C crashes here. Going on would let the next setter change the previous request.
#[cold]
fn not_requested() {
    panic!("the queue pair was not created with this operation in `send_ops_flags`");
}
