//! Puts libomp's idle helper threads to sleep while the device runs something long.
//!
//! The helper threads spin for as long as any target task is unfinished, and the only way to make
//! one sleep is to give it a task that sleeps. Each idle helper gets such a task once no `nowait`
//! construct has begun or ended for a while, other than within a chain. A new construct cannot
//! start until a helper is awake to run it, so each sleep is short.

use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use offramp_omp::observe::Observer;
use offramp_omp_abi::libomp::libomp;

use crate::ompt::Ompt;

/// How long it must be quiet before any helper sleeps. Waking them takes under a hundredth of this.
const SHORTEST_QUIET: Duration = Duration::from_millis(16);
/// A sleep lasts for the quiet time so far divided by this, and at most [`LONGEST_SLEEP`].
const QUIET_PER_SLEEP: u32 = 32;
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// How many times a `nowait` construct has begun or ended.
static ACTIVITY: AtomicU64 = AtomicU64::new(0);
/// How many sleep tasks are queued or running.
static SLEEP_TASKS: AtomicUsize = AtomicUsize::new(0);
static BUSY_HELPERS: AtomicUsize = AtomicUsize::new(0);
static SLEEP_LOCK: Mutex<()> = Mutex::new(());
static WAKE_UP: Condvar = Condvar::new();

/// Wakes the helpers because a `nowait` construct has begun or ended. More are likely to follow.
pub(super) fn note_activity() {
    ACTIVITY.fetch_add(1, SeqCst);
    if SLEEP_TASKS.load(SeqCst) > 0 {
        // A sleep task that has checked `ACTIVITY` holds the lock until it waits, so it cannot miss
        // the notification.
        drop(SLEEP_LOCK.lock());
        WAKE_UP.notify_all();
    }
}

/// Sleeps until the deadline, or until [`ACTIVITY`] no longer equals `activity`.
fn sleep_task(until: Instant, activity: u64) {
    if let Ok(guard) = SLEEP_LOCK.lock() {
        let left = until.saturating_duration_since(Instant::now());
        let is_quiet = |(): &mut ()| ACTIVITY.load(SeqCst) == activity;
        drop(WAKE_UP.wait_timeout_while(guard, left, is_quiet));
    }
    SLEEP_TASKS.fetch_sub(1, SeqCst);
}

/// Counts one helper as having work, until it is dropped.
pub(super) struct BusyHelper(());

impl Default for BusyHelper {
    fn default() -> Self {
        BUSY_HELPERS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for BusyHelper {
    fn drop(&mut self) {
        BUSY_HELPERS.fetch_sub(1, SeqCst);
    }
}

/// What a suspended task, or a chain of tasks, keeps in order to put idle helpers to sleep.
#[derive(Default)]
pub(super) struct IdleHelpers {
    /// The latest value of [`ACTIVITY`] that the task has seen, and when it first saw that value.
    quiet_since: Option<(u64, Instant)>,
    /// How many of the sleep tasks that this task has created are unfinished.
    sleep_tasks: Option<Arc<AtomicUsize>>,
}

impl IdleHelpers {
    /// Gives each idle helper a sleep task, if it has been quiet for long enough. It is called from
    /// within a task that holds a [`BusyHelper`].
    pub(super) fn put_to_sleep(&mut self) {
        let activity = ACTIVITY.load(SeqCst);
        let now = Instant::now();
        let began = self.quiet_since.filter(|&(seen, _)| seen == activity);
        let (_, since) = *self.quiet_since.insert(began.unwrap_or((activity, now)));
        let quiet = now - since;
        // An OMPT tool would mistake the sleep tasks for the program's own.
        if quiet < SHORTEST_QUIET || Ompt.is_listening() {
            return;
        }
        let Some(libomp) = libomp() else { return };
        if SLEEP_TASKS.load(SeqCst) > 0 {
            return;
        }
        let idle = libomp.helper_count().unwrap_or(0).saturating_sub(BUSY_HELPERS.load(SeqCst));
        // Start a new round only once the last has ended. In between, every helper looks for real
        // work.
        if SLEEP_TASKS.compare_exchange(0, idle, SeqCst, SeqCst).is_err() {
            return;
        }
        let until = now + LONGEST_SLEEP.min(quiet / QUIET_PER_SLEEP);
        for _ in 0..idle {
            let unfinished = Arc::clone(self.sleep_tasks.get_or_insert_default());
            unfinished.fetch_add(1, SeqCst);
            let job = move || {
                sleep_task(until, activity);
                unfinished.fetch_sub(1, SeqCst);
            };
            // SAFETY: there are no depend objects, and the job can run on any thread.
            unsafe { libomp.defer(0, ptr::null(), Box::new(job)) };
        }
    }

    /// Whether any of this task's sleep tasks is unfinished. The task must not end before them: no
    /// barrier waits for them, and libomp reads a task's ancestors when that task ends.
    pub(super) fn has_sleep_tasks(&self) -> bool {
        self.sleep_tasks.as_ref().is_some_and(|unfinished| unfinished.load(SeqCst) > 0)
    }
}

impl Drop for IdleHelpers {
    /// Wakes this task's sleep tasks, and waits for them to end.
    fn drop(&mut self) {
        while self.has_sleep_tasks() {
            note_activity();
            libomp().inspect(|libomp| libomp.run_other_tasks());
        }
    }
}
