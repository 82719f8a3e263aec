//! The end of a construct: give up references, plan the downloads, and remove the entries that
//! nothing refers to. The ways to undo a construct that has failed are here too.

use alloc::vec::Vec;
use core::ops;

use offramp_core::hal::{Address, Direction};

use super::plan::{OldAttachment, llvm_counts, spans_members};
use super::pointers::has_lone_pointer;
use super::table::{Block, DYNAMIC, Exposure, HOLD};
use super::{NONE, Outcome, POINTER_SIZE, Plan, Table};
use crate::host_memory::BufferedDownload;
use crate::item::Role;
use crate::observe::{Event, Range};
use crate::{Item, MapType};

impl Plan {
    /// Plans `exit data`. The caller runs the downloads and then calls
    /// [`remove_unreferenced`](Self::remove_unreferenced), or [`undo_exit`](Self::undo_exit) if
    /// they fail.
    pub(crate) fn exit(&mut self, table: &mut Table, items: &[Item]) -> Outcome {
        self.start(table, items.len());
        // This loop changes no count, so there is nothing to undo if it stops.
        for (index, item) in items.iter().enumerate() {
            match item.role() {
                Role::Storage | Role::ZeroLength => {
                    self.find_leaving(table, items, index)?;
                    self.find_pointer(table, item, index)?;
                }
                Role::Lookup if table.find_item(item).is_none() => {
                    self.check_may_be_absent(item)?
                }
                _ => {}
            }
        }
        self.lower_counts(table);
        self.release_pointers(table, items);
        self.compare_with_llvm(table, items);
        if self.rules.tracks_presence {
            let named = items.iter().filter(|item| item.names_data());
            named.for_each(|item| table.zero_copy.exit(item, self.pass));
        }
        self.plan_downloads(table, items, 0..0);
        Ok(())
    }

    /// Records which references the item at `index` gives up. An item that is wider than what is
    /// mapped stands for every entry that has a part of it.
    fn find_leaving(&mut self, table: &mut Table, items: &[Item], index: usize) -> Outcome {
        let item = &items[index];
        let mut next = table.find_item(item);
        let fits = next.is_some_and(|id| table.entries[id].contains(item.begin, item.end()));
        if item.size > 0 && !fits && spans_members(items, index) {
            // The members have items of their own, and whatever lies between them stays mapped.
            return Ok(());
        }
        if next.is_none() || item.size > 0 && !fits && !item.is(MapType::IMPLICIT) {
            self.check_may_be_absent(item)?;
        }
        self.item_entries[index].data = next.unwrap_or(NONE);
        while let Some(id) = next {
            self.visit(table, id)?;
            let change = self.count_change_of(&mut table.entries[id], id);
            change.llvm_references += i32::from(llvm_counts(item));
            if !item.is(MapType::POINTERS_ONLY) {
                change.release(item);
            }
            next = (item.size > 0 && !fits).then(|| table.next_before(id, item.end())).flatten();
            self.further_entries.extend(next.map(|id| (index, id)));
        }
        Ok(())
    }

    /// Records the entry that has the item's pointer, if the entry's count or the pointer's is to
    /// fall.
    fn find_pointer(&mut self, table: &mut Table, item: &Item, index: usize) -> Outcome {
        if !item.is(MapType::POINTER_AND_OBJECT) {
            return Ok(());
        }
        // On a data construct, clang sets `PARAMETER` to say that a clause names the pointer too.
        let is_named = has_lone_pointer(item) && item.is(MapType::PARAMETER);
        let pointer = table.pointer_of(item);
        let pointer_entry = table.containing(pointer, pointer.saturating_add(POINTER_SIZE));
        let Some(id) = pointer_entry.filter(|&id| is_named || table.entries[id].pointers > 0)
        else {
            return Ok(());
        };
        self.visit(table, id)?;
        self.item_entries[index].pointer_entry = id;
        let change = self.count_change_of(&mut table.entries[id], id);
        if is_named {
            change.release(item);
        }
        Ok(())
    }

    /// Every pair of an item's index and an entry that has some of that item's data.
    fn entries_of_items(&self) -> impl Iterator<Item = (usize, u32)> {
        let first = self.item_entries.iter().map(|entries| entries.data).enumerate();
        first.filter(|&(_, id)| id != NONE).chain(self.further_entries.iter().copied())
    }

    /// Follows the counts that LLVM's runtime would have, since programs were tested against those.
    ///
    /// That runtime changes a count once for each item, and not once for each construct. It also
    /// counts an array as a reference to the structure that points to it. Where that would make it
    /// copy data back and offramp does not, this either plans the copy or arranges for a warning.
    fn compare_with_llvm(&mut self, table: &mut Table, items: &[Item]) {
        let item_of = |id: u32| self.item_entries.iter().position(|entries| entries.data == id);
        // A `from` item finds nothing, because offramp has ended its mapping before LLVM's would.
        let unmapped = items.iter().zip(&self.item_entries).filter(|(_, it)| it.data == NONE);
        let mut wanted = unmapped.map(|(item, _)| item).filter(|item| item.is(MapType::FROM));
        if let Some(late) = wanted.find(|item| table.unmapped_early.contains(&item.begin)) {
            self.alias_mismatch = Some(*late);
            table.unmapped_early = 0..0;
        }
        for change in &mut self.count_changes {
            let entry = &mut table.entries[change.entry];
            entry.llvm_surplus = entry.llvm_surplus.saturating_sub(change.llvm_surplus());
            entry.aliases_exited_together |= change.is_named() && change.llvm_references > 1;
            let under_llvm = entry.llvm_count();
            if entry.is_unreferenced() && under_llvm > 0 && !change.deleted[DYNAMIC] {
                // LLVM's runtime would keep the mapping, so the program may still ask for its data.
                let item = item_of(change.entry).map(|index| &items[index]);
                if item.is_some_and(|item| !item.is(MapType::FROM) && !item.is(MapType::MEMBER)) {
                    table.unmapped_early = entry.begin..entry.end;
                }
            } else if entry.counts[DYNAMIC] == 0 || entry.is_permanent() {
                // There is no count left that could differ.
                entry.llvm_surplus = 0;
                entry.unmapped_under_llvm = false;
                entry.aliases_exited_together = false;
            } else if under_llvm == 0 && entry.aliases_exited_together {
                // LLVM's runtime would unmap it now, since it counts each of the aliases that left
                // together. offramp keeps the mapping, and warns.
                entry.llvm_surplus = 0;
                self.alias_mismatch = item_of(change.entry).map(|index| items[index]);
            } else if under_llvm == 0 && !entry.unmapped_under_llvm {
                // LLVM's runtime would unmap a structure along with its arrays. Its data is copied
                // back, but the entry stays, since the program may be counting as OpenMP does.
                entry.unmapped_under_llvm = true;
                table.any_unmapped_under_llvm = true;
                change.ends = true;
            }
        }
    }

    /// Plans the end of the region that this plan began: it gives up exactly the references that it
    /// took. The host has a copy of [`likely_results`](Self::likely_results) by now.
    pub(crate) fn end_region(&mut self, table: &mut Table, items: &[Item]) -> Outcome {
        // Another thread's `delete` may have removed some of the entries.
        let mut count_changes = core::mem::take(&mut self.count_changes);
        count_changes.retain(|change| self.surviving_entry(table, change.entry).is_some());
        self.count_changes = count_changes;
        self.count_changes.iter().try_for_each(|change| table.check_unclaimed(change.entry))?;
        // If another construct has visited the new entries, it may have changed their data after
        // the kernel, and what was read ahead may be stale.
        let alone =
            self.created.iter().all(|new| table.entries[new.id].visited_in == self.first_pass);
        let read_ahead = if alone { self.likely_results.clone() } else { 0..0 };
        self.pass = table.next_pass();
        for (index, change) in self.count_changes.iter().enumerate() {
            self.visit(table, change.entry)?;
            table.entries[change.entry].count_change = index as u32;
        }
        self.lower_counts(table);
        self.plan_downloads(table, items, read_ahead);
        Ok(())
    }

    /// Applies the count changes to the table, and notes which mappings end.
    fn lower_counts(&mut self, table: &mut Table) {
        for change in &mut self.count_changes {
            let entry = &mut table.entries[change.entry];
            for (counter, count) in entry.counts.iter_mut().enumerate() {
                let fall =
                    if change.deleted[counter] { *count } else { change.counted[counter].into() };
                change.fell_by[counter] = fall.min(*count);
                *count -= change.fell_by[counter];
            }
            change.ends = change.fell_by != [0; 2] && !entry.is_mapped();
        }
    }

    /// Claims the entries that are to be removed, and plans the copies back. Device bytes within
    /// `read_ahead` are on the host already.
    fn plan_downloads(&mut self, table: &mut Table, items: &[Item], read_ahead: ops::Range<u64>) {
        for change in &self.count_changes {
            let entry = &mut table.entries[change.entry];
            if entry.is_unreferenced() {
                self.claim_entry(entry);
                self.to_remove.push(change.entry);
            }
            if (change.ends || entry.is_unreferenced()) && !table.running_kernels.is_empty() {
                self.awaited_kernels.extend(table.kernels_using(change.entry));
            }
        }
        let mut downloads = core::mem::take(&mut self.downloads);
        for (index, id) in self.entries_of_items() {
            let item = &items[index];
            if item.is_copied_back()
                && self.surviving_entry(table, id).is_some()
                && let entry = &mut table.entries[id]
                && let ends = self.count_changes[entry.count_change as usize].ends
                && (ends || item.is(MapType::ALWAYS) && entry.is_mapped())
            {
                // This construct's reference is gone, so only the claim stops another from freeing
                // the entry during the download.
                self.claim_entry(entry);
                let device = entry.translate(item.begin);
                let range = Range { host: item.begin, device, size: item.size, name: item.name };
                match table.snapshots.get(&id) {
                    Some((start, sent)) if (*start, sent.len()) == (item.begin, item.size) => {
                        let attached = table.attached(item.begin, item.end());
                        downloads.ranges.extend(self.rules.observed.then_some(range));
                        let kept = attached.map(|(at, _)| at..at + POINTER_SIZE).collect();
                        let sent = Some(sent.clone());
                        downloads.buffered.push(BufferedDownload { range, sent, kept });
                    }
                    _ => downloads.add(entry, range, true, true),
                }
            }
        }
        self.downloads = downloads;
        if !table.snapshots.is_empty() {
            for change in self.count_changes.iter().filter(|change| change.ends) {
                table.snapshots.remove(&change.entry);
            }
        }
        self.downloads.finish(table, Direction::Download, read_ahead, self.rules.observed);
    }

    /// Whether [`remove_unreferenced`](Self::remove_unreferenced) has work to do, and so is worth a
    /// lock.
    pub(crate) fn has_anything_to_remove(&self) -> bool {
        !self.to_remove.is_empty() || !self.held_blocks.is_empty()
    }

    /// Removes the entries that have lost their last reference, and gives up the blocks that the
    /// construct held. Blocks that are now unused go to [`freed`](Self::freed).
    pub(crate) fn remove_unreferenced(&mut self, table: &mut Table) {
        // Going backwards lets the next construct reuse the indices in the same order.
        while let Some(id) = self.to_remove.pop() {
            self.record_event(|| Event::Released(table.entries[id].range()));
            self.freed.extend(table.remove(id));
        }
        self.count_changes.clear();
        self.events.append(&mut self.private_ends);
        self.freed.extend(self.held_blocks.drain(..).filter_map(|id| table.release_block(id)));
    }

    /// Restores the counts, after the downloads of an exit have failed.
    pub(crate) fn undo_exit(&mut self, table: &mut Table) {
        for change in &self.count_changes {
            if self.surviving_entry(table, change.entry).is_some() {
                let counts = &mut table.entries[change.entry].counts;
                *counts = [DYNAMIC, HOLD].map(|it| counts[it] + change.fell_by[it]);
            }
        }
        self.restore_pointers(table);
        self.to_remove.clear();
    }

    /// The device addresses and old values of the pointers that this construct has attached. Before
    /// an undo, the caller writes them in this order, so that none is left pointing to freed
    /// memory.
    pub(crate) fn words_to_restore(&self, table: &mut Table) -> Vec<(Address, u64)> {
        let word = |old: &OldAttachment| {
            let id = table.containing(old.pointer, old.pointer + POINTER_SIZE)?;
            let address = self.surviving_entry(table, id)?.translate(old.pointer);
            Some((address, old.attached_to.unwrap_or(old.host_value as u64)))
        };
        self.old_attachments.iter().rev().filter_map(word).collect()
    }

    /// Undoes [`enter`](Self::enter) and [`bind`](Self::bind), however far they got. It copies
    /// nothing.
    pub(crate) fn undo_enter(&mut self, table: &mut Table) {
        table.revision += self.old_attachments.len() as u64;
        while let Some(OldAttachment { pointer, attached_to, .. }) = self.old_attachments.pop() {
            match (attached_to, table.attachments.get_mut(&pointer)) {
                (Some(old), Some(value)) => *value = old,
                _ => _ = table.attachments.remove(&pointer),
            }
        }
        self.restore_pointers(table);
        // An entry that a merge has emptied still has its count change, so this finds every new
        // entry.
        for change in &self.count_changes {
            let entry = &mut table.entries[change.entry];
            // Skip an entry that has been removed since, or whose index has been reused.
            if (1..=self.first_pass).contains(&entry.created_in) {
                let counts = entry.counts;
                entry.counts =
                    [DYNAMIC, HOLD].map(|it| counts[it].saturating_sub(change.counted[it].into()));
                // If another construct has brought the count to zero, that construct removes the
                // entry.
                let is_ours = entry.counts != counts || !change.is_named();
                self.to_remove.extend((is_ours && entry.is_unreferenced()).then_some(change.entry));
            }
        }
        let unbound = self.layout.blocks.drain(..).filter_map(|block| block.memory);
        self.freed.extend(unbound.map(|memory| Block::new(memory, Exposure::None)));
        self.remove_unreferenced(table);
        for (id, bytes) in self.replaced.drain(..) {
            table.resize(id, bytes.start, bytes.end);
        }
        self.events.clear();
    }
}
