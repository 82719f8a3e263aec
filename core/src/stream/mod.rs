//! Ordered lists of operations.

mod commands;
mod direct;
pub(crate) mod event;
mod piece;
mod queues;
mod rect;
mod resources;
mod signals;
mod split;
mod staged;

pub(crate) use direct::DirectStream;
use event::Event;
pub use piece::{COMPARED_UP_TO, Piece, write_back};
pub use rect::Rect;
pub(crate) use staged::StreamPool;

use crate::Result;
use crate::hal::{Address, Device, Direction, Launch};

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

    /// Makes later operations wait for `event`. If the event is another context's, this call waits
    /// for it on the host, so its stream must have been flushed.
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
