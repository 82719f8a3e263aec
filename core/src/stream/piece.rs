//! The bytes of a copy between the host and the device, and the host's own part in moving them.

use core::ptr;

use super::rect::step;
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
    /// The device must not be given the host memory itself, even if that is pinned or could be.
    ///
    /// After a fault, a device may finish a copy at any later time. A staged copy can then only
    /// write to a staging buffer, which is never reused.
    pub(crate) must_stage: bool,
}

// SAFETY: a piece only names memory; the unsafe methods that take one say who may touch it.
unsafe impl Send for Piece {}
// SAFETY: a shared piece gives out only addresses, and never dereferences them.
unsafe impl Sync for Piece {}

impl Piece {
    /// A piece that is not joined to the one before it.
    pub fn new(host: *mut u8, device: Address, size: usize) -> Self {
        Self { host, device, size, joined: false, comes_back: false, must_stage: false }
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

/// Turns a copy's host side and device side into its destination and source, or the other way round.
/// For a copy within the device, the source counts as the host side.
pub(super) fn orient<T>(direction: Direction, first: T, second: T) -> (T, T) {
    if direction == Direction::Download { (first, second) } else { (second, first) }
}

/// Rows of host memory that pass through a staging buffer, in which they are packed together.
#[derive(Clone, Copy)]
pub(super) struct HostRows {
    /// Where the first row is in the staging buffer.
    pub(super) offset: u64,
    pub(super) host: Address,
    /// The bytes in a row.
    pub(super) size: usize,
    pub(super) count: usize,
    /// Bytes from one row's start to the next on the host.
    pub(super) pitch: usize,
}

impl HostRows {
    /// Whether some host bytes of `piece` lie between the first row's start and the last row's end.
    pub(super) fn overlaps(&self, piece: &Piece) -> bool {
        let start = piece.host as Address;
        let end = step(self.host, self.count - 1, self.pitch) + self.size as u64;
        self.host < start + piece.size as u64 && start < end
    }

    /// Each row's address on the host, and in `buffer`.
    fn addresses(self, buffer: Address) -> impl Iterator<Item = (*mut u8, *mut u8)> {
        let Self { offset, host, size, count, pitch } = self;
        (0..count)
            .map(move |row| (step(host, row, pitch) as _, step(buffer + offset, row, size) as _))
    }

    /// Packs the rows into `buffer`.
    ///
    /// # Safety
    /// The rows are readable, and the buffer has room for them.
    pub(super) unsafe fn copy_into(self, buffer: Address) {
        for (host, staged) in self.addresses(buffer) {
            // SAFETY: the caller's promise.
            unsafe { copy_for_device(staged, host, self.size) };
        }
    }

    /// Unpacks the rows from `buffer`.
    ///
    /// # Safety
    /// The rows are writable, and the buffer holds them.
    pub(super) unsafe fn copy_out_of(self, buffer: Address) {
        for (host, staged) in self.addresses(buffer) {
            // SAFETY: the caller keeps the rows valid on both sides. Rows with no gap between them
            // are one range.
            unsafe {
                if self.count == 1 || self.pitch == self.size {
                    return write_back(host, staged, self.size * self.count);
                }
                ptr::copy_nonoverlapping(staged, host, self.size);
            }
        }
    }
}

/// Copies bytes that the device is about to read.
///
/// A device reads memory about twice as fast as it reads a core's cache. So a large copy uses stores
/// that bypass the cache, where the processor has them.
///
/// # Safety
/// As [`ptr::copy_nonoverlapping`].
#[inline]
unsafe fn copy_for_device(to: *mut u8, from: *const u8, size: usize) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2", not(miri)))]
    if size >= 128 << 10 && to.addr().is_multiple_of(16) {
        use core::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        let whole = size / 64 * 64;
        // SAFETY: every access lies within the caller's ranges, and the stores are aligned. The
        // fence orders them before whatever tells the device to read.
        return unsafe {
            for line in (0..whole).step_by(64) {
                for at in [line, line + 16, line + 32, line + 48] {
                    _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
                }
            }
            _mm_sfence();
            ptr::copy_nonoverlapping(from.add(whole), to.add(whole), size - whole);
        };
    }
    // SAFETY: the caller's promise.
    unsafe { ptr::copy_nonoverlapping(from, to, size) };
}

/// Copies downloaded bytes to their place on the host.
///
/// A program may map constant data both ways, and that data may be in read-only memory. So a small
/// copy is left out if it would change nothing.
///
/// # Safety
/// As [`ptr::copy`], but `to` need only be readable if it has the same bytes.
#[doc(hidden)]
#[inline]
pub unsafe fn write_back(to: *mut u8, from: *const u8, size: usize) {
    // SAFETY: the caller keeps both ranges readable, and `to` writable if its bytes differ. The
    // slices are gone before the copy begins.
    unsafe {
        let bytes = |start: *const u8| core::slice::from_raw_parts(start, size);
        if size > COMPARED_UP_TO || bytes(to) != bytes(from) {
            ptr::copy(from, to, size);
        }
    }
}

/// The largest copy that [`write_back`] may leave out.
#[doc(hidden)]
pub const COMPARED_UP_TO: usize = 32 << 10;
