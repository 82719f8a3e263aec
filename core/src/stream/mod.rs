//! Ordered lists of operations.

mod commands;
mod direct;
mod rect;
mod resources;
mod split;
mod staged;

pub(crate) use direct::DirectStream;
pub use rect::Rect;
pub(crate) use resources::StreamResources;

use crate::hal::{Address, Device, Direction, Launch};
use crate::{Event, Result};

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
    fn prefault(&self, direction: Direction, offset: usize, size: usize) {
        if direction == Direction::Download || self.comes_back {
            crate::platform::current().prepare_for_writing(self.host.wrapping_add(offset), size);
        }
    }

    /// `size` bytes of it, from `offset`.
    fn part(&self, offset: usize, size: usize) -> Self {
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

mod sealed {
    pub trait Sealed {}

    impl Sealed for super::DirectStream {}
    impl Sealed for super::staged::StagedStream {}
}

/// Operations that run one after another on a device, while the host goes on.
///
/// An operation is *unfinished* until [`poll`](Self::poll) has returned true,
/// [`synchronize`](Self::synchronize) has returned, or the stream is dropped. Until then the memory
/// and kernels that it names must stay alive, and the host must leave its host memory alone. Host
/// memory need not be pinned. Sizes may be zero.
///
/// Only this crate implements it. A back end implements [`Queue`](crate::hal::Queue).
pub trait Stream: Send + sealed::Sealed {
    /// Copies pieces to the device, in order.
    ///
    /// # Safety
    /// Each piece is readable on the host and writable on the device until finished.
    unsafe fn upload(&mut self, pieces: &[Piece]) -> Result<()>;

    /// Copies pieces to the host.
    ///
    /// # Safety
    /// Each piece is readable on the device and writable on the host until finished.
    unsafe fn download(&mut self, pieces: &[Piece]) -> Result<()>;

    /// Copies a strided block, in any direction. A host address is given as its number.
    ///
    /// # Safety
    /// Every row is valid on both sides until finished, and the two sides do not overlap.
    unsafe fn copy_rect(&mut self, direction: Direction, rect: &Rect) -> Result<()>;

    /// Copies within the device.
    ///
    /// # Safety
    /// Both ranges are valid until finished, and do not overlap.
    unsafe fn copy(&mut self, to: Address, from: Address, size: usize) -> Result<()> {
        // SAFETY: the caller's promise, for a block of one row.
        unsafe { self.copy_rect(Direction::Within, &Rect::new(to, from, size)) }
    }

    /// Copies from a device that this one [reaches](Device::reaches).
    ///
    /// # Safety
    /// Both ranges are valid until finished.
    unsafe fn copy_from_peer(
        &mut self,
        to: Address,
        peer: &dyn Device,
        from: Address,
        size: usize,
    ) -> Result<()>;

    /// Sets device bytes to `value`.
    ///
    /// # Safety
    /// The range is writable until finished.
    unsafe fn fill(&mut self, to: Address, value: u8, size: usize) -> Result<()>;

    /// Runs a kernel.
    ///
    /// # Safety
    /// The kernel is of this device, is sound with these arguments, and stays loaded until finished.
    unsafe fn launch(&mut self, launch: &Launch<'_>) -> Result<()>;

    /// An event that completes after everything so far, once the stream has been flushed.
    fn record(&mut self) -> Result<Event>;

    /// Makes later operations wait for an event of the same device.
    fn wait_for(&mut self, event: &Event) -> Result<()>;

    /// Makes sure that everything so far will run without another call. Polling and synchronizing
    /// do this too.
    fn flush(&mut self) -> Result<()>;

    /// Whether everything has finished.
    fn poll(&mut self) -> Result<bool>;

    /// Waits until everything has finished: polling at first, and then asleep.
    fn synchronize(&mut self) -> Result<()>;

    /// The vendor's handle of the queue beneath. From now on the stream assumes that others add
    /// work to that queue, and [`synchronize`](Self::synchronize) waits for that too.
    fn native(&mut self) -> usize {
        0
    }
}
