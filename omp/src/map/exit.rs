//! The end of a construct: give up references, copy back, and remove what nobody refers to.

use alloc::vec::Vec;

use offramp_core::hal::{Address, Direction};

use super::copies::Careful;
use super::enter::find;
use super::plan::{counter_of, llvm_counts, spans_members};
use super::pointers::has_lone_pointer;
use super::table::{Block, Counter};
use super::{NONE, POINTER, Plan, Stop, Table};
use crate::item::Role;
use crate::observe::{Event, Range};
use crate::{Item, MapType};

const DYNAMIC: usize = Counter::Dynamic as usize;

impl Plan {
    /// Plans `exit data`. The caller runs the downloads, then calls [`retire`](Self::retire) or
    /// [`reinstate`](Self::reinstate).
    pub(crate) fn exit(&mut self, table: &mut Table, items: &[Item]) -> Result<(), Stop> {
        self.start(table, items.len());
        for (index, item) in items.iter().enumerate() {
            match item.role() {
                Role::Storage | Role::ZeroLength => {
                    self.find_leaving(table, items, index)?;
                    self.find_pointer(table, item, index)?;
                }
                Role::Lookup if find(table, item).is_none() => self.check_absent(item)?,
                _ => {}
            }
        }
        self.lower_counts(table);
        self.release_pointers(table, items);
        self.compare_with_llvm(table, items);
        if self.rules.tracks_presence {
            let is_data = |it: &&Item| matches!(it.role(), Role::Storage | Role::ZeroLength);
            let named = items.iter().filter(is_data).filter(|it| !it.is(MapType::POINTERS_ONLY));
            named.for_each(|item| table.shared.exit(item, self.stamp));
        }
        self.plan_downloads(table, items, &(0..0));
        Ok(())
    }

    /// Notes the references that one item gives up. An item that is wider than what is mapped
    /// stands for each mapping that has a part of it.
    fn find_leaving(
        &mut self,
        table: &mut Table,
        items: &[Item],
        index: usize,
    ) -> Result<(), Stop> {
        let item = &items[index];
        let mut next = find(table, item);
        let fits = next.is_some_and(|id| table.entries[id].contains(item.begin, item.end()));
        if item.size > 0 && !fits && spans_members(items, index) {
            // What lies between the members is not meant.
            return Ok(());
        }
        if next.is_none() || item.size > 0 && !fits && !item.is(MapType::IMPLICIT) {
            self.check_absent(item)?;
        }
        self.places[index].data = next.unwrap_or(NONE);
        while let Some(id) = next {
            self.visit(table, id)?;
            let step = self.move_of(&mut table.entries[id], id);
            step.llvm_moves += i32::from(llvm_counts(item));
            if !item.is(MapType::POINTERS_ONLY) {
                step.counted[counter_of(item) as usize] = true;
                step.deleted[counter_of(item) as usize] |= item.is(MapType::DELETE);
            }
            next = (item.size > 0 && !fits).then(|| table.next_before(id, item.end())).flatten();
            self.parts.extend(next.map(|id| (index, id)));
        }
        Ok(())
    }

    /// Notes the entry that has the item's pointer, if a count of that is to fall.
    fn find_pointer(&mut self, table: &mut Table, item: &Item, index: usize) -> Result<(), Stop> {
        let is_named = has_lone_pointer(item) && item.is(MapType::PARAMETER);
        if !item.is(MapType::POINTER_AND_OBJECT) {
            return Ok(());
        }
        let pointer = table.pointer_counts.pointer_of(item);
        let holder = table.containing(pointer, pointer.saturating_add(POINTER));
        let Some(id) = holder.filter(|&id| is_named || table.entries[id].pointers > 0) else {
            return Ok(());
        };
        self.visit(table, id)?;
        self.places[index].holder = id;
        let step = self.move_of(&mut table.entries[id], id);
        if is_named {
            step.counted[counter_of(item) as usize] = true;
            step.deleted[counter_of(item) as usize] |= item.is(MapType::DELETE);
        }
        Ok(())
    }

    /// The index of each item that has data, with each entry that has some of it.
    fn entries_of_items(&self) -> impl Iterator<Item = (usize, u32)> {
        let first = self.places.iter().map(|place| place.data).enumerate();
        first.filter(|&(_, id)| id != NONE).chain(self.parts.iter().copied())
    }

    /// Follows the counts that LLVM's runtime would have, since programs were tested on those.
    fn compare_with_llvm(&mut self, table: &mut Table, items: &[Item]) {
        let item_of = |id: u32| self.places.iter().position(|place| place.data == id);
        if let Some(late) = items.iter().zip(&self.places).find(|(item, place)| {
            place.data == NONE && item.is(MapType::FROM) && table.ended_early.contains(&item.begin)
        }) {
            (self.miscounted, table.ended_early) = (Some(*late.0), 0..0);
        }
        for step in &mut self.moves {
            let entry = &mut table.entries[step.entry];
            entry.llvm_surplus = entry.llvm_surplus.saturating_sub(step.llvm_surplus());
            entry.aliases_left |= step.is_named() && step.llvm_moves > 1;
            let under_llvm = entry.counts[DYNAMIC].saturating_add_signed(entry.llvm_surplus);
            if entry.is_unreferenced() && under_llvm > 0 && !step.deleted[DYNAMIC] {
                let item = item_of(step.entry).map(|index| &items[index]);
                if item.is_some_and(|item| !item.is(MapType::FROM) && !item.is(MapType::MEMBER)) {
                    table.ended_early = entry.begin..entry.end;
                }
            } else if entry.counts[DYNAMIC] == 0 || entry.is_permanent() {
                entry.llvm_surplus = 0;
                (entry.lapsed, entry.aliases_left) = (false, false);
            } else if under_llvm == 0 && entry.aliases_left {
                entry.llvm_surplus = 0;
                self.miscounted = item_of(step.entry).map(|index| items[index]);
            } else if under_llvm == 0 && !entry.lapsed {
                (entry.lapsed, table.any_lapsed, step.ends) = (true, true, true);
            }
        }
    }

    /// Plans the end of the region that this plan began, from the same items: what was mapped is
    /// what is unmapped. `read_ahead` says that the host has [`likely_results`](Self::likely_results).
    pub(crate) fn end_region(
        &mut self,
        table: &mut Table,
        items: &[Item],
        read_ahead: bool,
    ) -> Result<(), Stop> {
        // Another thread's `delete` may have removed some.
        let mut moves = core::mem::take(&mut self.moves);
        moves.retain(|step| self.placed_entry(table, step.entry).is_some());
        self.moves = moves;
        self.moves.iter().try_for_each(|step| table.check_settled(step.entry))?;
        // Whoever else has looked at the new entries may have changed them since the kernel.
        let alone = self.turnover.iter().all(|&id| table.entries[id].visited == self.placed);
        let fetched = if read_ahead && alone { self.likely_results.clone() } else { 0..0 };
        self.stamp = table.next_stamp();
        self.turnover.clear();
        for (index, step) in self.moves.iter().enumerate() {
            self.visit(table, step.entry)?;
            table.entries[step.entry].step = index as u32;
        }
        self.lower_counts(table);
        self.plan_downloads(table, items, &fetched);
        Ok(())
    }

    fn lower_counts(&mut self, table: &mut Table) {
        for step in &mut self.moves {
            let entry = &mut table.entries[step.entry];
            for (counter, count) in entry.counts.iter_mut().enumerate() {
                let fall =
                    if step.deleted[counter] { *count } else { step.counted[counter].into() };
                step.fell_by[counter] = fall.min(*count);
                *count -= step.fell_by[counter];
            }
            step.ends = step.fell_by != [0; 2] && !entry.is_mapped();
        }
    }

    /// Claims the entries that are to be removed, and works out what comes back.
    fn plan_downloads(
        &mut self,
        table: &mut Table,
        items: &[Item],
        fetched: &core::ops::Range<u64>,
    ) {
        for step in &self.moves {
            let entry = &mut table.entries[step.entry];
            if entry.is_unreferenced() {
                self.claim(entry);
                self.turnover.push(step.entry);
            }
        }
        let mut downloads = core::mem::take(&mut self.downloads);
        for (index, id) in self.entries_of_items() {
            let item = &items[index];
            if item.is(MapType::FROM)
                && item.role() == Role::Storage
                && self.placed_entry(table, id).is_some()
                && let entry = &mut table.entries[id]
                && let ends = self.moves[entry.step as usize].ends
                && (ends || item.is(MapType::ALWAYS) && entry.is_mapped())
            {
                // With its reference gone, only the claim keeps others from freeing it.
                self.claim(entry);
                let device = entry.translate(item.begin);
                let range = Range { host: item.begin, device, size: item.size, name: item.name };
                match table.baselines.get(&id) {
                    Some((start, sent)) if (*start, sent.len()) == (item.begin, item.size) => {
                        let attached = table.attached(item.begin, item.end());
                        downloads.ranges.extend(self.rules.observed.then_some(range));
                        downloads.careful.push(Careful::changes(range, sent, attached));
                    }
                    _ => downloads.add(entry, range, true, true),
                }
            }
        }
        self.downloads = downloads;
        if !table.baselines.is_empty() {
            self.moves
                .iter()
                .filter(|step| step.ends)
                .for_each(|step| drop(table.baselines.remove(&step.entry)));
        }
        self.downloads.finish(table, Direction::Download, fetched, self.rules.observed);
    }

    pub(crate) fn has_something_to_retire(&self) -> bool {
        !self.turnover.is_empty() || !self.scratch_blocks.is_empty()
    }

    /// Removes the entries that lost their last reference, and the region's private data.
    pub(crate) fn retire(&mut self, table: &mut Table) {
        // Last first, so that their indices are reused in the same order.
        while let Some(id) = self.turnover.pop() {
            self.note(|| Event::Released(table.entries[id].range()));
            self.freed.extend(table.remove(id));
        }
        self.moves.clear();
        self.freed.extend(self.scratch_blocks.drain(..).filter_map(|id| table.leave_block(id)));
    }

    /// Takes back an exit whose downloads failed.
    pub(crate) fn reinstate(&mut self, table: &mut Table) {
        for step in &self.moves {
            if self.placed_entry(table, step.entry).is_some() {
                let counts = &mut table.entries[step.entry].counts;
                *counts = [0, 1].map(|counter| counts[counter] + step.fell_by[counter]);
            }
        }
        self.restore_pointers(table);
        self.turnover.clear();
    }

    /// The words to write, in order, so that no pointer is left aimed at abandoned data.
    pub(crate) fn displaced_words(&self, table: &mut Table) -> Vec<(Address, u64)> {
        let word = |&(pointer, old, host_value): &(usize, Option<Address>, usize)| {
            let holder = table.containing(pointer, pointer + POINTER)?;
            let address = self.placed_entry(table, holder)?.translate(pointer);
            Some((address, old.unwrap_or(host_value as u64)))
        };
        self.displaced.iter().rev().filter_map(word).collect()
    }

    /// Takes back an entry, at any point, without copying anything.
    pub(crate) fn abandon(&mut self, table: &mut Table) {
        while let Some((pointer, old, _)) = self.displaced.pop() {
            match (old, table.attachments.get_mut(&pointer)) {
                (Some(old), Some(value)) => *value = old,
                _ => _ = table.attachments.remove(&pointer),
            }
        }
        self.restore_pointers(table);
        // Entries emptied by a merge still have their moves, so every new entry is found here.
        self.turnover.clear();
        for step in &self.moves {
            let entry = &mut table.entries[step.entry];
            if (1..=self.placed).contains(&entry.born) {
                let counts = entry.counts;
                entry.counts = [0, 1].map(|it| counts[it].saturating_sub(step.counted[it].into()));
                // An entry that another construct has emptied, or is removing, is left to it.
                let is_ours = entry.counts != counts || !step.is_named();
                self.turnover.extend((is_ours && entry.is_unreferenced()).then_some(step.entry));
            }
        }
        let unbound = self.layout.blocks.drain(..).filter_map(|block| block.memory);
        self.freed.extend(unbound.map(Block::unused));
        self.retire(table);
        for (id, bytes) in self.replaced.drain(..) {
            table.resize(id, bytes.start, bytes.end);
        }
        self.events.clear();
    }
}
