//! Small allocations, cut from slabs.
//!
//! A size is rounded up to a class, and each slab serves one class. Slabs that nobody uses are kept
//! up to a limit, and the oldest go back to the driver first.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::{Allocation, Source};
use crate::hal::{ALLOCATION_ALIGNMENT, Address, Device, MemoryKind};
use crate::sync::Mutex;
use crate::{ErrorKind, Result, error};

const SMALLEST: usize = 32;
/// A larger class gets a slab for each allocation.
const LARGEST_SHARED: usize = 512 << 10;
/// Drivers hand out large memory in pages of this size.
const PAGE: usize = 2 << 20;

/// The size that a request is rounded up to. A multiple of a power of two stays one, so rounding
/// keeps alignment.
fn class_of(size: usize, kind: MemoryKind) -> usize {
    let size = size.max(SMALLEST);
    // Device memory is rounded no further than CUDA would. Staging buffers are few and come in
    // every size, so four classes to each doubling let more copies reuse them.
    let coarsest = if kind == MemoryKind::Device { 512 } else { PAGE };
    size.next_multiple_of((1 << (size.ilog2() - 2)).clamp(16, coarsest))
}

/// The alignment of each allocation of a class.
fn alignment_of(class: usize, kind: MemoryKind) -> usize {
    if kind == MemoryKind::Device { 1 << class.trailing_zeros() } else { 1 }
}

#[derive(Default)]
struct Slab {
    address: Address,
    size: usize,
    class: usize,
    /// Bytes that are left unused at the start, to align the first allocation.
    skipped: usize,
    /// Bytes from the start that have been skipped, or handed out at some time.
    cut: usize,
    returned: Vec<u32>,
    live: usize,
    /// When it last became unused.
    idle_since: u64,
}

impl Slab {
    fn has_room(&self) -> bool {
        !self.returned.is_empty() || self.cut + self.class <= self.size
    }
}

#[derive(Default)]
struct Slabs {
    all: Vec<Slab>,
    vacant: Vec<u32>,
    /// For each class, the slabs with room.
    open: BTreeMap<usize, Vec<u32>>,
    held_bytes: usize,
    idle_bytes: usize,
    clock: u64,
}

impl Slabs {
    fn take(&mut self, class: usize) -> Option<Allocation> {
        let open = self.open.get_mut(&class)?;
        let id = *open.last()?;
        let slab = &mut self.all[id as usize];
        let offset = slab.returned.pop().map(|offset| offset as usize).unwrap_or_else(|| {
            slab.cut += class;
            slab.cut - class
        });
        if slab.live == 0 {
            self.idle_bytes -= slab.size;
        }
        slab.live += 1;
        if !slab.has_room() {
            open.pop();
        }
        let address = slab.address + offset as u64;
        Some(Allocation { address, size: class, source: Source::Slab(id) })
    }

    fn put(&mut self, id: u32, address: Address) {
        let slab = &mut self.all[id as usize];
        if !slab.has_room() {
            self.open.entry(slab.class).or_default().push(id);
        }
        slab.returned.push((address - slab.address) as u32);
        slab.live -= 1;
        if slab.live == 0 {
            // Starting from the front again gives neighbours in time neighbouring addresses.
            slab.returned.clear();
            slab.cut = slab.skipped;
            self.clock += 1;
            slab.idle_since = self.clock;
            self.idle_bytes += slab.size;
        }
    }

    /// Takes in a slab whose size is already counted in `held_bytes`.
    fn add(&mut self, address: Address, size: usize, class: usize, align: usize) {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.all.push(Slab::default());
            self.all.len() as u32 - 1
        });
        let skipped = (address.next_multiple_of(align as u64) - address) as usize;
        self.all[id as usize] =
            Slab { address, size, class, skipped, cut: skipped, ..Slab::default() };
        self.open.entry(class).or_default().push(id);
        self.idle_bytes += size;
    }

    /// Takes out the slab that has been unused for longest.
    fn evict(&mut self) -> Option<Slab> {
        let with_room = self.open.values().flatten().copied();
        let id = with_room
            .filter(|&id| self.all[id as usize].live == 0)
            .min_by_key(|&id| self.all[id as usize].idle_since)?;
        let slab = core::mem::take(&mut self.all[id as usize]);
        let open = self.open.get_mut(&slab.class)?;
        open.retain(|&other| other != id);
        if open.is_empty() {
            self.open.remove(&slab.class);
        }
        self.vacant.push(id);
        self.idle_bytes -= slab.size;
        self.held_bytes -= slab.size;
        Some(slab)
    }
}

/// How much a pool may keep.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// Bytes in slabs that nobody uses.
    pub(crate) idle: usize,
    /// Bytes in all slabs.
    pub(crate) total: usize,
}

pub(crate) struct SlabPool {
    device: Arc<dyn Device>,
    kind: MemoryKind,
    limits: Limits,
    /// Never held across a driver call.
    slabs: Mutex<Slabs>,
}

impl SlabPool {
    pub(crate) fn new(device: Arc<dyn Device>, kind: MemoryKind, limits: Limits) -> Self {
        Self { device, kind, limits, slabs: Mutex::default() }
    }

    /// Allocates a few megabytes at most, at a multiple of `align`. That is a power of two, and
    /// for pinned memory no more than [`ALLOCATION_ALIGNMENT`].
    pub(crate) fn allocate(&self, size: usize, align: usize) -> Result<Allocation> {
        let class = class_of(size.max(1).next_multiple_of(align), self.kind);
        let cached = self.slabs.lock().take(class);
        cached.map_or_else(|| self.grow(class), Ok)
    }

    #[cold]
    fn grow(&self, class: usize) -> Result<Allocation> {
        let align = alignment_of(class, self.kind);
        let least = class + align.saturating_sub(ALLOCATION_ALIGNMENT);
        let preferred = match self.kind {
            MemoryKind::Device => (class * 64).clamp(64 << 10, LARGEST_SHARED),
            _ if class > LARGEST_SHARED => class,
            _ => (class * 256).clamp(256 << 10, PAGE),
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

    fn new_slab(&self, size: usize) -> Result<Address> {
        let fits = |slabs: &Slabs| slabs.held_bytes.saturating_add(size) <= self.limits.total;
        self.evict_until(fits);
        let mut slabs = self.slabs.lock();
        if !fits(&slabs) {
            return Err(error!(OutOfMemory, "{size} more bytes would pass the pool's limit"));
        }
        slabs.held_bytes += size;
        drop(slabs);
        self.ask_driver(size).inspect_err(|_| self.slabs.lock().held_bytes -= size)
    }

    fn ask_driver(&self, size: usize) -> Result<Address> {
        match self.device.allocate(self.kind, size) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.trim() => {
                self.device.allocate(self.kind, size)
            }
            result => result,
        }
    }

    /// # Safety
    /// The allocation is this pool's, and no unfinished work uses it.
    pub(crate) unsafe fn release(&self, allocation: Allocation) {
        let Source::Slab(id) = allocation.source else { return };
        let mut slabs = self.slabs.lock();
        slabs.put(id, allocation.address);
        if slabs.idle_bytes > self.limits.idle {
            drop(slabs);
            self.evict_until(|slabs| slabs.idle_bytes <= self.limits.idle);
        }
    }

    /// Gives every unused slab back to the driver. Returns whether there was one.
    pub(crate) fn trim(&self) -> bool {
        self.evict_until(|slabs| slabs.idle_bytes == 0)
    }

    fn evict_until(&self, enough: impl Fn(&Slabs) -> bool) -> bool {
        let mut any = false;
        loop {
            let mut slabs = self.slabs.lock();
            let Some(slab) = (!enough(&slabs)).then(|| slabs.evict()).flatten() else { return any };
            drop(slabs);
            // A failed free loses no data, and whatever broke the device fails the next real work.
            // SAFETY: nothing was handed out of this slab, and it has left the pool.
            let _ = unsafe { self.device.free(self.kind, slab.address, slab.size) };
            any = true;
        }
    }
}

impl Drop for SlabPool {
    /// Slabs still in use are left alone: the device may be writing to them.
    fn drop(&mut self) {
        self.trim();
    }
}
