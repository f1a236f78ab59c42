//! Where a pool's regions come from: their pages, their NUMA node and their devices.

mod kernel;
mod mapping;
mod source;

use rdma_core::{MemoryOptions, ProtectionDomain};

pub(crate) use mapping::HUGE_PAGE;
pub(crate) use source::Source;

/// Maps `len` zeroed bytes, of the `total` that its caller is to register.
///
/// # Errors
/// The system has no room for them.
pub fn map_zeroed(
    len: usize,
    total: usize,
    numa_node: Option<u32>,
) -> rdma_core::Result<impl AsMut<[u8]> + Send + Sync + use<>> {
    // Huge pages are faulted in at once, which memory that is bound to be refused must not be.
    let pages: Pages = match total <= rdma_core::ledger::read_limit() {
        true => Pages::TransparentHuge,
        false => Pages::Plain,
    };
    mapping::Mapping::new(len, 1, pages, numa_node)
        .map_err(|cause| rdma_core::Error::io(format!("map {len} bytes"), cause))
}

/// A kind of page, from the smallest to the most reliably large.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Pages {
    /// The system's ordinary pages.
    Plain,
    /// Huge pages that the kernel finds if it can.
    TransparentHuge,
    /// 2 MiB pages from those that the administrator has reserved.
    #[default]
    Huge,
}

/// How a pool or an allocator maps and registers its memory.
///
/// By default it tries huge pages, then transparent ones, then plain ones, on the NUMA node of its
/// device. [`Statistics`](crate::Statistics) tell what it got.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Backing {
    pages: Pages,
    /// The outer `None` stands for the device's own node.
    numa_node: Option<Option<u32>>,
    other_domains: Vec<ProtectionDomain>,
    options: MemoryOptions,
}

impl Backing {
    /// The first kind of page to try. Regions below 2 MiB always get plain ones.
    pub fn pages(self, pages: Pages) -> Self {
        Self { pages, ..self }
    }

    /// Prefers this node to the device's own. `None` leaves the choice to the kernel.
    pub fn numa_node(self, node: Option<u32>) -> Self {
        Self {
            numa_node: Some(node),
            ..self
        }
    }

    /// Registers the memory in `domain` too, so that buffers work on several devices. The kernel
    /// counts each registration against the locked-memory limit.
    pub fn also_in(mut self, domain: &ProtectionDomain) -> Self {
        self.other_domains.push(domain.clone());
        self
    }

    /// Registers the memory with these options.
    pub fn options(self, options: MemoryOptions) -> Self {
        Self { options, ..self }
    }
}
