//! A Rust future, which a thread waits for or an event loop polls.

use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use rdma_kit::conn::Inbox;
use rdma_kit::drive::deadline_after;
use rdma_kit::net;

use crate::errors::{duration, raise};
use crate::owners;
use crate::runtime::lock;

/// How often a thread that waits lets Python handle signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// A result, which becomes an object once the GIL is back.
type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

#[pyclass(frozen)]
pub struct Operation {
    future: Mutex<Option<Pin<Box<dyn Future<Output = Outcome> + Send>>>>,
    is_taking: bool,
}

/// The operations of one event loop that want to be polled. Its descriptor is readable while there are any.
#[pyclass(frozen)]
pub struct Wakeups(Arc<Inbox<u64>>);

struct ThreadWaker(Thread);

impl Operation {
    pub fn new<T>(future: impl Future<Output = net::Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self {
            future: Mutex::new(Some(Box::pin(async move {
                let result: net::Result<T> = future.await;
                Box::new(|py: Python<'_>| result.map_err(raise)?.into_py_any(py)) as Outcome
            }))),
            is_taking: false,
        }
    }

    /// For a result that can be had only once. Signals are then handled before it is taken, because a
    /// handler that raises afterwards would lose it.
    pub fn taking(self) -> Self {
        Self {
            is_taking: true,
            ..self
        }
    }

    fn advance(&self, waker: &Waker) -> Option<Outcome> {
        let mut future = lock(&self.future);
        let Poll::Ready(outcome) = future
            .as_mut()?
            .as_mut()
            .poll(&mut Context::from_waker(waker))
        else {
            return None;
        };
        *future = None;
        Some(outcome)
    }
}

#[pymethods]
impl Operation {
    #[pyo3(signature = (timeout=None))]
    fn block(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let deadline: Instant = deadline_after(duration(timeout)?);
        let waker: Waker = Arc::new(ThreadWaker(thread::current())).into();
        let failure: PyErr = loop {
            owners::free(py);
            let pause: Instant = deadline.min(Instant::now() + SIGNAL_INTERVAL);
            let wait = || loop {
                match (
                    self.advance(&waker),
                    pause.checked_duration_since(Instant::now()),
                ) {
                    (None, Some(left)) => thread::park_timeout(left),
                    (outcome, _) => return outcome,
                }
                if self.is_taking {
                    return None;
                }
            };
            if let Some(outcome) = py.detach(wait) {
                return outcome(py);
            } else if let Err(signal) = py.check_signals() {
                break signal;
            } else if Instant::now() >= deadline {
                break PyTimeoutError::new_err("the wait has timed out");
            }
        };
        self.abandon();
        Err(failure)
    }

    /// Gives a tuple with the result, or `None` until `token` is among the wake-ups.
    fn poll(
        &self,
        py: Python<'_>,
        wakeups: &Wakeups,
        token: u64,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        owners::free(py);
        let waker: Waker = wakeups.0.waker(token);
        (py.detach(|| self.advance(&waker))
            .map(|outcome| Ok((outcome(py)?,))))
        .transpose()
    }

    /// A traceback can keep the object for long, and the future must not wait meanwhile.
    fn abandon(&self) {
        *lock(&self.future) = None;
    }
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        Inbox::new().map(Self).map_err(raise)
    }

    fn fileno(&self) -> i32 {
        self.0.as_fd().as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        self.0.take()
    }
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
