//! Completion queues, plain and extended.

use core::ffi::{c_int, c_uint};

use libc::EOPNOTSUPP;

use super::dispatch::unsupported;
use crate::verbs::*;

forward! {
    fn ibv_poll_cq(cq: *mut ibv_cq, entries: c_int, wc: *mut ibv_wc) -> c_int
        = (*(*cq).context).ops.poll_cq, else -EOPNOTSUPP;
    fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int
        = (*(*cq).context).ops.req_notify_cq, else EOPNOTSUPP;
    fn ibv_modify_cq(cq: *mut ibv_cq, attr: *mut ibv_modify_cq_attr) -> c_int
        = extended!((*cq).context, modify_cq), else EOPNOTSUPP;
    fn ibv_create_cq_ex(context: *mut ibv_context, attr: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex
        = extended!(context, create_cq_ex), else unsupported();
    fn ibv_query_rt_values_ex(context: *mut ibv_context, values: *mut ibv_values_ex) -> c_int
        = extended!(context, query_rt_values), else EOPNOTSUPP;
    fn ibv_start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int
        = (*cq).start_poll, else EOPNOTSUPP;
    fn ibv_next_poll(cq: *mut ibv_cq_ex) -> c_int = (*cq).next_poll, else EOPNOTSUPP;
    fn ibv_end_poll(cq: *mut ibv_cq_ex) = (*cq).end_poll, else ();
}

// A field that the queue was not created with may have no reader, and is then zero.
forward! {
    fn ibv_wc_read_opcode(cq: *mut ibv_cq_ex) -> ibv_wc_opcode = (*cq).read_opcode, else 0;
    fn ibv_wc_read_vendor_err(cq: *mut ibv_cq_ex) -> u32 = (*cq).read_vendor_err, else 0;
    fn ibv_wc_read_byte_len(cq: *mut ibv_cq_ex) -> u32 = (*cq).read_byte_len, else 0;
    fn ibv_wc_read_imm_data(cq: *mut ibv_cq_ex) -> __be32 = (*cq).read_imm_data, else 0;
    fn ibv_wc_read_invalidated_rkey(cq: *mut ibv_cq_ex) -> u32 = (*cq).read_imm_data, else 0;
    fn ibv_wc_read_qp_num(cq: *mut ibv_cq_ex) -> u32 = (*cq).read_qp_num, else 0;
    fn ibv_wc_read_src_qp(cq: *mut ibv_cq_ex) -> u32 = (*cq).read_src_qp, else 0;
    fn ibv_wc_read_wc_flags(cq: *mut ibv_cq_ex) -> c_uint = (*cq).read_wc_flags, else 0;
    fn ibv_wc_read_slid(cq: *mut ibv_cq_ex) -> u32 = (*cq).read_slid, else 0;
    fn ibv_wc_read_sl(cq: *mut ibv_cq_ex) -> u8 = (*cq).read_sl, else 0;
    fn ibv_wc_read_dlid_path_bits(cq: *mut ibv_cq_ex) -> u8 = (*cq).read_dlid_path_bits, else 0;
    fn ibv_wc_read_completion_ts(cq: *mut ibv_cq_ex) -> u64 = (*cq).read_completion_ts, else 0;
    fn ibv_wc_read_completion_wallclock_ns(cq: *mut ibv_cq_ex) -> u64
        = (*cq).read_completion_wallclock_ns, else 0;
    fn ibv_wc_read_cvlan(cq: *mut ibv_cq_ex) -> u16 = (*cq).read_cvlan, else 0;
    fn ibv_wc_read_flow_tag(cq: *mut ibv_cq_ex) -> u32 = (*cq).read_flow_tag, else 0;
    fn ibv_wc_read_tm_info(cq: *mut ibv_cq_ex, info: *mut ibv_wc_tm_info)
        = (*cq).read_tm_info, else ();
}

/// The inline `ibv_cq_ex_to_cq`: an extended queue begins with a plain one.
#[inline]
pub const fn ibv_cq_ex_to_cq(cq: *mut ibv_cq_ex) -> *mut ibv_cq {
    cq.cast()
}
