//! Verbs that the device lacks. When it is preloaded, they keep its objects from the real library.

use std::ffi::{c_int, c_void};

use rdma_sys_gen::*;
use rustix::io::Errno;

use super::handle::set_errno;

macro_rules! unsupported {
    ($($name:ident($($ty:ty),*) $(-> $ret:ty = $failure:expr)?;)*) => {
        $(
            #[cfg_attr(preload, unsafe(no_mangle))]
            extern "C" fn $name($(_: $ty),*) $(-> $ret)? {
                set_errno(Errno::OPNOTSUPP);
                $($failure)?
            }
        )*

        pub(super) const VERBS: Verbs = {
            let mut verbs = Verbs::EMPTY;
            $(verbs.$name = Some($name);)*
            verbs
        };
    };
}

unsupported! {
    ibv_get_device_index(*mut ibv_device) -> c_int = -1;
    ibv_import_device(c_int) -> *mut ibv_context = std::ptr::null_mut();
    ibv_import_pd(*mut ibv_context, u32) -> *mut ibv_pd = std::ptr::null_mut();
    ibv_import_mr(*mut ibv_pd, u32) -> *mut ibv_mr = std::ptr::null_mut();
    ibv_import_dm(*mut ibv_context, u32) -> *mut ibv_dm = std::ptr::null_mut();
    ibv_unimport_pd(*mut ibv_pd);
    ibv_unimport_mr(*mut ibv_mr);
    ibv_unimport_dm(*mut ibv_dm);
    ibv_rereg_mr(*mut ibv_mr, c_int, *mut ibv_pd, *mut c_void, usize, c_int) -> c_int = IBV_REREG_MR_ERR_INPUT;
    ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int = libc::EOPNOTSUPP;
    ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int = libc::EOPNOTSUPP;
    ibv_resolve_eth_l2_from_gid(*mut ibv_context, *mut ibv_ah_attr, *mut u8, *mut u16) -> c_int = -libc::EOPNOTSUPP;
    ibv_set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int = libc::EOPNOTSUPP;
    ibv_query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int = libc::EOPNOTSUPP;
}
