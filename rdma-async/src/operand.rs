//! The kinds of local memory, which an operation gives back as what they were.

use rdma_core::{Buffer, DeviceBuffer, Frozen, Memory};

use crate::{Error, Failed, Result};

/// Registered memory that an operation takes and gives back: a [`Buffer`], [`Frozen`] bytes, a
/// [`DeviceBuffer`], or any [`Memory`].
pub trait Operand: Into<Memory> + sealed::Recover {}

impl<M: Into<Memory> + sealed::Recover> Operand for M {}

mod sealed {
    pub trait Recover: Sized {
        fn recover(memory: rdma_core::Memory) -> Option<Self>;
    }
}

macro_rules! recover {
    ($($kind:ty: $pattern:pat => $inner:ident),*) => {$(
        impl sealed::Recover for $kind {
            fn recover(memory: Memory) -> Option<Self> {
                match memory {
                    $pattern => Some($inner),
                    _ => None,
                }
            }
        }
    )*};
}

recover!(
    Buffer: Memory::Buffer(buffer) => buffer,
    Frozen: Memory::Frozen(frozen) => frozen,
    DeviceBuffer: Memory::Device(buffer) => buffer
);

impl sealed::Recover for Memory {
    fn recover(memory: Memory) -> Option<Self> {
        Some(memory)
    }
}

/// The outcome of an operation, with its memory as the caller's type.
pub(crate) fn give_back<M: Operand, T>(
    (result, memory): (Result<T>, Option<Memory>),
) -> Result<M, Failed<M>> {
    match (result, memory.and_then(M::recover)) {
        (Ok(_), Some(memory)) => Ok(memory),
        (result, memory) => Err(Failed {
            error: result
                .err()
                .unwrap_or(Error::Core(rdma_core::Error::Quarantined)),
            memory,
        }),
    }
}
