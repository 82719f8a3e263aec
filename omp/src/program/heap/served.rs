//! The heap from which RPC servers answer `malloc`.
//!
//! A server must not call the driver: that could block behind another thread's wait for the very
//! kernel that is asking. So a block is set aside when an image is loaded. If the heap has to grow,
//! another thread calls the driver, and the server waits for it only so long.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering};
use core::time::Duration;

use offramp_core::hal::{Address, MemoryKind};
use offramp_core::sync::Backoff;
use offramp_core::{Result, platform};
use offramp_rpc::DeviceHeap;

use super::Heaps;
use super::space::{RangeAllocator, SLAB};
use crate::program::abi::Loading;

/// The least by which the heap grows.
const GROWTH: u64 = 64 << 20;
/// How long a server waits for the driver before `malloc` fails.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// One allocation of the heap.
pub(super) struct Block {
    space: RangeAllocator,
    size: usize,
    /// The block's start, if it was added while a kernel ran. Such a block is freed once it is
    /// empty.
    added_at: Option<Address>,
    /// For each allocation, the identity of the [`ServedHeap`] that made it.
    owners: BTreeMap<Address, u64>,
}

impl Heaps {
    /// Frees the added blocks that are empty. This calls the driver, so a server must not call it.
    pub(in crate::program) fn shrink(&self) {
        let is_spare = |block: &mut Block| block.added_at.is_some() && block.owners.is_empty();
        let spare: Vec<Block> = self.served.lock().extract_if(.., is_spare).collect();
        for (start, size) in spare.iter().filter_map(|block| Some((block.added_at?, block.size))) {
            // SAFETY: the block came from this device, and kernels have freed all that was in it.
            let _ = unsafe { self.context.device().free(MemoryKind::Device, start, size) };
        }
    }

    /// Adds a block, and allocates `bytes` in it. This bypasses the pool, which may wait for
    /// kernels.
    fn grow(&self, bytes: u64, owner: u64) -> Option<Address> {
        // One extra slab leaves room to align the allocation.
        let size = usize::try_from(bytes.checked_add(SLAB)?.max(GROWTH)).ok()?;
        let start = self.context.device().allocate(MemoryKind::Device, size).ok()?;
        let space = RangeAllocator::new(start..start + size as u64);
        let mut block = Block { space, size, added_at: Some(start), owners: BTreeMap::new() };
        let address = block.allocate(bytes, owner);
        self.served.lock().push(block);
        address
    }
}

impl Block {
    fn allocate(&mut self, bytes: u64, owner: u64) -> Option<Address> {
        self.space.allocate(bytes).inspect(|&address| _ = self.owners.insert(address, owner))
    }
}

/// One image's use of the heap. Dropping it frees what the image has allocated.
pub(in crate::program) struct ServedHeap {
    identity: u64,
    /// False if the user has fixed the heap's size.
    may_grow: bool,
    /// Where the thread that last asked the driver for a block puts its result.
    last_growth: Option<Arc<spin::Once<Option<Address>>>>,
    heaps: Arc<Heaps>,
}

impl ServedHeap {
    /// Sets aside a block of the size that the user has fixed, or else of `default_size` bytes,
    /// unless the heap already has one that large.
    pub(in crate::program) fn new(loading: &Loading<'_>, default_size: usize) -> Result<Self> {
        static NEXT_IDENTITY: AtomicU64 = AtomicU64::new(0);
        let heaps = Heaps::of(&loading.memory.context);
        let fixed_size = loading.settings.heap_size;
        let size = fixed_size.unwrap_or(default_size);
        let suffices = |block: &Block| block.added_at.is_none() && block.size >= size;
        if !heaps.served.lock().iter().any(suffices) {
            let space = heaps.reserve(size)?;
            let block = Block { space, size, added_at: None, owners: BTreeMap::new() };
            heaps.served.lock().push(block);
        }
        let identity = NEXT_IDENTITY.fetch_add(1, Ordering::Relaxed);
        Ok(Self { identity, may_grow: fixed_size.is_none(), last_growth: None, heaps })
    }

    /// Has a new thread grow the heap, and waits a limited time for it. This fails at once if the
    /// previous such thread is still stuck in the driver.
    fn grow(&mut self, bytes: u64) -> Option<Address> {
        if !self.may_grow || self.last_growth.as_ref().is_some_and(|last| !last.is_completed()) {
            return None;
        }
        let result = Arc::new(spin::Once::new());
        let platform = platform::current();
        let for_thread = Arc::clone(&result);
        let heaps = Arc::clone(&self.heaps);
        let owner = self.identity;
        let ask = move || _ = for_thread.call_once(|| heaps.grow(bytes, owner));
        platform.spawn("offramp-heap", Box::new(ask)).ok()?;
        let result = self.last_growth.insert(result);
        let deadline = platform.now() + LONGEST_WAIT;
        let mut backoff = Backoff::new(Duration::ZERO);
        while !result.is_completed() && platform.now() < deadline {
            backoff.pause();
        }
        *result.get()?
    }
}

impl DeviceHeap for ServedHeap {
    fn allocate(&mut self, bytes: u64) -> Option<Address> {
        let owner = self.identity;
        let allocated =
            self.heaps.served.lock().iter_mut().find_map(|block| block.allocate(bytes, owner));
        allocated.or_else(|| self.grow(bytes))
    }

    fn free(&mut self, address: Address) {
        for block in self.heaps.served.lock().iter_mut() {
            if block.owners.remove(&address).is_some() {
                block.space.free(address);
            }
        }
    }

    fn is_allocated(&self, address: Address) -> Option<bool> {
        Some(self.heaps.served.lock().iter().any(|block| block.owners.contains_key(&address)))
    }
}

impl Drop for ServedHeap {
    fn drop(&mut self) {
        for Block { space, owners, .. } in self.heaps.served.lock().iter_mut() {
            let ours = owners.extract_if(.., |_, owner| *owner == self.identity);
            ours.for_each(|(address, _)| space.free(address));
        }
    }
}
