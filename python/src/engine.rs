//! A node with its listener, and its pools.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use constant_time_eq::constant_time_eq;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rdma_kit::cuda::{Gpu, GpuBuffer};
use rdma_kit::fork::PerProcess;
use rdma_kit::net::{self, Node, Options, PeerListener, Refusal, Runtime, SharedPool};
use rdma_kit::{Device, MemoryOptions, QueuePair, Rights, Tcp};

use crate::errors::{duration, raise};
use crate::operation::Operation;
use crate::peer::Peer;
use crate::runtime::{Scope, lock};
use crate::{arrays, owners};

static GPUS: PerProcess<Mutex<BTreeMap<u32, Gpu>>> = PerProcess::new();

#[pyclass(frozen)]
pub struct Engine {
    node: Node,
    options: Options,
    listener: Arc<Mutex<Option<Arc<PeerListener>>>>,
    scope: Scope,
}

#[pyclass(frozen)]
pub struct Pool(pub SharedPool);

/// Memory that we have allocated on a GPU, which frameworks take by its `__cuda_array_interface__`.
#[pyclass(frozen)]
pub struct GpuRegion(pub GpuBuffer);

pub fn gpu(ordinal: u32) -> PyResult<Gpu> {
    let mut known = lock(GPUS.get());
    let gpu: Gpu =
        (known.get(&ordinal).cloned()).map_or_else(|| Gpu::open(ordinal).map_err(raise), Ok)?;
    Ok(known.entry(ordinal).or_insert(gpu).clone())
}

fn rights(access: &str) -> PyResult<Rights> {
    (access.trim().chars()).try_fold(Rights::empty(), |rights, letter| {
        match letter.to_ascii_lowercase() {
            'r' => Ok(rights | Rights::READ),
            'w' => Ok(rights | Rights::WRITE),
            _ => Err(PyValueError::new_err(format!(
                "`access` is \"r\", \"w\", \"rw\" or \"\", not {access:?}"
            ))),
        }
    })
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        devices: Option<Vec<String>>,
        tcp: bool,
        secret: Vec<u8>,
        peer_timeout: Option<f64>,
        fence_timeout: Option<f64>,
    ) -> PyResult<Self> {
        let settings = QueuePair::builder().tcp(if tcp { Tcp::WithoutRdma } else { Tcp::Never });
        let mut options: Options = Options::new().queue_pair(settings).token(secret.clone());
        // In constant time, which does not tell how many bytes were right.
        let differs = move |token: &[u8]| !constant_time_eq(token, &secret);
        options = options.accept_if(move |peer| match differs(peer.token()) {
            true => Err(Refusal::new("the `secret` is another one")),
            false => Ok(()),
        });
        if peer_timeout.is_some() {
            options = options.peer_timeout(duration(peer_timeout)?);
        }
        if fence_timeout.is_some() {
            options = options.fence_timeout(duration(fence_timeout)?);
        }
        let scope: Scope = Scope::new()?;
        let builder = Node::builder().runtime(Runtime::Tokio(scope.runtime.clone()));
        let build = || match devices {
            Some(names) => builder
                .rails(
                    names
                        .iter()
                        .map(|name| Device::open(name))
                        .collect::<Result<Vec<Device>, _>>()?,
                )
                .build(),
            None => builder.build(),
        };
        Ok(Self {
            node: py.detach(build).map_err(raise)?,
            options,
            listener: Arc::default(),
            scope,
        })
    }

    /// Gives the address for peers.
    fn listen(&self, address: String) -> Operation {
        let (node, options, place) = (
            self.node.clone(),
            // Dialers do not check the secret, and an answer through rdma_cm has little room.
            self.options.clone().token([]),
            self.listener.clone(),
        );
        Operation::new(async move {
            let listener: PeerListener = node.listen_for_peers(address, &options).await?;
            Ok(lock(&place).insert(Arc::new(listener)).address().to_owned())
        })
    }

    fn close(&self) -> Operation {
        if self.scope.origin.is_inherited() {
            return Operation::new(async { Ok(()) });
        }
        *lock(&self.listener) = None;
        let scope: Scope = self.scope.clone();
        Operation::new(async move {
            scope.close().await;
            Ok(())
        })
    }

    fn accept(&self) -> PyResult<Operation> {
        self.scope.check()?;
        let listener: Option<Arc<PeerListener>> = lock(&self.listener).clone();
        let listener =
            listener.ok_or_else(|| PyValueError::new_err("the engine does not listen"))?;
        let scope: Scope = self.scope.clone();
        Ok(Operation::new(async move {
            Ok(Peer::new(
                scope.unless_closed(listener.accept()).await?,
                &scope,
            ))
        })
        .taking())
    }

    fn connect(&self, address: String, timeout: Option<f64>, retry: bool) -> PyResult<Operation> {
        self.scope.check()?;
        let (node, options): (Node, Options) = (
            self.node.clone(),
            self.options.clone().connect_timeout(duration(timeout)?),
        );
        let options: Options = if retry { options.retrying() } else { options };
        let scope: Scope = self.scope.clone();
        Ok(Operation::new(async move {
            let adding = node.add_peer(address, &options);
            Ok(Peer::new(scope.unless_closed(adding).await?, &scope))
        }))
    }

    fn pool(
        &self,
        py: Python<'_>,
        regions: Vec<Bound<'_, PyAny>>,
        access: &str,
        numa_node: Option<u32>,
    ) -> PyResult<Pool> {
        self.scope.check()?;
        owners::free(py);
        // The software device pins nothing, so a cache of any size need not count against `ulimit -l`.
        let options: MemoryOptions = match self.node.device().is_software() {
            true => MemoryOptions::ON_DEMAND,
            false => MemoryOptions::empty(),
        };
        let builder = numa_node.into_iter().fold(
            SharedPool::builder()
                .rights(rights(access)?)
                .options(options),
            net::SharedPoolBuilder::numa_node,
        );
        let builder = arrays::add_regions(builder, &regions)?;
        py.detach(|| builder.build(&self.node))
            .map(Pool)
            .map_err(raise)
    }
}

#[pymethods]
impl Pool {
    fn regions(&self) -> Vec<u64> {
        self.0.regions()
    }

    fn gpu_paths(&self) -> BTreeMap<String, String> {
        let paths = self.0.gpu_paths().into_iter();
        paths
            .map(|(device, path)| (device.name().into(), format!("{path:?}")))
            .collect()
    }
}

#[pymethods]
impl GpuRegion {
    #[new]
    fn new(py: Python<'_>, ordinal: u32, length: usize) -> PyResult<Self> {
        py.detach(|| gpu(ordinal)?.allocate(length).map(Self).map_err(raise))
    }

    #[getter]
    fn __cuda_array_interface__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Bound<'py, pyo3::types::PyDict>> {
        let interface = pyo3::types::PyDict::new(py);
        interface.set_item("shape", (self.0.len(),))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("data", (self.0.address(), false))?;
        interface.set_item("version", 3).map(|()| interface)
    }
}
