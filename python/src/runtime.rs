//! The thread that drives the nodes, and the closing of peers before it stops.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rdma_kit::fork::{Origin, PerProcess};
use rdma_kit::net;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::errors::raise;
use crate::owners;

/// How long an exit waits for peers to take their last messages.
const PATIENCE: Duration = Duration::from_secs(5);

/// A forked child starts its own.
static PROCESS: PerProcess<Process> = PerProcess::new();

#[derive(Default)]
struct Process {
    runtime: Mutex<Option<Runtime>>,
    exit: CancellationToken,
    peers: TaskTracker,
}

/// The peers of one engine.
#[derive(Clone)]
pub struct Scope {
    pub runtime: Handle,
    pub origin: Origin,
    end: CancellationToken,
    peers: TaskTracker,
}

/// Keeps a peer open, unless its engine closes or the program exits.
pub struct Hold(Option<DropGuard>, Origin);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Stops every device's access to memory, before the interpreter frees any.
#[pyfunction]
pub fn shut_down(py: Python<'_>) {
    let process: &Process = PROCESS.get();
    let runtime: Option<Runtime> = lock(&process.runtime).take();
    if let Some(runtime) = runtime {
        py.detach(|| {
            process.exit.cancel();
            process.peers.close();
            _ = runtime
                .block_on(async { tokio::time::timeout(PATIENCE, process.peers.wait()).await });
            runtime.shutdown_timeout(PATIENCE);
        });
    }
    owners::close();
}

impl Scope {
    pub fn new() -> PyResult<Self> {
        let process: &Process = PROCESS.get();
        let mut running = lock(&process.runtime);
        let start = || {
            (Builder::new_multi_thread().worker_threads(1))
                .thread_name("rdma-kit")
                .enable_all()
                .build()
        };
        let runtime: Runtime = running.take().map_or_else(start, Ok)?;
        Ok(Self {
            runtime: running.insert(runtime).handle().clone(),
            origin: Origin::here(),
            end: process.exit.child_token(),
            peers: TaskTracker::new(),
        })
    }

    pub fn check(&self) -> PyResult<()> {
        self.origin.check().map_err(raise)?;
        match self.end.is_cancelled() {
            true => Err(PyValueError::new_err("the engine is closed")),
            false => Ok(()),
        }
    }

    pub async fn unless_closed<T>(
        &self,
        work: impl Future<Output = net::Result<T>>,
    ) -> net::Result<T> {
        (self.end.run_until_cancelled(work).await).unwrap_or(Err(net::Error::Closed))
    }

    pub fn hold(&self, peer: net::Peer) -> Hold {
        let released: CancellationToken = self.end.child_token();
        let hold: Hold = Hold(Some(released.clone().drop_guard()), self.origin);
        let closing = self.peers.track_future(async move {
            released.cancelled().await;
            // A peer that is lost needs no closing.
            _ = peer.close().await;
        });
        PROCESS.get().peers.spawn_on(closing, &self.runtime);
        hold
    }

    pub async fn close(self) {
        self.end.cancel();
        self.peers.close();
        self.peers.wait().await;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // One of the parent's threads may have held its lock.
        if self.1.is_inherited() {
            std::mem::forget(self.0.take());
        }
    }
}
