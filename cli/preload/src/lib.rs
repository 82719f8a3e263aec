//! The library that `offramp run` preloads into a program and its children. It exports nothing.
//!
//! A module's `DT_RPATH` outranks `LD_LIBRARY_PATH`, but the loader does not search for a name that
//! it has loaded already. So this opens the runtime beside it under each of LLVM's names, outside
//! the global scope: a module that comes later binds to it in the module's own link order. Where
//! another runtime gets in all the same, this says so.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, mem};

/// The folder of offramp's libraries, if the process started with no runtime.
static OPENED_FROM: OnceLock<PathBuf> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = at_start;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_start() {
    let Some(ours) = own_folder() else { return };
    // The first runtime of the global scope takes every call, also those of later modules.
    if let Some(first) = loaded_runtimes().first() {
        if !is_in(&ours, first) {
            warn(first, "put `offramp run` directly before that program, and preload no runtime");
        }
        return;
    }
    for soname in offramp_soname::SONAMES {
        let Ok(path) = CString::new(ours.join(soname).into_os_string().into_vec()) else { return };
        // SAFETY: the path ends in a NUL, and the runtime starts nothing when it is loaded. A
        // failure's text is cleared, so that the program does not take it for its own.
        unsafe {
            libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
            libc::dlerror();
        }
    }
    let _ = OPENED_FROM.set(ours);
}

extern "C" fn at_exit() {
    let Some(ours) = OPENED_FROM.get() else { return };
    if let Some(other) = loaded_runtimes().iter().find(|runtime| !is_in(ours, runtime)) {
        warn(other, "build its modules with clang 16 to 22, and keep the runtime's own name");
    }
}

fn warn(runtime: &Path, remedy: &str) {
    let (program, runtime) = (env::current_exe().unwrap_or_default(), runtime.display());
    let line = format!(
        "offramp: warning: {} loaded {runtime}, so what is bound to that is not on offramp; \
         {remedy}\n",
        program.display()
    );
    let _ = io::stderr().write_all(line.as_bytes());
}

fn path_of(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

fn folder_of(library: &Path) -> Option<PathBuf> {
    library.parent()?.canonicalize().ok()
}

fn is_in(folder: &Path, library: &Path) -> bool {
    folder_of(library).as_deref() == Some(folder)
}

fn own_folder() -> Option<PathBuf> {
    // SAFETY: all zeros is a valid answer, and the name in a real one lasts as long as this library.
    let name = unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        (libc::dladdr(own_folder as *const _, &mut found) != 0)
            .then(|| CStr::from_ptr(found.dli_fname))?
    };
    folder_of(path_of(name))
}

/// Each libomptarget in the process, in load order. Python's wheels add a hash to the name.
fn loaded_runtimes() -> Vec<PathBuf> {
    unsafe extern "C" fn visit(
        object: *mut libc::dl_phdr_info,
        _: usize,
        to: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader gives each object a name, and passes on the pointer to the list.
        let (path, list) = unsafe {
            (path_of(CStr::from_ptr((*object).dlpi_name)), &mut *to.cast::<Vec<PathBuf>>())
        };
        let name = path.file_name().unwrap_or_default().as_bytes();
        if name.starts_with(b"libomptarget.so") || name.starts_with(b"libomptarget-") {
            list.push(path.into());
        }
        0
    }
    let mut list = Vec::<PathBuf>::new();
    // SAFETY: `visit` takes this list.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut list).cast()) };
    list
}
