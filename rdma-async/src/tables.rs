//! Collections whose size and cost follow what they hold, and not what they once held.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Index, IndexMut};
use std::time::Instant;

use rdma_core::conn::has_much_room;
use slotmap::{Key, KeyData, SlotMap};

slotmap::new_key_type! {
    /// Names a session in its engine's table.
    pub(crate) struct SessionKey;
}

const SLOTS: u32 = 512;

/// A slot map, which cannot shrink, with a tree for what a burst adds beyond it.
pub(crate) struct Table<K: Key, V> {
    slots: SlotMap<K, V>,
    overflow: BTreeMap<K, V>,
    overflows: u64,
}

impl<K: Key, V> Table<K, V> {
    #[inline]
    pub(crate) fn insert(&mut self, value: V) -> K {
        if self.slots.len() < SLOTS as usize {
            return self.slots.insert(value);
        }
        // An index that no slot has, under a version, which is odd.
        self.overflows += 1;
        let index = (1 << 30) | (self.overflows % (1 << 30));
        let key = KeyData::from_ffi((self.overflows >> 30) << 33 | index).into();
        self.overflow.insert(key, value);
        key
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: K) -> Option<V> {
        (self.slots.remove(key)).or_else(|| self.overflow.remove(&key))
    }

    #[inline]
    pub(crate) fn get(&self, key: K) -> Option<&V> {
        self.slots.get(key).or_else(|| self.overflow.get(&key))
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, key: K) -> Option<&mut V> {
        (self.slots.get_mut(key)).or_else(|| self.overflow.get_mut(&key))
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.slots.len() + self.overflow.len()
    }

    pub(crate) fn keys(&self) -> Vec<K> {
        Vec::from_iter(self.slots.keys().chain(self.overflow.keys().copied()))
    }
}

impl<K: Key, V> Default for Table<K, V> {
    fn default() -> Self {
        Self {
            slots: SlotMap::with_key(),
            overflow: BTreeMap::new(),
            overflows: 0,
        }
    }
}

impl<K: Key, V> Index<K> for Table<K, V> {
    type Output = V;

    #[inline]
    fn index(&self, key: K) -> &V {
        self.get(key).expect("the key's holder keeps its entry")
    }
}

impl<K: Key, V> IndexMut<K> for Table<K, V> {
    #[inline]
    fn index_mut(&mut self, key: K) -> &mut V {
        self.get_mut(key).expect("the key's holder keeps its entry")
    }
}

/// Takes the first of `queue`, which shrinks as a burst drains.
#[inline]
pub(crate) fn dequeue<T>(queue: &mut VecDeque<T>) -> Option<T> {
    if has_much_room(queue.len(), queue.capacity()) {
        queue.shrink_to(2 * queue.len());
    }
    queue.pop_front()
}

/// When each of a connection's leases is next due.
#[derive(Default)]
pub(crate) struct Deadlines {
    by_time: BTreeSet<(Instant, u64)>,
    by_id: BTreeMap<u64, Instant>,
}

impl Deadlines {
    pub(crate) fn set(&mut self, id: u64, deadline: Instant) {
        self.cancel(id);
        self.by_time.insert((deadline, id));
        self.by_id.insert(id, deadline);
    }

    pub(crate) fn cancel(&mut self, id: u64) {
        if let Some(old) = self.by_id.remove(&id) {
            self.by_time.remove(&(old, id));
        }
    }

    pub(crate) fn earliest(&self) -> Option<Instant> {
        self.by_time.first().map(|&(deadline, _)| deadline)
    }

    /// Each stays due until it is set again or cancelled.
    pub(crate) fn due(&self, now: Instant) -> Vec<u64> {
        Vec::from_iter(self.by_time.range(..=(now, u64::MAX)).map(|&(_, id)| id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_keeps_no_room_after_a_burst_and_no_stale_key_matches() {
        let mut table = Table::<slotmap::DefaultKey, u32>::default();
        let keys = Vec::from_iter((0..10_000).map(|value| table.insert(value)));
        for (value, &key) in (0..).zip(&keys) {
            // A key comes back from the device as a number.
            let key = KeyData::from_ffi(key.data().as_ffi()).into();
            assert_eq!(table.remove(key), Some(value));
        }
        assert!(table.slots.capacity() < 1024);
        (0..10_000).for_each(|value| _ = table.insert(value));
        assert_eq!(keys.iter().find_map(|&key| table.get(key)), None);
    }
}
