//! Cuts small allocations from slabs. A slab is one allocation of the driver's.
//!
//! Each request is rounded up to a size *class*, and each slab serves one class. Unused slabs are
//! kept up to a limit, and those that have been unused longest go back to the driver first.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::{Allocation, Source, retry_after_trim};
use crate::hal::{ALLOCATION_ALIGNMENT, Address, Device, MemoryKind};
use crate::sync::Mutex;
use crate::{ErrorKind, Result, error};

const SMALLEST: usize = 32;
/// The largest slab of device memory.
const LARGEST_DEVICE_SLAB: usize = 512 << 10;
/// Drivers hand out large memory in pages of this size.
const PAGE: usize = 2 << 20;

/// The size that a request is rounded up to. If `size` is a multiple of a power of two then so is
/// its class, so rounding keeps alignment.
fn class_of(size: usize) -> usize {
    let size = size.max(SMALLEST);
    // There are four classes to each doubling, but none rounds further than CUDA would.
    size.next_multiple_of((1 << (size.ilog2() - 2)).clamp(16, 512))
}

#[derive(Default)]
struct Slab {
    address: Address,
    size: usize,
    class: usize,
    /// Bytes that are left unused at the start, to align the first allocation.
    skipped: usize,
    /// The offset of the first byte that has not been handed out since the slab was last unused.
    cut: usize,
    /// The offsets of allocations that were released, and can be handed out again.
    returned: Vec<u32>,
    /// How many allocations are in use.
    live: usize,
    /// The value of `Slabs::clock` when the slab last became unused.
    idle_since: u64,
}

impl Slab {
    fn has_room(&self) -> bool {
        !self.returned.is_empty() || self.cut + self.class <= self.size
    }
}

/// The slabs of one pool. Nothing here calls the driver.
#[derive(Default)]
struct Slabs {
    all: Vec<Slab>,
    /// The indices in `all` whose slab has gone back to the driver.
    vacant: Vec<u32>,
    /// Each class that has been used, in rising order, with its slabs that have room.
    open: Vec<(usize, Vec<u32>)>,
    /// The size of the slabs that have no allocation in use.
    idle_bytes: usize,
    /// Counts the times that a slab has become unused.
    clock: u64,
}

impl Slabs {
    /// The slabs of `class` that have room.
    fn open(&mut self, class: usize) -> &mut Vec<u32> {
        let found = self.open.binary_search_by_key(&class, |(its_class, _)| *its_class);
        let index = found.inspect_err(|&at| self.open.insert(at, (class, Vec::new())));
        &mut self.open[index.unwrap_or_else(|at| at)].1
    }

    fn take(&mut self, class: usize) -> Option<Allocation> {
        let id = *self.open(class).last()?;
        let slab = &mut self.all[id as usize];
        let offset = slab.returned.pop().map(|offset| offset as usize).unwrap_or_else(|| {
            slab.cut += class;
            slab.cut - class
        });
        if slab.live == 0 {
            self.idle_bytes -= slab.size;
        }
        slab.live += 1;
        let address = slab.address + offset as u64;
        if !slab.has_room() {
            self.open(class).pop();
        }
        Some(Allocation { address, size: class, source: Source::Slab(id) })
    }

    fn put(&mut self, id: u32, address: Address) {
        if !self.all[id as usize].has_room() {
            self.open(self.all[id as usize].class).push(id);
        }
        let slab = &mut self.all[id as usize];
        slab.returned.push((address - slab.address) as u32);
        slab.live -= 1;
        if slab.live == 0 {
            // Start from the front again, so that consecutive allocations get adjacent addresses.
            slab.returned.clear();
            slab.cut = slab.skipped;
            self.clock += 1;
            slab.idle_since = self.clock;
            self.idle_bytes += slab.size;
        }
    }

    /// Adds a new slab.
    fn add(&mut self, address: Address, size: usize, class: usize, align: usize) {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.all.push(Slab::default());
            self.all.len() as u32 - 1
        });
        let skipped = (address.next_multiple_of(align as u64) - address) as usize;
        self.all[id as usize] =
            Slab { address, size, class, skipped, cut: skipped, ..Slab::default() };
        self.open(class).push(id);
        self.idle_bytes += size;
    }

    /// Takes out the slab that has been unused for longest.
    fn evict(&mut self) -> Option<Slab> {
        let with_room = self.open.iter().flat_map(|(_, ids)| ids).copied();
        let id = with_room
            .filter(|&id| self.all[id as usize].live == 0)
            .min_by_key(|&id| self.all[id as usize].idle_since)?;
        let slab = core::mem::take(&mut self.all[id as usize]);
        self.open(slab.class).retain(|&other| other != id);
        self.vacant.push(id);
        self.idle_bytes -= slab.size;
        Some(slab)
    }
}

/// Small allocations of one kind of memory on one device.
pub(crate) struct SlabPool {
    device: Arc<dyn Device>,
    kind: MemoryKind,
    /// The most bytes that are kept in slabs that nobody uses.
    idle_limit: usize,
    /// This lock is never held across a driver call.
    slabs: Mutex<Slabs>,
}

impl SlabPool {
    pub(crate) fn new(device: Arc<dyn Device>, kind: MemoryKind, idle_limit: usize) -> Self {
        Self { device, kind, idle_limit, slabs: Mutex::default() }
    }

    /// Allocates up to 512 KiB, at a multiple of `align`. The alignment is a power of two,
    /// and for pinned memory it is at most [`ALLOCATION_ALIGNMENT`].
    pub(crate) fn allocate(&self, size: usize, align: usize) -> Result<Allocation> {
        let class = class_of(size.max(1).next_multiple_of(align));
        let cached = self.slabs.lock().take(class);
        cached.map_or_else(|| self.grow(class), Ok)
    }

    /// Adds a slab for `class`, and allocates from it. If memory is short, the slab has room for
    /// just this allocation.
    #[cold]
    fn grow(&self, class: usize) -> Result<Allocation> {
        // Device memory is aligned to the largest power of two that divides its class.
        let align = if self.kind == MemoryKind::Device { 1 << class.trailing_zeros() } else { 1 };
        let least = class + usize::saturating_sub(align, ALLOCATION_ALIGNMENT);
        let preferred = match self.kind {
            MemoryKind::Device => (class * 64).clamp(64 << 10, LARGEST_DEVICE_SLAB),
            _ => PAGE,
        };
        let (address, size) = match self.new_slab(preferred) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && preferred > least => {
                (self.new_slab(least)?, least)
            }
            result => (result?, preferred),
        };
        let mut slabs = self.slabs.lock();
        slabs.add(address, size, class, align);
        slabs.take(class).ok_or_else(|| error!(Driver, "a new slab has no room"))
    }

    /// Gets `size` bytes from the driver.
    fn new_slab(&self, size: usize) -> Result<Address> {
        retry_after_trim(|| self.device.allocate(self.kind, size), || self.trim())
    }

    /// Makes an allocation available again.
    ///
    /// # Safety
    /// The allocation is this pool's, and no unfinished work uses it.
    pub(crate) unsafe fn release(&self, allocation: Allocation) {
        let Source::Slab(id) = allocation.source else { return };
        let mut slabs = self.slabs.lock();
        slabs.put(id, allocation.address);
        if slabs.idle_bytes > self.idle_limit {
            drop(slabs);
            self.evict_until(|slabs| slabs.idle_bytes <= self.idle_limit);
        }
    }

    /// Gives every unused slab back to the driver. Returns whether there was one.
    pub(crate) fn trim(&self) -> bool {
        self.evict_until(|slabs| slabs.idle_bytes == 0)
    }

    /// Frees unused slabs, oldest first, until `enough` is true. Returns whether it freed any.
    fn evict_until(&self, enough: impl Fn(&Slabs) -> bool) -> bool {
        let mut any = false;
        loop {
            let mut slabs = self.slabs.lock();
            let Some(slab) = (!enough(&slabs)).then(|| slabs.evict()).flatten() else { return any };
            drop(slabs);
            // The error is ignored: no data is lost, and a broken device will fail the next real
            // work.
            // SAFETY: no allocation of this slab is in use, and the slab has left the pool.
            let _ = unsafe { self.device.free(self.kind, slab.address, slab.size) };
            any = true;
        }
    }
}

impl Drop for SlabPool {
    /// Slabs that are still in use are leaked, because the device may be writing to them.
    fn drop(&mut self) {
        self.trim();
    }
}
