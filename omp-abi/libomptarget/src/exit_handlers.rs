//! Adds handlers to the C library's list of exit handlers. `offramp-omp-process` decides the order.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{mem, ptr};

use offramp_omp_abi::loader::library_at;
use offramp_omp_process::{ExitHandler, ExitStep};

use crate::state::PROCESS;

type CxaAtexit = unsafe extern "C" fn(ExitHandler, usize, *const c_void) -> c_int;

unsafe extern "C" {
    /// Runs and removes the handlers that were added for `owner`.
    fn __cxa_finalize(owner: *const c_void);
}

/// Does what `__cxa_atexit` does, except that a starting driver's handlers are deferred.
///
/// # Safety
/// It must be sound to call `handler` with `data` at exit, or when `owner` is finalized.
pub(crate) unsafe fn add(handler: ExitHandler, data: usize, owner: *const c_void) -> c_int {
    /// The address of the C library's `__cxa_atexit`.
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: only a driver's handlers are deferred, and a driver stays loaded until the exit.
    if unsafe { PROCESS.defer_exit_handler(handler, data) } {
        return 0;
    }
    // SAFETY: the name ends in a NUL, and `CxaAtexit` is the type that the C++ ABI gives it.
    unsafe {
        if NEXT.load(Ordering::Relaxed) == 0 {
            let next = libc::dlsym(libc::RTLD_NEXT, c"__cxa_atexit".as_ptr());
            NEXT.store(next as usize, Ordering::Relaxed);
        }
        let next = mem::transmute::<usize, Option<CxaAtexit>>(NEXT.load(Ordering::Relaxed));
        next.map_or(-1, |next| next(handler, data, owner))
    }
}

/// Whether other libraries' calls of `__cxa_atexit` come to this one.
pub(crate) fn is_intercepting() -> bool {
    // SAFETY: the name ends in a NUL. Both addresses are in libraries that are never unloaded.
    unsafe {
        let first = libc::dlsym(libc::RTLD_DEFAULT, c"__cxa_atexit".as_ptr());
        library_at(first) == library_at(ptr::from_ref(&PROCESS).cast())
    }
}

/// Adds a handler that runs `step`, and returns whether that worked.
pub(crate) fn add_step(step: ExitStep) -> bool {
    /// Its address is the owner of `begin`, so that this one handler can be removed again.
    static BEGIN_OWNER: u8 = 0;
    extern "C" fn begin(_: usize) {
        PROCESS.run_exit_step(ExitStep::Begin);
    }
    extern "C" fn cancel_start() {
        PROCESS.run_exit_step(ExitStep::CancelStart);
    }
    extern "C" fn close_before_driver() {
        PROCESS.run_exit_step(ExitStep::CloseBeforeDriver);
    }
    extern "C" fn shut_down_drivers() {
        PROCESS.run_exit_step(ExitStep::ShutDownDrivers);
    }
    // SAFETY: this library is never unloaded, so its handlers stay callable. Nothing else has
    // `BEGIN_OWNER` as its owner, so finalizing it affects only the earlier `begin`.
    let status = unsafe {
        match step {
            ExitStep::Begin => {
                let owner = ptr::from_ref(&BEGIN_OWNER).cast();
                __cxa_finalize(owner);
                add(begin, 0, owner)
            }
            ExitStep::CancelStart => libc::atexit(cancel_start),
            ExitStep::CloseBeforeDriver => libc::atexit(close_before_driver),
            ExitStep::ShutDownDrivers => libc::atexit(shut_down_drivers),
        }
    };
    status == 0
}
