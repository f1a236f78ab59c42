//! A peer, its pools and its transfers.

use std::sync::Arc;

use pyo3::prelude::*;
use rdma_kit::net::{self, TransferOptions};

use crate::arrays;
use crate::engine::{Pool, gpu};
use crate::errors::{duration, raise};
use crate::operation::Operation;
use crate::owners::Owner;
use crate::runtime::{Hold, Scope};

#[pyclass(frozen)]
pub struct Peer(net::Peer, Arc<Hold>);

#[pyclass(frozen)]
pub struct RemotePool(net::RemotePool, Arc<Hold>);

#[pyclass(frozen)]
pub struct PageList(net::PageList, Arc<Hold>);

#[pyclass(frozen)]
pub struct Transfer {
    inner: Arc<net::Transfer>,
    _hold: Arc<Hold>,
}

impl Transfer {
    fn new(transfer: net::Transfer, hold: &Arc<Hold>) -> Self {
        Self {
            inner: transfer.into(),
            _hold: hold.clone(),
        }
    }
}

impl Peer {
    pub fn new(peer: net::Peer, scope: &Scope) -> Self {
        Self(peer.clone(), scope.hold(peer).into())
    }

    fn operation<T, F>(&self, call: impl FnOnce(net::Peer) -> F) -> Operation
    where
        F: Future<Output = net::Result<T>> + Send + 'static,
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Operation::new(call(self.0.clone()))
    }
}

#[pymethods]
impl Peer {
    fn share(&self, pool: &Pool, tag: &str) -> PyResult<()> {
        self.0.share(&pool.0, tag).map_err(raise)
    }

    fn pool(&self, tag: String) -> Operation {
        let hold: Arc<Hold> = self.1.clone();
        self.operation(async move |peer| Ok(RemotePool(peer.pool(&tag).await?, hold)))
    }

    fn send(&self, message: &[u8]) -> Operation {
        let message: Vec<u8> = message.into();
        self.operation(async move |peer| peer.send(&message).await)
    }

    fn receive(&self) -> Operation {
        self.operation(async |peer| {
            Ok(peer
                .receive()
                .await?
                .map(|it| (it.transfer(), it.into_vec())))
        })
        .taking()
    }

    fn expect(&self, timeout: Option<f64>) -> PyResult<Transfer> {
        let transfer: net::Transfer = self.0.expect(duration(timeout)?).map_err(raise)?;
        Ok(Transfer::new(transfer, &self.1))
    }

    fn cancel(&self, id: u64) -> Operation {
        self.operation(async move |peer| peer.cancel(id).await)
    }

    fn close(&self) -> Operation {
        self.operation(async |peer| peer.close().await)
    }

    fn rails(&self) -> Vec<(String, String, bool, u64)> {
        let rails = self.0.rails().into_iter();
        Vec::from_iter(rails.map(|it| {
            (
                it.device.name().into(),
                it.transport.to_string(),
                it.is_up,
                it.moved,
            )
        }))
    }
}

#[pymethods]
impl RemotePool {
    fn regions(&self) -> Vec<u64> {
        self.0.regions()
    }

    fn prepare(
        &self,
        is_read: bool,
        local: &Pool,
        sources: &Bound<'_, PyAny>,
        targets: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
    ) -> PyResult<PageList> {
        let pages: Vec<net::Page> = arrays::pages(sources, targets, lengths)?;
        let prepared: net::Result<net::PageList> = match is_read {
            true => self.0.prepare_read(&local.0, pages),
            false => self.0.prepare_write(&local.0, pages),
        };
        Ok(PageList(prepared.map_err(raise)?, self.1.clone()))
    }
}

#[pymethods]
impl PageList {
    fn nbytes(&self) -> u64 {
        self.0.bytes()
    }

    /// `after` is the number of a GPU, a `cudaEvent_t` there, and what keeps that.
    #[allow(unsafe_code, reason = "adopts an event")]
    fn start(
        &self,
        py: Python<'_>,
        notice: Option<&[u8]>,
        timeout: Option<f64>,
        expected_as: Option<u64>,
        after: Option<(u32, usize, Bound<'_, PyAny>)>,
    ) -> PyResult<Transfer> {
        let mut options: TransferOptions = notice
            .into_iter()
            .fold(TransferOptions::new(), TransferOptions::notice);
        options = expected_as
            .into_iter()
            .fold(options, TransferOptions::expected_as);
        if timeout.is_some() {
            options = options.timeout(duration(timeout)?);
        }
        if let Some((ordinal, event, owner)) = after {
            // SAFETY: the object that has the event keeps it.
            options = options.after(unsafe {
                gpu(ordinal)?.adopt_event(
                    std::ptr::with_exposed_provenance_mut(event),
                    Owner::new(owner),
                )
            });
        }
        let transfer: net::Transfer = py.detach(|| self.0.start_with(options)).map_err(raise)?;
        Ok(Transfer::new(transfer, &self.1))
    }
}

#[pymethods]
impl Transfer {
    fn id(&self) -> u64 {
        self.inner.id()
    }

    fn moved(&self) -> u64 {
        self.inner.moved()
    }

    fn wait(&self) -> Operation {
        let transfer: Arc<net::Transfer> = self.inner.clone();
        Operation::new(async move { transfer.wait().await })
    }

    fn cancel(&self) -> Operation {
        let transfer: Arc<net::Transfer> = self.inner.clone();
        Operation::new(async move { transfer.cancel().await })
    }
}
