//! One side of one measurement. `cargo xtask bench` starts, pins and compares these.

mod callers;
mod counting;
mod everyday;
mod gpu;
mod idle;
#[path = "../../tests/suite/support/locked_memory.rs"]
mod locked_memory;
mod net;
mod pool;
mod probe;
mod raw;
mod rpc;
mod storage;
mod streams;
mod transfer;
mod verbs;

use anyhow::{Result, bail};
use rustix::process::{Resource, getrlimit, setrlimit};

use probe::{Role, Task};

/// How many small messages are in flight when a rate is measured.
const WINDOW: usize = 64;
/// How many large ones are.
const BULK_WINDOW: usize = 4;

fn main() -> Result<()> {
    // `cargo bench` and `cargo test` run it too.
    if std::env::args()
        .skip(1)
        .all(|argument| argument == "--bench")
    {
        println!("run `cargo xtask bench`");
        return Ok(());
    }
    if cfg!(feature = "checking") {
        bail!("nothing is measured with the `checking` feature, which slows every operation");
    }
    let Task {
        workload,
        time,
        role,
    } = Task::begin()?;
    allow_all_descriptors()?;
    let figures = match (workload.as_str(), role) {
        ("verbs-safe", _) => verbs::run::<verbs::safe::Echo>(role, time),
        ("verbs-prepared", _) => verbs::run::<verbs::prepared::Echo>(role, time),
        ("verbs-c", _) => verbs::run::<verbs::c::Echo>(role, time),

        ("raw-latency" | "raw-rate", Role::Server) => return raw::serve_echoes(),
        ("raw-latency", Role::Client(server)) => raw::measure_echoes(server, 1, time),
        ("raw-rate", Role::Client(server)) => raw::measure_echoes(server, WINDOW, time),
        ("raw-bulk", Role::Server) => return raw::serve_reads(),
        ("raw-bulk", Role::Client(server)) => raw::measure_reads(server, time),

        ("pool-fixed", Role::Alone) => pool::fixed::ours(1, time),
        ("pool-threads", Role::Alone) => pool::fixed::ours(2, time),
        ("queue-fixed", Role::Alone) => pool::fixed::array_queue(1, time),
        ("queue-threads", Role::Alone) => pool::fixed::array_queue(2, time),
        ("pool-mixed", Role::Alone) => pool::mixed::ours(time),
        ("mimalloc-mixed", Role::Alone) => pool::mixed::mimalloc(time),

        (name, Role::Server) if name.starts_with("rpc-") => return rpc::serve(),
        ("rpc-latency", Role::Client(server)) => rpc::measure_echoes(server, 1, 0, time),
        ("rpc-rate", Role::Client(server)) => rpc::measure_echoes(server, WINDOW, 0, time),
        ("rpc-rate-32", Role::Client(server)) => rpc::measure_echoes(server, 32, 0, time),
        ("rpc-crowded", Role::Client(server)) => {
            rpc::measure_echoes(server, WINDOW, rpc::IDLE_SESSIONS, time)
        }
        ("rpc-bulk", Role::Client(server)) => rpc::measure_bulk(server, time),
        ("rpc-vector-field", Role::Client(server)) => rpc::measure_vector(server, false, time),
        ("rpc-vector-bulk", Role::Client(server)) => rpc::measure_vector(server, true, time),

        ("pinned-in", Role::Alone) => gpu::measure_pinned_copy(true, time),
        ("pinned-out", Role::Alone) => gpu::measure_pinned_copy(false, time),

        (name, _) if name.starts_with("idle-") => return idle::run(name, role, time),
        (name, _) if name.starts_with("everyday-") => return everyday::run(name, role, time),
        (name, _) if name.starts_with("storage-") => return storage::run(name, role, time),
        (name, _) if name.starts_with("stream-") => return streams::run(name, role, time),
        (name, _) if name.starts_with("transfer-") => return transfer::run(name, role, time),
        (name, _) if name.starts_with("net-") => return net::run(name, role, time),
        (name, Role::Alone) if name.starts_with("count-") => return counting::run(name),
        _ => bail!("there is no workload {workload} with this role"),
    };
    probe::finish(figures?)
}

/// A thousand sessions need more than the usual soft limit.
fn allow_all_descriptors() -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}
