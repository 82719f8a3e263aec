//! Reads the dynamic section of a file that the process has loaded.

use core::ffi::{CStr, c_char};
use core::slice;

const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;

/// The tags and values by which a loaded file describes itself to the dynamic loader.
#[derive(Clone, Copy)]
pub struct DynamicSection<'a> {
    base: u64,
    entries: &'a [[u64; 2]],
}

impl<'a> DynamicSection<'a> {
    /// The section of `file`. It is empty if the file is linked statically.
    ///
    /// # Safety
    /// `file` is the loader's record of a file that stays loaded for `'a`.
    pub unsafe fn of(file: &'a libc::dl_phdr_info) -> Self {
        let base = file.dlpi_addr;
        // SAFETY: the record gives the place and the number of the file's program headers.
        let headers = unsafe { slice::from_raw_parts(file.dlpi_phdr, file.dlpi_phnum.into()) };
        let dynamic = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC);
        // SAFETY: that segment is loaded, and is an array of tags and values.
        let entries: &[[u64; 2]] = dynamic.map_or(&[], |segment| unsafe {
            slice::from_raw_parts((base + segment.p_vaddr) as _, segment.p_memsz as usize / 16)
        });
        Self { base, entries }
    }

    fn values(self, tag: u64) -> impl Iterator<Item = u64> {
        let used = self.entries.iter().take_while(|[its_tag, _]| *its_tag != 0);
        used.filter(move |[its_tag, _]| *its_tag == tag).map(|[_, value]| *value)
    }

    /// The value of the first entry with this tag.
    pub fn value(self, tag: u64) -> Option<u64> {
        self.values(tag).next()
    }

    /// Where the table with this tag is in memory.
    pub fn address(self, tag: u64) -> Option<u64> {
        // The loader adds the base to these addresses, unless the segment is read-only.
        self.value(tag).map(|at| if at < self.base { at + self.base } else { at })
    }

    /// The name at `offset` in the string table.
    ///
    /// # Safety
    /// The file itself gives `offset` as that of a name.
    pub unsafe fn name(self, offset: usize) -> Option<&'a [u8]> {
        let strings = self.address(DT_STRTAB)? as *const c_char;
        // SAFETY: the string table is loaded, and each name in it ends in a NUL.
        Some(unsafe { CStr::from_ptr(strings.add(offset)) }.to_bytes())
    }

    /// The names of the libraries that the file was linked with.
    pub fn needed_libraries(self) -> impl Iterator<Item = &'a [u8]> {
        // SAFETY: the value of such an entry is the offset of a name.
        self.values(DT_NEEDED).filter_map(move |offset| unsafe { self.name(offset as usize) })
    }
}
