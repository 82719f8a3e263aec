//! The start of a construct, first half: take references, and lay out what is new.

use core::ops::Range;

use offramp_core::error;

use super::layout::{Footprint, Placement, PlacementLimits};
use super::plan::{
    Lifetime, NewEntry, PlacedScratch, PrivateCopy, counter_of, llvm_counts, spans_members,
};
use super::pointers::has_lone_pointer;
use super::table::{Counter, TableEntry};
use super::{NONE, POINTER_SIZE, Plan, Stop, Table};
use crate::item::Role;
use crate::scratch::Scratch;
use crate::{Item, MapType, Name};

/// One item of a block can keep the rest from being reused. So data constructs stop packing their
/// items once the blocks that they have packed come to this size.
const MAX_PACKED_DATA: usize = 16 << 20;

impl Plan {
    /// Takes the references of `items`. If [`layout`](Self::layout) then has blocks, the caller
    /// gives each its memory. Either way [`bind`](Self::bind) or [`undo_enter`](Self::undo_enter) follows.
    ///
    /// # Safety
    /// The pointers that items name as their base are readable, and so is what they copy.
    pub(crate) unsafe fn enter(
        &mut self,
        table: &mut Table,
        items: &[Item],
        lifetime: Lifetime,
        scratch: Option<Scratch>,
    ) -> Result<(), Stop> {
        self.start(table, items.len());
        self.lifetime = lifetime;
        if table.any_unmapped_under_llvm {
            // SAFETY: the caller's promise.
            unsafe { self.remove_unmapped_under_llvm(table, items) }?;
        }
        // SAFETY: the caller's promise.
        if let Err(stop) = unsafe { self.acquire(table, items) } {
            self.undo_enter(table);
            self.claim.release();
            return Err(stop);
        }
        self.lay_out(table, items, scratch);
        Ok(())
    }

    unsafe fn acquire(&mut self, table: &mut Table, items: &[Item]) -> Result<(), Stop> {
        // `present` is about what was mapped before, so it cannot wait for its turn.
        for (index, item) in items.iter().enumerate().filter(|(_, it)| it.is(MapType::PRESENT)) {
            let found = match item.role() {
                // The members have the modifier too, and may have entered apart.
                Role::Storage if spans_members(items, index) => continue,
                Role::Storage if !item.is(MapType::IMPLICIT) => {
                    table.containing(item.begin, item.end())
                }
                Role::Storage | Role::ZeroLength | Role::Lookup => table.find_item(item),
                _ => continue,
            };
            found.map_or_else(|| self.check_may_be_absent(item), |id| self.visit(table, id))?;
        }
        let mut merged = false;
        for (index, item) in items.iter().enumerate().filter(|(_, i)| i.role() == Role::Storage) {
            // SAFETY: the caller's promise.
            let base = unsafe { item.data_base() };
            let id = self.acquire_storage(table, item, base, &mut merged)?;
            self.item_entries[index].data = id;
            if id != NONE
                && table.entries[id].created_in == self.pass
                && spans_members(items, index)
            {
                table.entries[id].is_structure = true;
            }
        }
        // Only now is it known what is mapped, whatever the order of the clauses.
        for (index, item) in items.iter().enumerate() {
            let role = item.role();
            if matches!(role, Role::Literal | Role::Private) {
                continue;
            }
            let stale = merged && self.item_entries[index].data != NONE;
            if (role != Role::Storage || stale)
                && let Some(id) = table.find_item(item)
            {
                self.visit(table, id)?;
                self.item_entries[index].data = id;
                if role == Role::ZeroLength {
                    self.count_item(table, id, item);
                }
            }
            let attaches = item.map_type.intersects(MapType::POINTER_AND_OBJECT | MapType::ATTACH);
            if attaches && role != Role::PrivatePointer && !item.expanded {
                self.item_entries[index].pointer_entry = self.acquire_pointer_entry(table, item)?;
            }
        }
        Ok(())
    }

    fn acquire_storage(
        &mut self,
        table: &mut Table,
        item: &Item,
        base: usize,
        merged: &mut bool,
    ) -> Result<u32, Stop> {
        let begin = item.begin;
        let end = item.end();
        if item.size > isize::MAX as usize || end - begin < item.size {
            return Err(Stop::Fail(error!(
                InvalidArgument,
                "{item} is larger than memory; check the length of its array section"
            )));
        }
        let mut bytes = begin..end;
        if item.is(MapType::POINTERS_ONLY) && table.containing(begin, end).is_none() {
            bytes = self.with_neighbours(table, item, base);
        }
        let new = || TableEntry { begin, end, base, name: item.name, ..TableEntry::default() };
        let id = match table.overlapping(bytes.start, bytes.end) {
            None if self.rules.zero_copy && !item.is(MapType::CLOSE) => return Ok(NONE),
            None => self.create(table, new()),
            Some(id) if table.entries[id].contains(begin, end) => {
                self.visit(table, id)?;
                id
            }
            Some(id) => {
                *merged = true;
                match self.older_mapping(table, item, id, bytes.end)? {
                    Some(id) => id,
                    None => self.merge(table, new(), bytes),
                }
            }
        };
        self.count_item(table, id, item);
        let entry = &mut table.entries[id];
        if entry.remapped && item.is(MapType::TO) {
            self.claim_entry(entry);
        }
        Ok(id)
    }

    fn create(&mut self, table: &mut Table, entry: TableEntry) -> u32 {
        let mut entry = TableEntry {
            created_in: self.pass,
            visited_in: self.pass,
            block: NONE,
            last_copy: NONE,
            count_change: NONE,
            ..entry
        };
        self.claim_entry(&mut entry);
        let id = table.insert(entry);
        self.created.push(NewEntry { id, placement: Placement::default() });
        // By its move, an abandoned pass finds the entry.
        self.count_change_of(&mut table.entries[id], id);
        id
    }

    /// Takes the reference that an item has to a visited entry.
    fn count_item(&mut self, table: &mut Table, id: u32, item: &Item) {
        let change = self.count_change_of(&mut table.entries[id], id);
        change.llvm_references += i32::from(llvm_counts(item));
        change.for_pointers |= item.is(MapType::POINTERS_ONLY);
        if !item.is(MapType::POINTERS_ONLY) || self.lifetime == Lifetime::Region {
            self.take_reference(table, id, counter_of(item));
        }
    }

    fn take_reference(&mut self, table: &mut Table, id: u32, counter: Counter) {
        let entry = &mut table.entries[id];
        if !core::mem::replace(&mut self.count_change_of(entry, id).counted[counter as usize], true)
        {
            // An entry that has nothing but pointers has nothing to copy again.
            let has_data = entry.end - entry.begin > entry.pointers as usize * POINTER_SIZE;
            entry.remapped |=
                entry.is_only_for_pointers() && entry.created_in != self.pass && has_data;
            entry.counts[counter as usize] = entry.counts[counter as usize].saturating_add(1);
        }
    }

    /// The older mapping that has part of an item, among the entries from `first` up to `end`. It
    /// cannot move, so only an implicit item makes do with it.
    fn older_mapping(
        &mut self,
        table: &mut Table,
        item: &Item,
        first: u32,
        end: usize,
    ) -> Result<Option<u32>, Stop> {
        let mut next = Some(first);
        let mut mapping = None;
        let mut older = 0;
        while let Some(id) = next {
            self.visit(table, id)?;
            let entry = &table.entries[id];
            if entry.created_in != self.pass {
                older += 1;
                mapping = mapping.or(entry.is_mapped().then_some(id));
            }
            next = table.next_before(id, end);
        }
        let Some(id) = mapping else { return Ok(None) };
        let TableEntry { begin, end, name, .. } = table.entries[id];
        let size = end - begin;
        if !item.is(MapType::IMPLICIT) {
            Err(Stop::Fail(error!(
                InvalidArgument,
                "{item} would extend the existing mapping of {name} ({size} bytes at {begin:#x}); \
                 map the whole of it first, or unmap the part"
            )))
        } else if older > 1 && self.lifetime == Lifetime::Region {
            Err(Stop::Fail(error!(
                InvalidArgument,
                "the region uses {item}, which is in {older} separate mappings such as {name} \
                 ({size} bytes at {begin:#x}), and a kernel reaches only one; map them as one \
                 section, or name the one that the region needs in a map clause"
            )))
        } else {
            Ok(Some(id))
        }
    }

    /// Makes one new entry for `bytes` and all the entries that have some of them. Those are this
    /// construct's own, or are only for pointers.
    fn merge(&mut self, table: &mut Table, mut new: TableEntry, bytes: Range<usize>) -> u32 {
        let mut counted = [false; 2];
        let mut llvm_references = 0;
        let mut merged_count = 0;
        while let Some(id) = table.overlapping(bytes.start, bytes.end) {
            let TableEntry {
                begin, end, base, name, created_in, count_change, is_structure, ..
            } = table.entries[id];
            if merged_count == 0 && begin <= new.begin && created_in == self.pass {
                new.name = name;
            }
            new.begin = new.begin.min(begin);
            new.end = new.end.max(end);
            new.base = new.base.min(base);
            merged_count = merged_count + 1;
            new.is_structure |= is_structure;
            if let Some(change) = self.count_changes.get(count_change as usize) {
                counted = [0, 1].map(|counter| counted[counter] || change.counted[counter]);
                llvm_references += change.llvm_references;
            }
            // Emptied now, and removed when the pass lays out its entries or binds them.
            table.resize(id, 0, 0);
            self.replaced.extend((created_in != self.pass).then_some((id, begin..end)));
        }
        let id = self.create(table, new);
        self.count_change_of(&mut table.entries[id], id).llvm_references = llvm_references;
        for counter in [Counter::Dynamic, Counter::Hold] {
            if counted[counter as usize] {
                self.take_reference(table, id, counter);
            }
        }
        id
    }

    /// The entry that has the item's pointer, made if the pointer would otherwise have no storage.
    fn acquire_pointer_entry(&mut self, table: &mut Table, item: &Item) -> Result<u32, Stop> {
        let begin = item.base;
        let end = item.base.saturating_add(POINTER_SIZE);
        // A region gets such a pointer by value. A data construct has no parameters, and there the
        // flag is how clang says that a clause names the pointer too.
        let is_named = item.is(MapType::PARAMETER);
        let in_region = self.lifetime == Lifetime::Region;
        let is_lone = has_lone_pointer(item) && !(is_named && in_region);
        let id = match table.overlapping(begin, end) {
            Some(id) if table.entries[id].contains(begin, end) => id,
            None if is_lone && (is_named || item.size > 0) && !self.rules.zero_copy => {
                self.create(table, TableEntry { begin, end, base: begin, ..TableEntry::default() })
            }
            _ => return Ok(NONE),
        };
        self.visit(table, id)?;
        let change = self
            .count_changes
            .get(table.entries[id].count_change as usize)
            .copied()
            .unwrap_or_default();
        if is_lone && (is_named || in_region) {
            self.take_reference(table, id, counter_of(item));
        } else if (is_lone || change.for_pointers)
            && !change.is_named()
            && !table.entries[id].is_permanent()
        {
            self.count_change_of(&mut table.entries[id], id);
            let old = table.count_pointer(id, begin, |count| count + 1);
            self.pointer_changes.push((begin, old));
        }
        Ok(id)
    }

    fn lay_out(&mut self, table: &mut Table, items: &[Item], scratch: Option<Scratch>) {
        let limits = match self.lifetime {
            Lifetime::Region => PlacementLimits::for_region(self.rules.pack, self.rules.is_host),
            Lifetime::Data => {
                let packs =
                    table.packed_bytes < MAX_PACKED_DATA || items.iter().any(|it| it.expanded);
                PlacementLimits::for_data(self.rules.pack && packs, self.rules.is_host)
            }
        };
        let emptied = |table: &Table, id: u32| table.entries[id].end == 0;
        self.count_changes.retain(|change| !emptied(table, change.entry));
        self.created.retain(|new| {
            let is_merged = emptied(table, new.id);
            if is_merged {
                table.remove(new.id);
            }
            !is_merged
        });
        for new in &mut self.created {
            let entry = &table.entries[new.id];
            let size = entry.end - entry.begin;
            let footprint = Footprint::mirroring(entry.base, entry.begin, size, entry.is_structure);
            new.placement = self.layout.place(footprint, entry.name, limits);
        }
        for (index, item) in items.iter().enumerate() {
            let footprint = match item.role() {
                Role::Private => {
                    Footprint::mirroring(item.base, item.begin, item.size.max(1), false)
                }
                Role::PrivatePointer => Footprint::plain(item.size.max(POINTER_SIZE)),
                _ => continue,
            };
            let placement = self.layout.place(footprint, item.name, limits);
            self.privates.push(PrivateCopy { item: index, placement });
        }
        if let Some(contents) = scratch {
            let mut place =
                |size| self.layout.place(Footprint::plain(size), Name::default(), limits);
            let header = place(contents.header_size());
            let buffer = place(contents.buffer_size);
            self.scratch = Some(PlacedScratch { contents, header, buffer });
        }
    }
}
