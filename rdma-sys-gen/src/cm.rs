//! The types, constants and function table of librdmacm.

#![allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    missing_debug_implementations,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unused_parens,
    reason = "generated from C"
)]

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};

use crate::verbs::*;

include!(concat!(env!("RDMA_BINDINGS"), "/cm_types.rs"));
include!(concat!(env!("RDMA_BINDINGS"), "/cm_table.rs"));

/// The inline `rdma_get_local_addr`.
///
/// # Safety
/// `id` must be live.
#[inline]
pub unsafe fn rdma_get_local_addr(id: *mut rdma_cm_id) -> *mut sockaddr {
    // SAFETY: the member lies inside the live identifier.
    unsafe { &raw mut (*id).route.addr.__bindgen_anon_1.src_addr }
}

/// The inline `rdma_get_peer_addr`.
///
/// # Safety
/// `id` must be live.
#[inline]
pub unsafe fn rdma_get_peer_addr(id: *mut rdma_cm_id) -> *mut sockaddr {
    // SAFETY: the member lies inside the live identifier.
    unsafe { &raw mut (*id).route.addr.__bindgen_anon_2.dst_addr }
}
