//! Which elements a strided section of a `target update` names.
//!
//! For each dimension, clang passes the lower bound as an index, and the distance in bytes between
//! the chosen elements. To find the first element we also need the *unit*, which is the size of one
//! index: that distance divided by the step. But clang passes neither the unit nor the step.
//!
//! In the last dimension, the unit is the element's size. In the others it comes from the section's
//! text, or else by trying every possible step and keeping the *candidates* that lie in mapped
//! data. If two candidates remain, the update fails, since a guess could copy the wrong data.

use alloc::vec::Vec;
use core::ops::Range;

use offramp_core::hal::{Address, Rows};
use offramp_core::stream::Rect;
use offramp_core::{Error, Result, error};

use super::Table;
use super::section_text::{Subscript, parse_subscripts};
use crate::{Dimension, Item, MapType};

/// A search that has tried this many combinations of steps gives up, and the update fails.
const MAX_CANDIDATES: usize = 1 << 16;

/// A strided section of the array at `item.begin`, whose elements have `item.size` bytes.
pub(crate) struct Section {
    pub(crate) item: Item,
    /// The dimensions, outermost first.
    pub(crate) dimensions: Vec<Dimension>,
    /// The user has declared that any step which cannot be worked out is 1.
    pub(crate) unit_steps: bool,
}

/// The error for a section that could mean more than one set of elements.
fn ambiguous(item: &Item) -> Error {
    let remedy = match item.name.expression() {
        Some(_) => "write each step as a number",
        None => "write each step as a number and build with -gline-tables-only",
    };
    error!(
        InvalidArgument,
        "clang does not say which elements the strided update of {} means; {remedy}, or set \
         OFFRAMP_STRIDED_NO_OUTER_STEP=1 if only last dimensions have steps",
        item.name
    )
}

impl Section {
    /// Clang sometimes drops a section's step and passes it as a contiguous `item`. If the item's
    /// text has such a step, this returns the strided section that was meant.
    pub(crate) fn from_text(item: &Item) -> Result<Option<(Item, Vec<Dimension>)>> {
        let has_step = |text: &&str| text.bytes().filter(|&byte| byte == b':').count() >= 2;
        let Some(text) = item.name.expression().filter(has_step) else { return Ok(None) };
        let subscripts = parse_subscripts(text);
        let Some(&Subscript { first, count, step }) = subscripts.last() else { return Ok(None) };
        // The item for the pointer that leads to the section has the same text, but is not copied.
        let moves = item.map_type.intersects(MapType::TO | MapType::FROM);
        if step == Some(1) || count == Some(1) || item.size == 0 || !moves {
            return Ok(None);
        }
        // The unit follows from the section's length, or from its distance to the base address.
        let is_direct = subscripts.len() == 1
            && !text.contains(['.', '>'])
            && !item.is(MapType::POINTER_AND_OBJECT);
        let by_bound =
            || item.begin.checked_sub(item.base)?.checked_div(first.filter(|_| is_direct)?);
        let unit = count.and_then(|count| item.size.checked_div(count)).or_else(by_bound);
        let unit = unit.filter(|&unit| unit > 0 && item.size.is_multiple_of(unit));
        let stride = unit.zip(step).and_then(|(unit, step)| unit.checked_mul(step));
        let Some((unit, stride)) = unit.zip(stride) else {
            return Err(error!(
                InvalidArgument,
                "clang has dropped the step of the update of {}, and its text does not say enough; \
                 write its step and length as numbers, or use omp_target_memcpy_rect",
                item.name
            ));
        };
        // `MEMBER` tells `check_leading_indices` that the section does start at `begin`.
        let map_type = (item.map_type - MapType::POINTER_AND_OBJECT) | MapType::MEMBER;
        let dimensions = Vec::from([Dimension { first: 0, count: item.size / unit, stride }]);
        Ok(Some((Item { base: item.begin, size: unit, map_type, ..*item }, dimensions)))
    }

    /// The host bytes from the first element to the end of the last, or `None` if none of them is
    /// mapped.
    pub(crate) fn locate(&self, table: &mut Table) -> Result<Option<Range<usize>>> {
        let extent = self.dimensions.iter().try_fold(self.item.size, |extent, dimension| {
            extent.checked_add(dimension.count.saturating_sub(1).checked_mul(dimension.stride)?)
        });
        let extent = extent.filter(|&extent| extent <= isize::MAX as usize).ok_or_else(|| {
            error!(InvalidArgument, "the strided section {} is larger than memory", self.item.name)
        })?;
        // Two candidates of a kind are enough to show that the section is ambiguous.
        let mut wholly_mapped = Vec::new();
        let mut partly_mapped = Vec::new();
        let found = |offset: usize| {
            let Some(begin) = self.item.begin.checked_add(offset) else { return };
            let end = begin.saturating_add(extent);
            let Some(id) = table.overlapping(begin, end) else { return };
            let fits = table.entries[id].contains(begin, end);
            let list = if fits { &mut wholly_mapped } else { &mut partly_mapped };
            if list.len() < 2 && !list.contains(&(begin..end)) {
                list.push(begin..end);
            }
        };
        let subscripts = self.subscripts();
        let mut search = Search { section: self, subscripts, budget: MAX_CANDIDATES, found };
        search.resolve(self.dimensions.len(), self.item.size, self.item.size, 0);
        let gave_up = search.budget == 0;
        // A candidate that lies wholly in one mapping rules out those that do not.
        let mut best = if wholly_mapped.is_empty() { partly_mapped } else { wholly_mapped };
        if gave_up || best.len() > 1 {
            return Err(ambiguous(&self.item));
        }
        let bytes = best.pop();
        self.check_leading_indices(table, bytes.as_ref()).map(|()| bytes)
    }

    /// Fails if the text has an index before the section, and clang may have left it out of the
    /// call.
    ///
    /// For `a[i][0:n:2]`, clang passes the address of the row if `a` holds pointers, but that of
    /// `a` itself if it holds arrays. The two cannot be told apart if enough is mapped for the
    /// second.
    fn check_leading_indices(&self, table: &mut Table, bytes: Option<&Range<usize>>) -> Result<()> {
        let item = &self.item;
        let subscripts = self.subscripts();
        let leading = &subscripts[..subscripts.len().saturating_sub(self.dimensions.len())];
        let Some(index) = leading.iter().map(|it| it.first.unwrap_or(1)).max().filter(|&it| it > 0)
        else {
            return Ok(());
        };
        // If `a` held arrays, its mapping would reach at least to the end of the row with that
        // index.
        let has_later_rows = match bytes {
            Some(bytes) => {
                let size = (bytes.end - item.begin).saturating_mul(index.saturating_add(1));
                table.containing(bytes.start, item.begin.saturating_add(size)).is_some()
            }
            None => table.matching(item.begin).is_some(),
        };
        if item.is(MapType::MEMBER) || !has_later_rows {
            return Ok(());
        }
        Err(error!(
            InvalidArgument,
            "clang does not say which row the strided update of {} means; write the index as a \
             section of length 1, such as a[i:1], or take a pointer to the row first",
            item.name
        ))
    }

    /// The subscripts in the section's text. There are none if the program has no such text.
    fn subscripts(&self) -> Vec<Subscript> {
        self.item.name.expression().map(parse_subscripts).unwrap_or_default()
    }

    /// The section as a strided copy whose first element goes from `from` to `to`.
    pub(crate) fn rect(&self, to: Address, from: Address) -> Result<Rect> {
        let mut rect = Rect::new(to, from, self.item.size);
        for &Dimension { count, stride, .. } in self.dimensions.iter().rev() {
            rect.repeat(Rows { count, to_pitch: stride, from_pitch: stride })?;
        }
        Ok(rect)
    }
}

/// A search through the units that each dimension could have.
struct Search<'a, F> {
    section: &'a Section,
    /// The subscripts in the section's text.
    subscripts: Vec<Subscript>,
    /// How many more candidates may be tried.
    budget: usize,
    /// Is called with each possible offset of the section's first element.
    found: F,
}

impl<F: FnMut(usize)> Search<'_, F> {
    /// Tries each possible unit of the remaining dimensions, working outwards.
    ///
    /// The first `left` dimensions are still to be decided, and those further in add `offset`
    /// bytes. The next dimension in has the unit `inner_unit`, and the section reaches `reach`
    /// bytes along it.
    fn resolve(&mut self, left: usize, inner_unit: usize, reach: usize, offset: usize) {
        let dimensions = &self.section.dimensions;
        if self.budget == 0 {
            return;
        }
        // If every remaining lower bound is zero, the remaining units cannot move the start.
        if dimensions[..left].iter().all(|dimension| dimension.first == 0) {
            self.budget -= 1;
            return (self.found)(offset);
        }
        let Dimension { first, count, stride } = dimensions[left - 1];
        let from_inside = dimensions.len() - left;
        let step = self.subscripts.iter().rev().nth(from_inside).and_then(|it| it.step);
        let units: Vec<usize> = match step.or(self.section.unit_steps.then_some(1)) {
            _ if from_inside == 0 => Vec::from([inner_unit]),
            Some(step) if step > 0 && stride.is_multiple_of(step) => Vec::from([stride / step]),
            _ => {
                let units = divisors(stride / inner_unit.max(1)).map(|rows| rows * inner_unit);
                units.filter(|&unit| unit >= reach || unit == stride).collect()
            }
        };
        for unit in units {
            if let Some(start) = first.checked_mul(unit)
                && let Some(reach) = start.checked_add(count.saturating_sub(1) * stride + unit)
                && let Some(offset) = offset.checked_add(start)
            {
                self.resolve(left - 1, unit, reach, offset);
            }
        }
    }
}

/// The divisors of `number`. Its square root may come twice.
pub(super) fn divisors(number: usize) -> impl Iterator<Item = usize> {
    let small = (1..=number.isqrt()).filter(move |&divisor| number.is_multiple_of(divisor));
    small.flat_map(move |divisor| [divisor, number / divisor])
}

#[cfg(test)]
mod tests {
    use core::ffi::CStr;

    use super::*;
    use crate::Name;
    use crate::map::Origin;

    fn item(text: Option<&'static CStr>, begin: usize, size: usize) -> Item {
        let mut item = Item::new(1000, begin, size, MapType::TO);
        // SAFETY: the text is static.
        item.name = unsafe { Name::from_ptr(text.map_or(core::ptr::null(), CStr::as_ptr)) };
        item
    }

    /// A section of an `int[8][8]` at address 1000.
    fn section(text: Option<&'static CStr>, dimensions: [(usize, usize, usize); 2]) -> Section {
        let dimensions =
            dimensions.map(|(first, count, stride)| Dimension { first, count, stride });
        Section { item: item(text, 1000, 4), dimensions: dimensions.into(), unit_steps: false }
    }

    /// The offset of the first element when the array is mapped, or `Err` if that is undecided.
    fn first(section: Section) -> core::result::Result<Option<usize>, ()> {
        let mut table = Table::default();
        let array = crate::observe::Range::unnamed(1000, 0x8000, 256);
        assert!(table.associate(array, Origin::Associated).is_ok());
        section.locate(&mut table).map(|bytes| Some(bytes?.start - 1000)).map_err(drop)
    }

    #[test]
    fn two_readings_are_never_chosen_between() {
        assert_eq!(first(section(None, [(1, 2, 64), (0, 4, 4)])), Err(()));
        assert_eq!(
            first(section(Some(c";a[1:2:k][0:4];a.c;1;1;;"), [(1, 2, 64), (0, 4, 4)])),
            Err(())
        );
        assert_eq!(first(section(None, [(0, 2, 64), (0, 4, 4)])), Ok(Some(0)));
        let declared = Section { unit_steps: true, ..section(None, [(1, 2, 32), (0, 3, 4)]) };
        assert_eq!(first(declared), Ok(Some(32)));
    }

    #[test]
    fn a_lower_bound_counts_elements_and_not_steps() {
        assert_eq!(first(section(None, [(1, 2, 32), (2, 3, 8)])), Ok(Some(32 + 8)));
    }

    #[test]
    fn an_outer_step_is_found_when_only_it_fits() {
        assert_eq!(first(section(None, [(3, 3, 64), (1, 7, 4)])), Ok(Some(3 * 32 + 4)));
        assert_eq!(first(section(None, [(9, 3, 32), (1, 7, 4)])), Ok(None));
    }

    #[test]
    fn the_text_settles_what_the_numbers_cannot() {
        let dimensions = [(1, 2, 64), (2, 3, 8)];
        assert_eq!(
            first(section(Some(c";a[1:2:2][k[0]:3:2];a.c;1;1;;"), dimensions)),
            Ok(Some(32 + 8))
        );
        assert_eq!(first(section(Some(c";a[1:2][2:3:2];a.c;1;1;;"), dimensions)), Ok(Some(64 + 8)));
    }

    #[test]
    fn an_index_that_may_have_been_dropped_is_not_ignored() {
        let rows = [(0, 2, 64), (0, 4, 4)];
        assert_eq!(first(section(Some(c";a[i][0:2:2][0:4];a.c;1;1;;"), rows)), Err(()));
        assert_eq!(first(section(Some(c";a[0][0:2:2][0:4];a.c;1;1;;"), rows)), Ok(Some(0)));
        assert_eq!(first(section(Some(c";a[3][0:2:2][0:4];a.c;1;1;;"), rows)), Ok(Some(0)));
    }

    #[test]
    fn a_dropped_step_comes_from_the_text_or_fails() {
        let read = |text| {
            let section = Section::from_text(&item(Some(text), 1016, 48)).map_err(drop)?;
            Ok(section.map(|(item, dimensions)| (item.begin, item.size, dimensions[0].stride)))
        };
        assert_eq!(read(c";a[1:3:4];a.c;1;1;;"), Ok(Some((1016, 16, 64))));
        assert_eq!([read(c";a[1:n:1];a.c;1;1;;"), read(c";a[1:3][0:4];a.c;1;1;;")], [Ok(None); 2]);
        assert_eq!(read(c";a[2:n:3];a.c;1;1;;"), Ok(Some((1016, 8, 24))));
        assert_eq!([read(c";a[1:3:k];a.c;1;1;;"), read(c";a[i:n:2];a.c;1;1;;")], [Err(()); 2]);
    }
}
