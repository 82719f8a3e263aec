//! Keeps mapped data from getting the same device address twice in a row, to avoid a bug in LLVM.
//!
//! When LLVM unmaps an array of structures that has a mapper, it keeps its record of their attached
//! pointers. If a pointer's data is mapped again at the recorded address, LLVM skips the
//! attachment, and the kernel follows a host pointer. A memory pool would cause that every time but
//! the first.

use std::collections::HashMap;

use offramp_core::Result;
use offramp_core::hal::{ALLOCATION_ALIGNMENT, Address, MemoryKind, QueueModel};
use offramp_core::sync::Mutex;
use offramp_omp::Device;
use offramp_omp::observe::Site;

/// How many addresses an allocation has room for. There are two to avoid, so one is always free.
const CHOICES: u64 = 3;
const ALIGNMENT: u64 = ALLOCATION_ALIGNMENT as u64;
/// On a GPU, larger data is not moved. It starts at the beginning of its allocation, as under
/// LLVM's plugin, because an IPC handle can only refer to that beginning.
const LARGEST_MOVED: usize = 8 << 10;
const MOST_REMEMBERED: usize = 1 << 21;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Host(usize),
    Allocation(Address),
}

/// The device address that was last handed out for each host address, and from each allocation.
#[derive(Default)]
pub(crate) struct Placements(Mutex<HashMap<Key, Address>>);

impl Placements {
    /// Allocates the device copy of `size` bytes at `host`. The allocation is padded, so that the
    /// copy can start at an address that was not used last time.
    pub(crate) fn allocate(&self, device: &Device, host: usize, size: usize) -> Result<Address> {
        if size > LARGEST_MOVED && device.info().queues != QueueModel::Immediate {
            return device.allocate(&Site::default(), MemoryKind::Device, size);
        }
        // No type needs more alignment than its size, so a step of this size keeps the data
        // aligned.
        let step = (size as u64).clamp(16, ALIGNMENT).next_power_of_two();
        let padded = size.max(1).saturating_add(((CHOICES - 1) * step) as usize);
        let start = device.allocate(&Site::default(), MemoryKind::Device, padded)?;

        let mut last = self.0.lock();
        if last.len() >= MOST_REMEMBERED {
            last.clear();
        }
        let keys = [Key::Host(host), Key::Allocation(start)];
        let taken = keys.each_ref().map(|key| last.get(key).copied());
        let mut choices = (0..CHOICES).map(|choice| start + choice * step);
        let address = choices.find(|&it| !taken.contains(&Some(it))).unwrap_or(start);
        last.extend(keys.map(|key| (key, address)));
        Ok(address)
    }
}

/// The start of the allocation that was handed out as `address`, if this device owns it.
pub(crate) fn start_of(device: &Device, address: Address) -> Option<Address> {
    let aligned = address - address % ALIGNMENT;
    (0..CHOICES)
        .map(|back| aligned.wrapping_sub(back * ALIGNMENT))
        .find(|&start| device.owns(start))
}
