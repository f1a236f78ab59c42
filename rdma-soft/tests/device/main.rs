//! The device, driven through its C interface.

#![allow(
    unsafe_code,
    clippy::undocumented_unsafe_blocks,
    reason = "the tests call raw verbs on objects that their rig keeps alive"
)]

mod rig;
mod transfers;
