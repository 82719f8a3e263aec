//! What the process did and what it left behind, written to `OFFRAMP_SIM_COUNTS` at exit.

use std::ffi::{CStr, c_char};
use std::fs::OpenOptions;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::settings::SETTINGS;
use crate::status::report;

pub(crate) struct Counter(AtomicU64);

impl Counter {
    /// Returns the new count.
    pub(crate) fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed) + amount
    }

    pub(crate) fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }
}

macro_rules! counters {
    ($($name:ident)*) => {
        $(pub(crate) static $name: Counter = Counter(AtomicU64::new(0));)*
        static ALL: &[(&str, &Counter)] = &[$((stringify!($name), &$name)),*];
    };
}

counters! {
    CALLS FALLIBLE_CALLS LAUNCHES GRAPH_LAUNCHES COPIES ALLOCATIONS COMPLAINTS
    LIVE_ALLOCATIONS LIVE_BYTES LIVE_STREAMS LIVE_EVENTS LIVE_MODULES LIVE_REGISTRATIONS
    LIVE_GRAPHS LIVE_CONTEXTS
}

/// The present value of a count, for a test that is still running. An unknown name gives -1.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn offramp_sim_count(name: *const c_char) -> i64 {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let found = ALL.iter().find(|(its_name, _)| its_name.eq_ignore_ascii_case(&name));
    found.map_or(-1, |(_, count)| count.0.load(Relaxed).cast_signed())
}

// Runs after the exit handlers, and after the destructors of the libraries loaded earlier.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = write_counts;

extern "C" fn write_counts() {
    if CALLS.0.load(Relaxed) == 0 {
        return;
    }
    let Some(path) = &SETTINGS.counts else { return };
    let line = |(name, count): &(&str, &Counter)| {
        format!("{} {}\n", name.to_ascii_lowercase(), count.0.load(Relaxed))
    };
    let text: String = ALL.iter().map(line).collect();
    let file = OpenOptions::new().create(true).append(true).open(path);
    if let Err(error) = file.and_then(|mut file| file.write_all(text.as_bytes())) {
        report(format_args!("cannot write OFFRAMP_SIM_COUNTS to {}: {error}", path.display()));
    }
}
