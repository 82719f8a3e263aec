//! The start of a construct, first half: take references, and lay out what is new.

use offramp_core::error;

use super::layout::Shape;
use super::plan::{Private, counter_of};
use super::table::{Counter, Entry};
use super::{NONE, Origin, POINTER, Plan, Stop, Table};
use crate::item::Role;
use crate::{Item, MapType, Name};

/// Two counters and the address of the reduction buffer.
const LAUNCH_ENVIRONMENT: usize = 16;

impl Plan {
    /// Takes the references of `items`. If [`layout`](Self::layout) then has blocks, the caller
    /// gives each its memory. Either way [`bind`](Self::bind) or [`abandon`](Self::abandon) follows.
    ///
    /// # Safety
    /// The pointers that items name as their base are readable.
    pub(crate) unsafe fn enter(
        &mut self,
        table: &mut Table,
        items: &[Item],
        reduction_bytes: usize,
    ) -> Result<(), Stop> {
        self.start(table, items.len());
        // SAFETY: the caller's promise.
        if let Err(stop) = unsafe { self.acquire(table, items) } {
            self.abandon(table);
            self.flight.land();
            return Err(stop);
        }
        self.lay_out(table, items, reduction_bytes);
        Ok(())
    }

    unsafe fn acquire(&mut self, table: &mut Table, items: &[Item]) -> Result<(), Stop> {
        // `present` is about what was mapped before, so it cannot wait for its turn.
        for item in items.iter().filter(|item| item.is(MapType::PRESENT)) {
            let found = match item.role() {
                Role::Storage if !item.is(MapType::IMPLICIT) => {
                    table.containing(item.begin, item.end())
                }
                Role::Storage | Role::Lookup => find(table, item),
                _ => continue,
            };
            found.map_or_else(|| self.check_absent(item), |id| self.visit(table, id))?;
        }
        let mut merged = false;
        for (index, item) in items.iter().enumerate().filter(|(_, i)| i.role() == Role::Storage) {
            // SAFETY: the caller's promise.
            let base = unsafe { item.data_base() };
            self.places[index].data = self.acquire_storage(table, item, base, &mut merged)?;
        }
        // Only now is it known what is mapped, whatever the order of the clauses.
        for (index, item) in items.iter().enumerate() {
            let role = item.role();
            if matches!(role, Role::Literal | Role::Private) {
                continue;
            }
            let stale = merged && self.places[index].data != NONE;
            if (role != Role::Storage || stale)
                && let Some(id) = find(table, item).or_else(|| find_by_pointer(table, item))
            {
                self.visit(table, id)?;
                self.places[index].data = id;
            }
            let attaches = item.map_type.intersects(MapType::POINTER_AND_OBJECT | MapType::ATTACH);
            if attaches && role != Role::PrivatePointer && !item.expanded {
                self.places[index].holder = self.acquire_holder(table, item)?;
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
        let (begin, end) = (item.begin, item.end());
        if item.size > isize::MAX as usize || end - begin < item.size {
            return Err(Stop::Fail(error!(
                InvalidArgument,
                "{item} is larger than memory; check the length of its array section"
            )));
        }
        let id = match table.overlapping(begin, end) {
            None if self.rules.zero_copy && !item.is(MapType::CLOSE) => return Ok(NONE),
            None => {
                self.create(table, Entry { begin, end, base, name: item.name, ..<_>::default() })
            }
            Some(id) => {
                self.visit(table, id)?;
                if table.entries[id].contains(begin, end) {
                    id
                } else {
                    *merged = true;
                    self.reconcile(table, item, id)?
                }
            }
        };
        self.take_reference(table, id, counter_of(item));
        Ok(id)
    }

    fn create(&mut self, table: &mut Table, entry: Entry) -> u32 {
        let (born, visited) = (self.stamp, self.stamp);
        let mut entry = Entry { born, visited, block: NONE, span: NONE, ..entry };
        self.claim(&mut entry);
        let id = table.insert(entry);
        self.turnover.push(id);
        id
    }

    fn take_reference(&mut self, table: &mut Table, id: u32, counter: Counter) {
        let entry = &mut table.entries[id];
        if self.add_move(entry, id, counter) {
            entry.counts[counter as usize] = entry.counts[counter as usize].saturating_add(1);
        }
    }

    /// Settles an item that is partly mapped, from entry `first` on. Entries that this construct
    /// made grow into one. Older ones cannot move, so only an implicit item makes do with them.
    fn reconcile(&mut self, table: &mut Table, item: &Item, first: u32) -> Result<u32, Stop> {
        let mut next = Some(first);
        while let Some(id) = next {
            self.visit(table, id)?;
            let entry = &table.entries[id];
            if entry.born != self.stamp {
                if item.is(MapType::IMPLICIT) {
                    return Ok(id);
                }
                let Entry { begin, end, name, .. } = *entry;
                return Err(Stop::Fail(error!(
                    InvalidArgument,
                    "{item} would extend the existing mapping of {name} ({} bytes at {begin:#x}); \
                     map the whole of it first, or unmap the part",
                    end - begin
                )));
            }
            let rest = entry.end;
            next = (rest < item.end()).then(|| table.overlapping(rest, item.end())).flatten();
        }
        let Entry { begin, end, .. } = table.entries[first];
        let (mut rest, mut end) = (end, end.max(item.end()));
        while let Some(id) = (rest < end).then(|| table.overlapping(rest, end)).flatten() {
            let Entry { end: its_end, moved, .. } = table.entries[id];
            (rest, end) = (its_end, end.max(its_end));
            // Emptied now, and removed when the pass lays out its entries or is abandoned.
            table.resize(id, 0, 0);
            for counter in [Counter::Dynamic, Counter::Hold] {
                if moved[counter as usize] {
                    self.take_reference(table, first, counter);
                }
            }
        }
        if item.begin < begin {
            let entry = &mut table.entries[first];
            (entry.base, entry.name) = (entry.base.min(item.begin), item.name);
        }
        table.resize(first, begin.min(item.begin), end);
        Ok(first)
    }

    /// The entry that has the item's pointer, made if the pointer would otherwise have no storage.
    fn acquire_holder(&mut self, table: &mut Table, item: &Item) -> Result<u32, Stop> {
        let (begin, end) = (item.base, item.base.saturating_add(POINTER));
        let counted = counts_its_pointer(item);
        let id = match table.overlapping(begin, end) {
            Some(id) if table.entries[id].contains(begin, end) => id,
            None if counted && !self.rules.zero_copy => {
                let origin = Origin::Pointer;
                self.create(table, Entry { begin, end, base: begin, origin, ..Entry::default() })
            }
            _ => return Ok(NONE),
        };
        self.visit(table, id)?;
        if counted && table.entries[id].origin == Origin::Pointer {
            self.take_reference(table, id, counter_of(item));
        }
        Ok(id)
    }

    fn lay_out(&mut self, table: &mut Table, items: &[Item], reduction_bytes: usize) {
        let pack = self.rules.pack;
        let emptied = |table: &Table, id: u32| table.entries[id].end == 0;
        self.moves.retain(|step| !emptied(table, step.entry));
        self.turnover.retain(|&id| !emptied(table, id) || table.remove(id).is_some());
        for &id in &self.turnover {
            let entry = &mut table.entries[id];
            let shape = Shape::mirroring(entry.base, entry.begin, entry.end - entry.begin);
            let (block, offset) = self.layout.place(shape, entry.name, pack);
            // The block's index in the plan; `bind` gives it one in the table.
            (entry.span, entry.device) = (block, offset);
        }
        for (index, item) in items.iter().enumerate() {
            let shape = match item.role() {
                Role::Private => Shape::mirroring(item.base, item.begin, item.size.max(1)),
                Role::PrivatePointer => Shape::plain(item.size.max(POINTER)),
                _ => continue,
            };
            let (block, device) = self.layout.place(shape, item.name, pack);
            self.privates.push(Private { item: index, block, device });
        }
        if reduction_bytes > 0 {
            let mut place = |size| self.layout.place(Shape::plain(size), Name::default(), pack);
            self.reduction = Some([place(LAUNCH_ENVIRONMENT), place(reduction_bytes)]);
        }
    }
}

/// The entry that an item refers to without having to fit inside it.
pub(super) fn find(table: &mut Table, item: &Item) -> Option<u32> {
    let is_range = matches!(item.role(), Role::Storage | Role::Lookup) && item.size > 0;
    match item.begin {
        0 => None,
        begin if is_range => table.overlapping(begin, item.end()),
        begin => table.containing(begin, begin),
    }
}

/// The entry that a pointer outside every mapping still belongs to.
fn find_by_pointer(table: &Table, item: &Item) -> Option<u32> {
    let is_pointer = item.begin != 0 && (item.size == 0 || item.role() != Role::Lookup);
    is_pointer.then(|| table.extended_over(item.begin)).flatten()
}

/// Whether the item's pointer needs storage of its own: it is in no structure, and the kernel does
/// not get its value as a parameter.
pub(super) fn counts_its_pointer(item: &Item) -> bool {
    let exempt = MapType::MEMBER | MapType::PARAMETER | MapType::LITERAL;
    item.is(MapType::POINTER_AND_OBJECT) && !item.map_type.intersects(exempt) && item.size > 0
}
