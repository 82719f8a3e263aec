//! What one construct is going to do. A plan is reused, so that a warm construct allocates nothing.

use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::error;
use offramp_core::hal::{Address, Direction};
use offramp_core::stream::Rect;

use super::copies::Copies;
use super::layout::{Layout, Placement};
use super::table::{Block, Counter, TableEntry};
use super::{Claim, NONE, Stop, Table};
use crate::observe::{Event, Range};
use crate::scratch::Scratch;
use crate::{Item, MapType};

/// What varies with the device and the settings.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rules {
    /// Data that is not mapped is used where it is.
    pub(crate) zero_copy: bool,
    /// Under `zero_copy`, data constructs still make their data present.
    pub(crate) tracks_presence: bool,
    /// No vendor's library can be given the device's memory, so nothing has to begin an allocation.
    pub(crate) is_host: bool,
    pub(crate) attach_always: bool,
    /// Small items may share an allocation.
    pub(crate) pack: bool,
    /// Somebody wants [`Plan::events`].
    pub(crate) observed: bool,
}

/// How long what a construct maps is meant to stay.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Lifetime {
    /// Until the end of its region.
    Region,
    /// Until another directive unmaps it.
    #[default]
    Data,
}

/// The entries that one item has to do with.
#[derive(Clone, Copy)]
pub(super) struct ItemEntries {
    pub(super) data: u32,
    /// The one that has the item's pointer.
    pub(super) pointer_entry: u32,
}

/// What the construct does to the counts of one entry. The arrays are by [`Counter`].
#[derive(Clone, Copy, Default)]
pub(super) struct CountChange {
    pub(super) entry: u32,
    /// The references that it takes or gives up.
    pub(super) counted: [bool; 2],
    pub(super) deleted: [bool; 2],
    /// How far each count fell, once it has.
    pub(super) fell_by: [u32; 2],
    /// The items for which LLVM's runtime would move the count.
    pub(super) llvm_references: i32,
    /// An item is there only for pointers in the entry.
    pub(super) for_pointers: bool,
    /// The entry's data is due back on the host.
    pub(super) ends: bool,
}

impl CountChange {
    /// Whether a clause names the entry, and not just arrays that it points to.
    pub(super) fn is_named(&self) -> bool {
        self.counted != [false; 2]
    }

    /// How much further LLVM's runtime would move the dynamic count.
    pub(super) fn llvm_surplus(&self) -> i32 {
        (self.llvm_references - i32::from(self.counted[Counter::Dynamic as usize])).max(0)
    }
}

/// An entry that the construct has created.
pub(super) struct NewEntry {
    pub(super) id: u32,
    /// Where its data goes, once the plan is laid out.
    pub(super) placement: Placement,
}

/// The region's own copy of a `private` or `firstprivate` item. It is not in the table.
pub(super) struct PrivateCopy {
    /// The item's index.
    pub(super) item: usize,
    pub(super) placement: Placement,
}

/// A launch's scratch memory, and where each of its two parts goes.
pub(super) struct PlacedScratch {
    pub(super) contents: Scratch,
    pub(super) header: Placement,
    pub(super) buffer: Placement,
}

/// What a pointer was before the construct attached it, in case that has to be undone.
pub(super) struct OldAttachment {
    /// The pointer's host address.
    pub(super) pointer: usize,
    /// Its value on the device, if it was attached.
    pub(super) attached_to: Option<Address>,
    pub(super) host_value: usize,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) claim: Arc<Claim>,
    pub(super) claim_index: u32,
    pub(crate) rules: Rules,
    pub(super) pass: u64,
    /// The stamp of the pass that filled `item_entries`.
    pub(super) first_pass: u64,
    pub(super) lifetime: Lifetime,
    /// By item.
    pub(super) item_entries: Vec<ItemEntries>,
    pub(super) count_changes: Vec<CountChange>,
    pub(super) created: Vec<NewEntry>,
    /// The entries that have lost their last reference. They go once the downloads have finished.
    pub(super) to_remove: Vec<u32>,
    /// The further entries of each item that spans several, with the item's index.
    pub(super) further_entries: Vec<(usize, u32)>,
    /// Entries for pointers that make way for a new one, with the bytes that they had.
    pub(super) replaced: Vec<(u32, core::ops::Range<usize>)>,
    /// Each pointer whose count has changed, with what it was.
    pub(super) pointer_changes: Vec<(usize, u32)>,
    pub(super) privates: Vec<PrivateCopy>,
    pub(super) scratch: Option<PlacedScratch>,
    pub(crate) layout: Layout,
    /// Blocks, in the table, that hold private data or data that is being updated.
    pub(super) held_blocks: Vec<u32>,
    /// Each pointer attached in an older entry, with its former attachment and its host value.
    pub(super) old_attachments: Vec<OldAttachment>,
    pub(crate) uploads: Copies,
    pub(crate) downloads: Copies,
    /// Strided copies, each with its first byte and total size.
    pub(crate) rects: Vec<(Direction, Rect, Range)>,
    /// Device bytes that the end of the region will probably copy back.
    pub(crate) likely_results: core::ops::Range<Address>,
    /// The kernel's arguments.
    pub(crate) arguments: Vec<u64>,
    /// The device address for each item that asked for it.
    pub(crate) returns: Vec<Address>,
    /// An item that stays mapped, or was unmapped too soon, where LLVM's count of aliases differs.
    pub(crate) alias_mismatch: Option<Item>,
    pub(crate) freed: Vec<Block>,
    pub(crate) events: Vec<Event<'static>>,
}

impl Plan {
    pub(crate) fn new(table: &mut Table) -> Self {
        let plan = Self { claim_index: table.claims.len() as u32, ..Self::default() };
        table.claims.push(Arc::clone(&plan.claim));
        plan
    }

    /// Its number among the device's plans.
    pub(crate) fn index(&self) -> u32 {
        self.claim_index
    }

    /// The device address of the header of the launch's scratch memory, if it has any.
    pub(crate) fn scratch_header(&self) -> Option<Address> {
        self.scratch.as_ref().map(|scratch| self.layout.address(scratch.header))
    }

    /// Gives back the memory of its lists.
    pub(crate) fn shrink(&mut self) {
        *self = Self {
            claim: Arc::clone(&self.claim),
            claim_index: self.claim_index,
            ..Self::default()
        };
    }

    /// Starts the first pass of a construct with `items` items.
    pub(super) fn start(&mut self, table: &mut Table, items: usize) {
        self.pass = table.next_pass();
        self.first_pass = self.pass;
        self.item_entries.clear();
        self.item_entries.resize(items, ItemEntries { data: NONE, pointer_entry: NONE });
        self.count_changes.clear();
        self.created.clear();
        self.to_remove.clear();
        self.further_entries.clear();
        self.pointer_changes.clear();
        self.privates.clear();
        self.layout.clear();
        self.old_attachments.clear();
        self.uploads.clear();
        self.downloads.clear();
        self.rects.clear();
        self.arguments.clear();
        self.returns.clear();
        self.scratch = None;
        self.likely_results = 0..0;
    }

    /// Looks at an entry in this pass, unless another construct has claimed it.
    pub(super) fn visit(&self, table: &mut Table, id: u32) -> Result<(), Stop> {
        if table.entries[id].visited_in != self.pass {
            table.check_unclaimed(id)?;
            let entry = &mut table.entries[id];
            entry.visited_in = self.pass;
            entry.claimed_by = NONE;
            entry.last_copy = NONE;
            entry.count_change = NONE;
            entry.remapped = false;
        }
        Ok(())
    }

    /// Keeps others from a visited entry until the flight lands.
    pub(super) fn claim_entry(&self, entry: &mut TableEntry) {
        entry.claimed_by = self.claim_index;
        self.claim.begin(self.pass);
    }

    /// What the construct does to the counts of a visited entry.
    pub(super) fn count_change_of(&mut self, entry: &mut TableEntry, id: u32) -> &mut CountChange {
        if entry.count_change == NONE {
            entry.count_change = self.count_changes.len() as u32;
            self.count_changes.push(CountChange { entry: id, ..CountChange::default() });
        }
        &mut self.count_changes[entry.count_change as usize]
    }

    /// An entry found by the first pass, unless it has been removed since.
    pub(super) fn surviving_entry<'a>(&self, table: &'a Table, id: u32) -> Option<&'a TableEntry> {
        table
            .entries
            .get(id)
            .filter(|entry| entry.begin < entry.end && entry.created_in <= self.first_pass)
    }

    pub(super) fn record_event(&mut self, event: impl FnOnce() -> Event<'static>) {
        if self.rules.observed {
            self.events.push(event());
        }
    }

    /// Fails if an item that must be mapped is not.
    pub(super) fn check_may_be_absent(&self, item: &Item) -> Result<(), Stop> {
        if item.is(MapType::PRESENT) && !self.rules.zero_copy {
            return Err(Stop::Fail(error!(
                InvalidArgument,
                "{item} has the 'present' modifier but is not mapped; map it first, or drop the \
                 modifier"
            )));
        }
        Ok(())
    }
}

pub(super) fn counter_of(item: &Item) -> Counter {
    if item.is(MapType::HOLD) { Counter::Hold } else { Counter::Dynamic }
}

/// Whether LLVM's runtime moves the dynamic count of the item's data.
pub(super) fn llvm_counts(item: &Item) -> bool {
    !item.is(MapType::HOLD) && (!item.is(MapType::MEMBER) || item.is(MapType::POINTER_AND_OBJECT))
}

/// Whether the item at `index` is one that the compiler adds to span the members that follow.
pub(super) fn spans_members(items: &[Item], index: usize) -> bool {
    let own = MapType::TO | MapType::FROM | MapType::POINTER_AND_OBJECT | MapType::IMPLICIT;
    !items[index].map_type.intersects(own)
        && items.get(index + 1).is_some_and(|next| next.is(MapType::MEMBER))
}
