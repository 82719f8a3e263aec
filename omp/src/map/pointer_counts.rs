//! The reference counts of pointers that no clause maps. [`super::pointers`] explains them.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use super::POINTER_SIZE;
use crate::{Item, MapType};

/// How often each pointer's array has entered through it, by the pointer's host address.
#[derive(Default)]
pub(super) struct PointerCounts {
    counts: BTreeMap<usize, u32>,
    /// `use_device_ptr` overwrites an item's base, so the end of its construct has to find the
    /// pointer from the array. These are pairs of the two.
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

    pub(super) fn forget(&mut self, bytes: Range<usize>) {
        self.counts.extract_if(bytes, |_, _| true).for_each(drop);
    }

    /// The address of the pointer that an item of an `exit data` is reached through.
    pub(super) fn pointer_of(&self, item: &Item) -> usize {
        self.returned_at(item).map_or(item.base, |index| self.returned[index].1)
    }

    pub(super) fn note_entered(&mut self, item: &Item) {
        self.returned.extend(is_returned(item).then_some((item.begin, item.base)));
    }

    pub(super) fn note_left(&mut self, item: &Item) {
        self.returned_at(item).map(|index| self.returned.remove(index));
    }

    fn returned_at(&self, item: &Item) -> Option<usize> {
        let is_it = |&(array, _): &(usize, usize)| array == item.begin;
        is_returned(item).then(|| self.returned.iter().rposition(is_it))?
    }
}

fn is_returned(item: &Item) -> bool {
    item.is(MapType::POINTER_AND_OBJECT | MapType::RETURN) && !item.expanded
}
