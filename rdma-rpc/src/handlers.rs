//! Runs handlers as small tasks whose storage is reused, so that a call allocates nothing.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use crate::engine::{Answer, Engine, Job, SessionKey, cancelled};
use crate::protocol::{Failure, Slot};
use crate::wakeups::{TaskId, TaskWaker, Wakeups};
use crate::{HandlerError, Method, Payload, Request, Session};

/// Room for one running call of one handler.
trait Runner {
    /// Starts a call if there is a `request`, and polls the call. A finished one is dropped.
    fn poll(&mut self, request: Option<Request>, waker: &Waker) -> Poll<Answer>;
    fn stop(&mut self);
}

struct Reusable<S, F> {
    start: S,
    running: Pin<Box<Option<F>>>,
}

impl<S: Fn(Request) -> F, F: Future<Output = Result<Payload, HandlerError>>> Runner
    for Reusable<S, F>
{
    fn poll(&mut self, request: Option<Request>, waker: &Waker) -> Poll<Answer> {
        let polled = catch_unwind(AssertUnwindSafe(|| {
            if let Some(request) = request {
                self.running.set(Some((self.start)(request)));
            }
            let Some(running) = self.running.as_mut().as_pin_mut() else {
                return Poll::Pending;
            };
            let result = std::task::ready!(running.poll(&mut Context::from_waker(waker)));
            self.running.set(None);
            Poll::Ready(result.map_err(|error| (Failure::Handler, error.to_string())))
        }));
        polled.unwrap_or_else(|_| {
            self.stop();
            Poll::Ready(Err((Failure::Panicked, String::new())))
        })
    }

    fn stop(&mut self) {
        let _already_reported = catch_unwind(AssertUnwindSafe(|| self.running.set(None)));
    }
}

pub(crate) struct Handler {
    pub(crate) method: Method,
    new_runner: Box<dyn Fn() -> Box<dyn Runner>>,
    idle: Vec<TaskId>,
}

impl Handler {
    pub(crate) fn new<R: Into<Payload>>(
        method: Method,
        handler: impl AsyncFn(Request) -> Result<R, HandlerError> + 'static,
    ) -> Self {
        let handler = Rc::new(handler);
        let start = move |request| {
            let handler = handler.clone();
            async move { handler(request).await.map(Into::into) }
        };
        let new_runner = move || {
            Box::new(Reusable {
                start: start.clone(),
                running: Box::pin(None),
            }) as Box<dyn Runner>
        };
        Self {
            method,
            new_runner: Box::new(new_runner),
            idle: Vec::new(),
        }
    }
}

type CallName = (SessionKey, Slot);

struct Task {
    runner: Box<dyn Runner>,
    handler: usize,
    /// Set while its call is pending.
    call: Option<CallName>,
    state: Arc<TaskWaker>,
    waker: Waker,
}

pub(crate) struct Handlers {
    handlers: Vec<Handler>,
    tasks: Vec<Task>,
    pending: HashMap<CallName, TaskId>,
    woken: Vec<TaskId>,
    wakeups: Arc<Wakeups>,
}

impl Handlers {
    pub(crate) fn new(handlers: Vec<Handler>, wakeups: Arc<Wakeups>) -> Self {
        Self {
            handlers,
            tasks: Vec::new(),
            pending: HashMap::new(),
            woken: Vec::new(),
            wakeups,
        }
    }

    /// Does the engine's jobs and polls woken tasks, with the engine free for nested calls.
    #[inline]
    pub(crate) fn run(&mut self, engine: &RefCell<Engine>) -> bool {
        let mut worked = false;
        loop {
            let Some(job) = engine.borrow_mut().jobs.pop_front() else {
                break;
            };
            worked = true;
            match job {
                Job::Start {
                    session,
                    slot,
                    handler,
                    payload,
                } => {
                    let call = (session.key, slot);
                    self.start(
                        engine,
                        handler,
                        call,
                        Request::new(Session::new(session), payload),
                    );
                }
                Job::Cancel { session, slot } => self.cancel(engine, (session, slot)),
                Job::Closed { session } => {
                    let calls: Vec<CallName> = self
                        .pending
                        .keys()
                        .filter(|call| call.0 == session)
                        .copied()
                        .collect();
                    calls.into_iter().for_each(|call| self.cancel(engine, call));
                }
            }
        }
        if self.wakeups.any_ready() {
            self.poll_woken(engine);
            worked = true;
        }
        worked
    }

    #[inline]
    fn start(
        &mut self,
        engine: &RefCell<Engine>,
        handler: usize,
        call: CallName,
        request: Request,
    ) {
        let id = self.handlers[handler]
            .idle
            .pop()
            .unwrap_or_else(|| self.new_task(handler));
        let task = &mut self.tasks[id];
        match &mut task.runner.poll(Some(request), &task.waker) {
            Poll::Ready(answer) => {
                self.handlers[handler].idle.push(id);
                engine.borrow_mut().answer(call.0, call.1, answer);
            }
            Poll::Pending => {
                task.call = Some(call);
                self.pending.insert(call, id);
            }
        }
    }

    #[cold]
    fn new_task(&mut self, handler: usize) -> TaskId {
        let id = self.tasks.len();
        let (state, waker) = TaskWaker::new(id, self.wakeups.clone());
        self.tasks.push(Task {
            runner: (self.handlers[handler].new_runner)(),
            handler,
            call: None,
            state,
            waker,
        });
        id
    }

    fn poll_woken(&mut self, engine: &RefCell<Engine>) {
        let mut woken = std::mem::take(&mut self.woken);
        self.wakeups.take_ready(&mut woken);
        for id in woken.drain(..) {
            let task = &mut self.tasks[id];
            task.state.dequeued();
            if let Poll::Ready(answer) = task.runner.poll(None, &task.waker) {
                self.finish(engine, id, answer);
            }
        }
        self.woken = woken;
    }

    /// A call that has been answered meanwhile is no longer pending, and needs nothing.
    fn cancel(&mut self, engine: &RefCell<Engine>, call: CallName) {
        if let Some(&id) = self.pending.get(&call) {
            self.tasks[id].runner.stop();
            self.finish(engine, id, cancelled());
        }
    }

    fn finish(&mut self, engine: &RefCell<Engine>, id: TaskId, mut answer: Answer) {
        let task = &mut self.tasks[id];
        let Some(call) = task.call.take() else { return };
        self.pending.remove(&call);
        self.handlers[task.handler].idle.push(id);
        engine.borrow_mut().answer(call.0, call.1, &mut answer);
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        self.tasks.iter_mut().for_each(|task| task.runner.stop());
    }
}
