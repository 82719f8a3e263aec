//! Keeping libomp's idle helper threads off the CPU while the device works for long.
//!
//! They spin for as long as any target task is unfinished, and only a task can make one sleep. So
//! once no `nowait` construct has begun or ended for a while, each is given a task that naps. A new
//! construct is not seen before a helper takes it up, which keeps the naps short.

use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use offramp_omp::observe::Observer;
use offramp_omp_abi::libomp::libomp;

use crate::ompt::Ompt;

/// Waking the helpers takes under a hundredth of this.
const SHORTEST_QUIET: Duration = Duration::from_millis(16);
/// A nap is this many times shorter than the lull so far.
const QUIET_PER_SLEEP: u32 = 32;
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

static ACTIVITY: AtomicU64 = AtomicU64::new(0);
/// Naps that are queued or under way.
static SLEEP_TASKS: AtomicUsize = AtomicUsize::new(0);
static SLEEP_LOCK: Mutex<()> = Mutex::new(());
static WAKE_UP: Condvar = Condvar::new();

/// A `nowait` construct has begun or ended, so others may be about to.
pub(super) fn note_activity() {
    ACTIVITY.fetch_add(1, SeqCst);
    if SLEEP_TASKS.load(SeqCst) > 0 {
        drop(SLEEP_LOCK.lock());
        WAKE_UP.notify_all();
    }
}

fn sleep_task(until: Instant, activity: u64) {
    if let Ok(guard) = SLEEP_LOCK.lock() {
        let left = until.saturating_duration_since(Instant::now());
        let is_quiet = |(): &mut ()| ACTIVITY.load(SeqCst) == activity;
        drop(WAKE_UP.wait_timeout_while(guard, left, is_quiet));
    }
    SLEEP_TASKS.fetch_sub(1, SeqCst);
}

/// One suspended task's view of the quiet.
#[derive(Default)]
pub(super) struct IdleHelpers {
    /// The count of interruptions, and when the task first saw it.
    quiet_since: Option<(u64, Instant)>,
    /// Shared with each nap that is a child of the task.
    sleep_tasks: Option<Arc<AtomicUsize>>,
}

impl IdleHelpers {
    /// Called from within the task, while `busy` helpers have tasks to poll.
    pub(super) fn put_to_sleep(&mut self, busy: usize) {
        let activity = ACTIVITY.load(SeqCst);
        let now = Instant::now();
        let began = self.quiet_since.filter(|&(seen, _)| seen == activity);
        let (_, since) = *self.quiet_since.insert(began.unwrap_or((activity, now)));
        let quiet = now - since;
        // A tool would take the naps for the program's own tasks.
        if quiet < SHORTEST_QUIET || Ompt.is_listening() {
            return;
        }
        let Some(libomp) = libomp() else { return };
        let idle = libomp.helper_count().unwrap_or(0).saturating_sub(busy);
        // One round at a time: between two, every helper looks for real work.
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
            // SAFETY: there are no depend objects, and any thread can nap.
            unsafe { libomp.defer(0, ptr::null(), Box::new(job)) };
        }
    }

    /// The task must outlast its naps. No barrier waits for them, and libomp visits a task's
    /// ancestors when it ends.
    pub(super) fn has_sleep_tasks(&self) -> bool {
        self.sleep_tasks.as_ref().is_some_and(|unfinished| unfinished.load(SeqCst) > 0)
    }
}
