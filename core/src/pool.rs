//! Memory of every size, kept for reuse so that a warm program never calls the driver for it.
//!
//! Small sizes are rounded up to a class and cut from slabs. A large size gets a slab to itself.
//! Slabs that nobody uses are kept up to a limit, and the oldest go back first.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use crate::hal::{ALLOCATION_ALIGNMENT, Address, Device, MemoryKind};
use crate::sync::Mutex;
use crate::{ErrorKind, Result, error};

const SMALLEST: usize = 32;
const LARGEST_SHARED: usize = 512 << 10;
/// Drivers hand out large memory in pages of this size.
const PAGE: usize = 2 << 20;
/// Stands for the slab of an allocation that came straight from the driver.
const UNPOOLED: u32 = u32::MAX;

/// Device memory from [`Context::allocate`](crate::Context::allocate).
#[derive(Debug)]
#[must_use = "memory is only reused once it is given to `Context::release`"]
pub struct Allocation {
    address: Address,
    size: usize,
    slab: u32,
}

impl Allocation {
    /// Its first byte.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its size, which is at least what was asked for.
    pub fn size(&self) -> usize {
        self.size
    }
}

/// The size that a request is rounded up to: four classes to each doubling, and whole pages for
/// what is large. A multiple of a power of two stays one, so rounding keeps alignment.
fn class_of(size: usize) -> Option<usize> {
    let size = size.max(SMALLEST);
    size.checked_next_multiple_of((1 << (size.ilog2() - 2)).clamp(16, PAGE))
}

#[derive(Default)]
struct Slab {
    address: Address,
    size: usize,
    class: usize,
    /// Bytes from the start that have been handed out at some time.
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
        Some(Allocation { address: slab.address + offset as u64, size: class, slab: id })
    }

    fn put(&mut self, allocation: &Allocation) {
        let slab = &mut self.all[allocation.slab as usize];
        if !slab.has_room() {
            self.open.entry(slab.class).or_default().push(allocation.slab);
        }
        slab.returned.push((allocation.address - slab.address) as u32);
        slab.live -= 1;
        if slab.live == 0 {
            // Starting from the front again gives neighbours in time neighbouring addresses.
            slab.returned.clear();
            slab.cut = 0;
            self.clock += 1;
            slab.idle_since = self.clock;
            self.idle_bytes += slab.size;
        }
    }

    /// Takes in a slab whose size is already counted in `held_bytes`.
    fn add(&mut self, address: Address, size: usize, class: usize) {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.all.push(Slab::default());
            self.all.len() as u32 - 1
        });
        self.all[id as usize] = Slab { address, size, class, ..Slab::default() };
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
    /// Larger requests go straight to the driver and back.
    pub(crate) largest: usize,
    /// Bytes in slabs that nobody uses.
    pub(crate) idle: usize,
    /// Bytes in all slabs.
    pub(crate) total: usize,
}

pub(crate) struct Pool {
    device: Arc<dyn Device>,
    kind: MemoryKind,
    limits: Limits,
    /// Never held across a driver call.
    slabs: Mutex<Slabs>,
}

impl Pool {
    pub(crate) fn new(device: Arc<dyn Device>, kind: MemoryKind, limits: Limits) -> Self {
        Self { device, kind, limits, slabs: Mutex::default() }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.limits.largest > 0
    }

    /// Allocates at a multiple of `align`, a power of two up to [`ALLOCATION_ALIGNMENT`].
    pub(crate) fn allocate(&self, size: usize, align: usize) -> Result<Allocation> {
        debug_assert!(align.is_power_of_two() && align <= ALLOCATION_ALIGNMENT);
        let size = size.max(1);
        match size.checked_next_multiple_of(align).and_then(class_of) {
            Some(class) if size <= self.limits.largest => {
                let cached = self.slabs.lock().take(class);
                cached.map_or_else(|| self.grow(class), Ok)
            }
            _ => Ok(Allocation { address: self.ask_driver(size)?, size, slab: UNPOOLED }),
        }
    }

    #[cold]
    fn grow(&self, class: usize) -> Result<Allocation> {
        let roomy =
            if class > LARGEST_SHARED { class } else { (class * 256).clamp(256 << 10, PAGE) };
        let (address, size) = match self.new_slab(roomy) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && roomy > class => {
                (self.new_slab(class)?, class)
            }
            result => (result?, roomy),
        };
        let mut slabs = self.slabs.lock();
        slabs.add(address, size, class);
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
        if allocation.slab == UNPOOLED {
            // SAFETY: the caller's promise.
            return unsafe { self.free(allocation.address, allocation.size) };
        }
        let mut slabs = self.slabs.lock();
        slabs.put(&allocation);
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
            // SAFETY: nothing was handed out of this slab, and it has left the pool.
            unsafe { self.free(slab.address, slab.size) };
            any = true;
        }
    }

    /// # Safety
    /// As [`Device::free`].
    unsafe fn free(&self, address: Address, size: usize) {
        // A failed free loses no data, and whatever broke the device fails the next real work.
        // SAFETY: the caller's promise.
        let _ = unsafe { self.device.free(self.kind, address, size) };
    }
}

impl Drop for Pool {
    /// Slabs still in use are left alone: the device may be writing to them.
    fn drop(&mut self) {
        self.trim();
    }
}
