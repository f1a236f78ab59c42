//! Arrays as the regions of a pool, and as lists of pages.

#![allow(unsafe_code, reason = "adopts the memory of arrays")]

use pyo3::buffer::{PyBuffer, PyUntypedBuffer};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use rdma_kit::net::{Page, SharedPoolBuilder};

use crate::dlpack::{self, Exported};
use crate::engine::{GpuRegion, gpu};
use crate::errors::raise;
use crate::owners::Owner;

pub fn add_region(
    builder: SharedPoolBuilder,
    index: usize,
    array: &Bound<'_, PyAny>,
) -> PyResult<SharedPoolBuilder> {
    if let Ok(region) = array.cast::<GpuRegion>() {
        return Ok(builder.gpu(region.get().0.clone()));
    }
    let refuse = |cause: &str| Err(PyValueError::new_err(format!("array {index} {cause}")));
    let Exported {
        address,
        length,
        gpu: ordinal,
        is_writable,
        is_contiguous,
        owner,
    } = export(index, array)?;
    if length == 0 {
        return refuse("is empty");
    } else if !is_writable {
        return refuse("is read-only");
    } else if !is_contiguous {
        return refuse("is not contiguous in C order");
    }
    let owner: Owner = Owner::new(owner);
    // SAFETY: the export keeps the range until its owner is dropped, and Rust never looks at it.
    Ok(unsafe {
        match ordinal {
            None => builder.adopt(
                std::ptr::with_exposed_provenance_mut(address),
                length,
                owner,
            ),
            Some(ordinal) => builder.gpu(
                gpu(ordinal)?
                    .adopt(address as u64, length, owner)
                    .map_err(raise)?,
            ),
        }
    })
}

fn export<'py>(index: usize, array: &Bound<'py, PyAny>) -> PyResult<Exported<'py>> {
    // Nothing else has this view, so nothing can release it.
    let view: Bound<'py, PyMemoryView> = match PyMemoryView::from(array) {
        Ok(view) => view,
        Err(_) if array.hasattr("__dlpack__")? => return dlpack::export(array),
        Err(cause) => {
            return Err(PyTypeError::new_err(format!(
                "array {index} has neither the buffer protocol nor DLPack: {cause}"
            )));
        }
    };
    // The names of fields stand between colons.
    if (view
        .getattr("format")?
        .extract::<String>()?
        .split(':')
        .step_by(2))
    .any(|codes| codes.contains('O'))
    {
        return Err(PyValueError::new_err(format!(
            "array {index} holds Python objects"
        )));
    }
    let is_contiguous: bool = view.getattr("c_contiguous")?.extract()?;
    let length: usize = view.getattr("nbytes")?.extract()?;
    let address: usize = match is_contiguous && length > 0 {
        true => PyUntypedBuffer::get(&view)?.buf_ptr().expose_provenance(),
        false => 0,
    };
    Ok(Exported {
        address,
        length,
        gpu: None,
        is_writable: !view.getattr("readonly")?.extract::<bool>()?,
        is_contiguous,
        owner: view.into_any(),
    })
}

/// `lengths` may be one number for all.
pub fn pages(
    sources: &Bound<'_, PyAny>,
    targets: &Bound<'_, PyAny>,
    lengths: &Bound<'_, PyAny>,
) -> PyResult<Vec<Page>> {
    let (sources, targets): (Vec<usize>, Vec<usize>) =
        (numbers("sources", sources)?, numbers("targets", targets)?);
    let lengths: Vec<usize> = match lengths.len() {
        Ok(_) => numbers("lengths", lengths)?,
        Err(_) => vec![offset("lengths", lengths.extract()?)?; sources.len()],
    };
    if [targets.len(), lengths.len()] != [sources.len(); 2] {
        return Err(PyValueError::new_err(format!(
            "one array is too short: there are {} sources, {} targets and {} lengths",
            sources.len(),
            targets.len(),
            lengths.len()
        )));
    }
    let pages = sources.into_iter().zip(targets).zip(lengths);
    Ok(Vec::from_iter(pages.map(|((source, target), length)| {
        Page::new(source, target as u64, length)
    })))
}

fn numbers(name: &str, array: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    let is_plain =
        |buffer: &PyBuffer<i64>| buffer.dimensions() == 1 && buffer.format().to_bytes().len() == 1;
    let numbers: PyResult<Vec<i64>> = match PyBuffer::<i64>::get(array).ok().filter(is_plain) {
        Some(buffer) => buffer.to_vec(array.py()),
        None if array.hasattr("tolist")? => array.call_method0("tolist")?.extract(),
        None => array.extract(),
    };
    let wrong = |cause: PyErr| {
        PyTypeError::new_err(format!("`{name}` is no flat array of integers: {cause}"))
    };
    (numbers.map_err(wrong)?.into_iter())
        .map(|number| offset(name, number))
        .collect()
}

fn offset(name: &str, number: i64) -> PyResult<usize> {
    usize::try_from(number)
        .map_err(|_| PyValueError::new_err(format!("`{name}` has the negative number {number}")))
}
