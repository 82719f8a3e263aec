//! One run of bytes to copy between the host and the device.

use crate::hal::{Address, Direction};

/// Bytes to move between the host and the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// Where they are on the host.
    pub host: *mut u8,
    /// Where they are on the device.
    pub device: Address,
    /// How many.
    pub size: usize,
    /// The device bytes between the piece before and this one are in the same allocation and
    /// spare: a download may read them and an upload may overwrite them. Near pieces that are
    /// joined so travel as one copy.
    pub joined: bool,
    /// A hint for an upload: a download will overwrite these host bytes. Pages that were never
    /// touched are then made once, and not first read as shared zeros and later replaced.
    pub comes_back: bool,
}

// SAFETY: a piece only names memory; the unsafe methods that take one say who may touch it.
unsafe impl Send for Piece {}
// SAFETY: as above.
unsafe impl Sync for Piece {}

impl Piece {
    /// A piece that stands alone.
    pub fn new(host: *mut u8, device: Address, size: usize) -> Self {
        Self { host, device, size, joined: false, comes_back: false }
    }

    /// Readies part of a large piece's host memory for the copy that will write it, if one will.
    pub(super) fn prefault(&self, direction: Direction, offset: usize, size: usize) {
        if direction == Direction::Download || self.comes_back {
            crate::platform::current().prepare_for_writing(self.host.wrapping_add(offset), size);
        }
    }

    /// `size` bytes of it, from `offset`.
    pub(super) fn part(&self, offset: usize, size: usize) -> Self {
        Self::new(self.host.wrapping_add(offset), self.device + offset as u64, size)
    }
}

/// Copies downloaded bytes to their place on the host. A small copy that would change nothing is
/// left out, so constant data survives a round trip even where it has become read-only.
///
/// # Safety
/// As [`ptr::copy`](core::ptr::copy), but `to` need only be readable if it has the same bytes.
#[doc(hidden)]
#[inline]
pub unsafe fn write_back(to: *mut u8, from: *const u8, size: usize) {
    // SAFETY: the caller's promise. The slices are gone before the copy begins.
    unsafe {
        let bytes = |start: *const u8| core::slice::from_raw_parts(start, size);
        if size > COMPARED_UP_TO || bytes(to) != bytes(from) {
            core::ptr::copy(from, to, size);
        }
    }
}

/// The largest copy that [`write_back`] may leave out.
#[doc(hidden)]
pub const COMPARED_UP_TO: usize = 32 << 10;
