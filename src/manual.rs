//! Has `cargo test` compile and run the examples in the manual.

#[cfg(all(feature = "cm", feature = "soft"))]
#[doc = include_str!("../docs/connecting.md")]
mod connecting {}

#[cfg(all(feature = "rpc", feature = "soft"))]
#[doc = include_str!("../docs/rpc.md")]
mod rpc {}

#[cfg(all(feature = "rpc", feature = "soft"))]
#[doc = include_str!("../docs/services.md")]
mod services {}

#[cfg(feature = "soft")]
#[doc = include_str!("../docs/verbs.md")]
mod verbs {}

#[cfg(feature = "soft")]
#[doc = include_str!("../docs/safety.md")]
mod safety {}

#[cfg(all(feature = "mempool", feature = "soft"))]
#[doc = include_str!("../docs/memory.md")]
mod memory {}

#[cfg(feature = "soft")]
#[doc = include_str!("../docs/software-device.md")]
mod software_device {}

#[cfg(all(feature = "tokio", feature = "soft"))]
#[doc = include_str!("../docs/async.md")]
mod net {}

#[cfg(all(feature = "tokio", feature = "soft"))]
#[doc = include_str!("../docs/transfers.md")]
mod transfers {}

#[cfg(all(feature = "rpc", feature = "tokio"))]
#[doc = include_str!("../docs/tcp.md")]
mod tcp {}

#[cfg(all(feature = "tokio", feature = "cuda"))]
#[doc = include_str!("../docs/gpu.md")]
mod gpu {}
