//! Describes the table and a plan to a [checker](crate::check), and changes neither.

use alloc::vec::Vec;
use core::ops;

use offramp_core::hal::{Address, Direction};

use super::plan::spans_members;
use super::table::TableEntry;
use super::{Plan, Table};
use crate::item::Role;
use crate::observe::Range;
use crate::{Item, MapList, MapType};

/// The rows of a strided copy are listed one by one only if the list is small beside their array.
const ALWAYS_LISTED: u64 = 4096;
const BYTES_PER_LISTED_ROW: u64 = 1024;

/// The device bytes that a construct copies in one direction. Each list is sorted, and its ranges
/// overlap only if the program's sections do.
#[derive(Clone, Debug, Default)]
pub struct Copied {
    /// All of these bytes are copied.
    pub exact: Vec<ops::Range<Address>>,
    /// Each of these reaches from the first to the last of very many short rows.
    pub roughly: Vec<ops::Range<Address>>,
}

/// One mapping.
#[derive(Clone, Copy, Debug)]
pub struct Mapped {
    /// Its bytes and its name.
    pub range: Range,
    /// Two mappings of the same bytes have different numbers.
    pub number: u64,
    /// No clause has mapped it. It only holds pointers to data that is mapped.
    pub is_for_pointers: bool,
    /// It may have attached pointers.
    pub has_attachments: bool,
    /// It spans members of a structure, and the bytes between them are not meant to be used.
    pub has_gaps: bool,
}

/// What an item of a construct is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UseKind {
    /// It names bytes to map, unmap or update.
    Data,
    /// It only provides storage for members or pointers that other items name.
    Container,
    /// It is a pointer with no bytes, whose value is `begin`.
    Pointer,
    /// The kernel gets `base` as it is.
    Value,
    /// The kernel gets its own copy of the bytes.
    Private,
    /// A lambda has captured the address `begin`, and stores it at `base`.
    Capture,
}

/// An item, and the mapping that it refers to.
#[derive(Clone, Copy, Debug)]
pub struct Use {
    /// The item's position in the construct's list.
    pub index: usize,
    /// The item.
    pub item: Item,
    /// What it is for.
    pub kind: UseKind,
    /// The first mapping that has any of its bytes, or the one that its pointer matches.
    pub mapping: Option<Mapped>,
}

fn describe(entry: &TableEntry) -> Mapped {
    Mapped {
        range: entry.range(),
        number: entry.created_in,
        is_for_pointers: entry.is_only_for_pointers(),
        has_attachments: entry.has_attachments,
        has_gaps: entry.is_structure || entry.pointers > 0,
    }
}

impl Table {
    /// Describes an entry, unless it is about to be removed.
    fn view(&self, id: u32) -> Option<Mapped> {
        Some(&self.entries[id]).filter(|entry| !entry.is_unreferenced()).map(describe)
    }

    pub(crate) fn view_matching(&mut self, pointer: usize) -> Option<Mapped> {
        self.matching(pointer).and_then(|id| self.view(id))
    }

    pub(crate) fn uses(&mut self, items: &[Item]) -> Vec<Use> {
        let one = |(index, &item): (usize, &Item)| {
            let is_container = item.is(MapType::POINTERS_ONLY) || spans_members(items, index);
            let kind = match item.role() {
                Role::Storage if is_container => UseKind::Container,
                Role::Storage => UseKind::Data,
                Role::ZeroLength => UseKind::Pointer,
                Role::Literal => UseKind::Value,
                Role::Private => UseKind::Private,
                Role::Capture => UseKind::Capture,
                Role::PrivatePointer | Role::Lookup | Role::Attach => return None,
            };
            let has_mapping = !matches!(kind, UseKind::Value | UseKind::Private);
            let id = has_mapping.then(|| self.find_item(&item)).flatten();
            Some(Use { index, item, kind, mapping: id.and_then(|id| self.view(id)) })
        };
        items.iter().enumerate().filter_map(one).collect()
    }

    pub(crate) fn absent_sections(&mut self, list: &MapList) -> Vec<Item> {
        let sections = list.sections.iter();
        let with_elements = sections.filter(|it| it.dimensions.iter().all(|it| it.count > 0));
        with_elements.filter(|it| matches!(it.locate(self), Ok(None))).map(|it| it.item).collect()
    }

    /// Whether a device address lies in the copy of any mapping. This looks at all of them.
    pub(crate) fn has_copy_at(&self, address: Address) -> bool {
        let mut ranges = self.index.values().map(|&id| self.entries[id].range());
        ranges.any(|it| (it.device..=it.device + it.size as u64).contains(&address))
    }

    pub(crate) fn mapped_bytes(&mut self, bytes: ops::Range<usize>) -> usize {
        let first = (!bytes.is_empty()).then(|| self.overlapping(bytes.start, bytes.end)).flatten();
        let ids = core::iter::successors(first, |&id| self.next_before(id, bytes.end));
        let entries = ids.map(|id| &self.entries[id]).filter(|entry| !entry.is_unreferenced());
        entries.map(|entry| entry.end.min(bytes.end) - entry.begin.max(bytes.start)).sum()
    }

    pub(crate) fn attached_in(&self, bytes: ops::Range<usize>) -> Vec<(usize, Address)> {
        self.attached(bytes.start, bytes.end).collect()
    }
}

impl Plan {
    pub(crate) fn created_mappings(&self, table: &Table) -> Vec<(Mapped, [usize; 2])> {
        let entries = self.created.iter().filter_map(|new| self.surviving_entry(table, new.id));
        entries.map(|it| (describe(it), self.layout.guard_sizes(it.end - it.begin))).collect()
    }

    pub(crate) fn ending_mappings(&self, table: &Table) -> Vec<Mapped> {
        self.to_remove.iter().map(|&id| describe(&table.entries[id])).collect()
    }

    pub(crate) fn copied_bytes(&self, direction: Direction) -> Copied {
        let is_upload = direction == Direction::Upload;
        let copies = if is_upload { &self.uploads } else { &self.downloads };
        let pieces = copies.pieces.iter().chain(&copies.read_ahead).map(|it| (it.device, it.size));
        let buffered = copies.buffered.iter().map(|it| (it.range.device, it.range.size));
        let exact = Vec::from_iter(pieces.chain(buffered).map(|(at, n)| at..at + n as u64));
        let mut copied = Copied { exact, roughly: Vec::new() };
        for (_, rect, _) in self.rects.iter().filter(|(way, ..)| *way == direction) {
            let for_each_row = |visit: &mut dyn FnMut(ops::Range<Address>)| {
                // The closure cannot fail.
                _ = rect.for_each_row(|to, from| {
                    let start = if is_upload { to } else { from };
                    visit(start..start + rect.row_size() as u64);
                    Ok(())
                });
            };
            let (mut first, mut last, mut rows) = (Address::MAX, 0, 0);
            for_each_row(&mut |row| {
                (first, last, rows) = (first.min(row.start), last.max(row.end), rows + 1)
            });
            if rows <= ALWAYS_LISTED + last.saturating_sub(first) / BYTES_PER_LISTED_ROW {
                for_each_row(&mut |row| copied.exact.push(row));
            } else {
                copied.roughly.push(first..last);
            }
        }
        copied.exact.sort_unstable_by_key(|range| range.start);
        copied.roughly.sort_unstable_by_key(|range| range.start);
        copied
    }
}
