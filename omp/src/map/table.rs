//! Which host bytes have a copy on one device, and where.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::Address;
use offramp_core::{Allocation, error};

use super::{Flight, NONE, POINTER, Stop};
use crate::Name;
use crate::observe::{Mapping, Range};
use crate::slab::Slab;

/// Why a mapping exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Origin {
    /// A map clause.
    #[default]
    Clause,
    /// A pointer that had to have storage to be attached. Only such attachments count it.
    Pointer,
    /// `declare target`.
    Global,
    /// `omp_target_associate_ptr`.
    Associated,
}

/// The two reference counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Counter {
    Dynamic = 0,
    Hold = 1,
}

/// One mapping. A vacant one has no bytes.
#[derive(Default)]
pub(super) struct Entry {
    pub(super) begin: usize,
    pub(super) end: usize,
    /// The address by which it was mapped. Pointers between that and the data match it too.
    pub(super) base: usize,
    pub(super) device: Address,
    pub(super) name: Name,
    /// The stamps of the passes that made it and that last looked at it.
    pub(super) born: u64,
    pub(super) visited: u64,
    pub(super) counts: [u32; 2],
    pub(super) block: u32,
    /// The flight that claimed it, if the last visitor did.
    pub(super) flight: u32,
    /// The last visitor's notes: its latest span of this entry, and the counters that it moved.
    pub(super) span: u32,
    pub(super) moved: [bool; 2],
    pub(super) origin: Origin,
    pub(super) has_attachments: bool,
}

impl Entry {
    pub(super) fn contains(&self, begin: usize, end: usize) -> bool {
        self.begin <= begin && end <= self.end && begin < self.end
    }

    pub(super) fn translate(&self, host: usize) -> Address {
        self.device.wrapping_add(host.wrapping_sub(self.begin) as u64)
    }

    pub(super) fn is_permanent(&self) -> bool {
        matches!(self.origin, Origin::Global | Origin::Associated)
    }

    pub(super) fn is_unreferenced(&self) -> bool {
        self.counts == [0, 0] && !self.is_permanent()
    }

    pub(super) fn range(&self) -> Range {
        Range {
            host: self.begin,
            device: self.device,
            size: self.end - self.begin,
            name: self.name,
        }
    }
}

/// Device memory that the mappings and private data of one construct share.
#[derive(Default)]
pub(super) struct Block {
    pub(super) memory: Option<Allocation>,
    pub(super) users: u32,
}

#[derive(Default)]
pub(crate) struct Table {
    /// Entries by their first byte. They never overlap.
    index: BTreeMap<usize, u32>,
    pub(super) entries: Slab<Entry>,
    pub(super) blocks: Slab<Block>,
    /// The device's value of each attached pointer, by the pointer's host address.
    pub(super) attachments: BTreeMap<usize, Address>,
    pub(super) flights: Vec<Arc<Flight>>,
    /// A deep copy keeps coming back to the array of structures between their payloads.
    recent: [u32; 2],
    clock: u64,
    globals: usize,
}

impl Table {
    /// A number for one pass over a map list, higher than any before.
    pub(super) fn next_stamp(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// The lowest entry with bytes in `begin..end`, which is not empty.
    pub(super) fn overlapping(&mut self, begin: usize, end: usize) -> Option<u32> {
        for (position, id) in self.recent.into_iter().enumerate() {
            if self.entries.get(id).is_some_and(|entry| entry.contains(begin, begin + 1)) {
                self.recent.swap(0, position);
                return Some(id);
            }
        }
        let mut found = None;
        for (_, &id) in self.index.range(..end).rev() {
            let entry = &self.entries[id];
            if entry.end > begin {
                found = Some(id);
            }
            if entry.begin <= begin {
                break;
            }
        }
        self.recent = [found?, self.recent[0]];
        found
    }

    /// The entry that has all of `begin..end`.
    pub(super) fn containing(&mut self, begin: usize, end: usize) -> Option<u32> {
        let id = self.overlapping(begin, begin.checked_add(1)?)?;
        self.entries[id].contains(begin, end).then_some(id)
    }

    /// The neighbour whose extended range, from its base address to its data, has a pointer that
    /// is in no entry. The address just past an entry is left to whatever comes next.
    pub(super) fn extended_over(&self, pointer: usize) -> Option<u32> {
        let below = self.index.range(..pointer).next_back().map(|(_, &id)| id);
        let above = self.index.range(pointer..).next().map(|(_, &id)| id);
        above
            .filter(|&id| self.entries[id].base <= pointer)
            .or(below.filter(|&id| pointer <= self.entries[id].base))
    }

    /// Fails with the flight to wait for, if another construct has claimed the entry.
    pub(super) fn check_settled(&self, id: u32) -> Result<(), Stop> {
        let entry = &self.entries[id];
        match self.flights.get(entry.flight as usize) {
            Some(flight) if flight.is_flying(entry.visited) => {
                Err(Stop::Wait(Arc::clone(flight), entry.visited))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn insert(&mut self, entry: Entry) -> u32 {
        let begin = entry.begin;
        self.globals += usize::from(entry.origin == Origin::Global);
        let id = self.entries.insert(entry);
        self.index.insert(begin, id);
        id
    }

    /// Gives an entry new bounds, which overlap no other.
    pub(super) fn resize(&mut self, id: u32, begin: usize, end: usize) {
        let entry = &mut self.entries[id];
        self.index.remove(&entry.begin);
        (entry.begin, entry.end) = (begin, end);
        if begin < end {
            self.index.insert(begin, id);
        }
    }

    /// Removes an entry, and returns its block's memory if nothing else uses that.
    pub(super) fn remove(&mut self, id: u32) -> Option<Allocation> {
        let entry = self.entries.remove(id);
        if entry.begin < entry.end {
            self.index.remove(&entry.begin);
        }
        self.globals -= usize::from(entry.origin == Origin::Global);
        if entry.has_attachments {
            self.attachments.extract_if(entry.begin..entry.end, |_, _| true).for_each(drop);
        }
        self.leave_block(entry.block)
    }

    pub(super) fn leave_block(&mut self, block: u32) -> Option<Allocation> {
        if block == NONE {
            return None;
        }
        self.blocks[block].users -= 1;
        if self.blocks[block].users == 0 { self.blocks.remove(block).memory } else { None }
    }

    /// The attached pointers that have a byte in `begin..end`, with their device values.
    pub(super) fn attached(
        &self,
        begin: usize,
        end: usize,
    ) -> impl Iterator<Item = (usize, Address)> {
        self.attachments.range(begin.saturating_sub(POINTER - 1)..end).map(|(&at, &to)| (at, to))
    }

    /// The device address of a mapped host byte.
    pub(crate) fn device_address(&mut self, host: usize) -> Result<Option<Address>, Stop> {
        let Some(id) = self.containing(host, host) else { return Ok(None) };
        self.check_settled(id)?;
        Ok(Some(self.entries[id].translate(host)))
    }

    /// Maps bytes for good, to device memory that is not the table's. Doing so again with the same
    /// range changes nothing, and returns false.
    pub(crate) fn associate(&mut self, range: Range, origin: Origin) -> Result<bool, Stop> {
        let Range { host: begin, device, size, name } = range;
        let Some(end) = begin.checked_add(size).filter(|&end| end > begin) else {
            return Err(
                error!(InvalidArgument, "{size} bytes at {begin:#x} are not a range").into()
            );
        };
        if let Some(id) = self.overlapping(begin, end) {
            self.check_settled(id)?;
            let entry = &self.entries[id];
            if (entry.begin, entry.end, entry.device) == (begin, end, device) {
                return Ok(false);
            }
            return Err(
                error!(InvalidArgument, "{size} bytes at {begin:#x} are mapped already").into()
            );
        }
        let (born, block, flight) = (self.next_stamp(), NONE, NONE);
        let entry = Entry { begin, end, base: begin, device, name, born, ..Entry::default() };
        self.insert(Entry { block, flight, origin, ..entry });
        Ok(true)
    }

    /// Undoes [`associate`](Self::associate).
    pub(crate) fn disassociate(&mut self, host: usize, origin: Origin) -> Result<Range, Stop> {
        let id = self.index.get(&host).copied().filter(|&id| self.entries[id].origin == origin);
        let id = id.ok_or_else(|| error!(InvalidArgument, "{host:#x} is not associated"))?;
        self.check_settled(id)?;
        let entry = &self.entries[id];
        if origin == Origin::Associated && entry.counts[Counter::Hold as usize] > 0 {
            return Err(error!(InvalidArgument, "{host:#x} is held by ompx_hold").into());
        }
        let range = entry.range();
        self.remove(id);
        Ok(range)
    }

    /// Whether anything but `declare target` variables is mapped.
    pub(crate) fn has_mapped_data(&self) -> bool {
        self.index.len() > self.globals
    }

    /// Whether a `declare target` variable is.
    pub(crate) fn has_globals(&self) -> bool {
        self.globals > 0
    }

    pub(crate) fn snapshot(&self) -> Vec<Mapping> {
        let row = |entry: &Entry| Mapping {
            range: entry.range(),
            references: (!entry.is_permanent()).then_some(entry.counts[Counter::Dynamic as usize]),
            holds: entry.counts[Counter::Hold as usize],
        };
        self.index.values().map(|&id| row(&self.entries[id])).collect()
    }

    /// Drops every name, since the library that holds their text may be going away.
    pub(crate) fn forget_names(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.name = Name::default());
    }
}
