//! Numbered payloads, so that one that is lost, stale or damaged shows.

use anyhow::{Result, ensure};

pub const SMALL_BYTES: usize = 32;
pub const LARGE_BYTES: usize = 1 << 20;

/// Writing and checking every byte of every large payload would cost more than moving it.
const WHOLE_CHECK_INTERVAL: u64 = 1024;

#[inline]
pub fn small(number: u64) -> [u8; SMALL_BYTES] {
    let mut bytes = [0; SMALL_BYTES];
    bytes.as_chunks_mut().0.fill(number.to_le_bytes());
    bytes
}

#[inline]
pub fn verify_small(bytes: &[u8], number: u64) -> Result<()> {
    let is_number = |word: &[u8; 8]| u64::from_le_bytes(*word) == number;
    let intact = bytes.len() == SMALL_BYTES && bytes.as_chunks().0.iter().all(is_number);
    ensure!(intact, "payload {number} arrived wrong");
    Ok(())
}

/// Puts the number at both ends of a large payload, and now and then a pattern between them.
pub fn stamp(bytes: &mut [u8], number: u64) {
    let words = bytes.as_chunks_mut().0;
    if number.is_multiple_of(WHOLE_CHECK_INTERVAL) {
        (words.iter_mut().zip(number..)).for_each(|(word, value)| *word = value.to_le_bytes());
    }
    for end in [0, words.len() - 1] {
        words[end] = number.to_le_bytes();
    }
}

/// The number of a large payload, unless it is damaged.
pub fn stamp_of(bytes: &[u8], length: usize) -> Option<u64> {
    let [first, middle @ .., last] = bytes.as_chunks().0 else {
        return None;
    };
    let number = u64::from_le_bytes(*first);
    let intact = !number.is_multiple_of(WHOLE_CHECK_INTERVAL)
        || (middle.iter().zip(number + 1..)).all(|(word, value)| *word == value.to_le_bytes());
    (bytes.len() == length && first == last && intact).then_some(number)
}
