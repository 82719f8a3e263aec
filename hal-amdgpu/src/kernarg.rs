//! Room for kernel arguments.
//!
//! Each signal keeps one buffer for the launches that it tracks. A signal is not reused before its
//! launch has finished, so neither is the buffer, and a warm launch needs no allocator.

use alloc::vec::Vec;

use offramp_core::Result;
use offramp_core::hal::Address;

use crate::hsa::Hsa;
use crate::memory::PoolAllocator;
use crate::topology::Gpu;

/// Holds the hidden arguments and 32 parameters. Also the alignment of every buffer.
const MIN_BUFFER: usize = 512;
const BLOCK: usize = 64 << 10;

#[derive(Clone, Copy, Default)]
pub(crate) struct Buffer {
    pub(crate) address: Address,
    pub(crate) size: usize,
}

/// Cuts buffers from larger blocks. One that is outgrown is not taken back: sizes double, so that
/// wastes less than is in use.
pub(crate) struct KernargAllocator {
    hsa: &'static Hsa,
    pool: PoolAllocator,
    blocks: Vec<Address>,
    remaining: Buffer,
}

impl KernargAllocator {
    pub(crate) fn new(hsa: &'static Hsa, gpu: &Gpu) -> Self {
        Self {
            hsa,
            pool: PoolAllocator::kernargs(gpu),
            blocks: Vec::new(),
            remaining: Buffer::default(),
        }
    }

    pub(crate) fn allocate(&mut self, size: usize) -> Result<Buffer> {
        let size = size.next_power_of_two().max(MIN_BUFFER);
        if self.remaining.size < size {
            let size = size.max(BLOCK);
            self.remaining = Buffer { address: self.pool.allocate(self.hsa, size)?, size };
            self.blocks.push(self.remaining.address);
        }
        let address = self.remaining.address;
        self.remaining =
            Buffer { address: address + size as u64, size: self.remaining.size - size };
        Ok(Buffer { address, size })
    }

    /// # Safety
    /// No buffer is used again, by the host or by unfinished work.
    pub(crate) unsafe fn free(&mut self) {
        for block in self.blocks.drain(..) {
            // SAFETY: the caller's promise.
            unsafe { (self.hsa.api.hsa_amd_memory_pool_free)(block as _) };
        }
    }
}
