//! How constructs on different threads keep out of each other's unfinished copies.
//!
//! A construct that is filling or emptying a mapping *claims* it for its flight. Whoever else needs
//! that mapping waits for the flight to land and then plans afresh. Landing is one store, however
//! many mappings were claimed. A flight waits only while all its claims are new mappings, and only
//! for one that has claimed an older mapping, so there is no cycle.

use alloc::sync::Arc;
#[cfg(not(loom))]
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering;
use core::time::Duration;

// `tests/loom.rs` includes this file.
#[cfg(loom)]
use loom::sync::atomic::AtomicU64;
use offramp_core::sync::{Backoff, Mutex};
use offramp_core::{Error, Event, Result};

/// Why planning did not finish. The table is as it was.
pub(crate) enum Stop {
    /// Wait for this flight and stamp, and plan again.
    Wait(Arc<Claim>, u64),
    Fail(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fail(error)
    }
}

#[derive(Default)]
pub(crate) struct Claim {
    /// The stamp of the pass that is in the air, or zero.
    pass: AtomicU64,
    /// Lets others see the landing for themselves, while the owner's kernel runs on.
    release_event: Mutex<Option<(u64, Event)>>,
}

impl Claim {
    pub(super) fn begin(&self, pass: u64) {
        self.pass.store(pass, Ordering::Relaxed);
    }

    pub(super) fn is_held_by(&self, pass: u64) -> bool {
        self.pass.load(Ordering::Acquire) == pass
    }

    /// Whether anything is claimed.
    pub(crate) fn is_held(&self) -> bool {
        !self.is_held_by(0)
    }

    /// Says that the flight has landed once `event` completes.
    pub(crate) fn release_after(&self, event: Event) {
        *self.release_event.lock() = Some((self.pass.load(Ordering::Relaxed), event));
    }

    pub(crate) fn release(&self) {
        // A store would do, but loom does not order one after a waiter's exchange.
        self.pass.swap(0, Ordering::Release);
        *self.release_event.lock() = None;
    }

    pub(crate) fn wait(&self, pass: u64) -> Result<()> {
        let mut backoff = Backoff::new(Duration::from_micros(500));
        while self.is_held_by(pass) {
            let release_event = self.release_event.lock().clone().filter(|(of, _)| *of == pass);
            if let Some((_, event)) = release_event {
                event.wait()?;
                let _ = self.pass.compare_exchange(pass, 0, Ordering::Release, Ordering::Relaxed);
            } else {
                backoff.pause();
            }
        }
        Ok(())
    }
}
