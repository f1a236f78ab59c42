//! Errors as exceptions.

use std::time::Duration;

use pyo3::exceptions::{PyConnectionError, PyException, PyTimeoutError, PyValueError};
use pyo3::{PyErr, PyResult, create_exception};
use rdma_kit::{Error as Core, net};

create_exception!(
    rdma_kit,
    Error,
    PyException,
    "A failure of a device or of a transfer."
);
create_exception!(
    rdma_kit,
    TransferCancelled,
    Error,
    "One side has cancelled the transfer."
);

pub fn raise(error: impl Into<net::Error>) -> PyErr {
    let error: net::Error = error.into();
    let text: String = error.to_string();
    match error {
        net::Error::Cancelled => TransferCancelled::new_err(text),
        net::Error::Closed
        | net::Error::Disconnected(_)
        | net::Error::Core(Core::Rejected { .. } | Core::Handshake { .. }) => {
            PyConnectionError::new_err(text)
        }
        net::Error::Core(Core::InvalidInput(_)) => PyValueError::new_err(text),
        net::Error::Core(Core::TimedOut(_)) => PyTimeoutError::new_err(text),
        net::Error::Core(Core::Io { cause, .. }) => std::io::Error::new(cause.kind(), text).into(),
        _ => Error::new_err(text),
    }
}

/// `None` and infinity are no limit.
pub fn duration(seconds: Option<f64>) -> PyResult<Duration> {
    match seconds {
        None => Ok(Duration::MAX),
        Some(seconds) if seconds >= 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        Some(seconds) => Err(PyValueError::new_err(format!(
            "a time-out is 0 seconds or more, not {seconds}"
        ))),
    }
}
