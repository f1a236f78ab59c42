//! The connections of `rdma-async`.

use crate::support::harness::Role;

pub fn tests() -> Vec<Role> {
    Vec::new()
}

pub fn peers() -> Vec<Role> {
    Vec::new()
}
