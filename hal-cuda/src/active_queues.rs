//! Whether any of a context's queues has a kernel under way.
//!
//! Freeing memory and loading a module wait for every running kernel, and no other thread can launch
//! one meanwhile. If a running kernel needs a later one to run, that wait never ends. So calls that
//! the program did not ask for are made only while nothing runs.

use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

use offramp_core::sync::Backoff;

/// Set while a thread relies on there being no kernel.
const EXCLUSIVE: u32 = 1 << 31;

/// The number of queues that have a kernel under way.
#[derive(Default)]
pub(crate) struct ActiveQueues(AtomicU32);

impl ActiveQueues {
    /// Counts a queue that is about to launch a kernel, once that is allowed.
    pub(crate) fn begin(&self) {
        let mut state = self.0.fetch_add(1, Ordering::Acquire);
        let mut backoff = Backoff::new(Duration::from_micros(200));
        while state & EXCLUSIVE != 0 {
            backoff.pause();
            state = self.0.load(Ordering::Acquire);
        }
    }

    pub(crate) fn end(&self) {
        self.0.fetch_sub(1, Ordering::Release);
    }

    /// Calls `work` if no more than `own` queues are counted, and lets no other begin meanwhile.
    pub(crate) fn run_exclusive<T>(&self, own: u32, work: impl FnOnce() -> T) -> Option<T> {
        self.0.compare_exchange(own, own | EXCLUSIVE, Ordering::Acquire, Ordering::Relaxed).ok()?;
        let result = work();
        self.0.fetch_and(!EXCLUSIVE, Ordering::Release);
        Some(result)
    }
}
