//! The TCP handshake.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rdma_kit::fuzzing::handshake(input);
});
