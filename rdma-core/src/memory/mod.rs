//! Registered memory, and who owns each part of it.

mod arena;
mod block;
mod buffer;
mod counted;
mod device_buffer;
mod frozen;
mod interop;
mod occupancy;
mod operand;
mod read_only;
mod region;
mod registration;
mod sink;

pub use arena::Arena;
pub use block::{Block, Home};
pub use buffer::Buffer;
pub use device_buffer::{DeviceBuffer, Location};
pub use frozen::Frozen;
pub use operand::Memory;
pub(crate) use operand::{Segment, Usage};
pub use registration::MemoryOptions;
pub(crate) use registration::Registration;

use std::ops::Range;

/// The part `inner` of `outer`, where `inner` counts from the start of `outer`.
pub(crate) fn subrange(outer: &Range<usize>, inner: Range<usize>) -> Option<Range<usize>> {
    (inner.start <= inner.end && inner.end <= outer.len())
        .then(|| outer.start + inner.start..outer.start + inner.end)
}
