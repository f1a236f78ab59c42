//! What is compared with what, and the ratio that it should reach.

use std::fmt;

use anyhow::{Result, ensure};

use super::probe::{Perftest, Probe, Ucx, Via};
use super::programs::PYTHON;

const PAGE: u32 = 32 << 10;
const MIB: u32 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Row {
    pub id: &'static str,
    pub title: &'static str,
    pub baseline_title: &'static str,
    pub unit: Unit,
    pub ours: Probe,
    /// The fastest counts.
    pub baselines: &'static [Probe],
    /// Of ours over the baseline: the most for a time, the least for a rate.
    pub target: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Microseconds,
    PerSecond(&'static str),
    /// With operations of this size.
    BytesPerSecond(u32),
    /// Of a core. The rate is that of seconds to seconds of processor time.
    Percent,
}

const CALLS: Unit = Unit::PerSecond("calls/s");
const OPERATIONS: Unit = Unit::PerSecond("ops/s");
const IDLE_LIMIT: Probe = Probe::PercentOfCore(2.0);

static ROWS: &[Row] = &[
    Row {
        id: "everyday-rpc-1",
        title: "`Client` to `Server`, 1 task",
        baseline_title: "tokio's TCP",
        unit: CALLS,
        ours: Probe::Unpinned("everyday-rpc-1"),
        baselines: &[Probe::Unpinned("everyday-tcp-1")],
        target: Some(10.0),
    },
    Row {
        id: "everyday-rpc-24",
        title: "`Client` to `Server`, 24 tasks",
        baseline_title: "tokio's TCP, a socket for each task",
        unit: CALLS,
        ours: Probe::Unpinned("everyday-rpc-24"),
        baselines: &[Probe::Unpinned("everyday-tcp-24")],
        target: Some(10.0),
    },
    Row {
        id: "everyday-endpoint-1",
        title: "`Client` to an `Endpoint` under `run_until`, 1 task",
        baseline_title: "tokio's TCP",
        unit: CALLS,
        ours: Probe::Unpinned("everyday-endpoint-1"),
        baselines: &[Probe::Unpinned("everyday-tcp-1")],
        target: Some(10.0),
    },
    Row {
        id: "everyday-endpoint-24",
        title: "`Client` to an `Endpoint` under `run_until`, 24 tasks",
        baseline_title: "tokio's TCP, a socket for each task",
        unit: CALLS,
        ours: Probe::Unpinned("everyday-endpoint-24"),
        baselines: &[Probe::Unpinned("everyday-tcp-24")],
        target: Some(10.0),
    },
    Row {
        id: "everyday-net-24",
        title: "`net`, 24 tasks with a connection each",
        baseline_title: "tokio's TCP, a socket for each task",
        unit: CALLS,
        ours: Probe::Unpinned("everyday-net-24"),
        baselines: &[Probe::Unpinned("everyday-tcp-24")],
        target: Some(8.0),
    },
    Row {
        id: "everyday-peers",
        title: "`Client` to `Server`, 24 tasks",
        baseline_title: "The faster of `tarpc` and `tonic`",
        unit: CALLS,
        ours: Probe::Unpinned("everyday-rpc-24"),
        baselines: &[
            Probe::TcpPeer("tarpc", "shared-24"),
            Probe::TcpPeer("tarpc", "apart-24"),
            Probe::TcpPeer("tonic", "shared-24"),
            Probe::TcpPeer("tonic", "apart-24"),
        ],
        target: Some(15.0),
    },
    Row {
        id: "everyday-busy",
        title: "`Client` to `Server`, 24 tasks, a hog on each CPU",
        baseline_title: "tokio's TCP beside the same hogs",
        unit: CALLS,
        ours: Probe::Busy("everyday-rpc-24"),
        baselines: &[Probe::Busy("everyday-tcp-24")],
        target: Some(1.0),
    },
    Row {
        id: "tcp-latency",
        title: "`Client` to `Server` over TCP, round trip",
        baseline_title: "tokio's TCP",
        unit: Unit::Microseconds,
        ours: Probe::Apart("everyday-rpc-1"),
        baselines: &[Probe::Apart("everyday-tcp-1")],
        target: Some(1.2),
    },
    Row {
        id: "tcp-rate",
        title: "The same with 24 tasks",
        baseline_title: "The faster of `tarpc` and `tonic`",
        unit: CALLS,
        ours: Probe::Apart("everyday-rpc-24"),
        baselines: &[
            Probe::PeerApart("tarpc", "shared-24"),
            Probe::PeerApart("tarpc", "apart-24"),
            Probe::PeerApart("tonic", "shared-24"),
            Probe::PeerApart("tonic", "apart-24"),
        ],
        target: Some(5.0),
    },
    Row {
        id: "tcp-bulk",
        title: "Paged writes of 32 KiB pages over TCP",
        baseline_title: "`iperf3`, one stream",
        unit: Unit::BytesPerSecond(PAGE),
        ours: Probe::Apart("net-bulk"),
        baselines: &[Probe::Iperf(PAGE)],
        target: Some(0.85),
    },
    Row {
        id: "verbs-rate",
        title: "Prepared sends and a receive slab, 32 B",
        baseline_title: "The same loop in C",
        unit: Unit::PerSecond("messages/s"),
        ours: Probe::Pair("verbs-prepared"),
        baselines: &[Probe::InC("verbs-c")],
        target: Some(0.95),
    },
    Row {
        id: "verbs-rate-general",
        title: "Safe post and poll, 32 B sends",
        baseline_title: "The same loop in C",
        unit: Unit::PerSecond("messages/s"),
        ours: Probe::Pair("verbs-safe"),
        baselines: &[Probe::InC("verbs-c")],
        target: None,
    },
    Row {
        id: "pool-fixed",
        title: "Take and return a buffer",
        baseline_title: "`ArrayQueue` and an `Arc` clone",
        unit: OPERATIONS,
        ours: Probe::Alone("pool-fixed"),
        baselines: &[Probe::Alone("queue-fixed")],
        target: Some(3.0),
    },
    Row {
        id: "pool-threads",
        title: "The same on two threads",
        baseline_title: "`ArrayQueue` and an `Arc` clone",
        unit: OPERATIONS,
        ours: Probe::Alone("pool-threads"),
        baselines: &[Probe::Alone("queue-threads")],
        target: Some(15.0),
    },
    Row {
        id: "pool-mixed",
        title: "64 B to 1 MiB, 1,000 live",
        baseline_title: "mimalloc",
        unit: OPERATIONS,
        ours: Probe::Alone("pool-mixed"),
        baselines: &[Probe::Alone("mimalloc-mixed")],
        target: Some(1.0),
    },
    Row {
        id: "rpc-latency",
        title: "32 B echo, round trip",
        baseline_title: "Raw send and receive",
        unit: Unit::Microseconds,
        ours: Probe::Pair("rpc-latency"),
        baselines: &[Probe::Pair("raw-latency")],
        target: Some(1.3),
    },
    Row {
        id: "rpc-rate",
        title: "32 B echo, 64 in flight",
        baseline_title: "UCX `ucp_am_bw`, one way",
        unit: CALLS,
        ours: Probe::Pair("rpc-rate"),
        baselines: &[Probe::Ucx(Ucx::MessageRate)],
        target: Some(1.5),
    },
    Row {
        id: "rpc-rate-raw",
        title: "32 B echo, 64 in flight",
        baseline_title: "Raw send and receive",
        unit: CALLS,
        ours: Probe::Pair("rpc-rate"),
        baselines: &[Probe::Pair("raw-rate")],
        target: None,
    },
    Row {
        id: "rpc-idle-sessions",
        title: "The same beside 999 idle sessions",
        baseline_title: "With no idle session",
        unit: CALLS,
        ours: Probe::Pair("rpc-crowded"),
        baselines: &[Probe::Pair("rpc-rate")],
        target: Some(0.9),
    },
    Row {
        id: "rpc-bulk",
        title: "1 MiB requests, 4 in flight",
        baseline_title: "`ib_read_bw`",
        unit: Unit::BytesPerSecond(MIB),
        ours: Probe::Pair("rpc-bulk"),
        baselines: &[Probe::Perftest(Perftest::Bandwidth("ib_read_bw", MIB))],
        target: Some(0.9),
    },
    Row {
        id: "rpc-bulk-raw",
        title: "1 MiB requests, 4 in flight",
        baseline_title: "Raw READs",
        unit: Unit::BytesPerSecond(MIB),
        ours: Probe::Pair("rpc-bulk"),
        baselines: &[Probe::Pair("raw-bulk")],
        target: None,
    },
    Row {
        id: "rpc-stream",
        title: "A stream of 1 MiB items from the client",
        baseline_title: "1 MiB requests, 4 in flight",
        unit: Unit::BytesPerSecond(MIB),
        ours: Probe::Pair("stream-up"),
        baselines: &[Probe::Pair("rpc-bulk")],
        target: Some(0.9),
    },
    Row {
        id: "rpc-stream-down",
        title: "The same from the server",
        baseline_title: "1 MiB requests, 4 in flight",
        unit: Unit::BytesPerSecond(MIB),
        ours: Probe::Pair("stream-down"),
        baselines: &[Probe::Pair("rpc-bulk")],
        target: Some(0.9),
    },
    Row {
        id: "rpc-bulk-limited",
        title: "64 MiB echo, 2 in flight, with 8 MiB of locked memory",
        baseline_title: "With no limit",
        unit: Unit::BytesPerSecond(128 * MIB),
        ours: Probe::Unpinned("storage-bulk"),
        baselines: &[Probe::Unpinned("storage-bulk-unlimited")],
        target: Some(0.5),
    },
    Row {
        id: "rpc-overload",
        title: "A ring of 3 chains, 1,024 writers for each head",
        baseline_title: "48 writers",
        unit: CALLS,
        ours: Probe::Alone("storage-ring-1024"),
        baselines: &[Probe::Alone("storage-ring-48")],
        target: Some(0.9),
    },
    Row {
        id: "rpc-isolation",
        title: "p99 of 8 KiB calls, beside a busy client and a frozen one",
        baseline_title: "Beside the busy one alone",
        unit: Unit::Microseconds,
        ours: Probe::Unpinned("storage-frozen"),
        baselines: &[Probe::Unpinned("storage-beside")],
        target: Some(5.0),
    },
    Row {
        id: "rpc-typed-bytes",
        title: "A `Vec<u8>` field of 1 MiB, 4 in flight",
        baseline_title: "The same vector as bulk",
        unit: Unit::BytesPerSecond(MIB),
        ours: Probe::Pair("rpc-vector-field"),
        baselines: &[Probe::Pair("rpc-vector-bulk")],
        target: Some(0.5),
    },
    Row {
        id: "rpc-peers",
        title: "32 B echo, 32 in flight",
        baseline_title: "The faster of `rrppcc` and `ruapc`",
        unit: CALLS,
        ours: Probe::Pair("rpc-rate-32"),
        baselines: &[Probe::Peer("rrppcc", "echo"), Probe::Peer("ruapc", "echo")],
        target: Some(5.0),
    },
    Row {
        id: "async-latency",
        title: "32 B ping-pong on tokio, round trip",
        baseline_title: "`async-rdma`, in its faster mode",
        unit: Unit::Microseconds,
        ours: Probe::Pair("net-latency"),
        baselines: &[
            Probe::Peer("async-rdma", "latency"),
            Probe::Peer("async-rdma", "latency-raw"),
        ],
        target: Some(0.25),
    },
    Row {
        id: "async-bulk",
        title: "Paged writes of 32 KiB pages",
        baseline_title: "`ib_write_bw`",
        unit: Unit::BytesPerSecond(PAGE),
        ours: Probe::Pair("net-bulk"),
        baselines: &[Probe::Perftest(Perftest::Bandwidth("ib_write_bw", PAGE))],
        target: Some(0.95),
    },
    Row {
        id: "transfer-read",
        title: "Reads of 256 random 32 KiB pages of a 1 GiB pool",
        baseline_title: "`ib_read_bw` over 1 GiB",
        unit: Unit::BytesPerSecond(PAGE),
        ours: Probe::Pools("transfer-read"),
        baselines: &[Probe::Perftest(Perftest::OverPool("ib_read_bw", PAGE))],
        target: Some(0.95),
    },
    Row {
        id: "transfer-write",
        title: "Writes of the same",
        baseline_title: "`ib_write_bw` over 1 GiB",
        unit: Unit::BytesPerSecond(PAGE),
        ours: Probe::Pools("transfer-write"),
        baselines: &[Probe::Perftest(Perftest::OverPool("ib_write_bw", PAGE))],
        target: Some(0.95),
    },
    Row {
        id: "transfer-small",
        title: "Writes of 4,096 prepared pages of 1 KiB",
        baseline_title: "`ib_write_bw`",
        unit: Unit::BytesPerSecond(1024),
        ours: Probe::Pools("transfer-small"),
        baselines: &[Probe::Perftest(Perftest::Bandwidth("ib_write_bw", 1024))],
        target: Some(0.8),
    },
    Row {
        id: "gpu-staged",
        title: "`transfer-read` from GPU to GPU",
        baseline_title: "The slower of the pinned copy and `transfer-read`",
        unit: Unit::BytesPerSecond(PAGE),
        ours: Probe::OnGpu("transfer-gpu"),
        baselines: &[Probe::Slowest(&[
            Probe::Alone("pinned-in"),
            Probe::Alone("pinned-out"),
            Probe::Pools("transfer-read"),
        ])],
        target: Some(0.8),
    },
    Row {
        id: "python-local",
        title: "Reads of those pages from Python, on one host",
        baseline_title: "NIXL over shared memory",
        unit: Unit::BytesPerSecond(PAGE),
        ours: Probe::Python("ours-read", Via::SharedMemory),
        baselines: &[
            Probe::Python("nixl-read", Via::SharedMemory),
            Probe::Python("nixl-write", Via::SharedMemory),
        ],
        target: Some(2.5),
    },
    Row {
        id: "python-tcp",
        title: "The same over TCP",
        baseline_title: "The faster of Mooncake and NIXL over TCP",
        unit: Unit::BytesPerSecond(PAGE),
        ours: Probe::Python("ours-read", Via::Tcp),
        baselines: &[
            Probe::Python("nixl-read", Via::Tcp),
            Probe::Python("nixl-write", Via::Tcp),
            Probe::Python("mooncake-read", Via::Tcp),
            Probe::Python("mooncake-write", Via::Tcp),
        ],
        target: Some(2.0),
    },
    Row {
        id: "async-connect",
        title: "Time to connect",
        baseline_title: "`async-rdma`, which sleeps for 1 s",
        unit: Unit::Microseconds,
        ours: Probe::Pair("net-connect"),
        baselines: &[Probe::Peer("async-rdma", "connect")],
        target: Some(0.1),
    },
    Row {
        id: "async-connect-raw",
        title: "Time to connect",
        baseline_title: "`async-rdma` in raw mode: a bare QP",
        unit: Unit::Microseconds,
        ours: Probe::Pair("net-connect"),
        baselines: &[Probe::Peer("async-rdma", "connect-raw")],
        target: None,
    },
    Row {
        id: "idle-cpu-net",
        title: "4,000 idle connections",
        baseline_title: "The most that is allowed",
        unit: Unit::Percent,
        ours: Probe::Pair("idle-net"),
        baselines: &[IDLE_LIMIT],
        target: Some(1.0),
    },
    Row {
        id: "idle-cpu-rpc",
        title: "4,096 idle sessions",
        baseline_title: "The most that is allowed",
        unit: Unit::Percent,
        ours: Probe::Pair("idle-rpc"),
        baselines: &[IDLE_LIMIT],
        target: Some(1.0),
    },
    Row {
        id: "soft-latency",
        title: "`ib_send_lat`, 32 B, one way",
        baseline_title: "UCX `tag_lat`",
        unit: Unit::Microseconds,
        ours: Probe::Perftest(Perftest::Latency),
        baselines: &[Probe::Ucx(Ucx::Latency)],
        target: Some(1.25),
    },
    Row {
        id: "soft-bandwidth",
        title: "`ib_write_bw`, 1 MiB",
        baseline_title: "UCX `tag_bw`",
        unit: Unit::BytesPerSecond(MIB),
        ours: Probe::Perftest(Perftest::Bandwidth("ib_write_bw", MIB)),
        baselines: &[Probe::Ucx(Ucx::Bandwidth(MIB))],
        target: Some(1.0),
    },
];

/// The rows that `names` stand for, or all. On rxe, only those against an RDMA crate are on offer.
pub fn select(names: &[String], rxe: bool) -> Result<Vec<&'static Row>> {
    let is_rdma_peer = |probe: &Probe| matches!(probe, Probe::Peer(..));
    let offered = ROWS
        .iter()
        .filter(|row| !rxe || row.probes().any(is_rdma_peer));
    for name in names {
        let ids: Vec<&str> = offered.clone().map(|row| row.id).collect();
        ensure!(
            offered.clone().any(|row| row.answers_to(name)),
            "there is no row {name}; the rows are {}",
            ids.join(", ")
        );
    }
    let chosen = |row: &&Row| names.is_empty() || names.iter().any(|name| row.answers_to(name));
    Ok(offered.filter(chosen).collect())
}

impl Row {
    /// On Soft-RoCE the kernel takes most of a round trip, so that raw verbs too would miss the
    /// target of `async-latency`.
    pub fn on(mut self, is_soft_roce: bool) -> Self {
        if is_soft_roce && self.id == "async-latency" {
            self.target = None;
        }
        self
    }

    fn answers_to(&self, name: &str) -> bool {
        self.id == name || self.id.split('-').next() == Some(name)
    }

    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        std::iter::once(&self.ours).chain(self.baselines)
    }

    pub fn peers(&self) -> impl Iterator<Item = &'static str> {
        self.probes().filter_map(|probe| match probe {
            Probe::Peer(name, _) | Probe::TcpPeer(name, _) | Probe::PeerApart(name, _) => {
                Some(*name)
            }
            Probe::Python(..) => Some(PYTHON),
            _ => None,
        })
    }

    /// How many times faster than the baseline a ratio is.
    pub fn speed_up(&self, ratio: f64) -> f64 {
        match self.unit {
            Unit::Microseconds | Unit::Percent => ratio.recip(),
            _ => ratio,
        }
    }

    /// The target, and whether `ratio` meets it.
    pub fn verdict(&self, ratio: f64) -> String {
        let Some(target) = self.target else {
            return String::new();
        };
        let sign = if matches!(self.unit, Unit::Microseconds | Unit::Percent) {
            '≤'
        } else {
            '≥'
        };
        let word = if self.is_met_by(ratio) {
            "met"
        } else {
            "missed"
        };
        format!("{sign} {target}, {word}")
    }

    pub fn is_met_by(&self, ratio: f64) -> bool {
        (self.target).is_none_or(|target| self.speed_up(ratio) >= self.speed_up(target))
    }
}

impl Unit {
    pub fn value(self, per_second: f64) -> f64 {
        match self {
            Self::Microseconds => 1e6 / per_second,
            Self::Percent => 100.0 / per_second,
            Self::PerSecond(_) => per_second,
            Self::BytesPerSecond(size) => per_second * f64::from(size),
        }
    }

    /// The value, scaled for reading.
    pub fn show(self, per_second: f64) -> String {
        let value = self.value(per_second);
        let (value, unit) = match self {
            Self::Microseconds if value >= 1e3 => (value / 1e3, "ms"),
            Self::Microseconds => (value, "µs"),
            Self::Percent => (value, "%"),
            Self::PerSecond(_) if value >= 1e6 => (value / 1e6, "M/s"),
            Self::PerSecond(_) => (value / 1e3, "k/s"),
            Self::BytesPerSecond(_) => (value / f64::from(1 << 30), "GiB/s"),
        };
        format!("{} {unit}", three_digits(value))
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Microseconds => "us",
            Self::Percent => "%",
            Self::PerSecond(name) => name,
            Self::BytesPerSecond(_) => "bytes/s",
        })
    }
}

pub fn three_digits(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

#[cfg(test)]
pub fn named(id: &str) -> &'static Row {
    select(&[id.into()], false).unwrap()[0]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_an_id_or_a_layer() {
        let ids = |name: &str| -> Result<Vec<&str>> {
            let rows = select(&[name.into()], false)?;
            Ok(rows.iter().map(|row| row.id).collect())
        };
        assert_eq!(ids("rpc-rate").unwrap(), ["rpc-rate"]);
        assert_eq!(ids("soft").unwrap(), ["soft-latency", "soft-bandwidth"]);
        let error = ids("rpc-r").unwrap_err().to_string();
        assert!(error.contains("the rows are everyday-rpc-1, "), "{error}");
    }

    #[test]
    fn soft_roce_has_no_tcp_peers_and_no_target_for_latency() {
        assert!(select(&["everyday".into()], true).is_err());
        let targets = [false, true].map(|is_rxe| named("async-latency").on(is_rxe).target);
        assert_eq!(targets, [Some(0.25), None]);
    }

    #[test]
    fn a_time_must_be_below_its_target_and_a_rate_above() {
        assert_eq!(named("rpc-latency").verdict(1.2), "≤ 1.3, met");
        assert_eq!(named("rpc-latency").verdict(1.4), "≤ 1.3, missed");
        assert_eq!(named("idle-cpu-net").verdict(1.1), "≤ 1, missed");
        assert_eq!(named("rpc-rate").verdict(1.4), "≥ 1.5, missed");
        assert_eq!(named("rpc-rate").verdict(1.5), "≥ 1.5, met");
    }
}
