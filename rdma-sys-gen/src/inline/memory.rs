//! Windows, device memory, paging advice and domains.

use core::ffi::{c_int, c_uint, c_void};

use libc::{EINVAL, EOPNOTSUPP, EPERM};

use super::dispatch::unsupported;
use crate::verbs::*;

forward! {
    fn ibv_alloc_mw(pd: *mut ibv_pd, kind: ibv_mw_type) -> *mut ibv_mw
        = (*(*pd).context).ops.alloc_mw, else unsupported();
    fn ibv_dealloc_mw(mw: *mut ibv_mw) -> c_int = (*(*mw).context).ops.dealloc_mw, else EOPNOTSUPP;
    fn ibv_advise_mr(pd: *mut ibv_pd, advice: ib_uverbs_advise_mr_advice, flags: u32, list: *mut ibv_sge, count: u32) -> c_int
        = extended!((*pd).context, advise_mr), else EOPNOTSUPP;
    fn ibv_alloc_null_mr(pd: *mut ibv_pd) -> *mut ibv_mr
        = extended!((*pd).context, alloc_null_mr), else unsupported();
    fn ibv_alloc_dm(context: *mut ibv_context, attr: *mut ibv_alloc_dm_attr) -> *mut ibv_dm
        = extended!(context, alloc_dm), else unsupported();
    fn ibv_free_dm(dm: *mut ibv_dm) -> c_int = extended!((*dm).context, free_dm), else EOPNOTSUPP;
    fn ibv_memcpy_to_dm(dm: *mut ibv_dm, offset: u64, host: *const c_void, length: usize) -> c_int
        = (*dm).memcpy_to_dm, else EOPNOTSUPP;
    fn ibv_memcpy_from_dm(host: *mut c_void, dm: *mut ibv_dm, offset: u64, length: usize) -> c_int
        = (*dm).memcpy_from_dm, else EOPNOTSUPP;
    fn ibv_reg_dm_mr(pd: *mut ibv_pd, dm: *mut ibv_dm, offset: u64, length: usize, access: c_uint) -> *mut ibv_mr
        = extended!((*pd).context, reg_dm_mr), else unsupported();
    fn ibv_alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> *mut ibv_td
        = extended!(context, alloc_td), else unsupported();
    fn ibv_dealloc_td(td: *mut ibv_td) -> c_int
        = extended!((*td).context, dealloc_td), else EOPNOTSUPP;
    fn ibv_alloc_parent_domain(context: *mut ibv_context, attr: *mut ibv_parent_domain_init_attr) -> *mut ibv_pd
        = extended!(context, alloc_parent_domain), else unsupported();
    fn ibv_open_xrcd(context: *mut ibv_context, attr: *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd
        = extended!(context, open_xrcd), else unsupported();
    fn ibv_close_xrcd(xrcd: *mut ibv_xrcd) -> c_int
        = extended!((*xrcd).context, close_xrcd), else EOPNOTSUPP;
}

/// The inline `ibv_bind_mw`.
///
/// # Safety
/// As for the C function.
#[inline]
pub unsafe fn ibv_bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> c_int {
    // SAFETY: the caller passes a live window and request, whose region is null or live.
    unsafe {
        let range = (*bind).bind_info;
        let unbinds = range.mr.is_null();
        if (*mw).type_ != IBV_MW_TYPE_1 || (unbinds && (range.addr, range.length) != (0, 0)) {
            return EINVAL;
        }
        if !unbinds && (*range.mr).pd != (*mw).pd {
            return EPERM;
        }
        let op = (*(*mw).context).ops.bind_mw;
        op.map_or(EOPNOTSUPP, |op| op(qp, mw, bind))
    }
}

/// `ibv_inc_rkey(3)`: the same index with the next 8-bit tag.
#[inline]
pub const fn ibv_inc_rkey(rkey: u32) -> u32 {
    (rkey & !0xff) | (rkey.wrapping_add(1) & 0xff)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_key_wraps_within_its_tag() {
        assert_eq!(ibv_inc_rkey(0x1234_5601), 0x1234_5602);
        assert_eq!(ibv_inc_rkey(0x1234_56ff), 0x1234_5600);
    }
}
