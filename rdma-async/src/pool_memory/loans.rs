//! Which bytes of a pool the program is looking at, and which this side's reads are filling.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rdma_core::fork::Origin;
use slotmap::{DefaultKey, SlotMap};

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Loans(Origin, Arc<Mutex<Table>>);

#[derive(Debug, Default)]
struct Table {
    /// Each with whether it is exclusive.
    views: SlotMap<DefaultKey, (Range<u64>, bool)>,
    /// Each is sorted.
    fills: SlotMap<DefaultKey, Arc<[Range<u64>]>>,
}

/// It lasts until it is dropped, and so for good if it is forgotten.
#[derive(Debug)]
pub(crate) struct Loan {
    loans: Loans,
    key: DefaultKey,
    is_fill: bool,
}

impl Loans {
    pub(super) fn new() -> Self {
        Self(Origin::here(), Arc::default())
    }

    pub(super) fn origin(&self) -> Origin {
        self.0
    }

    pub(super) fn view(&self, range: Range<u64>, is_exclusive: bool) -> Result<Loan> {
        self.0.check()?;
        let mut table = self.0.lock(&self.1);
        let conflicts = |(other, excludes): &(Range<u64>, bool)| {
            (is_exclusive || *excludes) && touches(std::slice::from_ref(other), &range)
        };
        let user: &str = if table.views.values().any(conflicts) {
            "another slice or copy"
        } else if table.fills.values().any(|fill| touches(fill, &range)) {
            "a read; wait for its outcome, or cancel it"
        } else {
            return Ok(self.loan(table.views.insert((range, is_exclusive)), false));
        };
        Err(in_use(&range, user))
    }

    /// Reads may fill the same bytes at once, because nothing looks at them meanwhile.
    pub(crate) fn fill(&self, ranges: &Arc<[Range<u64>]>) -> Result<Loan> {
        self.0.check()?;
        let mut table = self.0.lock(&self.1);
        if let Some((range, _)) = table.views.values().find(|(view, _)| touches(ranges, view)) {
            return Err(in_use(range, "a slice or a copy, so no read can fill them"));
        }
        Ok(self.loan(table.fills.insert(ranges.clone()), true))
    }

    fn loan(&self, key: DefaultKey, is_fill: bool) -> Loan {
        Loan {
            loans: self.clone(),
            key,
            is_fill,
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Loans(origin, table) = &self.loans;
        match self.is_fill {
            _ if origin.is_inherited() => {}
            true => drop(origin.lock(table).fills.remove(self.key)),
            false => drop(origin.lock(table).views.remove(self.key)),
        }
    }
}

fn touches(sorted: &[Range<u64>], range: &Range<u64>) -> bool {
    let first: usize = sorted.partition_point(|other| other.end <= range.start);
    (sorted.get(first)).is_some_and(|other| other.start.max(range.start) < other.end.min(range.end))
}

fn in_use(range: &Range<u64>, user: &str) -> Error {
    Error::invalid(format_args!(
        "the bytes {range:?} of the pool are in use by {user}"
    ))
}
