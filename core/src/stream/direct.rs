//! The stream of a device whose memory the host can address. Each operation has finished when its
//! call returns.

use alloc::sync::Arc;
use core::ptr;

use super::Stream;
use super::event::Event;
use super::piece::{Piece, orient, write_back};
use super::rect::Rect;
use super::split::{Division, copy_in_parallel};
use super::timing::{Measurements, TimeRequest};
use crate::hal::{Address, Command, Device, Direction, Launch, Queue};
use crate::{Result, Settings};

/// The size from which a copy is shared among threads.
const PARALLEL_FROM: usize = 2 << 20;

#[derive(Clone)]
pub(crate) struct DirectStream {
    queue: Arc<dyn Queue>,
    copy_threads: usize,
    measurements: Measurements,
}

impl DirectStream {
    pub(crate) fn new(device: &Arc<dyn Device>, settings: &Settings) -> Result<Self> {
        let copy_threads = settings.copy_threads as usize;
        let queue = device.create_queue()?.into();
        Ok(Self { queue, copy_threads, measurements: Measurements::default() })
    }

    /// Copies a piece, on several threads if it is large. For a copy within the device,
    /// `piece.host` is the source.
    ///
    /// # Safety
    /// Both ranges are valid, and they are identical or do not overlap.
    #[inline]
    unsafe fn transfer(&self, direction: Direction, piece: &Piece) -> Result<()> {
        let part = |offset: usize, size: usize| {
            let Piece { host, device, .. } = piece.part(offset, size);
            // SAFETY: the part lies within the piece, both sides of which the caller keeps valid.
            unsafe {
                match direction {
                    Direction::Download => write_back(host, device as *const u8, size),
                    _ => ptr::copy(host, device as *mut u8, size),
                }
            }
        };
        if piece.size < PARALLEL_FROM {
            if piece.size > 0 {
                part(0, piece.size);
            }
            return Ok(());
        }
        let division = Division::new(piece.size, self.copy_threads, usize::MAX);
        copy_in_parallel(piece.size, division, &|chunks| {
            for (offset, size) in chunks {
                piece.prefault(direction, offset, size);
                part(offset, size);
            }
            Ok(())
        })
    }
}

impl Stream for DirectStream {
    unsafe fn upload(&mut self, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the caller keeps each piece readable on the host and writable on the device.
        pieces.iter().try_for_each(|piece| unsafe { self.transfer(Direction::Upload, piece) })
    }

    unsafe fn download(&mut self, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the caller keeps each piece readable on the device and writable on the host.
        pieces.iter().try_for_each(|piece| unsafe { self.transfer(Direction::Download, piece) })
    }

    unsafe fn copy_rect(&mut self, direction: Direction, rect: &Rect) -> Result<()> {
        rect.for_each_row(|to, from| {
            let (host, device) = orient(direction, to, from);
            // SAFETY: the caller keeps every row valid on both sides, which do not overlap.
            unsafe { self.transfer(direction, &Piece::new(host as _, device, rect.row_size())) }
        })
    }

    unsafe fn copy_from_peer(
        &mut self,
        to: Address,
        peer: &dyn Device,
        from: Address,
        size: usize,
    ) -> Result<()> {
        if size == 0 {
            return Ok(());
        }
        // SAFETY: the caller keeps both ranges valid, and the size is not zero.
        unsafe { self.queue.submit(&Command::CopyFromPeer { to, peer, from, size }, &[], None) }
    }

    unsafe fn fill(&mut self, to: Address, value: u8, size: usize) -> Result<()> {
        if size > 0 {
            // SAFETY: the caller keeps the range writable, and the host can address this device's
            // memory.
            unsafe { ptr::write_bytes(to as *mut u8, value, size) };
        }
        Ok(())
    }

    unsafe fn launch(&mut self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the kernel and its arguments, and no signal is involved.
        unsafe { self.queue.submit(&Command::Launch(launch), &[], None) }
    }

    fn record(&mut self) -> Result<Event> {
        Ok(Event::default())
    }

    fn wait_for(&mut self, event: &Event) -> Result<()> {
        event.wait()
    }

    fn start_timing(&mut self, request: TimeRequest) {
        self.measurements.start(request);
    }

    fn stop_timing(&mut self) {
        self.measurements.stop_finished();
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }
}
