//! Values that belong to peers and end at set times. It knows neither clocks nor devices.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::LeaseId;

pub(super) struct Entry<Time, Value> {
    pub(super) peer: u64,
    pub(super) bytes: usize,
    pub(super) end: Time,
    pub(super) value: Value,
}

/// What one peer holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerUsage {
    /// How many leases it has.
    pub leases: usize,
    /// The bytes that they let it reach.
    pub bytes: usize,
}

#[derive(Default)]
struct Account {
    leases: HashSet<LeaseId>,
    bytes: usize,
}

/// The indices by end and by peer keep each operation from visiting entries that it does not affect.
pub(super) struct Table<Time, Value> {
    entries: HashMap<LeaseId, Entry<Time, Value>>,
    by_end: BTreeSet<(Time, LeaseId)>,
    by_peer: HashMap<u64, Account>,
    issued: u64,
}

impl<Time: Copy + Ord, Value> Table<Time, Value> {
    pub(super) fn new() -> Self {
        Self {
            entries: HashMap::new(),
            by_end: BTreeSet::new(),
            by_peer: HashMap::new(),
            issued: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn usage(&self, peer: u64) -> PeerUsage {
        self.by_peer
            .get(&peer)
            .map_or_else(PeerUsage::default, |account| PeerUsage {
                leases: account.leases.len(),
                bytes: account.bytes,
            })
    }

    pub(super) fn next_end(&self) -> Option<Time> {
        self.by_end.first().map(|&(end, _)| end)
    }

    pub(super) fn get(&self, id: LeaseId) -> Option<&Entry<Time, Value>> {
        self.entries.get(&id)
    }

    pub(super) fn value_mut(&mut self, id: LeaseId) -> Option<&mut Value> {
        self.entries.get_mut(&id).map(|entry| &mut entry.value)
    }

    pub(super) fn insert(&mut self, entry: Entry<Time, Value>) -> LeaseId {
        self.issued += 1;
        let id = LeaseId(self.issued);
        let account = self.by_peer.entry(entry.peer).or_default();
        account.leases.insert(id);
        account.bytes += entry.bytes;
        self.by_end.insert((entry.end, id));
        self.entries.insert(id, entry);
        id
    }

    /// Never brings an end forward, because the peer may be counting on it.
    pub(super) fn extend(&mut self, id: LeaseId, end: Time) {
        if let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.end < end) {
            self.by_end.remove(&(entry.end, id));
            self.by_end.insert((end, id));
            entry.end = end;
        }
    }

    pub(super) fn remove(&mut self, id: LeaseId) -> Option<Entry<Time, Value>> {
        let entry = self.entries.remove(&id)?;
        self.by_end.remove(&(entry.end, id));
        if let Some(account) = self.by_peer.get_mut(&entry.peer) {
            account.leases.remove(&id);
            account.bytes -= entry.bytes;
            if account.leases.is_empty() {
                self.by_peer.remove(&entry.peer);
            }
        }
        Some(entry)
    }

    /// The entry that ends first, if `now` has reached that end.
    pub(super) fn first_due(&self, now: Time) -> Option<LeaseId> {
        self.by_end
            .first()
            .filter(|(end, _)| *end <= now)
            .map(|&(_, id)| id)
    }

    /// Oldest first.
    pub(super) fn ids_of(&self, peer: u64) -> Vec<LeaseId> {
        let accounts = self.by_peer.get(&peer).into_iter();
        let mut ids: Vec<LeaseId> = accounts
            .flat_map(|account| &account.leases)
            .copied()
            .collect();
        ids.sort_unstable();
        ids
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::cmp::Ordering;

    use super::*;

    thread_local! {
        static COMPARISONS: Cell<usize> = const { Cell::new(0) };
    }

    /// Counts how often it is compared, which is the work of expiry without a stopwatch.
    #[derive(Clone, Copy, PartialEq, Eq)]
    struct CountedTime(u64);

    impl Ord for CountedTime {
        fn cmp(&self, other: &Self) -> Ordering {
            COMPARISONS.set(COMPARISONS.get() + 1);
            self.0.cmp(&other.0)
        }
    }

    impl PartialOrd for CountedTime {
        fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
            Some(self.cmp(other))
        }
    }

    #[test]
    fn the_work_of_expiry_follows_the_entries_that_expire() {
        let mut table = Table::new();
        for index in 0..100_000 {
            let (peer, end) = (index % 7, CountedTime(1 + index * 7_919 % 100_000));
            table.insert(Entry {
                peer,
                bytes: 1,
                end,
                value: (),
            });
        }
        for (now, due) in [(0, 0), (1, 1), (11, 10), (1_011, 1_000)] {
            COMPARISONS.set(0);
            let ended = std::iter::from_fn(|| table.remove(table.first_due(CountedTime(now))?));
            assert_eq!(ended.take(100_000).count(), due);
            assert!(COMPARISONS.get() <= 1 + 16 * due, "{}", COMPARISONS.get());
        }
    }
}
