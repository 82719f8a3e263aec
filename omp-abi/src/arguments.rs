//! What a program passes for each construct: its location, map list and kernel arguments.

use std::ffi::{c_char, c_void};
use std::ptr;

use offramp_core::{Result, error};
use offramp_omp::{Dimension, Item, MapList, MapType, Name, Request, Source};

const NON_CONTIGUOUS: u64 = 1 << 44;
/// Where the index of a member's parent starts. Nothing needs the index, which overflows in long
/// arrays: a member is found in its parent by address.
const MEMBER_OF_SHIFT: u32 = 48;
const MOST_DIMENSIONS: usize = 64;

/// `ident_t`.
#[repr(C)]
pub struct Ident {
    words: [u32; 4],
    text: *const c_char,
}

// SAFETY: it is never written to, and neither is its text.
unsafe impl Sync for Ident {}

impl Ident {
    /// For calls into libomp that come from no line of the program.
    pub const UNKNOWN: Self =
        Self { words: [0, 2, 0, 0], text: c";unknown;unknown;0;0;;".as_ptr() };

    /// The line that a location names.
    ///
    /// # Safety
    /// `this` is null or the compiler's.
    pub unsafe fn source(this: *const Self) -> Source {
        // SAFETY: the caller's promise.
        unsafe { Source::from_ptr(this.as_ref().map_or(ptr::null(), |ident| ident.text)) }
    }
}

/// A function that clang makes from `declare mapper`: handle, base, begin, size, type and name.
pub type Mapper = unsafe extern "C" fn(*mut c_void, usize, usize, i64, u64, *const c_char);

/// A map list as parallel arrays. The last two may be null.
#[derive(Clone, Copy)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields are the C arguments, by their usual names")]
pub struct RawMaps {
    pub bases: *mut usize,
    pub begins: *const usize,
    pub sizes: *const i64,
    pub types: *const u64,
    pub names: *const *const c_char,
    pub mappers: *const Option<Mapper>,
}

/// # Safety
/// `name` is null or the compiler's.
unsafe fn new_item(base: usize, begin: usize, size: i64, bits: u64, name: *const c_char) -> Item {
    let mut map_type = MapType::from_bits_truncate(bits);
    map_type.remove(MapType::POINTERS_ONLY);
    map_type.set(MapType::MEMBER, bits >> MEMBER_OF_SHIFT != 0);
    let mut item = Item::new(base, begin, size as usize, map_type);
    // SAFETY: the caller's promise.
    item.name = unsafe { Name::from_ptr(name) };
    item
}

/// `__tgt_push_mapper_component`.
///
/// # Safety
/// `handle` is the one that the running mapper was given, and `name` is null or the compiler's.
pub unsafe fn push_component(
    handle: *mut c_void,
    base: usize,
    begin: usize,
    size: i64,
    bits: u64,
    name: *const c_char,
) {
    // SAFETY: the caller's promise.
    unsafe { (*handle.cast::<MapList>()).push(new_item(base, begin, size, bits, name)) }
}

impl RawMaps {
    /// Adds the first `count` items to `list`, running their mappers.
    ///
    /// # Safety
    /// The arrays are the compiler's, and have that many items.
    pub unsafe fn decode(&self, count: usize, list: &mut MapList) -> Result<()> {
        for index in 0..count {
            // SAFETY: the caller's promise. A mapper gets the list as its handle, and only passes
            // it back to `push_component`.
            unsafe {
                let name = if self.names.is_null() { ptr::null() } else { *self.names.add(index) };
                let mapper = if self.mappers.is_null() { None } else { *self.mappers.add(index) };
                let base = *self.bases.add(index);
                let begin = *self.begins.add(index);
                let size = *self.sizes.add(index);
                let bits = *self.types.add(index);
                let mut item = new_item(base, begin, size, bits, name);
                // For a lambda's `this`, clang passes the capture's address in place of its value.
                if item.map_type.contains(MapType::LITERAL | MapType::POINTER_AND_OBJECT)
                    && begin == base
                {
                    item.begin = (base as *const usize).read_unaligned();
                }
                let run = |mapper: Mapper, list: &mut MapList, item: &Item| {
                    // A run of a strided section has its own address as its base.
                    let indirect = MapType::POINTER_AND_OBJECT - item.map_type;
                    let bits = bits & !(NON_CONTIGUOUS | indirect.bits());
                    let handle = ptr::from_mut(list).cast();
                    mapper(handle, item.base, item.begin, item.size as i64, bits, name);
                };
                let strided = if bits & NON_CONTIGUOUS != 0 {
                    let dimensions = self.strided_dimensions(count, index, &mut item)?;
                    Some((item, dimensions))
                } else {
                    let only_pointers =
                        mapper.is_none() && self.only_has_pointers(count, index, &item);
                    item.map_type.set(MapType::POINTERS_ONLY, only_pointers);
                    list.dropped_step(&item)?
                };
                match (strided, mapper) {
                    (None, None) => list.push(item),
                    (None, Some(mapper)) => list.push_mapped(item, |list| run(mapper, list, &item)),
                    (Some((item, dimensions)), None) => list.push_strided(item, dimensions),
                    (Some((item, dimensions)), Some(mapper)) => {
                        list.push_strided_mapped(item, dimensions, |list, row| {
                            run(mapper, list, row)
                        })?
                    }
                }
            }
        }
        Ok(())
    }

    /// Whether the item at `index` is there only for the pointers that later items attach. Clang 16
    /// to 21 add one for the structure, and one for each pointer on the way to an array.
    ///
    /// # Safety
    /// As [`decode`](Self::decode).
    unsafe fn only_has_pointers(&self, count: usize, index: usize, item: &Item) -> bool {
        let named = MapType::TO | MapType::FROM | MapType::DELETE | MapType::RETURN;
        let other = MapType::PARAMETER | MapType::LITERAL | MapType::PRIVATE | MapType::ATTACH;
        if item.map_type.intersects(named | other) || index + 1 == count {
            return false;
        }
        // SAFETY: the arrays have `count` items.
        let later = |at: usize| unsafe { (*self.types.add(at), *self.bases.add(at)) };
        let attaches = |bits: u64| bits & MapType::POINTER_AND_OBJECT.bits() != 0;
        if item.map_type.contains(MapType::POINTER_AND_OBJECT) {
            let (bits, base) = later(index + 1);
            return item.size == size_of::<usize>() && attaches(bits) && base == item.begin;
        }
        let is_member = |bits: &u64| (bits >> MEMBER_OF_SHIFT) as usize == index + 1;
        let mut members = (index + 1..count).map(|at| later(at).0).take_while(is_member).peekable();
        members.peek().is_some() && members.all(attaches)
    }

    /// The dimensions of the strided item at `index`, which is made to describe its array.
    ///
    /// # Safety
    /// As [`decode`](Self::decode).
    unsafe fn strided_dimensions(
        &self,
        count: usize,
        index: usize,
        item: &mut Item,
    ) -> Result<Vec<Dimension>> {
        // SAFETY: the caller's promise.
        unsafe {
            let parent_of = |index: usize| (*self.types.add(index) >> MEMBER_OF_SHIFT) as usize;
            let in_structure = !item.map_type.contains(MapType::POINTER_AND_OBJECT);
            let mut dimensions = read_section(item)?;
            let Some(parent) = parent_of(index).checked_sub(1).filter(|_| in_structure) else {
                return Ok(dimensions);
            };
            // A member's base is the structure's. Only the item that spans all named members says
            // where the section starts, and only if there is no other.
            if (0..count).any(|other| other != index && parent_of(other) == parent + 1) {
                return Err(error!(
                    InvalidArgument,
                    "clang does not say where the strided member {} is when the directive names \
                     other members too; update it in a directive of its own",
                    item.name
                ));
            }
            item.begin = *self.begins.add(parent);
            dimensions.iter_mut().for_each(|dimension| dimension.first = 0);
            Ok(dimensions)
        }
    }

    /// Writes device addresses back, in order, for the items that asked for one.
    ///
    /// # Safety
    /// As [`decode`](Self::decode).
    pub unsafe fn write_device_addresses(
        &self,
        count: usize,
        addresses: impl Iterator<Item = u64>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let asks = |&index: &usize| *self.types.add(index) & MapType::RETURN.bits() != 0;
            for (index, address) in (0..count).filter(asks).zip(addresses) {
                *self.bases.add(index) = address as usize;
            }
        }
    }
}

/// How many triples of lower bound, count and stride describe a section. The last is for the element
/// itself: 0, 1 and its size.
///
/// The item's size should be that number. But if the last length is not a constant, clang leaves it
/// as that length in bytes, and the end has to be recognised.
fn count_triples(size: usize, triple: impl Fn(usize) -> [usize; 3]) -> Option<usize> {
    let mut by_bytes = None;
    for index in 1..MOST_DIMENSIONS {
        let [_, outer_count, outer_stride] = triple(index - 1);
        let [first, count, stride] = triple(index);
        // What does not fit inside the dimension before is past the end.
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

/// Reads the dimensions of a strided item, and makes the item describe the array's first element.
///
/// # Safety
/// The item is the compiler's. Its triples are on the caller's stack, so a look past them is safe.
unsafe fn read_section(item: &mut Item) -> Result<Vec<Dimension>> {
    let triples = item.begin as *const [usize; 3];
    // SAFETY: the caller's promise.
    let triple = |index: usize| unsafe { triples.add(index).read_volatile() };
    let Some(count) = count_triples(item.size, triple) else {
        return Err(error!(
            InvalidArgument,
            "the shape of the strided section {} cannot be read. Clang 23 has a form that offramp \
             does not know, and before clang 22 a structure's member has none: take it through a \
             pointer to the array",
            item.name
        ));
    };
    let [_, _, element_size] = triple(count - 1);
    if item.map_type.contains(MapType::POINTER_AND_OBJECT) {
        // SAFETY: the caller's promise; the base is the address of the array's pointer.
        item.base = unsafe { (item.base as *const usize).read_unaligned() };
        // Like a member's, its place is then settled whatever indices come before the section.
        item.map_type.remove(MapType::POINTER_AND_OBJECT);
        item.map_type.insert(MapType::MEMBER);
    }
    item.begin = item.base;
    item.size = element_size;
    Ok((0..count - 1)
        .map(triple)
        .map(|[first, count, stride]| Dimension { first, count, stride })
        .collect())
}

/// `__tgt_kernel_arguments`. Version 1 ends after the trip count.
#[repr(C)]
pub struct KernelArgs {
    version: u32,
    count: u32,
    maps: RawMaps,
    trip_count: u64,
    flags: u64,
    teams: [u32; 3],
    threads: [u32; 3],
    shared_bytes: u32,
}

const NOWAIT: u64 = 1;
const CUDA_STYLE: u64 = 2;
/// The teams argument of a region that has no teams construct.
const NO_TEAMS: i32 = -1;

impl KernelArgs {
    /// The arguments of the launch calls that came before this structure.
    pub fn legacy(count: i32, maps: RawMaps, trip_count: u64) -> Self {
        let count = count.max(0).unsigned_abs();
        Self {
            version: 1,
            count,
            maps,
            trip_count,
            flags: 0,
            teams: [0; 3],
            threads: [0; 3],
            shared_bytes: 0,
        }
    }

    /// The map list and its length.
    ///
    /// # Safety
    /// `this` is the compiler's, of a version that [`request`](Self::request) accepts.
    pub unsafe fn maps(this: *const Self) -> (RawMaps, usize) {
        // SAFETY: every version has these fields.
        unsafe { ((*this).maps, (*this).count as usize) }
    }

    /// The shape asked for, and whether the region has `nowait`. `teams` and `threads` are the
    /// launch call's own arguments.
    ///
    /// # Safety
    /// `this` is the compiler's.
    pub unsafe fn request(this: *const Self, teams: i32, threads: i32) -> Result<(Request, bool)> {
        let mut request = Request::default();
        // SAFETY: the caller's promise, and only the fields of its version are read.
        let (version, flags) = unsafe {
            let version = (*this).version;
            request.trip_count = (*this).trip_count;
            if matches!(version, 2 | 3) {
                request.teams = (*this).teams;
                request.threads = (*this).threads;
                request.shared_bytes = (*this).shared_bytes;
                (version, (*this).flags)
            } else {
                request.teams[0] = teams as u32;
                request.threads[0] = threads as u32;
                (version, 0)
            }
        };
        request.takes_environment = match version {
            1 => Some(false),
            2 => None,
            3 => Some(true),
            _ => {
                return Err(error!(
                    Unsupported,
                    "the region has KernelArgs version {version}, a layout that offramp does not \
                     know (clang 23 has version 5); build with clang 16 to 22"
                ));
            }
        };
        if flags & CUDA_STYLE != 0 {
            return Err(error!(Unsupported, "offramp does not launch CUDA-language kernels"));
        }
        // A negative number is the compiler's way to leave it open.
        for number in request.teams.iter_mut().chain(&mut request.threads) {
            *number = (*number as i32).max(0).unsigned_abs();
        }
        if teams == NO_TEAMS {
            request.teams = [1; 3];
        }
        Ok((request, flags & NOWAIT != 0))
    }
}

#[cfg(test)]
mod tests {
    use super::count_triples;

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
    fn clang_23s_form_is_not_misread() {
        assert_eq!(count(3, &[[32, 2, 32], [8, 3, 8], [0, 4, 1]]), None);
    }
}
