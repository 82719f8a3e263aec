//! The start of a construct, second half: with memory in hand, work out addresses and uploads.

use offramp_core::hal::{Address, Direction};
use offramp_core::stream::Piece;

use super::plan::{Lifetime, Place, PlacedScratch};
use super::table::Block;
use super::{Exposure, NONE, POINTER, Plan, Stop, Table};
use crate::item::Role;
use crate::observe::{Event, Range};
use crate::{Item, MapType};

impl Plan {
    /// Looks again at the entries whose pointers may be attached, after the table was unlocked.
    pub(crate) fn revisit_holders(&self, table: &mut Table) -> Result<(), Stop> {
        self.places.iter().try_for_each(|place| match self.placed_entry(table, place.holder) {
            Some(_) => self.visit(table, place.holder),
            None => Ok(()),
        })
    }

    /// Completes [`enter`](Self::enter), or [`revisit_holders`](Self::revisit_holders), with the
    /// table still locked.
    ///
    /// # Safety
    /// As `enter`, with the same items.
    pub(crate) unsafe fn bind(&mut self, table: &mut Table, items: &[Item]) {
        self.bind_memory(table);
        self.take_over_pointers(table);
        if self.lifetime == Lifetime::Data {
            self.note_lasting(table, items);
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.attach_pointers(table, items);
            self.pass_addresses(table, items);
        }
        for (index, item) in items.iter().enumerate() {
            let data = self.places[index].data;
            if item.role() != Role::Storage || self.placed_entry(table, data).is_none() {
                continue;
            }
            let entry = &table.entries[data];
            let renewed = item.is(MapType::TO) && entry.renewed && entry.visited == self.stamp;
            if renewed {
                // SAFETY: the caller's promise.
                unsafe { self.renew(table, data, item) };
            }
            let entry = &mut table.entries[data];
            let range = Range { host: item.begin, device: 0, size: item.size, name: item.name };
            let fresh = entry.born == self.stamp;
            if item.is(MapType::TO) && (fresh || renewed || item.is(MapType::ALWAYS)) {
                self.uploads.add(entry, range, fresh, true);
            }
            if self.rules.observed && !fresh {
                self.events
                    .push(Event::Found(Range { device: entry.translate(item.begin), ..range }));
            }
        }
        self.upload_pointers(table, items);
        self.upload_privates(items);
        self.predict_results(table, items);
        self.uploads.finish(table, Direction::Upload, &(0..0), self.rules.observed);
        self.hint_at_round_trips(table, items);
    }

    /// Notes what a data construct leaves behind for later ones.
    fn note_lasting(&self, table: &mut Table, items: &[Item]) {
        for step in &self.moves {
            if self.placed_entry(table, step.entry).is_some() {
                table.expose(step.entry, Exposure::Possible);
                let entry = &mut table.entries[step.entry];
                entry.llvm_surplus = entry.llvm_surplus.saturating_add(step.llvm_surplus());
                entry.lapsed &= entry.counts[0].saturating_add_signed(entry.llvm_surplus) == 0;
            }
        }
        for (item, place) in items.iter().zip(&self.places) {
            table.pointer_counts.note_entered(item);
            if item.is(MapType::RETURN) && self.placed_entry(table, place.data).is_some() {
                table.expose(place.data, Exposure::Certain);
            }
            let is_data = matches!(item.role(), Role::Storage | Role::ZeroLength);
            if self.rules.tracks_presence && is_data && !item.is(MapType::POINTERS_ONLY) {
                table.shared.enter(item, self.stamp);
            }
        }
    }

    fn bind_memory(&mut self, table: &mut Table) {
        for block in &mut self.layout.blocks {
            let memory = block.memory.take();
            block.start = memory.as_ref().map_or(0, |memory| memory.address());
            let lasts = block.packed && self.lifetime == Lifetime::Data;
            let packed_bytes = if lasts { block.request().0 } else { 0 };
            table.packed_bytes += packed_bytes;
            let packed_bytes = packed_bytes as u32;
            block.id = table.blocks.insert(Block {
                memory,
                is_packed: block.packed,
                packed_bytes,
                ..Block::default()
            });
        }
        let blocks = &self.layout.blocks;
        for &id in &self.turnover {
            let entry = &mut table.entries[id];
            let block = &blocks[core::mem::replace(&mut entry.span, NONE) as usize];
            (entry.block, entry.device) = (block.id, block.start + entry.device);
            table.blocks[block.id].users += 1;
            if self.rules.observed {
                self.events.push(Event::Allocated(entry.range()));
            }
        }
        let mut bind_scratch = |block: &mut u32, device: &mut Address| {
            let new = &blocks[*block as usize];
            (*block, *device) = (new.id, new.start + *device);
            table.blocks[new.id].users += 1;
            self.scratch_blocks.push(new.id);
        };
        for private in &mut self.privates {
            bind_scratch(&mut private.block, &mut private.device);
        }
        if let Some(PlacedScratch { header, buffer, .. }) = &mut self.scratch {
            bind_scratch(&mut header.0, &mut header.1);
            bind_scratch(&mut buffer.0, &mut buffer.1);
        }
    }

    /// What the device calls `host`, if the item's data is mapped.
    fn translated(&self, table: &Table, index: usize, host: usize) -> Option<Address> {
        let entry = self.placed_entry(table, self.places[index].data)?;
        Some(entry.translate(host))
    }

    /// The device address of a host byte that has a private copy.
    fn private_address(&self, items: &[Item], host: usize) -> Option<Address> {
        self.privates.iter().find_map(|private| {
            let item = &items[private.item];
            let inside = item.role() == Role::Private && (item.begin..item.end()).contains(&host);
            inside.then(|| private.device + (host - item.begin) as u64)
        })
    }

    /// Records attachments, and leaves in each place only a holder whose pointer is to be written.
    unsafe fn attach_pointers(&mut self, table: &mut Table, items: &[Item]) {
        for (index, item) in items.iter().enumerate() {
            let (role, Place { data, holder }) = (item.role(), self.places[index]);
            if holder == NONE && !matches!(role, Role::Capture | Role::PrivatePointer) {
                continue;
            }
            self.places[index].holder = NONE;
            // SAFETY: the caller's promise.
            let host_value = unsafe { item.data_base() };
            let value = self.translated(table, index, host_value).or_else(|| match role {
                Role::Capture => self.private_address(items, host_value),
                _ => None,
            });
            if role == Role::PrivatePointer
                || (role == Role::Capture && self.private_address(items, item.base).is_some())
            {
                self.uploads.private_pointers.extend(value.map(|value| (item.base, value)));
                continue;
            }
            let Some(entry) = self.placed_entry(table, holder) else { continue };
            let holder_is_new = entry.born == self.stamp;
            let Some(value) = value else {
                // A pointer to nothing that is mapped keeps its value.
                if holder_is_new && role != Role::Attach {
                    self.places[index].holder = holder;
                } else if self.rules.zero_copy && role != Role::Capture {
                    // The device uses the data in place, so its pointer needs the host's value.
                    let old = table.attachments.remove(&item.base);
                    self.displaced.extend(old.map(|old| (item.base, Some(old), host_value)));
                    self.claim(&mut table.entries[holder]);
                    self.places[index].holder = holder;
                }
                continue;
            };
            let old = table.attachments.get(&item.base).copied().filter(|_| !holder_is_new);
            let due = holder_is_new
                || self.placed_entry(table, data).is_some_and(|data| data.born == self.stamp)
                || item.is(MapType::ALWAYS)
                || match role {
                    Role::Attach => self.rules.attach_always,
                    // Programs built for the older form count on it attaching whenever it differs.
                    _ => old != Some(value),
                };
            if due {
                self.claim(&mut table.entries[holder]);
                table.entries[holder].has_attachments = true;
                table.attachments.insert(item.base, value);
                self.displaced.extend((!holder_is_new).then_some((item.base, old, host_value)));
                self.places[index].holder = holder;
            }
        }
    }

    fn upload_pointers(&mut self, table: &mut Table, items: &[Item]) {
        for (item, place) in items.iter().zip(&self.places).filter(|(_, p)| p.holder != NONE) {
            // A Fortran descriptor's bounds go along with its pointer.
            let size = if item.role() == Role::Attach { item.size.max(POINTER) } else { POINTER };
            let entry = &mut table.entries[place.holder];
            let fresh = entry.born == self.stamp;
            self.uploads.add(entry, Range::unnamed(item.base, 0, size), fresh, false);
        }
    }

    fn upload_privates(&mut self, items: &[Item]) {
        for private in &self.privates {
            let item = &items[private.item];
            let is_pointer = item.role() == Role::PrivatePointer;
            let host = if is_pointer { item.base } else { item.begin };
            if (is_pointer || item.is(MapType::TO)) && item.size > 0 {
                let range =
                    Range { host, device: private.device, size: item.size, name: item.name };
                self.uploads.add_private(range, private.block);
            }
        }
        if let Some(PlacedScratch { contents, header, buffer }) = &self.scratch {
            for (word, address) in contents.header(buffer.1).zip((header.1..).step_by(POINTER)) {
                self.uploads.add_word(address, word, header.0);
            }
        }
    }

    /// Works out the kernel's arguments, and the addresses that the program wants back.
    unsafe fn pass_addresses(&mut self, table: &Table, items: &[Item]) {
        let mut privates = self.privates.iter();
        for (index, item) in items.iter().enumerate() {
            let role = item.role();
            let private = matches!(role, Role::Private | Role::PrivatePointer)
                .then(|| privates.next())
                .flatten();
            if !item.map_type.intersects(MapType::PARAMETER | MapType::RETURN) {
                continue;
            }
            let address = match (role, private) {
                (Role::PrivatePointer, Some(private)) => private.device,
                (_, Some(private)) => {
                    private.device.wrapping_add(item.base.wrapping_sub(item.begin) as u64)
                }
                (Role::Literal, _) => item.base as u64,
                _ => {
                    // SAFETY: the caller's promise.
                    let host = unsafe { item.data_base() };
                    let absent = if item.is(MapType::NULL_IF_ABSENT) { 0 } else { host as u64 };
                    self.translated(table, index, host).unwrap_or(absent)
                }
            };
            if item.is(MapType::PARAMETER) {
                self.arguments.push(address);
            }
            if item.is(MapType::RETURN) {
                self.returns.push(address);
            }
        }
    }

    /// Marks the large uploads whose host bytes will be overwritten later.
    fn hint_at_round_trips(&mut self, table: &Table, items: &[Item]) {
        const LARGE: usize = 1 << 20;
        let returns = |item: &Item| {
            item.size >= LARGE && item.is(MapType::FROM) && item.role() == Role::Storage
        };
        for (index, item) in items.iter().enumerate().filter(|(_, item)| returns(item)) {
            let Some(begin) = self.translated(table, index, item.begin) else { continue };
            // Pieces are in the order of their device addresses.
            let first = self.uploads.pieces.partition_point(|piece| piece.device < begin);
            let inside =
                |piece: &&mut Piece| piece.device + piece.size as u64 <= begin + item.size as u64;
            for piece in self.uploads.pieces[first..].iter_mut().take_while(inside) {
                piece.comes_back = piece.size >= LARGE;
            }
        }
    }

    /// Finds what a region will copy back out of its first packed block, if nobody else maps it
    /// meanwhile. Reading that right behind the kernel saves a second wait.
    fn predict_results(&mut self, table: &Table, items: &[Item]) {
        let Some(block) = self.layout.blocks.iter().find(|block| block.packed) else { return };
        let (mut start, mut end) = (Address::MAX, 0);
        for (item, place) in items.iter().zip(&self.places) {
            if item.is(MapType::FROM)
                && item.role() == Role::Storage
                && let Some(entry) = self.placed_entry(table, place.data)
                && !entry.renewed
                && entry.block == block.id
            {
                start = start.min(entry.translate(item.begin));
                end = end.max(entry.translate(item.end()));
            }
        }
        self.likely_results = start.min(end)..end;
    }
}
