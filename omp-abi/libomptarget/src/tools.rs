//! What watches the runtime, and the moments of a process's life that it has to hear of.

use std::sync::atomic::{AtomicUsize, Ordering};

use offramp_core::Settings;
use offramp_omp::observe::Observer;

use crate::{ompt, profile};

static LIBRARIES: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn observers(settings: &Settings) -> Vec<&'static dyn Observer> {
    // The profiler is second, so that a kernel's time lacks the callback for its beginning.
    [&ompt::Ompt as _].into_iter().chain(profile::start(settings)).collect()
}

pub(crate) fn on_register() {
    LIBRARIES.fetch_add(1, Ordering::SeqCst);
}

/// Returns whether it was the last.
pub(crate) fn on_unregister() -> bool {
    profile::forget_addresses();
    LIBRARIES.try_update(Ordering::SeqCst, Ordering::SeqCst, |count| count.checked_sub(1)) == Ok(1)
}

/// The process is exiting. Static destructors may offload until the last library has gone, and
/// soon after that libomp ends the OMPT tool.
pub(crate) fn exiting() {
    if LIBRARIES.load(Ordering::SeqCst) == 0 {
        ompt::finalize_devices();
    }
}
