//! The connections of `rdma-async`.

mod connecting;
mod messages;
mod paged;
mod rig;
mod transfers;

use crate::support::harness::Role;

pub fn tests() -> Vec<Role> {
    [
        connecting::TESTS,
        messages::TESTS,
        transfers::TESTS,
        paged::TESTS,
    ]
    .concat()
}

pub fn peers() -> Vec<Role> {
    Vec::new()
}
