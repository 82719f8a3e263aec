//! Intercepts the C library's clocks, so that a program's timers do not include the early start of
//! its GPU. `omp_get_wtime`, `std::chrono` and `MPI_Wtime` all read these. The results are the C
//! library's, unchanged.
//!
//! The functions have no symbol version, so that they match calls that ask for the C library's.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use offramp_omp_abi::loader::function_at;

use crate::state::PROCESS;

/// A function of the C library that takes two words, and has a system call that does the same.
struct Original {
    name: &'static CStr,
    system_call: c_long,
    address: AtomicPtr<c_void>,
}

impl Original {
    const fn new(name: &'static CStr, system_call: c_long) -> Self {
        Self { name, system_call, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// # Safety
    /// The arguments meet the function's contract.
    #[inline]
    unsafe fn call(&self, first: usize, second: usize) -> c_int {
        PROCESS.before_clock_read();
        type Clock = unsafe extern "C" fn(usize, usize) -> c_int;
        // SAFETY: the address is null or that of the function, and the caller vouches for the
        // arguments.
        unsafe {
            match function_at::<Clock>(self.address.load(Ordering::Relaxed)) {
                Some(function) => function(first, second),
                None => libc::syscall(self.system_call, first, second) as c_int,
            }
        }
    }
}

static CLOCK_GETTIME: Original = Original::new(c"clock_gettime", libc::SYS_clock_gettime);
static GETTIMEOFDAY: Original = Original::new(c"gettimeofday", libc::SYS_gettimeofday);

/// The library's ELF constructor. The lookup cannot wait for the first call, because that may come
/// from a signal handler or from inside `malloc`.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = find_originals;

extern "C" fn find_originals() {
    for original in [&CLOCK_GETTIME, &GETTIMEOFDAY] {
        // SAFETY: the name ends in a NUL.
        let address = unsafe { libc::dlsym(libc::RTLD_NEXT, original.name.as_ptr()) };
        original.address.store(address, Ordering::Relaxed);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    // SAFETY: the caller's promise, which is POSIX's for this function.
    unsafe { CLOCK_GETTIME.call(clock as usize, time as usize) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gettimeofday(time: *mut libc::timeval, zone: *mut c_void) -> c_int {
    // SAFETY: the caller's promise, which is POSIX's for this function.
    unsafe { GETTIMEOFDAY.call(time as usize, zone as usize) }
}

/// The C library's function reads this same clock, but not through the function above.
#[unsafe(no_mangle)]
extern "C" fn clock() -> libc::clock_t {
    const CLOCKS_PER_SEC: libc::clock_t = 1_000_000;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    match unsafe { clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) } {
        0 => time.tv_sec * CLOCKS_PER_SEC + time.tv_nsec / 1000,
        _ => -1,
    }
}
