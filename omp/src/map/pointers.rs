//! Storage for pointers that no clause maps, which programs built by clang 16 to 21 need.
//!
//! For `map(s.a[:n])`, those compilers also map the pointer `s.a`, and later regions rely on
//! finding it. LLVM's runtime counts that as a reference to `s`. Its counts then go wrong when the
//! arrays of `s` are mapped together and unmapped separately. It also cannot join two such pointers
//! of one structure into one mapping.
//!
//! So here each pointer has a count of its own, apart from the structure's. An entry that only
//! those counts keep is *only for pointers*, and is not mapped as far as OpenMP goes. Mapping it
//! uploads its data as if it were new, and a larger entry replaces it when an item needs more
//! bytes.

use alloc::vec::Vec;
use core::ops::Range;

use super::plan::ItemEntries;
use super::table::{HOLD, TableEntry};
use super::{NONE, Outcome, POINTER_SIZE, Plan, Table};
use crate::item::Role;
use crate::observe::{self, Event};
use crate::{Item, MapType};

/// Pointers that lie further than this from the start of their structure keep separate entries.
const LARGEST_STRUCTURE: usize = 4 << 10;

/// Whether the item is reached through a pointer that is in no structure. No other item gives such
/// a pointer storage.
pub(super) fn has_lone_pointer(item: &Item) -> bool {
    let exempt = MapType::MEMBER | MapType::LITERAL;
    item.is(MapType::POINTER_AND_OBJECT) && !item.map_type.intersects(exempt)
}

/// Whether the item is reached through a pointer and is also a `use_device_ptr` item.
pub(super) fn is_returned(item: &Item) -> bool {
    item.is(MapType::POINTER_AND_OBJECT | MapType::RETURN) && !item.expanded
}

impl Table {
    /// The address of the pointer through which an item of an `exit data` is reached.
    pub(super) fn pointer_of(&self, item: &Item) -> usize {
        self.returned_at(item).map_or(item.base, |index| self.returned_pointers[index].1)
    }

    /// The item's index in [`returned_pointers`](Self::returned_pointers), if it is there.
    fn returned_at(&self, item: &Item) -> Option<usize> {
        let is_it = |&(array, _): &(usize, usize)| array == item.begin;
        is_returned(item).then(|| self.returned_pointers.iter().rposition(is_it))?
    }

    /// Applies `change` to the count of a pointer in entry `id`, and returns the old count.
    pub(super) fn count_pointer(
        &mut self,
        id: u32,
        pointer: usize,
        change: impl FnOnce(u32) -> u32,
    ) -> u32 {
        let old = self.pointer_counts.remove(&pointer).unwrap_or(0);
        let new = change(old);
        self.pointer_counts.extend((new > 0).then_some((pointer, new)));
        self.entries[id].pointers = (self.entries[id].pointers + new).saturating_sub(old);
        old
    }

    /// The attached pointers in these host bytes, each with whether it still points to mapped data
    /// on the host. If it does not, its array has been unmapped, or its bytes now belong to another
    /// variable.
    ///
    /// # Safety
    /// The bytes are readable.
    unsafe fn attached_pointers(&mut self, bytes: Range<usize>) -> Vec<(usize, bool)> {
        let whole = bytes.start..bytes.end.saturating_sub(POINTER_SIZE - 1).max(bytes.start);
        let pointers: Vec<usize> = self.attachments.range(whole).map(|(&at, _)| at).collect();
        // SAFETY: each pointer lies within the bytes, which the caller guarantees to be readable.
        let value = |pointer: usize| unsafe { (pointer as *const usize).read_unaligned() };
        pointers.into_iter().map(|at| (at, self.matching(value(at)).is_some())).collect()
    }
}

impl Plan {
    /// Widens the bytes of a `POINTERS_ONLY` item to take in the entries on either side, if they
    /// hold only pointers of the same structure. A kernel reaches all of those from one address, so
    /// they have to be in one entry.
    pub(super) fn with_neighbours(&self, table: &Table, item: &Item, base: usize) -> Range<usize> {
        let is_part = |entry: &&TableEntry| {
            entry.base == base
                && (entry.is_only_for_pointers()
                    || entry.created_in == self.pass && !entry.is_mapped())
                && entry.end.max(item.end()).wrapping_sub(base) <= LARGEST_STRUCTURE
        };
        let neighbour = |(_, &id): (&usize, &u32)| Some(&table.entries[id]).filter(is_part);
        let below = table.index.range(..item.begin).next_back().and_then(neighbour);
        let above = table.index.range(item.end()..).next().and_then(neighbour);
        below.map_or(item.begin, |it| it.begin)..above.map_or(item.end(), |it| it.end)
    }

    /// Removes the entries that the program believes to be unmapped, because LLVM's runtime would
    /// have unmapped them.
    ///
    /// The program shows that belief by mapping such a structure afresh when none of its arrays is
    /// mapped any more. Until then, it may be counting references as OpenMP does.
    ///
    /// # Safety
    /// The data of each `to` item is readable.
    #[cold]
    pub(super) unsafe fn remove_unmapped_under_llvm(
        &mut self,
        table: &mut Table,
        items: &[Item],
    ) -> Outcome {
        let is_named = |it: &&Item| it.role() == Role::Storage && !it.is(MapType::POINTERS_ONLY);
        for item in items.iter().filter(is_named) {
            let mut next = table.overlapping(item.begin, item.end());
            while let Some(id) = next {
                next = table.next_before(id, item.end());
                let entry = &table.entries[id];
                let is_held = entry.counts[HOLD] > 0;
                let is_gone = entry.unmapped_under_llvm && !is_held && entry.llvm_count() == 0;
                let &TableEntry { begin, end, .. } = entry;
                let is_copied = item.is(MapType::TO) && !item.is(MapType::IMPLICIT);
                let afresh = !entry.contains(item.begin, item.end())
                    || is_copied && item.size == end - begin;
                if !is_gone || !afresh {
                    continue;
                }
                let read = begin.max(item.begin)..end.min(item.end());
                if item.is(MapType::TO)
                    // SAFETY: the bytes are part of a `to` item, which the caller guarantees to be
                    // readable.
                    && unsafe { table.attached_pointers(read) }.iter().any(|it| it.1)
                {
                    continue;
                }
                table.check_unclaimed(id)?;
                let range = table.entries[id].range();
                self.record_event(|| Event::Released(range));
                self.freed.extend(table.remove(id));
            }
        }
        Ok(())
    }

    /// Removes the old entries that a merge has replaced, and moves their pointers to the new
    /// entries.
    pub(super) fn take_over_pointers(&mut self, table: &mut Table) {
        while let Some((old, bytes)) = self.replaced.pop() {
            let Some(id) = table.containing(bytes.start, bytes.end) else { continue };
            let TableEntry { pointers, has_attachments, device, name, .. } = table.entries[old];
            let range = observe::Range { host: bytes.start, device, size: bytes.len(), name };
            self.record_event(|| Event::Released(range));
            self.freed.extend(table.remove(old));
            let attached = table.attached(bytes.start, bytes.end).map(|(at, _)| at);
            let counted = table.pointer_counts.range(bytes).map(|(&at, _)| at);
            let to_upload: Vec<usize> = attached.chain(counted).collect();
            let entry = &mut table.entries[id];
            entry.pointers += pointers;
            entry.has_attachments |= has_attachments;
            entry.remapped = true;
            for pointer in to_upload {
                let range = observe::Range::unnamed(pointer, 0, POINTER_SIZE);
                self.uploads.add(entry, range, true, false);
            }
        }
    }

    /// Prepares entry `id`, which was only for pointers, for the upload of `item`. Attachments that
    /// are out of date are dropped, so that the upload overwrites them.
    ///
    /// # Safety
    /// The item's data is readable.
    #[cold]
    pub(super) unsafe fn prepare_remap(&mut self, table: &mut Table, id: u32, item: &Item) {
        // SAFETY: the caller's promise.
        for (pointer, is_live) in unsafe { table.attached_pointers(item.begin..item.end()) } {
            if !is_live {
                table.attachments.remove(&pointer);
                table.revision += 1;
                table.count_pointer(id, pointer, |_| 0);
            }
        }
        // LLVM's runtime would copy such an item neither way, so the host may be changing the
        // structure while the region runs. A snapshot lets the download bring back only what the
        // region changed.
        if item.is(MapType::IMPLICIT | MapType::FROM) {
            // SAFETY: the caller guarantees that the item's data is readable.
            let bytes = unsafe { core::slice::from_raw_parts(item.begin as *const u8, item.size) };
            table.snapshots.insert(id, (item.begin, bytes.into()));
        }
    }

    /// Lowers the counts of the pointers whose arrays are being unmapped. It runs after the
    /// entries' own counts have fallen.
    pub(super) fn release_pointers(&mut self, table: &mut Table, items: &[Item]) {
        // Go backwards, because the array of one pointer may hold the next pointer.
        for (index, item) in items.iter().enumerate().rev() {
            let ItemEntries { data, pointer_entry } = self.item_entries[index];
            let returned = table.returned_at(item).map(|at| table.returned_pointers.remove(at));
            let pointer = returned.map_or(item.base, |(_, pointer)| pointer);
            if pointer_entry == NONE || table.entries[pointer_entry].pointers == 0 {
                continue;
            }
            let is_gone = data == NONE || table.entries[data].is_unreferenced();
            let change = &self.count_changes[table.entries[pointer_entry].count_change as usize];
            let fall = u32::from(!change.is_named());
            let old = table.count_pointer(pointer_entry, pointer, |count| {
                if is_gone { 0 } else { count.saturating_sub(fall) }
            });
            self.pointer_changes.push((pointer, old));
        }
        // The pointers in an entry go too if the program deletes the entry, or releases it when it
        // has no reference left.
        for change in self.count_changes.iter().filter(|change| change.is_named()) {
            let entry = &mut table.entries[change.entry];
            if entry.is_only_for_pointers()
                && (change.fell_by == [0; 2] || change.deleted != [false; 2])
            {
                let bytes = entry.begin..entry.end;
                for (pointer, old) in table.pointer_counts.extract_if(bytes, |_, _| true) {
                    entry.pointers = entry.pointers.saturating_sub(old);
                    self.pointer_changes.push((pointer, old));
                }
            }
        }
    }

    /// Sets the counts of pointers back to what they were before this construct.
    pub(super) fn restore_pointers(&mut self, table: &mut Table) {
        while let Some((pointer, count)) = self.pointer_changes.pop() {
            if let Some(id) = table.containing(pointer, pointer) {
                table.count_pointer(id, pointer, |_| count);
            }
        }
    }
}
