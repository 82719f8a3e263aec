//! Room for kernel arguments.
//!
//! Each signal keeps one buffer for the launches that it tracks. A signal is not reused before its
//! launch has finished, so neither is the buffer, and a warm launch needs no allocator.

use alloc::vec::Vec;

use offramp_core::Result;
use offramp_core::hal::Address;

use crate::hsa::Hsa;
use crate::memory::Source;
use crate::topology::Gpu;

/// Holds the hidden arguments and 32 parameters. Also the alignment of every buffer.
const SMALLEST: usize = 512;
const BLOCK: usize = 64 << 10;

#[derive(Clone, Copy, Default)]
pub(crate) struct Buffer {
    pub(crate) address: Address,
    pub(crate) size: usize,
}

/// Cuts buffers from larger blocks. One that is outgrown is not taken back: sizes double, so that
/// wastes less than is in use.
pub(crate) struct Kernargs {
    hsa: &'static Hsa,
    source: Source,
    blocks: Vec<Address>,
    uncut: Buffer,
}

impl Kernargs {
    pub(crate) fn new(hsa: &'static Hsa, gpu: &Gpu) -> Self {
        Self { hsa, source: Source::kernargs(gpu), blocks: Vec::new(), uncut: Buffer::default() }
    }

    pub(crate) fn cut(&mut self, size: usize) -> Result<Buffer> {
        let size = size.next_power_of_two().max(SMALLEST);
        if self.uncut.size < size {
            let size = size.max(BLOCK);
            self.uncut = Buffer { address: self.source.allocate(self.hsa, size)?, size };
            self.blocks.push(self.uncut.address);
        }
        let address = self.uncut.address;
        self.uncut = Buffer { address: address + size as u64, size: self.uncut.size - size };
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
