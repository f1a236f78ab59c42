//! The inline verbs that call an exported symbol, and so need the table.

use core::ffi::{c_int, c_uint, c_void};
use core::ptr;

use libc::{ENOSYS, EOPNOTSUPP};

use super::dispatch::unsupported;
use crate::MissingSymbol;
use crate::verbs::*;

/// Bits 20 to 29, which a kernel may ignore.
const OPTIONAL_ACCESS_FLAGS: c_uint = 0x3ff << 20;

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
        // SAFETY: the context is live.
        let op = unsafe { extended!(context, query_port) };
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
        address: *mut c_void,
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

    /// The `ibv_reg_mr_iova` macro: as [`Self::reg_mr`], with the address that keys refer to.
    ///
    /// # Safety
    /// As for the C function.
    pub unsafe fn reg_mr_iova(
        &self,
        pd: *mut ibv_pd,
        address: *mut c_void,
        length: usize,
        iova: u64,
        access: c_uint,
    ) -> Result<*mut ibv_mr, MissingSymbol> {
        // SAFETY: the caller keeps the C function's contract.
        unsafe {
            if access & OPTIONAL_ACCESS_FLAGS == 0 {
                self.ibv_reg_mr_iova(pd, address, length, iova, access as c_int)
            } else {
                self.ibv_reg_mr_iova2(pd, address, length, iova, access)
            }
        }
    }

    /// The inline `ibv_query_gid_table`: the number of entries, or a negated `errno`.
    ///
    /// # Safety
    /// `context` must be a live context of this library.
    pub unsafe fn query_gid_table(
        &self,
        context: *mut ibv_context,
        entries: &mut [ibv_gid_entry],
    ) -> Result<isize, MissingSymbol> {
        let size = size_of::<ibv_gid_entry>();
        // SAFETY: the context is live, and the count and size are those of `entries`.
        unsafe { self._ibv_query_gid_table(context, entries.as_mut_ptr(), entries.len(), 0, size) }
    }

    /// The inline `ibv_query_device_ex`. Without the extended operation, only `orig_attr` is set.
    ///
    /// # Safety
    /// `context` must be a live context of this library.
    pub unsafe fn query_device_ex(
        &self,
        context: *mut ibv_context,
        attr: &mut ibv_device_attr_ex,
    ) -> Result<c_int, MissingSymbol> {
        let size = size_of::<ibv_device_attr_ex>();
        // SAFETY: the context is live, the input is optional, and the size is that of `attr`.
        let extended = unsafe {
            extended!(context, query_device_ex).map(|op| op(context, ptr::null(), attr, size))
        };
        match extended {
            None | Some(EOPNOTSUPP | ENOSYS) => {
                *attr = ibv_device_attr_ex::default();
                // SAFETY: the context is live.
                unsafe { self.ibv_query_device(context, &mut attr.orig_attr) }
            }
            Some(code) => Ok(code),
        }
    }

    /// The inline `ibv_create_qp_ex`: the old symbol serves if only a domain is given.
    ///
    /// # Safety
    /// As for the C function.
    pub unsafe fn create_qp_ex(
        &self,
        context: *mut ibv_context,
        attr: *mut ibv_qp_init_attr_ex,
    ) -> Result<*mut ibv_qp, MissingSymbol> {
        // SAFETY: the caller keeps the C function's contract. The old attributes are a prefix.
        unsafe {
            if (*attr).comp_mask == IBV_QP_INIT_ATTR_PD {
                return self.ibv_create_qp((*attr).pd, attr.cast());
            }
            Ok(extended!(context, create_qp_ex).map_or_else(unsupported, |op| op(context, attr)))
        }
    }

    /// The inline `ibv_create_srq_ex`: the old symbol serves for a basic queue in a domain.
    ///
    /// # Safety
    /// As for the C function.
    pub unsafe fn create_srq_ex(
        &self,
        context: *mut ibv_context,
        attr: *mut ibv_srq_init_attr_ex,
    ) -> Result<*mut ibv_srq, MissingSymbol> {
        const TYPED: u32 = IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_TYPE;
        // SAFETY: the caller keeps the C function's contract. The old attributes are a prefix.
        unsafe {
            let basic = match (*attr).comp_mask {
                IBV_SRQ_INIT_ATTR_PD => true,
                TYPED => (*attr).srq_type == IBV_SRQT_BASIC,
                _ => false,
            };
            if basic {
                return self.ibv_create_srq((*attr).pd, attr.cast());
            }
            Ok(extended!(context, create_srq_ex).map_or_else(unsupported, |op| op(context, attr)))
        }
    }
}
