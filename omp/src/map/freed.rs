//! Remembers freed device memory, so that the message about a fault can name it.

use crate::observe::Range;

/// How many of the latest freed blocks are remembered.
const REMEMBERED: usize = 32;

/// The latest device memory to have been unmapped or freed.
#[derive(Default)]
pub(crate) struct FreedRanges {
    ranges: [Option<Range>; REMEMBERED],
    next: usize,
}

impl FreedRanges {
    #[inline]
    pub(crate) fn add(&mut self, range: Range) {
        self.ranges[self.next % REMEMBERED] = Some(range);
        self.next = self.next.wrapping_add(1);
    }

    /// The newest comes first.
    pub(super) fn latest(&self) -> impl Iterator<Item = Range> {
        (1..=REMEMBERED).filter_map(|age| self.ranges[self.next.wrapping_sub(age) % REMEMBERED])
    }
}
