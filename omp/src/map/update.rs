//! Planning `target update`, which copies mapped data and changes no reference count.

use offramp_core::hal::Direction;

use super::plan::{ItemEntries, spans_members};
use super::strided::Section;
use super::{NONE, Outcome, Plan, Table};
use crate::item::Role;
use crate::observe::Range;
use crate::{Item, MapList, MapType};

impl Plan {
    /// Plans the copies of an update. The caller runs them, and then calls
    /// [`remove_unreferenced`](Self::remove_unreferenced) to give up the blocks.
    pub(crate) fn update(&mut self, table: &mut Table, list: &MapList) -> Outcome {
        self.start(table, 0);
        for (index, item) in list.items.iter().enumerate() {
            let is_present = match item.role() {
                Role::Storage if spans_members(&list.items, index) => continue,
                Role::Storage => self.update_bytes(table, item)?,
                Role::ZeroLength | Role::Lookup if item.is(MapType::PRESENT) => {
                    table.find_item(item).is_some()
                }
                _ => continue,
            };
            if !is_present {
                self.check_may_be_absent(item)?;
            }
        }
        list.sections.iter().try_for_each(|section| self.update_section(table, section))?;
        self.uploads.finish(table, Direction::Upload, 0..0, self.rules.observed);
        self.downloads.finish(table, Direction::Download, 0..0, self.rules.observed);
        // An update takes no reference, so another thread may unmap the data during the copy.
        // Holding the blocks keeps their memory from being reused until the copy has finished.
        for block in self.item_entries.iter().map(|entries| table.entries[entries.data].block) {
            if block != NONE && self.held_blocks.last() != Some(&block) {
                table.blocks[block].users += 1;
                self.held_blocks.push(block);
            }
        }
        Ok(())
    }

    /// Plans the copy of whatever is mapped of an item's bytes. Returns whether all of them are.
    fn update_bytes(&mut self, table: &mut Table, item: &Item) -> Outcome<bool> {
        let Item { begin: host, size, name, .. } = *item;
        let end = item.end();
        let range = Range { host, device: 0, size, name };
        let mut next = table.overlapping(host, end);
        let mut missing = size;
        while let Some(id) = next {
            self.use_entry(table, id)?;
            let entry = &mut table.entries[id];
            missing -= entry.end.min(end) - entry.begin.max(host);
            if item.is(MapType::TO) {
                self.uploads.add(entry, range, false, true);
            }
            if item.is(MapType::FROM) && entry.is_mapped() {
                self.downloads.add(entry, range, true, true);
            }
            next = (entry.end < end).then(|| table.next_before(id, end)).flatten();
        }
        Ok(missing == 0)
    }

    /// Visits an entry, and lists it among those whose blocks the update holds.
    fn use_entry(&mut self, table: &mut Table, id: u32) -> Outcome {
        if self.item_entries.last().is_none_or(|entries| entries.data != id) {
            self.item_entries.push(ItemEntries { data: id, pointer_entry: NONE });
        }
        self.visit(table, id)
    }

    /// Plans the copies of a strided section.
    fn update_section(&mut self, table: &mut Table, section: &Section) -> Outcome {
        let item = &section.item;
        if section.dimensions.iter().any(|dimension| dimension.count == 0) {
            return Ok(());
        }
        let Some(bytes) = section.locate(table)? else { return self.check_may_be_absent(item) };
        let host = bytes.start;
        let host_address = bytes.start as u64;
        let whole =
            table.containing(host, bytes.end).filter(|&id| !table.entries[id].has_attachments);
        let Some(id) = whole else {
            // The section spans several entries or may have attached pointers, so it goes row by
            // row.
            let rect = section.rect(host_address, host_address)?;
            let mut moved = Ok(true);
            rect.for_each_row(|row, _| {
                if let Ok(all) = moved {
                    let row = Item { begin: row as usize, size: rect.row_size(), ..*item };
                    moved = self.update_bytes(table, &row).map(|it| it && all);
                }
                Ok(())
            })?;
            return if moved? { Ok(()) } else { self.check_may_be_absent(item) };
        };
        self.use_entry(table, id)?;
        let device = table.entries[id].translate(host);
        for (flag, direction, to, from) in [
            (MapType::TO, Direction::Upload, device, host_address),
            (MapType::FROM, Direction::Download, host_address, device),
        ] {
            if item.is(flag) {
                let rect = section.rect(to, from)?;
                let range = Range { host, device, size: rect.bytes(), name: item.name };
                self.rects.push((direction, rect, range));
            }
        }
        Ok(())
    }
}
