//! The end of a construct: give up references, copy back, and remove what nobody refers to.

use alloc::vec::Vec;

use offramp_core::hal::{Address, Direction};

use super::enter::{counts_its_pointer, find};
use super::plan::counter_of;
use super::{NONE, Origin, POINTER, Plan, Stop, Table};
use crate::item::Role;
use crate::observe::{Event, Range};
use crate::{Item, MapType};

impl Plan {
    /// Plans `exit data`. The caller runs the downloads, then calls [`retire`](Self::retire) or
    /// [`reinstate`](Self::reinstate).
    pub(crate) fn exit(&mut self, table: &mut Table, items: &[Item]) -> Result<(), Stop> {
        self.start(table, items.len());
        for (index, item) in items.iter().enumerate() {
            let role = item.role();
            let found = match role {
                Role::Storage if !item.is(MapType::IMPLICIT) => {
                    table.containing(item.begin, item.end())
                }
                Role::Storage => find(table, item),
                Role::Lookup if item.is(MapType::PRESENT) || item.is(MapType::DELETE) => {
                    find(table, item)
                }
                _ => continue,
            };
            let Some(id) = found else {
                self.check_absent(item)?;
                continue;
            };
            self.visit(table, id)?;
            // `delete` reaches through a zero-length section; a count does not, as it was not taken.
            if role == Role::Storage || (item.is(MapType::DELETE) && !item.expanded) {
                self.add_move(&mut table.entries[id], id, counter_of(item));
                self.places[index].data = id;
            }
            if role == Role::Storage
                && counts_its_pointer(item)
                && let Some(holder) = table.containing(item.base, item.base.saturating_add(POINTER))
                && table.entries[holder].origin == Origin::Pointer
            {
                self.visit(table, holder)?;
                self.add_move(&mut table.entries[holder], holder, counter_of(item));
                self.places[index].holder = holder;
            }
        }
        // `moved` has done its job of counting once, and now marks the counts that survive.
        for (item, place) in items.iter().zip(&self.places).filter(|(i, _)| i.is(MapType::DELETE)) {
            for id in [place.data, place.holder].into_iter().filter(|&id| id != NONE) {
                table.entries[id].moved[counter_of(item) as usize] = false;
            }
        }
        self.release(table, items, &(0..0));
        Ok(())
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
        for step in &self.moves {
            self.visit(table, step.entry)?;
            table.entries[step.entry].moved[step.counter as usize] = true;
        }
        self.release(table, items, &fetched);
        Ok(())
    }

    fn release(&mut self, table: &mut Table, items: &[Item], fetched: &core::ops::Range<u64>) {
        for step in &mut self.moves {
            let entry = &mut table.entries[step.entry];
            let count = &mut entry.counts[step.counter as usize];
            step.fell_by = if entry.moved[step.counter as usize] { 1.min(*count) } else { *count };
            *count -= step.fell_by;
            if step.fell_by > 0 && entry.is_unreferenced() {
                self.turnover.push(step.entry);
            }
        }
        for &id in &self.turnover {
            self.claim(&mut table.entries[id]);
        }
        for (item, place) in items.iter().zip(&self.places) {
            if item.is(MapType::FROM)
                && item.role() == Role::Storage
                && self.placed_entry(table, place.data).is_some()
                && let entry = &mut table.entries[place.data]
                && (entry.is_unreferenced() || item.is(MapType::ALWAYS))
            {
                // With its reference gone, only the claim keeps others from freeing it.
                self.claim(entry);
                let range = Range { host: item.begin, device: 0, size: item.size, name: item.name };
                self.downloads.add(entry, range, true, true);
            }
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
                table.entries[step.entry].counts[step.counter as usize] += step.fell_by;
            }
        }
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
        // Entries emptied by a merge still have their moves, so every new entry is found here.
        self.turnover.clear();
        for step in &self.moves {
            let entry = &mut table.entries[step.entry];
            if (1..=self.placed).contains(&entry.born) && entry.counts[step.counter as usize] > 0 {
                entry.counts[step.counter as usize] -= 1;
                self.turnover.extend(entry.is_unreferenced().then_some(step.entry));
            }
        }
        self.freed.extend(self.layout.blocks.drain(..).filter_map(|block| block.memory));
        self.retire(table);
        self.events.clear();
    }
}
