//! The library that `offramp run` preloads into a program and its children. It exports nothing.
//!
//! A program such as Python loads its offload code later, as a module. That module's `DT_RPATH`
//! outranks `LD_LIBRARY_PATH`, and can lead the loader to LLVM's libomptarget.
//!
//! However, the loader does not search for a name that it has already loaded. So this library opens
//! offramp's runtime, which is in the same folder, under each of LLVM's names, and also the copies
//! that `offramp run` has made for other builds. It opens them outside the global scope, so that a
//! later module still resolves its symbols in its own link order.
//!
//! If another runtime is loaded all the same, this library prints a warning.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, mem};

use offramp_soname::{RENAMED_RUNTIMES, SONAMES};

/// The files that `at_start` opened. It stays unset if the process already had a runtime.
static OPENED: OnceLock<Vec<PathBuf>> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = at_start;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_start() {
    let Some(folder) = own_folder() else { return };
    let renamed = env::var_os(RENAMED_RUNTIMES);
    let renamed = renamed.iter().flat_map(env::split_paths).filter(|it| it.is_absolute());
    let ours: Vec<_> = SONAMES.iter().map(|soname| folder.join(soname)).chain(renamed).collect();
    // The program links a runtime already. The first one in the global scope gets every call,
    // including those of later modules, so opening ours would change nothing.
    if let Some(first) = loaded_runtimes().first() {
        if !is_beside(&ours, first) {
            warn(first, "put `offramp run` directly before that program, and preload no runtime");
        }
        return;
    }
    for runtime in &ours {
        let Ok(path) = CString::new(runtime.as_os_str().as_bytes()) else { return };
        // SAFETY: the path ends in a NUL, and the runtime starts nothing when it is loaded.
        // `dlerror` clears any error, so that the program does not mistake it for one of its own.
        unsafe {
            libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
            libc::dlerror();
        }
    }
    let _ = OPENED.set(ours);
}

/// Warns if a module loaded another runtime in spite of `at_start`.
extern "C" fn at_exit() {
    let Some(ours) = OPENED.get() else { return };
    if let Some(other) = loaded_runtimes().iter().find(|runtime| !is_beside(ours, runtime)) {
        let name = other.file_name().unwrap_or_default();
        // The loader takes the runtime that is already open for any module that asks by its name.
        let was_offered = ours.iter().any(|it| it.file_name() == Some(name));
        if was_offered || !name.as_bytes().starts_with(b"libomptarget.so.") {
            warn(other, "link its modules to the runtime under the runtime's own name");
        } else {
            warn(other, &format!("use `offramp run --soname {}`", name.display()));
        }
    }
}

fn warn(runtime: &Path, remedy: &str) {
    let program = env::current_exe().unwrap_or_default();
    let runtime = runtime.display();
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

/// Whether `library` is in the same folder as one of `files`.
fn is_beside(files: &[PathBuf], library: &Path) -> bool {
    folder_of(library)
        .is_some_and(|folder| files.iter().any(|file| folder_of(file).as_ref() == Some(&folder)))
}

/// The folder that this library was loaded from.
fn own_folder() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is valid when zeroed. If `dladdr` succeeds, the name is a C string that
    // lasts as long as this library.
    let name = unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        (libc::dladdr(own_folder as *const _, &mut found) != 0)
            .then(|| CStr::from_ptr(found.dli_fname))?
    };
    folder_of(path_of(name))
}

/// The path of each libomptarget in the process, in load order. That includes the copies in
/// Python's wheels, which have a hash added to the name.
fn loaded_runtimes() -> Vec<PathBuf> {
    unsafe extern "C" fn add_if_runtime(
        object: *mut libc::dl_phdr_info,
        _: usize,
        list: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader gives each object a C string as its name, and passes on the pointer to
        // `loaded_runtimes`' list.
        let (path, list) = unsafe {
            (path_of(CStr::from_ptr((*object).dlpi_name)), &mut *list.cast::<Vec<PathBuf>>())
        };
        let name = path.file_name().unwrap_or_default().as_bytes();
        if name.starts_with(b"libomptarget.so") || name.starts_with(b"libomptarget-") {
            list.push(path.into());
        }
        0
    }
    let mut list = Vec::<PathBuf>::new();
    // SAFETY: the callback expects a `Vec<PathBuf>`, and `list` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add_if_runtime), (&raw mut list).cast()) };
    list
}
