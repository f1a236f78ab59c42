//! Moving a queue pair through its states, by hand or in one step.

use std::net::IpAddr;
use std::time::Duration;

use rdma_sys_gen as sys;

use super::transitions;
use crate::device::{Fabric, GidHints};
use crate::error::invalid;
use crate::transport::{Connected, Transport};
use crate::{
    Attributes, Device, LinkLayer, Path, Port, QueueAddress, QueuePair, QueueState, Result, Rights,
    Tcp,
};

const ONLY_RDMA_CM: &str =
    "connecting by addresses or the TCP handshake: iWARP needs rdma_cm, of the `cm` feature";
/// 0.64 ms.
const RECEIVER_NOT_READY_TIMER: u8 = 12;

impl<T: Transport> QueuePair<T> {
    /// What a peer needs in order to reach this queue pair.
    ///
    /// `local_ip` is this host's address on a route to the peer, if one is known, and selects the
    /// GID. [`Dialer`](crate::Dialer) and [`Listener`](crate::Listener) exchange addresses for you.
    ///
    /// # Errors
    /// [`Error::InvalidInput`](crate::Error::InvalidInput) if the port has no GID, or none at the
    /// index that the device was opened with, and [`Error::Verb`](crate::Error::Verb) if it cannot
    /// be queried. [`Error::Unsupported`](crate::Error::Unsupported) on iWARP.
    pub fn address(&self, local_ip: Option<IpAddr>) -> Result<QueueAddress> {
        self.address_on(GidHints {
            local_ip,
            ..GidHints::default()
        })
    }

    /// The attributes in force. The state is the device's own, so it shows a failure too.
    ///
    /// # Errors
    /// [`Error::Verb`](crate::Error::Verb) if the query fails, and
    /// [`Error::Unsupported`](crate::Error::Unsupported) on MANA.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<Attributes> {
        Ok(Attributes::from_raw(&self.raw().query()?, T::CODE))
    }

    /// Changes state or attributes by hand.
    ///
    /// # Errors
    /// [`Error::InvalidInput`](crate::Error::InvalidInput), which names the attribute that is
    /// missing, not allowed or out of range, and [`Error::Verb`](crate::Error::Verb) if the device
    /// refuses. Nothing changes.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&mut self, attributes: &Attributes) -> Result<()> {
        let from: QueueState = self.raw().state()?;
        self.modify_from(from, attributes)
    }

    pub(crate) fn address_on(&self, hints: GidHints) -> Result<QueueAddress> {
        let device = self.domain().device();
        if device.limits().is_iwarp {
            return Err(device.context().unsupported(ONLY_RDMA_CM));
        }
        let (port, entry) = (device.port()?, device.choose_gid(hints)?);
        Ok(QueueAddress {
            gid: entry.gid,
            gid_index: entry.index,
            lid: port.lid,
            queue_pair: self.number(),
            first_packet: self.first_packet(),
            mtu: port.mtu.min(self.settings().mtu),
            reads_served: device.limits().max_reads_served,
        })
    }

    pub(crate) fn path(&self, local: &QueueAddress, remote: &QueueAddress) -> Result<Path> {
        let port: Port = self.domain().device().port()?;
        Ok(Path::between(&port, local, remote).under(&self.fabric()))
    }

    pub(crate) fn fabric(&self) -> Fabric {
        self.settings().fabric.or(self.domain().context().fabric)
    }

    pub(crate) fn tcp(&self) -> Tcp {
        self.settings().tcp_on(self.domain().device())
    }

    /// Names what would keep every packet from a peer that runs this library. A NIC accepts such
    /// addresses, and times out later.
    pub(crate) fn check_reach(&self, local: &QueueAddress, remote: &QueueAddress) -> Result<()> {
        let device: &Device = self.domain().device();
        let port: Port = device.port()?;
        if remote.gid.is_software() && !device.is_software() {
            return Err(invalid!(
                "the listener is on {device}, and the dialer on soft0, which reaches no NIC; set \
                 RDMA_TCP=1 on both sides, and do not pin the listener to its device"
            ));
        }
        let without_nic: &str = match device.is_software() {
            true => {
                "; soft0 reaches no NIC, so if the dialer has one, set RDMA_TCP=1 on both sides"
            }
            false => "",
        };
        // Only InfiniBand has LIDs. A virtual port there may go without.
        let peer_fabric: &str = match port.link_layer {
            LinkLayer::Ethernet if remote.lid != 0 => "InfiniBand",
            LinkLayer::InfiniBand if remote.lid == 0 && !port.needs_global_route => "Ethernet",
            LinkLayer::Ethernet if local.gid.ip().is_ipv4() != remote.gid.ip().is_ipv4() => {
                return Err(invalid!(
                    "the listener's GID {} and the dialer's {} are of different IP versions; give both \
                     interfaces an address of one, or choose with RDMA_DEVICE=NAME:PORT:GID_INDEX\
                     {without_nic}",
                    local.gid.ip(),
                    remote.gid.ip()
                ));
            }
            _ => return Ok(()),
        };
        Err(invalid!(
            "the listener's {device} is on {:?} and the dialer's port on {peer_fabric}; choose \
             ports of one fabric with RDMA_DEVICES{without_nic}",
            port.link_layer
        ))
    }

    /// Takes a new or reset queue pair as far as it can go without a peer.
    pub(super) fn initialize(&mut self) -> Result<()> {
        let device = self.domain().device();
        let datagrams = T::CODE == sys::IBV_QPT_UD;
        // Keys decide what a peer can reach, and only grants have remote keys.
        let rights = match T::CODE {
            _ if !self.settings().serves_peer && !device.limits().is_iwarp => Rights::empty(),
            sys::IBV_QPT_UC => Rights::WRITE,
            _ if device.limits().atomics => Rights::all(),
            _ => Rights::READ_WRITE,
        };
        let partition = self
            .fabric()
            .partition_key
            .filter(|_| !device.limits().is_iwarp)
            .map(|key| device.partition_index(key));
        let init = Attributes {
            port: Some(device.port_number()),
            partition_index: partition.transpose()?.or(Some(0)),
            queue_key: datagrams.then_some(self.settings().queue_key),
            rights: (!datagrams).then_some(rights),
            ..Attributes::moving_to(QueueState::Init)
        };
        if device.limits().is_iwarp {
            // It has no partitions.
            return self.raw().modify(&Attributes {
                partition_index: None,
                ..init
            });
        }
        self.modify_from(QueueState::Reset, &init)?;
        if datagrams {
            self.modify_from(
                QueueState::Init,
                &Attributes::moving_to(QueueState::ReadyToReceive),
            )?;
            self.modify_from(QueueState::ReadyToReceive, &self.start_sending())?;
        }
        Ok(())
    }

    fn start_sending(&self) -> Attributes {
        Attributes {
            send_packet: Some(self.first_packet()),
            ..Attributes::moving_to(QueueState::ReadyToSend)
        }
    }

    fn modify_from(&mut self, from: QueueState, attributes: &Attributes) -> Result<()> {
        transitions::check(T::CODE, from, attributes, self.domain().device().limits())?;
        self.raw().modify(attributes)?;
        if attributes.state == Some(QueueState::ReadyToSend) {
            self.mark_connected();
        }
        Ok(())
    }
}

impl<T: Connected> QueuePair<T> {
    /// Connects to `remote`, with the MTU and read depth that both sides can do. `local` is the
    /// [`address`](Self::address) that the peer was given.
    ///
    /// # Errors
    /// [`Error::Verb`](crate::Error::Verb) if the device refuses. On `soft0` its text names the
    /// cause: the limit on descriptors, a peer of another user, or one on another host. Posted
    /// receives stay queued, and the queue pair must be [reset](Self::reset) before another try.
    pub fn connect(&mut self, local: &QueueAddress, remote: &QueueAddress) -> Result<()> {
        if (local.queue_pair, local.first_packet) != (self.number(), self.first_packet()) {
            return Err(invalid!(
                "the local address is another queue pair's; are the two addresses swapped?"
            ));
        }
        let (reliable, settings) = (T::CODE == sys::IBV_QPT_RC, self.settings());
        let receiving = Attributes {
            path: Some(self.path(local, remote)?),
            mtu: Some(local.mtu.min(remote.mtu)),
            remote_queue_pair: Some(remote.queue_pair),
            receive_packet: Some(remote.first_packet),
            reads_served: reliable.then_some(local.reads_served),
            receiver_not_ready_timer: reliable.then_some(RECEIVER_NOT_READY_TIMER),
            ..Attributes::moving_to(QueueState::ReadyToReceive)
        };
        let sending = Attributes {
            reads_issued: reliable.then_some(
                self.domain()
                    .device()
                    .limits()
                    .max_reads_issued
                    .min(remote.reads_served),
            ),
            ack_timeout: reliable.then(|| self.fabric().ack_timeout(Duration::ZERO)),
            retries: reliable.then(|| self.fabric().retries()),
            receiver_not_ready_retries: reliable.then_some(settings.receiver_not_ready_retries),
            ..self.start_sending()
        };
        self.modify(&receiving)?;
        self.modify_from(QueueState::ReadyToReceive, &sending)
    }
}
