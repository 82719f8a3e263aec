//! Streams: ordered lists of copies and launches.
//!
//! There are two kinds. A device whose memory the host can address gets a `DirectStream`, which
//! does everything at once. Any other gets a `StagedStream`, which passes host data through pinned
//! buffers and turns each operation into commands for the back end's queue. Its `CommandList`
//! remembers the unfinished commands, and what to do when each finishes.

mod commands;
mod direct;
pub(crate) mod event;
mod piece;
mod queues;
mod rect;
mod resources;
mod scatter;
mod signals;
mod split;
mod staged;
mod staging;
mod timing;

pub(crate) use direct::DirectStream;
use event::Event;
pub use piece::{COMPARED_UP_TO, Piece, write_back};
pub use rect::Rect;
pub(crate) use staged::StreamPool;
pub use timing::{TimeReceiver, TimeRequest, Timing};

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
/// [`synchronize`](Self::synchronize) has returned, or the stream is dropped. Until then, the
/// memory and kernels that the operation names must stay alive, and the caller must not touch its
/// host memory. Host memory need not be pinned. Sizes may be zero.
///
/// After a [`DeviceFault`](crate::ErrorKind::DeviceFault), some devices cannot tell whether a copy
/// has stopped. A large download may then still write to its host memory, so that memory must not
/// be reused. The [`typed`](crate::typed) layer has no such rule.
///
/// Only this crate implements the trait. A back end implements [`Queue`](crate::hal::Queue).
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

    /// Copies a strided block, in any direction. The block holds a host pointer as an [`Address`].
    ///
    /// # Safety
    /// Every row is valid on both sides until finished, and the two sides do not overlap.
    unsafe fn copy_rect(&mut self, direction: Direction, rect: &Rect) -> Result<()>;

    /// Copies within the device.
    ///
    /// # Safety
    /// Both ranges are valid until finished, and do not overlap.
    unsafe fn copy(&mut self, to: Address, from: Address, size: usize) -> Result<()> {
        // SAFETY: the block's one row is the pair of ranges that the caller keeps valid.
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
    /// The kernel is this device's, is sound with these arguments, and stays loaded until finished.
    unsafe fn launch(&mut self, launch: &Launch<'_>) -> Result<()>;

    /// Returns an event that completes when all operations so far have finished. It may not
    /// complete until the stream has been [flushed](Self::flush).
    fn record(&mut self) -> Result<Event>;

    /// Makes later operations wait for `event`. If the event is another context's, this call waits
    /// for it on the host, so its stream must have been flushed.
    fn wait_for(&mut self, event: &Event) -> Result<()>;

    /// Starts to time the operations that are added until [`stop_timing`](Self::stop_timing), or
    /// adds a request for those that are being timed already. Nothing waits for them: the request
    /// is answered when the stream sees that they have finished, and never if they fail.
    fn start_timing(&mut self, request: TimeRequest);

    /// Ends what [`start_timing`](Self::start_timing) began, if anything.
    fn stop_timing(&mut self);

    /// Starts any operations that the back end has held back to batch them. Polling and
    /// synchronizing do this too.
    fn flush(&mut self) -> Result<()>;

    /// Whether all operations have finished.
    fn poll(&mut self) -> Result<bool>;

    /// Waits until all operations have finished. It polls at first, and then sleeps.
    fn synchronize(&mut self) -> Result<()>;

    /// The vendor's handle of the stream's queue, or zero if there is none.
    ///
    /// From now on the stream assumes that the program adds its own work to that queue, and
    /// [`synchronize`](Self::synchronize) waits for that work too.
    fn native(&mut self) -> usize {
        0
    }
}
