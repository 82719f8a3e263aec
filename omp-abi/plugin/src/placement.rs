//! Keeps host data from getting the same device address twice in a row.
//!
//! When LLVM 16 unmaps an array of structures that has a mapper, it keeps its note of their attached
//! pointers. If the data that they point to comes back at the noted address, it skips the
//! attachment, and the kernel follows host pointers. A pool would cause that on every second pass.

use std::collections::HashMap;

use offramp_core::Result;
use offramp_core::hal::{ALLOCATION_ALIGNMENT, Address, MemoryKind};
use offramp_core::sync::Mutex;
use offramp_omp::Device;
use offramp_omp::observe::Site;

const SHIFT: usize = ALLOCATION_ALIGNMENT;
const MOST_REMEMBERED: usize = 1 << 21;

/// Where each host address was last put on one device.
#[derive(Default)]
pub(crate) struct Placements(Mutex<HashMap<usize, Address>>);

impl Placements {
    /// Allocates the copy of `size` bytes at `host`, with room to step aside.
    pub(crate) fn allocate(&self, device: &Device, host: usize, size: usize) -> Result<Address> {
        let roomy = size.max(1).saturating_add(SHIFT);
        let start = device.allocate(&Site::default(), MemoryKind::Device, roomy)?;
        let mut all = self.0.lock();
        if all.len() == MOST_REMEMBERED && !all.contains_key(&host) {
            all.clear();
        }
        let last = all.entry(host).or_default();
        *last = if *last == start { start + SHIFT as u64 } else { start };
        Ok(*last)
    }
}

/// The start of the device's allocation that was handed out as `address`, if it has one.
pub(crate) fn start_of(device: &Device, address: Address) -> Option<Address> {
    [address, address.wrapping_sub(SHIFT as u64)].into_iter().find(|&start| device.owns(start))
}
