//! What the crate needs of a runtime: to spawn, and to sleep on a descriptor or a timer.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rdma_core::conn::{self, Target};

use crate::driver::Reactor;
use crate::handoff::GiveWay;
use crate::{Error, Result, join};

const LOOKUP_INTERVAL: Duration = Duration::from_millis(500);

/// Where a [`Node`](crate::Node) runs its background work.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Runtime {
    /// In tasks of this tokio runtime, which needs its I/O and time drivers.
    #[cfg(feature = "tokio")]
    Tokio(::tokio::runtime::Handle),
    /// On async-io, in a thread for the node and one for each listener. Any executor can then run
    /// the futures.
    #[cfg(feature = "async-io")]
    AsyncIo,
}

impl Runtime {
    /// The caller's tokio runtime, else async-io.
    pub(crate) fn current() -> Result<Self> {
        let candidates = [
            #[cfg(feature = "tokio")]
            ::tokio::runtime::Handle::try_current()
                .ok()
                .map(Self::Tokio),
            #[cfg(feature = "async-io")]
            Some(Self::AsyncIo),
        ];
        candidates.into_iter().flatten().next().ok_or_else(|| {
            Error::invalid(
                "no tokio runtime is running here; name one with `NodeBuilder::runtime`, or enable the `async-io` feature",
            )
        })
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        match self {
            #[cfg(feature = "tokio")]
            Self::Tokio(handle) => drop(handle.spawn(task)),
            #[cfg(feature = "async-io")]
            Self::AsyncIo => {
                rdma_core::fork::spawn("rdma-async", || ::async_io::block_on(task))
                    .map_err(|cause| Error::io("start a thread", cause))?;
            }
        }
        Ok(())
    }

    pub(crate) fn give_way(&self) -> GiveWay {
        match self {
            #[cfg(feature = "tokio")]
            Self::Tokio(_) => crate::tokio::give_way,
            #[cfg(feature = "async-io")]
            Self::AsyncIo => |context| context.waker().wake_by_ref(),
        }
    }

    pub(crate) fn watch(&self, source: impl AsFd) -> Result<Sleeper> {
        // A copy, because a reactor takes each descriptor once, and may outlive the source.
        let descriptor = source.as_fd().try_clone_to_owned();
        let reactor = descriptor.and_then(|descriptor| -> io::Result<Box<dyn Reactor>> {
            Ok(match self {
                #[cfg(feature = "tokio")]
                Self::Tokio(handle) => {
                    let _inside = crate::tokio::enter(handle)?;
                    Box::new(crate::tokio::Tokio::register(descriptor)?)
                }
                #[cfg(feature = "async-io")]
                Self::AsyncIo => Box::new(crate::async_io::AsyncIo::register(descriptor)?),
            })
        });
        reactor.map(Sleeper).map_err(cannot_wait)
    }

    /// Gives `None` if `deadline` passes first.
    pub(crate) async fn until<F: Future>(&self, deadline: Instant, future: F) -> Option<F::Output> {
        let timer = async {
            self.sleep_until(deadline).await;
            None
        };
        join::first(async { Some(future.await) }, timer).await
    }

    /// The addresses of `host:port`. With `retries`, a name that has none is looked up again.
    pub(crate) async fn resolve(
        &self,
        name: &str,
        deadline: Instant,
        retries: bool,
    ) -> Result<Vec<SocketAddr>> {
        let target = Target::named(name)?;
        while let Some(lookup) = target.look_up()? {
            let mut sleeper = self.watch(&*lookup)?;
            while lookup.answer().is_none() && conn::now() < deadline {
                poll_fn(|context| sleeper.poll(context, Some(deadline))).await?;
            }
            let next = conn::now() + LOOKUP_INTERVAL;
            match lookup.answer().unwrap_or_else(|| Err(lookup.timed_out())) {
                Err(_) if retries && next < deadline => self.sleep_until(next).await,
                answer => return Ok(answer?),
            }
        }
        Ok(target.addresses())
    }

    pub(crate) async fn sleep_until(&self, deadline: Instant) {
        match self {
            #[cfg(feature = "tokio")]
            Self::Tokio(handle) => {
                let timer = {
                    let Ok(_inside) = crate::tokio::enter(handle) else {
                        return;
                    };
                    ::tokio::time::sleep_until(deadline.into())
                };
                timer.await;
            }
            #[cfg(feature = "async-io")]
            Self::AsyncIo => drop(::async_io::Timer::at(deadline).await),
        }
    }
}

/// A descriptor in a runtime's reactor.
pub(crate) struct Sleeper(pub(crate) Box<dyn Reactor>);

impl Sleeper {
    /// Ready if the descriptor may have become readable since this was last ready, or at `deadline`.
    pub(crate) fn poll(
        &mut self,
        context: &mut Context<'_>,
        deadline: Option<Instant>,
    ) -> Poll<Result<()>> {
        (self.0.poll_either(context, deadline)).map_err(cannot_wait)
    }
}

fn cannot_wait(cause: io::Error) -> Error {
    Error::io("wait in the runtime's reactor", cause)
}
