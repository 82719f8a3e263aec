//! How constructs on different threads keep out of each other's unfinished copies.
//!
//! The table is not locked during a copy, so another thread could find a mapping whose data has not
//! arrived, or one that is about to be freed. To prevent that, a construct *claims* the mappings
//! that it is filling or emptying. A construct that needs one of them waits until the claim is
//! released, and then plans again. Releasing is one atomic write, however many mappings were
//! claimed.
//!
//! Waiting cannot deadlock. A construct usually releases its claim before it waits. The exception
//! is the wait after allocating: it then holds only mappings that it has just created, and waits
//! only for a construct that has claimed an older mapping.

use alloc::sync::Arc;
#[cfg(not(loom))]
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering;
use core::time::Duration;

// `tests/loom.rs` includes this file, so it must import nothing from this crate.
#[cfg(loom)]
use loom::sync::atomic::AtomicU64;
use offramp_core::sync::{Backoff, Mutex};
use offramp_core::{Error, Event, Result};

/// Why a step of planning did not finish. The step has left the table as it was.
pub(crate) enum Stop {
    /// Another construct holds this claim for this pass. Wait for it, and run the step again.
    Wait(Arc<Claim>, u64),
    /// The construct fails.
    Fail(Error),
}

/// The result of a step of planning.
pub(crate) type Outcome<T = ()> = core::result::Result<T, Stop>;

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fail(error)
    }
}

/// One plan's claim on mappings. An entry is claimed if it names the claim, and the claim is still
/// held by the pass that last visited the entry.
#[derive(Default)]
pub(crate) struct Claim {
    /// The number of the pass that holds the claim, or zero if none does.
    pass: AtomicU64,
    /// An event that completes when the copies of the given pass have. With it, a waiter can
    /// release the claim while the holder is still waiting for its kernel.
    release_event: Mutex<Option<(u64, Event)>>,
}

impl Claim {
    /// Takes the claim for `pass`. The table is locked, which is what publishes this.
    pub(super) fn begin(&self, pass: u64) {
        self.pass.store(pass, Ordering::Relaxed);
    }

    pub(super) fn is_held_by(&self, pass: u64) -> bool {
        self.pass.load(Ordering::Acquire) == pass
    }

    /// Whether any mapping is claimed.
    pub(crate) fn is_held(&self) -> bool {
        !self.is_held_by(0)
    }

    /// Lets a waiter release the claim as soon as `event` has completed.
    pub(crate) fn release_after(&self, event: Event) {
        *self.release_event.lock() = Some((self.pass.load(Ordering::Relaxed), event));
    }

    /// Releases every claimed mapping.
    pub(crate) fn release(&self) {
        // A store would be enough, but loom does not order a store after a waiter's exchange.
        self.pass.swap(0, Ordering::Release);
        *self.release_event.lock() = None;
    }

    /// Waits until `pass` no longer holds the claim.
    pub(crate) fn wait(&self, pass: u64) -> Result<()> {
        let mut backoff = Backoff::new(Duration::from_micros(500));
        while self.is_held_by(pass) {
            let release_event = self.release_event.lock().clone().filter(|(of, _)| *of == pass);
            if let Some((_, event)) = release_event {
                event.wait()?;
                // The holder may have gone on to a later pass, whose claim has to stay.
                let _ = self.pass.compare_exchange(pass, 0, Ordering::Release, Ordering::Relaxed);
            } else {
                backoff.pause();
            }
        }
        Ok(())
    }
}
