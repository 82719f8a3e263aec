//! Helper threads that share large copies, and sleep between them.

use alloc::boxed::Box;
use alloc::sync::Arc;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

type Job = &'static (dyn Fn() + Sync);

/// The helpers work on one job at a time. They are started when first needed, and never end.
#[derive(Default)]
pub(super) struct CopyThreads(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    posted: Condvar,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    job: Option<Job>,
    /// How many more threads may join the job.
    helpers_wanted: usize,
    /// How many helpers are running the job now.
    working: usize,
    /// How many helper threads exist.
    started: usize,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The loop of a helper thread.
    fn serve(&self) {
        let mut state = self.lock();
        loop {
            let Some(job) = state.job.filter(|_| state.helpers_wanted > 0) else {
                state = self.posted.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.helpers_wanted -= 1;
            state.working += 1;
            drop(state);
            job();
            state = self.lock();
            state.working -= 1;
            self.finished.notify_one();
        }
    }
}

/// When dropped, withdraws the job and waits for the helpers that took it. That also happens if the
/// caller's own share of the job panics.
struct PostedJob<'a>(&'a Shared);

impl Drop for PostedJob<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.helpers_wanted = 0;
        while state.working > 0 {
            state = self.0.finished.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state.job = None;
    }
}

impl CopyThreads {
    /// Runs `job` on this thread and on up to `helpers` others. If the helpers are busy with
    /// another job, this thread runs it alone.
    pub(super) fn run(&self, helpers: usize, job: &(dyn Fn() + Sync)) {
        let mut state = self.0.lock();
        if helpers == 0 || state.job.is_some() {
            drop(state);
            return job();
        }
        while state.started < helpers {
            let shared = Arc::clone(&self.0);
            if super::current().spawn("offramp-copy", Box::new(move || shared.serve())).is_err() {
                break;
            }
            state.started += 1;
        }
        // SAFETY: dropping the `PostedJob` below ends every use of the job before this call
        // returns.
        state.job = Some(unsafe { core::mem::transmute::<&(dyn Fn() + Sync), Job>(job) });
        state.helpers_wanted = helpers;
        drop(state);
        let _posted = PostedJob(&self.0);
        self.0.posted.notify_all();
        job();
    }
}
