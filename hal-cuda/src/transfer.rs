//! A copy, and the forms in which the driver takes one: as a call, or as a graph's node.

use offramp_core::hal::{Address, Direction, Rows};
use offramp_core::{ErrorKind, Result};

use crate::driver::{Driver, call};
use crate::sys::{self, Copy2d, Copy3d, Handle, Side2d, Side3d};

/// A copy within a device, or between the device and pinned memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Transfer {
    pub(crate) direction: Direction,
    pub(crate) to: Address,
    pub(crate) from: Address,
    pub(crate) size: usize,
}

impl Transfer {
    /// Adds the copy to `stream`.
    ///
    /// # Safety
    /// The stream's context is current, and both ranges stay valid until the copy has finished.
    pub(crate) unsafe fn issue(self, driver: &Driver, stream: Handle) -> Result<()> {
        let Self { direction, to, from, size } = self;
        // SAFETY: the caller keeps both ranges valid until the copy has finished.
        unsafe {
            match direction {
                Direction::Upload => call!(driver.cuMemcpyHtoDAsync_v2(to, from, size, stream)),
                Direction::Download => call!(driver.cuMemcpyDtoHAsync_v2(to, from, size, stream)),
                Direction::Within => call!(driver.cuMemcpyDtoDAsync_v2(to, from, size, stream)),
            }
        }
    }

    /// Adds a strided copy to `stream`, with `self` as its first row. That is one 2D copy if the
    /// driver takes it, and otherwise a copy for each row.
    ///
    /// # Safety
    /// As for [`issue`](Self::issue), for every row.
    pub(crate) unsafe fn issue_rows(
        self,
        rows: Rows,
        driver: &Driver,
        stream: Handle,
    ) -> Result<()> {
        let copy = Copy2d {
            from: side(self.direction == Direction::Upload, self.from, rows.from_pitch),
            to: side(self.direction == Direction::Download, self.to, rows.to_pitch),
            width: self.size,
            height: rows.count,
        };
        let row = |index| Self {
            to: self.to + (index * rows.to_pitch) as u64,
            from: self.from + (index * rows.from_pitch) as u64,
            ..self
        };
        // SAFETY: the caller keeps every row valid on both sides until the copy has finished.
        unsafe {
            match call!(driver.cuMemcpy2DAsync_v2(&copy, stream)) {
                // The driver may refuse pitches that it did not choose itself, and a last row
                // whose pitch reaches past the allocation.
                Err(error) if error.kind() == ErrorKind::InvalidArgument => {
                    (0..rows.count).try_for_each(|index| row(index).issue(driver, stream))
                }
                result => result,
            }
        }
    }

    /// Describes the copy for a graph's node, which takes only copies in three dimensions.
    pub(crate) fn node(self) -> Copy3d {
        let side = |on_host, address| {
            let Side2d { memory, host, device, pitch, .. } = side(on_host, address, self.size);
            Side3d { memory, host, device, pitch, height: 1, ..Side3d::default() }
        };
        let from = side(self.direction == Direction::Upload, self.from);
        let to = side(self.direction == Direction::Download, self.to);
        Copy3d { from, to, extent: [self.size, 1, 1] }
    }
}

/// Describes the source or the destination of a copy.
fn side(on_host: bool, address: Address, pitch: usize) -> Side2d {
    match on_host {
        true => Side2d { memory: sys::MEMORY_HOST, host: address, pitch, ..<_>::default() },
        false => Side2d { memory: sys::MEMORY_DEVICE, device: address, pitch, ..<_>::default() },
    }
}
