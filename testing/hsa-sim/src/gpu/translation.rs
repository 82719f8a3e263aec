//! How one GPU's waves reach global memory.

use std::sync::atomic::Ordering::Relaxed;

use crate::isa::{self, GlobalMemory, Window};
use crate::memory::{GENERATION, Memory, Region};
use crate::pages::PAGE;
use crate::state;
use crate::topology::Grain;

const ENTRIES: usize = 16;
/// Compilers widen loads, knowing that a page does not end before this alignment.
const READ_ALIGNMENT: u64 = 64;

struct Entry {
    readable: Window,
    writable: Window,
    _keep_mapped: Option<Region>,
}

/// Coarse-grained host memory as the GPU sees it between system-scope fences.
struct Shadow {
    region: Region,
    original: Vec<u8>,
    current: Vec<u64>,
}

pub(super) struct Translation {
    gpu: usize,
    generation: u64,
    entries: Vec<Entry>,
    shadows: Vec<Shadow>,
}

impl Translation {
    pub(super) fn new(gpu: usize) -> Self {
        Self { gpu, generation: 0, entries: Vec::new(), shadows: Vec::new() }
    }

    /// Forgets the cached entries if any memory has been released or has changed its grants.
    pub(super) fn refresh(&mut self) {
        let generation = GENERATION.load(Relaxed);
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.entries.clear();
        }
    }

    /// A system-scope fence: the host gets what kernels wrote, and kernels will read afresh.
    pub(super) fn synchronize(&mut self, memory: &Memory) {
        self.entries.clear();
        for Shadow { region, original, current } in self.shadows.drain(..) {
            let live = memory.is_live(&region);
            let current = current.iter().flat_map(|word| word.to_le_bytes());
            let bytes = current.skip(region.base as usize % 8).zip(original);
            for (address, (new, _)) in
                (region.base..).zip(bytes).filter(|(_, (new, old))| new != old)
            {
                if !live {
                    violation!(
                        "host memory was freed or unlocked before a kernel's writes reached it"
                    );
                }
                // SAFETY: the address lies in a region that is still live.
                unsafe { region.backing_of(address).write(new) };
            }
        }
    }

    /// Returns where the copy of the region starts. It keeps the region's alignment.
    fn shadow(&mut self, region: &Region) -> u64 {
        let skew = region.base as usize % 8;
        if let Some(shadow) = self.shadows.iter_mut().find(|it| it.region.base == region.base) {
            return shadow.current.as_mut_ptr() as u64 + skew as u64;
        }
        let size = region.size as usize;
        // SAFETY: the caller holds the lock, under which the region is live.
        let original =
            unsafe { std::slice::from_raw_parts(region.backing as *const u8, size) }.to_vec();
        let mut current = vec![0u64; (skew + size + READ_ALIGNMENT as usize).div_ceil(8)];
        let start = current.as_mut_ptr().cast::<u8>().wrapping_add(skew);
        // SAFETY: `current` has room for the region after the skew.
        unsafe { start.copy_from_nonoverlapping(original.as_ptr(), size) };
        self.shadows.push(Shadow { region: region.clone(), original, current });
        start as u64
    }

    fn walk(&mut self, address: u64, size: u64) -> Option<Entry> {
        let state = state::lock();
        let Some(region) = state.memory.find(address).filter(|it| it.gpus.contains(self.gpu))
        else {
            let start = address & !(PAGE - 1);
            let length = (address - start + size).next_multiple_of(PAGE);
            let window = Window::new(start, length, start);
            let entry = Entry { readable: window, writable: window, _keep_mapped: None };
            return state.memory.is_reached_by_xnack(start, length).then_some(entry);
        };
        let shadowed = region.is_on_host() && region.pool.grain == Grain::Coarse;
        let backing = if shadowed { self.shadow(region) } else { region.backing };
        let readable = (region.base + region.size).next_multiple_of(READ_ALIGNMENT) - region.base;
        Some(Entry {
            readable: Window::new(region.base, readable, backing),
            writable: Window::new(region.base, region.size, backing),
            _keep_mapped: Some(region.clone()),
        })
    }
}

impl GlobalMemory for Translation {
    fn window(&mut self, address: u64, size: u64, write: bool) -> Option<Window> {
        let fitting = |entry: &Entry| {
            Some(if write { entry.writable } else { entry.readable })
                .filter(|it| it.holds(address, size))
        };
        if let Some(window) = self.entries.iter().rev().find_map(fitting) {
            return Some(window);
        }
        let entry = self.walk(address, size)?;
        let window = fitting(&entry);
        if self.entries.len() == ENTRIES {
            self.entries.remove(0);
        }
        self.entries.push(entry);
        window
    }
}

pub(super) fn explain_fault(memory: &Memory, gpu: usize, address: u64) -> String {
    let offset = address as u32;
    let cause = match (address - u64::from(offset), memory.find(address)) {
        (isa::LDS_APERTURE, _) => return format!("byte {offset} of LDS, beyond the group's share"),
        (isa::PRIVATE_APERTURE, _) => return format!("private byte {offset}, beyond its stack"),
        (_, Some(region)) if !region.gpus.contains(gpu) => "has no access grant for this GPU",
        (_, Some(_)) => "is misaligned, is not code, or is too near the end of its allocation",
        (_, None) if memory.is_device_address(address) => "is outside every live allocation",
        (_, None) => "is not memory that HSA knows",
    };
    format!("{address:#x}, which {cause}")
}
