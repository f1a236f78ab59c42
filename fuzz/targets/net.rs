//! The hello and the message, stream and lease frames of `net`, against a real node on `soft0`.

#![no_main]

#[path = "../../tests/suite/net/impostor.rs"]
mod impostor;

use std::sync::LazyLock;

use impostor::Stage;
use rdma_kit::Device;
use tokio::runtime::{Builder, Runtime};

static STAGE: LazyLock<(Runtime, Stage)> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let stage = runtime.block_on(Stage::new(&Device::open("soft0").unwrap()));
    (runtime, stage)
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    STAGE.0.block_on(STAGE.1.play(input));
});
