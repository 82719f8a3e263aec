//! Helper threads that share large copies, and sleep between them.
//!
//! A helper joins the oldest job that wants one. The helpers are started when first needed, and
//! never end.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

type Work = &'static (dyn Fn() + Sync);

struct Job {
    work: Work,
    /// How many more threads may join the job.
    helpers_wanted: usize,
    /// How many helpers are running the job now.
    working: usize,
}

struct State {
    /// The jobs, by their numbers.
    jobs: BTreeMap<u64, Job>,
    /// How many jobs there have ever been.
    posted: u64,
    /// How many helper threads exist.
    started: usize,
}

static STATE: Mutex<State> = Mutex::new(State { jobs: BTreeMap::new(), posted: 0, started: 0 });
/// Notified when a job wants a helper.
static POSTED: Condvar = Condvar::new();
/// Notified when the last helper has left a job.
static FINISHED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The loop of a helper thread.
fn serve() {
    let mut state = lock();
    loop {
        let Some((&number, job)) = state.jobs.iter_mut().find(|(_, it)| it.helpers_wanted > 0)
        else {
            state = POSTED.wait(state).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        job.helpers_wanted -= 1;
        job.working += 1;
        let work = job.work;
        drop(state);
        work();
        state = lock();
        if let Some(job) = state.jobs.get_mut(&number) {
            // A call returns only when no work is left to share.
            job.helpers_wanted = 0;
            job.working -= 1;
            if job.working == 0 {
                FINISHED.notify_all();
            }
        }
    }
}

/// When dropped, withdraws the job with this number and waits for the helpers that took it. That
/// also happens if the caller's own share of the job panics.
struct PostedJob(u64);

impl Drop for PostedJob {
    fn drop(&mut self) {
        let mut state = lock();
        state.jobs.entry(self.0).and_modify(|job| job.helpers_wanted = 0);
        while state.jobs[&self.0].working > 0 {
            state = FINISHED.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state.jobs.remove(&self.0);
    }
}

/// Runs `work` on this thread and on up to `helpers` others, as they become free.
pub(super) fn run(helpers: usize, work: &(dyn Fn() + Sync)) {
    if helpers == 0 {
        return work();
    }
    let mut state = lock();
    state.posted += 1;
    let posted = PostedJob(state.posted);
    // SAFETY: dropping `posted` ends every use of the work before this call returns.
    let shared = unsafe { core::mem::transmute::<&(dyn Fn() + Sync), Work>(work) };
    state.jobs.insert(posted.0, Job { work: shared, helpers_wanted: helpers, working: 0 });
    let existing = state.started;
    state.started = existing.max(helpers);
    drop(state);
    if helpers >= existing {
        POSTED.notify_all();
    } else {
        (0..helpers).for_each(|_| POSTED.notify_one());
    }
    // A helper that cannot be started only costs speed.
    (existing..helpers).for_each(|_| _ = super::current().spawn("offramp-copy", Box::new(serve)));
    work();
}
