//! How constructs on different threads keep out of each other's unfinished copies.
//!
//! A construct that is filling or emptying a mapping *claims* it for its flight. Whoever else needs
//! that mapping waits for the flight to land and then plans afresh. Landing is one store, however
//! many mappings were claimed. A flight waits only while all its claims are new mappings, and only
//! for one that has claimed an older mapping, so there is no cycle.

#[cfg(not(loom))]
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering;
use core::time::Duration;

// `core/tests/loom.rs` includes this file.
#[cfg(loom)]
use loom::sync::atomic::AtomicU64;
use offramp_core::sync::{Backoff, Mutex};
use offramp_core::{Event, Result};

#[derive(Default)]
pub(crate) struct Flight {
    /// The stamp of the pass that is in the air, or zero.
    stamp: AtomicU64,
    /// Lets others see the landing for themselves, while the owner's kernel runs on.
    arrival: Mutex<Option<(u64, Event)>>,
}

impl Flight {
    pub(super) fn take_off(&self, stamp: u64) {
        self.stamp.store(stamp, Ordering::Relaxed);
    }

    pub(super) fn is_flying(&self, stamp: u64) -> bool {
        self.stamp.load(Ordering::Acquire) == stamp
    }

    /// Whether anything is claimed.
    pub(crate) fn is_airborne(&self) -> bool {
        !self.is_flying(0)
    }

    /// Says that the flight has landed once `event` completes.
    pub(crate) fn lands_with(&self, event: Event) {
        *self.arrival.lock() = Some((self.stamp.load(Ordering::Relaxed), event));
    }

    pub(crate) fn land(&self) {
        // A store would do, but loom does not order one after a waiter's exchange.
        self.stamp.swap(0, Ordering::Release);
        *self.arrival.lock() = None;
    }

    pub(crate) fn wait(&self, stamp: u64) -> Result<()> {
        let mut backoff = Backoff::new(Duration::from_micros(500));
        while self.is_flying(stamp) {
            let arrival = self.arrival.lock().clone().filter(|(of, _)| *of == stamp);
            if let Some((_, event)) = arrival {
                event.wait()?;
                let _ = self.stamp.compare_exchange(stamp, 0, Ordering::Release, Ordering::Relaxed);
            } else {
                backoff.pause();
            }
        }
        Ok(())
    }
}
