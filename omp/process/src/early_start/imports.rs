//! Works out what a program may do from the functions that it and its libraries import.

use std::ffi::{CStr, c_int, c_void};
use std::{ptr, slice};

use offramp_core::platform::dynamic_section::DynamicSection;

/// A program that imports one of these may depend on the driver not having started.
#[rustfmt::skip]
const NEEDS_LATE_START: &[&str] = &[
    // A child cannot use a driver that its parent has started.
    "fork", "_Fork", "forkpty", "daemon", "clone", "syscall",
    // A driver reads variables such as `CUDA_VISIBLE_DEVICES` when it starts.
    "setenv", "putenv", "unsetenv", "clearenv", "environ", "__environ", "kmp_set_defaults",
    // These fail in a process that has threads, or take the driver's files away from it.
    "unshare", "setns", "chroot", "setuid", "close_range", "closefrom",
];

/// With one of these a program can reach any function, and may set up the GPU in its own way. The
/// vendors' own libraries all import one.
const FINDS_CODE: &[&str] = &["dlopen", "dlmopen", "dlsym", "dlvsym"];

/// How the names of the system's and the compilers' libraries begin. They import many of the
/// functions above, but call them only for a program that imports one itself.
#[rustfmt::skip]
const SYSTEM_LIBRARIES: &[&str] = &[
    "ld-linux", "libc.so", "libc-", "libm.so", "libdl.so", "libpthread.so", "librt.so",
    "libgcc_s.so", "libatomic.so", "libstdc++.so", "libc++", "libunwind.so",
    "libomp.so", "libgomp.so", "libomptarget.so", "libofframp_",
];

/// What the imports of the loaded program and its libraries say.
#[derive(Debug, Default)]
pub(super) struct Imports {
    /// Something imports a function of [`NEEDS_LATE_START`].
    pub(super) needs_late_start: bool,
    /// Something imports a function of [`FINDS_CODE`].
    pub(super) finds_code: bool,
    /// How many of the loaded files will register device images.
    pub(super) offloading_files: usize,
}

impl Imports {
    /// Reads the imports of everything that is loaded now.
    pub(super) fn of_process() -> Self {
        unsafe extern "C" fn visit(
            file: *mut libc::dl_phdr_info,
            _size: usize,
            imports: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader's record is valid during the call, and `imports` is the value
            // below.
            unsafe { (*imports.cast::<Imports>()).add(&*file) };
            0
        }
        let mut imports = Self::default();
        // SAFETY: `imports` has the type that `visit` casts it to, and outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), ptr::from_mut(&mut imports).cast()) };
        imports
    }

    /// # Safety
    /// `file` is the loader's record of a file that stays loaded during the call.
    unsafe fn add(&mut self, file: &libc::dl_phdr_info) {
        // SAFETY: the loader gives each file a name that ends in a NUL.
        let path = unsafe { CStr::from_ptr(file.dlpi_name) }.to_string_lossy();
        let name = path.rsplit('/').next().unwrap_or_default();
        if SYSTEM_LIBRARIES.iter().any(|prefix| name.starts_with(prefix)) {
            return;
        }
        let mut offloads = false;
        let note = |symbol: &[u8]| {
            let is_in = |names: &[&str]| names.iter().any(|name| name.as_bytes() == symbol);
            self.needs_late_start |= is_in(NEEDS_LATE_START);
            self.finds_code |= is_in(FINDS_CODE);
            offloads |= symbol == b"__tgt_register_lib";
        };
        // SAFETY: the caller's promise.
        unsafe { relocated_symbols(file) }.for_each(note);
        self.offloading_files += usize::from(offloads);
    }
}

const DT_PLTRELSZ: u64 = 2;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;

/// The name of the symbol of each of the file's relocations. Code can reach another file's function
/// or variable only through one of those.
///
/// # Safety
/// `file` is the loader's record of a file that stays loaded while the names are in use.
unsafe fn relocated_symbols(file: &libc::dl_phdr_info) -> impl Iterator<Item = &[u8]> {
    // SAFETY: the caller's promise.
    let dynamic = unsafe { DynamicSection::of(file) };
    let tables = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)].into_iter();
    let names = tables.filter_map(move |(start, bytes)| {
        let symbols = dynamic.address(DT_SYMTAB)? as *const libc::Elf64_Sym;
        let count = dynamic.value(bytes)? as usize / size_of::<libc::Elf64_Rela>();
        // SAFETY: the loader has applied these same relocations, so the table is valid.
        let table: &[libc::Elf64_Rela] =
            unsafe { slice::from_raw_parts(dynamic.address(start)? as *const _, count) };
        let indices = table.iter().map(|relocation| (relocation.r_info >> 32) as usize);
        // SAFETY: a relocation's symbol is in the symbol table, and its name in the string table.
        Some(indices.filter(|&index| index != 0).filter_map(move |index| unsafe {
            dynamic.name((*symbols.add(index)).st_name as usize)
        }))
    });
    names.flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_test_program_can_start_children_and_has_no_images() {
        assert!(std::process::Command::new("true").status().unwrap().success());
        let imports = Imports::of_process();
        assert!(imports.needs_late_start);
        assert_eq!(imports.offloading_files, 0);
    }
}
