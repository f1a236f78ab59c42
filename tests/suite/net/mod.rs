//! The connections of `rdma-async`.

mod bad_peers;
mod cancelling;
mod cluster;
#[cfg(feature = "cm")]
mod cm;
mod collectives;
mod connecting;
mod faults;
mod impostor;
mod jobs;
mod lapsing;
mod leases;
mod liveness;
mod mesh;
mod messages;
mod ordering;
mod paged;
pub mod peers;
mod rendezvous;
pub mod rig;
mod scale;
mod streams;
mod transfers;
mod zero_copy;

use crate::support::harness::Role;

pub fn tests() -> Vec<Role> {
    [
        connecting::TESTS,
        cluster::TESTS,
        #[cfg(feature = "cm")]
        cm::TESTS,
        messages::TESTS,
        transfers::TESTS,
        zero_copy::TESTS,
        paged::TESTS,
        &peers::tests(),
        ordering::TESTS,
        leases::TESTS,
        lapsing::TESTS,
        scale::TESTS,
        streams::TESTS,
        mesh::TESTS,
        rendezvous::TESTS,
        jobs::TESTS,
        collectives::TESTS,
        cancelling::TESTS,
        liveness::TESTS,
        bad_peers::TESTS,
        faults::TESTS,
    ]
    .concat()
}

pub fn peers() -> Vec<Role> {
    [liveness::PEERS, mesh::PEERS, jobs::PEERS, &peers::peers()].concat()
}
