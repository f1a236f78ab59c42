//! Which parts of a range are taken, at one bit for every 64 bytes.

use std::ops::Range;

const LINE_BYTES: usize = 64;
const WORD_BITS: usize = u64::BITS as usize;

pub(super) struct Occupancy {
    bounds: Range<usize>,
    words: Vec<u64>,
}

impl Occupancy {
    pub(super) fn new(bounds: Range<usize>) -> Self {
        Self {
            words: vec![0; bounds.len() / (LINE_BYTES * WORD_BITS) + 2],
            bounds,
        }
    }

    /// Marks `range` as taken, if it is within bounds and all of it is vacant.
    pub(super) fn claim(&mut self, range: &Range<usize>) -> bool {
        let mut taken = 0;
        let valid = self.for_each_word(range, |word, mask| taken |= *word & mask);
        valid && taken == 0 && self.for_each_word(range, |word, mask| *word |= mask)
    }

    pub(super) fn release(&mut self, range: &Range<usize>) {
        self.for_each_word(range, |word, mask| *word &= !mask);
    }

    /// Does nothing and gives false for a range that is empty or out of bounds.
    #[inline]
    fn for_each_word(
        &mut self,
        range: &Range<usize>,
        mut action: impl FnMut(&mut u64, u64),
    ) -> bool {
        if range.is_empty() || range.start < self.bounds.start || range.end > self.bounds.end {
            return false;
        }
        let [first, last] = [range.start, range.end - 1]
            .map(|address| address / LINE_BYTES - self.bounds.start / LINE_BYTES);
        let from_first = u64::MAX << (first % WORD_BITS);
        let up_to_last = u64::MAX >> (WORD_BITS - 1 - last % WORD_BITS);
        match &mut self.words[first / WORD_BITS..=last / WORD_BITS] {
            [] => return false,
            [only] => action(only, from_first & up_to_last),
            [head, middle @ .., tail] => {
                action(head, from_first);
                middle.iter_mut().for_each(|word| action(word, u64::MAX));
                action(tail, up_to_last);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_claim_succeeds_exactly_when_it_is_in_bounds_and_shares_no_line(
            start in 0..5_000usize,
            steps in prop::collection::vec((0..46_000usize, 0..14u32, any::<u16>()), 1..60),
        ) {
            let bounds = start..start + 40_959;
            let mut occupancy = Occupancy::new(bounds.clone());
            let mut live: Vec<Range<usize>> = Vec::new();
            let lines = |range: &Range<usize>| range.start / 64..range.end.div_ceil(64);
            for (address, scale, random) in steps {
                let range = address..address + usize::from(random) % (2 << scale);
                let apart = |other| {
                    lines(other).end <= lines(&range).start || lines(&range).end <= lines(other).start
                };
                let allowed = !range.is_empty()
                    && bounds.start <= range.start
                    && range.end <= bounds.end
                    && live.iter().all(apart);
                prop_assert_eq!(occupancy.claim(&range), allowed);
                live.extend(allowed.then_some(range));
                if random % 3 == 0 && !live.is_empty() {
                    occupancy.release(&live.swap_remove(address % live.len()));
                }
            }
            live.iter().for_each(|range| occupancy.release(range));
            prop_assert!(occupancy.claim(&bounds));
        }
    }
}
