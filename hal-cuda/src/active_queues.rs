//! Counts the queues of a context that have a kernel running.
//!
//! In CUDA, freeing memory or loading a module waits for every running kernel, and no other thread
//! can launch a kernel meanwhile. If a running kernel is waiting for a later one, that is a
//! deadlock. So offramp makes such calls on its own initiative only while this count shows that no
//! kernel is running.

use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

use offramp_core::sync::Backoff;

/// This bit is set while a thread is inside [`ActiveQueues::run_exclusive`].
const EXCLUSIVE: u32 = 1 << 31;

/// The number of queues that have launched a kernel and have not been found idle since.
#[derive(Default)]
pub(crate) struct ActiveQueues(AtomicU32);

impl ActiveQueues {
    /// Counts a queue that is about to launch a kernel. Waits while any exclusive call is under
    /// way.
    pub(crate) fn begin(&self) {
        let mut state = self.0.fetch_add(1, Ordering::Acquire);
        let mut backoff = Backoff::new(Duration::from_micros(200));
        while state & EXCLUSIVE != 0 {
            backoff.pause();
            state = self.0.load(Ordering::Acquire);
        }
    }

    /// Stops counting a queue, because it has been found idle.
    pub(crate) fn end(&self) {
        self.0.fetch_sub(1, Ordering::Release);
    }

    /// Calls `work` if the only active queues are the caller's `own`, and keeps other queues from
    /// launching meanwhile. Otherwise it returns `None` at once.
    pub(crate) fn run_exclusive<T>(&self, own: u32, work: impl FnOnce() -> T) -> Option<T> {
        self.0.compare_exchange(own, own | EXCLUSIVE, Ordering::Acquire, Ordering::Relaxed).ok()?;
        let result = work();
        self.0.fetch_and(!EXCLUSIVE, Ordering::Release);
        Some(result)
    }
}
