//! Device memory for `malloc`, cut from one block with no help from the driver.

use alloc::collections::{BTreeMap, BTreeSet};
use core::ops::Range;

use offramp_core::hal::Address;

const ALIGNMENT: u64 = 16;
/// Drivers align blocks from this size up to it, and LLVM's allocator finds its slabs that way.
const SLAB: u64 = 2 << 20;

#[derive(Default)]
pub(super) struct Heap {
    /// The size of each gap, by its start. No two touch.
    gaps: BTreeMap<Address, u64>,
    /// The same gaps, as size and start.
    by_size: BTreeSet<(u64, Address)>,
    taken: BTreeMap<Address, u64>,
}

impl Heap {
    pub(super) fn new(block: Range<Address>) -> Self {
        let mut heap = Self::default();
        heap.add_gap(block);
        heap
    }

    /// Takes from the smallest gap that has room.
    pub(super) fn take(&mut self, bytes: u64) -> Option<Address> {
        let size = bytes.max(1).checked_next_multiple_of(ALIGNMENT)?;
        let align = if size >= SLAB { SLAB } else { ALIGNMENT };
        let (gap, start) = self.by_size.range((size, 0)..).find_map(|&(length, gap)| {
            let start = gap.next_multiple_of(align);
            (start - gap <= length - size).then_some((gap, start))
        })?;
        let end = self.remove_gap(gap)?;
        self.add_gap(gap..start);
        self.add_gap(start + size..end);
        self.taken.insert(start, size);
        Some(start)
    }

    pub(super) fn give_back(&mut self, mut start: Address) {
        let Some(size) = self.taken.remove(&start) else { return };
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
            let mut heap = Heap::new(256..352);
            let blocks = [17, 32, 20].map(|bytes| heap.take(bytes).unwrap());
            assert_eq!((blocks, heap.take(0)), ([256, 288, 320], None));
            for index in order {
                assert_eq!(heap.take(96), None);
                heap.give_back(blocks[index]);
            }
            assert_eq!(heap.take(96), Some(256));
        }
    }

    #[test]
    fn slabs_are_aligned_and_what_they_skip_is_not_lost() {
        let mut heap = Heap::new(256..2 * SLAB + 256);
        assert_eq!([heap.take(SLAB), heap.take(SLAB)], [Some(SLAB), None]);
        assert_eq!([heap.take(SLAB - 256), heap.take(256)], [Some(256), Some(2 * SLAB)]);
        assert_eq!(heap.take(u64::MAX), None);
    }
}
