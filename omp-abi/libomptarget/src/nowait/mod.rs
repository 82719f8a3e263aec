//! Letting a `nowait` construct's task leave its thread while the device works.
//!
//! The task leaves a handle behind. libomp then calls `__tgt_target_nowait_query` in place of the
//! task's body until the handle is gone, and only then counts the task as done.

mod idle_helpers;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use offramp_core::sync::Backoff;
use offramp_core::{Result, platform};
use offramp_omp::{Construct, Device};
use offramp_omp_abi::libomp::{RunningTask, SuspendedTask, libomp};

use self::idle_helpers::IdleHelpers;
use crate::state::PROCESS;

/// Work that ends within this is cheaper to wait for than to have libomp queue the task again.
const WORTH_WAITING: Duration = Duration::from_micros(24);

/// Each suspended construct has a stream and its pinned buffer. Beyond this many, a construct keeps
/// its thread, so that libomp starts no more. A GPU runs no more kernels at once to any advantage.
const MOST_SUSPENDED: usize = 64;

/// Handles that have been, or are about to be, left with libomp.
static SUSPENDED: AtomicUsize = AtomicUsize::new(0);

/// Gives suspended tasks a while to finish. libomp's helpers stop polling them when it shuts down,
/// and it would then wait for them for ever.
pub(crate) fn wait_for_suspended_tasks() {
    let mut backoff = Backoff::new(Duration::from_secs(10));
    while SUSPENDED.load(Ordering::SeqCst) > 0 && backoff.spin() {}
}

/// What a handle points to.
pub(crate) struct SuspendedConstruct {
    task: SuspendedTask,
    device: &'static Device,
    /// Until it has finished.
    construct: Option<Construct<'static>>,
    backoff: Backoff,
    idle_helpers: IdleHelpers,
}

impl SuspendedConstruct {
    /// Polls the construct. Once it has finished, this frees it and lets its task end.
    ///
    /// # Safety
    /// `this` is the handle that [`TaskHandle::suspend`] left in the task that this thread is polling.
    pub(crate) unsafe fn resume(this: *mut Self) {
        // SAFETY: the handle came from `Box::into_raw`, and only this thread has the task.
        unsafe {
            if (*this).poll() {
                Box::from_raw(this).task.release();
                SUSPENDED.fetch_sub(1, Ordering::SeqCst);
            }
        }
    }

    /// Whether the task may end.
    fn poll(&mut self) -> bool {
        const POLL_INTERVAL: Duration = Duration::from_micros(20);
        if let Some(construct) = &mut self.construct {
            let polled = construct.poll();
            if matches!(polled, Ok(false)) && !PROCESS.is_exiting() {
                // libomp asks again at once, so a long kernel would burn a core.
                if !self.backoff.spin() {
                    self.idle_helpers.put_to_sleep(SUSPENDED.load(Ordering::Relaxed));
                    platform::current().sleep(POLL_INTERVAL);
                }
                return false;
            }
            idle_helpers::note_activity();
            if let Err(error) = polled.and_then(|_| construct.finish()) {
                PROCESS.construct_failed(self.device, construct.site(), &error, true);
            }
            self.construct = None;
        }
        !self.idle_helpers.has_sleep_tasks()
    }
}

/// The running task's place for a handle.
pub(crate) struct TaskHandle(RunningTask);

impl TaskHandle {
    pub(crate) fn suspend(self, device: &'static Device, construct: Construct<'static>) {
        let spin = Duration::from_micros(PROCESS.runtime().settings().spin_microseconds.into());
        let construct = Some(construct);
        let backoff = Backoff::new(spin);
        let idle_helpers = IdleHelpers::default();
        let handle =
            |task| Box::new(SuspendedConstruct { task, device, construct, backoff, idle_helpers });
        // SAFETY: a slot cannot leave its thread, and is used within the construct that got it.
        unsafe { self.0.suspend(|task| Box::into_raw(handle(task)).cast()) };
    }
}

/// Finishes the construct, unless that would take a while and its task can be suspended.
pub(crate) fn finish_or_suspend(construct: &mut Construct<'_>) -> Result<Option<TaskHandle>> {
    idle_helpers::note_activity();
    let mut backoff = Backoff::new(WORTH_WAITING);
    while !construct.poll()? {
        if !backoff.spin() {
            // libomp looks the query function up once, when it starts. If this library came later,
            // libomp would crash on a handle, so the construct blocks its task instead.
            let libomp = libomp().filter(|_| PROCESS.was_loaded_at_start());
            if let Some(task) = libomp.and_then(|libomp| libomp.suspendable_task()) {
                // Counted first: either the exit waits for this task, or the task sees the exit.
                let others = SUSPENDED.fetch_add(1, Ordering::SeqCst);
                if others < MOST_SUSPENDED && !PROCESS.is_exiting() {
                    return Ok(Some(TaskHandle(task)));
                }
                SUSPENDED.fetch_sub(1, Ordering::SeqCst);
            }
            break;
        }
    }
    construct.finish().map(|()| None)
}
