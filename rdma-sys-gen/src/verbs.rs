//! The types, constants and function table of libibverbs.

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

use libc::{pthread_cond_t, pthread_mutex_t, timespec};

include!(concat!(env!("RDMA_BINDINGS"), "/verbs_types.rs"));
include!(concat!(env!("RDMA_BINDINGS"), "/verbs_table.rs"));
