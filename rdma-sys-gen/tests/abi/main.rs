//! Compares the bindings with what a C compiler makes of the installed headers.

#![allow(unsafe_code, reason = "calls C")]

mod inline;
mod rig;
mod spy;

use std::mem::offset_of;

use rdma_sys_gen::cm::*;
use rdma_sys_gen::*;

#[link(name = "rdma_abi", kind = "static")]
unsafe extern "C" {
    static c_facts: [i64; FACTS.len()];
}

macro_rules! size_of_member {
    ($record:ty, $($member:ident).+) => {{
        let record = std::mem::MaybeUninit::<$record>::uninit();
        // SAFETY: the member lies inside `record`, and is not read.
        size_of_target(unsafe { &raw const (*record.as_ptr()).$($member).+ })
    }};
}

const fn size_of_target<T>(_: *const T) -> usize {
    size_of::<T>()
}

/// Each fact as a C expression, and its value in the bindings.
#[allow(
    clippy::unnecessary_cast,
    reason = "generated for constants of any type"
)]
const FACTS: &[(&str, i64)] = &include!(concat!(env!("OUT_DIR"), "/facts.rs"));

#[test]
fn layouts_and_constants_are_those_of_the_headers() {
    for kind in [
        "offsetof(struct ibv_send_wr, wr.rdma.rkey)",
        "sizeof(struct rdma_cm_id)",
        "IBV_QPS_RTS",
    ] {
        assert!(
            FACTS.iter().any(|(fact, _)| *fact == kind),
            "{kind} is not compared"
        );
    }
    // SAFETY: the array is constant, and was written from the same list.
    let in_c = unsafe { &c_facts };
    let differences: Vec<String> = FACTS
        .iter()
        .zip(in_c)
        .filter(|((_, ours), theirs)| ours != *theirs)
        .map(|((fact, ours), theirs)| format!("{fact} is {theirs} in C and {ours} in Rust"))
        .collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    println!("{} facts agree", FACTS.len());
}
