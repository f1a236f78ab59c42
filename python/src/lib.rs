//! The native half of the Python package. `package/` gives each of its operations a blocking and an
//! `asyncio` form.
//!
//! No Rust thread ever takes the GIL, so none can wait for Python or outlive the interpreter inside it.

mod arrays;
mod dlpack;
mod engine;
mod errors;
mod operation;
mod owners;
mod peer;
mod runtime;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        engine::{Engine, GpuRegion, Pool},
        errors::{Error, TransferCancelled},
        operation::{Operation, Wakeups},
        peer::{PageList, Peer, RemotePool, Transfer},
        runtime::shut_down,
    };
}
