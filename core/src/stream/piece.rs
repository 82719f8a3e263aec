//! One run of bytes to copy between the host and the device.

use crate::hal::{Address, Direction};

/// Bytes to move between the host and the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// The address of the first byte on the host.
    pub host: *mut u8,
    /// The address of the first byte on the device.
    pub device: Address,
    /// The number of bytes.
    pub size: usize,
    /// This piece may share one copy with the piece before it in the list, if they are near each
    /// other.
    ///
    /// Such a copy also covers the device bytes between the two pieces. So set this only if those
    /// bytes are in the same allocation, and a download may read them or an upload may overwrite
    /// them.
    pub joined: bool,
    /// A hint on an upload that a download will later overwrite these host bytes.
    ///
    /// A page that was never touched would otherwise fault twice: once when the upload reads it,
    /// and again when the download writes it.
    pub comes_back: bool,
}

// SAFETY: a piece only names memory; the unsafe methods that take one say who may touch it.
unsafe impl Send for Piece {}
// SAFETY: a shared piece gives out only addresses, and never dereferences them.
unsafe impl Sync for Piece {}

impl Piece {
    /// A piece that is not joined to the one before it.
    pub fn new(host: *mut u8, device: Address, size: usize) -> Self {
        Self { host, device, size, joined: false, comes_back: false }
    }

    /// If a download will write this part of the host memory, asks for its pages now. One system
    /// call is cheaper than a fault on each page.
    pub(super) fn prefault(&self, direction: Direction, offset: usize, size: usize) {
        if direction == Direction::Download || self.comes_back {
            crate::platform::current().prepare_for_writing(self.host.wrapping_add(offset), size);
        }
    }

    /// The `size` bytes of this piece that begin at `offset`.
    pub(super) fn part(&self, offset: usize, size: usize) -> Self {
        Self::new(self.host.wrapping_add(offset), self.device + offset as u64, size)
    }
}

/// Copies downloaded bytes to their place on the host.
///
/// A program may map constant data both ways, and that data may be in read-only memory. So a small
/// copy is left out if it would change nothing.
///
/// # Safety
/// As [`ptr::copy`](core::ptr::copy), but `to` need only be readable if it has the same bytes.
#[doc(hidden)]
#[inline]
pub unsafe fn write_back(to: *mut u8, from: *const u8, size: usize) {
    // SAFETY: the caller keeps both ranges readable, and `to` writable if its bytes differ. The
    // slices are gone before the copy begins.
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
