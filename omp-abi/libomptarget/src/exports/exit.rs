//! The two entry points by which the library takes part in the exit. Neither is in LLVM's library.

use std::ffi::{c_int, c_void};

use offramp_omp_process::ExitHandler;

use crate::exit_handlers;
use crate::state::PROCESS;

/// Intercepts the C library's function, if the program is linked to this library. It has no symbol
/// version, so that it matches calls that ask for the C library's version.
#[unsafe(no_mangle)]
unsafe extern "C" fn __cxa_atexit(
    handler: ExitHandler,
    data: usize,
    owner: *const c_void,
) -> c_int {
    // SAFETY: the caller's promise, which is the C++ ABI's for this function.
    unsafe { exit_handlers::add(handler, data, owner) }
}

/// The library's ELF destructor.
#[used]
#[unsafe(link_section = ".fini_array")]
static ON_UNLOAD: extern "C" fn() = on_unload;

extern "C" fn on_unload() {
    PROCESS.on_unload();
}
