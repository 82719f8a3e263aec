//! What counts as mapped on a device that uses the host's memory in place.
//!
//! Such a device needs no mapping table, but a program that did not ask for shared memory still
//! expects mapped data to be present. Any sections may overlap there, and then share one count.

use alloc::collections::BTreeMap;

use crate::{Item, MapType};

struct Shared {
    end: usize,
    count: u32,
    /// The pass that last moved the count, which moves once for each construct.
    moved_in: u64,
}

/// Ranges by their first byte. They never overlap.
#[derive(Default)]
pub(super) struct SharedRanges(BTreeMap<usize, Shared>);

impl SharedRanges {
    /// The start of the last range that has a byte of the item, or the byte that it points to.
    fn overlapping(&self, begin: usize, end: usize) -> Option<usize> {
        let (&start, shared) = self.0.range(..end.max(begin.saturating_add(1))).next_back()?;
        (begin < shared.end).then_some(start)
    }

    pub(super) fn contains(&self, host: usize) -> bool {
        self.overlapping(host, host).is_some()
    }

    pub(super) fn enter(&mut self, item: &Item, pass: u64) {
        let (mut begin, mut end, mut count, mut moved) = (item.begin, item.end(), 0, false);
        while let Some((start, old)) =
            self.overlapping(item.begin, item.end()).and_then(|start| self.0.remove_entry(&start))
        {
            (begin, end) = (begin.min(start), end.max(old.end));
            (count, moved) = (old.count.saturating_add(count), moved || old.moved_in == pass);
        }
        if begin < end {
            let count = count.saturating_add((!moved).into());
            self.0.insert(begin, Shared { end, count, moved_in: pass });
        }
    }

    pub(super) fn exit(&mut self, item: &Item, pass: u64) {
        let Some(last) = self.overlapping(item.begin, item.end()) else { return };
        let first = self.overlapping(item.begin, item.begin).unwrap_or(item.begin);
        let ends = |_: &usize, shared: &mut Shared| {
            shared.count -= u32::from(core::mem::replace(&mut shared.moved_in, pass) != pass);
            shared.count == 0 || item.is(MapType::DELETE)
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
        let mut shared = SharedRanges::default();
        shared.enter(&section(100, 10), 1);
        shared.enter(&section(100, 4), 1);
        shared.enter(&section(105, 10), 2);
        shared.enter(&section(500, 0), 3);
        assert!(shared.contains(114) && !shared.contains(115) && !shared.contains(500));
        shared.exit(&section(100, 10), 4);
        shared.exit(&section(100, 4), 4);
        assert!(shared.contains(114));
        shared.exit(&section(110, 0), 5);
        assert!(!shared.contains(114));
    }
}
