//! What one construct is going to do. A plan is reused, so that a warm construct allocates nothing.

use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::{Address, Direction};
use offramp_core::stream::Rect;
use offramp_core::{Allocation, Error, error};

use super::copies::Copies;
use super::layout::Layout;
use super::table::{Counter, Entry};
use super::{Flight, NONE, Table};
use crate::observe::{Event, Range};
use crate::{Item, MapType};

/// Why planning did not finish. The table is as it was.
pub(crate) enum Stop {
    /// Wait for this flight and stamp, and plan again.
    Wait(Arc<Flight>, u64),
    Fail(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fail(error)
    }
}

/// What varies with the device and the settings.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rules {
    /// Data that is not mapped is used where it is.
    pub(crate) zero_copy: bool,
    pub(crate) attach_always: bool,
    /// Small items may share an allocation.
    pub(crate) pack: bool,
    /// Somebody wants [`Plan::events`].
    pub(crate) observed: bool,
}

/// The entries that one item has to do with.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) data: u32,
    /// The one that has the item's pointer.
    pub(super) holder: u32,
}

/// One reference that the construct takes or gives up.
#[derive(Clone, Copy)]
pub(super) struct Move {
    pub(super) entry: u32,
    pub(super) counter: Counter,
    /// How far the count fell, once it has.
    pub(super) fell_by: u32,
}

/// Device bytes that belong to the region alone.
#[derive(Clone, Copy)]
pub(super) struct Private {
    pub(super) item: usize,
    /// The block and offset at first; the device address once memory is bound.
    pub(super) block: u32,
    pub(super) device: Address,
}

pub(crate) struct Plan {
    pub(crate) flight: Arc<Flight>,
    pub(super) flight_index: u32,
    pub(crate) rules: Rules,
    pub(super) stamp: u64,
    /// The stamp of the pass that filled `places`.
    pub(super) placed: u64,
    /// By item.
    pub(super) places: Vec<Place>,
    pub(super) moves: Vec<Move>,
    /// Entries that this construct makes, or is about to remove.
    pub(super) turnover: Vec<u32>,
    pub(super) privates: Vec<Private>,
    /// The launch environment and the reduction buffer, as block and offset.
    pub(super) reduction: Option<[(u32, u64); 2]>,
    pub(crate) layout: Layout,
    /// Blocks, in the table, that hold private data or data that is being updated.
    pub(super) scratch_blocks: Vec<u32>,
    /// Each pointer attached in an older entry, with its former attachment and its host value.
    pub(super) displaced: Vec<(usize, Option<Address>, usize)>,
    pub(crate) uploads: Copies,
    pub(crate) downloads: Copies,
    /// Strided copies, each with its first byte and total size.
    pub(crate) rects: Vec<(Direction, Rect, Range)>,
    /// Device bytes that the end of the region will probably copy back.
    pub(crate) likely_results: core::ops::Range<Address>,
    /// The kernel's arguments, without a launch environment.
    pub(crate) arguments: Vec<u64>,
    pub(crate) launch_environment: Option<Address>,
    /// The device address for each item that asked for it.
    pub(crate) returns: Vec<Address>,
    pub(crate) freed: Vec<Allocation>,
    pub(crate) events: Vec<Event<'static>>,
}

impl Plan {
    pub(crate) fn new(table: &mut Table) -> Self {
        table.flights.push(Arc::default());
        Self::for_flight(
            Arc::clone(&table.flights[table.flights.len() - 1]),
            table.flights.len() - 1,
        )
    }

    fn for_flight(flight: Arc<Flight>, flight_index: usize) -> Self {
        Self {
            flight,
            flight_index: flight_index as u32,
            rules: Rules::default(),
            stamp: 0,
            placed: 0,
            places: Vec::new(),
            moves: Vec::new(),
            turnover: Vec::new(),
            privates: Vec::new(),
            reduction: None,
            layout: Layout::default(),
            scratch_blocks: Vec::new(),
            displaced: Vec::new(),
            uploads: Copies::default(),
            downloads: Copies::default(),
            rects: Vec::new(),
            likely_results: 0..0,
            arguments: Vec::new(),
            launch_environment: None,
            returns: Vec::new(),
            freed: Vec::new(),
            events: Vec::new(),
        }
    }

    /// Its number among the device's plans.
    pub(crate) fn index(&self) -> u32 {
        self.flight_index
    }

    /// Gives back the memory of its lists.
    pub(crate) fn shrink(&mut self) {
        *self = Self::for_flight(Arc::clone(&self.flight), self.flight_index as usize);
    }

    /// Starts the first pass of a construct with `items` items.
    pub(super) fn start(&mut self, table: &mut Table, items: usize) {
        self.stamp = table.next_stamp();
        self.placed = self.stamp;
        self.places.clear();
        self.places.resize(items, Place { data: NONE, holder: NONE });
        self.moves.clear();
        self.turnover.clear();
        self.privates.clear();
        self.layout.clear();
        self.displaced.clear();
        self.uploads.clear();
        self.downloads.clear();
        self.rects.clear();
        self.arguments.clear();
        self.returns.clear();
        self.events.clear();
        (self.reduction, self.launch_environment, self.likely_results) = (None, None, 0..0);
    }

    /// Looks at an entry in this pass, unless another construct has claimed it.
    pub(super) fn visit(&self, table: &mut Table, id: u32) -> Result<(), Stop> {
        if table.entries[id].visited != self.stamp {
            table.check_settled(id)?;
            let entry = &mut table.entries[id];
            (entry.visited, entry.flight, entry.span) = (self.stamp, NONE, NONE);
            entry.moved = [false; 2];
        }
        Ok(())
    }

    /// Keeps others from a visited entry until the flight lands.
    pub(super) fn claim(&self, entry: &mut Entry) {
        entry.flight = self.flight_index;
        self.flight.take_off(self.stamp);
    }

    /// Notes that the construct moves a counter of a visited entry. False if it does so already.
    pub(super) fn add_move(&mut self, entry: &mut Entry, id: u32, counter: Counter) -> bool {
        let first = !core::mem::replace(&mut entry.moved[counter as usize], true);
        if first {
            self.moves.push(Move { entry: id, counter, fell_by: 0 });
        }
        first
    }

    /// An entry found by the first pass, unless it has been removed since.
    pub(super) fn placed_entry<'a>(&self, table: &'a Table, id: u32) -> Option<&'a Entry> {
        table.entries.get(id).filter(|entry| entry.begin < entry.end && entry.born <= self.placed)
    }

    pub(super) fn note(&mut self, event: impl FnOnce() -> Event<'static>) {
        if self.rules.observed {
            self.events.push(event());
        }
    }

    /// Fails if an item that must be mapped is not.
    pub(super) fn check_absent(&self, item: &Item) -> Result<(), Stop> {
        if item.is(MapType::PRESENT) && !self.rules.zero_copy {
            return Err(Stop::Fail(error!(
                InvalidArgument,
                "{item} has the 'present' modifier but is not mapped; map it first, or drop the \
                 modifier"
            )));
        }
        Ok(())
    }
}

pub(super) fn counter_of(item: &Item) -> Counter {
    if item.is(MapType::HOLD) { Counter::Hold } else { Counter::Dynamic }
}
