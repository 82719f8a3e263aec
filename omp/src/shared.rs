//! The state that the runtime and all its devices share.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};

use offramp_core::Settings;
use offramp_core::sync::Mutex;

use crate::library::{Library, Requirements};
use crate::observers::Observers;

/// What the runtime and its devices both see.
#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) observers: Observers,
    /// Each with the generation that it began. Never held while a driver or the dynamic loader is
    /// called, since libraries register from inside the loader.
    pub(crate) libraries: Mutex<Vec<(u64, Arc<Library>)>>,
    /// Rises with each registration.
    pub(crate) generation: AtomicU64,
    pub(crate) requirements: AtomicU32,
    pub(crate) device_count: AtomicUsize,
}

impl Shared {
    /// The libraries registered after generation `seen`, and the generation that they bring it to.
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
