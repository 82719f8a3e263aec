//! Device memory, kept for reuse so that a warm program never calls the driver for it.

mod blocks;
mod slabs;

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering};
use core::time::Duration;

use self::blocks::{Block, IdleBlocks, LIFETIME};
pub(crate) use self::slabs::{Limits, SlabPool};
use crate::hal::{ALLOCATION_ALIGNMENT, Address, Device, MemoryKind};
use crate::sync::Mutex;
use crate::{ErrorKind, Result, Settings, error, platform};

/// A larger allocation from [`Context::allocate`](crate::Context::allocate) is one of the driver's
/// own, as it is under LLVM's runtime. Programs rely on that: an IPC handle names a whole one.
pub const LARGEST_SHARED_ALLOCATION: usize = 8 << 10;

/// Device memory from [`Context::allocate`](crate::Context::allocate).
#[derive(Debug)]
#[must_use = "memory is only reused once it is given to `Context::release`"]
pub struct Allocation {
    address: Address,
    size: usize,
    source: Source,
}

#[derive(Debug)]
enum Source {
    Slab(u32),
    /// A block that starts `skipped` bytes before the allocation.
    Block {
        skipped: u32,
        repeated: bool,
    },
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

    fn block(&self) -> Option<Block> {
        let Source::Block { skipped, repeated } = self.source else { return None };
        let (start, size) = (self.address - u64::from(skipped), self.size + skipped as usize);
        Some(Block { start, size, repeated })
    }
}

/// Freed memory that work of the program's own may still be using.
#[derive(Default)]
struct Deferred {
    allocations: Vec<Allocation>,
    /// The bytes of the small ones, and of the others.
    bytes: [usize; 2],
}

/// Beyond these, small deferred allocations are worth a wait.
const MOST_DEFERRED_BYTES: usize = 16 << 20;
const MOST_DEFERRED: usize = 1 << 14;
const LARGEST_SMALL_BLOCK: usize = 64 << 10;

pub(crate) struct Pool {
    device: Arc<dyn Device>,
    /// Larger requests go straight to the driver and back.
    largest: usize,
    slabs: SlabPool,
    /// Never held across a driver call.
    blocks: Mutex<IdleBlocks>,
    deferred: Mutex<Deferred>,
    most_deferred: usize,
    /// A thread is giving back the blocks that stay unused. It changes under the lock of `blocks`.
    timer_runs: AtomicBool,
    /// Whether that thread may call the driver. It holds the lock while it does.
    timer_allowed: Mutex<bool>,
}

impl Pool {
    pub(crate) fn new(device: &Arc<dyn Device>, settings: &Settings) -> Arc<Self> {
        let total = usize::try_from(device.info().memory_bytes).unwrap_or(usize::MAX);
        let limit = settings.pool_limit.unwrap_or((total / 16).max(16 << 20));
        // A device that does not say how much memory it has still gets a pool.
        let reserve = limit.min(if total == 0 { usize::MAX } else { total / 128 });
        // A quarter of the reserve is for slabs, a quarter for deferred memory and half for blocks.
        let quarter = reserve / 4;
        let limits = Limits { idle: quarter, total: usize::MAX };
        let pool = Arc::new(Self {
            device: Arc::clone(device),
            largest: if limit == 0 { 0 } else { settings.pool_threshold.unwrap_or(usize::MAX) },
            slabs: SlabPool::new(Arc::clone(device), MemoryKind::Device, limits),
            blocks: Mutex::new(IdleBlocks::new(2 * quarter, limit - 2 * quarter)),
            deferred: Mutex::default(),
            most_deferred: quarter,
            timer_runs: AtomicBool::new(false),
            timer_allowed: Mutex::new(true),
        });
        let weak = Arc::downgrade(&pool);
        device.on_exhaustion(Arc::new(move || weak.upgrade().is_some_and(|pool| pool.trim())));
        pool
    }

    pub(crate) fn is_on(&self) -> bool {
        self.largest > 0
    }

    /// Allocates at a multiple of `align`, a power of two.
    pub(crate) fn allocate(&self, size: usize, align: usize) -> Result<Allocation> {
        let size = size.max(1);
        if size <= self.largest && size.max(align) <= LARGEST_SHARED_ALLOCATION {
            return self.retrying(|| self.slabs.allocate(size, align));
        }
        let padded = size.checked_add(align.saturating_sub(ALLOCATION_ALIGNMENT));
        let padded = padded.ok_or_else(|| error!(OutOfMemory, "out of memory"))?;
        let kept = self.blocks.lock().take(padded);
        let Block { start, size, repeated } = kept.map_or_else(|| self.new_block(padded), Ok)?;
        let address = start.next_multiple_of(align as u64);
        let skipped = (address - start) as u32;
        let source = Source::Block { skipped, repeated };
        Ok(Allocation { address, size: size - skipped as usize, source })
    }

    #[cold]
    fn new_block(&self, size: usize) -> Result<Block> {
        let repeated = self.blocks.lock().was_returned(size, platform::current().now());
        let start = self.retrying(|| self.device.allocate(MemoryKind::Device, size))?;
        Ok(Block { start, size, repeated })
    }

    /// Runs `work`, and again if it ran out of memory while the pool had some to give back.
    pub(crate) fn retrying<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        match work() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.trim() => work(),
            result => result,
        }
    }

    /// # Safety
    /// The allocation is this pool's, and no unfinished work uses it.
    pub(crate) unsafe fn release(self: &Arc<Self>, allocation: Allocation) {
        let Some(block) = allocation.block() else {
            // SAFETY: the caller's promise.
            return unsafe { self.slabs.release(allocation) };
        };
        if block.size > self.largest {
            return self.free(block);
        }
        self.blocks.lock().put(block, platform::current().now());
        if self.free_surplus(true) && !self.start_timer() {
            self.free_surplus(false);
        }
    }

    /// Takes in memory that may be reused only after the next wait for foreign work. True if that
    /// wait is due.
    ///
    /// # Safety
    /// The allocation is this pool's, and no unfinished work of a stream uses it.
    pub(crate) unsafe fn defer(&self, allocation: Allocation) -> bool {
        let mut deferred = self.deferred.lock();
        deferred.bytes[usize::from(allocation.size > LARGEST_SMALL_BLOCK)] += allocation.size;
        deferred.allocations.push(allocation);
        let [small, large] = deferred.bytes;
        small > MOST_DEFERRED_BYTES.min(self.most_deferred)
            || large > self.most_deferred
            || deferred.allocations.len() > MOST_DEFERRED
    }

    /// Waits for foreign work, and then releases the memory that was deferred before the wait.
    pub(crate) fn release_deferred(self: &Arc<Self>) {
        // SAFETY: `defer` was promised that no stream uses it, and foreign work has finished.
        self.after_foreign_work(|allocation| unsafe { self.release(allocation) });
    }

    fn after_foreign_work(&self, mut take: impl FnMut(Allocation)) {
        let Deferred { mut allocations, bytes } = core::mem::take(&mut *self.deferred.lock());
        if allocations.is_empty() {
            return;
        }
        let waited = self.device.wait_for_foreign_work().is_ok();
        if waited {
            allocations.drain(..).for_each(&mut take);
        }
        // The list goes back with its capacity, and after a failure with its contents.
        let mut deferred = self.deferred.lock();
        allocations.append(&mut deferred.allocations);
        deferred.allocations = allocations;
        if !waited {
            deferred.bytes = [0, 1].map(|class| deferred.bytes[class] + bytes[class]);
        }
    }

    /// Frees the blocks that are not to be kept. True if some stay that a timer has to end, and
    /// none runs; the caller then counts as that timer.
    fn free_surplus(&self, has_timer: bool) -> bool {
        loop {
            let mut blocks = self.blocks.lock();
            let Some(block) = blocks.surplus(platform::current().now(), has_timer) else {
                return blocks.exceeds_reserve() && !self.timer_runs.swap(true, Ordering::Relaxed);
            };
            drop(blocks);
            self.free(block);
        }
    }

    #[cold]
    fn start_timer(self: &Arc<Self>) -> bool {
        let weak = Arc::downgrade(self);
        let job = Box::new(move || Self::run_timer(&weak));
        let started = platform::current().spawn("offramp-pool", job).is_ok();
        if !started {
            self.timer_runs.store(false, Ordering::Relaxed);
        }
        started
    }

    /// The timer's thread, which ends once the pool is within its reserve.
    fn run_timer(pool: &Weak<Self>) {
        // A busy device is idle only for moments, so it is asked more often.
        const RETRY: Duration = Duration::from_millis(2);
        let mut was_idle = true;
        loop {
            platform::current().sleep(if was_idle { LIFETIME / 8 } else { RETRY });
            let Some(pool) = pool.upgrade() else { return };
            let allowed = pool.timer_allowed.lock();
            if !*allowed {
                return;
            }
            was_idle = !pool.blocks.lock().has_expired(platform::current().now());
            if !was_idle {
                pool.device.while_idle(&mut || {
                    was_idle = true;
                    pool.free_surplus(true);
                });
            }
            let blocks = pool.blocks.lock();
            if !blocks.exceeds_reserve() {
                return pool.timer_runs.store(false, Ordering::Relaxed);
            }
        }
    }

    /// Keeps the timer's thread from calling the driver again. False if it is in a call now.
    pub(crate) fn stop_timer(&self) -> bool {
        self.timer_allowed.try_lock().map(|mut allowed| *allowed = false).is_some()
    }

    /// Gives all unused memory back to the driver. Returns whether there was any.
    pub(crate) fn trim(&self) -> bool {
        let mut any = false;
        self.after_foreign_work(|allocation| {
            any = true;
            match allocation.block() {
                Some(block) => self.free(block),
                // SAFETY: as in `release_deferred`.
                None => unsafe { self.slabs.release(allocation) },
            }
        });
        let blocks = core::iter::from_fn(|| self.blocks.lock().pop());
        any | (blocks.map(|block| self.free(block)).count() > 0) | self.slabs.trim()
    }

    /// Frees a block that has left the pool, and that no unfinished work uses.
    fn free(&self, block: Block) {
        // A failed free loses no data, and whatever broke the device fails the next real work.
        // SAFETY: the block is the driver's allocation, and `release` was promised that it is idle.
        let _ = unsafe { self.device.free(MemoryKind::Device, block.start, block.size) };
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.trim();
    }
}
