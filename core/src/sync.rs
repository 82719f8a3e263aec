//! A lock and a way to wait, both built on the [platform](crate::platform).

use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

use crate::platform;

/// A lock that spins briefly and then sleeps, where the platform can.
pub type Mutex<T> = lock_api::Mutex<RawLock, T>;
/// Access to what a [`Mutex`] protects.
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

/// The lock inside a [`Mutex`].
pub struct RawLock(AtomicU32);

impl RawLock {
    /// Longer than the usual critical section, and far shorter than a sleep and a wake.
    const SPINS: u32 = 400;

    #[cold]
    fn lock_contended(&self) {
        for _ in 0..Self::SPINS {
            if self.0.load(Ordering::Relaxed) == FREE && lock_api::RawMutex::try_lock(self) {
                return;
            }
            core::hint::spin_loop();
        }
        while self.0.swap(CONTENDED, Ordering::Acquire) != FREE {
            platform::current().wait(&self.0, CONTENDED);
        }
    }
}

// SAFETY: only the thread that moves the word away from FREE holds the lock, with acquire and
// release ordering around it.
unsafe impl lock_api::RawMutex for RawLock {
    const INIT: Self = Self(AtomicU32::new(FREE));
    type GuardMarker = lock_api::GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.compare_exchange(FREE, HELD, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.swap(FREE, Ordering::Release) == CONTENDED {
            platform::current().wake(&self.0);
        }
    }
}

/// Paces a polling loop: flat out at first, then yielding, and at last not at all.
pub struct Patience {
    limit: Duration,
    started: Option<Duration>,
}

impl Patience {
    /// Most launches end within this; past it, threads that share a core get their turn.
    const BUSY: Duration = Duration::from_micros(25);
    const NAP: Duration = Duration::from_micros(50);

    /// Allows polling for `limit`, counted from the first pause.
    pub fn new(limit: Duration) -> Self {
        Self { limit, started: None }
    }

    /// Pauses between two polls. False once the time is up and the caller should block instead.
    pub fn spin(&mut self) -> bool {
        let platform = platform::current();
        let now = platform.now();
        let waited = now.saturating_sub(*self.started.get_or_insert(now));
        if waited >= self.limit {
            return false;
        }
        if waited < Self::BUSY {
            core::hint::spin_loop();
        } else {
            platform.yield_now();
        }
        true
    }

    /// As [`spin`](Self::spin), with a short sleep once the time is up: for waits with nothing
    /// to block on.
    pub fn pause(&mut self) {
        if !self.spin() {
            platform::current().sleep(Self::NAP);
        }
    }
}
