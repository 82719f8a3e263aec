//! A map that answers the question "which range holds this address?".

use alloc::collections::BTreeMap;
use core::ops::{Range, RangeBounds};

use crate::hal::Address;

/// Values for ranges of addresses of type `K`. The owner keeps the ranges from overlapping.
///
/// Each lookup is one search of a B-tree.
#[derive(Clone, Debug)]
pub struct RangeMap<T, K = Address> {
    /// Each range's end and value, by the range's start.
    ranges: BTreeMap<K, (K, T)>,
}

impl<T, K> Default for RangeMap<T, K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T, K> RangeMap<T, K> {
    /// Makes an empty map.
    pub const fn new() -> Self {
        Self { ranges: BTreeMap::new() }
    }

    /// Whether the map has no range.
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }
}

impl<T, K: Copy + Ord> RangeMap<T, K> {
    /// Adds a range. It replaces a range that has the same start.
    pub fn insert(&mut self, range: Range<K>, value: T) {
        self.ranges.insert(range.start, (range.end, value));
    }

    /// Removes the range that begins at `start`.
    pub fn remove(&mut self, start: K) -> Option<(Range<K>, T)> {
        self.ranges.remove(&start).map(|(end, value)| (start..end, value))
    }

    /// Of the ranges that begin within `starts`, removes each for which `should_remove` is true.
    pub fn remove_if(
        &mut self,
        starts: impl RangeBounds<K>,
        mut should_remove: impl FnMut(&mut T) -> bool,
    ) {
        self.ranges.extract_if(starts, |_, (_, value)| should_remove(value)).for_each(drop);
    }

    /// Removes the ranges that lie wholly inside `range`.
    pub(super) fn remove_within(&mut self, range: Range<K>) {
        self.ranges.extract_if(range.clone(), |_, (end, _)| *end <= range.end).for_each(drop);
    }

    /// The value of the range that begins at `start`.
    pub fn get(&self, start: K) -> Option<&T> {
        self.ranges.get(&start).map(|(_, value)| value)
    }

    /// As [`get`](Self::get), for changing the value.
    pub fn get_mut(&mut self, start: K) -> Option<&mut T> {
        self.ranges.get_mut(&start).map(|(_, value)| value)
    }

    /// The range that holds `address`.
    pub fn holding(&self, address: K) -> Option<(Range<K>, &T)> {
        let (&start, (end, value)) = self.ranges.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    /// The range that holds all of `range`.
    pub fn covering(&self, range: Range<K>) -> Option<(Range<K>, &T)> {
        self.holding(range.start).filter(|(found, _)| range.end <= found.end)
    }

    /// The last range that shares an address with `range`. An empty `range` stands for its start.
    pub fn overlapping(&self, range: Range<K>) -> Option<(Range<K>, &T)> {
        if range.is_empty() {
            return self.holding(range.start);
        }
        let (&start, (end, value)) = self.ranges.range(..range.end).next_back()?;
        (range.start < *end).then_some((start..*end, value))
    }

    /// All the ranges in order of address, for changing their values.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Range<K>, &mut T)> {
        self.ranges.iter_mut().map(|(&start, (end, value))| (start..*end, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_ranges() -> RangeMap<char> {
        let mut map = RangeMap::new();
        map.insert(10..20, 'a');
        map.insert(30..40, 'b');
        map
    }

    #[test]
    fn lookups_stop_at_the_edges_of_a_range() {
        let map = two_ranges();
        let value = |found: Option<(Range<u64>, &char)>| found.map_or('-', |(_, &value)| value);
        assert_eq!([9, 10, 19, 20].map(|at| value(map.holding(at))), ['-', 'a', 'a', '-']);
        let covering = [10..20, 9..11, 19..21, 15..35].map(|range| value(map.covering(range)));
        assert_eq!(covering, ['a', '-', '-', '-']);
        let overlapping = [0..11, 20..30, 15..35, 10..10].map(|it| value(map.overlapping(it)));
        assert_eq!(overlapping, ['a', '-', 'b', 'a']);
    }

    #[test]
    fn a_range_is_removed_only_by_its_start() {
        let mut map = two_ranges();
        assert_eq!(map.remove(11), None);
        map.remove_if(11.., |_| true);
        assert_eq!(map.remove(10), Some((10..20, 'a')));
        assert!(map.is_empty());
    }
}
