//! Chooses the keys of type 2 windows, so that one that was just revoked does not work again.

use std::collections::HashMap;

use rdma_sys_gen as sys;

/// A device that hands out this many indices does not reuse them soon, and needs no help.
const MAX_REMEMBERED: usize = 4096;

/// The last key of each window index. A device may give a freed index to the next window at once,
/// with a tag just below those that we used.
#[derive(Debug, Default)]
pub(super) struct Tags(HashMap<u32, u32>);

impl Tags {
    /// The key to bind next, for a window whose present key is `present`.
    pub(super) fn next_key(&mut self, present: u32) -> u32 {
        let index = present >> 8;
        if self.0.len() >= MAX_REMEMBERED && !self.0.contains_key(&index) {
            self.0.clear();
        }
        let last = self.0.entry(index).or_insert(present);
        *last = sys::ibv_inc_rkey(*last);
        *last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_window_at_an_old_index_goes_on_from_the_old_ones_tag() {
        let mut tags = Tags::default();
        assert_eq!(
            [0x510, 0x511].map(|present| tags.next_key(present)),
            [0x511, 0x512]
        );
        assert_eq!(
            [0x511, 0x611].map(|reallocated| tags.next_key(reallocated)),
            [0x513, 0x612]
        );
    }
}
