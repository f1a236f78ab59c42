//! Finding, opening and querying a device.

mod attributes;
mod context;
mod device_set;
mod events;
mod fabric;
#[cfg(test)]
mod fake_library;
mod finder;
mod gid;
mod key_tags;
mod limits;
mod placement;
mod port;
mod routes;
mod select;
mod transport_kind;

use std::fmt;
use std::sync::Arc;

use rdma_sys_gen as sys;

#[cfg(feature = "cm")]
pub(crate) use attributes::text;
pub use attributes::{DeviceAttributes, DeviceTransport, Guid};
pub(crate) use context::Context;
pub use events::{Event, EventKind, EventSubject};
pub(crate) use events::{Failure, FailureListener, as_context, wait_for_last_receive};
pub use fabric::default_peer_timeout;
pub(crate) use fabric::{FLOW_LABELS, Fabric, HOP_LIMITS, RETRY_COUNTS};
pub use finder::Finder;
pub(crate) use gid::GidHints;
pub use gid::{Gid, GidEntry, GidKind};
pub use limits::Limits;
pub use port::{LinkLayer, Mtu, Port, PortState};
pub(crate) use routes::Route;
use select::Selector;
pub use transport_kind::{Tcp, TransportKind};

use crate::{Error, Result};

/// An open device, with the port that its queue pairs use. Clones share it.
#[derive(Clone)]
#[doc(alias = "ibv_context")]
pub struct Device {
    context: Arc<Context>,
    port: u8,
    gid_index: Option<u8>,
}

impl Device {
    /// Opens the device that `RDMA_DEVICE` names, or else the fastest active port of
    /// InfiniBand or RoCE that `RDMA_DEVICES` allows.
    ///
    /// With the `soft` feature, a machine that has no device at all gets `soft0`.
    ///
    /// # Errors
    /// Those of [`open`](Self::open), or of [`Finder::open`] if `RDMA_DEVICE` is not set.
    pub fn open_default() -> Result<Self> {
        match named_by_environment() {
            Some(value) => Self::open(&value),
            None => Self::finder().open(),
        }
    }

    /// Opens `NAME[:PORT[:GID_INDEX]]`, such as `mlx5_0` or `rxe0:1:2`.
    ///
    /// With no port, the fastest active one is used. With no index, each connection picks the GID
    /// that reaches its peer.
    ///
    /// # Errors
    /// [`Error::NoDevice`] if it is absent or has no active port, [`Error::InvalidInput`] if the
    /// selector is malformed or names a port or GID that the device lacks or if an `RDMA_*` variable
    /// has a bad value, and [`Error::Verb`] if it cannot be opened.
    #[doc(alias = "ibv_open_device")]
    pub fn open(selector: &str) -> Result<Self> {
        Selector::parse(selector)?.open()
    }

    /// Starts a search by name pattern, port, link layer, speed or NUMA node.
    pub fn finder() -> Finder {
        Finder::default()
    }

    /// The names that [`open`](Self::open) accepts on this machine.
    ///
    /// # Errors
    /// Those of [`system_names`](Self::system_names), except that with the `soft` feature a machine
    /// without RDMA is no error.
    #[doc(alias = "ibv_get_device_list")]
    pub fn names() -> Result<Vec<String>> {
        select::names()
    }

    /// Those that `libibverbs` lists. With none, the error says what the machine lacks.
    ///
    /// # Errors
    /// [`Error::NoDevice`] if the library, the kernel's support or a device is missing, and
    /// [`Error::Verb`] if listing fails.
    pub fn system_names() -> Result<Vec<String>> {
        Ok(select::system_devices()?.names())
    }

    /// The device's name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        self.context.name()
    }

    /// What the device is.
    #[doc(alias = "ibv_query_device")]
    pub fn attributes(&self) -> &DeviceAttributes {
        self.context.attributes()
    }

    /// What the device can do.
    #[doc(alias = "ibv_query_device")]
    pub fn limits(&self) -> &Limits {
        self.context.limits()
    }

    /// The present state of the chosen port.
    ///
    /// # Errors
    /// [`Error::Verb`] if the query fails, as it does once the device is removed.
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self) -> Result<Port> {
        self.context.port(self.port)
    }

    /// The filled entries of the chosen port's GID table.
    ///
    /// # Errors
    /// [`Error::Verb`] if a query fails.
    #[doc(alias = "ibv_query_gid_ex")]
    pub fn gids(&self) -> Result<Vec<GidEntry>> {
        self.context.gids(&self.port()?)
    }

    /// The raw context, valid while any handle of this device lives.
    pub fn as_raw(&self) -> *mut sys::ibv_context {
        self.context.as_raw()
    }

    /// Whether part of a reserved huge page can be registered. Where libibverbs keeps registered
    /// pages from forked children, the kernel refuses that.
    #[doc(hidden)]
    pub fn takes_parts_of_huge_pages(&self) -> bool {
        self.context.takes_parts_of_huge_pages
    }

    /// Whether the two are one port of one opening of a device.
    #[doc(hidden)]
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.context, &other.context) && self.port == other.port
    }

    /// What [`open`](Self::open) takes to open the same port again.
    #[doc(hidden)]
    pub fn selector(&self) -> String {
        let index: String = self
            .gid_index
            .map_or_else(String::new, |it| format!(":{it}"));
        format!("{}:{}{index}", self.name(), self.port)
    }

    /// Whether the completion of a write proves that its bytes are in the peer's memory. A NIC
    /// acknowledges them before that, and siw before it has sent them.
    #[doc(hidden)]
    pub fn places_before_completing(&self) -> bool {
        !self.limits().pins_queues && !self.limits().is_iwarp
    }

    /// Whether it is `soft0`, or one of its siblings.
    #[doc(hidden)]
    pub fn is_software(&self) -> bool {
        crate::advice::is_software(self.name())
    }

    /// The GIDs that a connection may choose from. A link-local one counts only if there is no other.
    pub(crate) fn usable_gids(&self) -> Result<Vec<GidEntry>> {
        let mut table: Vec<GidEntry> = self.gids()?;
        table.retain(|entry| self.gid_index.is_none_or(|index| index == entry.index));
        if table.iter().any(|entry| !entry.gid.is_link_local()) {
            table.retain(|entry| !entry.gid.is_link_local());
        }
        table.dedup_by_key(|entry| entry.gid);
        Ok(table)
    }

    /// The slot of the port's partition key, which is that of a full member if there is one.
    pub(crate) fn partition_index(&self, key: u16) -> Result<u16> {
        const FULL_MEMBER: u16 = 0x8000;
        let table: Vec<u16> = self.context.partition_keys(&self.port()?)?;
        let slot = |key: u16| {
            table
                .iter()
                .position(|&other| other == key && key & !FULL_MEMBER != 0)
        };
        let found: Option<usize> = slot(key | FULL_MEMBER).or_else(|| slot(key & !FULL_MEMBER));
        found.map(|index| index as u16).ok_or_else(|| {
            let present = Vec::from_iter(
                table
                    .iter()
                    .filter(|&&key| key & !FULL_MEMBER != 0)
                    .map(|key| format!("{key:#06x}")),
            );
            Error::InvalidInput(format!(
                "{self} is not in the partition {key:#06x}; set RDMA_PARTITION_KEY or \
                 `partition_key` to one of {}",
                present.join(", ")
            ))
        })
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn port_number(&self) -> u8 {
        self.port
    }

    /// Looks the table up afresh, because entries move when addresses come and go.
    pub(crate) fn choose_gid(&self, hints: gid::GidHints) -> Result<GidEntry> {
        let table = self.gids()?;
        match self.gid_index {
            Some(index) => table
                .into_iter()
                .find(|entry| entry.index == index)
                .ok_or_else(|| {
                    Error::InvalidInput(format!(
                        "{self} has no GID at index {index}; leave the index out to have one chosen"
                    ))
                }),
            None => gid::choose(&table, hints, &gid::Routes::of(&table, hints)).ok_or_else(|| {
                Error::InvalidInput(format!(
                    "{self} has no GID; give its network interface an address"
                ))
            }),
        }
    }
}

/// What `RDMA_DEVICE` says.
pub(crate) fn named_by_environment() -> Option<String> {
    fabric::variable("RDMA_DEVICE")
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.name(), self.port)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
