//! Decodes what a program passes for each construct: its location, map list and kernel arguments.

use std::ffi::{c_char, c_void};
use std::ptr;

use offramp_core::{Result, error};
use offramp_omp::{Dimension, Item, MapList, MapType, Name, Request, Source};

/// The bit in a map type that marks a strided section.
const NON_CONTIGUOUS: u64 = 1 << 44;
/// The bits of a map type from here up hold, for a member of a structure, its parent's position in
/// the list plus one. That overflows in long lists, so the mapping code finds a parent by address
/// instead.
const MEMBER_OF_SHIFT: u32 = 48;
const MOST_DIMENSIONS: usize = 64;

/// `ident_t`: the source location that the compiler passes to the runtime.
#[repr(C)]
pub struct Ident {
    words: [u32; 4],
    text: *const c_char,
}

// SAFETY: neither the structure nor its text is ever written to.
unsafe impl Sync for Ident {}

impl Ident {
    /// The location for calls into libomp that come from no line of the program.
    pub const UNKNOWN: Self =
        Self { words: [0, 2, 0, 0], text: c";unknown;unknown;0;0;;".as_ptr() };

    /// The source line that a location names.
    ///
    /// # Safety
    /// `this` is null or the compiler's.
    pub unsafe fn source(this: *const Self) -> Source {
        // SAFETY: the compiler's location has null or a C string, which lasts as long as its
        // library.
        unsafe { Source::from_ptr(this.as_ref().map_or(ptr::null(), |ident| ident.text)) }
    }
}

/// A function that clang generates from `declare mapper`. Its parameters are a handle, and the
/// item's base, begin, size, map type and name. It calls [`push_component`] for each part of the
/// item.
pub type Mapper = unsafe extern "C" fn(*mut c_void, usize, usize, i64, u64, *const c_char);

/// A construct's map clauses as the compiler passes them: parallel arrays with an element for each
/// item. `names` and `mappers` may be null.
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

/// Makes an item from one element of each of the compiler's arrays.
///
/// # Safety
/// `name` is null or the compiler's.
unsafe fn new_item(base: usize, begin: usize, size: i64, bits: u64, name: *const c_char) -> Item {
    let mut map_type = MapType::from_bits_truncate(bits);
    // This flag is offramp's own, so the compiler's bits must not set it.
    map_type.remove(MapType::POINTERS_ONLY);
    map_type.set(MapType::MEMBER, bits >> MEMBER_OF_SHIFT != 0);
    let mut item = Item::new(base, begin, size as usize, map_type);
    // SAFETY: the compiler's name is a C string that lasts as long as its library.
    item.name = unsafe { Name::from_ptr(name) };
    item
}

/// Adds an item that a running mapper has produced. This implements `__tgt_push_mapper_component`.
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
    // SAFETY: `RawMaps::decode` gave the mapper its `MapList` as the handle, and does not use the
    // list while the mapper runs.
    unsafe { (*handle.cast::<MapList>()).push(new_item(base, begin, size, bits, name)) }
}

impl RawMaps {
    /// Adds the first `count` items to `list`. An item that has a mapper is expanded here, by
    /// running the mapper, so the mapping code sees a flat list.
    ///
    /// # Safety
    /// The arrays are the compiler's, and have `count` items.
    pub unsafe fn decode(&self, count: usize, list: &mut MapList) -> Result<()> {
        for index in 0..count {
            // SAFETY: the arrays have `count` items, and the addresses and mappers in them are the
            // compiler's. A mapper gets the list as its handle, and only passes it back to us.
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
                    // The mapper runs on each contiguous part of a strided section. Such a part has
                    // its own address as its base, so it is neither strided nor behind a pointer.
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

    /// Whether the item at `index` was not written by the user, and only provides storage for
    /// pointers that later items attach. For `map(s.a[:n])`, clang 16 to 21 add such an item for
    /// the structure, and one for each pointer on the way to the array.
    ///
    /// # Safety
    /// The arrays are the compiler's, and have `count` items.
    unsafe fn only_has_pointers(&self, count: usize, index: usize, item: &Item) -> bool {
        let named = MapType::TO | MapType::FROM | MapType::DELETE | MapType::RETURN;
        let other = MapType::PARAMETER | MapType::LITERAL | MapType::PRIVATE | MapType::ATTACH;
        if item.map_type.intersects(named | other) || index + 1 == count {
            return false;
        }
        // SAFETY: the arrays have `count` items, and this is called only with indices below that.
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

    /// Returns the dimensions of the strided item at `index`, and changes `item` to describe the
    /// first element of its array.
    ///
    /// # Safety
    /// The arrays are the compiler's, and have `count` items.
    unsafe fn strided_dimensions(
        &self,
        count: usize,
        index: usize,
        item: &mut Item,
    ) -> Result<Vec<Dimension>> {
        // SAFETY: the arrays have `count` items, and a member's parent is one of them.
        unsafe {
            let parent_of = |index: usize| (*self.types.add(index) >> MEMBER_OF_SHIFT) as usize;
            let in_structure = !item.map_type.contains(MapType::POINTER_AND_OBJECT);
            let mut dimensions = read_section(item)?;
            let Some(parent) = parent_of(index).checked_sub(1).filter(|_| in_structure) else {
                return Ok(dimensions);
            };
            // A member's base is the address of its structure, which does not say where the section
            // starts. The parent item spans all the members that are named, so it does say that,
            // but only if this member is the only one.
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

    /// Returns device addresses to the program, for `use_device_ptr` and `use_device_addr`. They
    /// replace the bases of the items that asked for one, in order.
    ///
    /// # Safety
    /// The arrays are the compiler's, and have `count` items.
    pub unsafe fn write_device_addresses(
        &self,
        count: usize,
        addresses: impl Iterator<Item = u64>,
    ) {
        // SAFETY: the arrays have `count` items, and the compiler expects `bases` to be written.
        unsafe {
            let asks = |&index: &usize| *self.types.add(index) & MapType::RETURN.bits() != 0;
            for (index, address) in (0..count).filter(asks).zip(addresses) {
                *self.bases.add(index) = address as usize;
            }
        }
    }
}

/// Counts the triples that describe a strided section. Each triple is a dimension's lower bound,
/// count and stride. The last one is for the element itself: 0, 1 and the element's size.
///
/// The item's `size` should be the number of triples. But if the section's last length is not a
/// constant, clang passes that length in bytes instead. The last triple then has to be recognised
/// by its contents.
fn count_triples(size: usize, triple: impl Fn(usize) -> [usize; 3]) -> Option<usize> {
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
/// element.
///
/// # Safety
/// The item is the compiler's. Its triples are then on the program's stack, so reading a little
/// past them cannot fault.
unsafe fn read_section(item: &mut Item) -> Result<Vec<Dimension>> {
    let triples = item.begin as *const [usize; 3];
    // SAFETY: the triples are on the stack. `count_triples` stops at the first that is implausible,
    // and a volatile read assumes nothing about that memory.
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
        // SAFETY: with this flag, the compiler's base is the address of the pointer to the array.
        item.base = unsafe { (item.base as *const usize).read_unaligned() };
        // Mark it as a member: its address is then final, whatever indices come before the section.
        item.map_type.remove(MapType::POINTER_AND_OBJECT);
        item.map_type.insert(MapType::MEMBER);
    }
    item.begin = item.base;
    item.size = element_size;
    let dimension = |[first, count, stride]: [usize; 3]| Dimension { first, count, stride };
    Ok((0..count - 1).map(triple).map(dimension).collect())
}

/// `__tgt_kernel_arguments`: a region's map list, and the shape that it asks for. Version 1 of the
/// structure ends after the trip count.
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

// The bits of `KernelArgs::flags`.
const NOWAIT: u64 = 1;
const CUDA_STYLE: u64 = 2;
/// The teams argument of a region that has no teams construct.
const NO_TEAMS: i32 = -1;

impl KernelArgs {
    /// Builds the structure for the older entry points, which pass its fields one by one.
    pub fn legacy(count: i32, maps: RawMaps, trip_count: u64) -> Self {
        let count = count.max(0).unsigned_abs();
        let teams = [0; 3];
        let threads = [0; 3];
        Self { version: 1, count, maps, trip_count, flags: 0, teams, threads, shared_bytes: 0 }
    }

    /// The map list and its length.
    ///
    /// # Safety
    /// `this` is the compiler's, of a version that [`request`](Self::request) accepts.
    pub unsafe fn maps(this: *const Self) -> (RawMaps, usize) {
        // SAFETY: every version has these fields.
        unsafe { ((*this).maps, (*this).count as usize) }
    }

    /// Decodes the shape that the region asks for, and whether it has `nowait`. `teams` and
    /// `threads` are the entry point's own arguments.
    ///
    /// # Safety
    /// `this` is the compiler's.
    pub unsafe fn request(this: *const Self, teams: i32, threads: i32) -> Result<(Request, bool)> {
        let mut request = Request::default();
        // SAFETY: every version has this field.
        let version = unsafe { (*this).version };
        if !matches!(version, 1..=3) {
            return Err(error!(
                Unsupported,
                "the region has KernelArgs version {version}, a layout that offramp does not know \
                 (clang 23 has version 5); build with clang 16 to 22"
            ));
        }
        // clang 17 and 18 both pass version 2, and only 18 has a launch environment. There the
        // kernel's entry decides.
        request.takes_environment = (version != 2).then_some(version == 3);
        let mut flags = 0;
        // SAFETY: `this` is the compiler's structure, and only the fields that its version has are
        // read.
        unsafe {
            request.trip_count = (*this).trip_count;
            if version == 1 {
                request.teams[0] = teams as u32;
                request.threads[0] = threads as u32;
            } else {
                request.teams = (*this).teams;
                request.threads = (*this).threads;
                request.shared_bytes = (*this).shared_bytes;
                flags = (*this).flags;
            }
        }
        if flags & CUDA_STYLE != 0 {
            return Err(error!(Unsupported, "offramp does not launch CUDA-language kernels"));
        }
        // The compiler passes a negative number to leave the choice to the runtime. A request uses
        // zero for that.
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
