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

include!("generated/cm_types.rs");
include!("generated/cm_table.rs");
