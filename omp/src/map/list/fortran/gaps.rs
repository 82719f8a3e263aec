//! What happens to the items of a Fortran array that have gaps, which flang passes as if they had
//! none.
//!
//! An update copies the elements that were meant. Any other construct can only refer to an array
//! that is mapped as a whole, because a kernel finds each element by the host's strides.

use core::ops::Range;

use offramp_core::{Error, Result, error};

use super::shape::{Shape, text_shows_gaps};
use crate::item::Role;
use crate::map::MapList;
use crate::map::plan::counter_of;
use crate::observe::Activity;
use crate::{Item, MapType};

const COPIED: MapType = MapType::TO.union(MapType::FROM);

impl MapList {
    /// Corrects or refuses the item at `index`, which is not what flang has passed.
    #[cold]
    pub(super) fn correct_gaps(&mut self, index: usize, shape: Shape) -> Result<()> {
        let item = self.items[index];
        let bytes = match (shape, self.activity) {
            (Shape::Strided { .. }, Activity::Update) if item.expanded => {
                return Err(error!(
                    Unsupported,
                    "{} is not contiguous and its elements have a mapper; update the whole array, \
                     or one contiguous part at a time",
                    item.name
                ));
            }
            (Shape::Strided { bytes, element_size, dimensions }, Activity::Update) => {
                let map_type = item.map_type - MapType::POINTER_AND_OBJECT;
                let (base, begin) = (bytes.start, bytes.start);
                self.items[index] = Item { size: 0, map_type: map_type - MapType::PRESENT, ..item };
                let first = Item { base, begin, size: element_size, map_type, ..item };
                self.push_strided(first, dimensions);
                return Ok(());
            }
            (Shape::Misplaced, Activity::Update) => return Err(misplaced(&item)),
            (Shape::Misplaced, _) => {
                // The start does not matter if the whole array is mapped, and nothing is copied.
                let check = self.check_needs_no_copy(index, &(item.begin..item.end()));
                return check.map_err(|_| misplaced(&item));
            }
            (_, Activity::Update) => return Err(unknown_elements(&item)),
            (Shape::Strided { bytes, .. }, _) => bytes,
            // OpenMP requires an item of a `map` clause to be contiguous.
            (Shape::Ambiguous { may_be_as_passed: false }, _) => item.begin..item.end(),
            _ => return Ok(()),
        };
        self.check_needs_no_copy(index, &bytes)?;
        if !item.expanded {
            self.items[index] = Item { begin: bytes.start, size: 0, ..item };
            let attaches = |it: &&mut Item| it.is(MapType::ATTACH) && it.begin == item.begin;
            self.items[index..].iter_mut().filter(attaches).for_each(|it| it.begin = bytes.start);
        }
        Ok(())
    }

    /// Fails unless the item at `index`, which has gaps and lies within `bytes`, can be an item that
    /// only refers to a mapping.
    fn check_needs_no_copy(&self, index: usize, bytes: &Range<usize>) -> Result<()> {
        let item = &self.items[index];
        let is_exit = self.activity == Activity::Exit;
        let copies = item.map_type & if is_exit { MapType::FROM } else { COPIED };
        let wanted =
            if copies.is_empty() { copies } else { copies | item.map_type & MapType::ALWAYS };
        let covers = |(other, it): (usize, &Item)| {
            let has_bytes = it.begin <= bytes.start && bytes.end <= it.end();
            other != index && it.role() == Role::Storage && has_bytes && it.is(wanted)
        };
        if self.items.iter().enumerate().any(covers) {
            return Ok(());
        }
        let counts = self.table.as_ref().and_then(|table| {
            let table = &mut *table.lock();
            let id = table.containing(bytes.start, bytes.end)?;
            let entry = &table.entries[id];
            entry.is_mapped().then_some((entry.counts, entry.is_permanent()))
        });
        let would_copy = match counts {
            None if is_exit => return Ok(()),
            None => {
                return Err(error!(
                    InvalidArgument,
                    "{} is not contiguous, so it cannot be mapped by itself; map the whole array \
                     first, or give the dummy argument the `contiguous` attribute",
                    item.name
                ));
            }
            Some((mut counts, is_permanent)) => {
                let count = &mut counts[counter_of(item)];
                *count = if item.is(MapType::DELETE) { 0 } else { count.saturating_sub(1) };
                item.is(MapType::ALWAYS) || is_exit && counts == [0; 2] && !is_permanent
            }
        };
        if would_copy && !copies.is_empty() {
            return Err(error!(
                InvalidArgument,
                "{} is not contiguous, so a `map` clause cannot copy it; use `target update`, or \
                 name the whole array",
                item.name
            ));
        }
        Ok(())
    }

    /// Fails if an item of an update has no descriptor, and its text shows that it has gaps.
    pub(super) fn check_updates_by_text(&self) -> Result<()> {
        for (index, item) in self.items.iter().enumerate() {
            if item.map_type.intersects(COPIED)
                && !item.name.is_descriptor()
                && item.name.expression().is_some_and(|text| text.ends_with(')'))
                && item.name.is_fortran()
                && !self.variables.iter().any(|it| it.data == index)
                && text_shows_gaps(item)
                && self.is_part_of_mapping(item)
            {
                return Err(unknown_elements(item));
            }
        }
        Ok(())
    }

    /// Whether more than `item` is mapped there. If not, it cannot have gaps.
    fn is_part_of_mapping(&self, item: &Item) -> bool {
        self.table.as_ref().is_some_and(|table| {
            let table = &mut *table.lock();
            let entry = table.containing(item.begin, item.end()).map(|id| &table.entries[id]);
            entry.is_some_and(|entry| entry.end - entry.begin > item.size)
        })
    }
}

fn misplaced(item: &Item) -> Error {
    error!(
        InvalidArgument,
        "flang passes the wrong start for {}; write each single index as a range, such as j:j",
        item.name
    )
}

fn unknown_elements(item: &Item) -> Error {
    error!(
        InvalidArgument,
        "flang does not say which elements the update of {} means; associate a pointer with the \
         section and update the pointer, or update the whole array",
        item.name
    )
}
