//! Turns several small uploads to separate places into one [`Scatter`] command.
//!
//! A Fortran region uploads the bounds of each of its arrays. As separate copies, a dozen of those
//! take several times as long as the launch.

use super::piece::Piece;
use super::split::{LARGEST_CHUNK, leading_run};
use crate::hal::{Address, Scatter};

/// The largest copy that joins a scatter.
const LARGEST_COPY: usize = 2 << 10;
/// The most slots of one scatter.
const MOST_SLOTS: usize = 128;

/// The pieces at the front of an upload that go as one scatter.
pub(super) struct Scattered<'a> {
    pub(super) pieces: &'a [Piece],
    slots: usize,
}

/// Each group of pieces that would share a copy, and the size of that copy.
fn runs(mut pieces: &[Piece]) -> impl Iterator<Item = (&[Piece], usize)> {
    core::iter::from_fn(move || {
        let (count, size) = leading_run(pieces, LARGEST_CHUNK);
        let run = pieces.split_off(..count)?;
        (count > 0).then_some((run, size))
    })
}

impl<'a> Scattered<'a> {
    /// Takes pieces from the front, if that replaces at least two copies. Their destinations must
    /// rise, because a scatter's uploads have no order.
    pub(super) fn from_front(pieces: &'a [Piece]) -> Option<Self> {
        let (mut copies, mut count, mut slots, mut end) = (0, 0, 0, 0);
        for (run, size) in runs(pieces) {
            let to = run[0].device;
            let needed = slots + size.div_ceil(Scatter::SLOT);
            let is_aligned = (to | size as u64).is_multiple_of(Scatter::WORD as u64);
            if !(1..=LARGEST_COPY).contains(&size) || !is_aligned || to < end || needed > MOST_SLOTS
            {
                break;
            }
            (copies, count, slots, end) = (copies + 1, count + run.len(), needed, to + size as u64);
        }
        (copies > 1).then(|| Self { pieces: &pieces[..count], slots })
    }

    /// Whether a copy of this size could be part of a scatter.
    pub(super) fn may_include(size: usize) -> bool {
        size <= LARGEST_COPY
    }

    /// The bytes that [`write`](Self::write) needs.
    pub(super) fn size(&self) -> usize {
        Scatter::table_size(self.slots)
    }

    /// Writes the pieces' table at `table`.
    ///
    /// # Safety
    /// The pieces are readable, and `table` is aligned to 16 bytes and has [`size`](Self::size)
    /// writable bytes.
    pub(super) unsafe fn write(&self, table: Address) -> Scatter {
        let scatter = Scatter { table, slots: self.slots };
        let mut slot = 0;
        for (run, size) in runs(self.pieces) {
            let to = run[0].device;
            // SAFETY: `from_front` counted this run's slots, and each piece lies within its run.
            unsafe {
                for piece in run.iter().filter(|piece| piece.size > 0) {
                    let staged = (scatter.slot(slot) + (piece.device - to)) as *mut u8;
                    staged.copy_from_nonoverlapping(piece.host, piece.size);
                }
                slot = scatter.describe(slot, to, size);
            }
        }
        scatter
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    /// How many of the pieces, given as a device address and a size, are taken.
    fn taken(pieces: &[(u64, usize)]) -> usize {
        let piece = |&(device, size)| Piece::new(core::ptr::null_mut(), device, size);
        let pieces: Vec<Piece> = pieces.iter().map(piece).collect();
        Scattered::from_front(&pieces).map_or(0, |it| it.pieces.len())
    }

    #[test]
    fn only_small_aligned_rising_copies_are_taken() {
        assert_eq!(taken(&[(8, 40)]), 0);
        assert_eq!(taken(&[(8, 40), (48, 4), (4096, 2048)]), 3);
        for last in [(200, 2052), (202, 4), (200, 6), (104, 4), (0, 4), (200, 0)] {
            assert_eq!(taken(&[(8, 40), (100, 8), last, (8192, 4)]), 2, "{last:?}");
        }
        assert_eq!(taken(&Vec::from_iter((0..200).map(|it| (8 * it, 4)))), MOST_SLOTS);
    }
}
