//! `target update`.

use offramp_core::hal::Direction;

use super::enter::find;
use super::plan::Place;
use super::{NONE, Plan, Section, Stop, Table};
use crate::item::Role;
use crate::observe::Range;
use crate::{Item, MapList, MapType};

impl Plan {
    /// Plans the copies of an update. The caller runs them, then calls [`retire`](Self::retire).
    pub(crate) fn update(&mut self, table: &mut Table, list: &MapList) -> Result<(), Stop> {
        self.start(table, 0);
        for item in &list.items {
            let found = match item.role() {
                Role::Storage => table.containing(item.begin, item.end()),
                Role::Lookup if item.is(MapType::PRESENT) => find(table, item),
                _ => continue,
            };
            match found {
                None => self.check_absent(item)?,
                Some(id) => {
                    self.visit(table, id)?;
                    self.places.push(Place { data: id, holder: NONE });
                    if item.role() == Role::Storage {
                        self.move_bytes(table, id, item, item.begin, item.size);
                    }
                }
            }
        }
        list.sections.iter().try_for_each(|section| self.move_section(table, section))?;
        self.uploads.finish(table, Direction::Upload, &(0..0), self.rules.observed);
        self.downloads.finish(table, Direction::Download, &(0..0), self.rules.observed);
        // It takes no reference, so another thread may unmap the data. The memory has to stay.
        for block in self.places.iter().map(|place| table.entries[place.data].block) {
            if block != NONE && self.scratch_blocks.last() != Some(&block) {
                table.blocks[block].users += 1;
                self.scratch_blocks.push(block);
            }
        }
        Ok(())
    }

    fn move_bytes(&mut self, table: &mut Table, id: u32, item: &Item, host: usize, size: usize) {
        let (entry, range) =
            (&mut table.entries[id], Range { host, device: 0, size, name: item.name });
        if item.is(MapType::TO) {
            self.uploads.add(entry, range, false, true);
        }
        if item.is(MapType::FROM) {
            self.downloads.add(entry, range, true, true);
        }
    }

    fn move_section(&mut self, table: &mut Table, section: &Section) -> Result<(), Stop> {
        let item = &section.item;
        if section.dimensions.iter().any(|dimension| dimension.count == 0) {
            return Ok(());
        }
        let first = section.first_byte(|begin, end| table.containing(begin, end).is_some())?;
        let Some((host, id)) = first.and_then(|host| Some((host, table.containing(host, host)?)))
        else {
            return self.check_absent(item);
        };
        self.visit(table, id)?;
        self.places.push(Place { data: id, holder: NONE });
        let (entry, host_address) = (&table.entries[id], host as u64);
        let device = entry.translate(host);
        if entry.has_attachments {
            let rect = section.rect(host_address, device)?;
            return Ok(rect.for_each_row(|row, _| {
                self.move_bytes(table, id, item, row as usize, rect.row_size());
                Ok(())
            })?);
        }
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
