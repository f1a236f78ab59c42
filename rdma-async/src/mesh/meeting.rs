//! How ranks find each other: all report to rank 0, get its roster, and dial the ranks below them.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rdma_core::Rights;
use rdma_core::conn::{self, Acceptor, Handshake, Target};
use rdma_core::drive::deadline_after;
use zerocopy::{FromBytes, IntoBytes};

use super::address::{is_taken, named_port, rank_0_is_absent};
use super::blame::{blame, missing};
use super::roster::{Entry, Introduction};
use super::{Rendezvous, connected};
use crate::{
    Applicant, Connection, Error, Listener, Message, Node, Options, Refusal, Result, join,
};

/// How long the outcome is given to reach the other ranks.
const VERDICT_TIME: Duration = Duration::from_secs(1);
/// Each has a connection to every other, and the roster names them all.
const MAX_RANKS: usize = 1 << 16;
const PLACE: &str = "rendezvous";

pub(super) struct Meeting<'a> {
    node: &'a Node,
    plan: &'a Rendezvous,
    options: Options,
    listener: Option<Listener>,
    /// Once the meeting has failed, what the listener refuses ranks with.
    failure: Arc<Mutex<Option<Refusal>>>,
    /// The connections, by rank.
    pub(super) peers: Vec<Option<Connection>>,
}

impl<'a> Meeting<'a> {
    pub(super) fn new(node: &'a Node, plan: &'a Rendezvous) -> Result<Self> {
        let (rank, size) = (plan.rank, plan.size);
        if size > MAX_RANKS {
            return Err(Error::invalid(format_args!(
                "a mesh has at most {MAX_RANKS} ranks, not {size}"
            )));
        } else if rank >= size {
            return Err(Error::invalid(format_args!(
                "there is no rank {rank} in a mesh of {size}"
            )));
        }
        let (own, all) = (rank as u32, size as u32);
        let introduction = Introduction {
            rank: own.into(),
            size: all.into(),
        };
        let failure = Arc::<Mutex<Option<Refusal>>>::default();
        let (hook, failed) = (plan.options.accept_hook.clone(), failure.clone());
        let mut options = (plan.options.clone())
            .token([introduction.as_bytes(), &plan.options.token].concat())
            .connect_timeout(plan.timeout)
            .backlog(size)
            .accept_if(move |applicant| {
                let (Introduction { rank, size }, token) =
                    Introduction::ref_from_prefix(applicant.token())
                        .map_err(|_| Refusal::new("this is the listener of a mesh"))?;
                if *size != all || !(own + 1..all).contains(&rank.get()) {
                    return Err(Refusal::new(format!(
                        "rank {rank} of {size} does not belong with rank {own} of {all}"
                    )));
                }
                let applicant = Applicant::new(applicant.peer_address(), token);
                hook.as_ref().map_or(Ok(()), |hook| hook(&applicant))?;
                (failed.lock().ok().and_then(|failure| failure.clone())).map_or(Ok(()), Err)
            });
        (options.needs_every_peer, options.job) = (true, plan.job);
        Ok(Self {
            node,
            plan,
            options,
            listener: None,
            failure,
            peers: vec![None; size],
        })
    }

    pub(super) async fn hold(&mut self) -> Result<()> {
        match (self.plan.rank, self.plan.size) {
            (_, 1) => {}
            (0, _) => self.host().await?,
            _ => self.visit().await?,
        }
        // Once they pass the barrier, the others may dial the same address for their next mesh.
        self.listener = None;
        Ok(())
    }

    /// Tells the other ranks why there is no mesh. The program may exit right after this.
    pub(super) async fn call_off(&mut self, error: &Error) {
        let reason = match error {
            // Each rank finds that out for itself.
            Error::MissingRanks { .. } => None,
            Error::Rank { .. } => Some(error.to_string()),
            own => Some(format!("rank {}: {own}", self.plan.rank)),
        };
        let listener =
            (self.listener.take()).filter(|_| reason.is_some() && self.absent().count() > 0);
        if let Ok(mut failure) = self.failure.lock() {
            *failure = reason.clone().map(Refusal::new);
        }
        let end = async |peer: &Connection| {
            if let Some(reason) = &reason {
                peer.with(|channel, wakeups| channel.fail(reason, wakeups));
            }
            peer.close().await
        };
        let deadline = deadline_after(VERDICT_TIME);
        let ends = join::all(connected(&self.peers).map(|(_, peer)| end(peer)).collect());
        self.until(deadline, ends).await;
        // Ranks that are on their way would otherwise wait out their time, and then blame this one.
        while let Some(listener) = &listener
            && let Some(Ok(peer)) = self.until(deadline, listener.accept()).await
        {
            let _ = end(&peer).await;
        }
    }

    async fn host(&mut self) -> Result<()> {
        let deadline = deadline_after(self.plan.timeout);
        let listener: Listener = self.listen_as_rank_0().await?;
        self.admit(listener.clone(), deadline).await?;
        while self.forget_the_dead() {
            self.admit(listener.clone(), deadline).await?;
        }
        drop(listener);
        // Where each rank came from, and then where it says that it is.
        let size = self.plan.size;
        let mut roster = vec![Entry::default(); 2 * size];
        let mut lengths = vec![size; size];
        for (rank, peer) in connected(&self.peers) {
            let Some(report) = self
                .until(deadline + VERDICT_TIME / 2, peer.receive())
                .await
            else {
                continue;
            };
            let report = report.map_err(blame(rank))?;
            if let Some((port, own)) = report.and_then(|report| Entry::read_report(&report)) {
                roster[rank] = Entry::new(peer.peer_address().ip(), port);
                if let Some(own) = own {
                    (roster[size + rank], lengths[rank]) = (own, 2 * size);
                }
            }
        }
        for (rank, peer) in connected(&self.peers) {
            // A rank that has died is named by the barrier that follows.
            let _ = peer.send(roster[..lengths[rank]].as_bytes()).await;
        }
        missing((1..size).filter(|&rank| roster[rank].is_absent()), PLACE)
    }

    async fn visit(&mut self) -> Result<()> {
        let deadline: Instant = deadline_after(self.plan.timeout);
        let mut first: Connection = self.plan.reach(self.node, &self.options, deadline).await?;
        let (listener, roster): (Listener, Message) = loop {
            self.peers[0] = Some(first.clone());
            match self.check_in(&first).await {
                Err(error) if self.has_died(&first) && conn::now() < deadline => {
                    self.peers[0] = None;
                    first = match self.plan.reach(self.node, &self.options, deadline).await {
                        Err(Error::MissingRanks { .. }) => return Err(error),
                        reached => reached?,
                    }
                }
                outcome => break outcome?,
            }
        };
        let size = self.plan.size;
        let roster = (<[Entry]>::ref_from_bytes(&roster).ok())
            .filter(|roster| [size, 2 * size].contains(&roster.len()))
            .ok_or_else(|| {
                Error::handshake(first.peer_address(), "it sent no roster of this size")
            })?;
        missing((1..size).filter(|&rank| roster[rank].is_absent()), PLACE)?;
        // Rank 0 hears of every rank's failure, and passes it on.
        let verdict = async {
            first.closed().await.map_err(blame(0))?;
            std::future::pending().await
        };
        join::first(
            verdict,
            self.meet_others(listener, roster, first.peer_address()),
        )
        .await
    }

    async fn listen_as_rank_0(&self) -> Result<Listener> {
        let mut failure: Option<Error> = None;
        for address in self.plan.addresses() {
            Target::named(&address)?;
            let listening: Result<Listener> = match named_port(&address) {
                Some(port) => self.listen_everywhere(port),
                None => self.node.listen_with(&address, &self.options).await,
            };
            match listening {
                Err(error) if is_taken(&error) => drop(failure.get_or_insert(error)),
                listening => return listening,
            }
        }
        Err(failure.unwrap_or_else(rank_0_is_absent))
    }

    /// Whether the rank has gone with no word of a failure, so that it may come back. rdma_cm carries
    /// no such word.
    fn has_died(&self, peer: &Connection) -> bool {
        let ending: Result<()> = peer.with(|channel, _| channel.check_alive());
        self.options.handshake.on(peer.domain().device()) == Handshake::Tcp
            && ending.is_err_and(|error| error.peers_reason().is_none())
    }

    /// Makes absent the ranks that have died, and tells whether there were any.
    fn forget_the_dead(&mut self) -> bool {
        let dead: Vec<usize> = connected(&self.peers)
            .filter_map(|(rank, peer)| self.has_died(peer).then_some(rank))
            .collect();
        dead.iter().for_each(|&rank| self.peers[rank] = None);
        !dead.is_empty()
    }

    /// Reports to rank 0, and waits for its roster.
    async fn check_in(&self, first: &Connection) -> Result<(Listener, Message)> {
        let listener: Listener = self.report_to(first).await?;
        // Rank 0 began to wait before this rank reached it.
        let patience: Instant = deadline_after(self.plan.timeout.saturating_add(VERDICT_TIME));
        let received = self.until(patience, first.receive()).await;
        let roster: Result<Option<Message>> = received.ok_or_else(rank_0_is_absent)?;
        let roster: Result<Message> = roster.and_then(|roster| roster.ok_or(Error::Closed));
        Ok((listener, roster.map_err(blame(0))?))
    }

    /// Listens, and tells rank 0 where.
    async fn report_to(&self, first: &Connection) -> Result<Listener> {
        let ip = first.with(|channel, _| channel.local_ip().ok_or_else(|| channel.error()));
        let ip = ip.map_err(blame(0))?.to_canonical();
        // This keeps the scope of a link-local address.
        let mut local = first.peer_address();
        local.set_ip(ip);
        local.set_port(0);
        let listener = match named_port(&self.plan.addresses()[0]) {
            Some(_) => self.listen_everywhere(0)?,
            None => self.node.listen_with(local, &self.options).await?,
        };
        let own = Entry::new(ip, listener.local_address().port());
        let is_whole =
            (first.greeting().hello).is_some_and(|(_, said)| said.takes_mesh_addresses());
        first
            .send(own.as_report(is_whole))
            .await
            .map_err(blame(0))?;
        Ok(listener)
    }

    async fn meet_others(
        &mut self,
        listener: Listener,
        roster: &[Entry],
        first: SocketAddr,
    ) -> Result<()> {
        let deadline = deadline_after(self.plan.timeout);
        self.listener = Some(listener.clone());
        for rank in 1..self.plan.rank {
            let addresses =
                Entry::addresses(roster[rank], roster.get(self.plan.size + rank), first);
            // With retries, an address that swallows packets is soon given up for the other.
            let mut options = self.options.clone();
            options.retries = addresses.len() > 1;
            let peer = self
                .node
                .dial(Target::resolved(&addresses[..])?, &options)
                .await;
            self.peers[rank] = Some(peer.map_err(blame(rank))?);
        }
        self.admit(listener, deadline).await?;
        missing(self.absent(), PLACE)
    }

    fn listen_everywhere(&self, port: u16) -> Result<Listener> {
        self.options.check()?;
        (self.node).serve(
            Acceptor::bind_everywhere(port, self.options.handshake.on(self.node.start().0))?,
            &self.options.clone().all_devices(),
            None,
        )
    }

    /// Accepts the ranks above this one, until all have come or `deadline` passes.
    async fn admit(&mut self, listener: Listener, deadline: Instant) -> Result<()> {
        self.listener = Some(listener.clone());
        let mut absent = self.absent().count();
        while absent > 0
            && let Some(peer) = self.until(deadline, listener.accept()).await
        {
            let peer = peer?;
            let rank = Introduction::ref_from_prefix(peer.peer_token())
                .map_or(0, |(said, _)| said.rank.get() as usize);
            let Some(earlier) = self.peers[rank].replace(peer) else {
                absent -= 1;
                continue;
            };
            // Any answer shows that it lives. With none, the rank has restarted.
            let answer = self
                .until(deadline, earlier.request_memory(0, Rights::READ))
                .await;
            if let Some(Ok(_) | Err(Error::Declined(_))) = answer {
                let reason = format!("two processes have rank {rank}");
                earlier.with(|channel, wakeups| channel.fail(&reason, wakeups));
                return Err(Error::invalid(reason));
            }
        }
        Ok(())
    }

    fn absent(&self) -> impl Iterator<Item = usize> {
        (self.plan.rank + 1..self.plan.size).filter(|&rank| self.peers[rank].is_none())
    }

    async fn until<F: Future>(&self, deadline: Instant, future: F) -> Option<F::Output> {
        self.node.runtime().until(deadline, future).await
    }
}
