//! RPC's hello and frames.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rdma_kit::rpc::fuzzing::session(input);
});
