//! What went wrong, and what to do about it.

use std::net::SocketAddr;
use std::{fmt, io};

use crate::Status;
use crate::advice::Advised;

/// An [`Error::InvalidInput`], built off the hot path.
macro_rules! invalid {
    ($($message:tt)*) => {{
        std::hint::cold_path();
        $crate::Error::InvalidInput(format!($($message)*))
    }};
}
pub(crate) use invalid;

/// Logs an event, and survives a subscriber that panics, as common ones do in a thread that is
/// exiting. Unwinding from there would abort the process, and from the middle of a clean-up it would
/// free memory that a device can still reach.
#[doc(hidden)]
#[macro_export]
macro_rules! report {
    ($level:ident, $($event:tt)*) => {{
        let log = std::panic::AssertUnwindSafe(|| tracing::$level!($($event)*));
        if let Err(panic) = std::panic::catch_unwind(log) {
            // Dropping anything but a message could panic too.
            if !panic.is::<&str>() && !panic.is::<String>() {
                std::mem::forget(panic);
            }
        }
    }};
}

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of this crate.
///
/// Each call lists its own errors, but for two that any call can give: [`Error::Unsupported`] if the
/// installed library lacks the verb, and [`Error::InvalidInput`] in a forked child, on an object
/// that its parent made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No usable device was found.
    #[error(transparent)]
    NoDevice(#[from] NoDevice),
    /// An argument was refused before it reached the device.
    #[error("{0}")]
    InvalidInput(String),
    /// The device or its library lacks a capability.
    #[error("{device} does not support {what}")]
    Unsupported {
        /// The device's name.
        device: String,
        /// The capability or verb.
        what: &'static str,
    },
    /// The device refused a verb.
    #[error("{verb} failed on {device}: {}", Advised::verb(verb, device, cause))]
    Verb {
        /// The C name of the verb.
        verb: &'static str,
        /// The device's name.
        device: String,
        /// The error number that it gave.
        cause: io::Error,
    },
    /// A registration would pass `RLIMIT_MEMLOCK`, although every idle pool has been trimmed. Its
    /// text names who held the memory.
    #[error(
        "cannot register {} on {device}: the locked-memory limit is {} and {} are in use; \
         raise it with `ulimit -l` or register less{}",
        Size(*requested), Size(*limit), Size(*in_use), Holders(*in_use)
    )]
    LockedMemory {
        /// The device's name.
        device: String,
        /// The bytes asked for.
        requested: usize,
        /// The process's limit in bytes.
        limit: usize,
        /// The bytes that this library has registered in this process.
        in_use: usize,
    },
    /// Every slot of the queue is taken.
    #[error("the work queue is full; poll its completion queue, then post again")]
    QueueFull,
    /// The completion queue has no room to reserve for another work queue.
    #[error(
        "a work queue needs {needed} completion entries and {free} are free; \
         use a larger completion queue or smaller depths"
    )]
    CompletionQueueFull {
        /// The work queue's depth.
        needed: u32,
        /// The entries not yet reserved.
        free: u32,
    },
    /// A work request completed with an error.
    #[error(transparent)]
    Completion(#[from] Status),
    /// The device would not let go of some memory, so it is never used again.
    #[error("the device would not let go of the memory, so it is quarantined")]
    Quarantined,
    /// The peer does not follow the handshake.
    #[error("the handshake with {peer} failed: {reason}")]
    Handshake {
        /// The peer's TCP address.
        peer: SocketAddr,
        /// What it did.
        reason: String,
    },
    /// The peer declined the connection.
    #[error("{peer} refused the connection: {reason}")]
    Rejected {
        /// The peer's TCP address.
        peer: SocketAddr,
        /// The reason that it gave.
        reason: String,
    },
    /// The peer declined a request made through rdma_cm.
    #[error("{peer} rejected the connection")]
    CmRejected {
        /// The peer's IP address and rdma_cm port.
        peer: SocketAddr,
        /// Its private data, padded with zeros.
        data: Vec<u8>,
    },
    /// A wait reached its time limit.
    #[error("timed out waiting for {0}")]
    TimedOut(&'static str),
    /// A system call failed.
    #[error("cannot {action}: {}", Advised::system(cause))]
    Io {
        /// What was tried.
        action: String,
        /// The system's error.
        cause: io::Error,
    },
}

const OR_SOFT: &str = if cfg!(feature = "soft") {
    ""
} else {
    ", or enable the `soft` feature"
};

/// Why no device could be chosen.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NoDevice {
    /// `libibverbs` is not installed.
    #[error("{0}; install libibverbs and its providers{OR_SOFT}")]
    NoLibrary(rdma_sys_gen::LoadError),
    /// The library is there, but the kernel has no RDMA subsystem.
    #[error("the kernel has no RDMA support; load `ib_uverbs`{OR_SOFT}")]
    NoKernelSupport,
    /// RDMA works, but there is no device.
    #[error("there is no RDMA device; add a Soft-RoCE one{OR_SOFT}")]
    NoneInstalled,
    /// The named device is absent.
    #[error("there is no RDMA device named `{name}`: {detail}")]
    NotFound {
        /// The name asked for.
        name: String,
        /// The devices that exist, or why there are none.
        detail: String,
    },
    /// Devices exist, but no port can carry traffic.
    #[error("no RDMA port is usable: {0}")]
    NoActivePort(String),
}

impl Error {
    /// Wraps a system error with what was being tried, as in "cannot `action`".
    pub fn io(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::Io {
            action: action.into(),
            cause: cause.into(),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind;
        let kind = match &error {
            Error::NoDevice(_) => ErrorKind::NotFound,
            Error::InvalidInput(_) => ErrorKind::InvalidInput,
            Error::Unsupported { .. } => ErrorKind::Unsupported,
            Error::Verb { cause, .. } | Error::Io { cause, .. } => cause.kind(),
            Error::LockedMemory { .. } => ErrorKind::OutOfMemory,
            Error::QueueFull => ErrorKind::WouldBlock,
            Error::CompletionQueueFull { .. } => ErrorKind::QuotaExceeded,
            Error::Completion(_) => ErrorKind::ConnectionAborted,
            Error::Quarantined => ErrorKind::Other,
            Error::Handshake { .. } => ErrorKind::InvalidData,
            Error::Rejected { .. } => ErrorKind::ConnectionRefused,
            Error::CmRejected { .. } => ErrorKind::ConnectionRefused,
            Error::TimedOut(_) => ErrorKind::TimedOut,
        };
        Self::new(kind, error)
    }
}

/// A refusal that gives back what the call had taken.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Refused<T> {
    /// Why the call was refused.
    pub error: Error,
    /// What the device never got.
    pub returned: T,
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

/// A byte count in the largest unit that holds it exactly.
struct Size(usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
            .into_iter()
            .find(|&(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= shift)
            .unwrap_or((0, "bytes"));
        write!(f, "{} {unit}", self.0 >> shift)
    }
}

/// Who held the memory at the refusal that reported so many bytes in use.
struct Holders(usize);

impl fmt::Display for Holders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let holders = crate::holders::recall(self.0);
        holders
            .iter()
            .enumerate()
            .try_for_each(|(index, &(name, bytes))| {
                let lead = if index == 0 { "; it is held by" } else { "," };
                write!(f, "{lead} {name} ({})", Size(bytes))
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_locked_memory_error_names_request_limit_and_remedy() {
        let error = Error::LockedMemory {
            device: "mlx5_0".into(),
            requested: 256 << 20,
            limit: 8 << 20,
            in_use: 4100 << 10,
        };
        assert_eq!(
            error.to_string(),
            "cannot register 256 MiB on mlx5_0: the locked-memory limit is 8 MiB and 4100 KiB \
             are in use; raise it with `ulimit -l` or register less"
        );
        assert_eq!(io::Error::from(error).kind(), io::ErrorKind::OutOfMemory);
    }
}
