//! Answers the measurements of any number of clients, on one thread.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, Write};
use std::rc::Rc;
use std::task::{Poll, Waker};

use anyhow::{Context, Result};
use rdma_kit::rpc::{Endpoint, Session};
use rdma_kit::{Device, Frozen, Grant, ProtectionDomain, QueueAddress, RemoteRegion, Rights};

use super::plan::{ECHO, OPEN, Operation, Plan, TAKE, local_ip};
use super::queues::{Queues, filled};

pub const LISTENING: &str = "listening on ";
const TURNS_PER_PROGRESS: usize = 256;

/// The far end of one client's sends, reads or writes.
struct Target {
    queues: Queues,
    _grant: Option<Grant>,
    reply: Frozen,
    replies_owed: u32,
    session: Session,
}

#[derive(Default)]
struct Targets {
    open: Vec<Target>,
    waker: Option<Waker>,
}

pub fn run(address: &str) -> Result<()> {
    let domain = ProtectionDomain::new(&Device::open_default()?)?;
    let targets = Rc::<RefCell<Targets>>::default();
    let opened = targets.clone();
    let endpoint = Endpoint::builder()
        .domain(&domain)
        .serve_sync(ECHO, |request| request.into_payload())
        .serve_sync(TAKE, |_| Ok(()))
        .serve_sync(OPEN, move |request| {
            let (target, answer) =
                Target::open(&domain, request.session(), &request.0, &request.1)?;
            let targets = &mut opened.borrow_mut();
            targets.open.push(target);
            targets.waker.take().into_iter().for_each(Waker::wake);
            Ok(answer)
        })
        .listen(address)
        .with_context(|| format!("cannot serve on `{address}`"))?;
    let address = endpoint.local_address().context("it is not listening")?;
    writeln!(io::stdout(), "{LISTENING}{address}")?;

    // It polls while there are targets, and otherwise lets the endpoint sleep.
    Ok(endpoint.block_on(poll_fn(|context| {
        let Targets { open, waker } = &mut *targets.borrow_mut();
        open.retain_mut(|target| {
            !target.session.is_closed() && (0..TURNS_PER_PROGRESS).all(|_| target.turn().is_ok())
        });
        if open.is_empty() {
            *waker = Some(context.waker().clone());
        } else {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }))?)
}

impl Target {
    fn open(
        domain: &ProtectionDomain,
        session: &Session,
        plan: &Plan,
        client: &QueueAddress,
    ) -> Result<(Self, (QueueAddress, RemoteRegion))> {
        plan.check()?;
        let mut queues = Queues::new(domain, plan)?;
        let (mut grant, mut reply_size) = (None, 0);
        if plan.operation == Operation::Send {
            queues.post_receives(plan.depth, plan.size)?;
            reply_size = plan.reply_size();
        } else {
            grant = Some(domain.grant(filled(domain, plan.size)?, Rights::READ_WRITE)?);
        }
        let address = queues.queue_pair.address(local_ip(session))?;
        queues.queue_pair.connect(&address, client)?;
        let region = grant.as_ref().map(Grant::remote).unwrap_or_default();
        let target = Self {
            queues,
            _grant: grant,
            reply: filled(domain, reply_size)?.freeze(),
            replies_owed: 0,
            session: session.clone(),
        };
        Ok((target, (address, region)))
    }

    fn turn(&mut self) -> Result<()> {
        for completion in self.queues.completions.poll()? {
            completion.result?;
            if let Some(message) = completion.into_buffer() {
                self.queues.queue_pair.receive(message, 0)?;
                self.replies_owed += 1;
            }
        }
        if self.replies_owed > 0 {
            self.replies_owed -= self.queues.send(&self.reply, self.replies_owed)?;
        }
        Ok(())
    }
}
