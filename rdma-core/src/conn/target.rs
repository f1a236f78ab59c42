//! Whom to dial: addresses, or a name that is looked up anew for each connection.

use std::any::Any;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{fmt, io};

use once_cell::race::OnceBox;

use super::notifier::Notifier;
use crate::{Error, Result};

type Resolver = Box<dyn Fn() -> io::Result<Vec<SocketAddr>> + Send>;

/// Clones share what is known of the name.
#[derive(Clone)]
pub struct Target(Arc<Inner>);

struct Inner {
    /// `None` if the addresses are fixed.
    resolver: Option<Mutex<Resolver>>,
    /// Completes "cannot ...".
    action: String,
    /// The last answer, which serves while the resolver gives none.
    known: Mutex<Vec<SocketAddr>>,
    /// Shared, so that a resolver that hangs costs one thread however often it is asked.
    running: Mutex<Weak<Lookup>>,
}

/// A question to the system's resolver, which blocks, and so is asked on a thread of its own. Its
/// descriptor becomes readable with the answer.
#[derive(Debug)]
pub struct Lookup {
    done: Notifier,
    action: String,
    answer: OnceBox<io::Result<Vec<SocketAddr>>>,
}

impl Target {
    /// Resolves `address` once, now, which blocks if it is a name.
    pub fn resolved(address: impl ToSocketAddrs) -> Result<Self> {
        let action = "resolve the peer's address";
        let addresses = address.to_socket_addrs();
        let addresses = Vec::from_iter(addresses.map_err(|cause| Error::io(action, cause))?);
        if addresses.is_empty() {
            return Err(Error::InvalidInput("the peer's name has no address".into()));
        }
        Ok(Self::new(None, action.into(), addresses))
    }

    /// Takes `host:port`, where the host is a name or any form of IP address. It never blocks.
    pub fn named(name: &str) -> Result<Self> {
        let name = name.trim();
        if let Ok(address) = name.parse::<SocketAddr>() {
            return Self::resolved(address);
        }
        let action = format!("resolve `{}`", name.escape_debug());
        let Some((host, port)) = split(name) else {
            let advice = "write `host:port`, with an IPv6 address in brackets";
            let cause = io::Error::new(io::ErrorKind::InvalidInput, advice);
            return Err(Error::io(action, cause));
        };
        let address = (host.to_owned(), port);
        Ok(Self::new(Some(resolver(address)), action, Vec::new()))
    }

    /// Takes anything that resolves. It never blocks.
    pub fn of(address: impl ToSocketAddrs + Send + 'static) -> Result<Self> {
        let any: &dyn Any = &address;
        let text = any.downcast_ref::<String>().map(String::as_str);
        if let Some(name) = text.or(any.downcast_ref::<&str>().copied()) {
            Self::named(name)
        } else if let Some(address) = any.downcast_ref::<SocketAddr>() {
            Self::resolved(address)
        } else {
            let action = "resolve the peer's address".into();
            Ok(Self::new(Some(resolver(address)), action, Vec::new()))
        }
    }

    /// Its addresses as of the last answer. There are none before a name's first.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        lock(&self.0.known).clone()
    }

    /// Starts to look the name up. It gives `None` if there is no name.
    pub fn look_up(&self) -> Result<Option<Arc<Lookup>>> {
        if self.0.resolver.is_none() {
            return Ok(None);
        }
        let mut running = lock(&self.0.running);
        if let Some(lookup) = running.upgrade()
            && lookup.answer.get().is_none()
        {
            return Ok(Some(lookup));
        }
        let lookup = Arc::new(Lookup {
            done: Notifier::new()?,
            action: self.0.action.clone(),
            answer: OnceBox::new(),
        });
        let (target, asked) = (self.0.clone(), lookup.clone());
        crate::fork::spawn("rdma-resolver", move || {
            asked.answer.get_or_init(|| target.resolve().into());
            asked.done.notify();
        })
        .map_err(|cause| Error::io("start the resolver's thread", cause))?;
        *running = Arc::downgrade(&lookup);
        Ok(Some(lookup))
    }

    fn new(resolver: Option<Resolver>, action: String, known: Vec<SocketAddr>) -> Self {
        Self(Arc::new(Inner {
            resolver: resolver.map(Mutex::new),
            action,
            known: known.into(),
            running: Mutex::default(),
        }))
    }
}

impl Inner {
    fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let addresses = match &self.resolver {
            Some(resolver) => lock(resolver)()?,
            None => Vec::new(),
        };
        if addresses.is_empty() {
            return Err(io::Error::new(io::ErrorKind::NotFound, "it has no address"));
        }
        lock(&self.known).clone_from(&addresses);
        Ok(addresses)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Target").field(&self.addresses()).finish()
    }
}

impl Lookup {
    /// At least one address, or why there is none. It gives `None` until the resolver has answered.
    pub fn answer(&self) -> Option<Result<Vec<SocketAddr>>> {
        Some(match self.answer.get()? {
            Ok(addresses) => Ok(addresses.clone()),
            Err(cause) => Err(self.failure(io::Error::new(cause.kind(), cause.to_string()))),
        })
    }

    /// The error for one that is given up.
    pub fn timed_out(&self) -> Error {
        self.failure(io::ErrorKind::TimedOut.into())
    }

    fn failure(&self, cause: io::Error) -> Error {
        Error::io(&self.action, cause)
    }
}

impl AsFd for Lookup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.done.as_fd()
    }
}

fn resolver(address: impl ToSocketAddrs + Send + 'static) -> Resolver {
    Box::new(move || address.to_socket_addrs().map(Vec::from_iter))
}

/// The standard library keeps the brackets of `[fe80::1%eth0]:7471`, which no resolver takes.
fn split(name: &str) -> Option<(&str, u16)> {
    let (host, port) = name.rsplit_once(':')?;
    let host = host.trim();
    let inside = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'));
    let host = inside.unwrap_or(host).trim();
    let unscoped = host.split('%').next()?;
    let is_host = !host.is_empty() && (!host.contains(':') || unscoped.parse::<Ipv6Addr>().is_ok());
    is_host.then_some((host, port.trim().parse().ok()?))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_host_is_told_from_its_port() {
        for (name, host) in [
            ("Head.Cluster.:7471", "Head.Cluster."),
            ("head : 7471", "head"),
            ("[fe80::1%eth0]:7471", "fe80::1%eth0"),
            ("fe80::1%eth0:7471", "fe80::1%eth0"),
            ("fd00::1:7471", "fd00::1"),
            ("[10.0.0.1]:7471", "10.0.0.1"),
        ] {
            assert_eq!(split(name), Some((host, 7471)), "{name}");
        }
    }

    #[test]
    fn a_name_that_can_never_resolve_is_refused_at_once_with_advice() {
        for name in [
            "head",
            "head:",
            ":7471",
            "head:70000",
            "::1",
            "[::1]",
            "tcp://head:7471",
        ] {
            let message = Target::named(name).unwrap_err().to_string();
            let expected = format!("cannot resolve `{name}`: write `host:port`");
            assert!(message.starts_with(&expected), "{message}");
        }
    }
}
