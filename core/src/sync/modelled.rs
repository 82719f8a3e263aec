//! Replacements for the lock and for the platform's sleep in tests under loom, which cannot follow
//! the real ones.

use core::sync::atomic::Ordering;

pub use loom::sync::MutexGuard;
use loom::sync::atomic::AtomicU32;

/// loom's lock, with the methods of the real one. [`RawLock`](super::RawLock) has its own model.
#[derive(Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

#[expect(missing_docs, reason = "they are `lock_api`'s")]
impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap()
    }

    pub fn into_inner(self) -> T {
        self.0.into_inner().unwrap()
    }
}

/// A word that threads sleep on. A wake that is lost shows as a deadlock.
#[derive(Default)]
pub(super) struct Futex {
    pub(super) word: AtomicU32,
    queue: Mutex<()>,
    woken: loom::sync::Condvar,
}

impl Futex {
    pub(super) fn wait(&self, expected: u32) {
        let queue = self.queue.lock();
        // The kernel's futex reads the newest value. Under loom a plain load may be stale, but a
        // read-modify-write is not.
        if self.word.fetch_add(0, Ordering::Relaxed) == expected {
            drop(self.woken.wait(queue));
        }
    }

    pub(super) fn wake(&self) {
        let _queue = self.queue.lock();
        self.woken.notify_one();
    }
}
