//! A lock that a signal handler can take over from the code that it has interrupted.
//!
//! Blocking signals around each of the profiler's notes would cost more than the notes. So a handler
//! that ends the process may find its own thread holding the lock. That thread never resumes, and
//! the data must be usable at whatever instruction it stopped.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use offramp_core::sync::Backoff;

const FREE: usize = 0;

pub(super) struct OwnedLock<T> {
    /// The `pthread_self` of the thread that has the lock.
    owner: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: only the owner reaches the value.
unsafe impl<T: Send> Sync for OwnedLock<T> {}

fn this_thread() -> usize {
    // SAFETY: the call has no preconditions, and only reads a register.
    unsafe { libc::pthread_self() as usize }
}

impl<T> OwnedLock<T> {
    pub(super) fn new(value: T) -> Self {
        Self { owner: AtomicUsize::new(FREE), value: value.into() }
    }

    /// Calls `work` with the lock held. `work` must not take the lock again, and must block signals
    /// before it allocates or frees memory.
    #[inline]
    pub(super) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let me = this_thread();
        let take = || self.owner.compare_exchange(FREE, me, Ordering::Acquire, Ordering::Relaxed);
        let mut backoff = None;
        while take().is_err_and(|owner| owner != me) {
            backoff.get_or_insert_with(|| Backoff::new(Duration::from_micros(200))).pause();
        }
        // SAFETY: this thread has the lock. Any earlier reference of its own belongs to code that a
        // signal has interrupted for good.
        let result = work(unsafe { &mut *self.value.get() });
        self.owner.store(FREE, Ordering::Release);
        result
    }

    /// Frees the lock if this thread has it. It is for a signal handler that will not return.
    pub(super) fn abandon(&self) {
        _ = self.owner.compare_exchange(this_thread(), FREE, Ordering::Release, Ordering::Relaxed);
    }
}
