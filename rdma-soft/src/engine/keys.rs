//! Regions and windows, and the checks on every access.
//!
//! Registered memory is reached only through a span borrowed from this table, for one copy, under
//! the context's lock. So once a key is gone nothing touches its memory, whatever the peer does.

use rdma_sys_gen::*;
use rustix::io::Errno;

use super::table::Table;
use crate::memory::{CopyMode, Region, Span};
use crate::{Result, require};

const VAST_REGION: usize = 256 << 20;
const LONG_COPY: usize = 4096;

pub(crate) const MAX_KEYS: u32 = (1 << 24) - 1;

pub(super) const REMOTE_ACCESS: u32 = IBV_ACCESS_REMOTE_READ | REMOTE_CHANGE;
const REMOTE_CHANGE: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

/// A right of our own: to read the memory with plain loads, because its pages cannot vanish.
pub(super) const PLAIN_LOADS: u32 = 1 << 31;

/// Checks the access flags of a registration.
pub(crate) fn check_access(access: u32) -> Result<()> {
    const OPTIONAL: u32 = 0x3ff * IBV_ACCESS_OPTIONAL_FIRST;
    const KNOWN: u32 = REMOTE_ACCESS
        | IBV_ACCESS_LOCAL_WRITE
        | IBV_ACCESS_MW_BIND
        | IBV_ACCESS_ZERO_BASED
        | IBV_ACCESS_ON_DEMAND
        | IBV_ACCESS_HUGETLB;
    require(
        access & !(KNOWN | OPTIONAL) == 0 && can_back(access, access),
        Errno::INVAL,
    )
}

/// A peer may change only what the owner may.
fn can_back(region_access: u32, remote_access: u32) -> bool {
    remote_access & REMOTE_CHANGE == 0 || region_access & IBV_ACCESS_LOCAL_WRITE != 0
}

/// A request to bind a window. It names objects by key, as they may be gone when it runs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bind {
    pub window: u32,
    pub window_serial: u64,
    pub new_key: u32,
    pub region: u32,
    pub address: u64,
    pub length: u64,
    pub access: u32,
}

#[derive(Debug)]
struct Entry {
    key: u32,
    pd: u32,
    access: u32,
    /// The address by which requests name the first byte.
    base: u64,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Region {
        memory: Region,
        windows: u32,
    },
    Window {
        kind: ibv_mw_type,
        serial: u64,
        binding: Option<Binding>,
    },
}

#[derive(Clone, Copy, Debug)]
struct Binding {
    region: u32,
    offset: usize,
    length: usize,
    /// The only QP through which a type 2 window works.
    qp: Option<u64>,
}

/// Who makes an access.
#[derive(Clone, Copy, Debug)]
pub(super) struct Accessor {
    pub pd: u32,
    pub qp: u64,
}

/// The keys of one context.
#[derive(Debug)]
pub(crate) struct Keys {
    entries: Table<Entry>,
    issued: u64,
    /// The last tag that was given out at each index. The next object there goes on from it.
    last_tags: Vec<u8>,
    #[cfg(feature = "checking")]
    pub(super) checker: super::checker::Checker,
}

/// No key has index 0, so a forgotten key is never valid.
#[inline]
fn index_of(key: u32) -> u32 {
    (key >> 8).wrapping_sub(1)
}

impl Keys {
    pub(super) fn new() -> Self {
        Self {
            entries: Table::new(MAX_KEYS),
            issued: 0,
            last_tags: Vec::new(),
            #[cfg(feature = "checking")]
            checker: super::checker::Checker::new(),
        }
    }

    fn add(&mut self, pd: u32, access: u32, base: u64, kind: Kind) -> Result<u32> {
        self.issued += 1;
        let index = self.entries.vacancy()?;
        if index as usize == self.last_tags.len() {
            self.last_tags.push(self.issued as u8);
        }
        let tag = &mut self.last_tags[index as usize];
        *tag = tag.wrapping_add(1);
        let key = (index + 1) << 8 | u32::from(*tag);
        self.entries.insert(Entry {
            key,
            pd,
            access,
            base,
            kind,
        })?;
        Ok(key)
    }

    pub(super) fn add_region(
        &mut self,
        pd: u32,
        memory: Region,
        base: u64,
        access: u32,
    ) -> Result<u32> {
        let access = access | if memory.may_vanish { 0 } else { PLAIN_LOADS };
        self.add(pd, access, base, Kind::Region { memory, windows: 0 })
    }

    pub(super) fn add_window(&mut self, pd: u32, kind: ibv_mw_type) -> Result<u32> {
        self.add(
            pd,
            0,
            0,
            Kind::Window {
                kind,
                serial: self.issued,
                binding: None,
            },
        )
    }

    /// Notes a bind as it is posted: a peer may learn its key even if it never runs.
    pub(super) fn note_tag(&mut self, bind: &Bind) {
        if let Some(tag) = self.last_tags.get_mut(index_of(bind.window) as usize) {
            *tag = bind.new_key as u8;
        }
    }

    /// Tells a window from a later one with the same key.
    pub(super) fn window_serial(&self, key: u32) -> u64 {
        match self.entries.get(index_of(key)) {
            Some(Entry {
                kind: Kind::Window { serial, .. },
                ..
            }) => *serial,
            _ => u64::MAX,
        }
    }

    /// Removes a region or a window, and gives its PD.
    pub(super) fn remove(&mut self, key: u32) -> Result<u32> {
        let index = index_of(key);
        let busy = matches!(self.entries[index].kind, Kind::Region { windows: 1.., .. });
        require(!busy, Errno::BUSY)?;
        self.unbind(index);
        #[cfg(feature = "checking")]
        self.checker.watch(key, false);
        self.entries
            .remove(index)
            .map(|entry| entry.pd)
            .ok_or(Errno::INVAL)
    }

    #[inline]
    fn find(&self, pd: u32, key: u32, access: u32) -> Option<&Entry> {
        let entry = self.entries.get(index_of(key))?;
        (entry.key == key && entry.pd == pd && entry.access & access == access).then_some(entry)
    }

    /// The memory of a scatter/gather element.
    #[inline]
    pub(super) fn local(&self, pd: u32, element: &ibv_sge, access: u32) -> Option<Span<'_>> {
        let entry = self.find(pd, element.lkey, access)?;
        let Kind::Region { memory, .. } = &entry.kind else {
            return None;
        };
        #[cfg(feature = "checking")]
        self.checker.check_local(element, access);
        memory
            .span()
            .get(entry.offset_of(element.addr)?, element.length as usize)
    }

    /// The memory that a peer names.
    #[inline]
    pub(super) fn remote(
        &self,
        by: Accessor,
        key: u32,
        address: u64,
        length: u32,
        access: u32,
    ) -> Option<Span<'_>> {
        let entry = self.find(by.pd, key, access)?;
        let whole = match &entry.kind {
            Kind::Region { memory, .. } => memory.span(),
            Kind::Window { binding, .. } => {
                let binding = binding.filter(|binding| binding.qp.is_none_or(|qp| qp == by.qp))?;
                let Kind::Region { memory, .. } = &self.entries.get(binding.region)?.kind else {
                    return None;
                };
                memory.span().get(binding.offset, binding.length)?
            }
        };
        let span = whole.get(entry.offset_of(address)?, length as usize)?;
        #[cfg(feature = "checking")]
        {
            let bytes = address..address.saturating_add(length.into());
            self.checker
                .check_remote(self.region_behind(entry), key, bytes, access & !PLAIN_LOADS);
        }
        Some(span)
    }

    #[cfg(feature = "checking")]
    fn region_behind(&self, entry: &Entry) -> u32 {
        match entry.kind {
            Kind::Window {
                binding: Some(binding),
                ..
            } => self.entries[binding.region].key,
            _ => entry.key,
        }
    }

    /// Copies `bytes` into a list's memory, from `offset` on.
    #[inline]
    pub(super) fn scatter(
        &self,
        pd: u32,
        list: &[ibv_sge],
        offset: usize,
        bytes: Span<'_>,
    ) -> Option<()> {
        let copy = |memory: Span<'_>, bytes: Span<'_>| {
            self.place(|| list[0].lkey, memory, bytes);
            Some(())
        };
        self.transfer(pd, list, offset, bytes, IBV_ACCESS_LOCAL_WRITE, copy)
    }

    /// Copies `bytes` into `memory` of the region with that `key`. A region that no cache holds is not
    /// fetched only to be overwritten.
    #[inline]
    pub(super) fn place(&self, key: impl Fn() -> u32, memory: Span<'_>, bytes: Span<'_>) {
        let is_vast = |entry: &Entry| matches!(&entry.kind, Kind::Region { memory, .. } if memory.span().len() >= VAST_REGION);
        match bytes.len() >= LONG_COPY && self.entries.get(index_of(key())).is_some_and(is_vast) {
            true => memory.fill_from(bytes, CopyMode::NonTemporal),
            false => memory.copy_from(bytes),
        }
    }

    /// Fills `room` from a list's memory, from `offset` on.
    #[inline]
    pub(super) fn gather(
        &self,
        pd: u32,
        list: &[ibv_sge],
        offset: usize,
        room: Span<'_>,
        mode: CopyMode,
    ) -> Option<()> {
        let copy = |memory: Span<'_>, room: Span<'_>| {
            room.fill_from(memory, mode);
            Some(())
        };
        self.transfer(pd, list, offset, room, PLAIN_LOADS, copy)
            .or_else(|| self.gather_carefully(pd, list, offset, room))
    }

    #[cold]
    fn gather_carefully(
        &self,
        pd: u32,
        list: &[ibv_sge],
        offset: usize,
        room: Span<'_>,
    ) -> Option<()> {
        self.transfer(pd, list, offset, room, 0, |memory, room| {
            room.copy_carefully(memory)
        })
    }

    /// Calls `copy` with each piece of the list's memory, and what is left of `bytes`.
    #[inline]
    fn transfer(
        &self,
        pd: u32,
        list: &[ibv_sge],
        mut offset: usize,
        mut bytes: Span<'_>,
        access: u32,
        copy: impl Fn(Span<'_>, Span<'_>) -> Option<()>,
    ) -> Option<()> {
        for element in list {
            if bytes.len() == 0 {
                break;
            }
            if offset >= element.length as usize {
                offset -= element.length as usize;
                continue;
            }
            let memory = self.local(pd, element, access)?.skip(offset);
            copy(memory, bytes)?;
            bytes = bytes.skip(memory.len());
            offset = 0;
        }
        (bytes.len() == 0).then_some(())
    }

    pub(super) fn bind(&mut self, by: Accessor, bind: &Bind) -> Option<()> {
        let index = index_of(bind.window);
        let window = self
            .entries
            .get(index)
            .filter(|window| window.pd == by.pd)?;
        let Kind::Window {
            kind,
            serial,
            binding,
        } = window.kind
        else {
            return None;
        };
        let zero_based = bind.access & IBV_ACCESS_ZERO_BASED != 0;
        let allowed = match kind {
            IBV_MW_TYPE_1 => !zero_based,
            _ => binding.is_none() && bind.length != 0,
        };
        if !allowed || serial != bind.window_serial || window.key != bind.window {
            return None;
        }
        let binding = match bind.length {
            0 => None,
            _ => Some(self.reserve(by.pd, bind, (kind == IBV_MW_TYPE_2).then_some(by.qp))?),
        };
        self.unbind(index);
        let loads = binding.map_or(0, |it| self.entries[it.region].access & PLAIN_LOADS);
        self.entries[index] = Entry {
            key: bind.window & !0xff | bind.new_key & 0xff,
            pd: by.pd,
            access: bind.access & REMOTE_ACCESS | loads,
            base: if zero_based { 0 } else { bind.address },
            kind: Kind::Window {
                kind,
                serial,
                binding,
            },
        };
        Some(())
    }

    /// Checks the range of a bind, and counts the window on its region.
    fn reserve(&mut self, pd: u32, bind: &Bind, qp: Option<u64>) -> Option<Binding> {
        let entry = self
            .find(pd, bind.region, IBV_ACCESS_MW_BIND)
            .filter(|entry| can_back(entry.access, bind.access))?;
        let (offset, length) = (
            entry.offset_of(bind.address)?,
            usize::try_from(bind.length).ok()?,
        );
        let region = index_of(bind.region);
        let Kind::Region { memory, windows } = &mut self.entries[region].kind else {
            return None;
        };
        memory.span().get(offset, length)?;
        *windows += 1;
        Some(Binding {
            region,
            offset,
            length,
            qp,
        })
    }

    /// Revokes a type 2 window. A peer may revoke only what was bound through its connection.
    pub(super) fn invalidate(&mut self, by: Accessor, key: u32, remote: bool) -> Option<()> {
        let Kind::Window {
            kind: IBV_MW_TYPE_2,
            binding,
            ..
        } = self.find(by.pd, key, 0)?.kind
        else {
            return None;
        };
        if remote && binding?.qp != Some(by.qp) {
            return None;
        }
        self.unbind(index_of(key));
        Some(())
    }

    fn unbind(&mut self, index: u32) {
        if let Kind::Window { binding, .. } = &mut self.entries[index].kind
            && let Some(binding) = binding.take()
            && let Kind::Region { windows, .. } = &mut self.entries[binding.region].kind
        {
            *windows -= 1;
        }
    }
}

impl Entry {
    #[inline]
    fn offset_of(&self, address: u64) -> Option<usize> {
        usize::try_from(address.checked_sub(self.base)?).ok()
    }
}
