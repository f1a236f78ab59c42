//! The task that sets connections up ahead of `accept`, as the kernel does for TCP.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use rdma_core::conn::{self, Acceptor, Listening, Request};
use slotmap::{DefaultKey, SlotMap};

use crate::connection::ChannelHandle;
use crate::engine::{Engine, Greeting, Role};
use crate::runtime::Sleeper;
use crate::{Applicant, Connection, Error, Node, Options, Result};

/// For how long a dialer that has yet to confirm takes a place in the backlog.
const CONFIRMATION_TIME: Duration = Duration::from_millis(500);

/// Shared by a listener and its task.
#[derive(Default)]
pub(super) struct Backlog(Mutex<State>);

#[derive(Default)]
pub(super) struct State {
    /// `None` once either has gone.
    pub(super) source: Option<Acceptor>,
    pub(super) connections: VecDeque<Result<Connection>>,
    pub(super) failure: Option<Error>,
    pub(super) callers: SlotMap<DefaultKey, Waker>,
    pub(super) task: Option<Waker>,
}

impl Backlog {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and then wakes the callers of `accept`.
    fn announce<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.lock();
        let (result, callers) = (change(&mut state), Vec::from_iter(state.callers.drain()));
        drop(state);
        callers.into_iter().for_each(|(_, caller)| caller.wake());
        result
    }
}

/// Takes the place of the backlog, for a listener whose connections are parts of something else.
pub(crate) trait Host: Send + Sync {
    /// The options for a dialer with this token, or why it is turned away.
    fn options_for(&self, token: &[u8]) -> Result<Options, String>;

    fn take(&self, connection: Connection);
}

pub(super) struct AcceptTask {
    pub(super) host: Option<Box<dyn Host>>,
    pub(super) node: Node,
    pub(super) options: Options,
    pub(super) listening: Listening,
    pub(super) backlog: Arc<Backlog>,
    pub(super) sleeper: Sleeper,
    /// Those whose dialers have yet to confirm, oldest first, and when each frees its place.
    pub(super) confirming: Vec<(ChannelHandle, Greeting, Instant)>,
}

impl AcceptTask {
    pub(super) async fn run(mut self) {
        if let Err(error) = poll_fn(|context| self.poll(context)).await {
            self.backlog.lock().failure = Some(error);
        }
    }

    /// Sets up at most one connection, so that other tasks run in between.
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.collect_confirmed(context);
        let mut state = self.backlog.lock();
        state.task = Some(context.waker().clone());
        let room = self.options.backlog.saturating_sub(state.connections.len());
        let Some(source) = &mut state.source else {
            return Poll::Ready(Ok(()));
        };
        if room == 0 {
            return Poll::Pending;
        }
        if let Some(&(.., time)) = self.confirming.iter().nth_back(room - 1)
            && conn::now() < time
        {
            ready!(self.sleeper.0.poll_deadline(context, time));
        } else if let Some(request) = source.try_accept()? {
            drop(state);
            let peer = request.peer().0;
            if let Err(error) = self.admit(request) {
                rdma_core::report!(warn, %peer, %error, "a connection cannot be served");
                self.note_shortage(error);
            }
        } else if let Some(error) = source.take_shortage() {
            drop(state);
            self.note_shortage(error.into());
        } else if !source.has_work() {
            ready!(self.sleeper.poll(context, source.next_deadline()))?;
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// A peer that cannot be served is told why, and harms no other.
    fn admit(&mut self, request: Request) -> Result<()> {
        let hosted = self
            .host
            .as_ref()
            .map(|host| host.options_for(&Greeting::read(request.peer(), false)?.token));
        let options: &Options = match &hosted {
            Some(Err(reason)) => {
                request.reject(reason);
                return Ok(());
            }
            Some(Ok(options)) => options,
            None => &self.options,
        };
        // A peer that is moved asks again, and the hook is to see it once.
        let (start, settings) = (self.node.start_with(options), &options.queue_pair);
        let place = |engine: &mut Engine| {
            engine
                .rails()
                .place(request, start, self.listening, settings)
        };
        let Some((request, device)) = self.node.shared().with(place) else {
            return Ok(());
        };
        let judged = Greeting::read(request.peer(), self.options.is_raw).and_then(|greeting| {
            if let (Some(own), Some(job)) = (&self.options.job, &greeting.job) {
                own.admit(job)?;
            }
            if let Some(hook) = &options.accept_hook {
                let verdict = Applicant::new(greeting.address, &greeting.token).judged_by(&**hook);
                verdict.map_err(|refusal| refusal.to_string())?;
            }
            Ok(greeting)
        });
        let node: &Node = &self.node;
        let create =
            |greeting: &_| ChannelHandle::new(node, &device, options, Role::Listener(greeting));
        match judged.map(|greeting| (create(&greeting), greeting)) {
            Err(reason) => request.reject(&reason),
            Ok((Err(error), _)) => {
                request.reject(&error.to_string());
                return Err(error);
            }
            Ok((Ok(handle), greeting)) => {
                handle.with(|channel, wakeups| {
                    channel.accept(request, &greeting, options, wakeups)
                })?;
                (self.confirming).push((handle, greeting, conn::now() + CONFIRMATION_TIME));
            }
        }
        Ok(())
    }

    /// `accept` gives only connections that can carry traffic both ways.
    fn collect_confirmed(&mut self, context: &Context<'_>) {
        for (handle, greeting, time) in std::mem::take(&mut self.confirming) {
            let Poll::Ready(outcome) = handle.poll_connected(context) else {
                self.confirming.push((handle, greeting, time));
                continue;
            };
            if let Err(error) = outcome {
                let peer = greeting.address;
                rdma_core::report!(warn, %peer, %error, "a dialer did not finish the handshake");
                if !self.options.needs_every_peer || error.peers_reason().is_none() {
                    continue;
                }
            }
            self.hand_over(Ok(handle.establish(greeting)));
        }
    }

    /// A dialer that has only gone may dial again.
    fn note_shortage(&mut self, error: Error) {
        if !matches!(error, Error::Core(rdma_core::Error::Handshake { .. }))
            && std::mem::take(&mut self.options.needs_every_peer)
        {
            self.hand_over(Err(error));
        }
    }

    /// If the listener has gone meanwhile, a connection goes with the task.
    fn hand_over(&self, accepted: Result<Connection>) {
        match (&self.host, accepted) {
            (Some(host), Ok(connection)) => host.take(connection),
            (_, accepted) => (self.backlog).announce(|state| state.connections.push_back(accepted)),
        }
    }
}

impl Drop for AcceptTask {
    fn drop(&mut self) {
        self.backlog
            .announce(|state| (state.source.take(), state.task.take()));
    }
}
