//! The two system calls on pages that no safe library covers.

#![allow(unsafe_code, reason = "system calls")]

use libc::c_ulong;

const MAX_NODES: usize = 1024;
const MASK_BITS: usize = c_ulong::BITS as usize;

/// Asks that the untouched, page-aligned `bytes` come from `node` while it has room, and tells
/// whether the kernel agreed.
pub(super) fn prefer_node(bytes: &[u8], node: u32) -> bool {
    let mut mask: [c_ulong; MAX_NODES / MASK_BITS] = [0; _];
    let Some(word) = mask.get_mut(node as usize / MASK_BITS) else {
        return false;
    };
    *word = 1 << (node as usize % MASK_BITS);
    // SAFETY: the call changes no byte, and reads one bit less of the mask than it is told.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            bytes.as_ptr(),
            bytes.len(),
            libc::MPOL_PREFERRED as c_ulong,
            mask.as_ptr(),
            MAX_NODES + 1,
            0 as c_ulong,
        )
    };
    result == 0
}

/// Whether the page that holds `byte` is in memory.
pub(super) fn is_resident(byte: &u8) -> bool {
    let page = std::ptr::from_ref(byte).map_addr(|at| at - at % rustix::param::page_size());
    let mut status = 0;
    // SAFETY: the call reads no memory, and writes one status for the one page.
    let result = unsafe { libc::mincore(page.cast_mut().cast(), 1, &mut status) };
    result == 0 && status & 1 == 1
}
