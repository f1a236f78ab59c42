//! Access to bytes that a device may be changing.

#![allow(unsafe_code, reason = "views raw memory as atomics")]

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering, fence};

use crate::{Error, Result};

/// A range that is only ever touched atomically. Writes take `&mut self`, so our own accesses of
/// different sizes never race with each other.
#[derive(Debug)]
pub struct Exposed {
    start: *mut u8,
    len: usize,
    writable: bool,
}

// SAFETY: it stands for a `&[AtomicU8]`.
unsafe impl Send for Exposed {}
// SAFETY: as above.
unsafe impl Sync for Exposed {}

impl Exposed {
    /// # Safety
    /// Whenever a method is called, the range must be mapped and have no references to it, other
    /// than shared ones if it is not `writable`.
    pub unsafe fn new(start: *mut u8, len: usize, writable: bool) -> Self {
        Self {
            start,
            len,
            writable,
        }
    }

    /// For memory that the CPU must not touch.
    pub(super) fn nothing() -> Self {
        Self {
            start: std::ptr::dangling_mut(),
            len: 0,
            writable: true,
        }
    }

    /// Copies the bytes at `offset` out.
    ///
    /// # Errors
    /// The range is out of bounds.
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let (head, words, tail) = self.atomics(offset, target.len())?;
        let (target_head, rest) = target.split_at_mut(head.len());
        let (target_words, target_tail) = rest.split_at_mut(words.len() * 8);
        for (target, word) in target_words.chunks_exact_mut(8).zip(words) {
            target.copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes());
        }
        for (target, byte) in target_head
            .iter_mut()
            .zip(head)
            .chain(target_tail.iter_mut().zip(tail))
        {
            *target = byte.load(Ordering::Relaxed);
        }
        Ok(())
    }

    /// Copies `source` in at `offset`.
    ///
    /// # Errors
    /// The range is out of bounds, or is not writable.
    pub fn copy_in(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        self.check_writable()?;
        let (head, words, tail) = self.atomics(offset, source.len())?;
        let (source_head, rest) = source.split_at(head.len());
        let (source_words, source_tail) = rest.split_at(words.len() * 8);
        for (source, word) in source_words.as_chunks().0.iter().zip(words) {
            word.store(u64::from_ne_bytes(*source), Ordering::Relaxed);
        }
        for (source, byte) in source_head
            .iter()
            .zip(head)
            .chain(source_tail.iter().zip(tail))
        {
            byte.store(*source, Ordering::Relaxed);
        }
        Ok(())
    }

    pub(super) fn load(&self, offset: usize) -> Result<u64> {
        // Only relaxed loads are sure to work on read-only pages.
        let word = self.word(offset)?.load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        Ok(word)
    }

    pub(super) fn store(&mut self, offset: usize, value: u64) -> Result<()> {
        self.check_writable()?;
        self.word(offset)?.store(value, Ordering::Release);
        Ok(())
    }

    fn check_writable(&self) -> Result<()> {
        if self.writable {
            Ok(())
        } else {
            Err(Error::InvalidInput(
                "frozen bytes cannot be written to".into(),
            ))
        }
    }

    fn word(&self, offset: usize) -> Result<&AtomicU64> {
        let (_, words, _) = self.atomics(offset, 8)?;
        words.first().ok_or_else(|| {
            Error::InvalidInput(format!("offset {offset} is not aligned to 8 bytes"))
        })
    }

    /// The range as whole aligned words, and the bytes before and after them.
    fn atomics(
        &self,
        offset: usize,
        len: usize,
    ) -> Result<(&[AtomicU8], &[AtomicU64], &[AtomicU8])> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Error::InvalidInput(format!(
                "{len} bytes at offset {offset} lie outside the {} of the grant that the CPU can reach",
                self.len
            )));
        }
        // SAFETY: the range is in bounds, initialised and only read if it is shared. Any 8 aligned
        // bytes are a valid `AtomicU64`.
        Ok(unsafe {
            std::slice::from_raw_parts(self.start.add(offset).cast::<AtomicU8>(), len).align_to()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_of_every_alignment_touch_exactly_their_range() {
        for offset in 0..16 {
            for len in 0..=24 {
                let mut memory = [0u64; 5];
                // SAFETY: `memory` outlives `exposed` and is not used meanwhile.
                let mut exposed = unsafe { Exposed::new(memory.as_mut_ptr().cast(), 40, true) };
                let source: Vec<u8> = (1..=len).collect();
                exposed.copy_in(offset, &source).unwrap();
                let (mut whole, mut part) = ([9; 40], vec![0; source.len()]);
                exposed.copy_out(0, &mut whole).unwrap();
                exposed.copy_out(offset, &mut part).unwrap();
                let mut expected = [0; 40];
                expected[offset..][..source.len()].copy_from_slice(&source);
                assert_eq!((whole, part), (expected, source));
            }
        }
    }

    #[test]
    fn words_must_be_aligned_and_in_bounds() {
        let mut memory = [0u64; 2];
        // SAFETY: `memory` outlives `exposed` and is not used meanwhile.
        let mut exposed = unsafe { Exposed::new(memory.as_mut_ptr().cast(), 16, true) };
        exposed.store(8, 77).unwrap();
        assert_eq!(exposed.load(8).unwrap(), 77);
        for offset in [1, 7, 9, 16, usize::MAX] {
            let cause = if offset < 8 { "aligned" } else { "outside" };
            let message = exposed.load(offset).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
