//! The stream of a device with its own memory: host data passes through pinned buffers.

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
/// Below this, staging is cheaper than asking the driver whether memory is pinned and then giving
/// up on batching.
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

pub(crate) struct StagedStream {
    pool: Arc<StreamPool>,
    commands: ManuallyDrop<CommandList>,
}

/// The copy between `host` and `device` that goes in `direction`.
fn copy(direction: Direction, host: Address, device: Address, size: usize) -> Command<'static> {
    let (to, from) = if direction == Direction::Upload { (device, host) } else { (host, device) };
    Command::Copy { direction, to, from, size }
}

/// The private unsafe methods share the contract of the [`Stream`] method that they serve.
impl StagedStream {
    unsafe fn submit(&mut self, command: &Command<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.commands.submit(&self.pool.resources, command, None, false) }
    }

    /// An upload reads host memory at once, so an earlier download must have written it by then.
    fn finish_downloads_before(&mut self, direction: Direction) -> Result<()> {
        if direction == Direction::Upload && self.commands.downloading {
            self.commands.synchronize(&self.pool.resources)?;
        }
        Ok(())
    }

    /// Moves pieces. CUDA has one address space, so under LLVM's runtime a program may give device
    /// memory where the host's belongs. The host cannot touch that, and the device copies it.
    unsafe fn transfer(&mut self, direction: Direction, mut pieces: &[Piece]) -> Result<()> {
        // Device memory comes in whole pages of 2 MiB, so one answer serves for each.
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
            // SAFETY: the caller's promise.
            unsafe {
                self.transfer_with_host(direction, &pieces[..index])?;
                self.submit(&Command::Copy { direction: Direction::Within, to, from, size })?;
            }
            pieces = &pieces[index + 1..];
        }
        // SAFETY: the caller's promise.
        unsafe { self.transfer_with_host(direction, pieces) }
    }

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
            // SAFETY: the caller's promise, and `pinned` is the first piece's host memory.
            unsafe {
                if first.size == 0 {
                } else if let Some(host) = pinned {
                    // An earlier download's download must not land on top of this one.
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

    /// Stages as many pieces from the front as make one copy, and says how many.
    unsafe fn stage_front(
        &mut self,
        direction: Direction,
        pieces: &[Piece],
        limit: usize,
    ) -> Result<usize> {
        let (count, span) = leading_run(pieces, limit);
        // SAFETY: the caller's promise, for these pieces and parts of them.
        unsafe {
            if self.stage_run(direction, &pieces[..count], span)? {
                return Ok(count);
            }
            // The staging pool is used up, so go in steps that the stream's own buffer holds.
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

    /// Moves pieces that lie within `span` device bytes as one copy, if there is a buffer for it.
    unsafe fn stage_run(
        &mut self,
        direction: Direction,
        run: &[Piece],
        span: usize,
    ) -> Result<bool> {
        let (resources, start) = (&self.pool.resources, run[0].device);
        self.commands.with_staging(resources, span, |commands, buffer, needs_signal| {
            let staged = |piece: &Piece| buffer + (piece.device - start);
            let command = copy(direction, buffer, start, span);
            // SAFETY: each piece lies within the buffer, and the caller vouches for its host bytes.
            unsafe {
                if direction == Direction::Upload {
                    for piece in run.iter().filter(|piece| piece.size > 0) {
                        ptr::copy_nonoverlapping(piece.host, staged(piece) as *mut u8, piece.size);
                    }
                    return commands.submit(resources, &command, None, needs_signal);
                }
                commands.submit(resources, &command, None, needs_signal)?;
                for piece in run.iter().filter(|piece| piece.size > 0) {
                    let (staged, host, size) = (staged(piece), piece.host as Address, piece.size);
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

    /// Moves one large piece before returning: in place if the device likes, or else with each
    /// thread pipelining chunks on a stream of its own.
    unsafe fn transfer_large(&mut self, direction: Direction, piece: &Piece) -> Result<()> {
        let Self { pool, commands } = self;
        let resources = &pool.resources;
        commands.synchronize(resources)?;
        let mut in_place = |host| {
            let command = copy(direction, host, piece.device, piece.size);
            // SAFETY: the caller's promise, and `host` is the piece, pinned.
            unsafe { commands.submit(resources, &command, None, false) }?;
            commands.synchronize(resources)
        };
        // SAFETY: the caller's promise, and the copy is waited for.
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
                // SAFETY: a part of the caller's piece, finished before the caller goes on.
                unsafe {
                    stream.stage_front(direction, &[piece.part(offset, size)], LARGEST_CHUNK)
                }?;
                stream.flush()?;
            }
            stream.synchronize()
        })
    }

    /// Moves rows between the host and the device, packed in the staging buffer.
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
            // SAFETY: the buffer holds `count` rows, and the caller vouches for both sides.
            unsafe {
                if direction == Direction::Upload {
                    for row in 0..count {
                        let (to, from) = (step(staged, row, size), step(host, row, host_pitch));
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

    /// Moves one plane of a block between the host and the device.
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
                // SAFETY: the caller's promise, for some of its rows.
                if unsafe { self.stage_rows(direction, row(done), pitches, size, rows) }? {
                    done += rows;
                } else {
                    limit = CommandList::ALWAYS_STAGED;
                }
            }
            return Ok(());
        }
        // The gaps between rows are the same allocation, but only a download may touch them.
        let joined = direction == Direction::Download || device_pitch == size;
        let piece =
            |[host, device]: [Address; 2]| Piece { joined, ..Piece::new(host as _, device, size) };
        if count == 1 {
            // SAFETY: the caller's promise.
            return unsafe { self.transfer_with_host(direction, &[piece(row(0))]) };
        }
        let pieces: Vec<Piece> = (0..count).map(row).map(piece).collect();
        // SAFETY: the caller's promise.
        unsafe { self.transfer_with_host(direction, &pieces) }
    }

    unsafe fn copy_plane(
        &mut self,
        to: Address,
        from: Address,
        size: usize,
        rows: Rows,
    ) -> Result<()> {
        let (direction, pitches) =
            (Direction::Within, size..=self.pool.resources.device.info().max_pitch);
        if rows.count > 1 && pitches.contains(&rows.to_pitch) && pitches.contains(&rows.from_pitch)
        {
            // SAFETY: the caller's promise.
            return unsafe { self.submit(&Command::CopyRows { direction, to, from, size, rows }) };
        }
        (0..rows.count).try_for_each(|row| {
            let (to, from) = (step(to, row, rows.to_pitch), step(from, row, rows.from_pitch));
            // SAFETY: the caller's promise.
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
        let (size, (to, from)) = (rect.row_size(), rect.start());
        let host = if direction == Direction::Upload { from } else { to };
        let is_within =
            direction == Direction::Within || self.pool.resources.device.is_device_memory(host);
        let direction = if is_within { Direction::Within } else { direction };
        // SAFETY: the caller's promise, plane by plane.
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
        // SAFETY: the caller's promise.
        unsafe { self.submit(&Command::CopyFromPeer { to, peer, from, size }) }
    }

    unsafe fn fill(&mut self, to: Address, value: u8, size: usize) -> Result<()> {
        if size == 0 {
            return Ok(());
        }
        if self.pool.resources.device.info().fills {
            // SAFETY: the caller's promise.
            return unsafe { self.submit(&Command::Fill { to, value, size }) };
        }
        // Upload a little, then let the device double it.
        let (resources, mut filled) = (&self.pool.resources, size.min(CommandList::ALWAYS_STAGED));
        self.commands.with_staging(resources, filled, |commands, buffer, needs_signal| {
            // SAFETY: the buffer has this size, and the caller vouches for the device's bytes.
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
            // SAFETY: two separate parts of the caller's range.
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
        if commands.synchronize(&self.pool.resources).is_ok() && !commands.handle_given_out {
            self.pool.return_to_pool(commands);
        } else {
            commands.destroy(&self.pool.resources);
        }
    }
}
