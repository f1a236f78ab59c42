//! One listening address for the endpoints of many threads.

use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rdma_core::conn::{self, Acceptor, Handshake, Notifier, Request};
use rdma_core::fork::{self, Origin};
use rdma_core::{Error, Result};

use crate::protocol::Hello;
use crate::wakeups::lock;

/// A client may be quicker than the thread whose endpoint it asks for.
const WAIT_FOR_ENDPOINT: Duration = Duration::from_secs(2);
const MAX_UNPLACED: usize = 256;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// An address that endpoints on any threads [share](crate::EndpointBuilder::listen_on).
///
/// A client goes to the endpoint that it [names](crate::Connect::endpoint), or else to the one with
/// the fewest sessions. A thread of the listener's own hands clients on, and plays no part after
/// that. The address is free again once the last clone and the last of its endpoints are gone.
#[derive(Clone, Debug)]
pub struct Listener(Arc<Running>);

#[derive(Debug)]
struct Running {
    address: SocketAddr,
    handshake: Handshake,
    roster: Arc<Roster>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

#[derive(Debug)]
struct Roster {
    members: Mutex<Vec<Arc<Member>>>,
    stopping: AtomicBool,
    /// Notified when either has changed.
    notifier: Notifier,
}

#[derive(Debug)]
struct Member {
    name: String,
    max_sessions: usize,
    inbox: Mutex<Inbox>,
    /// Readable while clients are in the inbox.
    notifier: Notifier,
}

#[derive(Debug, Default)]
struct Inbox {
    clients: VecDeque<Request>,
    sessions: usize,
}

/// An endpoint's place at a listener.
pub(crate) struct Membership {
    listener: Listener,
    member: Arc<Member>,
}

/// A client for which there is no endpoint yet.
struct Unplaced {
    request: Request,
    name: String,
    until: Instant,
}

pub(crate) fn unknown_name(name: &str) -> String {
    match name {
        "" => "no endpoint is listening at this address".into(),
        name => format!(
            "no endpoint named `{}` is listening at this address",
            name.escape_debug()
        ),
    }
}

pub(crate) fn too_many_sessions(limit: usize) -> String {
    format!("the endpoint has reached its limit of {limit} sessions; raise `max_sessions`")
}

impl Listener {
    /// Listens on a TCP address. Port 0 picks a free one.
    ///
    /// # Errors
    /// [`Error::Io`] if the address cannot be bound.
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::start(address, Handshake::Tcp)
    }

    /// Like [`bind`](Self::bind), for endpoints that use [rdma_cm](crate::EndpointBuilder::rdma_cm).
    ///
    /// # Errors
    /// Those of [`cm::Listener::bind`](rdma_core::cm::Listener::bind).
    #[cfg(feature = "cm")]
    pub fn bind_rdma_cm(address: impl ToSocketAddrs) -> Result<Self> {
        Self::start(address, Handshake::Cm)
    }

    fn start(address: impl ToSocketAddrs, handshake: Handshake) -> Result<Self> {
        let acceptor = Acceptor::bind(address, handshake)?;
        let address = acceptor.local_address();
        let roster = Arc::new(Roster {
            members: Mutex::default(),
            stopping: AtomicBool::new(false),
            notifier: Notifier::new()?,
        });
        let shared = roster.clone();
        let thread = fork::spawn("rpc-listener", move || shared.serve(acceptor))
            .map_err(|cause| Error::io("start the listener's thread", cause))?;
        Ok(Self(Arc::new(Running {
            address,
            handshake,
            roster,
            thread: Some(thread),
            origin: Origin::here(),
        })))
    }

    /// The address that it listens on.
    pub fn local_address(&self) -> SocketAddr {
        self.0.address
    }

    pub(crate) fn handshake(&self) -> Handshake {
        self.0.handshake
    }

    pub(crate) fn join(&self, name: &str, max_sessions: usize) -> Result<Membership> {
        self.0.origin.check()?;
        let mut members = lock(&self.0.roster.members);
        if !name.is_empty() && members.iter().any(|member| member.name == name) {
            return Err(Error::InvalidInput(format!(
                "the listener has an endpoint named `{name}` already"
            )));
        }
        let member = Arc::new(Member {
            name: name.into(),
            max_sessions,
            inbox: Mutex::default(),
            notifier: Notifier::new()?,
        });
        members.push(member.clone());
        self.0.roster.notifier.notify();
        Ok(Membership {
            listener: self.clone(),
            member,
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        self.roster.stopping.store(true, Ordering::Release);
        self.roster.notifier.notify();
        let _already_reported = self.thread.take().map(JoinHandle::join);
    }
}

impl Roster {
    fn serve(&self, mut acceptor: Acceptor) {
        let mut unplaced = VecDeque::new();
        while !self.stopping.load(Ordering::Acquire) {
            if let Err(error) = self.step(&mut acceptor, &mut unplaced) {
                rdma_core::report!(warn, %error, "the listener failed to take a client");
                std::thread::sleep(PAUSE_AFTER_FAILURE);
            }
        }
    }

    fn step(&self, acceptor: &mut Acceptor, unplaced: &mut VecDeque<Unplaced>) -> Result<()> {
        if let Some(request) = acceptor.try_accept()? {
            match Hello::decode(request.peer().1) {
                Ok(greeting) => unplaced.push_back(Unplaced {
                    request,
                    name: greeting.introduction.name,
                    until: conn::now() + WAIT_FOR_ENDPOINT,
                }),
                Err(reason) => request.reject(&reason),
            }
        }
        *unplaced = (unplaced.drain(..).filter_map(|client| self.place(client))).collect();
        let now = conn::now();
        while let crowded = unplaced.len() > MAX_UNPLACED
            && let Some(client) = unplaced.pop_front_if(|client| crowded || client.until <= now)
        {
            client.request.reject(&unknown_name(&client.name));
        }
        let due = unplaced.front().map(|client| client.until);
        let due = due.into_iter().chain(acceptor.next_deadline()).min();
        self.notifier.wait_beside(acceptor.as_fd(), due)
    }

    /// Gives the client back if no endpoint fits it.
    fn place(&self, client: Unplaced) -> Option<Unplaced> {
        let members = lock(&self.members);
        let fitting = members
            .iter()
            .filter(|member| client.name.is_empty() || member.name == client.name);
        let Some(((is_full, _), member)) = fitting
            .map(|member| (member.load(), member))
            .min_by_key(|(load, _)| *load)
        else {
            return Some(client);
        };
        if is_full {
            client
                .request
                .reject(&too_many_sessions(member.max_sessions));
        } else {
            let mut inbox = lock(&member.inbox);
            inbox.clients.push_back(client.request);
            member.notifier.notify();
        }
        None
    }
}

impl Member {
    /// Whether it is full, and its sessions with those that it is about to have.
    fn load(&self) -> (bool, usize) {
        let inbox = lock(&self.inbox);
        let sessions = inbox.sessions + inbox.clients.len();
        (sessions >= self.max_sessions, sessions)
    }
}

impl Membership {
    /// The client counts as a session until the next [`publish_load`](Self::publish_load).
    pub(crate) fn next(&self) -> Option<Request> {
        let mut inbox = lock(&self.member.inbox);
        let client = inbox.clients.pop_front();
        match client {
            Some(_) => inbox.sessions += 1,
            None => self.member.notifier.clear(),
        }
        client
    }

    pub(crate) fn publish_load(&self, sessions: usize) {
        if !self.listener.0.origin.is_inherited() {
            lock(&self.member.inbox).sessions = sessions;
        }
    }
}

impl AsFd for Membership {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.member.notifier.as_fd()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.listener.0.origin.is_inherited() {
            return;
        }
        let roster = &self.listener.0.roster;
        lock(&roster.members).retain(|member| !Arc::ptr_eq(member, &self.member));
        let clients = std::mem::take(&mut lock(&self.member.inbox).clients);
        for request in clients {
            let name = Hello::decode(request.peer().1).map(|asked| asked.introduction.name);
            let client = Unplaced {
                request,
                name: name.unwrap_or_default(),
                until: conn::now(),
            };
            if let Some(client) = roster.place(client) {
                client.request.reject(&unknown_name(&client.name));
            }
        }
    }
}
