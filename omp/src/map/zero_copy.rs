//! What counts as present on a device that uses the host's memory in place.
//!
//! Such a device needs no entries. But a program that did not ask for unified shared memory still
//! expects `omp_target_is_present` to find what it has mapped, so the ranges are recorded here. Any
//! sections may overlap, and then share one count.

use offramp_core::memory::RangeMap;

use crate::{Item, MapType};

#[derive(Clone, Copy)]
struct Count {
    references: u32,
    /// The pass that last changed the count. A construct changes it only once.
    changed_in: u64,
}

/// The host ranges that are present, each with its reference count.
#[derive(Default)]
pub(super) struct ZeroCopyRanges(RangeMap<Count, usize>);

impl ZeroCopyRanges {
    pub(super) fn contains(&self, host: usize) -> bool {
        self.0.holding(host).is_some()
    }

    /// Adds a reference for `item`, and merges it with every range that it overlaps.
    pub(super) fn enter(&mut self, item: &Item, pass: u64) {
        let mut merged = item.begin..item.end();
        let mut references = 0;
        let mut is_counted = false;
        while let Some((old, &count)) = self.0.overlapping(item.begin..item.end()) {
            self.0.remove(old.start);
            merged = merged.start.min(old.start)..merged.end.max(old.end);
            references = count.references.saturating_add(references);
            is_counted |= count.changed_in == pass;
        }
        if !merged.is_empty() {
            let references = references.saturating_add((!is_counted).into());
            self.0.insert(merged, Count { references, changed_in: pass });
        }
    }

    /// Takes a reference from every range that `item` overlaps, and removes those that have none
    /// left.
    pub(super) fn exit(&mut self, item: &Item, pass: u64) {
        let Some((last, _)) = self.0.overlapping(item.begin..item.end()) else { return };
        let first = self.0.holding(item.begin).map_or(item.begin, |(range, _)| range.start);
        self.0.remove_if(first..=last.start, |count| {
            count.references -= u32::from(core::mem::replace(&mut count.changed_in, pass) != pass);
            count.references == 0 || item.is(MapType::DELETE)
        });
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
