//! Decodes what a program passes for each construct: its location, map list and kernel arguments.

use std::ffi::{c_char, c_void};
use std::ptr;

use offramp_core::{Error, Result, error};
use offramp_omp::{Dimension, Item, MapList, MapType, Name, Request, SharedFallback, Source};

use crate::section::read_section;

/// The bit in a map type that marks a strided section.
const NON_CONTIGUOUS: u64 = 1 << 44;
/// The bits of a map type from here up hold, for a member of a structure, its parent's position in
/// the list plus one. That overflows in long lists, so the mapping code finds a parent by address
/// instead.
const MEMBER_OF_SHIFT: u32 = 48;

/// flang 22 passes this many items for a variable that has a descriptor.
const FORTRAN_ITEMS: usize = 5;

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

/// The flags that a compiler's map type stands for.
///
/// AMD's compilers have `ATTACH` and `NULL_IF_ABSENT` one bit higher than LLVM's. The two
/// numberings cannot be confused, because only the second flag ever comes with `RETURN`.
#[inline]
fn map_type_of(bits: u64) -> MapType {
    const AMD_ATTACH: u64 = MapType::NULL_IF_ABSENT.bits();
    const AMD_NULL_IF_ABSENT: u64 = AMD_ATTACH << 1;
    let mut map_type = MapType::from_bits_truncate(bits);
    if map_type.contains(MapType::RETURN) {
        map_type.set(MapType::NULL_IF_ABSENT, bits & (AMD_ATTACH | AMD_NULL_IF_ABSENT) != 0);
    } else if bits & AMD_ATTACH != 0 {
        map_type = map_type.difference(MapType::NULL_IF_ABSENT) | MapType::ATTACH;
    }
    map_type
}

/// Makes an item from one element of each of the compiler's arrays.
///
/// # Safety
/// `name` is null or the compiler's.
#[inline]
unsafe fn new_item(base: usize, begin: usize, size: i64, bits: u64, name: *const c_char) -> Item {
    let mut map_type = map_type_of(bits);
    // This flag is offramp's own, so the compiler's bits must not set it.
    map_type.remove(MapType::POINTERS_ONLY);
    map_type.set(MapType::MEMBER, bits >> MEMBER_OF_SHIFT != 0);
    let mut item = Item::new(base, begin, size as usize, map_type);
    // SAFETY: the compiler's name is a C string that lasts as long as its library.
    item.name = unsafe { Name::from_ptr(name) };
    item
}

/// The error for an item that is both copied and only attached. A vendor's compiler must have given
/// the bit for attaching another meaning.
#[cold]
fn unknown_map_type(item: &Item, bits: u64) -> Error {
    error!(
        Unsupported,
        "{} has the map type {bits:#x}, which no release of LLVM passes; run the program on its \
         compiler's own runtime",
        item.name
    )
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
    /// A strided section fails if it means different elements in clang 22 and 23.
    ///
    /// # Safety
    /// The arrays are the compiler's, and have `count` items.
    pub unsafe fn decode(&self, count: usize, list: &mut MapList) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.decode_with(count, list, || None) }
    }

    /// As [`decode`](Self::decode), but asks `byte_offsets` about each strided section. That says
    /// whether the caller gives lower bounds in bytes, as clang 23 does, if this is known.
    ///
    /// # Safety
    /// The arrays are the compiler's, and have `count` items.
    #[doc(hidden)]
    pub unsafe fn decode_with(
        &self,
        count: usize,
        list: &mut MapList,
        byte_offsets: impl Fn() -> Option<bool>,
    ) -> Result<()> {
        let mut indices = 0..count;
        while let Some(index) = indices.next() {
            // SAFETY: the arrays have `count` items, and the addresses and mappers in them are the
            // compiler's. A mapper gets the list as its handle, and only passes it back to us.
            unsafe {
                if let Some([descriptor, data]) = self.fortran_variable(count, index) {
                    list.push_fortran_variable(descriptor, data);
                    indices.start = index + FORTRAN_ITEMS;
                    continue;
                }
                let name = if self.names.is_null() { ptr::null() } else { *self.names.add(index) };
                let mapper = if self.mappers.is_null() { None } else { *self.mappers.add(index) };
                let base = *self.bases.add(index);
                let begin = *self.begins.add(index);
                let size = *self.sizes.add(index);
                let bits = *self.types.add(index);
                let mut item = new_item(base, begin, size, bits, name);
                if bits & (MapType::ATTACH | MapType::PRIVATE).bits() == MapType::ATTACH.bits()
                    && item.map_type.intersects(MapType::TO | MapType::FROM)
                {
                    return Err(unknown_map_type(&item, bits));
                }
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
                    let dimensions =
                        self.strided_dimensions(count, index, &mut item, byte_offsets())?;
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

    /// The descriptor and the data that the items from `index` on stand for, if they are those of a
    /// region's variable from flang 22. Those are the whole descriptor, an empty part of it, its
    /// bounds, its pointer, and the data.
    ///
    /// # Safety
    /// The arrays are the compiler's, and have `count` items. `index` is below that.
    #[inline]
    unsafe fn fortran_variable(&self, count: usize, index: usize) -> Option<[Item; 2]> {
        const POINTER: usize = size_of::<usize>();
        let uploaded = MapType::ALWAYS | MapType::TO;
        // SAFETY: this reads the items from `index` on only once they are known to exist.
        unsafe {
            if *self.types.add(index) != MapType::PARAMETER.bits()
                || count - index < FORTRAN_ITEMS
                || self.names.is_null()
            {
                return None;
            }
            let begins: [usize; FORTRAN_ITEMS] = self.begins.add(index).cast::<[_; _]>().read();
            let sizes: [i64; FORTRAN_ITEMS] = self.sizes.add(index).cast::<[_; _]>().read();
            let [_, empty, bounds, _, data] = self.types.add(index).cast::<[u64; _]>().read();
            let (start, size) = (begins[0], sizes[0]);
            let flags = |bits: u64| bits & ((1 << MEMBER_OF_SHIFT) - 1) & !MapType::IMPLICIT.bits();
            let has_mapper = |at| !self.mappers.is_null() && (*self.mappers.add(at)).is_some();
            let copied = MapType::ALWAYS | MapType::TO | MapType::FROM | MapType::PRESENT;
            let is_variable = begins[1..4] == [start, start.wrapping_add(POINTER), start]
                && sizes[1..4] == [0, size.wrapping_sub(POINTER as i64), POINTER as i64]
                && [*self.bases.add(index), *self.bases.add(index + 4)] == [start; 2]
                && [flags(empty), flags(bounds)] == [uploaded.bits(); 2]
                && flags(data) & !copied.bits() == MapType::POINTER_AND_OBJECT.bits()
                && sizes[4] > 0
                && !(index..index + FORTRAN_ITEMS).any(has_mapper);
            let name = *self.names.add(index);
            is_variable.then(|| {
                let descriptor = (MapType::PARAMETER | uploaded).bits();
                let descriptor = new_item(start, start, size, descriptor, name);
                [descriptor, new_item(start, begins[4], sizes[4], data, name)]
            })
        }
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
        byte_offsets: Option<bool>,
    ) -> Result<Vec<Dimension>> {
        // SAFETY: the arrays have `count` items, and a member's parent is one of them.
        unsafe {
            let parent_of = |index: usize| (*self.types.add(index) >> MEMBER_OF_SHIFT) as usize;
            let in_structure = !item.map_type.contains(MapType::POINTER_AND_OBJECT);
            let mut dimensions = read_section(item, byte_offsets)?;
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
const FALLBACK_SHIFT: u32 = 2;
const COOPERATIVE: u64 = 1 << 4;
const ARGUMENTS_BY_ADDRESS: u64 = 1 << 5;
const EXACT_SHAPE: u64 = 1 << 6;
/// Builds after LLVM 23.1 have this bit for the threads, and keep the one before for the teams.
const EXACT_THREADS: u64 = 1 << 7;
const KNOWN_FLAGS: u64 = (1 << 8) - 1;
/// The version that LLVM 23 passes. Its last item only keeps a place for the launch environment.
const LLVM_23: u32 = 5;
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

    /// The map list and its length, without the item that stands for the launch environment.
    ///
    /// # Safety
    /// `this` is the compiler's, of a version that [`request`](Self::request) accepts.
    pub unsafe fn maps(this: *const Self) -> (RawMaps, usize) {
        // SAFETY: every version has these fields.
        unsafe { ((*this).maps, (*this).count as usize - usize::from((*this).version == LLVM_23)) }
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
        if !matches!(version, 1..=3 | LLVM_23) {
            return Err(error!(
                Unsupported,
                "the region has KernelArgs version {version}, a layout that offramp does not know; \
                 build with a release of LLVM from 16 to 23"
            ));
        }
        request.environment_is_last = version == LLVM_23;
        // SAFETY: `this` is the compiler's.
        if request.environment_is_last && !unsafe { Self::ends_with_environment(this) } {
            return Err(error!(
                Unsupported,
                "the region has KernelArgs version 5, but no last item for the launch environment; \
                 build with a release of LLVM from 16 to 23"
            ));
        }
        // clang 17 and 18 both pass version 2, and only 18 has a launch environment. There the
        // kernel's entry decides.
        request.takes_environment = (version != 2).then_some(version >= 3);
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
        if flags & !NOWAIT != 0 {
            decode_flags(flags, &mut request)?;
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

    /// Whether the last item is a plain value that the kernel takes as a parameter.
    ///
    /// # Safety
    /// `this` is the compiler's.
    unsafe fn ends_with_environment(this: *const Self) -> bool {
        let expected = MapType::PARAMETER | MapType::LITERAL;
        // SAFETY: every version has these fields, and the array has `count` items.
        unsafe {
            let last = ((*this).count as usize).checked_sub(1);
            last.is_some_and(|last| *(*this).maps.types.add(last) == expected.bits())
        }
    }
}

/// Puts the flags other than `nowait` in `request`, or refuses them.
fn decode_flags(flags: u64, request: &mut Request) -> Result<()> {
    let refuse = |what: &str| Err(error!(Unsupported, "offramp does not launch {what}"));
    request.is_exact = flags & EXACT_SHAPE != 0;
    let has_shape = request.teams[0] as i32 > 0 && request.threads[0] as i32 > 0;
    request.shared_fallback = match flags >> FALLBACK_SHIFT & 3 {
        _ if flags & CUDA_STYLE != 0 => return refuse("CUDA-language kernels"),
        _ if flags & COOPERATIVE != 0 => return refuse("cooperative kernels"),
        _ if flags & ARGUMENTS_BY_ADDRESS != 0 => {
            return refuse("kernels whose arguments are given by address");
        }
        _ if flags & !KNOWN_FLAGS != 0 => {
            return refuse(&format!("kernels with the unknown flags {:#x}", flags & !KNOWN_FLAGS));
        }
        _ if flags & (EXACT_SHAPE | EXACT_THREADS) != 0 && !(request.is_exact && has_shape) => {
            return refuse("kernels for which only the teams or only the threads are strict");
        }
        3 => return refuse("kernels with an unknown fallback for dyn_groupprivate"),
        // Clang 22 passes a fallback too, but its device runtime cannot be told of one.
        1 if request.environment_is_last => SharedFallback::Null,
        2 if request.environment_is_last => SharedFallback::DeviceMemory,
        _ => SharedFallback::Abort,
    };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The request of a region whose items have these types, and the number of items to map.
    fn decode(
        version: u32,
        types: &[u64],
        flags: u64,
    ) -> std::result::Result<(Request, usize), String> {
        let maps = RawMaps {
            bases: ptr::null_mut(),
            begins: ptr::null(),
            sizes: ptr::null(),
            types: types.as_ptr(),
            names: ptr::null(),
            mappers: ptr::null(),
        };
        let legacy = KernelArgs::legacy(types.len() as i32, maps, 0);
        let arguments = KernelArgs { version, flags, teams: [1; 3], threads: [1; 3], ..legacy };
        // SAFETY: the structure is whole, and these two read none of its arrays but the types.
        unsafe {
            let (request, _) =
                KernelArgs::request(&arguments, 0, 0).map_err(|it| it.to_string())?;
            Ok((request, KernelArgs::maps(&arguments).1))
        }
    }

    #[test]
    fn only_version_5_ends_with_the_launch_environment() {
        let read = |version| {
            decode(version, &[0x23, 0x120], 0).map(|(it, count)| (it.environment_is_last, count))
        };
        assert_eq!((read(3), read(5)), (Ok((false, 2)), Ok((true, 1))));
        assert!(read(4).unwrap_err().contains("version 4"));
        assert!(decode(5, &[0x23], 0).is_err() && decode(5, &[], 0).is_err());
    }

    #[test]
    fn flang_22s_five_items_become_two_unless_there_is_no_data() {
        let decode = |size| {
            let member = 1 << MEMBER_OF_SHIFT;
            let mut bases = [0x1000; 5];
            let begins = [0x1000, 0x1000, 0x1008, 0x1000, 0x9000];
            let sizes = [48, 0, 40, 8, size];
            let types = [0x20, member | 5, member | 5, member | 3, member | 0x13];
            let names = [c";/a.f90;a;1;1;;".as_ptr(); 5];
            let maps = RawMaps {
                bases: bases.as_mut_ptr(),
                begins: begins.as_ptr(),
                sizes: sizes.as_ptr(),
                types: types.as_ptr(),
                names: names.as_ptr(),
                mappers: ptr::null(),
            };
            let mut list = MapList::default();
            // SAFETY: the arrays have five items, and last until the end of this block.
            unsafe { maps.decode(5, &mut list) }.unwrap();
            Vec::from_iter(list.items().iter().map(|it| (it.size, it.name.is_descriptor())))
        };
        assert_eq!(decode(800), [(48, true), (800, false)]);
        assert_eq!(decode(0), [(48, true), (0, true), (40, true), (8, true), (0, false)]);
    }

    #[test]
    fn amds_map_bits_mean_the_same_as_llvms() {
        for (amd, llvm) in
            [(0x8000, 0x4000), (0x8004, 0x4004), (0x80a0, 0x40a0), (0x1_0040, 0x8040)]
        {
            let expected = MapType::from_bits(llvm).unwrap();
            assert_eq!([map_type_of(amd), map_type_of(llvm)], [expected; 2]);
        }
    }

    #[test]
    fn each_flag_is_obeyed_or_refused_by_name() {
        let read = |version, flags| decode(version, &[0x120], flags).map(|(request, _)| request);
        assert_eq!(read(5, 1 << 2).unwrap().shared_fallback, SharedFallback::Null);
        assert_eq!(read(5, 2 << 2).unwrap().shared_fallback, SharedFallback::DeviceMemory);
        assert_eq!(read(3, 2 << 2).unwrap().shared_fallback, SharedFallback::Abort);
        assert!(read(3, 1 << 6).unwrap().is_exact && !read(5, 1).unwrap().is_exact);
        assert!(read(5, 3 << 6).unwrap().is_exact);
        let refused = [
            (2, "CUDA"),
            (12, "fallback"),
            (16, "cooperative"),
            (32, "address"),
            (128, "strict"),
            (256, "0x100"),
        ];
        for (flags, word) in refused {
            assert!(read(5, flags).unwrap_err().contains(word), "{word}");
        }
    }
}
