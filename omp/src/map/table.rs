//! The mapping table: which host bytes have a copy on one device, and where that copy is.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::Address;
use offramp_core::{Allocation, Event, error};

use super::freed::FreedRanges;
use super::zero_copy::ZeroCopyRanges;
use super::{Claim, NONE, Outcome, POINTER_SIZE, Stop};
use crate::item::Role;
use crate::observe::{Mapping, Range};
use crate::slab::Slab;
use crate::{Item, Name};

/// Why a mapping exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Origin {
    /// A map clause.
    #[default]
    Clause,
    /// `declare target`.
    Global,
    /// `omp_target_associate_ptr`.
    Associated,
}

/// The index of OpenMP's ordinary reference count, among an entry's two counts.
pub(super) const DYNAMIC: usize = 0;
/// The index of the count of `ompx_hold` references, which `release` and `delete` cannot reach.
pub(super) const HOLD: usize = 1;

/// One mapping: the host bytes `begin..end`, and their copy on the device. The default value has no
/// bytes, and stands in the place of an entry that was removed.
#[derive(Default)]
pub(super) struct TableEntry {
    pub(super) begin: usize,
    pub(super) end: usize,
    /// The address through which the data was mapped, such as `p` for `p[2:n]`. A pointer that lies
    /// between this and the data matches the entry too.
    pub(super) base: usize,
    /// The device address of `begin`.
    pub(super) device: Address,
    pub(super) name: Name,
    /// The pass that created the entry.
    pub(super) created_in: u64,
    /// The pass that last visited the entry. The fields described as notes belong to that pass.
    pub(super) visited_in: u64,
    /// The reference counts, indexed by [`DYNAMIC`] and [`HOLD`].
    pub(super) counts: [u32; 2],
    /// The sum of the [counts of the pointers](super::pointers) that lie in the entry.
    pub(super) pointers: u32,
    /// How much higher the dynamic count would be under LLVM's runtime. It may be negative.
    pub(super) llvm_surplus: i32,
    /// The block that holds the device copy. It is [`NONE`] until the entry is bound, and for
    /// memory that the table does not own.
    pub(super) block: u32,
    /// A note: the index in [`Table::claims`] of the claim that was put on the entry, if any.
    pub(super) claimed_by: u32,
    /// A note: the index of the latest span planned for the entry, which the next one may extend.
    pub(super) last_copy: u32,
    /// A note: the index of the plan's [`CountChange`](super::plan::CountChange) for the entry.
    pub(super) count_change: u32,
    /// A note: the entry was [only for pointers](Self::is_only_for_pointers) and is now being
    /// mapped, so its data has to be uploaded as if the entry were new.
    pub(super) remapped: bool,
    /// The entry spans members of a structure, which have to keep their alignment.
    pub(super) is_structure: bool,
    /// LLVM's runtime would have unmapped the entry by now, along with an array that it points to.
    pub(super) unmapped_under_llvm: bool,
    /// One directive has unmapped several aliases of the entry. LLVM's runtime counts each of them.
    pub(super) aliases_exited_together: bool,
    pub(super) origin: Origin,
    /// The entry may contain attached pointers, so copies have to look for them.
    pub(super) has_attachments: bool,
}

impl TableEntry {
    /// An entry with no references, no device memory and no claim.
    pub(super) fn new(begin: usize, end: usize, base: usize, name: Name) -> Self {
        Self { begin, end, base, name, block: NONE, claimed_by: NONE, ..Self::default() }
    }

    /// Marks the entry as visited by `pass`, and clears the notes of the previous pass.
    pub(super) fn start_notes(&mut self, pass: u64) {
        self.visited_in = pass;
        self.claimed_by = NONE;
        self.last_copy = NONE;
        self.count_change = NONE;
        self.remapped = false;
    }

    /// Whether the entry has all of `begin..end`. An empty range stands for the byte at `begin`.
    pub(super) fn contains(&self, begin: usize, end: usize) -> bool {
        self.begin <= begin && end <= self.end && begin < self.end
    }

    /// The device address for a host address, which may lie outside the entry.
    pub(super) fn translate(&self, host: usize) -> Address {
        self.device.wrapping_add(host.wrapping_sub(self.begin) as u64)
    }

    /// Whether the entry has an infinite reference count.
    pub(super) fn is_permanent(&self) -> bool {
        matches!(self.origin, Origin::Global | Origin::Associated)
    }

    /// Whether OpenMP counts the entry's bytes as mapped.
    pub(super) fn is_mapped(&self) -> bool {
        self.counts != [0, 0] || self.is_permanent()
    }

    /// Whether the entry exists only to give storage to [pointers in it](super::pointers).
    pub(super) fn is_only_for_pointers(&self) -> bool {
        !self.is_mapped() && self.pointers > 0
    }

    /// The dynamic count that the entry would have under LLVM's runtime.
    pub(super) fn llvm_count(&self) -> u32 {
        self.counts[DYNAMIC].saturating_add_signed(self.llvm_surplus)
    }

    /// Whether nothing keeps the entry in the table.
    pub(super) fn is_unreferenced(&self) -> bool {
        !self.is_mapped() && self.pointers == 0
    }

    pub(super) fn range(&self) -> Range {
        let Self { begin, end, device, name, .. } = *self;
        Range { host: begin, device, size: end - begin, name }
    }
}

/// One allocation of device memory. Several entries and private copies of one construct may share
/// it.
#[derive(Default)]
pub(crate) struct Block {
    pub(crate) memory: Option<Allocation>,
    pub(crate) exposure: Exposure,
    /// The block was laid out to hold several small items.
    pub(crate) is_packed: bool,
    /// How many entries and constructs use the block. It is freed when none does.
    pub(super) users: u32,
    /// What the block adds to [`Table::packed_bytes`].
    pub(super) packed_bytes: u32,
}

impl Block {
    /// Wraps memory that never entered the table, so that it can be released like any other.
    pub(crate) fn new(memory: Allocation, exposure: Exposure) -> Self {
        Self { memory: Some(memory), exposure, ..Self::default() }
    }
}

/// Whether the program may know a block's address, and so may have queued CUDA or HIP work of its
/// own on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Exposure {
    /// It cannot, because the block lasts for only one region.
    #[default]
    None,
    /// The block outlasts regions, any of which could have passed its address to the host.
    Possible,
    /// The program has asked for the address.
    Certain,
}

/// The mappings of one device. Entries and blocks are named by their indices, called `id` in the
/// code.
#[derive(Default)]
pub(crate) struct Table {
    /// The entries, by their first host byte. They never overlap.
    pub(super) index: BTreeMap<usize, u32>,
    pub(super) entries: Slab<TableEntry>,
    pub(super) blocks: Slab<Block>,
    /// The device's value of each attached pointer, by the pointer's host address.
    pub(super) attachments: BTreeMap<usize, Address>,
    /// Rises when a pointer in an existing entry is attached anew or detached, and when an entry
    /// moves. Either makes the [saved plans](super::repeat) wrong.
    pub(super) revision: u64,
    /// For each [pointer that no clause maps](super::pointers), by its host address, how often its
    /// array has been mapped through it.
    pub(super) pointer_counts: BTreeMap<usize, u32>,
    /// Pairs of an array's address and its pointer's address. `use_device_ptr` overwrites an item's
    /// base, so the end of its construct can find the pointer only from the array.
    pub(super) returned_pointers: Vec<(usize, usize)>,
    /// The Fortran descriptors that `use_device_addr` has given to the program, by their addresses.
    pub(super) descriptor_copies: BTreeMap<usize, Box<[u64]>>,
    /// For some entries, the host address and a copy of the bytes that were last uploaded. See
    /// [`Plan::prepare_remap`](super::Plan::prepare_remap).
    pub(super) snapshots: BTreeMap<u32, (usize, Box<[u8]>)>,
    /// What data constructs have made present on a device that uses the host's memory in place.
    pub(super) zero_copy: ZeroCopyRanges,
    /// The total size of the packed blocks that data constructs have made.
    pub(super) packed_bytes: usize,
    /// Some entry has been marked [`TableEntry::unmapped_under_llvm`] at some time.
    pub(super) any_unmapped_under_llvm: bool,
    /// The latest mapping that ended with no copy back, though LLVM's runtime would have kept it.
    pub(super) unmapped_early: core::ops::Range<usize>,
    /// By entry and by chain, the end of the last [kernel](super::running) that uses the entry
    /// although its region has ended.
    pub(super) running_kernels: BTreeMap<(u32, u64), Event>,
    pub(crate) freed: FreedRanges,
    /// The claim of each of the device's plans.
    pub(super) claims: Vec<Arc<Claim>>,
    /// The last two entries that were found, which are tried before the index. There are two
    /// because a deep copy alternates between an array of structures and the data that they point
    /// to.
    recent: [u32; 2],
    hints: Hints,
    last_pass: u64,
}

/// By a hash of an address, the entry in which it was last found. A hint may be wrong, so each is
/// checked. They spare a region that has many arrays from searching the index for each.
struct Hints([u32; 256]);

impl Default for Hints {
    fn default() -> Self {
        Self([NONE; _])
    }
}

impl Hints {
    fn of(&mut self, address: usize) -> &mut u32 {
        &mut self.0[((address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize]
    }
}

impl Table {
    /// The number for a new pass. Numbers start at one and only rise.
    pub(super) fn next_pass(&mut self) -> u64 {
        self.last_pass += 1;
        self.last_pass
    }

    /// The lowest entry that has a byte of `begin..end`. The range must not be empty.
    pub(super) fn overlapping(&mut self, begin: usize, end: usize) -> Option<u32> {
        for (position, id) in self.recent.into_iter().enumerate() {
            if self.entries.get(id).is_some_and(|entry| entry.contains(begin, begin + 1)) {
                self.recent.swap(0, position);
                return Some(id);
            }
        }
        let hint = *self.hints.of(begin);
        if self.entries.get(hint).is_some_and(|entry| entry.contains(begin, begin + 1)) {
            self.recent = [hint, self.recent[0]];
            return Some(hint);
        }
        let mut found = None;
        for (_, &id) in self.index.range(..end).rev() {
            let entry = &self.entries[id];
            if entry.end > begin {
                found = Some(id);
            }
            if entry.begin <= begin {
                break;
            }
        }
        *self.hints.of(begin) = found?;
        self.recent = [found?, self.recent[0]];
        found
    }

    /// The entry that has all of `begin..end`.
    pub(super) fn containing(&mut self, begin: usize, end: usize) -> Option<u32> {
        let id = self.overlapping(begin, begin.checked_add(1)?)?;
        self.entries[id].contains(begin, end).then_some(id)
    }

    /// For a pointer that is in no entry, the neighbouring entry whose *extended range* has it.
    /// That range reaches from the entry's base address to its data. The address just past an
    /// entry's data is not part of it, since other data may start there.
    pub(super) fn extended_over(&self, pointer: usize) -> Option<u32> {
        let below = self.index.range(..pointer).next_back().map(|(_, &id)| id);
        let above = self.index.range(pointer..).next().map(|(_, &id)| id);
        above
            .filter(|&id| self.entries[id].base <= pointer)
            .or(below.filter(|&id| pointer <= self.entries[id].base))
    }

    /// The entry that a pointer matches by OpenMP's rules: the one that it points into, or else one
    /// whose extended range has it. A null pointer matches none.
    pub(super) fn matching(&mut self, pointer: usize) -> Option<u32> {
        let inside = (pointer != 0).then(|| self.containing(pointer, pointer))?;
        inside.or_else(|| self.extended_over(pointer))
    }

    /// The entry that an item refers to, whether or not the item fits inside it.
    pub(super) fn find_item(&mut self, item: &Item) -> Option<u32> {
        if matches!(item.role(), Role::Storage | Role::Lookup) && item.size > 0 {
            self.overlapping(item.begin, item.end())
        } else {
            self.matching(item.begin)
        }
    }

    /// The entry that follows entry `id`, if it starts below `end`.
    pub(super) fn next_before(&self, id: u32, end: usize) -> Option<u32> {
        let rest = self.entries[id].end;
        self.index.range(rest..end.max(rest)).next().map(|(_, &id)| id)
    }

    /// Stops with the claim to wait for, if the entry is claimed.
    pub(super) fn check_unclaimed(&self, id: u32) -> Outcome {
        let entry = &self.entries[id];
        match self.claims.get(entry.claimed_by as usize) {
            Some(claim) if claim.is_held_by(entry.visited_in) => {
                Err(Stop::Wait(Arc::clone(claim), entry.visited_in))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn insert(&mut self, entry: TableEntry) -> u32 {
        let begin = entry.begin;
        let id = self.entries.insert(entry);
        self.index.insert(begin, id);
        id
    }

    /// Gives an entry new bounds, which must overlap no other entry. With empty bounds it keeps its
    /// `id`, but no lookup finds it.
    pub(super) fn resize(&mut self, id: u32, begin: usize, end: usize) {
        let entry = &mut self.entries[id];
        self.index.remove(&entry.begin);
        entry.begin = begin;
        entry.end = end;
        if begin < end {
            self.index.insert(begin, id);
        }
    }

    /// Removes an entry and all that is recorded about its bytes. Returns its block, if nothing
    /// else uses that.
    pub(super) fn remove(&mut self, id: u32) -> Option<Block> {
        let entry = self.entries.remove(id);
        if entry.begin < entry.end {
            self.index.remove(&entry.begin);
            self.freed.add(entry.range());
        }
        if entry.has_attachments {
            self.attachments.extract_if(entry.begin..entry.end, |_, _| true).for_each(drop);
        }
        if entry.pointers > 0 {
            self.pointer_counts.extract_if(entry.begin..entry.end, |_, _| true).for_each(drop);
        }
        self.snapshots.remove(&id);
        self.release_block(entry.block)
    }

    /// Gives up one use of a block, and returns the block if that was the last.
    pub(super) fn release_block(&mut self, block: u32) -> Option<Block> {
        if block == NONE {
            return None;
        }
        self.blocks[block].users -= 1;
        let block = (self.blocks[block].users == 0).then(|| self.blocks.remove(block))?;
        self.packed_bytes -= block.packed_bytes as usize;
        Some(block)
    }

    /// Records that the program may know the device address of an entry.
    pub(super) fn expose(&mut self, id: u32, exposure: Exposure) {
        let block = self.entries[id].block;
        if block != NONE {
            self.blocks[block].exposure = self.blocks[block].exposure.max(exposure);
        }
    }

    /// The attached pointers that have a byte in `begin..end`, with their device values.
    pub(super) fn attached(
        &self,
        begin: usize,
        end: usize,
    ) -> impl Iterator<Item = (usize, Address)> {
        let starts = begin.saturating_sub(POINTER_SIZE - 1)..end;
        self.attachments.range(starts).map(|(&at, &to)| (at, to))
    }

    /// The device address of a mapped host byte. `exposure` says whether the program will see it.
    pub(crate) fn device_address(
        &mut self,
        host: usize,
        exposure: Exposure,
    ) -> Outcome<Option<Address>> {
        let Some(id) = self.containing(host, host) else {
            return Ok(self.zero_copy.contains(host).then_some(host as Address));
        };
        self.check_unclaimed(id)?;
        self.expose(id, exposure);
        let entry = &self.entries[id];
        let starts = host.saturating_sub(POINTER_SIZE - 1)..=host;
        let is_there = entry.is_mapped() || self.pointer_counts.range(starts).next().is_some();
        Ok(is_there.then(|| entry.translate(host)))
    }

    /// Adds an entry with an infinite reference count, for device memory that the table does not
    /// own. Returns false if exactly that entry exists already.
    pub(crate) fn associate(&mut self, range: Range, origin: Origin) -> Outcome<bool> {
        let Range { host: begin, device, size, name } = range;
        let refuse = |why| error!(InvalidArgument, "{size} bytes at {begin:#x} {why}");
        let end = begin.checked_add(size).filter(|&end| end > begin);
        let end = end.ok_or_else(|| refuse("are not a range"))?;
        if let Some(id) = self.overlapping(begin, end) {
            self.check_unclaimed(id)?;
            let entry = &self.entries[id];
            let is_same = (entry.begin, entry.end, entry.device) == (begin, end, device);
            return if is_same { Ok(false) } else { Err(refuse("are mapped already").into()) };
        }
        let created_in = self.next_pass();
        let entry = TableEntry::new(begin, end, begin, name);
        self.insert(TableEntry { device, created_in, origin, ..entry });
        Ok(true)
    }

    /// Undoes [`associate`](Self::associate).
    pub(crate) fn disassociate(&mut self, host: usize, origin: Origin) -> Outcome<Range> {
        let id = self.index.get(&host).copied().filter(|&id| self.entries[id].origin == origin);
        let id = id.ok_or_else(|| error!(InvalidArgument, "{host:#x} is not associated"))?;
        self.check_unclaimed(id)?;
        let entry = &self.entries[id];
        if origin == Origin::Associated && entry.counts[HOLD] > 0 {
            return Err(error!(InvalidArgument, "{host:#x} is held by ompx_hold").into());
        }
        let range = entry.range();
        self.remove(id);
        Ok(range)
    }

    /// Changes the device address of the `declare target` variable at `host`.
    pub(crate) fn move_global(&mut self, host: usize, device: Address) {
        if let Some(&id) = self.index.get(&host) {
            self.entries[id].device = device;
            self.revision += 1;
        }
    }

    /// Whether anything but `declare target` variables is mapped.
    pub(crate) fn has_mapped_data(&self) -> bool {
        self.index.values().any(|&id| self.entries[id].origin != Origin::Global)
    }

    /// Lists the entries, in order of host address.
    pub(crate) fn mappings(&self) -> Vec<Mapping> {
        let row = |entry: &TableEntry| Mapping {
            range: entry.range(),
            references: (!entry.is_permanent()).then_some(entry.counts[DYNAMIC]),
            holds: entry.counts[HOLD],
        };
        self.index.values().map(|&id| row(&self.entries[id])).collect()
    }

    /// Forgets every entry's name, because the library that holds its text may be about to be
    /// unloaded.
    pub(crate) fn forget_names(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.name = Name::default());
        self.freed = FreedRanges::default();
    }
}
