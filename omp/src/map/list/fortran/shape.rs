//! Which elements an item of a Fortran array names.
//!
//! flang passes every item as if it were contiguous. It gives the number of elements, and the
//! position of the first in the order of the array's elements. The real shape has to come from the
//! array's descriptor, and from the item's text.

use alloc::vec::Vec;
use core::ops::Range;

use super::descriptor::{Bounds, Descriptor, MAX_RANK};
use crate::map::strided::divisors;
use crate::{Dimension, Item};

/// A number for each dimension, in the descriptor's order.
type PerDimension<T> = [T; MAX_RANK];

/// The elements that an item names.
#[derive(Debug, PartialEq)]
pub(super) enum Shape {
    /// They are the bytes that flang has passed.
    AsPassed,
    /// They lie within `bytes`, and the lowest is at its start. The outermost dimension comes first.
    Strided { bytes: Range<usize>, element_size: usize, dimensions: Vec<Dimension> },
    /// Several sections fit, of which the one that flang has passed may be one.
    Ambiguous { may_be_as_passed: bool },
    /// flang has probably passed the wrong start.
    Misplaced,
}

impl Descriptor<'_> {
    /// The shape of an item that is this array, or a section of it.
    #[inline]
    pub(super) fn shape_of(&self, item: &Item) -> Shape {
        let mut size = self.element_size();
        let mut is_contiguous = true;
        for &Bounds { extent, stride, .. } in self.bounds {
            is_contiguous &= extent == 1 || stride as usize == size;
            size = size.wrapping_mul(extent);
        }
        if item.size == 0 || is_contiguous && (item.size == size || self.bounds.len() < 2) {
            return Shape::AsPassed;
        }
        self.shape_of_section(item, item.size == size, is_contiguous).unwrap_or(Shape::AsPassed)
    }

    /// Whether a single index in `text` is followed by a subscript that may not start at its lower
    /// bound. flang takes the dimension of such an index to have one element, so it gives `a(i, j)`
    /// the position `i + j`.
    fn has_start_after_index(&self, text: &str) -> bool {
        let mut all = subscripts(text).zip(self.bounds).filter(|(_, bounds)| bounds.extent > 1);
        all.any(|(it, _)| it.upper.is_none())
            && all.any(|(it, bounds)| !it.lower.is_empty() && it.lower.parse() != Ok(bounds.lower))
    }

    /// Returns `None` if the item is no section of this array at all.
    fn shape_of_section(&self, item: &Item, is_whole: bool, is_contiguous: bool) -> Option<Shape> {
        let (data, element_size) = (self.data(), self.element_size());
        let rank = self.bounds.len();
        let mut position = item.begin.checked_sub(data)?.checked_div(element_size)?;
        let mut first = [0; MAX_RANK];
        // How many elements there are from the first to the end of each dimension.
        let mut room = [1; MAX_RANK];
        for (index, &Bounds { extent, .. }) in self.bounds.iter().enumerate() {
            // The last extent of an assumed-size array is negative.
            first[index] = position.checked_rem(extent).filter(|_| extent as isize > 0)?;
            room[index] = extent - first[index];
            position /= extent;
        }
        if position > 0 {
            return None;
        }
        let mut known = room.map(|room| (is_whole || room == 1).then_some(room));
        let text = item.name.expression().unwrap_or_default();
        if !is_whole && subscripts(text).count() == rank {
            if item.begin != data && self.has_start_after_index(text) {
                return Some(Shape::Misplaced);
            }
            for (index, subscript) in subscripts(text).enumerate() {
                known[index] = known[index].or(subscript.count(room[index]));
            }
        }

        let elements = Some(item.size / element_size).filter(|&it| it > 0)?;
        let fits = |counts: &PerDimension<usize>| {
            counts.iter().zip(known).all(|(&count, known)| known.is_none_or(|it| it == count))
        };
        let adjacent = adjacent_counts(elements, &first, &room).filter(fits);
        // Other sections nearly always fit `a(1:n, j:k)` too. It is taken to be whole columns.
        let last_unknown = known.iter().rposition(Option::is_none).unwrap_or(0);
        let is_usual = |counts: &PerDimension<usize>| {
            (0..last_unknown).all(|it| known[it].is_some() || counts[it] == self.bounds[it].extent)
        };
        let counts = match adjacent.filter(is_usual) {
            Some(counts) => counts,
            None => {
                let mut found = Vec::new();
                search(elements, known, &room, &mut found);
                if found.len() > 1 {
                    let may_be_as_passed = is_contiguous && adjacent.is_some();
                    return Some(Shape::Ambiguous { may_be_as_passed });
                }
                found.pop()?
            }
        };
        if is_contiguous && adjacent == Some(counts) {
            return Some(Shape::AsPassed);
        }

        // A copy may take the elements in any order, so each dimension is turned to run upwards.
        let mut start = data;
        let mut size = element_size;
        let mut dimensions = Vec::new();
        for (index, &Bounds { stride, .. }) in self.bounds.iter().enumerate().rev() {
            let count = counts[index];
            let lowest = first[index] + if stride < 0 { count - 1 } else { 0 };
            start = start.checked_add_signed(stride.checked_mul(lowest as isize)?)?;
            size = size.checked_add(stride.unsigned_abs().checked_mul(count - 1)?)?;
            dimensions.push(Dimension { first: 0, count, stride: stride.unsigned_abs() });
        }
        Some(Shape::Strided { bytes: start..start.checked_add(size)?, element_size, dimensions })
    }
}

/// The counts of the section that has this many elements in a row, if there is such a section.
fn adjacent_counts(
    mut elements: usize,
    first: &PerDimension<usize>,
    room: &PerDimension<usize>,
) -> Option<PerDimension<usize>> {
    let mut counts = [1; MAX_RANK];
    for (index, count) in counts.iter_mut().enumerate() {
        if elements <= room[index] {
            *count = elements;
            return Some(counts);
        }
        if first[index] > 0 || !elements.is_multiple_of(room[index]) {
            break;
        }
        *count = room[index];
        elements /= room[index];
    }
    None
}

/// Adds to `found` the counts whose product is `elements`, until it has two.
fn search(
    elements: usize,
    mut known: PerDimension<Option<usize>>,
    room: &PerDimension<usize>,
    found: &mut Vec<PerDimension<usize>>,
) {
    let divide = |left: usize, &count: &usize| {
        left.checked_div(count).filter(|_| left.is_multiple_of(count))
    };
    let Some(left) = known.iter().flatten().try_fold(elements, divide) else { return };
    let Some(index) = known.iter().position(Option::is_none) else {
        let counts = known.map(|count| count.unwrap_or(1));
        return found.extend((left == 1 && !found.contains(&counts)).then_some(counts));
    };
    for count in divisors(left).filter(|&count| count <= room[index]) {
        known[index] = Some(count);
        if found.len() < 2 {
            search(elements, known, room, found);
        }
    }
}

/// One subscript, as flang prints it. Only a range has an upper bound, and its bounds may be empty.
#[derive(Clone, Copy)]
struct Subscript<'a> {
    lower: &'a str,
    upper: Option<&'a str>,
}

impl Subscript<'_> {
    /// How many elements it chooses, if its text shows that. `room` is the number from its lower
    /// bound to the end of the dimension.
    fn count(self, room: usize) -> Option<usize> {
        match self.upper {
            Some("") => Some(room),
            None => Some(1),
            Some(upper) if upper == self.lower => Some(1),
            Some(upper) => {
                let last = upper.parse::<isize>().ok()?.checked_sub(self.lower.parse().ok()?)?;
                usize::try_from(last).ok().map(|last| last + 1).filter(|&count| count <= room)
            }
        }
    }
}

/// Makes a test for a `separator` that is in no parentheses. It must be given each character in turn.
fn outer(separator: char, [open, close]: [char; 2]) -> impl FnMut(char) -> bool + Clone {
    let mut depth = 0;
    move |character| {
        let is_it = depth == 0 && character == separator;
        depth += i32::from(character == open) - i32::from(character == close);
        is_it
    }
}

/// The subscripts at the end of `text`, if it has any.
fn subscripts(text: &str) -> impl Iterator<Item = Subscript<'_>> {
    let list = text.strip_suffix(')').and_then(|rest| rest.rsplit_once(outer('(', [')', '('])));
    list.into_iter().flat_map(|(_, list)| list.split(outer(',', ['(', ')']))).map(|it| {
        let range = it.split_once(outer(':', ['(', ')']));
        Subscript { lower: range.map_or(it, |it| it.0), upper: range.map(|it| it.1) }
    })
}

/// Whether the text of an item that came with no descriptor shows it to have gaps, as that of
/// `a(i, :)` does. That is wrong only if one of the two dimensions has a single element.
pub(super) fn text_shows_gaps(item: &Item) -> bool {
    let text = item.name.expression().unwrap_or_default();
    let is_all = |it: &Subscript<'_>| it.lower.is_empty() && it.upper == Some("");
    let is_single = |it: &Subscript<'_>| it.count(usize::MAX) == Some(1);
    // If only whole dimensions follow it, only a subscript's own lower bound can move the start.
    let skips_elements = item.begin != item.base
        && subscripts(text).skip(1).all(|it| is_all(&it))
        && subscripts(text).count() > 1;
    skips_elements || subscripts(text).skip_while(|it| !is_single(it)).any(|it| !is_single(&it))
}

#[cfg(test)]
mod tests {
    use core::ffi::CStr;

    use super::*;
    use crate::{MapType, Name};

    const DATA: usize = 0x1000;

    /// An item of 4-byte elements, as flang passes it.
    fn item(text: &'static CStr, position: usize, elements: usize) -> Item {
        let item = Item::new(DATA, DATA + 4 * position, 4 * elements, MapType::TO);
        // SAFETY: the text is static.
        Item { name: unsafe { Name::from_ptr(text.as_ptr()) }, ..item }
    }

    /// The shape of an item of an array of 8 by 6 elements that has these strides.
    fn shape(strides: [isize; 2], item: Item) -> Shape {
        let words = [DATA as isize, 4, 20_240_719 | 2 << 32, 1, 8, strides[0], 1, 6, strides[1]];
        let start = words.as_ptr() as usize;
        // SAFETY: the words outlive the descriptor.
        unsafe { Descriptor::read(start..start + size_of_val(&words)) }.unwrap().shape_of(&item)
    }

    fn strided(bytes: Range<usize>, dimensions: [(usize, usize); 2]) -> Shape {
        let dimensions = dimensions.map(|(count, stride)| Dimension { first: 0, count, stride });
        Shape::Strided { bytes, element_size: 4, dimensions: dimensions.into() }
    }

    #[test]
    fn a_whole_array_has_the_strides_of_its_descriptor() {
        let whole = item(c";/a.f90;a;1;1;;", 0, 48);
        assert_eq!(shape([4, 32], whole), Shape::AsPassed);
        let expected = strided(DATA - 56..DATA + 504, [(6, 100), (8, 8)]);
        assert_eq!(shape([-8, 100], whole), expected);
    }

    #[test]
    fn a_section_is_found_from_its_text_and_its_size() {
        let of = |text, position, elements| shape([4, 32], item(text, position, elements));
        let row = strided(DATA + 8..DATA + 172, [(6, 32), (1, 4)]);
        assert_eq!(of(c";/a.f90;a(ix(1_8,2_8),:);1;1;;", 2, 6), row);
        assert_eq!(of(c";/a.f90;g(1:2)%a(k:k,1:n);1;1;;", 2, 6), row);
        let block = strided(DATA + 36..DATA + 108, [(3, 32), (2, 4)]);
        assert_eq!(of(c";/a.f90;a(-1:0,j:k);1;1;;", 9, 6), block);
        assert_eq!(of(c";/a.f90;a(1:n,j:k);1;1;;", 8, 24), Shape::AsPassed);
        assert_eq!(of(c";/a.f90;a(i:n,j);1;1;;", 9, 6), Shape::AsPassed);
        assert_eq!(of(c";/a.f90;a(i,1:n);1;1;;", 2, 6), row);
        assert_eq!(of(c";/a.f90;a(i,j);1;1;;", 2, 1), Shape::Misplaced);
        assert_eq!(of(c";/a.f90;a(i,2:n);1;1;;", 2, 5), Shape::Misplaced);
        let inside = strided(DATA + 36..DATA + 160, [(4, 32), (7, 4)]);
        assert_eq!(of(c";/a.f90;a(i:n,j:k);1;1;;", 9, 28), inside);
    }

    #[test]
    fn two_readings_are_never_chosen_between() {
        for (elements, may_be_as_passed) in [(6, true), (12, false)] {
            let found = shape([4, 32], item(c";/a.f90;a(i:n,j:k);1;1;;", 9, elements));
            assert_eq!(found, Shape::Ambiguous { may_be_as_passed });
        }
    }

    #[test]
    fn some_texts_show_gaps_by_themselves() {
        for (text, position, has_gaps) in [
            (c";/a.f90;a(1,:);1;1;;", 0, true),
            (c";/a.f90;a(:,k:k,2:n);1;1;;", 8, true),
            (c";/a.f90;a(i:n,:);1;1;;", 1, true),
            (c";/a.f90;a(i:n,:);1;1;;", 0, false),
            (c";/a.f90;a(:,j:k,3);1;1;;", 8, false),
            (c";/a.f90;a(2:n);1;1;;", 1, false),
            (c";/a.f90;g(1)%a;1;1;;", 1, false),
        ] {
            assert_eq!(text_shows_gaps(&item(text, position, 6)), has_gaps, "{text:?}");
        }
    }
}
