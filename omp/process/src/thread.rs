//! Asks Linux about this process's threads: which one is this, and is another waiting for it?

use std::cell::Cell;
use std::fs;
use std::time::{Duration, Instant};

pub(crate) use offramp_core::platform::linux::thread_id as current_id;

/// Whether the thread `other` is joining this one, or has long been in some other wait that has no
/// timeout. The caller has to ask repeatedly, since that is how the wait's length is measured.
pub(crate) fn may_be_waiting_for_this_thread(other: u32) -> bool {
    /// A wait for a contended lock is shorter than this.
    const LONG: Duration = Duration::from_millis(50);
    thread_local! {
        /// The wait that the previous call saw, and when it was first seen.
        static LAST: Cell<Option<(FutexWait, Instant)>> = const { Cell::new(None) };
    }
    let last = LAST.take();
    let Some(wait) = FutexWait::of(other) else { return false };
    let (_, since) = last.filter(|(seen, _)| *seen == wait).unwrap_or((wait, Instant::now()));
    LAST.set(Some((wait, since)));
    wait.joined_thread().map_or(since.elapsed() > LONG, |joined| joined == current_id() as u64)
}

/// The arguments of a `futex` system call that has no timeout.
#[derive(Clone, Copy, PartialEq)]
struct FutexWait {
    address: u64,
    operation: u64,
    value: u64,
}

impl FutexWait {
    /// The wait that a thread of this process is in, if any.
    fn of(thread: u32) -> Option<Self> {
        let text = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).ok()?;
        let mut words = text.split(' ');
        words.next().filter(|call| call.parse() == Ok(libc::SYS_futex))?;
        let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        let wait = Self { address: argument()?, operation: argument()?, value: argument()? };
        let timeout = argument()?;
        (timeout == 0).then_some(wait)
    }

    /// The id of the thread that is being joined, if this wait is in `pthread_join`. That function
    /// waits on a word that holds the id, and without the private flag, which the waits of locks
    /// and condition variables have.
    fn joined_thread(self) -> Option<u64> {
        (self.operation & libc::FUTEX_PRIVATE_FLAG as u64 == 0).then_some(self.value)
    }
}
