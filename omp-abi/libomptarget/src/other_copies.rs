//! Warns if a process uses two copies of this library.
//!
//! There is a copy for each release's name. The first in the global scope gets every call, but
//! modules that are opened outside that scope, as Python's are, each use the copy that they name.

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use offramp_core::platform::linux::find_loaded;
use offramp_core::platform::{self, Level};
use offramp_omp_abi::loader::function;

static IS_USED: AtomicBool = AtomicBool::new(false);

/// Whether a library has registered with this copy. Only the other copies call this.
#[unsafe(no_mangle)]
extern "C" fn offramp_copy_is_used() -> bool {
    IS_USED.load(SeqCst)
}

fn is_used(copy: &CStr) -> bool {
    // SAFETY: the names end in a NUL, and no code is loaded. The function is the one above.
    unsafe {
        let library = libc::dlopen(copy.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let ask = (!library.is_null()).then(|| function(library, c"offramp_copy_is_used"));
        ask.flatten().is_some_and(|ask: extern "C" fn() -> bool| ask())
    }
}

/// Notes that a library has registered. The first to do so gets any warning.
pub(crate) fn note_use() {
    if IS_USED.load(SeqCst) {
        return;
    }
    let mut copies = Vec::new();
    find_loaded(|file| {
        // SAFETY: the loader gives each file a name that ends in a NUL.
        let path = unsafe { CStr::from_ptr(file.dlpi_name) };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next()?;
        copies.extend(name.starts_with(b"libomptarget.so").then(|| CString::from(path)));
        None::<()>
    });
    // One copy is this library itself.
    if copies.len() > 1
        && let Some(other) = copies.iter().find(|copy| is_used(copy))
    {
        let message = format_args!(
            "this process has modules from different releases of LLVM, and each release has its \
             own copy of the runtime, so data that is mapped through {} is not present for the \
             module that is being opened; if they share mapped data, build them with one release, \
             or open the first with RTLD_GLOBAL",
            other.to_string_lossy()
        );
        platform::current().log(Level::Warning, message);
    }
    IS_USED.store(true, SeqCst);
}
