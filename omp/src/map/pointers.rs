//! Storage for pointers that no clause maps, as clang 16 to 21 need it.
//!
//! For `map(s.a[:n])` those compilers also map the pointer `s.a`, and later regions rely on finding
//! it. LLVM's runtime counts that as a reference to `s`. Its counts then go wrong when arrays enter
//! together and leave apart, and it cannot put two such pointers of one structure back together.
//!
//! So each pointer has a count of its own here, beside the structure's. An entry that only those
//! counts keep is not mapped as far as OpenMP goes: mapping it copies as if it were new, and it
//! makes way for a larger entry when an item needs one.

use alloc::vec::Vec;
use core::ops::Range;

use super::table::{Counter, TableEntry};
use super::{NONE, POINTER_SIZE, Plan, Stop, Table};
use crate::item::Role;
use crate::{Item, MapType, observe};

/// Pointers that are further than this from the start of their structure keep separate storage.
const LARGEST_STRUCTURE: usize = 4 << 10;

/// Whether the item's pointer is in no structure, so that no other item gives it storage.
pub(super) fn has_lone_pointer(item: &Item) -> bool {
    let exempt = MapType::MEMBER | MapType::LITERAL;
    item.is(MapType::POINTER_AND_OBJECT) && !item.map_type.intersects(exempt)
}

impl Table {
    /// Sets the count of a pointer in entry `id`, and returns what it was.
    pub(super) fn count_pointer(
        &mut self,
        id: u32,
        pointer: usize,
        change: impl FnOnce(u32) -> u32,
    ) -> u32 {
        let (old, new) = self.pointer_counts.change(pointer, change);
        self.entries[id].pointers = (self.entries[id].pointers + new).saturating_sub(old);
        old
    }

    /// The attached pointers in these host bytes, each with whether the host still aims it at
    /// mapped data. If not, its array has gone, or its bytes now belong to another variable.
    ///
    /// # Safety
    /// The bytes are readable.
    unsafe fn attached_pointers(&mut self, bytes: Range<usize>) -> Vec<(usize, bool)> {
        let whole = bytes.start..bytes.end.saturating_sub(POINTER_SIZE - 1).max(bytes.start);
        let pointers: Vec<usize> = self.attachments.range(whole).map(|(&at, _)| at).collect();
        // SAFETY: each pointer lies within the bytes.
        let value = |pointer: usize| unsafe { (pointer as *const usize).read_unaligned() };
        pointers.into_iter().map(|at| (at, self.matching(value(at)).is_some())).collect()
    }
}

impl Plan {
    /// The bytes that an item of pointers needs: its own, and those of its structure's pointers
    /// that entered before. A kernel reaches them all from one address.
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

    /// Removes the structures that a program takes to be unmapped because LLVM's runtime would have
    /// unmapped them. It shows that by mapping one afresh when none of its arrays is left.
    ///
    /// # Safety
    /// Items that are copied to the device are readable.
    #[cold]
    pub(super) unsafe fn remove_unmapped_under_llvm(
        &mut self,
        table: &mut Table,
        items: &[Item],
    ) -> Result<(), Stop> {
        let is_named = |it: &&Item| it.role() == Role::Storage && !it.is(MapType::POINTERS_ONLY);
        for item in items.iter().filter(is_named) {
            let mut next = table.overlapping(item.begin, item.end());
            while let Some(id) = next {
                next = table.next_before(id, item.end());
                let entry = &table.entries[id];
                let count = entry.counts[Counter::Dynamic as usize];
                let is_gone = entry.unmapped_under_llvm
                    && entry.counts[Counter::Hold as usize] == 0
                    && count.saturating_add_signed(entry.llvm_surplus) == 0;
                let begin = entry.begin;
                let end = entry.end;
                let is_copied = item.is(MapType::TO) && !item.is(MapType::IMPLICIT);
                let afresh = !entry.contains(item.begin, item.end())
                    || is_copied && item.size == end - begin;
                if !is_gone || !afresh {
                    continue;
                }
                let read = begin.max(item.begin)..end.min(item.end());
                if item.is(MapType::TO)
                    // SAFETY: the caller's promise.
                    && unsafe { table.attached_pointers(read) }.iter().any(|it| it.1)
                {
                    continue;
                }
                table.check_unclaimed(id)?;
                let range = table.entries[id].range();
                self.record_event(|| observe::Event::Released(range));
                self.freed.extend(table.remove(id));
            }
        }
        Ok(())
    }

    /// Gives each new entry the pointers of those that it replaces.
    pub(super) fn take_over_pointers(&mut self, table: &mut Table) {
        while let Some((old, bytes)) = self.replaced.pop() {
            let Some(id) = table.containing(bytes.start, bytes.end) else { continue };
            let TableEntry { pointers, has_attachments, device, name, .. } = table.entries[old];
            let size = bytes.len();
            self.record_event(|| {
                observe::Event::Released(observe::Range { host: bytes.start, device, size, name })
            });
            self.freed.extend(table.remove(old));
            let attached: Vec<usize> =
                table.attached(bytes.start, bytes.end).map(|it| it.0).collect();
            let counted = table.pointer_counts.within(bytes);
            let entry = &mut table.entries[id];
            entry.pointers += pointers;
            entry.has_attachments |= has_attachments;
            entry.remapped = true;
            for pointer in attached.into_iter().chain(counted) {
                self.uploads.add(
                    entry,
                    observe::Range::unnamed(pointer, 0, POINTER_SIZE),
                    true,
                    false,
                );
            }
        }
    }

    /// Readies an entry that only pointers have kept for the upload of `item`.
    ///
    /// # Safety
    /// The item is readable.
    #[cold]
    pub(super) unsafe fn prepare_remap(&mut self, table: &mut Table, id: u32, item: &Item) {
        // SAFETY: the caller's promise.
        for (pointer, is_live) in unsafe { table.attached_pointers(item.begin..item.end()) } {
            if !is_live {
                table.attachments.remove(&pointer);
                table.count_pointer(id, pointer, |_| 0);
            }
        }
        // LLVM's runtime copies nothing for such an item, so the program may be changing the
        // structure while the region runs. Only what the region changes is to come back.
        if item.is(MapType::IMPLICIT | MapType::FROM) {
            // SAFETY: the caller's promise.
            let bytes = unsafe { core::slice::from_raw_parts(item.begin as *const u8, item.size) };
            table.snapshots.insert(id, (item.begin, bytes.into()));
        }
    }

    /// Lowers the counts of the pointers whose arrays are leaving, once all other counts have moved.
    pub(super) fn release_pointers(&mut self, table: &mut Table, items: &[Item]) {
        // Last first, since the array of one pointer may be the storage of the next.
        for (index, item) in items.iter().enumerate().rev() {
            let data = self.item_entries[index].data;
            let pointer_entry = self.item_entries[index].pointer_entry;
            let pointer = table.pointer_counts.pointer_of(item);
            table.pointer_counts.note_left(item);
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
        // Pointers do not outlast a `delete` of their storage, or a release that finds no reference.
        for change in self.count_changes.iter().filter(|change| change.is_named()) {
            let entry = &table.entries[change.entry];
            if entry.is_only_for_pointers()
                && (change.fell_by == [0; 2] || change.deleted != [false; 2])
            {
                for pointer in table.pointer_counts.within(entry.begin..entry.end) {
                    let old = table.count_pointer(change.entry, pointer, |_| 0);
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
