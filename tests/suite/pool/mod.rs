//! The pools of registered memory.

mod fixed;

use crate::support::harness::Role;

pub fn tests() -> Vec<Role> {
    [fixed::TESTS].concat()
}

pub fn peers() -> Vec<Role> {
    Vec::new()
}
