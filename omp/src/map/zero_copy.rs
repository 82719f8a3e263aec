//! What counts as mapped on a device that uses the host's memory in place.
//!
//! Such a device needs no mapping table, but a program that did not ask for shared memory still
//! expects mapped data to be present. Any sections may overlap there, and then share one count.

use alloc::collections::BTreeMap;

use crate::{Item, MapType};

struct CountedRange {
    end: usize,
    count: u32,
    /// The pass that last moved the count, which moves once for each construct.
    changed_in: u64,
}

/// Ranges by their first byte. They never overlap.
#[derive(Default)]
pub(super) struct ZeroCopyRanges(BTreeMap<usize, CountedRange>);

impl ZeroCopyRanges {
    /// The start of the last range that has a byte of the item, or the byte that it points to.
    fn overlapping(&self, begin: usize, end: usize) -> Option<usize> {
        let (&start, ranges) = self.0.range(..end.max(begin.saturating_add(1))).next_back()?;
        (begin < ranges.end).then_some(start)
    }

    pub(super) fn contains(&self, host: usize) -> bool {
        self.overlapping(host, host).is_some()
    }

    pub(super) fn enter(&mut self, item: &Item, pass: u64) {
        let (mut begin, mut end, mut count, mut changed) = (item.begin, item.end(), 0, false);
        while let Some((start, old)) =
            self.overlapping(item.begin, item.end()).and_then(|start| self.0.remove_entry(&start))
        {
            (begin, end) = (begin.min(start), end.max(old.end));
            (count, changed) = (old.count.saturating_add(count), changed || old.changed_in == pass);
        }
        if begin < end {
            let count = count.saturating_add((!changed).into());
            self.0.insert(begin, CountedRange { end, count, changed_in: pass });
        }
    }

    pub(super) fn exit(&mut self, item: &Item, pass: u64) {
        let Some(last) = self.overlapping(item.begin, item.end()) else { return };
        let first = self.overlapping(item.begin, item.begin).unwrap_or(item.begin);
        let ends = |_: &usize, ranges: &mut CountedRange| {
            ranges.count -= u32::from(core::mem::replace(&mut ranges.changed_in, pass) != pass);
            ranges.count == 0 || item.is(MapType::DELETE)
        };
        self.0.extract_if(first..=last, ends).for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn section(begin: usize, size: usize) -> Item {
        Item::new(begin, begin, size, MapType::TO)
    }

    #[test]
    fn overlapping_sections_stay_until_the_last_has_left() {
        let mut ranges = ZeroCopyRanges::default();
        ranges.enter(&section(100, 10), 1);
        ranges.enter(&section(100, 4), 1);
        ranges.enter(&section(105, 10), 2);
        ranges.enter(&section(500, 0), 3);
        assert!(ranges.contains(114) && !ranges.contains(115) && !ranges.contains(500));
        ranges.exit(&section(100, 10), 4);
        ranges.exit(&section(100, 4), 4);
        assert!(ranges.contains(114));
        ranges.exit(&section(110, 0), 5);
        assert!(!ranges.contains(114));
    }
}
