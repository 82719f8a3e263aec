//! Where a construct's new data goes on the device. Small items share a block, so that they cost
//! one allocation and one copy each way.

use alloc::vec::Vec;

use offramp_core::Allocation;
use offramp_core::hal::{ALLOCATION_ALIGNMENT, Address};

use crate::Name;

const LARGEST_PACKED: usize = 64 << 10;
/// Also bounds what one long-lived item can keep from being reused.
const LARGEST_BLOCK: usize = 512 << 10;

/// Room that is wanted: `size` bytes that start `phase` past a multiple of `align`.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    size: usize,
    align: usize,
    phase: usize,
}

impl Shape {
    pub(super) fn plain(size: usize) -> Self {
        // Arrays start on a cache line whatever the host's allocator did.
        Self { size, align: if size < 256 { 16 } else { ALLOCATION_ALIGNMENT }, phase: 0 }
    }

    /// Room for a copy of host bytes. Their type is unknown, but cannot need more alignment than
    /// they and their base have, so the copy keeps both.
    pub(super) fn mirroring(base: usize, begin: usize, size: usize) -> Self {
        let alignment = |number: usize| 1 << number.trailing_zeros().min(16);
        // Alignment past a page is chance, unless the size is a multiple of it as a type's would be.
        let kept: usize = alignment(base).max(alignment(begin)).min(alignment(size).max(4096));
        Self { size, align: kept.max(Self::plain(size).align), phase: begin % kept }
    }
}

/// One allocation to make.
pub(crate) struct NewBlock {
    size: usize,
    align: usize,
    pub(super) packed: bool,
    /// The first item in it, for messages.
    pub(crate) name: Name,
    pub(crate) memory: Option<Allocation>,
    /// Its index in the table, and its first byte, once bound.
    pub(super) id: u32,
    pub(super) start: Address,
}

impl NewBlock {
    /// The size and alignment to ask for. Greater alignment is found within a larger allocation.
    pub(crate) fn request(&self) -> (usize, usize) {
        let align = self.align.min(ALLOCATION_ALIGNMENT);
        (self.size.saturating_add(self.align - align), align)
    }

    pub(super) fn aligned(&self, address: Address) -> Address {
        address.next_multiple_of(self.align as u64)
    }
}

#[derive(Default)]
pub(crate) struct Layout {
    pub(crate) blocks: Vec<NewBlock>,
    /// The packed block that is being filled.
    open: Option<usize>,
}

impl Layout {
    pub(super) fn clear(&mut self) {
        self.blocks.clear();
        self.open = None;
    }

    /// Finds room, and returns its block and offset.
    pub(super) fn place(&mut self, shape: Shape, name: Name, pack: bool) -> (u32, u64) {
        let Shape { size, align, phase } = shape;
        let packed = pack && size <= LARGEST_PACKED;
        if let Some(index) = self.open.filter(|_| packed) {
            let block = &mut self.blocks[index];
            let offset = block.size.saturating_sub(phase).next_multiple_of(align) + phase;
            if offset + size <= LARGEST_BLOCK {
                (block.size, block.align) = (offset + size, block.align.max(align));
                return (index as u32, offset as u64);
            }
        }
        if packed {
            self.open = Some(self.blocks.len());
        }
        let size = size.saturating_add(phase);
        self.blocks.push(NewBlock { size, align, packed, name, memory: None, id: 0, start: 0 });
        (self.blocks.len() as u32 - 1, phase as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(layout: &mut Layout, base: usize, begin: usize, size: usize) -> (u32, u64) {
        layout.place(Shape::mirroring(base, begin, size), Name::default(), true)
    }

    #[test]
    fn small_items_share_a_block_and_large_ones_do_not() {
        let mut layout = Layout::default();
        assert_eq!(place(&mut layout, 0x1008, 0x1008, 8), (0, 0));
        assert_eq!(place(&mut layout, 0x2010, 0x2010, 1 << 20), (1, 0));
        assert_eq!(place(&mut layout, 0x3010, 0x3010, 1024), (0, 256));
        assert_eq!(layout.blocks[0].request(), (1280, 256));
    }

    #[test]
    fn a_member_keeps_its_structures_alignment() {
        let mut layout = Layout::default();
        place(&mut layout, 0x1004, 0x1004, 20);
        let (_, offset) = place(&mut layout, 0x7400, 0x7404, 12);
        assert_eq!((offset, layout.blocks[0].align), (1024 + 4, 1024));
    }
}
