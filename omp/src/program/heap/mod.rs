//! The memory behind `malloc` in kernels, which all the images on a device share.
//!
//! There are two kinds of `malloc`. One is in LLVM's device runtime on AMD, and works within a
//! range that is [`leased`] to its image. The other is a call to the host, which the RPC server
//! serves.

mod leased;
#[cfg(feature = "std")]
mod served;
mod space;

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use offramp_core::hal::DeviceInfo;
use offramp_core::sync::Mutex;
use offramp_core::{Allocation, Context, Result};

pub(super) use self::leased::LeasedHeap;
#[cfg(feature = "std")]
pub(super) use self::served::ServedHeap;

/// The size of a heap for LLVM's device runtime or C library, unless `LIBOMPTARGET_HEAP_SIZE` is
/// set. It is generous, because one of LLVM's allocators never frees.
pub(super) fn default_size_for_llvm(device: &DeviceInfo) -> usize {
    (device.memory_bytes / 64).min(512 << 20) as usize
}

/// A device's two heaps. Each is empty until an image needs it, and both are freed along with the
/// last image that has needed either.
pub(super) struct Heaps {
    /// For the allocator in LLVM's device runtime on AMD.
    leased: Mutex<Vec<leased::Block>>,
    /// For `malloc` through RPC.
    #[cfg(feature = "std")]
    served: Mutex<Vec<served::Block>>,
    /// The allocations from the context's pool that are behind the blocks of both heaps.
    memory: Mutex<Vec<Allocation>>,
    context: Arc<Context>,
}

impl Heaps {
    /// The heaps of a context. They are made if no image has them.
    pub(super) fn of(context: &Arc<Context>) -> Arc<Self> {
        // The `Once` is there because a lock cannot be a constant under loom.
        static BY_CONTEXT: spin::Once<Mutex<BTreeMap<usize, Weak<Heaps>>>> = spin::Once::new();
        let mut all = BY_CONTEXT.call_once(Mutex::default).lock();
        all.retain(|_, heaps| heaps.strong_count() > 0);
        // Heaps keep their context alive, so no other context can have the same address while they
        // exist.
        let known = all.entry(Arc::as_ptr(context).addr()).or_default();
        known.upgrade().unwrap_or_else(|| {
            let heaps = Arc::new(Self {
                leased: Mutex::default(),
                #[cfg(feature = "std")]
                served: Mutex::default(),
                memory: Mutex::default(),
                context: Arc::clone(context),
            });
            *known = Arc::downgrade(&heaps);
            heaps
        })
    }

    /// Allocates device memory that lasts as long as the heaps do.
    fn reserve(&self, size: usize) -> Result<space::RangeAllocator> {
        let memory = self.context.allocate(size, 16).map_err(|error| {
            error.context("cannot make the device's heap; lower LIBOMPTARGET_HEAP_SIZE")
        })?;
        let start = memory.address();
        self.memory.lock().push(memory);
        Ok(space::RangeAllocator::new(start..start + size as u64))
    }
}

impl Drop for Heaps {
    fn drop(&mut self) {
        #[cfg(feature = "std")]
        self.shrink();
        for memory in self.memory.get_mut().drain(..) {
            // SAFETY: every program that used the heaps has gone, after its kernels finished.
            unsafe { self.context.release(memory) };
        }
    }
}
