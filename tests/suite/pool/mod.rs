//! The pools of registered memory.

mod allocator;
mod fixed;

use rdma_kit::mempool::Allocator;

use crate::support::domain;
use crate::support::harness::Role;

fn allocator_with(budget: usize) -> Allocator {
    Allocator::builder(&domain())
        .budget(budget)
        .build()
        .unwrap()
}

pub fn tests() -> Vec<Role> {
    [allocator::TESTS, fixed::TESTS].concat()
}

pub fn peers() -> Vec<Role> {
    Vec::new()
}
