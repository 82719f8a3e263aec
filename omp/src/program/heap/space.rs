//! Allocating ranges within one block of device memory, with no driver call.

use alloc::collections::{BTreeMap, BTreeSet};
use core::ops::Range;

use offramp_core::hal::Address;

#[cfg(any(feature = "std", test))]
const ALIGNMENT: u64 = 16;
/// LLVM's allocator finds its slabs by their alignment. So an allocation of this size or more is
/// aligned to it, as it would be by a driver.
#[cfg(any(feature = "std", test))]
pub(super) const SLAB: u64 = 2 << 20;

/// Keeps track of which addresses of a block are allocated. The rest are *gaps*.
#[derive(Default)]
pub(super) struct RangeAllocator {
    /// The size of each gap, by its start. No two touch.
    gaps: BTreeMap<Address, u64>,
    /// The same gaps, as size and start.
    by_size: BTreeSet<(u64, Address)>,
    /// The size of each allocation, by its start.
    allocated: BTreeMap<Address, u64>,
}

impl RangeAllocator {
    pub(super) fn new(block: Range<Address>) -> Self {
        let mut space = Self::default();
        space.add_gap(block);
        space
    }

    /// Allocates from the smallest gap that has room.
    #[cfg(any(feature = "std", test))]
    pub(super) fn allocate(&mut self, bytes: u64) -> Option<Address> {
        let size = bytes.max(1).checked_next_multiple_of(ALIGNMENT)?;
        let align = if size >= SLAB { SLAB } else { ALIGNMENT };
        let (gap, start) = self.by_size.range((size, 0)..).find_map(|&(length, gap)| {
            let start = gap.next_multiple_of(align);
            (start - gap <= length - size).then_some((gap, start))
        })?;
        let end = self.remove_gap(gap)?;
        self.add_gap(gap..start);
        self.add_gap(start + size..end);
        self.allocated.insert(start, size);
        Some(start)
    }

    /// Allocates the whole of the largest gap. If there is none, the range is empty.
    pub(super) fn allocate_largest(&mut self) -> Range<Address> {
        let Some(&(size, start)) = self.by_size.last() else { return 0..0 };
        self.remove_gap(start);
        self.allocated.insert(start, size);
        start..start + size
    }

    /// Shortens the allocation at `start` so that it ends at `end`.
    pub(super) fn truncate(&mut self, start: Address, end: Address) {
        let Some(size) = self.allocated.remove(&start) else { return };
        if end < start + size {
            self.allocated.insert(end, start + size - end);
            self.free(end);
        }
        if end > start {
            self.allocated.insert(start, end - start);
        }
    }

    /// Frees the allocation at `start`, and joins it to the gaps on either side.
    pub(super) fn free(&mut self, mut start: Address) {
        let Some(size) = self.allocated.remove(&start) else { return };
        let end = self.remove_gap(start + size).unwrap_or(start + size);
        if let Some((&before, &length)) = self.gaps.range(..start).next_back()
            && before + length == start
        {
            self.remove_gap(before);
            start = before;
        }
        self.add_gap(start..end);
    }

    fn add_gap(&mut self, Range { start, end }: Range<Address>) {
        if start < end {
            self.gaps.insert(start, end - start);
            self.by_size.insert((end - start, start));
        }
    }

    /// Removes the gap that begins at `start`, if there is one, and returns its end.
    fn remove_gap(&mut self, start: Address) -> Option<Address> {
        let length = self.gaps.remove(&start)?;
        self.by_size.remove(&(length, start));
        Some(start + length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_join_in_any_order() {
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
            let mut space = RangeAllocator::new(256..352);
            let blocks = [17, 32, 20].map(|bytes| space.allocate(bytes).unwrap());
            assert_eq!((blocks, space.allocate(0)), ([256, 288, 320], None));
            for index in order {
                assert_eq!(space.allocate(96), None);
                space.free(blocks[index]);
            }
            assert_eq!(space.allocate(96), Some(256));
        }
    }

    #[test]
    fn only_the_used_part_of_the_largest_gap_stays_taken() {
        let mut space = RangeAllocator::new(256..512);
        for (start, end) in [(256, 256), (256, 288), (288, 512)] {
            assert_eq!(space.allocate_largest(), start..512);
            space.truncate(start, end);
        }
        assert!(space.allocate_largest().is_empty());
        space.free(256);
        assert_eq!(space.allocate_largest(), 256..288);
    }

    #[test]
    fn slabs_are_aligned_and_what_they_skip_is_not_lost() {
        let mut space = RangeAllocator::new(256..2 * SLAB + 256);
        assert_eq!([space.allocate(SLAB), space.allocate(SLAB)], [Some(SLAB), None]);
        assert_eq!([space.allocate(SLAB - 256), space.allocate(256)], [Some(256), Some(2 * SLAB)]);
        assert_eq!(space.allocate(u64::MAX), None);
    }
}
