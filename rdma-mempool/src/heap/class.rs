//! Size classes: every multiple of 64 bytes up to 512, then four to each doubling.

/// The smallest class that holds `size` bytes.
#[inline]
pub(crate) fn class_of(size: usize) -> usize {
    let last_byte = size.saturating_sub(1);
    let doubling = (last_byte | 256).ilog2() as usize - 8;
    doubling * 4 + (last_byte >> (doubling + 6))
}

pub(crate) fn size_of_class(class: usize) -> usize {
    match class {
        0..4 => (class + 1) * 64,
        _ => (class % 4 + 5) << (class / 4 + 5),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_gets_the_smallest_class_that_holds_it_and_wastes_little() {
        assert_eq!(class_of(0), 0);
        for class in 0..100 {
            let (size, next) = (size_of_class(class), size_of_class(class + 1));
            assert_eq!((class_of(size), class_of(size + 1)), (class, class + 1));
            assert!(size % 64 == 0 && next - size <= (size / 4).max(64));
        }
    }
}
