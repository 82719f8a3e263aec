//! The stream of a device that has memory of its own.
//!
//! Such a device copies only to and from pinned host memory. So other host data is *staged*: the
//! host copies it into a pinned buffer before an upload, or out of one after a download.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::ManuallyDrop;
use core::ptr;

use super::Stream;
use super::commands::{CommandList, StagedDownload};
use super::event::Event;
use super::piece::Piece;
use super::rect::{Rect, step};
use super::resources::StreamResources;
use super::split::{LARGEST_CHUNK, copy_in_parallel, leading_run};
use crate::hal::{Address, Command, Device, Direction, Launch, Rows};
use crate::sync::Mutex;
use crate::{Result, Settings};

/// The most idle streams that are kept, unless the settings ask for more at the start.
const IDLE_STREAMS: usize = 32;
/// The size from which a copy of pinned memory skips staging. For a smaller one, staging is cheaper
/// than asking the driver whether the memory is pinned, and lets it share a copy with its
/// neighbours.
const DIRECT_FROM: usize = 32 << 10;

/// Makes the streams of one device, and keeps the idle ones, since a new one may need a queue and
/// pinned memory from the driver.
pub(crate) struct StreamPool {
    idle: Mutex<Vec<CommandList>>,
    most_idle: usize,
    resources: StreamResources,
}

impl StreamPool {
    pub(crate) fn new(device: &Arc<dyn Device>, settings: &Settings) -> Result<Self> {
        let count = settings.initial_streams as usize;
        let resources = StreamResources::new(device, settings)?;
        let idle = (0..count).map(|_| CommandList::new(&resources)).collect::<Result<_>>()?;
        Ok(Self { idle: Mutex::new(idle), most_idle: IDLE_STREAMS.max(count), resources })
    }

    /// Takes an idle stream, or makes one.
    pub(crate) fn stream(self: &Arc<Self>) -> Result<StagedStream> {
        let idle = self.idle.lock().pop();
        let commands = idle.map_or_else(|| CommandList::new(&self.resources), Ok)?;
        Ok(StagedStream { pool: Arc::clone(self), commands: ManuallyDrop::new(commands) })
    }

    /// Takes back the command list of a stream that has no unfinished work.
    fn return_to_pool(&self, commands: CommandList) {
        let mut idle = self.idle.lock();
        if idle.len() < self.most_idle {
            return idle.push(commands);
        }
        drop(idle);
        commands.destroy(&self.resources);
    }
}

impl Drop for StreamPool {
    fn drop(&mut self) {
        self.idle.get_mut().drain(..).for_each(|commands| commands.destroy(&self.resources));
    }
}

/// A command list on loan from its pool.
pub(crate) struct StagedStream {
    pool: Arc<StreamPool>,
    commands: ManuallyDrop<CommandList>,
}

/// The command that copies between `host` and `device` in `direction`.
fn copy(direction: Direction, host: Address, device: Address, size: usize) -> Command<'static> {
    let (to, from) = if direction == Direction::Upload { (device, host) } else { (host, device) };
    Command::Copy { direction, to, from, size }
}

/// Each unsafe method here has the contract of the [`Stream`] method that it serves: the memory
/// that it is given stays valid until the stream has finished.
impl StagedStream {
    /// Submits a command that needs no staging buffer.
    unsafe fn submit(&mut self, command: &Command<'_>) -> Result<()> {
        // SAFETY: the caller keeps the command's memory and kernel valid until the stream has
        // finished.
        unsafe { self.commands.submit(&self.pool.resources, command, None, false) }
    }

    /// Before an upload, waits for any unfinished download. Staging reads host memory at once, and
    /// would otherwise miss what that download has yet to write there.
    fn finish_downloads_before(&mut self, direction: Direction) -> Result<()> {
        if direction == Direction::Upload && self.commands.downloading {
            self.commands.synchronize(&self.pool.resources)?;
        }
        Ok(())
    }

    /// Uploads or downloads `pieces`.
    ///
    /// CUDA has one address space, so under LLVM's runtime a program may pass device memory as the
    /// host side of a copy. The host cannot touch such memory, so those pieces become copies within
    /// the device.
    unsafe fn transfer(&mut self, direction: Direction, mut pieces: &[Piece]) -> Result<()> {
        // Asking the back end about an address is slow. Device memory comes in whole pages of 2
        // MiB, so remember the last two pages that turned out to be the host's.
        let mut host_pages = [usize::MAX; 2];
        let mut is_on_device = |device: &dyn Device, piece: &Piece| {
            let page = piece.host as usize >> 21;
            if piece.size == 0 || host_pages.contains(&page) {
                return false;
            }
            let found = device.is_device_memory(piece.host as Address);
            if !found {
                host_pages = [page, host_pages[0]];
            }
            found
        };
        while let Some(index) =
            pieces.iter().position(|it| is_on_device(&*self.pool.resources.device, it))
        {
            let Piece { host, device, size, .. } = pieces[index];
            let [to, from] = match direction {
                Direction::Upload => [device, host as Address],
                _ => [host as Address, device],
            };
            // SAFETY: these are the caller's pieces, and both sides of the last are device memory.
            unsafe {
                self.transfer_with_host(direction, &pieces[..index])?;
                self.submit(&Command::Copy { direction: Direction::Within, to, from, size })?;
            }
            pieces = &pieces[index + 1..];
        }
        // SAFETY: these are the rest of the caller's pieces.
        unsafe { self.transfer_with_host(direction, pieces) }
    }

    /// Moves pieces whose host side really is host memory. Each goes directly if it is large and
    /// pinned, synchronously if it is too large to stage at once, and otherwise through a staging
    /// buffer.
    unsafe fn transfer_with_host(
        &mut self,
        direction: Direction,
        mut pieces: &[Piece],
    ) -> Result<()> {
        self.finish_downloads_before(direction)?;
        let largest = self
            .pool
            .resources
            .device
            .info()
            .synchronous_copy_bytes
            .saturating_sub(1)
            .min(LARGEST_CHUNK);
        while let Some(first) = pieces.first() {
            let pinned = (first.size >= DIRECT_FROM || first.size > largest)
                .then(|| self.pool.resources.device.pinned_address(first.host, first.size))
                .flatten();
            let mut taken = 1;
            // SAFETY: the caller keeps the pieces valid, and `pinned` is the device's address for
            // the first piece's host memory.
            unsafe {
                if first.size == 0 {
                } else if let Some(host) = pinned {
                    // An earlier staged download reaches the host only when it is retired. It must
                    // not then overwrite the bytes of this one.
                    if self.commands.downloading
                        && self.commands.has_pending_download(first.host as Address, first.size)
                    {
                        self.commands.synchronize(&self.pool.resources)?;
                    }
                    self.submit(&copy(direction, host, first.device, first.size))?;
                } else if first.size > largest {
                    self.transfer_large(direction, first)?;
                } else {
                    taken = self.stage_front(direction, pieces, largest)?;
                }
            }
            self.commands.downloading |= direction == Direction::Download;
            pieces = &pieces[taken..];
        }
        Ok(())
    }

    /// Stages as many pieces from the front as fit in one copy of `limit` bytes. Returns how many
    /// it took.
    unsafe fn stage_front(
        &mut self,
        direction: Direction,
        pieces: &[Piece],
        limit: usize,
    ) -> Result<usize> {
        let (count, span) = leading_run(pieces, limit);
        // SAFETY: each run is made of the caller's pieces, or of parts of the first.
        unsafe {
            if self.stage_run(direction, &pieces[..count], span)? {
                return Ok(count);
            }
            // The staging pool is used up, so go in steps that fit in the stream's arena.
            let (count, span) = leading_run(pieces, CommandList::ALWAYS_STAGED);
            if span <= CommandList::ALWAYS_STAGED {
                self.stage_run(direction, &pieces[..count], span)?;
                return Ok(count);
            }
            for offset in (0..span).step_by(CommandList::ALWAYS_STAGED) {
                let size = CommandList::ALWAYS_STAGED.min(span - offset);
                self.stage_run(direction, &[pieces[0].part(offset, size)], size)?;
            }
        }
        Ok(1)
    }

    /// Moves `run`, whose pieces lie within `span` device bytes, as one staged copy. Returns false
    /// if no buffer of that size can be had now.
    unsafe fn stage_run(
        &mut self,
        direction: Direction,
        run: &[Piece],
        span: usize,
    ) -> Result<bool> {
        let resources = &self.pool.resources;
        let start = run[0].device;
        self.commands.with_staging(resources, span, |commands, buffer, needs_signal| {
            let staged = |piece: &Piece| buffer + (piece.device - start);
            let command = copy(direction, buffer, start, span);
            // SAFETY: each piece lies within the buffer, and the caller keeps both its sides valid.
            unsafe {
                if direction == Direction::Upload {
                    for piece in run.iter().filter(|piece| piece.size > 0) {
                        ptr::copy_nonoverlapping(piece.host, staged(piece) as *mut u8, piece.size);
                    }
                    return commands.submit(resources, &command, None, needs_signal);
                }
                commands.submit(resources, &command, None, needs_signal)?;
                for piece in run.iter().filter(|piece| piece.size > 0) {
                    let staged = staged(piece);
                    let host = piece.host as Address;
                    let size = piece.size;
                    commands.defer_copy_to_host(StagedDownload {
                        staged,
                        host,
                        size,
                        rows: 1,
                        host_pitch: 0,
                    });
                }
            }
            Ok(())
        })
    }

    /// Moves one large piece, and waits for it.
    ///
    /// The back end may prefer to pin the piece for the copy's duration. Otherwise several threads
    /// stage it in chunks, each on a stream of its own.
    unsafe fn transfer_large(&mut self, direction: Direction, piece: &Piece) -> Result<()> {
        let Self { pool, commands } = self;
        let resources = &pool.resources;
        commands.synchronize(resources)?;
        let mut in_place = |host| {
            let command = copy(direction, host, piece.device, piece.size);
            // SAFETY: the caller keeps the piece valid, and `host` is its pinned address.
            unsafe { commands.submit(resources, &command, None, false) }?;
            commands.synchronize(resources)
        };
        // SAFETY: the caller keeps the piece allocated, and `in_place` waits for its copy.
        let moved = unsafe { resources.device.while_pinned(piece.host, piece.size, &mut in_place) };
        if let Some(moved) = moved {
            return moved;
        }
        copy_in_parallel(piece.size, resources.copy_threads, &|chunks| {
            let mut chunks = chunks.peekable();
            if chunks.peek().is_none() {
                return Ok(());
            }
            let mut stream = pool.stream()?;
            for (offset, size) in chunks {
                piece.prefault(direction, offset, size);
                // SAFETY: the chunk is part of the caller's piece, and is waited for below.
                unsafe {
                    stream.stage_front(direction, &[piece.part(offset, size)], LARGEST_CHUNK)
                }?;
                stream.flush()?;
            }
            stream.synchronize()
        })
    }

    /// Moves `count` rows of `size` bytes as one pitched copy. The rows are packed together in the
    /// staging buffer. Returns false if no buffer of that size can be had now.
    unsafe fn stage_rows(
        &mut self,
        direction: Direction,
        [host, device]: [Address; 2],
        [host_pitch, device_pitch]: [usize; 2],
        size: usize,
        count: usize,
    ) -> Result<bool> {
        let resources = &self.pool.resources;
        self.commands.with_staging(resources, size * count, |commands, staged, needs_signal| {
            // SAFETY: the buffer holds `count` rows, and the caller keeps the rows valid on both
            // sides.
            unsafe {
                if direction == Direction::Upload {
                    for row in 0..count {
                        let to = step(staged, row, size);
                        let from = step(host, row, host_pitch);
                        ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, size);
                    }
                    let rows = Rows { count, to_pitch: device_pitch, from_pitch: size };
                    let command =
                        Command::CopyRows { direction, to: device, from: staged, size, rows };
                    return commands.submit(resources, &command, None, needs_signal);
                }
                let rows = Rows { count, to_pitch: size, from_pitch: device_pitch };
                let command = Command::CopyRows { direction, to: staged, from: device, size, rows };
                commands.submit(resources, &command, None, needs_signal)?;
                let (size, rows) =
                    if host_pitch == size { (size * count, 1) } else { (size, count) };
                commands.defer_copy_to_host(StagedDownload {
                    staged,
                    host,
                    size,
                    rows,
                    host_pitch,
                });
                commands.downloading = true;
            }
            Ok(())
        })
    }

    /// Moves `count` rows of `size` bytes between the host and the device. It uses pitched copies
    /// if the device has them, and otherwise makes a piece of each row.
    unsafe fn transfer_plane(
        &mut self,
        direction: Direction,
        [host, device]: [Address; 2],
        pitches @ [host_pitch, device_pitch]: [usize; 2],
        size: usize,
        count: usize,
    ) -> Result<()> {
        let row = |index| [step(host, index, host_pitch), step(device, index, device_pitch)];
        let mut done = 0;
        let pitched = (size..=self.pool.resources.device.info().max_pitch).contains(&device_pitch);
        if pitched && count > 1 && size <= CommandList::ALWAYS_STAGED {
            let mut limit = LARGEST_CHUNK;
            while done < count {
                let rows = (limit / size).min(count - done);
                // SAFETY: these are some of the rows that the caller keeps valid.
                if unsafe { self.stage_rows(direction, row(done), pitches, size, rows) }? {
                    done += rows;
                } else {
                    limit = CommandList::ALWAYS_STAGED;
                }
            }
            return Ok(());
        }
        // The gaps between the device's rows hold other data of the same allocation. A download may
        // read them, but an upload must not overwrite them.
        let joined = direction == Direction::Download || device_pitch == size;
        let piece =
            |[host, device]: [Address; 2]| Piece { joined, ..Piece::new(host as _, device, size) };
        if count == 1 {
            // SAFETY: the piece is the caller's one row.
            return unsafe { self.transfer_with_host(direction, &[piece(row(0))]) };
        }
        let pieces: Vec<Piece> = (0..count).map(row).map(piece).collect();
        // SAFETY: each piece is one of the caller's rows.
        unsafe { self.transfer_with_host(direction, &pieces) }
    }

    /// Copies rows within the device, as one pitched copy if the device can.
    unsafe fn copy_plane(
        &mut self,
        to: Address,
        from: Address,
        size: usize,
        rows: Rows,
    ) -> Result<()> {
        let direction = Direction::Within;
        let pitches = size..=self.pool.resources.device.info().max_pitch;
        if rows.count > 1 && pitches.contains(&rows.to_pitch) && pitches.contains(&rows.from_pitch)
        {
            // SAFETY: the caller keeps the rows valid, and both pitches are within the device's
            // limit.
            return unsafe { self.submit(&Command::CopyRows { direction, to, from, size, rows }) };
        }
        (0..rows.count).try_for_each(|row| {
            let to = step(to, row, rows.to_pitch);
            let from = step(from, row, rows.from_pitch);
            // SAFETY: this is one of the rows that the caller keeps valid.
            unsafe { self.submit(&Command::Copy { direction, to, from, size }) }
        })
    }
}

impl Stream for StagedStream {
    unsafe fn upload(&mut self, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Direction::Upload, pieces) }
    }

    unsafe fn download(&mut self, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Direction::Download, pieces) }
    }

    unsafe fn copy_rect(&mut self, direction: Direction, rect: &Rect) -> Result<()> {
        self.finish_downloads_before(direction)?;
        let size = rect.row_size();
        let (to, from) = rect.start();
        let host = if direction == Direction::Upload { from } else { to };
        // As in `transfer`, the program may have passed device memory as the host side.
        let is_within =
            direction == Direction::Within || self.pool.resources.device.is_device_memory(host);
        let direction = if is_within { Direction::Within } else { direction };
        // SAFETY: each plane is part of the block that the caller keeps valid.
        rect.for_each_plane(|to, from, rows @ Rows { count, to_pitch, from_pitch }| unsafe {
            match direction {
                Direction::Within => self.copy_plane(to, from, size, rows),
                Direction::Upload => {
                    self.transfer_plane(direction, [from, to], [from_pitch, to_pitch], size, count)
                }
                Direction::Download => {
                    self.transfer_plane(direction, [to, from], [to_pitch, from_pitch], size, count)
                }
            }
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
        unsafe { self.submit(&Command::CopyFromPeer { to, peer, from, size }) }
    }

    unsafe fn fill(&mut self, to: Address, value: u8, size: usize) -> Result<()> {
        if size == 0 {
            return Ok(());
        }
        if self.pool.resources.device.info().fills {
            // SAFETY: the caller keeps the range writable, and the device takes this command.
            return unsafe { self.submit(&Command::Fill { to, value, size }) };
        }
        // The device cannot fill. Upload the first bytes, and double them by copies within the
        // device.
        let resources = &self.pool.resources;
        let mut filled = size.min(CommandList::ALWAYS_STAGED);
        self.commands.with_staging(resources, filled, |commands, buffer, needs_signal| {
            // SAFETY: the buffer has this size, and the caller keeps the device's bytes writable.
            unsafe {
                ptr::write_bytes(buffer as *mut u8, value, filled);
                commands.submit(
                    resources,
                    &copy(Direction::Upload, buffer, to, filled),
                    None,
                    needs_signal,
                )
            }
        })?;
        while filled < size {
            let more = filled.min(size - filled);
            // SAFETY: both are parts of the caller's range, and they do not overlap.
            unsafe { self.copy(to + filled as u64, to, more) }?;
            filled += more;
        }
        Ok(())
    }

    unsafe fn launch(&mut self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(&Command::Launch(launch)) }
    }

    fn record(&mut self) -> Result<Event> {
        Ok(Event::new(
            self.commands.last_signal(&self.pool.resources)?,
            &self.pool.resources.signals,
        ))
    }

    fn wait_for(&mut self, event: &Event) -> Result<()> {
        // A queue may only be given its own device's signals.
        if event.is_foreign_to(&self.pool.resources.signals) {
            return event.wait();
        }
        match event.signal() {
            // SAFETY: a marker touches no memory.
            Some(signal) if !signal.poll()? => unsafe {
                self.commands.submit(&self.pool.resources, &Command::Marker, Some(signal), false)
            },
            _ => Ok(()),
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.commands.flush()
    }

    fn poll(&mut self) -> Result<bool> {
        self.commands.poll(&self.pool.resources)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.commands.synchronize(&self.pool.resources)
    }

    fn native(&mut self) -> usize {
        self.commands.handle_given_out = true;
        self.commands.queue(&self.pool.resources).native()
    }
}

impl Drop for StagedStream {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut commands = unsafe { ManuallyDrop::take(&mut self.commands) };
        // A stream is not reused after a failure, or if the program may still use its queue.
        if commands.synchronize(&self.pool.resources).is_ok() && !commands.handle_given_out {
            self.pool.return_to_pool(commands);
        } else {
            commands.destroy(&self.pool.resources);
        }
    }
}
