//! Reads what `__dlpack__` gives. The capsule stays unconsumed, so it still owns the tensor.

#![allow(unsafe_code, reason = "reads C structures")]

use std::ffi::c_void;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};

const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;
const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. It may be null if they are in C order.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// The memory of an array, which its `owner` keeps.
pub struct Exported<'py> {
    pub address: usize,
    pub length: usize,
    pub gpu: Option<u32>,
    pub is_writable: bool,
    pub is_contiguous: bool,
    pub owner: Bound<'py, PyAny>,
}

pub fn export<'py>(array: &Bound<'py, PyAny>) -> PyResult<Exported<'py>> {
    let py: Python<'py> = array.py();
    let newest = [("max_version", (1, 0))].into_py_dict(py)?;
    let owner: Bound<'py, PyAny> = match array.call_method("__dlpack__", (), Some(&newest)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            array.call_method0("__dlpack__")?
        }
        exported => exported?,
    };
    let capsule: &Bound<'py, PyCapsule> = owner.cast()?;
    // SAFETY: a capsule of either name holds that structure for as long as it lives. Every version starts with
    // its number.
    let (tensor, flags): (&Tensor, u64) = unsafe {
        match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(pointer) if pointer.cast::<u32>().read() == 1 => {
                let versioned: &Versioned = pointer.cast().as_ref();
                (&versioned.tensor, versioned.flags)
            }
            Ok(_) => return Err(PyValueError::new_err("its DLPack version is not 1")),
            Err(_) => (
                capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ref(),
                0,
            ),
        }
    };
    let (mut elements, mut is_contiguous): (i64, bool) = (1, true);
    for axis in (0..tensor.dimensions.max(0) as usize).rev() {
        // SAFETY: each list that is there has an entry for each dimension.
        let (extent, stride) = unsafe {
            (
                *tensor.shape.add(axis),
                (!tensor.strides.is_null()).then(|| *tensor.strides.add(axis)),
            )
        };
        is_contiguous &= extent == 1 || stride.is_none_or(|stride| stride == elements);
        elements = elements.saturating_mul(extent.max(0));
    }
    Ok(Exported {
        address: tensor.data.expose_provenance() + tensor.byte_offset as usize,
        length: (elements as usize)
            .saturating_mul(usize::from(tensor.bits) * usize::from(tensor.lanes))
            / 8,
        gpu: match tensor.device_type {
            CPU | PINNED => None,
            CUDA => Some(tensor.device_id as u32),
            other => {
                return Err(PyValueError::new_err(format!(
                    "it is on a device of DLPack type {other}, not on the host or a CUDA GPU"
                )));
            }
        },
        // What was written to a copy would never show.
        is_writable: flags & (READ_ONLY | COPIED) == 0,
        is_contiguous,
        owner: owner.clone(),
    })
}
