//! Helper threads that share large copies, and sleep between them.
//!
//! The helpers work on one job at a time. They are started when first needed, and never end.

use alloc::boxed::Box;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

type Job = &'static (dyn Fn() + Sync);

struct State {
    job: Option<Job>,
    /// How many more threads may join the job.
    helpers_wanted: usize,
    /// How many helpers are running the job now.
    working: usize,
    /// How many helper threads exist.
    started: usize,
}

static STATE: Mutex<State> =
    Mutex::new(State { job: None, helpers_wanted: 0, working: 0, started: 0 });
/// Notified when there is a new job.
static POSTED: Condvar = Condvar::new();
/// Notified when a helper has finished its share of the job.
static FINISHED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The loop of a helper thread.
fn serve() {
    let mut state = lock();
    loop {
        let Some(job) = state.job.filter(|_| state.helpers_wanted > 0) else {
            state = POSTED.wait(state).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        state.helpers_wanted -= 1;
        state.working += 1;
        drop(state);
        job();
        state = lock();
        state.working -= 1;
        FINISHED.notify_one();
    }
}

/// When dropped, withdraws the job and waits for the helpers that took it. That also happens if the
/// caller's own share of the job panics.
struct PostedJob;

impl Drop for PostedJob {
    fn drop(&mut self) {
        let mut state = lock();
        state.helpers_wanted = 0;
        while state.working > 0 {
            state = FINISHED.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state.job = None;
    }
}

/// Runs `job` on this thread and on up to `helpers` others. If the helpers are busy with another
/// job, this thread runs it alone.
pub(super) fn run(helpers: usize, job: &(dyn Fn() + Sync)) {
    let mut state = lock();
    if helpers == 0 || state.job.is_some() {
        drop(state);
        return job();
    }
    let start_helper = || super::current().spawn("offramp-copy", Box::new(serve));
    while state.started < helpers && start_helper().is_ok() {
        state.started += 1;
    }
    // SAFETY: dropping the `PostedJob` below ends every use of the job before this call returns.
    state.job = Some(unsafe { core::mem::transmute::<&(dyn Fn() + Sync), Job>(job) });
    state.helpers_wanted = helpers;
    drop(state);
    let _posted = PostedJob;
    POSTED.notify_all();
    job();
}
