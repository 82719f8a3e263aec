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

/// The page at whose start a mapping can be made to end.
const PAGE: usize = 4096;

/// How a checker wants unused bytes to be left around each new mapping.
#[derive(Clone, Copy, Debug, Default)]
pub struct Guards {
    /// The program may make an IPC handle for a data construct's memory. Such a mapping has to
    /// begin an allocation of the driver's, so it gets no guard before it.
    pub may_share_memory: bool,
    /// Each array ends as near to the end of a page as its alignment allows, and its guard has all
    /// of the next page.
    pub end_at_page: bool,
}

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
    /// The part of `align` that the data may depend on. The rest is for speed.
    needed_align: usize,
    /// The members of a structure need the phase to be aligned. Otherwise it is kept only for
    /// speed.
    is_structure: bool,
    /// Unused bytes to leave before and after it.
    guards: [usize; 2],
}

impl Footprint {
    /// Room for bytes that need no particular alignment.
    pub(super) fn plain(size: usize) -> Self {
        // An array starts on a cache line, wherever the host's allocator put the original.
        let align = if size < 256 { 16 } else { ALLOCATION_ALIGNMENT };
        Self { size, align, phase: 0, needed_align: align, is_structure: false, guards: [0; 2] }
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
        let plain = Self::plain(size);
        let align = kept.max(plain.align);
        Self { align, phase: begin % kept, needed_align: kept, is_structure, ..plain }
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
    guards: Option<Guards>,
    /// The size of the largest mapping that can have a guard before it.
    guarded_before_up_to: usize,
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

    /// Decides which guards the mappings get. `pools` says that small allocations share the
    /// driver's, and so never begin one.
    #[inline]
    pub(super) fn set_guards(&mut self, guards: Option<Guards>, lifetime: Lifetime, pools: bool) {
        self.guards = guards;
        let Some(Guards { may_share_memory, .. }) = guards else { return };
        self.guarded_before_up_to = match lifetime {
            Lifetime::Data if may_share_memory && pools => LARGEST_SHARED_ALLOCATION,
            Lifetime::Data if may_share_memory => 0,
            _ => usize::MAX,
        };
    }

    fn ends_at_page(&self, size: usize) -> bool {
        self.guards.is_some_and(|it| it.end_at_page) && size > size_of::<u64>()
    }

    /// The sizes of the guards before and after a mapping of `size` bytes.
    pub(super) fn guard_sizes(&self, size: usize) -> [usize; 2] {
        if self.guards.is_none() {
            return [0; 2];
        }
        let guard = |least: usize, most: usize| (least + size / 16).min(most) / 256 * 256;
        let before = if size <= self.guarded_before_up_to { guard(256, 16 << 10) } else { 0 };
        [before, guard(if self.ends_at_page(size) { PAGE + 256 } else { 1024 }, 64 << 10)]
    }

    /// The room for a mapping together with its guards.
    #[inline]
    pub(super) fn guarded(&self, mut footprint: Footprint) -> Footprint {
        if self.guards.is_none() {
            return footprint;
        }
        let Footprint { size, phase, needed_align, .. } = footprint;
        if self.ends_at_page(size) && needed_align < PAGE {
            let padded = (phase + size).next_multiple_of(needed_align) - phase;
            footprint.align = PAGE;
            footprint.phase = padded.wrapping_neg() % PAGE;
        }
        Footprint { guards: self.guard_sizes(size), ..footprint }
    }

    /// Finds room in the packed block that is being filled, or else in a new block.
    pub(super) fn place(&mut self, footprint: Footprint, name: Name) -> Placement {
        let Footprint { size, mut align, mut phase, is_structure, guards, .. } = footprint;
        let [before, after] = guards;
        let first_from = |start: usize, align: usize, phase: usize| {
            (start + before).saturating_sub(phase).next_multiple_of(align) + phase
        };
        let packed = size <= self.largest_packed;
        if let Some(index) = self.open.filter(|_| packed) {
            let block = &mut self.blocks[index];
            let offset = first_from(block.size, align, phase);
            if offset + size + after <= LARGEST_BLOCK {
                block.size = offset + size + after;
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
        let offset = first_from(0, align, phase);
        let size = size.saturating_add(offset + after);
        self.blocks.push(NewBlock { size, align, packed, name, memory: None, id: 0, start: 0 });
        Placement { block: self.blocks.len() as u32 - 1, offset: offset as u32 }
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
    fn guards_keep_alignment_and_leave_large_data_at_the_start_of_its_block() {
        let mut layout = Layout::default();
        layout.set_limits(Lifetime::Data, true, false);
        let guards = Guards { may_share_memory: true, end_at_page: false };
        layout.set_guards(Some(guards), Lifetime::Data, true);
        let mut offset = |begin, size| {
            let footprint = layout.guarded(Footprint::mirroring(begin, begin, size, false));
            layout.place(footprint, Name::default()).offset
        };
        assert_eq!([offset(0x1008, 8), offset(0x4000, 4096), offset(0x9010, 9000)], [256, 4096, 0]);
        assert_eq!(layout.blocks[1].size, 9000 + 1536);
    }

    #[test]
    fn an_array_ends_as_near_to_a_page_as_its_alignment_allows() {
        let mut layout = Layout::default();
        layout.set_limits(Lifetime::Region, true, true);
        let guards = Guards { may_share_memory: false, end_at_page: true };
        layout.set_guards(Some(guards), Lifetime::Region, true);
        let mut gap = |base, begin, size| {
            let footprint = layout.guarded(Footprint::mirroring(base, begin, size, false));
            (layout.place(footprint, Name::default()).offset as usize + size).wrapping_neg() % PAGE
        };
        let gaps = [gap(0x1010, 0x1010, 4000), gap(0x1040, 0x1040, 4000), gap(0x1010, 0x1014, 40)];
        assert_eq!(gaps, [0, 32, 4]);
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
