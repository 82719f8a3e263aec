//! The heap behind kernels' `malloc`.
//!
//! It is one region, as on hardware, where LLVM's device runtime gets away with reading a block
//! just after another warp has freed it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::context::Context;
use crate::memory::{Kind, Region};
use crate::status::{Result, Status, require};

const ALIGNMENT: u64 = 16;

pub(crate) struct Heap {
    size: u64,
    region: Option<Arc<Region>>,
    /// The start and end of each block in use.
    blocks: BTreeMap<u64, u64>,
}

impl Default for Heap {
    fn default() -> Self {
        Self { size: 8 << 20, region: None, blocks: BTreeMap::new() }
    }
}

impl Heap {
    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn resize(&mut self, size: u64) -> Result {
        require(self.region.is_none(), "a kernel that uses the heap has been launched")?;
        self.size = size;
        Ok(())
    }

    /// Takes the heap's memory, before the first kernel that can call `malloc`.
    pub(crate) fn reserve(&mut self, context: &Arc<Context>) -> Result {
        if self.region.is_none() {
            self.region = Some(Region::allocate(context, Kind::Heap, self.size.max(1))?);
        }
        Ok(())
    }

    pub(crate) fn release(&mut self) {
        self.region.take().inspect(|region| region.free());
    }

    /// Tries after the last block, and then in each gap.
    pub(crate) fn allocate(&mut self, size: u64) -> Option<u64> {
        let size = size.max(1).checked_next_multiple_of(ALIGNMENT)?;
        let first = self.region.as_ref()?.address;
        let top = self.blocks.last_key_value().map_or(first, |(_, &end)| end);
        let gap_starts = std::iter::once(&first).chain(self.blocks.values());
        let gaps = gap_starts.copied().zip(self.blocks.keys().copied());
        let mut gaps = std::iter::once((top, first + self.size)).chain(gaps);
        let (start, _) = gaps.find(|(start, end)| end - start >= size)?;
        self.blocks.insert(start, start + size);
        Some(start)
    }

    pub(crate) fn free(&mut self, address: u64) -> Result {
        if address == 0 || self.blocks.remove(&address).is_some() {
            return Ok(());
        }
        Err(Status::ILLEGAL_ADDRESS
            .because(format_args!("{address:#x} is not a block from malloc")))
    }
}
