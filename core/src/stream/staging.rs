//! The pinned memory through which a device's streams copy ordinary host memory.
//!
//! Pinning a byte costs as much as copying fifteen, and freeing pinned memory waits for the device.
//! So the pool never shrinks, its pages serve buffers of any size, and it grows only as fast as the
//! program's copies pay for it.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::hal::{Address, Device, MemoryKind};
use crate::sync::Mutex;
use crate::{ErrorKind, Result};

/// A buffer is a run of these units.
const UNIT: usize = 32 << 10;
/// A page has one unit for each bit of a word. It is also the largest buffer.
pub(super) const PAGE: usize = UNIT * u64::BITS as usize;
/// The size of the pool before anything has been copied.
pub(super) const INITIAL_SIZE: usize = 8 << 20;
/// Large copies may add one byte to the pool for every this many that they move.
const MOVED_PER_PINNED: usize = 32;

struct Page {
    address: Address,
    /// A bit for each unit that is in use, or that the page is too short to have.
    used: u64,
}

/// Part of a page. It has to be given back with [`StagingPool::release`].
pub(super) struct Buffer {
    pub(super) address: Address,
    page: usize,
    units: u64,
}

impl Buffer {
    pub(super) fn size(&self) -> usize {
        self.units.count_ones() as usize * UNIT
    }
}

pub(super) struct StagingPool {
    device: Arc<dyn Device>,
    limit: usize,
    pages: Mutex<Vec<Page>>,
    /// The driver's allocations. The lock is held while the pool grows, so that threads which find
    /// it full at the same time do not each add to it.
    allocations: Mutex<Vec<(Address, usize)>>,
    /// The total size of `allocations`.
    size: AtomicUsize,
    /// The bytes that large copies have moved, divided by [`MOVED_PER_PINNED`].
    earned: AtomicUsize,
    /// How many large copies are under way.
    large_copies: AtomicUsize,
}

/// One large copy's share of the pool. The copy counts as under way until this is dropped.
pub(super) struct Share<'a> {
    pool: &'a StagingPool,
    /// How many large copies are under way, including this one.
    pub(super) copies: usize,
    /// The most bytes that this copy should hold at once.
    pub(super) bytes: usize,
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.pool.large_copies.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A word whose lowest `count` bits are set. The count is from 1 to 64.
fn low_bits(count: usize) -> u64 {
    u64::MAX >> (u64::BITS as usize - count)
}

impl StagingPool {
    /// An empty pool that will never have more than `limit` bytes.
    pub(super) fn new(device: Arc<dyn Device>, limit: usize) -> Self {
        Self {
            device,
            limit: limit / UNIT * UNIT,
            pages: Mutex::default(),
            allocations: Mutex::default(),
            size: AtomicUsize::new(0),
            earned: AtomicUsize::new(0),
            large_copies: AtomicUsize::new(0),
        }
    }

    /// A buffer of up to [`PAGE`] bytes, or `None` if the pool is full and cannot grow.
    pub(super) fn allocate(&self, size: usize) -> Result<Option<Buffer>> {
        let units = size.div_ceil(UNIT).max(1);
        loop {
            let pool_size = self.size.load(Ordering::Acquire);
            if let Some(buffer) = self.take(units) {
                return Ok(Some(buffer));
            }
            self.grow_to(pool_size.saturating_add(PAGE))?;
            if self.size.load(Ordering::Acquire) == pool_size {
                return Ok(None);
            }
        }
    }

    /// Finds a free run of `count` units. A run starts at a multiple of its length, rounded up to a
    /// power of two, so that small buffers do not break up every page.
    fn take(&self, count: usize) -> Option<Buffer> {
        let mut pages = self.pages.lock();
        pages.iter_mut().enumerate().filter(|(_, it)| it.used != u64::MAX).find_map(|(page, it)| {
            let mut starts = (0..u64::BITS as usize).step_by(count.next_power_of_two());
            let start = starts.find(|start| it.used & low_bits(count) << start == 0)?;
            let units = low_bits(count) << start;
            it.used |= units;
            Some(Buffer { address: it.address + (start * UNIT) as u64, page, units })
        })
    }

    /// Makes a buffer available again.
    ///
    /// # Safety
    /// The buffer is this pool's, and no unfinished work uses it.
    pub(super) unsafe fn release(&self, buffer: Buffer) {
        self.pages.lock()[buffer.page].used &= !buffer.units;
    }

    /// Grows the pool to `wanted` bytes with one driver call, as far as the limit and the host's
    /// memory allow.
    pub(super) fn grow_to(&self, wanted: usize) -> Result<()> {
        let wanted = wanted.next_multiple_of(PAGE).min(self.limit);
        if self.size.load(Ordering::Acquire) >= wanted {
            return Ok(());
        }
        let mut allocations = self.allocations.lock();
        let more = wanted.saturating_sub(self.size.load(Ordering::Acquire));
        let start = match (more > 0).then(|| self.device.allocate(MemoryKind::Pinned, more)) {
            Some(Ok(start)) => start,
            Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
            _ => return Ok(()),
        };
        allocations.push((start, more));
        self.pages.lock().extend((0..more).step_by(PAGE).map(|offset| Page {
            address: start + offset as u64,
            used: !low_bits((more - offset).min(PAGE) / UNIT),
        }));
        self.size.store(wanted, Ordering::Release);
        Ok(())
    }

    /// Begins a large copy of `total` bytes. The copies that are under way share the pool equally.
    pub(super) fn share(&self, total: usize) -> Share<'_> {
        let copies = self.large_copies.fetch_add(1, Ordering::Relaxed) + 1;
        let earns = total / MOVED_PER_PINNED;
        let earned = self.earned.fetch_add(earns, Ordering::Relaxed) + earns;
        let allowed = (INITIAL_SIZE + earned).max(self.size.load(Ordering::Relaxed));
        Share { pool: self, copies, bytes: allowed.min(self.limit) / copies }
    }
}

impl Drop for StagingPool {
    /// If a buffer is still in use, the memory is leaked, because the device may be writing to it.
    fn drop(&mut self) {
        let free: u32 = self.pages.get_mut().iter().map(|page| page.used.count_zeros()).sum();
        if free as usize * UNIT == *self.size.get_mut() {
            for &(address, size) in &*self.allocations.get_mut() {
                // SAFETY: no buffer is in use. A failure loses nothing but the memory.
                let _ = unsafe { self.device.free(MemoryKind::Pinned, address, size) };
            }
        }
    }
}
