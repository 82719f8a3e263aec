//! The heap for the allocator in LLVM's device runtime on AMD, from clang 18 to 21.
//!
//! That allocator only advances a cursor and never frees, and each image has a cursor of its own. A
//! heap for each image would waste memory, so the free part of one heap is *leased* to one image at
//! a time. Before another image launches a kernel, the holder's cursor is read, and the space that
//! the holder has not used is leased to the other image.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering};
use core::time::Duration;

use offramp_core::hal::{Address, Global};
use offramp_core::sync::Backoff;
use offramp_core::{Context, ErrorKind, Result, Watch, platform};

use super::space::RangeAllocator;
use super::{Heaps, default_size_for_llvm};
use crate::program::abi::Loading;
use crate::program::memory::{read_word, write};

/// How long a launch waits for the holder's kernels to end. They may be waiting for that very
/// launch, so after this time the heap gets another block instead.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
/// A heap that does not fit is made smaller, but not once it is down to this size.
const SMALLEST: usize = 1 << 20;

/// The allocator of one image.
struct Allocator {
    /// The image's variable that holds the cursor and the limit.
    descriptor: Global,
    /// Knows whether the image's kernels are running.
    watch: Arc<Watch>,
    /// How many launches rely on the lease and may not be known to `watch` yet.
    launching: AtomicUsize,
}

/// One allocation of the heap. It has at most one lease at a time.
pub(super) struct Block {
    space: RangeAllocator,
    /// The holder of the lease, and the range that it may allocate from.
    lease: Option<(Arc<Allocator>, Range<Address>)>,
    /// The start of what was allocated under each earlier lease, and the image that it belongs to.
    used: Vec<(Address, Arc<Allocator>)>,
}

impl Block {
    fn new(space: RangeAllocator) -> Self {
        Self { space, lease: None, used: Vec::new() }
    }

    fn is_held_by(&self, allocator: &Arc<Allocator>) -> bool {
        self.lease.as_ref().is_some_and(|(holder, _)| Arc::ptr_eq(holder, allocator))
    }

    /// Ends the lease, unless its holder may be allocating. Returns whether the block has no lease
    /// now.
    fn end_lease(&mut self, context: &Context) -> Result<bool> {
        let Some((holder, range)) = &self.lease else { return Ok(true) };
        if holder.launching.load(Ordering::Acquire) > 0 || !holder.watch.has_finished()? {
            return Ok(false);
        }
        // The descriptor's first word is the cursor.
        let end = read_word(context, holder.descriptor)?.clamp(range.start, range.end);
        self.space.truncate(range.start, end);
        if end > range.start {
            self.used.push((range.start, Arc::clone(holder)));
        }
        self.lease = None;
        Ok(true)
    }

    /// Leases the block's largest free range to `allocator`.
    fn start_lease(&mut self, context: &Context, allocator: &Arc<Allocator>) -> Result<()> {
        let range = self.space.allocate_largest();
        let Global { address, size } = allocator.descriptor;
        // The device runtime measures the heap's size from the descriptor's own address, and not
        // from the cursor.
        let reach = range.end.wrapping_sub(address);
        write(context, address, &[range.start, reach], size)
            .inspect_err(|_| self.space.free(range.start))?;
        self.lease = Some((Arc::clone(allocator), range));
        Ok(())
    }
}

/// One image's use of the heap. Dropping it frees what the image has allocated.
pub(in crate::program) struct LeasedHeap {
    allocator: Arc<Allocator>,
    block_size: usize,
    heaps: Arc<Heaps>,
}

impl LeasedHeap {
    /// The heap's first user allocates it now, because the program may fill the device later.
    pub(in crate::program) fn new(loading: &Loading<'_>, descriptor: Global) -> Result<Self> {
        let heaps = Heaps::of(&loading.memory.context);
        let block_size = loading.settings.heap_size.unwrap_or(default_size_for_llvm(&loading.info));
        let watch = Arc::clone(&loading.watch);
        let allocator = Arc::new(Allocator { descriptor, watch, launching: AtomicUsize::new(0) });
        let mut blocks = heaps.leased.lock();
        if blocks.is_empty() {
            let mut block = Block::new(reserve_what_fits(&heaps, block_size)?);
            block.start_lease(&heaps.context, &allocator)?;
            blocks.push(block);
        }
        drop(blocks);
        Ok(Self { allocator, block_size, heaps })
    }

    /// Calls `launch` while the image holds a lease. `launch` must tell the image's watch of its
    /// kernel.
    pub(in crate::program) fn with_lease(&self, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        // The lock stays held during any wait, so that the holder cannot keep launching new
        // kernels.
        let mut blocks = self.heaps.leased.lock();
        if !blocks.iter().any(|block| block.is_held_by(&self.allocator)) {
            let free = self.find_free_block(&mut blocks)?;
            blocks[free].start_lease(&self.heaps.context, &self.allocator)?;
        }
        self.allocator.launching.fetch_add(1, Ordering::Relaxed);
        drop(blocks);
        let launched = launch();
        self.allocator.launching.fetch_sub(1, Ordering::Release);
        launched
    }

    /// Waits until some block's lease can be ended, or adds a block, and returns the block's index.
    #[cold]
    fn find_free_block(&self, blocks: &mut Vec<Block>) -> Result<usize> {
        let clock = platform::current();
        let mut backoff = Backoff::new(Duration::ZERO);
        let mut deadline = clock.now() + LONGEST_WAIT;
        loop {
            for (index, block) in blocks.iter_mut().enumerate() {
                if block.end_lease(&self.heaps.context)? {
                    return Ok(index);
                }
            }
            if clock.now() >= deadline {
                match self.heaps.reserve(self.block_size) {
                    Ok(space) => blocks.push(Block::new(space)),
                    Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                    Err(_) => deadline = clock.now() + LONGEST_WAIT,
                }
            }
            backoff.pause();
        }
    }
}

/// Allocates a heap of `size` bytes, or a smaller one if that does not fit. Most images that could
/// allocate never do, so they must still load on a device that is nearly full.
fn reserve_what_fits(heaps: &Heaps, mut size: usize) -> Result<RangeAllocator> {
    loop {
        match heaps.reserve(size) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && size > SMALLEST => size /= 4,
            reserved => return reserved,
        }
    }
}

impl Drop for LeasedHeap {
    fn drop(&mut self) {
        for block in self.heaps.leased.lock().iter_mut() {
            let is_ours = |owner: &Arc<Allocator>| Arc::ptr_eq(owner, &self.allocator);
            let leased = block.lease.take_if(|(holder, _)| is_ours(holder));
            let used = block.used.extract_if(.., |(_, owner)| is_ours(owner));
            for start in used.map(|(start, _)| start).chain(leased.map(|(_, range)| range.start)) {
                block.space.free(start);
            }
        }
    }
}
