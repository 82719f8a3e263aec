//! Counters, and the report that `OFFRAMP_SIM_COUNTS` asks for.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::config::CONFIG;
use crate::{report, state};

pub(crate) struct Counter(AtomicU64);

impl Counter {
    /// Returns the new total.
    pub(crate) fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed) + amount
    }
}

macro_rules! counters {
    ($($name:ident),*) => {
        $(pub(crate) static $name: Counter = Counter(AtomicU64::new(0));)*
        static COUNTERS: &[(&str, &Counter)] = &[$((stringify!($name), &$name)),*];
    };
}

counters!(
    CALLS,
    POLLS,
    FALLIBLE,
    PACKETS,
    DISPATCHES,
    BARRIERS,
    COPIES,
    COPIED_BYTES,
    INSTRUCTIONS
);

fn all() -> impl Iterator<Item = (&'static str, u64)> {
    let counted = COUNTERS.iter().map(|(name, counter)| (*name, counter.0.load(Relaxed)));
    counted.chain(state::lock().census())
}

/// The present value of a count, for a test that is still running. An unknown name gives -1.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn offramp_sim_count(name: *const c_char) -> i64 {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let found = all().find(|(its_name, _)| its_name.eq_ignore_ascii_case(&name));
    found.map_or(-1, |(_, count)| count.cast_signed())
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = defer_report;

/// Other libraries' destructors may still call HSA. An exit handler that is registered now, and
/// belongs to no library, runs after all of them.
extern "C" fn defer_report() {
    unsafe extern "C" {
        fn __cxa_atexit(f: extern "C" fn(*mut c_void), arg: *mut c_void, dso: *mut c_void)
        -> c_int;
    }
    // SAFETY: the library is never unloaded, so `write_report` stays callable.
    unsafe { __cxa_atexit(write_report, null_mut(), null_mut()) };
}

extern "C" fn write_report(_: *mut c_void) {
    if !state::started_in_this_process() {
        return;
    }
    let Some(path) = &CONFIG.counts_file else { return };
    let lines: String =
        all().map(|(name, value)| format!("{} {value}\n", name.to_lowercase())).collect();
    let file = std::fs::File::options().create(true).append(true).open(path);
    if let Err(error) = file.and_then(|mut file| file.write_all(lines.as_bytes())) {
        report::note(format_args!("cannot write OFFRAMP_SIM_COUNTS={}: {error}", path.display()));
    }
}
