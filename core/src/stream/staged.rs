//! The stream of a device that has memory of its own.
//!
//! Such a device copies only to and from pinned host memory. So other host data is *staged*: the
//! host copies it into a pinned buffer before an upload, or out of one after a download.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::ManuallyDrop;
use core::ptr;

use super::Stream;
use super::commands::{ARENA_SIZE, CommandList};
use super::event::Event;
use super::piece::{HostRows, Piece, orient};
use super::rect::{Plane, Rect, step};
use super::resources::StreamResources;
use super::scatter::Scattered;
use super::split::{Division, LARGEST_CHUNK, copy_in_parallel, leading_run};
use super::staging;
use super::timing::TimeRequest;
use crate::hal::{Address, Command, Device, Direction, Launch, Rows};
use crate::sync::Mutex;
use crate::{Result, Settings, platform};

/// The most idle streams that are kept, unless the settings ask for more at the start.
const IDLE_STREAMS: usize = 32;
/// How many streams, and how many threads, are made ready for the first large copy.
const PREPARED_STREAMS: usize = 8;
/// The size from which a copy of pinned memory skips staging. For a smaller one, staging is cheaper
/// than asking the driver whether the memory is pinned, and lets it share a copy with its
/// neighbours.
const DIRECT_FROM: usize = 32 << 10;

/// Makes the streams of one device, and keeps the idle ones, since a new one may need a queue and
/// pinned memory from the driver.
pub(crate) struct StreamPool {
    idle: Mutex<Vec<CommandList>>,
    most_idle: usize,
    resources: Arc<StreamResources>,
}

impl StreamPool {
    pub(crate) fn new(device: &Arc<dyn Device>, settings: &Settings) -> Result<Self> {
        let count = settings.initial_streams as usize;
        let resources = Arc::new(StreamResources::new(device, settings)?);
        let idle = (0..count).map(|_| CommandList::new(&resources)).collect::<Result<_>>()?;
        Ok(Self { idle: Mutex::new(idle), most_idle: IDLE_STREAMS.max(count), resources })
    }

    /// As [`Context::prepare_copies`](crate::Context::prepare_copies).
    ///
    /// # Safety
    /// `word` is the address of a word of device memory that nothing else uses.
    pub(crate) unsafe fn prepare(self: &Arc<Self>, word: Address) -> Result<()> {
        let StreamResources { staging, queues, copy_threads, .. } = &*self.resources;
        staging.grow_to(staging::INITIAL_SIZE)?;
        if queues.is_some() {
            return Ok(());
        }
        // CUDA sets up its copy engines during the first copies on the first few streams.
        let count = PREPARED_STREAMS.min(*copy_threads);
        let mut streams = (0..count).map(|_| self.stream()).collect::<Result<Vec<_>>>()?;
        let mut value: u64 = 0;
        let piece = Piece::new(ptr::from_mut(&mut value).cast(), word, size_of::<u64>());
        for stream in &mut streams {
            // SAFETY: both words are ours, and the stream is waited for.
            unsafe { stream.upload(&[piece]).and_then(|()| stream.download(&[piece])) }?;
            stream.synchronize()?;
        }
        platform::current().parallel(count, &|| {});
        Ok(())
    }

    /// Takes an idle stream, or makes one.
    pub(crate) fn stream(self: &Arc<Self>) -> Result<StagedStream> {
        let idle = self.idle.lock().pop();
        let commands = idle.map_or_else(|| CommandList::new(&self.resources), Ok)?;
        Ok(StagedStream { pool: Arc::clone(self), commands: ManuallyDrop::new(commands) })
    }
}

/// A command list on loan from its pool.
pub(crate) struct StagedStream {
    pool: Arc<StreamPool>,
    commands: ManuallyDrop<CommandList>,
}

/// The command that copies between `host` and `device` in `direction`.
fn copy(direction: Direction, host: Address, device: Address, size: usize) -> Command<'static> {
    let (to, from) = orient(direction, host, device);
    Command::Copy { direction, to, from, size }
}

/// Each unsafe method here has the contract of the [`Stream`] method that it serves: the memory
/// that it is given stays valid until the stream has finished.
impl StagedStream {
    fn device(&self) -> &dyn Device {
        &*self.pool.resources.device
    }

    /// Submits a command that needs no staging buffer.
    unsafe fn submit(&mut self, command: &Command<'_>) -> Result<()> {
        // SAFETY: the caller keeps the command's memory and kernel valid until the stream has
        // finished.
        unsafe { self.commands.submit(command, None, false) }
    }

    /// Before an upload, waits for any unfinished download. Staging reads host memory at once, and
    /// would otherwise miss what that download has yet to write there.
    fn finish_downloads_before(&mut self, direction: Direction) -> Result<()> {
        if direction == Direction::Upload && self.commands.downloading {
            self.commands.synchronize()?;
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
        while let Some(index) = pieces.iter().position(|it| is_on_device(self.device(), it)) {
            let Piece { host, device, size, .. } = pieces[index];
            let (to, from) = orient(direction, host as Address, device);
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
        let synchronous_from = self.device().info().synchronous_copy_bytes;
        let largest = synchronous_from.saturating_sub(1).min(LARGEST_CHUNK);
        while let Some(first) = pieces.first() {
            let is_large = first.size >= DIRECT_FROM || first.size > largest;
            let pinned = (is_large && !first.must_stage)
                .then(|| self.device().pinned_address(first.host, first.size))
                .flatten();
            let mut taken = 1;
            // SAFETY: the caller keeps the pieces valid, and `pinned` is the device's address for
            // the first piece's host memory.
            unsafe {
                if first.size == 0 {
                    // There is nothing to move.
                } else if let Some(host) = pinned {
                    // An earlier staged download reaches the host only when it is retired. It must
                    // not then overwrite the bytes of this one.
                    if self.commands.downloading && self.commands.has_pending_download(first) {
                        self.commands.synchronize()?;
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

    /// Stages as many pieces from the front as fit in one copy of `limit` bytes, or in one scatter.
    /// Returns how many it took.
    unsafe fn stage_front(
        &mut self,
        direction: Direction,
        pieces: &[Piece],
        limit: usize,
    ) -> Result<usize> {
        let (count, span) = leading_run(pieces, limit);
        if direction == Direction::Upload
            && count < pieces.len()
            && Scattered::may_include(span)
            && self.device().info().scatters
            && let Some(scattered) = Scattered::from_front(pieces)
        {
            // SAFETY: the caller keeps the pieces readable, and the buffer has the table's size.
            let command = |table| Command::Scatter(unsafe { scattered.write(table) });
            // SAFETY: the caller keeps the device's bytes writable.
            if unsafe { self.commands.submit_staged(direction, scattered.size(), [], command) }? {
                return Ok(scattered.pieces.len());
            }
        }
        let first = &pieces[0];
        let parts = pieces[..count].iter().filter(|piece| piece.size > 0).map(|piece| {
            let Piece { host, device, size, .. } = *piece;
            HostRows { offset: device - first.device, host: host as _, size, count: 1, pitch: size }
        });
        let command = |buffer| copy(direction, buffer, first.device, span);
        // SAFETY: each piece lies within the span, and the caller keeps both its sides valid.
        if unsafe { self.commands.submit_staged(direction, span, parts, command) }? {
            return Ok(count);
        }
        // The staging pool is used up, so go in steps that fit in the stream's arena. Those always
        // find a buffer.
        if first.size <= ARENA_SIZE {
            // SAFETY: these are the caller's pieces.
            return unsafe { self.stage_front(direction, pieces, ARENA_SIZE) };
        }
        for offset in (0..first.size).step_by(ARENA_SIZE) {
            let part = first.part(offset, ARENA_SIZE.min(first.size - offset));
            // SAFETY: this is part of the caller's first piece.
            unsafe { self.stage_front(direction, &[part], ARENA_SIZE) }?;
        }
        Ok(1)
    }

    /// Moves one large piece, and waits for it.
    ///
    /// The back end may prefer to pin the piece for the copy's duration. Otherwise several threads
    /// stage it in chunks, each on a stream of its own.
    unsafe fn transfer_large(&mut self, direction: Direction, piece: &Piece) -> Result<()> {
        let Self { pool, commands } = self;
        let StreamResources { device, copy_threads, staging, .. } = &*pool.resources;
        commands.synchronize()?;
        let mut in_place = |host| {
            let command = copy(direction, host, piece.device, piece.size);
            // SAFETY: the caller keeps the piece valid, and `host` is its pinned address.
            unsafe { commands.submit(&command, None, false) }?;
            commands.synchronize()
        };
        if !piece.must_stage
            // SAFETY: the caller keeps the piece allocated, and `in_place` waits for its copy.
            && let Some(moved) = unsafe { device.while_pinned(piece.host, piece.size, &mut in_place) }
        {
            return moved;
        }
        let share = staging.share(piece.size);
        let division = Division::new(piece.size, copy_threads / share.copies, share.bytes);
        let copy_chunks = || {
            staging.grow_to(division.staging_bytes())?;
            copy_in_parallel(piece.size, division, &|chunks| {
                let mut chunks = chunks.peekable();
                if chunks.peek().is_none() {
                    return Ok(());
                }
                let mut stream = pool.stream()?;
                for (offset, size) in chunks {
                    piece.prefault(direction, offset, size);
                    stream.commands.limit_staged_bytes(division.chunk)?;
                    // SAFETY: the chunk is part of the caller's piece, and is waited for below.
                    unsafe { stream.stage_front(direction, &[piece.part(offset, size)], size) }?;
                    stream.flush()?;
                }
                stream.synchronize()
            })
        };
        commands.measurements.time_on_host(copy_chunks)
    }

    /// Moves a plane between the host and the device. It uses pitched copies if the device has
    /// them, and otherwise makes a piece of each row.
    unsafe fn transfer_plane(&mut self, direction: Direction, plane: Plane) -> Result<()> {
        let Plane { to, from, size, rows } = plane;
        let (host, device) = orient(direction, to, from);
        let (host_pitch, device_pitch) = orient(direction, rows.to_pitch, rows.from_pitch);
        // The gaps between the device's rows hold other data of the same allocation. A download may
        // read them, but an upload must not overwrite them.
        let joined = direction == Direction::Download || device_pitch == size;
        let row = |index| {
            let host = step(host, index, host_pitch) as *mut u8;
            Piece { joined, ..Piece::new(host, step(device, index, device_pitch), size) }
        };
        if rows.count == 1 {
            // SAFETY: the piece is the caller's one row.
            return unsafe { self.transfer_with_host(direction, &[row(0)]) };
        }
        if size > ARENA_SIZE || !(size..=self.device().info().max_pitch).contains(&device_pitch) {
            let pieces: Vec<Piece> = (0..rows.count).map(row).collect();
            // SAFETY: each piece is one of the caller's rows.
            return unsafe { self.transfer_with_host(direction, &pieces) };
        }
        // In a staging buffer the rows are packed together, so their pitch there is their size.
        let (to_pitch, from_pitch) = orient(direction, size, device_pitch);
        let mut limit = LARGEST_CHUNK;
        let mut done = 0;
        while done < rows.count {
            let count = (limit / size).min(rows.count - done);
            let Piece { host, device, .. } = row(done);
            let part = HostRows { offset: 0, host: host as _, size, count, pitch: host_pitch };
            let command = |buffer| {
                let (to, from) = orient(direction, buffer, device);
                let rows = Rows { count, to_pitch, from_pitch };
                Command::CopyRows { direction, to, from, size, rows }
            };
            // SAFETY: these are some of the rows that the caller keeps valid, and they fill the
            // buffer.
            if unsafe { self.commands.submit_staged(direction, size * count, [part], command) }? {
                done += count;
            } else {
                // The staging pool is used up, so go in steps that fit in the stream's arena.
                limit = ARENA_SIZE;
            }
        }
        Ok(())
    }

    /// Copies a plane within the device, as one pitched copy if the device can.
    unsafe fn copy_plane(&mut self, plane: Plane) -> Result<()> {
        let Plane { to, from, size, rows } = plane;
        let direction = Direction::Within;
        let pitches = size..=self.device().info().max_pitch;
        if rows.count > 1 && pitches.contains(&rows.to_pitch) && pitches.contains(&rows.from_pitch)
        {
            // SAFETY: the caller keeps the rows valid, and both pitches are within the device's
            // limit.
            return unsafe { self.submit(&Command::CopyRows { direction, to, from, size, rows }) };
        }
        plane.row_starts().try_for_each(|(to, from)| {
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
        let (to, from) = rect.start();
        let (host, _) = orient(direction, to, from);
        // As in `transfer`, the program may have passed device memory as the host side.
        let is_within = direction == Direction::Within || self.device().is_device_memory(host);
        // SAFETY: each plane is part of the block that the caller keeps valid.
        rect.planes().try_for_each(|plane| unsafe {
            if is_within { self.copy_plane(plane) } else { self.transfer_plane(direction, plane) }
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
        if self.device().info().fills {
            // SAFETY: the caller keeps the range writable, and the device takes this command.
            return unsafe { self.submit(&Command::Fill { to, value, size }) };
        }
        // The device cannot fill. Upload the first bytes, and double them by copies within the
        // device.
        let mut filled = size.min(ARENA_SIZE);
        let command = |buffer| {
            // SAFETY: the staging buffer has this size.
            unsafe { ptr::write_bytes(buffer as *mut u8, value, filled) };
            copy(Direction::Upload, buffer, to, filled)
        };
        // SAFETY: the caller keeps the device's bytes writable.
        unsafe { self.commands.submit_staged(Direction::Upload, filled, [], command) }?;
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
        Ok(Event::new(self.commands.last_signal()?, &self.pool.resources.signals))
    }

    fn wait_for(&mut self, event: &Event) -> Result<()> {
        // A queue may only be given its own device's signals, so the host waits for any other.
        let Some(signal) = event.signal_from(&self.pool.resources.signals) else {
            return event.wait();
        };
        if signal.raw.poll()? {
            return Ok(());
        }
        // SAFETY: a marker touches no memory.
        unsafe { self.commands.submit(&Command::Marker, Some(signal), false) }
    }

    fn start_timing(&mut self, request: TimeRequest) {
        self.commands.measurements.start(request);
    }

    fn stop_timing(&mut self) {
        self.commands.measurements.stop();
    }

    fn flush(&mut self) -> Result<()> {
        self.commands.flush()
    }

    fn poll(&mut self) -> Result<bool> {
        self.commands.poll()
    }

    fn synchronize(&mut self) -> Result<()> {
        self.commands.synchronize()
    }

    fn native(&mut self) -> usize {
        self.commands.handle_given_out = true;
        self.commands.queue().native()
    }
}

impl Drop for StagedStream {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut commands = unsafe { ManuallyDrop::take(&mut self.commands) };
        commands.measurements.stop();
        // A stream is not reused after a failure, or if the program may still use its queue.
        if commands.synchronize().is_ok() && !commands.handle_given_out {
            // A list that is not kept is dropped only after this lock has been released.
            let mut idle = self.pool.idle.lock();
            if idle.len() < self.pool.most_idle {
                idle.push(commands);
            }
        }
    }
}
