//! Queue pairs, shared receive queues and work queues.

use core::ffi::c_int;
use core::ptr;

use libc::EOPNOTSUPP;

use super::dispatch::unsupported;
use crate::verbs::*;

forward! {
    fn ibv_post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad_wr: *mut *mut ibv_send_wr) -> c_int
        = (*(*qp).context).ops.post_send, else EOPNOTSUPP;
    fn ibv_post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr) -> c_int
        = (*(*qp).context).ops.post_recv, else EOPNOTSUPP;
    fn ibv_post_srq_recv(srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr) -> c_int
        = (*(*srq).context).ops.post_srq_recv, else EOPNOTSUPP;
    fn ibv_post_wq_recv(wq: *mut ibv_wq, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr) -> c_int
        = (*wq).post_recv, else EOPNOTSUPP;
    fn ibv_get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> c_int
        = extended!((*srq).context, get_srq_num), else EOPNOTSUPP;
    fn ibv_open_qp(context: *mut ibv_context, attr: *mut ibv_qp_open_attr) -> *mut ibv_qp
        = extended!(context, open_qp), else unsupported();
    fn ibv_modify_qp_rate_limit(qp: *mut ibv_qp, attr: *mut ibv_qp_rate_limit_attr) -> c_int
        = extended!((*qp).context, modify_qp_rate_limit), else EOPNOTSUPP;
    fn ibv_modify_wq(wq: *mut ibv_wq, attr: *mut ibv_wq_attr) -> c_int
        = extended!((*wq).context, modify_wq), else EOPNOTSUPP;
    fn ibv_destroy_wq(wq: *mut ibv_wq) -> c_int
        = extended!((*wq).context, destroy_wq), else EOPNOTSUPP;
    fn ibv_create_rwq_ind_table(context: *mut ibv_context, attr: *mut ibv_rwq_ind_table_init_attr) -> *mut ibv_rwq_ind_table
        = extended!(context, create_rwq_ind_table), else unsupported();
    fn ibv_destroy_rwq_ind_table(table: *mut ibv_rwq_ind_table) -> c_int
        = extended!((*table).context, destroy_rwq_ind_table), else EOPNOTSUPP;
}

/// The inline `ibv_post_srq_ops`.
///
/// # Safety
/// As for the C function.
#[inline]
pub unsafe fn ibv_post_srq_ops(
    srq: *mut ibv_srq,
    wr: *mut ibv_ops_wr,
    bad_wr: *mut *mut ibv_ops_wr,
) -> c_int {
    // SAFETY: the caller passes a live queue, a valid list and a writable `bad_wr`.
    unsafe {
        let Some(op) = extended!((*srq).context, post_srq_ops) else {
            *bad_wr = wr;
            return EOPNOTSUPP;
        };
        op(srq, wr, bad_wr)
    }
}

/// The inline `ibv_create_wq`.
///
/// # Safety
/// As for the C function.
#[inline]
pub unsafe fn ibv_create_wq(context: *mut ibv_context, attr: *mut ibv_wq_init_attr) -> *mut ibv_wq {
    // SAFETY: the caller passes a live context and valid attributes. Nobody else has the new
    // queue yet, whose common members the provider leaves to its caller.
    unsafe {
        let wq = extended!(context, create_wq).map_or_else(unsupported, |op| op(context, attr));
        if !wq.is_null() {
            (*wq).wq_context = (*attr).wq_context;
            (*wq).events_completed = 0;
            libc::pthread_mutex_init(&raw mut (*wq).mutex, ptr::null());
            libc::pthread_cond_init(&raw mut (*wq).cond, ptr::null());
        }
        wq
    }
}

/// The inline `ibv_is_qpt_supported`: 1 if `caps` has the bit of that kind of queue pair.
#[inline]
pub const fn ibv_is_qpt_supported(caps: u32, kind: ibv_qp_type) -> c_int {
    (caps.unbounded_shr(kind) & 1) as c_int
}
