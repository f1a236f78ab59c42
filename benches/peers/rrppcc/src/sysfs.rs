//! rrppcc reads the type of each GID from sysfs, where a device without a kernel driver has no
//! folder. This stands in for those files of `soft0`, so that rrppcc runs on it unchanged.

use std::ffi::{CStr, c_char, c_int};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;

const GID_TYPES: &[u8] = b"/sys/class/infiniband/soft0/ports/1/gid_attrs/types/";

/// Takes the place of the C library's function, through which `File::open` goes.
///
/// # Safety
/// `path` must be a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller passes a C string, and the address of `errno` is always valid.
    unsafe {
        match CStr::from_ptr(path).to_bytes().strip_prefix(GID_TYPES) {
            None => libc::openat(libc::AT_FDCWD, path, flags, mode),
            Some(b"0") => file_that_reads(b"IB/RoCE v1\n").unwrap_or(-1),
            // As the kernel ends the table.
            Some(_) => {
                *libc::__errno_location() = libc::EINVAL;
                -1
            }
        }
    }
}

fn file_that_reads(text: &[u8]) -> io::Result<c_int> {
    let (reader, mut writer) = io::pipe()?;
    writer.write_all(text)?;
    Ok(reader.into_raw_fd())
}
