//! Where a construct's new data goes on the device.
//!
//! Each *block* is one allocation. Small items are *packed* into a shared block, so that together
//! they cost one allocation and one copy each way. A large item gets a block of its own.

use alloc::vec::Vec;

use offramp_core::hal::{ALLOCATION_ALIGNMENT, Address};
use offramp_core::{Allocation, LARGEST_SHARED_ALLOCATION};

use crate::Name;

/// The largest item that a region packs.
const LARGEST_PACKED: usize = 64 << 10;
/// The largest packed block. This bounds the memory that one long-lived item can keep from reuse.
const LARGEST_BLOCK: usize = 512 << 10;
/// The alignment of the widest vector that a compiler may load from an array or structure.
const VECTOR: usize = 64;
/// Aligning a large block more strictly than the driver does needs padding, which can cost a whole
/// extra page of the driver's. So a region pads at most this many blocks.
const MAX_PADDED: usize = 8;

/// How long the data that a construct maps is meant to stay.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Lifetime {
    /// Until the end of its region.
    Region,
    /// Until another directive unmaps it.
    #[default]
    Data,
}

/// The room that something needs: `size` bytes, starting `phase` bytes past a multiple of `align`.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    size: usize,
    align: usize,
    phase: usize,
    /// The members of a structure need the phase to be aligned. Otherwise it is kept only for
    /// speed.
    is_structure: bool,
}

impl Footprint {
    /// Room for bytes that need no particular alignment.
    pub(super) fn plain(size: usize) -> Self {
        // An array starts on a cache line, wherever the host's allocator put the original.
        let align = if size < 256 { 16 } else { ALLOCATION_ALIGNMENT };
        Self { size, align, phase: 0, is_structure: false }
    }

    /// Room for a copy of `size` host bytes at `begin`, which are reached through `base`.
    ///
    /// Their type is unknown. So the copy is aligned as strictly as any type of that size could
    /// need to be, given the host's address.
    pub(super) fn mirroring(base: usize, begin: usize, size: usize, is_structure: bool) -> Self {
        let alignment = |number: usize| 1 << number.trailing_zeros().min(16);
        // A type's size is a multiple of its alignment, so both the address and the size bound
        // that. Members of a structure are aligned relative to its base, and none is larger than
        // `size`.
        let for_members = if is_structure { VECTOR.max(1 << size.ilog2().min(12)) } else { VECTOR };
        let kept: usize =
            alignment(begin).min(alignment(size)).max(alignment(base).min(for_members));
        Self { size, align: kept.max(Self::plain(size).align), phase: begin % kept, is_structure }
    }
}

/// A block that has to be allocated.
pub(crate) struct NewBlock {
    pub(crate) size: usize,
    pub(crate) align: usize,
    pub(super) packed: bool,
    /// The name of the first item in it, for messages.
    pub(crate) name: Name,
    /// The construct puts the allocation here, and binding moves it into the table.
    pub(crate) memory: Option<Allocation>,
    /// The block's index in the table, once it is bound.
    pub(super) id: u32,
    /// The block's device address, once it is bound.
    pub(super) start: Address,
}

/// Where something goes among a plan's new blocks.
#[derive(Clone, Copy, Default)]
pub(super) struct Placement {
    /// An index into [`Layout::blocks`].
    block: u32,
    /// The offset in the block. It is small, since a large item starts near the start of its block.
    offset: u32,
}

/// The new blocks of one construct.
#[derive(Default)]
pub(crate) struct Layout {
    pub(crate) blocks: Vec<NewBlock>,
    /// The index of the packed block that is being filled.
    open: Option<usize>,
    /// Items up to this size are packed.
    largest_packed: usize,
    /// How many more large items may be padded to keep their alignment. The others start where the
    /// driver's allocation does, as they do under LLVM's runtime.
    paddings_left: usize,
}

impl Layout {
    pub(super) fn clear(&mut self) {
        self.blocks.clear();
        self.open = None;
    }

    /// Decides which items will be packed and how many may be padded.
    pub(super) fn set_limits(&mut self, lifetime: Lifetime, pack: bool, is_host: bool) {
        let (largest_packed, paddings) = match lifetime {
            Lifetime::Region => (LARGEST_PACKED, MAX_PADDED),
            // The program may share a data construct's memory through an IPC handle, which names a
            // whole allocation of the driver's. So on a GPU, large data is neither packed nor
            // padded.
            Lifetime::Data => (LARGEST_SHARED_ALLOCATION, 0),
        };
        self.largest_packed = if pack { largest_packed } else { 0 };
        self.paddings_left = if is_host { usize::MAX } else { paddings };
    }

    /// Finds room in the packed block that is being filled, or else in a new block.
    pub(super) fn place(&mut self, footprint: Footprint, name: Name) -> Placement {
        let Footprint { size, mut align, mut phase, is_structure } = footprint;
        let packed = size <= self.largest_packed;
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
            if self.paddings_left > 0 {
                self.paddings_left -= 1;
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

    fn place(layout: &mut Layout, base: usize, begin: usize, size: usize) -> (u32, u32) {
        let footprint = Footprint::mirroring(base, begin, size, false);
        let placement = layout.place(footprint, Name::default());
        (placement.block, placement.offset)
    }

    #[test]
    fn small_items_share_a_block_and_large_ones_do_not() {
        let mut layout = Layout::default();
        layout.set_limits(Lifetime::Region, true, false);
        assert_eq!(place(&mut layout, 0x1008, 0x1008, 8), (0, 0));
        assert_eq!(place(&mut layout, 0x2010, 0x2010, 1 << 20), (1, 0));
        assert_eq!(place(&mut layout, 0x3010, 0x3010, 1024), (0, 256));
        assert_eq!((layout.blocks[0].size, layout.blocks[0].align), (1280, 256));
    }

    #[test]
    fn members_keep_their_alignment_within_their_structure() {
        let mut layout = Layout::default();
        layout.set_limits(Lifetime::Region, true, false);
        place(&mut layout, 0x1004, 0x1004, 20);
        let members = Footprint::mirroring(0x7400, 0x7404, 2044, true);
        let offset = layout.place(members, Name::default()).offset;
        assert_eq!((offset, layout.blocks[0].align), (1024 + 4, 1024));
    }

    #[test]
    fn data_takes_its_own_size_whatever_its_address() {
        let mut layout = Layout::default();
        layout.set_limits(Lifetime::Data, true, false);
        assert_eq!(place(&mut layout, 0x10000, 0x10000, 64), (0, 0));
        assert_eq!(place(&mut layout, 0x10000, 0x20000, 1 << 20), (1, 0));
        assert_eq!(place(&mut layout, 0x10000, 0x10008, 9000), (2, 0));
        let requests: Vec<_> = layout.blocks.iter().map(|it| (it.size, it.align)).collect();
        assert_eq!(requests, [(64, 64), (1 << 20, 256), (9000, 256)]);
    }
}
