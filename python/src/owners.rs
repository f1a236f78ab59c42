//! The Python objects that keep a pool's memory. Any thread can let go of one, and Python frees it later.

#![allow(unsafe_code, reason = "asks the interpreter for a call")]

use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use pyo3::prelude::*;
use rdma_kit::fork::PerProcess;

use crate::runtime::lock;

static RELEASED: PerProcess<Mutex<Released>> = PerProcess::new();

#[derive(Default)]
struct Released {
    objects: Vec<Py<PyAny>>,
    /// Set once the interpreter is exiting.
    is_closed: bool,
}

pub struct Owner(Option<Py<PyAny>>);

impl Owner {
    pub fn new(object: Bound<'_, PyAny>) -> Self {
        Self(Some(object.unbind()))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut released = lock(RELEASED.get());
        if released.is_closed {
            return std::mem::forget(self.0.take());
        }
        released.objects.extend(self.0.take());
        if released.objects.len() == 1 {
            // SAFETY: it needs no GIL, and the interpreter lives until `close` has had this lock. If its
            // queue is full, the next pool or wait frees them.
            unsafe { pyo3::ffi::Py_AddPendingCall(Some(on_main_thread), std::ptr::null_mut()) };
        }
    }
}

/// Every pool and wait calls it, because a main thread that is blocked makes no pending calls.
pub fn free(py: Python<'_>) {
    let objects: Vec<Py<PyAny>> = std::mem::take(&mut lock(RELEASED.get()).objects);
    objects.into_iter().for_each(|object| object.drop_ref(py));
}

pub fn close() {
    lock(RELEASED.get()).is_closed = true;
}

extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
    Python::try_attach(free);
    0
}
