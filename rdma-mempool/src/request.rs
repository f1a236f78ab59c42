//! What is asked of an allocator.

use std::alloc::Layout;

/// A size, an alignment, and whether the bytes are zeroed. A `usize` or a [`Layout`] converts
/// into it.
///
/// ```
/// use std::alloc::Layout;
/// use rdma_mempool::Request;
///
/// let for_direct_io = Request::from(Layout::from_size_align(1 << 20, 4096)?).zeroed();
/// # Ok::<(), std::alloc::LayoutError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Request {
    pub(crate) len: usize,
    /// A power of two.
    pub(crate) align: usize,
    pub(crate) zeroed: bool,
}

impl Request {
    /// The alignment that every buffer has.
    pub const MIN_ALIGN: usize = 64;

    /// Asks for an empty buffer with room for at least `len` bytes.
    #[inline]
    pub const fn new(len: usize) -> Self {
        Self {
            len,
            align: Self::MIN_ALIGN,
            zeroed: false,
        }
    }

    /// Asks that the buffer hold the requested number of zeros, instead of being empty.
    #[inline]
    pub const fn zeroed(self) -> Self {
        Self {
            zeroed: true,
            ..self
        }
    }
}

impl From<usize> for Request {
    #[inline]
    fn from(len: usize) -> Self {
        Self::new(len)
    }
}

impl From<Layout> for Request {
    #[inline]
    fn from(layout: Layout) -> Self {
        Self {
            align: layout.align().max(Self::MIN_ALIGN),
            ..Self::new(layout.size())
        }
    }
}
