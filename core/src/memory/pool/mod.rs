//! Keeps freed device memory for reuse, so that a warm program never calls the driver for memory.
//!
//! Small allocations are cut from slabs. Each larger one is a *block*: a whole allocation of the
//! driver's. The pool keeps a small *reserve* of unused memory for ever, and a timer thread frees
//! what stays unused beyond that.

mod blocks;
mod slabs;

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering};
use core::time::Duration;

use self::blocks::{Block, IdleBlocks, LIFETIME};
pub(crate) use self::slabs::SlabPool;
use crate::hal::{ALLOCATION_ALIGNMENT, Address, Device, MemoryKind};
use crate::sync::Mutex;
use crate::{ErrorKind, Result, Settings, error, platform};

/// The largest allocation that may share an allocation of the driver's with others.
///
/// A larger one gets its own, as it does under LLVM's runtime. Programs rely on that, because an
/// IPC handle names a whole allocation of the driver's.
#[doc(hidden)]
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
    /// The allocation is part of the slab with this index.
    Slab(u32),
    /// A block that starts `skipped` bytes before the allocation.
    Block { skipped: u32, repeated: bool },
}

impl Allocation {
    /// The address of the first byte.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The size in bytes, which is at least what was asked for.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The block that holds this allocation, unless it is part of a slab.
    fn block(&self) -> Option<Block> {
        let Source::Block { skipped, repeated } = self.source else { return None };
        let start = self.address - u64::from(skipped);
        let size = self.size + skipped as usize;
        Some(Block { start, size, repeated })
    }
}

/// Freed memory that cannot be reused yet, because the program's own CUDA or HIP work may still use
/// it.
#[derive(Default)]
struct Deferred {
    allocations: Vec<Allocation>,
    /// Two total sizes: that of the small allocations, and that of the others.
    bytes: [usize; 2],
}

/// When small deferred allocations exceed this size in all, the pool waits for foreign work so that
/// it can reuse them.
const MOST_DEFERRED_BYTES: usize = 16 << 20;
/// The pool also waits when more allocations than this are deferred.
const MOST_DEFERRED: usize = 1 << 14;
/// The largest deferred allocation that counts as small.
const LARGEST_SMALL_BLOCK: usize = 64 << 10;

/// Runs `work`. If it runs out of memory and `trim` says that it freed some, runs it once more.
fn retry_after_trim<T>(mut work: impl FnMut() -> Result<T>, trim: impl Fn() -> bool) -> Result<T> {
    match work() {
        Err(error) if error.kind() == ErrorKind::OutOfMemory && trim() => work(),
        result => result,
    }
}

/// The device memory of one context.
pub(crate) struct Pool {
    device: Arc<dyn Device>,
    /// The largest size that is pooled. Larger requests go straight to the driver, and back to it.
    largest: usize,
    slabs: SlabPool,
    /// This lock is never held across a driver call.
    blocks: Mutex<IdleBlocks>,
    deferred: Mutex<Deferred>,
    /// The share of the reserve that deferred memory may take.
    most_deferred: usize,
    /// The timer thread is running. This is set and cleared under the lock of `blocks`, unless the
    /// thread fails to start.
    timer_runs: AtomicBool,
    /// Whether the timer thread may call the driver. The thread holds this lock while it does.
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
        let pool = Arc::new(Self {
            device: Arc::clone(device),
            largest: if limit == 0 { 0 } else { settings.pool_threshold.unwrap_or(usize::MAX) },
            slabs: SlabPool::new(Arc::clone(device), MemoryKind::Device, quarter),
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

    /// Gets a block from the driver.
    #[cold]
    fn new_block(&self, size: usize) -> Result<Block> {
        let repeated = self.blocks.lock().was_returned(size, platform::current().now());
        let start = self.retrying(|| self.device.allocate(MemoryKind::Device, size))?;
        Ok(Block { start, size, repeated })
    }

    /// Runs `work`. If it runs out of memory and the pool has some to give back, runs it once more.
    pub(crate) fn retrying<T>(&self, work: impl FnMut() -> Result<T>) -> Result<T> {
        retry_after_trim(work, || self.trim())
    }

    /// Keeps an allocation for reuse, or frees it.
    ///
    /// # Safety
    /// The allocation is this pool's, and no unfinished work uses it.
    pub(crate) unsafe fn release(self: &Arc<Self>, allocation: Allocation) {
        let Some(block) = allocation.block() else {
            // SAFETY: the allocation is from this pool's slabs, and the caller says that no work
            // uses it.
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

    /// Takes an allocation that may be reused only after the next wait for foreign work. Returns
    /// true if so much has piled up that the caller should call `release_deferred` now.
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
        // SAFETY: the caller of `defer` promised that no stream uses the allocation, and foreign
        // work has finished.
        self.after_foreign_work(|allocation| unsafe { self.release(allocation) });
    }

    /// Waits for foreign work, and then hands each allocation that was deferred before the wait to
    /// `take`.
    fn after_foreign_work(&self, mut take: impl FnMut(Allocation)) {
        let Deferred { mut allocations, bytes } = core::mem::take(&mut *self.deferred.lock());
        if allocations.is_empty() {
            return;
        }
        let waited = self.device.wait_for_foreign_work().is_ok();
        if waited {
            allocations.drain(..).for_each(&mut take);
        }
        // Put the list back, so that its capacity is reused. If the wait failed, the list still has
        // its allocations.
        let mut deferred = self.deferred.lock();
        allocations.append(&mut deferred.allocations);
        deferred.allocations = allocations;
        if !waited {
            deferred.bytes = [0, 1].map(|class| deferred.bytes[class] + bytes[class]);
        }
    }

    /// Frees the blocks that are not worth keeping.
    ///
    /// Returns true if blocks beyond the reserve remain and no timer thread is running to free them
    /// later. `timer_runs` is then set, and the caller must start the thread.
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

    /// Starts the timer thread. Returns false if the platform cannot.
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

    /// The timer thread. It frees blocks that have stayed unused, and ends once the pool is within
    /// its reserve.
    fn run_timer(pool: &Weak<Self>) {
        // Blocks are freed only while the device is idle. A busy device is idle only for moments,
        // so it is tried more often.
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

    /// Keeps the timer thread from calling the driver again. Returns false, with nothing done, if
    /// it is in a driver call now.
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
                // SAFETY: no stream uses a deferred allocation, and foreign work has finished.
                None => unsafe { self.slabs.release(allocation) },
            }
        });
        let blocks = core::iter::from_fn(|| self.blocks.lock().pop());
        any | (blocks.map(|block| self.free(block)).count() > 0) | self.slabs.trim()
    }

    /// Frees a block that has left the pool, and that no unfinished work uses.
    fn free(&self, block: Block) {
        // The error is ignored: no data is lost, and a broken device will fail the next real work.
        // SAFETY: the block is one allocation of the driver's, and no work uses it.
        let _ = unsafe { self.device.free(MemoryKind::Device, block.start, block.size) };
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.trim();
    }
}
