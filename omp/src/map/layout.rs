//! Where a construct's new data goes on the device. Small items share a block, so that they cost
//! one allocation and one copy each way.

use alloc::vec::Vec;

use offramp_core::hal::{ALLOCATION_ALIGNMENT, Address};
use offramp_core::{Allocation, LARGEST_SHARED_ALLOCATION};

use crate::Name;

const LARGEST_PACKED: usize = 64 << 10;
/// Also bounds what one long-lived item can keep from being reused.
const LARGEST_BLOCK: usize = 512 << 10;
/// The alignment of the widest vector that a compiler may load from an array or structure.
const VECTOR: usize = 64;
/// Aligning a large block beyond what the driver does can cost a whole further page of the
/// driver's, so a region does it for this many blocks at most.
const MAX_PADDED: usize = 8;

/// How the items of one construct may be placed.
#[derive(Clone, Copy)]
pub(super) struct PlacementLimits {
    /// Items up to this size share blocks.
    largest_packed: usize,
    /// How many large items may be padded for their alignment. The others begin an allocation of
    /// the driver's, as they do under LLVM's runtime.
    max_padded: usize,
}

impl PlacementLimits {
    pub(super) fn for_region(pack: bool, is_host: bool) -> Self {
        let max_padded = if is_host { usize::MAX } else { MAX_PADDED };
        Self { largest_packed: if pack { LARGEST_PACKED } else { 0 }, max_padded }
    }

    pub(super) fn for_data(pack: bool, is_host: bool) -> Self {
        let largest_packed = if pack { LARGEST_SHARED_ALLOCATION } else { 0 };
        Self { largest_packed, max_padded: if is_host { usize::MAX } else { 0 } }
    }
}

/// Room that is wanted: `size` bytes that start `phase` past a multiple of `align`.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    size: usize,
    align: usize,
    phase: usize,
    /// The phase is needed for the members of a structure, and not just kept for speed.
    is_structure: bool,
}

impl Footprint {
    pub(super) fn plain(size: usize) -> Self {
        // Arrays start on a cache line whatever the host's allocator did.
        let align = if size < 256 { 16 } else { ALLOCATION_ALIGNMENT };
        Self { size, align, phase: 0, is_structure: false }
    }

    /// Room for a copy of host bytes. Their type is unknown, so the copy keeps all the alignment
    /// that a type of their size could need at their address.
    pub(super) fn mirroring(base: usize, begin: usize, size: usize, is_structure: bool) -> Self {
        let alignment = |number: usize| 1 << number.trailing_zeros().min(16);
        // A type's size is a multiple of its alignment. Members of a structure are aligned from its
        // base, and none of them is larger than all of them together.
        let for_members = if is_structure { VECTOR.max(1 << size.ilog2().min(12)) } else { VECTOR };
        let kept: usize =
            alignment(begin).min(alignment(size)).max(alignment(base).min(for_members));
        Self { size, align: kept.max(Self::plain(size).align), phase: begin % kept, is_structure }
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
    /// The size and alignment to ask for.
    pub(crate) fn request(&self) -> (usize, usize) {
        (self.size, self.align)
    }
}

/// Where something goes among a plan's new blocks.
#[derive(Clone, Copy, Default)]
pub(super) struct Placement {
    /// An index into [`Layout::blocks`].
    block: u32,
    /// It fits, since only a packed block has anything far from its start.
    offset: u32,
}

#[derive(Default)]
pub(crate) struct Layout {
    pub(crate) blocks: Vec<NewBlock>,
    /// The packed block that is being filled.
    open: Option<usize>,
    padded: usize,
}

impl Layout {
    pub(super) fn clear(&mut self) {
        self.blocks.clear();
        self.open = None;
        self.padded = 0;
    }

    /// Finds room, and returns its block and offset.
    pub(super) fn place(
        &mut self,
        footprint: Footprint,
        name: Name,
        limits: PlacementLimits,
    ) -> Placement {
        let Footprint { size, mut align, mut phase, is_structure } = footprint;
        let packed = size <= limits.largest_packed;
        if let Some(index) = self.open.filter(|_| packed) {
            let block = &mut self.blocks[index];
            let offset = block.size.saturating_sub(phase).next_multiple_of(align) + phase;
            if offset + size <= LARGEST_BLOCK {
                block.size = offset + size;
                block.align = block.align.max(align);
                return Placement { block: index as u32, offset: offset as u32 };
            }
        }
        if packed {
            self.open = Some(self.blocks.len());
        } else if size > LARGEST_SHARED_ALLOCATION && (align > ALLOCATION_ALIGNMENT || phase > 0) {
            if self.padded < limits.max_padded {
                self.padded += 1;
            } else {
                align = ALLOCATION_ALIGNMENT;
                phase = if is_structure { phase % align } else { 0 };
            }
        }
        let size = size.saturating_add(phase);
        self.blocks.push(NewBlock { size, align, packed, name, memory: None, id: 0, start: 0 });
        Placement { block: self.blocks.len() as u32 - 1, offset: phase as u32 }
    }

    /// The device address of a placement, once its block is bound.
    pub(super) fn address(&self, placement: Placement) -> Address {
        self.blocks[placement.block as usize].start + Address::from(placement.offset)
    }

    /// The table's index for the block of a placement, once that is bound.
    pub(super) fn block_id(&self, placement: Placement) -> u32 {
        self.blocks[placement.block as usize].id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(
        layout: &mut Layout,
        limits: PlacementLimits,
        base: usize,
        begin: usize,
        size: usize,
    ) -> (u32, u32) {
        let footprint = Footprint::mirroring(base, begin, size, false);
        let placement = layout.place(footprint, Name::default(), limits);
        (placement.block, placement.offset)
    }

    #[test]
    fn small_items_share_a_block_and_large_ones_do_not() {
        let mut layout = Layout::default();
        let limits = PlacementLimits::for_region(true, false);
        assert_eq!(place(&mut layout, limits, 0x1008, 0x1008, 8), (0, 0));
        assert_eq!(place(&mut layout, limits, 0x2010, 0x2010, 1 << 20), (1, 0));
        assert_eq!(place(&mut layout, limits, 0x3010, 0x3010, 1024), (0, 256));
        assert_eq!(layout.blocks[0].request(), (1280, 256));
    }

    #[test]
    fn members_keep_their_alignment_within_their_structure() {
        let mut layout = Layout::default();
        let limits = PlacementLimits::for_region(true, false);
        place(&mut layout, limits, 0x1004, 0x1004, 20);
        let members = Footprint::mirroring(0x7400, 0x7404, 2044, true);
        let offset = layout.place(members, Name::default(), limits).offset;
        assert_eq!((offset, layout.blocks[0].align), (1024 + 4, 1024));
    }

    #[test]
    fn data_takes_its_own_size_whatever_its_address() {
        let mut layout = Layout::default();
        let limits = PlacementLimits::for_data(true, false);
        assert_eq!(place(&mut layout, limits, 0x10000, 0x10000, 64), (0, 0));
        assert_eq!(place(&mut layout, limits, 0x10000, 0x20000, 1 << 20), (1, 0));
        assert_eq!(place(&mut layout, limits, 0x10000, 0x10008, 9000), (2, 0));
        let requests: Vec<_> = layout.blocks.iter().map(NewBlock::request).collect();
        assert_eq!(requests, [(64, 64), (1 << 20, 256), (9000, 256)]);
    }
}
