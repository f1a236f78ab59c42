//! Arrays as the regions of a pool, and as lists of pages.

#![allow(unsafe_code, reason = "adopts the memory of arrays")]

use std::ops::Range;

use pyo3::buffer::{PyBuffer, PyUntypedBuffer};
use pyo3::exceptions::{PyBufferError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyMemoryView, PyTuple};
use rdma_kit::net::{Page, SharedPoolBuilder};

use crate::dlpack::{self, Exported};
use crate::engine::{GpuRegion, gpu};
use crate::errors::raise;
use crate::owners::Owner;

/// Bounds the search for what an array is a view of.
const MAX_BASES: usize = 32;

pub fn add_regions(
    builder: SharedPoolBuilder,
    arrays: &[Bound<'_, PyAny>],
) -> PyResult<SharedPoolBuilder> {
    let protected: Vec<Range<usize>> = write_protected();
    (arrays.iter().enumerate()).try_fold(builder, |builder, (index, array)| {
        add_region(builder, index, array, &protected)
    })
}

/// PyTorch calls every tensor writable, even one of a file that is mapped for reading.
fn write_protected() -> Vec<Range<usize>> {
    let maps: Vec<u8> = std::fs::read("/proc/self/maps").unwrap_or_default();
    let address = |text: &str| usize::from_str_radix(text, 16).ok();
    Vec::from_iter(String::from_utf8_lossy(&maps).lines().filter_map(|line| {
        let (range, rights) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        (rights.get(1..2)? == "-").then_some(address(start)?..address(end)?)
    }))
}

fn add_region(
    builder: SharedPoolBuilder,
    index: usize,
    array: &Bound<'_, PyAny>,
    protected: &[Range<usize>],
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
    let is_protected =
        |it: &Range<usize>| it.start < address.saturating_add(length) && address < it.end;
    if length == 0 {
        return refuse("is empty");
    } else if !is_writable {
        return refuse("is read-only");
    } else if !is_contiguous {
        return refuse("is not contiguous in C order");
    } else if address == 0 {
        return refuse("has no memory of its own");
    } else if ordinal.is_none() && protected.iter().any(is_protected) {
        return refuse("is in read-only memory");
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
        Err(_) if array.hasattr("__dlpack__")? => {
            return dlpack::export(array).map_err(|cause| {
                let py: Python<'py> = array.py();
                match cause.is_instance_of::<PyBufferError>(py) {
                    true => PyValueError::new_err(format!(
                        "array {index} cannot be exported: {}",
                        cause.value(py)
                    )),
                    false => cause,
                }
            });
        }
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
        // As bytes, because PyO3 refuses a buffer with no dimensions.
        true => PyUntypedBuffer::get(&view.call_method1("cast", ("B",))?)?
            .buf_ptr()
            .expose_provenance(),
        false => 0,
    };
    Ok(Exported {
        address,
        length,
        gpu: None,
        is_writable: !view.getattr("readonly")?.extract::<bool>()?,
        is_contiguous,
        owner: with_bases(view.into_any())?,
    })
}

/// Adds a view of each object that `view` is made from. NumPy's `ndarray(buffer=)` and `memmap` keep
/// none, so their mapping could be closed.
fn with_bases(view: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    let chain = std::iter::successors(Some(view.clone()), |it| {
        let name: &str = if it.is_instance_of::<PyMemoryView>() {
            "obj"
        } else {
            "base"
        };
        it.getattr(name).ok().filter(|base| !base.is_none())
    });
    let bases = chain
        .take(MAX_BASES)
        .skip(2)
        .filter_map(|it| PyMemoryView::from(&it).ok());
    let views = Vec::from_iter(bases.map(Bound::into_any).chain([view.clone()]));
    Ok(PyTuple::new(view.py(), views)?.into_any())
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
        Err(_) => vec![number("lengths", lengths)?; sources.len()],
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
    // The buffer of a masked array has the masked entries too.
    if let Some(buffer) = PyBuffer::<i64>::get(array).ok().filter(is_plain)
        && !array.hasattr("mask")?
    {
        let numbers = buffer.to_vec(array.py())?.into_iter();
        return numbers.map(|number| offset(name, number)).collect();
    }
    let items: PyResult<Vec<Bound<'_, PyAny>>> = match array.hasattr("tolist")? {
        true => array.call_method0("tolist")?.extract(),
        false => array.extract(),
    };
    let items = items.map_err(|cause| not_integers(name, cause))?;
    items.iter().map(|item| number(name, item)).collect()
}

fn number(name: &str, item: &Bound<'_, PyAny>) -> PyResult<usize> {
    match item.extract::<i64>() {
        Ok(_) if item.is_instance_of::<PyBool>() => Err(not_integers(name, "it has booleans")),
        Ok(number) => offset(name, number),
        Err(cause) if cause.is_instance_of::<PyOverflowError>(item.py()) => Err(
            PyValueError::new_err(format!("`{name}` has {item}, which is out of range")),
        ),
        Err(cause) => Err(not_integers(name, cause)),
    }
}

fn not_integers(name: &str, cause: impl std::fmt::Display) -> PyErr {
    PyTypeError::new_err(format!("`{name}` is no flat array of integers: {cause}"))
}

fn offset(name: &str, number: i64) -> PyResult<usize> {
    usize::try_from(number)
        .map_err(|_| PyValueError::new_err(format!("`{name}` has the negative number {number}")))
}
