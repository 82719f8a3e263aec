//! Decodes the *triples* that describe a strided section. Each is a dimension's lower bound, count
//! and stride, and a last one describes the element itself.
//!
//! Up to clang 22, a lower bound is an index and the last triple is 0, 1 and the element's size.
//! In clang 23, a lower bound is in bytes and the last triple is 0, the element's size and 1. For
//! elements of one byte the two forms look the same, so the library's image has to decide.

use offramp_core::{Error, error};
use offramp_omp::{Dimension, Item, MapType};

const MOST_DIMENSIONS: usize = 64;

type Triple = [usize; 3];

/// Why a section's triples cannot be decoded.
#[derive(Debug, PartialEq)]
enum Unreadable {
    Malformed,
    /// They mean different elements in the two forms.
    Ambiguous,
}

/// A decoded section.
#[derive(PartialEq)]
struct Shape {
    element_size: usize,
    dimensions: Vec<Dimension>,
}

impl Shape {
    /// Reads the form that `byte_offsets` names. If it names none, both are tried.
    fn read(
        size: usize,
        triple: impl Fn(usize) -> Triple,
        byte_offsets: Option<bool>,
    ) -> Result<Self, Unreadable> {
        let older = (byte_offsets != Some(true)).then(|| Self::with_indices(size, &triple));
        let newer = (byte_offsets != Some(false)).then(|| Self::with_byte_offsets(size, &triple));
        match (older.flatten(), newer.flatten()) {
            (Some(older), Some(newer)) if older != newer => Err(Unreadable::Ambiguous),
            (older, newer) => older.or(newer).ok_or(Unreadable::Malformed),
        }
    }

    /// Reads the form of clang 16 to 22.
    fn with_indices(size: usize, triple: impl Fn(usize) -> Triple) -> Option<Self> {
        let last = count_triples(size, &triple)? - 1;
        let [_, _, element_size] = triple(last);
        let dimension = |[first, count, stride]: Triple| Dimension { first, count, stride };
        Some(Self { element_size, dimensions: (0..last).map(triple).map(dimension).collect() })
    }

    /// Reads the form of clang 23, where `size` is always the number of triples. The sum of the
    /// offsets becomes the innermost lower bound, which is the only one whose unit is known.
    fn with_byte_offsets(size: usize, triple: impl Fn(usize) -> Triple) -> Option<Self> {
        let last = (2..=MOST_DIMENSIONS).contains(&size).then(|| size - 1)?;
        let mut dimensions = Vec::new();
        let mut offset = 0usize;
        for [first, count, stride] in (0..last).map(&triple) {
            // Any of these shows that the triples have ended, so no more of the stack is read.
            offset = offset.checked_add(first).filter(|&sum| sum <= isize::MAX as usize)?;
            count.checked_mul(stride)?;
            dimensions.push(Dimension { first: 0, count, stride });
        }
        let [first, element_size, stride] = triple(last);
        if (first, stride) != (0, 1) || element_size == 0 {
            return None;
        }
        let is_whole = |bytes: usize| bytes.is_multiple_of(element_size);
        dimensions.last_mut()?.first = offset / element_size;
        (is_whole(offset) && dimensions.iter().all(|dimension| is_whole(dimension.stride)))
            .then_some(Self { element_size, dimensions })
    }
}

/// Counts the triples in the form of clang 16 to 22.
///
/// The item's `size` should be the number of triples. But if the section's last length is not a
/// constant, clang passes that length in bytes instead. The last triple then has to be recognised
/// by its contents.
fn count_triples(size: usize, triple: impl Fn(usize) -> Triple) -> Option<usize> {
    let mut by_bytes = None;
    for index in 1..MOST_DIMENSIONS {
        let [_, outer_count, outer_stride] = triple(index - 1);
        let [first, count, stride] = triple(index);
        // A dimension fits within one stride of the one before it. Anything else is past the end.
        let span = count.saturating_sub(1).checked_mul(stride);
        if stride == 0 || span.is_none_or(|span| span >= outer_stride) {
            break;
        }
        if (first, count) == (0, 1) && outer_stride.is_multiple_of(stride) {
            if index + 1 == size {
                return Some(size);
            }
            if outer_count.checked_mul(stride) == Some(size) {
                by_bytes = by_bytes.or(Some(index + 1));
            }
        }
        if by_bytes.is_some() && !(index + 2..=MOST_DIMENSIONS).contains(&size) {
            break;
        }
    }
    by_bytes
}

/// Reads the dimensions of a strided item, and changes the item to describe the array's first
/// element. `byte_offsets` says whether the item has clang 23's form, if that is known.
///
/// # Safety
/// The item is the compiler's. Its triples are then on the program's stack, so reading a little
/// past them cannot fault.
pub(crate) unsafe fn read_section(
    item: &mut Item,
    byte_offsets: Option<bool>,
) -> Result<Vec<Dimension>, Error> {
    let triples = item.begin as *const Triple;
    // SAFETY: the triples are on the stack. Both readers stop at the first that is implausible, and
    // a volatile read assumes nothing about that memory.
    let triple = |index: usize| unsafe { triples.add(index).read_volatile() };
    let shape = Shape::read(item.size, triple, byte_offsets).map_err(|why| match why {
        Unreadable::Malformed => error!(
            InvalidArgument,
            "the shape of the strided section {} cannot be read. Before clang 22 a structure's \
             member has none: take it through a pointer to the array. Do not link objects from \
             clang 23 and from an earlier release into one library",
            item.name
        ),
        Unreadable::Ambiguous => error!(
            InvalidArgument,
            "the strided section {} means different elements in clang 22 and 23, and its library \
             does not show which form it has; build the library with one release that is not a \
             snapshot of 23, and give it a target region, or use omp_target_memcpy_rect",
            item.name
        ),
    })?;
    if item.map_type.contains(MapType::POINTER_AND_OBJECT) {
        // SAFETY: with this flag, the compiler's base is the address of the pointer to the array.
        item.base = unsafe { (item.base as *const usize).read_unaligned() };
        // Mark it as a member: its address is then final, whatever indices come before the section.
        item.map_type.remove(MapType::POINTER_AND_OBJECT);
        item.map_type.insert(MapType::MEMBER);
    }
    item.begin = item.base;
    item.size = shape.element_size;
    Ok(shape.dimensions)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(size: usize, triples: &[[usize; 3]]) -> Option<usize> {
        count_triples(size, |index| triples.get(index).copied().unwrap_or([7, usize::MAX, 9]))
    }

    #[test]
    fn the_end_is_found_whether_the_size_counts_triples_or_bytes() {
        let section = [[2, 3, 40], [1, 3, 8], [0, 1, 4]];
        assert_eq!((count(3, &section), count(12, &section)), (Some(3), Some(3)));
        assert_eq!(count(0, &[[2, 3, 40], [1, 0, 8], [0, 1, 4]]), Some(3));
    }

    #[test]
    fn a_dimension_that_looks_like_the_end_is_not_taken_for_it() {
        assert_eq!(count(3, &[[1, 1, 30], [0, 1, 3], [0, 1, 1]]), Some(3));
    }

    #[test]
    fn clang_23s_form_is_not_read_as_indices() {
        assert_eq!(count(3, &[[32, 2, 32], [8, 3, 8], [0, 4, 1]]), None);
    }

    /// The element's size and each dimension's lower bound.
    fn read(
        size: usize,
        triples: &[Triple],
        byte_offsets: Option<bool>,
    ) -> Result<(usize, Vec<usize>), Unreadable> {
        let triple = |index: usize| triples.get(index).copied().unwrap_or([7, usize::MAX, 9]);
        let shape = Shape::read(size, triple, byte_offsets)?;
        Ok((shape.element_size, shape.dimensions.iter().map(|it| it.first).collect()))
    }

    #[test]
    fn byte_offsets_become_one_lower_bound() {
        let ints = [[32, 2, 64], [8, 3, 8], [0, 4, 1]];
        assert_eq!(read(3, &ints, Some(true)), Ok((4, vec![0, 10])));
        assert_eq!(read(3, &ints, None), Ok((4, vec![0, 10])));
        assert_eq!(read(3, &ints, Some(false)), Err(Unreadable::Malformed));
    }

    #[test]
    fn only_the_image_decides_between_two_readings() {
        let bytes = [[8, 2, 16], [2, 3, 2], [0, 1, 1]];
        assert_eq!(read(3, &bytes, Some(true)), Ok((1, vec![0, 10])));
        assert_eq!(read(3, &bytes, Some(false)), Ok((1, vec![8, 2])));
        assert_eq!(read(3, &bytes, None), Err(Unreadable::Ambiguous));
        // The size may be a length in bytes, or the element may have two bytes.
        assert_eq!(read(2, &[[2, 2, 8], [0, 2, 1], [0, 1, 1]], None), Err(Unreadable::Ambiguous));
        assert_eq!(read(3, &[[0, 2, 16], [2, 3, 2], [0, 1, 1]], None), Ok((1, vec![0, 2])));
    }
}
