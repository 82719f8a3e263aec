//! The reference counts of pointers that no clause maps. [`super::pointers`] explains them.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use super::POINTER_SIZE;
use crate::{Item, MapType};

/// The counts of all such pointers on one device.
#[derive(Default)]
pub(super) struct PointerCounts {
    /// For the pointer at each host address, how often its array has been mapped through it.
    counts: BTreeMap<usize, u32>,
    /// Pairs of an array's address and its pointer's address. `use_device_ptr` overwrites an item's
    /// base, so the end of its construct can find the pointer only from the array.
    returned: Vec<(usize, usize)>,
}

impl PointerCounts {
    /// Whether this host byte is part of a counted pointer.
    pub(super) fn covers(&self, host: usize) -> bool {
        self.counts.range(host.saturating_sub(POINTER_SIZE - 1)..=host).next().is_some()
    }

    /// Applies `change` to the count of a pointer, and returns the old count and the new one.
    pub(super) fn change(&mut self, pointer: usize, change: impl FnOnce(u32) -> u32) -> (u32, u32) {
        let old = self.counts.remove(&pointer).unwrap_or(0);
        let new = change(old);
        self.counts.extend((new > 0).then_some((pointer, new)));
        (old, new)
    }

    /// The counted pointers that start in these host bytes.
    pub(super) fn within(&self, bytes: Range<usize>) -> Vec<usize> {
        self.counts.range(bytes).map(|(&pointer, _)| pointer).collect()
    }

    /// Drops the counts of the pointers that start in these host bytes.
    pub(super) fn forget(&mut self, bytes: Range<usize>) {
        self.counts.extract_if(bytes, |_, _| true).for_each(drop);
    }

    /// The address of the pointer through which an item of an `exit data` is reached.
    pub(super) fn pointer_of(&self, item: &Item) -> usize {
        self.returned_at(item).map_or(item.base, |index| self.returned[index].1)
    }

    /// Remembers the pointer of an item that is being mapped, if its base is going to be
    /// overwritten.
    pub(super) fn note_entered(&mut self, item: &Item) {
        self.returned.extend(is_returned(item).then_some((item.begin, item.base)));
    }

    /// Undoes [`note_entered`](Self::note_entered), for an item that is being unmapped.
    pub(super) fn note_left(&mut self, item: &Item) {
        self.returned_at(item).map(|index| self.returned.remove(index));
    }

    fn returned_at(&self, item: &Item) -> Option<usize> {
        let is_it = |&(array, _): &(usize, usize)| array == item.begin;
        is_returned(item).then(|| self.returned.iter().rposition(is_it))?
    }
}

/// Whether the item is reached through a pointer and is also a `use_device_ptr` item.
fn is_returned(item: &Item) -> bool {
    item.is(MapType::POINTER_AND_OBJECT | MapType::RETURN) && !item.expanded
}
