//! Lists the loaded files, and the symbols of other files that each one refers to.

use std::borrow::Cow;
use std::ffi::CStr;
use std::ops::Range;
use std::slice;

use offramp_core::platform::dynamic_section::DynamicSection;
use offramp_core::platform::linux::find_loaded;

const DT_PLTRELSZ: u64 = 2;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
/// The type of a relocation whose word is only used to call a function.
const JUMP_SLOT: u32 = if cfg!(target_arch = "aarch64") { 1026 } else { 7 };

/// A file that stays loaded for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct LoadedFile<'a>(&'a libc::dl_phdr_info);

/// A reference to a symbol. Code can reach another file's function or variable only through one.
pub(crate) struct Relocation<'a> {
    pub(crate) name: &'a [u8],
    /// The address of the word through which the file calls another file's function. The program
    /// never sees that word's value.
    pub(crate) call_slot: Option<usize>,
}

/// Calls `visit` for the program and each library. The loader's list is locked meanwhile.
pub(crate) fn for_each_file(visit: &mut dyn FnMut(LoadedFile<'_>)) {
    find_loaded(|file| {
        visit(LoadedFile(file));
        None::<()>
    });
}

impl<'a> LoadedFile<'a> {
    /// It is empty for the program itself.
    pub(crate) fn path(self) -> Cow<'a, str> {
        // SAFETY: the loader gives each file a name that ends in a NUL.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }.to_string_lossy()
    }

    /// The addresses of the segments of one type, such as `PT_LOAD`.
    pub(crate) fn segment(self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        // SAFETY: the record gives the place and the number of the file's program headers.
        let headers = unsafe { slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        headers.iter().filter(move |it| it.p_type == kind).map(move |it| {
            let start = self.0.dlpi_addr.wrapping_add(it.p_vaddr) as usize;
            start..start + it.p_memsz as usize
        })
    }

    pub(crate) fn relocations(self) -> impl Iterator<Item = Relocation<'a>> {
        // SAFETY: the record is the loader's, and the file stays loaded.
        let dynamic = unsafe { DynamicSection::of(self.0) };
        let tables = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)].into_iter();
        let relocations = tables.filter_map(move |(start, bytes)| {
            let symbols = dynamic.address(DT_SYMTAB)? as *const libc::Elf64_Sym;
            let count = dynamic.value(bytes)? as usize / size_of::<libc::Elf64_Rela>();
            // SAFETY: the loader has applied these same relocations, so the table is valid.
            let table: &[libc::Elf64_Rela] =
                unsafe { slice::from_raw_parts(dynamic.address(start)? as *const _, count) };
            Some(table.iter().filter(|it| it.r_info >> 32 != 0).filter_map(move |it| {
                // SAFETY: a relocation's symbol is in the symbol table.
                let symbol = unsafe { &*symbols.add((it.r_info >> 32) as usize) };
                // SAFETY: a symbol's name is in the string table.
                let name = unsafe { dynamic.name(symbol.st_name as usize) }?;
                let is_call = symbol.st_value == 0 && it.r_info as u32 == JUMP_SLOT;
                let slot = self.0.dlpi_addr.wrapping_add(it.r_offset) as usize;
                Some(Relocation { name, call_slot: is_call.then_some(slot) })
            }))
        });
        relocations.flatten()
    }
}
