//! The device memory routines, such as `omp_target_alloc` and `omp_target_memcpy`.

use alloc::vec;
use alloc::vec::Vec;

use offramp_core::hal::{ALLOCATION_ALIGNMENT, Address, Direction, MemoryKind};
use offramp_core::stream::{Piece, Rect, Timing};
use offramp_core::{
    Allocation, Context, LARGEST_SHARED_ALLOCATION, Result, Stream, error, platform,
};

use super::{Device, User};
use crate::map::{Block, Exposure, Origin};
use crate::observe::{Edge, Event, Overhead, Range, Site};

/// The most that a copy between unrelated devices holds on the host at once.
const BOUNCE_SIZE: usize = 8 << 20;

/// Where the memory came from that the program has allocated.
pub(super) enum UserAllocation {
    /// Device memory from the pool.
    Pooled(Allocation),
    /// Pinned or managed memory from the driver.
    Direct(MemoryKind),
}

/// Gives the memory of blocks back to the pool.
///
/// LLVM's runtime has the driver free each large allocation, and the driver then waits for the
/// program's own CUDA or HIP work. Programs rely on that wait, both to keep this memory alive and
/// for the results of that work. So this waits too.
///
/// # Safety
/// The memory is from this context, and no unfinished work of a stream uses it.
pub(crate) unsafe fn release_memory(context: &Context, blocks: impl IntoIterator<Item = Block>) {
    let mut wait = Exposure::None;
    for Block { memory, exposure, is_packed, .. } in blocks {
        let Some(allocation) = memory else { continue };
        if allocation.size() > LARGEST_SHARED_ALLOCATION && !is_packed {
            wait = wait.max(exposure);
        }
        // SAFETY: the caller guarantees that the memory is this context's and that no stream uses
        // it.
        unsafe {
            match exposure {
                Exposure::None => context.release(allocation),
                _ => context.release_exposed(allocation),
            }
        }
    }
    match wait {
        Exposure::Certain => context.wait_for_foreign_work(),
        // The wait would hold up other constructs too. For a mere possibility, wait only if there
        // are none.
        Exposure::Possible => context.device().while_idle(&mut || context.wait_for_foreign_work()),
        Exposure::None => {}
    }
}

impl Device {
    /// Allocates memory for the program.
    pub fn allocate(&self, site: &Site, kind: MemoryKind, size: usize) -> Result<Address> {
        let context = self.context()?;
        let site = &Site { device: self.number, memory: Some(kind), ..*site };
        let allocate = || self.allocate_in(context, kind, size);
        let address = self.shared.observers.spending(site, Overhead::Allocation, allocate)?;
        self.notify(site, &Event::Allocated(Range::unnamed(0, address, size)));
        Ok(address)
    }

    fn allocate_in(&self, context: &Context, kind: MemoryKind, size: usize) -> Result<Address> {
        let driver_size = size.max(1);
        let (address, allocation) = if kind == MemoryKind::Device {
            let memory = context.allocate(size, ALLOCATION_ALIGNMENT)?;
            self.mark_used();
            (memory.address(), UserAllocation::Pooled(memory))
        } else {
            let address = context.retrying(|| context.device().allocate(kind, driver_size))?;
            (address, UserAllocation::Direct(kind))
        };
        self.user_memory.lock().insert(address..address + driver_size as u64, allocation);
        if let Some(checker) = self.checker {
            checker.allocated(address..address + driver_size as u64);
        }
        Ok(address)
    }

    /// Whether [`allocate`](Self::allocate) returned this address, and it has not been freed.
    #[doc(hidden)]
    pub fn owns(&self, address: Address) -> bool {
        self.user_memory.lock().get(address).is_some()
    }

    /// Whether an address lies in memory from [`allocate`](Self::allocate) that has not been freed.
    pub(super) fn is_user_memory(&self, address: Address) -> bool {
        self.user_memory.lock().holding(address).is_some()
    }

    /// Frees what [`allocate`](Self::allocate) returned.
    ///
    /// # Safety
    /// No unfinished work uses it.
    pub unsafe fn free(&self, site: &Site, address: Address) -> Result<()> {
        let Some((bytes, allocation)) = self.user_memory.lock().remove(address) else {
            return Err(error!(
                NotFound,
                "{address:#x} was not allocated on device {}, or was freed already", self.number
            ));
        };
        self.notify(site, &Event::Released(Range::unnamed(0, address, 0)));
        self.table.lock().freed.add(Range::unnamed(0, address, (bytes.end - address) as usize));
        if let Some(checker) = self.checker {
            checker.freeing(bytes.clone());
        }
        let context = self.context()?;
        // SAFETY: the caller guarantees that no work uses the memory, and it goes back where it
        // came from.
        let free = || unsafe {
            match allocation {
                UserAllocation::Pooled(memory) => {
                    release_memory(context, [Block::new(memory, Exposure::Certain)]);
                    Ok(())
                }
                UserAllocation::Direct(kind) => {
                    context.device().free(kind, address, (bytes.end - address) as usize)
                }
            }
        };
        let site = &Site { device: self.number, ..*site };
        self.shared.observers.spending(site, Overhead::Allocation, free)
    }

    /// Whether kernels can use these host bytes in place, without mapping them.
    pub fn can_access(&self, host: usize, size: usize) -> Result<bool> {
        if self.info().unified_memory {
            return Ok(true);
        }
        let bytes = host as Address..host.saturating_add(size) as Address;
        let shared =
            matches!(self.user_memory.lock().covering(bytes), Some((_, UserAllocation::Direct(_))));
        let pinned = self.context()?.device().pinned_address(host as *const u8, size.max(1));
        Ok(shared || pinned == Some(host as Address))
    }

    /// The device address of a mapped host byte.
    pub fn mapped_address(&self, host: usize) -> Result<Option<Address>> {
        self.context()?;
        self.notify(&Site::default(), &Event::Exposed(host));
        Ok(self.with_table(|table| table.device_address(host, Exposure::Certain))?.0)
    }

    /// Whether a host byte is mapped.
    pub fn is_present(&self, host: usize) -> Result<bool> {
        self.context()?;
        Ok(self.with_table(|table| table.device_address(host, Exposure::None))?.0.is_some())
    }

    /// Runs a routine's `work` on a stream, and waits. The work may touch any `declare target`
    /// variable.
    fn run(&self, work: impl FnOnce(&mut dyn Stream) -> Result<()>) -> Result<()> {
        let context = self.context()?;
        self.replicas.prepare_for(context, User::Table)?;
        let mut stream = context.stream()?;
        work(&mut *stream)?;
        stream.synchronize().map(|()| self.replicas.note_written(User::Table))
    }

    /// Makes device memory the copy of `size` host bytes, with an infinite reference count.
    ///
    /// # Safety
    /// The device range is valid until it is disassociated.
    pub unsafe fn associate(
        &self,
        site: &Site,
        host: usize,
        device: Address,
        size: usize,
    ) -> Result<()> {
        self.context()?;
        let range = Range::unnamed(host, device, size);
        let (added, _) = self.with_table(|table| table.associate(range, Origin::Associated))?;
        self.mark_used();
        if added {
            self.notify(site, &Event::Associated(range));
        }
        Ok(())
    }

    /// Undoes [`associate`](Self::associate).
    pub fn disassociate(&self, site: &Site, host: usize) -> Result<()> {
        let (range, _) = self.with_table(|table| table.disassociate(host, Origin::Associated))?;
        self.notify(site, &Event::Disassociated(range));
        Ok(())
    }

    /// Pins host memory, and returns the address by which the device knows it. Pins are counted,
    /// and a range that lies inside a pinned one shares its pin.
    ///
    /// # Safety
    /// The range stays allocated until it is unpinned.
    pub unsafe fn pin(&self, host: usize, size: usize) -> Result<Address> {
        // SAFETY: the caller's promise.
        unsafe { self.context()?.device().pin(host as *mut u8, size) }
    }

    /// Undoes one [`pin`](Self::pin) of the range that has this byte.
    ///
    /// # Safety
    /// No unfinished work uses the range.
    pub unsafe fn unpin(&self, host: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context()?.device().unpin(host as *mut u8) }
    }

    /// Sets `size` device bytes to `value`, and waits.
    ///
    /// # Safety
    /// The range is writable memory of this device.
    pub unsafe fn fill(&self, to: Address, value: u8, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.run(|stream| unsafe { stream.fill(to, value, size) })
    }

    /// Copies the rows of `rect` to, from or within the device, and waits.
    ///
    /// # Safety
    /// Every row is valid on both sides, and the two sides do not overlap.
    pub unsafe fn copy(&self, site: &Site, direction: Direction, rect: &Rect) -> Result<()> {
        self.context()?;
        let (to, from) = rect.start();
        let size = rect.bytes();
        let (host, device) = if direction == Direction::Download { (to, from) } else { (from, to) };
        let range = [Range::unnamed(host as usize, device, size)];
        let event = |edge| match direction {
            Direction::Within => Event::CopyFromDevice(edge, self.number, range[0]),
            _ => Event::Copy(edge, direction, &range),
        };
        let site = &Site { device: self.number, ..*site };
        let begin = event(Edge::Begin);
        self.notify(site, &begin);
        // SAFETY: the caller's promise.
        let issue = |stream: &mut dyn Stream| unsafe { stream.copy_rect(direction, rect) };
        let copied = self.run(|stream| self.shared.observers.timing(site, &begin, stream, issue));
        self.notify(site, &event(Edge::End));
        copied
    }

    /// Copies the rows of `rect` from another device, and waits. If the devices cannot reach each
    /// other, the data passes through the host.
    ///
    /// # Safety
    /// Every row is valid on both sides.
    pub unsafe fn copy_from(&self, site: &Site, source: &Self, rect: &Rect) -> Result<()> {
        let here = self.context()?;
        let there = source.context()?;
        let size = rect.row_size();
        let (to, from) = rect.start();
        let range = Range::unnamed(from as usize, to, rect.bytes());
        let site = &Site { device: self.number, ..*site };
        let begin = Event::CopyFromDevice(Edge::Begin, source.number, range);
        self.notify(site, &begin);
        // The copy may take turns on two devices, so the host's clock times it.
        let requests = Vec::from_iter(self.shared.observers.time_requests(site, &begin));
        let began = (!requests.is_empty()).then(|| platform::current().now());
        let copied = if here.device().reaches(there.device()) {
            source.replicas.prepare_for(there, User::Table)?;
            self.run(|stream| {
                // SAFETY: the caller guarantees that each row is valid on both devices.
                rect.for_each_row(|to, from| unsafe {
                    stream.copy_from_peer(to, there.device(), from, size)
                })
            })
        } else {
            let mut buffer = vec![0u8; size.min(BOUNCE_SIZE)];
            rect.for_each_row(|to, from| {
                (0..size).step_by(BOUNCE_SIZE).try_for_each(|offset| {
                    let host = buffer.as_mut_ptr();
                    let size = BOUNCE_SIZE.min(size - offset);
                    let piece = |row: Address| [Piece::new(host, row + offset as u64, size)];
                    // SAFETY: the source row is valid, and the buffer has this size and outlives
                    // the wait.
                    source.run(|stream| unsafe { stream.download(&piece(from)) })?;
                    // SAFETY: the target row is valid, and the buffer has this size and outlives
                    // the wait.
                    self.run(|stream| unsafe { stream.upload(&piece(to)) })
                })
            })
        };
        if let (Some(began), Ok(())) = (began, &copied) {
            let timing = Timing::new(began..platform::current().now());
            requests.into_iter().for_each(|request| request.answer(timing));
        }
        self.notify(site, &Event::CopyFromDevice(Edge::End, source.number, range));
        copied
    }
}
