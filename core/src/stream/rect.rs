//! Describes a strided block of any rank, for copying.

use crate::hal::{Address, Rows};
use crate::{Result, error};

/// A block to copy: one row, repeated along any number of dimensions.
///
/// A dimension that continues the one inside it without a gap is merged into that one. So a
/// contiguous block becomes one row, and one face of a 3D grid becomes one plane.
#[derive(Clone, Debug)]
pub struct Rect {
    to: Address,
    from: Address,
    /// The bytes in a row.
    row: usize,
    /// The innermost comes first. Each at least doubles the block's size, so the list cannot
    /// overflow.
    dimensions: heapless::Vec<Rows, { usize::BITS as usize }>,
    bytes: usize,
}

impl Rect {
    /// A block of one row of `size` bytes.
    pub fn new(to: Address, from: Address, size: usize) -> Self {
        Self { to, from, row: size, dimensions: heapless::Vec::new(), bytes: size }
    }

    /// Adds an outer dimension, along which the whole block so far is repeated.
    pub fn repeat(&mut self, rows: Rows) -> Result<()> {
        let too_large = || error!(InvalidArgument, "a strided block is larger than memory");
        self.bytes = self.bytes.checked_mul(rows.count).ok_or_else(too_large)?;
        if self.bytes == 0 || rows.count == 1 {
            return Ok(());
        }
        let continues = |count: usize, to_pitch: usize, from_pitch: usize| {
            count.checked_mul(to_pitch) == Some(rows.to_pitch)
                && count.checked_mul(from_pitch) == Some(rows.from_pitch)
        };
        match self.dimensions.last_mut() {
            None if continues(self.row, 1, 1) => self.row *= rows.count,
            Some(inner) if continues(inner.count, inner.to_pitch, inner.from_pitch) => {
                inner.count *= rows.count;
            }
            _ => self.dimensions.push(rows).map_err(|_| too_large())?,
        }
        Ok(())
    }

    /// The first row's destination and source.
    #[doc(hidden)]
    pub fn start(&self) -> (Address, Address) {
        (self.to, self.from)
    }

    /// The number of bytes in all the rows together.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The bytes in a row.
    #[doc(hidden)]
    pub fn row_size(&self) -> usize {
        self.row
    }

    /// Calls `visit` with each row's destination and source.
    #[doc(hidden)]
    pub fn for_each_row(
        &self,
        mut visit: impl FnMut(Address, Address) -> Result<()>,
    ) -> Result<()> {
        self.planes().flat_map(Plane::row_starts).try_for_each(|(to, from)| visit(to, from))
    }

    /// The block's planes, in order.
    pub(super) fn planes(&self) -> impl Iterator<Item = Plane> {
        let single = Rows { count: 1, to_pitch: self.row, from_pitch: self.row };
        let (&rows, outer) = self.dimensions.split_first().unwrap_or((&single, &[]));
        let count = if self.bytes == 0 { 0 } else { self.bytes / self.row / rows.count };
        (0..count).map(move |mut index| {
            let mut plane = Plane { to: self.to, from: self.from, size: self.row, rows };
            for dimension in outer {
                plane.to = step(plane.to, index % dimension.count, dimension.to_pitch);
                plane.from = step(plane.from, index % dimension.count, dimension.from_pitch);
                index /= dimension.count;
            }
            plane
        })
    }
}

/// One run of a block's rows, along its innermost dimension.
#[derive(Clone, Copy)]
pub(super) struct Plane {
    pub(super) to: Address,
    pub(super) from: Address,
    /// The bytes in a row.
    pub(super) size: usize,
    pub(super) rows: Rows,
}

impl Plane {
    /// Each row's destination and source.
    pub(super) fn row_starts(self) -> impl Iterator<Item = (Address, Address)> {
        let Self { to, from, rows: Rows { count, to_pitch, from_pitch }, .. } = self;
        (0..count).map(move |row| (step(to, row, to_pitch), step(from, row, from_pitch)))
    }
}

/// The address of row `index`, if rows begin at `first` and are `pitch` bytes apart.
pub(super) fn step(first: Address, index: usize, pitch: usize) -> Address {
    first.wrapping_add(index.wrapping_mul(pitch) as u64)
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    fn rect(row: usize, dimensions: &[(usize, usize, usize)]) -> Rect {
        let mut rect = Rect::new(1000, 0, row);
        for &(count, to_pitch, from_pitch) in dimensions {
            rect.repeat(Rows { count, to_pitch, from_pitch }).unwrap();
        }
        rect
    }

    fn rows(rect: &Rect) -> Vec<(Address, Address)> {
        let mut rows = Vec::new();
        rect.for_each_row(|to, from| {
            rows.push((to, from));
            Ok(())
        })
        .unwrap();
        rows
    }

    #[test]
    fn a_flat_block_is_one_row_and_a_face_one_plane() {
        let flat = rect(8, &[(4, 8, 8), (3, 32, 32)]);
        assert_eq!((flat.row_size(), rows(&flat).len()), (96, 1));
        let face = rect(8, &[(1, 8, 8), (128, 8, 1024), (128, 1024, 131_072)]);
        assert_eq!(face.dimensions, [Rows { count: 16384, to_pitch: 8, from_pitch: 1024 }]);
    }

    #[test]
    fn rows_come_in_order() {
        let block = rect(2, &[(2, 2, 10), (2, 8, 100)]);
        assert_eq!(rows(&block), [(1000, 0), (1002, 10), (1008, 100), (1010, 110)]);
        assert_eq!(rows(&rect(2, &[(0, 2, 10), (2, 8, 100)])), []);
    }

    #[test]
    fn a_size_that_overflows_is_refused() {
        let huge = Rows { count: usize::MAX, to_pitch: 9, from_pitch: 9 };
        assert!(Rect::new(0, 0, 8).repeat(huge).is_err());
    }
}
