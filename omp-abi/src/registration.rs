//! Decodes what a program passes when it registers: its device images, and its table of entries. An
//! entry names a kernel or a variable that exists on both the host and the device.

use std::ffi::{CStr, c_char};
use std::ops::Range;

use libc::dl_phdr_info;
use offramp_core::image::is_wrapper;
use offramp_core::platform::dynamic_section::DynamicSection;
use offramp_core::platform::linux::find_loaded;
use offramp_core::{Result, error};
use offramp_omp::{Entry, EntryKind, Library, Requirements};

/// `__tgt_device_image`: the code for one kind of device, and the host's table of entries.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DeviceImage {
    start: *const u8,
    end: *const u8,
    entries_begin: *const u8,
    entries_end: *const u8,
}

/// `__tgt_bin_desc`: all the images and entries of one executable or shared library.
#[repr(C)]
pub struct BinaryDescriptor {
    image_count: i32,
    images: *const DeviceImage,
    entries_begin: *const u8,
    entries_end: *const u8,
}

/// A decoded [`BinaryDescriptor`].
#[non_exhaustive]
pub struct Registration {
    /// The library, whose identity is the descriptor's address.
    pub library: Library,
    /// The clauses of the library's `requires` directives.
    pub requirements: Requirements,
}

/// The bytes from `start` to `end`. A range that is null or runs backwards is empty.
///
/// # Safety
/// Any other range is valid for `'a`.
unsafe fn bytes_between<'a>(start: *const u8, end: *const u8) -> &'a [u8] {
    match (end as usize).checked_sub(start as usize) {
        // SAFETY: the caller's promise.
        Some(size) if !start.is_null() => unsafe { std::slice::from_raw_parts(start, size) },
        _ => &[],
    }
}

impl DeviceImage {
    /// The image's bytes. clang 16 and 17 pass them inside an offload wrapper.
    ///
    /// # Safety
    /// The structure is the compiler's, and its library stays loaded for `'a`.
    pub unsafe fn bytes<'a>(&self) -> &'a [u8] {
        // SAFETY: the compiler's two pointers enclose the image, which lasts as long as its
        // library.
        unsafe { bytes_between(self.start, self.end) }
    }

    /// The image's entries, and the clauses of the `requires` directives among them.
    ///
    /// # Safety
    /// The structure is the compiler's, and its library is loaded.
    pub unsafe fn entries(&self) -> Result<(Vec<Entry>, Requirements)> {
        // SAFETY: the compiler's two pointers enclose the table, and each name in it is a C string.
        unsafe { entries_in_memory(bytes_between(self.entries_begin, self.entries_end)) }
    }
}

impl BinaryDescriptor {
    /// Decodes the descriptor. If its entries cannot be read, the library is
    /// [refused](Library::refused), and the error is reported when one of its regions is reached.
    ///
    /// # Safety
    /// The structure is the compiler's, and its library stays loaded until it is unregistered.
    pub unsafe fn decode(&self) -> Registration {
        let identity = std::ptr::from_ref(self) as usize;
        // SAFETY: the compiler's descriptor has `image_count` images, and a table of entries that
        // describes them. All of these last until the library is unregistered.
        unsafe {
            let image = |index| (*self.images.add(index)).bytes();
            let images = Vec::from_iter((0..self.image_count.max(0) as usize).map(image));
            let table = bytes_between(self.entries_begin, self.entries_end);
            match entries_in_memory(table) {
                Ok((mut entries, requirements)) => {
                    // clang 18 added the launch environment as a kernel's first parameter, but kept
                    // the version of `KernelArgs`. The same release began to pass images without
                    // their wrapper, so that is how it is recognised.
                    let unwrapped = !images.iter().any(|image| is_wrapper(image));
                    entries.iter_mut().for_each(|entry| entry.takes_environment = unwrapped);
                    let object = LoadedObject::around(identity);
                    let library = Library::new(identity, images, entries)
                        .between_releases(object.may_be_between_releases(EntryLayout::of(table)))
                        .at(object.addresses);
                    Registration { library, requirements }
                }
                Err(why) => Registration {
                    library: Library::refused(identity, why),
                    requirements: Requirements::empty(),
                },
            }
        }
    }
}

/// The executable or shared library that has registered.
struct LoadedObject {
    addresses: Range<usize>,
    /// The names under which it links to libomptarget.
    runtimes: Vec<Vec<u8>>,
}

impl LoadedObject {
    /// The object that contains `address`.
    fn around(address: usize) -> Self {
        let found = find_loaded(|object| {
            let dl_phdr_info { dlpi_addr, dlpi_phdr, dlpi_phnum, .. } = *object;
            // SAFETY: the loader's array has `dlpi_phnum` program headers.
            let headers = unsafe { std::slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into()) };
            let segments = headers.iter().filter(|it| it.p_type == libc::PT_LOAD).map(|header| {
                let start = dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                start..start + header.p_memsz as usize
            });
            let whole =
                segments.reduce(|all, next| all.start.min(next.start)..all.end.max(next.end));
            let addresses = whole.filter(|it| it.contains(&address))?;
            // SAFETY: the loader keeps the object loaded during the call.
            let needed = unsafe { DynamicSection::of(object) }.needed_libraries();
            let runtimes = needed.filter(|name| name.starts_with(b"libomptarget.so."));
            Some(Self { addresses, runtimes: runtimes.map(Vec::from).collect() })
        });
        found.unwrap_or(Self { addresses: address..address, runtimes: Vec::new() })
    }

    /// Whether the object may be from LLVM's main branch between 22 and 23. That changed the form of
    /// strided sections apart from the kernels, and an NVIDIA image does not name its compiler.
    fn may_be_between_releases(&self, layout: EntryLayout) -> bool {
        let is_unnamed = self.runtimes.is_empty() && layout == EntryLayout::Versioned;
        is_unnamed || self.runtimes.iter().any(|name| name.starts_with(b"libomptarget.so.23.0"))
    }
}

// The flags of an entry.
const LINK: u64 = 0x1;
const CONSTRUCTOR: u64 = 0x2;
const DESTRUCTOR: u64 = 0x4;
const INDIRECT: u64 = 0x8;
const REQUIRES: u64 = 0x10;
const INDIRECT_TABLE: u64 = 0x20;
/// The language of a versioned entry. CUDA and HIP entries can share the table.
const KIND_OPENMP: u64 = 1;

/// The two layouts of `__tgt_offload_entry`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EntryLayout {
    /// 32 bytes, up to clang 19.
    Plain,
    /// 56 bytes that begin with a zero and a version, from clang 20 on.
    Versioned,
}

/// The little-endian number in the `size` bytes at `offset`. The record must be long enough.
fn field(record: &[u8], offset: usize, size: usize) -> u64 {
    let mut bytes = [0; 8];
    bytes[..size].copy_from_slice(&record[offset..][..size]);
    u64::from_le_bytes(bytes)
}

impl EntryLayout {
    /// Recognises the layout of a table from its first entry.
    pub fn of(table: &[u8]) -> Self {
        let Some(first) = table.first_chunk::<32>() else { return Self::Plain };
        // A versioned entry begins with a zero, but so does a plain entry for a `requires`
        // directive.
        let [address, _, size, flags, data] = Self::Plain.fields(first);
        let plain_requirement = size == 0 && flags == REQUIRES && data < 0x100;
        if address == 0 && !plain_requirement { Self::Versioned } else { Self::Plain }
    }

    /// The size of one entry, in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::Plain => 32,
            Self::Versioned => 56,
        }
    }

    /// Reads the fields that both layouts have: the address, the name's address, the size, the
    /// flags and the data.
    fn fields(self, record: &[u8]) -> [u64; 5] {
        let at = |offset, size| field(record, offset, size);
        match self {
            Self::Plain => [at(0, 8), at(8, 8), at(16, 8), at(24, 4), at(28, 4)],
            Self::Versioned => [at(16, 8), at(24, 8), at(32, 8), at(12, 4), at(40, 8)],
        }
    }
}

/// Whether a versioned entry is OpenMP's, and not that of another offloading language.
fn is_openmp(record: &[u8]) -> Result<bool> {
    match field(record, 8, 2) {
        1 => Ok(field(record, 10, 2) == KIND_OPENMP),
        version => Err(error!(
            Unsupported,
            "the program's offload entries have version {version}, a layout that offramp does not \
             know; build with LLVM 16 to 23"
        )),
    }
}

/// Decodes a table of entries in either layout, and the clauses of the `requires` directives among
/// them. `name_at` gives the text at an address, so the table can also come from a file.
pub fn decode_entries(
    table: &[u8],
    name_at: impl Fn(u64) -> Option<String>,
) -> Result<(Vec<Entry>, Requirements)> {
    let damaged = |why: &str| {
        error!(InvalidImage, "the program's table of offload entries is damaged: {why}; rebuild it")
    };
    let layout = EntryLayout::of(table);
    if !table.len().is_multiple_of(layout.size()) {
        return Err(damaged("its size is not a whole number of entries"));
    }
    let mut entries = Vec::new();
    let mut requirements = Requirements::empty();
    for record in table.chunks_exact(layout.size()) {
        if layout == EntryLayout::Versioned && !is_openmp(record)? {
            continue;
        }
        let [address, name, size, flags, data] = layout.fields(record);
        if flags & REQUIRES != 0 {
            requirements |= Requirements::from_bits_truncate(data as u32);
            continue;
        }
        let name = name_at(name).ok_or_else(|| damaged("an entry has no name"))?;
        if address.checked_add(size).is_none_or(|end| end > isize::MAX as u64) {
            return Err(damaged("an entry is larger than memory"));
        }
        let kind = match size {
            0 if flags & CONSTRUCTOR != 0 => EntryKind::Constructor,
            0 if flags & DESTRUCTOR != 0 => EntryKind::Destructor,
            0 => EntryKind::Kernel,
            _ if flags & (INDIRECT | INDIRECT_TABLE) != 0 => EntryKind::Indirect,
            // Under unified shared memory every variable is reached through a pointer. Only the
            // pointer's name says so.
            _ if flags & LINK != 0 || name.ends_with("_decl_tgt_ref_ptr") => EntryKind::Reference,
            _ => EntryKind::Variable,
        };
        entries.push(Entry::new(kind, name, address as usize, size as usize));
    }
    Ok((entries, requirements))
}

/// Decodes a table whose names are in this process's memory.
///
/// # Safety
/// Each name in the table is null or the address of text that ends in a NUL.
unsafe fn entries_in_memory(table: &[u8]) -> Result<(Vec<Entry>, Requirements)> {
    decode_entries(table, |address| {
        // SAFETY: the address is not null, so the caller vouches that it is of a C string.
        let name = (address != 0).then(|| unsafe { CStr::from_ptr(address as *const c_char) })?;
        Some(name.to_string_lossy().into_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(words: &[u64]) -> Result<(Vec<Entry>, Requirements)> {
        let table: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        decode_entries(&table, |address| Some(format!("at_{address:x}")))
    }

    #[test]
    fn a_plain_requirement_is_not_taken_for_the_versioned_layout() {
        // Its name's address ends in what would be version 1 and kind 1.
        let (entries, requirements) =
            decode(&[0, 0x1_0001, 0, 8 << 32 | 0x10, 0x5000, 0x77, 16, 0]).unwrap();
        assert_eq!(requirements, Requirements::UNIFIED_SHARED_MEMORY);
        let [entry] = &entries[..] else { panic!("{entries:?}") };
        assert_eq!((entry.kind, &*entry.name, entry.host), (EntryKind::Variable, "at_77", 0x5000));
    }

    #[test]
    fn versioned_entries_of_other_languages_are_passed_over() {
        let (openmp, cuda) = (0x1_0001, 0x2_0001);
        let (entries, _) =
            decode(&[0, cuda, 0x10, 0x20, 0, 0, 0, 0, openmp, 0x30, 0x40, 0, 0, 0]).unwrap();
        let [entry] = &entries[..] else { panic!("{entries:?}") };
        assert_eq!((entry.kind, entry.host), (EntryKind::Kernel, 0x30));
    }

    #[test]
    fn an_unknown_version_or_a_ragged_table_is_refused() {
        let unknown = decode(&[0, 0x1_0002, 0x10, 0x20, 0, 0, 0]).unwrap_err();
        assert!(unknown.to_string().contains("version 2"), "{unknown}");
        assert!(decode(&[1, 2, 3, 4, 5]).is_err());
        assert!(decode(&[1, 2, u64::MAX, 0]).is_err());
    }
}
