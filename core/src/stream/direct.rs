//! The stream of a device whose memory the host can address: everything happens at once.

use alloc::sync::Arc;
use core::ptr;

use super::transfer::share_out;
use super::{Piece, Rect, Stream};
use crate::hal::{Address, Command, Device, Direction, Launch, Queue};
use crate::{Event, Result, Settings};

#[derive(Clone)]
pub(crate) struct DirectStream {
    queue: Arc<dyn Queue>,
    copy_threads: usize,
}

impl DirectStream {
    pub(crate) fn new(device: &Arc<dyn Device>, settings: &Settings) -> Result<Self> {
        let copy_threads = settings.copy_threads as usize;
        Ok(Self { queue: device.create_queue()?.into(), copy_threads })
    }

    /// # Safety
    /// Both ranges are valid, and they are the same or apart.
    #[inline]
    unsafe fn move_bytes(&self, to: Address, from: Address, size: usize) -> Result<()> {
        let part = |offset: usize, size: usize| {
            let (to, from) = (to as usize + offset, from as usize + offset);
            // SAFETY: a part of the ranges that the caller vouches for.
            unsafe { ptr::copy(from as *const u8, to as *mut u8, size) };
        };
        if size < 2 * super::transfer::BYTES_PER_THREAD {
            if size > 0 {
                part(0, size);
            }
            return Ok(());
        }
        share_out(size, self.copy_threads, &|chunks| {
            chunks.for_each(|(offset, size)| part(offset, size));
            Ok(())
        })
    }
}

impl Stream for DirectStream {
    unsafe fn upload(&mut self, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the caller's promise.
        pieces.iter().try_for_each(|p| unsafe { self.move_bytes(p.device, p.host as u64, p.size) })
    }

    unsafe fn download(&mut self, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the caller's promise.
        pieces.iter().try_for_each(|p| unsafe { self.move_bytes(p.host as u64, p.device, p.size) })
    }

    unsafe fn copy_rect(&mut self, _: Direction, rect: &Rect) -> Result<()> {
        // SAFETY: the caller's promise.
        rect.for_each_row(|to, from| unsafe { self.move_bytes(to, from, rect.row_size()) })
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
        // SAFETY: the caller's promise.
        unsafe { self.queue.submit(&Command::CopyFromPeer { to, peer, from, size }, &[], None) }
    }

    unsafe fn fill(&mut self, to: Address, value: u8, size: usize) -> Result<()> {
        if size > 0 {
            // SAFETY: the caller's promise.
            unsafe { ptr::write_bytes(to as *mut u8, value, size) };
        }
        Ok(())
    }

    unsafe fn launch(&mut self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.submit(&Command::Launch(launch), &[], None) }
    }

    fn record(&mut self) -> Result<Event> {
        Ok(Event::default())
    }

    fn wait_for(&mut self, event: &Event) -> Result<()> {
        event.wait()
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
