//! Allocates the buffers from which the GPU reads kernel arguments ("kernargs").
//!
//! Each signal keeps one buffer for the launches that it tracks. A signal is not reused before its
//! launch has finished, so neither is the buffer. A warm launch therefore allocates nothing.

use alloc::vec::Vec;

use offramp_core::Result;
use offramp_core::hal::Address;

use crate::hsa::Hsa;
use crate::memory::PoolAllocator;
use crate::topology::Gpu;

/// The smallest buffer, which holds the hidden arguments and 32 parameters. Every buffer is also
/// aligned to this.
const MIN_BUFFER: usize = 512;
const BLOCK: usize = 64 << 10;

#[derive(Clone, Copy, Default)]
pub(crate) struct Buffer {
    pub(crate) address: Address,
    pub(crate) size: usize,
}

/// Cuts buffers from larger blocks.
///
/// A buffer that a signal has outgrown is never reused. Each new buffer is at least twice as large
/// as the old one, so less memory is wasted than is in use.
pub(crate) struct KernargAllocator {
    hsa: &'static Hsa,
    pool: PoolAllocator,
    blocks: Vec<Address>,
    remaining: Buffer,
}

impl KernargAllocator {
    pub(crate) fn new(hsa: &'static Hsa, gpu: &Gpu) -> Self {
        let pool = PoolAllocator::kernargs(gpu);
        Self { hsa, pool, blocks: Vec::new(), remaining: Buffer::default() }
    }

    pub(crate) fn allocate(&mut self, size: usize) -> Result<Buffer> {
        let size = size.next_power_of_two().max(MIN_BUFFER);
        if self.remaining.size < size {
            let size = size.max(BLOCK);
            self.remaining = Buffer { address: self.pool.allocate(self.hsa, size)?, size };
            self.blocks.push(self.remaining.address);
        }
        let buffer = Buffer { size, ..self.remaining };
        self.remaining.address += size as u64;
        self.remaining.size -= size;
        Ok(buffer)
    }

    /// Frees every buffer.
    ///
    /// # Safety
    /// No buffer is used again, by the host or by unfinished work.
    pub(crate) unsafe fn free(&mut self) {
        for block in self.blocks.drain(..) {
            // SAFETY: the block came from a pool, and the caller promises that its buffers are
            // unused.
            unsafe { (self.hsa.api.hsa_amd_memory_pool_free)(block as _) };
        }
    }
}
