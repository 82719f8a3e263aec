//! The state that the runtime and all its devices share.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};

use offramp_core::Settings;
use offramp_core::sync::Mutex;

use crate::library::{Library, Requirements};
use crate::observers::Observers;

/// The settings, observers and registered libraries of one runtime.
#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) observers: Observers,
    /// The registered libraries, each with the value that its registration gave `generation`.
    ///
    /// Libraries register from inside the dynamic loader. So this lock is never held while the
    /// loader is called, or a driver, which may call the loader.
    pub(crate) libraries: Mutex<Vec<(u64, Arc<Library>)>>,
    /// Counts the registrations. By reading it, a device can tell with no lock whether there are
    /// new libraries to load.
    pub(crate) generation: AtomicU64,
    pub(crate) requirements: AtomicU32,
    pub(crate) device_count: AtomicUsize,
}

impl Shared {
    /// The libraries that were registered after generation `seen`, and the current generation.
    pub(crate) fn libraries_since(&self, seen: u64) -> (Vec<Arc<Library>>, u64) {
        let libraries = self.libraries.lock();
        let new = libraries.iter().filter(|(generation, _)| *generation > seen);
        let new = new.map(|(_, library)| Arc::clone(library)).collect();
        (new, self.generation.load(Ordering::Relaxed))
    }

    pub(crate) fn requires(&self, requirement: Requirements) -> bool {
        self.requirements.load(Ordering::Relaxed) & requirement.bits() != 0
    }
}
