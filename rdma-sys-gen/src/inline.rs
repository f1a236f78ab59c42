//! The verbs that are inline functions in C, and so have no symbol.
//!
//! Each returns what its C namesake does. An operation that the provider lacks is `EOPNOTSUPP`.

use core::ffi::{c_int, c_uint};
use core::mem::offset_of;
use core::ptr;

use libc::EOPNOTSUPP;

use crate::MissingSymbol;
use crate::verbs::*;

/// Bits 20 to 29, which a kernel may ignore.
const OPTIONAL_ACCESS_FLAGS: c_uint = 0x3ff << 20;

/// Defines a verb that calls an entry of `ops` on the context of its first argument.
macro_rules! context_op {
    ($name:ident => $op:ident($object:ident: $object_ty:ty $(, $arg:ident: $ty:ty)*) -> $ret:ty, else $absent:expr) => {
        #[doc = concat!("`", stringify!($name), "(3)`.")]
        ///
        /// # Safety
        /// As for the C function.
        #[inline]
        pub unsafe fn $name($object: $object_ty $(, $arg: $ty)*) -> $ret {
            // SAFETY: the caller passes a live object, which keeps its context alive.
            match unsafe { (*(*$object).context).ops.$op } {
                // SAFETY: the caller keeps the C function's contract.
                Some(op) => unsafe { op($object $(, $arg)*) },
                None => $absent,
            }
        }
    };
}

context_op!(ibv_post_send => post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad_wr: *mut *mut ibv_send_wr) -> c_int, else EOPNOTSUPP);
context_op!(ibv_post_recv => post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr) -> c_int, else EOPNOTSUPP);
context_op!(ibv_post_srq_recv => post_srq_recv(srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr) -> c_int, else EOPNOTSUPP);
context_op!(ibv_poll_cq => poll_cq(cq: *mut ibv_cq, entries: c_int, wc: *mut ibv_wc) -> c_int, else -EOPNOTSUPP);
context_op!(ibv_req_notify_cq => req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int, else EOPNOTSUPP);
context_op!(ibv_alloc_mw => alloc_mw(pd: *mut ibv_pd, kind: ibv_mw_type) -> *mut ibv_mw, else unsupported());
context_op!(ibv_dealloc_mw => dealloc_mw(mw: *mut ibv_mw) -> c_int, else EOPNOTSUPP);

fn unsupported<T>() -> *mut T {
    // SAFETY: the address of this thread's `errno` is always valid.
    unsafe { *libc::__errno_location() = EOPNOTSUPP };
    ptr::null_mut()
}

/// `ibv_inc_rkey(3)`: the same index with the next 8-bit tag.
#[inline]
pub const fn ibv_inc_rkey(rkey: u32) -> u32 {
    (rkey & !0xff) | (rkey.wrapping_add(1) & 0xff)
}

/// The extended context around `context`, if it is large enough to hold the member at `offset`.
///
/// The structure grows at its front, so an older provider's begins after ours would.
unsafe fn extended_context(context: *mut ibv_context, offset: usize) -> Option<*mut verbs_context> {
    // SAFETY: the caller passes a live context.
    if unsafe { (*context).abi_compat }.addr() != usize::MAX {
        return None;
    }
    let extended = context
        .wrapping_byte_sub(offset_of!(verbs_context, context))
        .cast::<verbs_context>();
    // SAFETY: in every extended context, `sz` stands directly before `context`.
    let size = unsafe {
        *extended
            .wrapping_byte_add(offset_of!(verbs_context, sz))
            .cast::<usize>()
    };
    (size >= size_of::<verbs_context>() - offset).then_some(extended)
}

impl Verbs {
    /// The `ibv_query_port` macro: the extended operation if there is one, else the old symbol.
    ///
    /// # Safety
    /// `context` must be a live context of this library.
    pub unsafe fn query_port(
        &self,
        context: *mut ibv_context,
        port: u8,
        attr: &mut ibv_port_attr,
    ) -> Result<c_int, MissingSymbol> {
        *attr = ibv_port_attr::default();
        // SAFETY: the context is live, and its size reaches back to `query_port`.
        let op = unsafe {
            extended_context(context, offset_of!(verbs_context, query_port))
                .and_then(|extended| (*extended).query_port)
        };
        // SAFETY: the symbol writes an older layout, which is a prefix of this one.
        unsafe {
            match op {
                Some(op) => Ok(op(context, port, attr, size_of::<ibv_port_attr>())),
                None => self.ibv_query_port(context, port, ptr::from_mut(attr).cast()),
            }
        }
    }

    /// The inline `ibv_query_gid_ex`.
    ///
    /// # Safety
    /// `context` must be a live context of this library.
    pub unsafe fn query_gid_ex(
        &self,
        context: *mut ibv_context,
        port: u32,
        index: u32,
        entry: &mut ibv_gid_entry,
    ) -> Result<c_int, MissingSymbol> {
        // SAFETY: the context is live, and the size is that of `entry`.
        unsafe {
            self._ibv_query_gid_ex(context, port, index, entry, 0, size_of::<ibv_gid_entry>())
        }
    }

    /// The `ibv_reg_mr` macro: only the newer symbol accepts the optional access flags.
    ///
    /// # Safety
    /// As for the C function.
    pub unsafe fn reg_mr(
        &self,
        pd: *mut ibv_pd,
        address: *mut core::ffi::c_void,
        length: usize,
        access: c_uint,
    ) -> Result<*mut ibv_mr, MissingSymbol> {
        // SAFETY: the caller keeps the C function's contract.
        unsafe {
            if access & OPTIONAL_ACCESS_FLAGS == 0 {
                self.ibv_reg_mr(pd, address, length, access as c_int)
            } else {
                self.ibv_reg_mr_iova2(pd, address, length, address.addr() as u64, access)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_key_wraps_within_its_tag() {
        assert_eq!(ibv_inc_rkey(0x1234_5601), 0x1234_5602);
        assert_eq!(ibv_inc_rkey(0x1234_56ff), 0x1234_5600);
    }

    #[test]
    fn an_extended_operation_is_used_only_if_the_context_reaches_back_to_it() {
        let full = size_of::<verbs_context>();
        let offset = offset_of!(verbs_context, query_port);
        for (extended, size, expected) in [
            (true, full, true),
            (true, full - offset - 8, false),
            (false, full, false),
        ] {
            let mut whole = verbs_context {
                sz: size,
                ..Default::default()
            };
            whole.context.abi_compat =
                ptr::without_provenance_mut(if extended { usize::MAX } else { 0 });
            let context = (&raw mut whole).wrapping_byte_add(offset_of!(verbs_context, context));
            // SAFETY: the context lies inside `whole`.
            let found = unsafe { extended_context(context.cast(), offset) };
            assert_eq!(found.is_some(), expected);
        }
    }
}
