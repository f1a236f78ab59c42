//! The software device's rings.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rdma_kit::soft::fuzzing::rings(input);
});
