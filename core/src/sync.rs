//! A lock, and the pacing of polling loops. Both are built on the [platform].

#[cfg(loom)]
mod modelled;

use core::sync::atomic::Ordering;
use core::time::Duration;

use lock_api::RawMutex;
#[cfg(loom)]
use modelled::Futex;
#[cfg(loom)]
pub use modelled::{Mutex, MutexGuard};

use crate::platform;

/// A lock that spins briefly and then sleeps, where the platform can.
#[cfg(not(loom))]
pub type Mutex<T> = lock_api::Mutex<RawLock, T>;
/// Access to what a [`Mutex`] protects.
#[cfg(not(loom))]
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

const FREE: u32 = 0;
const HELD: u32 = 1;
/// The lock is held, and another thread may be asleep waiting for it.
const CONTENDED: u32 = 2;

/// A word that threads sleep on.
#[cfg(not(loom))]
#[derive(Default)]
struct Futex {
    word: core::sync::atomic::AtomicU32,
}

#[cfg(not(loom))]
impl Futex {
    fn wait(&self, expected: u32) {
        platform::current().wait(&self.word, expected);
    }

    fn wake(&self) {
        platform::current().wake(&self.word);
    }
}

/// The lock inside a [`Mutex`].
#[derive(Default)]
pub struct RawLock(Futex);

impl RawLock {
    /// How often to try before sleeping. That takes longer than the usual critical section, and far
    /// less than a sleep and a wake.
    const SPINS: u32 = if cfg!(loom) { 1 } else { 400 };

    #[cold]
    fn lock_contended(&self) {
        for _ in 0..Self::SPINS {
            if self.0.word.load(Ordering::Relaxed) == FREE && self.try_lock() {
                return;
            }
            core::hint::spin_loop();
        }
        while self.0.word.swap(CONTENDED, Ordering::Acquire) != FREE {
            self.0.wait(CONTENDED);
        }
    }
}

// SAFETY: only the thread that moves the word away from FREE holds the lock, with acquire and
// release ordering around it.
unsafe impl RawMutex for RawLock {
    #[cfg(not(loom))]
    const INIT: Self = Self(Futex { word: core::sync::atomic::AtomicU32::new(FREE) });
    #[cfg(loom)]
    const INIT: Self = panic!("loom's atomics cannot be constants; use `RawLock::default`");
    type GuardMarker = lock_api::GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.word.compare_exchange(FREE, HELD, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.word.swap(FREE, Ordering::Release) == CONTENDED {
            self.0.wake();
        }
    }
}

/// Paces a polling loop. At first it spins, then it yields the core, and at last it tells the
/// caller to block.
#[doc(hidden)]
pub struct Backoff {
    limit: Duration,
    started: Option<Duration>,
}

impl Backoff {
    /// How long to spin without yielding. Most launches end within this time.
    const BUSY: Duration = Duration::from_micros(25);
    const SLEEP: Duration = Duration::from_micros(50);

    /// Allows polling for `limit`, counted from the first pause.
    pub fn new(limit: Duration) -> Self {
        Self { limit, started: None }
    }

    /// Pauses between two polls. Returns false once the time is up, and the caller should then
    /// block instead.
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

    /// As [`spin`](Self::spin), but sleeps briefly once the time is up. It is for waits that have
    /// nothing to block on.
    pub fn pause(&mut self) {
        if !self.spin() {
            platform::current().sleep(Self::SLEEP);
        }
    }
}
