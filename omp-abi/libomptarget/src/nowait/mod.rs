//! Suspends the task of a `nowait` construct, so that its thread is free while the device works.
//!
//! A task suspends itself by leaving a handle with libomp, and returning. libomp then queues the
//! task again, and calls `__tgt_target_nowait_query` in place of its body. The task counts as done
//! only once the handle is gone.

mod idle_helpers;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use offramp_core::sync::Backoff;
use offramp_core::{Result, platform};
use offramp_omp::{Construct, Device};
use offramp_omp_abi::libomp::{SuspendableTask, libomp};

use self::idle_helpers::IdleHelpers;
use crate::state::PROCESS;

/// How long a construct polls before it suspends. Work that ends within this time is cheaper to
/// wait for than to have libomp queue the task again.
const WORTH_WAITING: Duration = Duration::from_micros(24);

/// Each suspended construct holds a stream and its pinned buffer, so their number is limited.
/// Beyond the limit a construct keeps its thread, which stops libomp from starting more. A GPU
/// gains nothing from more kernels at once.
const MOST_SUSPENDED: usize = 64;

/// How many constructs are suspended, or about to be.
static SUSPENDED: AtomicUsize = AtomicUsize::new(0);

/// Called when the exit begins, to give suspended tasks time to finish. When libomp shuts down, its
/// helper threads stop polling those tasks, and it would wait for them for ever.
pub(crate) fn wait_for_suspended_tasks() {
    let mut backoff = Backoff::new(Duration::from_secs(10));
    while SUSPENDED.load(Ordering::SeqCst) > 0 && backoff.spin() {}
}

/// The state of a suspended task, to which its handle points.
pub(crate) struct SuspendedConstruct {
    task: SuspendableTask,
    device: &'static Device,
    /// `None` once the construct has finished. The task may still wait for its sleep tasks.
    construct: Option<Construct<'static>>,
    backoff: Backoff,
    idle_helpers: IdleHelpers,
}

impl SuspendedConstruct {
    /// Polls the construct. Once it has finished, this frees it and lets its task end.
    ///
    /// # Safety
    /// `this` is a handle from [`suspend`], and this thread polls its task.
    pub(crate) unsafe fn resume(this: *mut Self) {
        // SAFETY: the handle came from `Box::into_raw`, and only this thread has the task.
        unsafe {
            if (*this).poll() {
                Box::from_raw(this).task.release();
                SUSPENDED.fetch_sub(1, Ordering::SeqCst);
            }
        }
    }

    /// Polls the construct, and returns whether the task may end. During the exit this waits for
    /// the construct instead.
    fn poll(&mut self) -> bool {
        const POLL_INTERVAL: Duration = Duration::from_micros(20);
        if let Some(construct) = &mut self.construct {
            let polled = construct.poll();
            if matches!(polled, Ok(false)) && !PROCESS.is_exiting() {
                // libomp polls again at once. Without a sleep, a long kernel would keep a core
                // busy.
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

/// Suspends the task, and leaves the construct with it for libomp to poll.
///
/// # Safety
/// The task is from [`finish_unless_slow`], and this thread is still running it.
pub(crate) unsafe fn suspend(
    task: SuspendableTask,
    device: &'static Device,
    construct: Construct<'static>,
) {
    let spin = Duration::from_micros(PROCESS.runtime().settings().spin_microseconds.into());
    let construct = Some(construct);
    let backoff = Backoff::new(spin);
    let idle_helpers = IdleHelpers::default();
    let suspended = SuspendedConstruct { task, device, construct, backoff, idle_helpers };
    let handle = Box::into_raw(Box::new(suspended));
    // SAFETY: the handle has just been allocated, and this thread is running the task.
    unsafe { (*handle).task.suspend(handle.cast()) };
}

/// Finishes the construct and returns `None`, unless that would take a while and its task can be
/// suspended. The task is then already counted in [`SUSPENDED`], and the caller has to [`suspend`]
/// it.
pub(crate) fn finish_unless_slow(construct: &mut Construct<'_>) -> Result<Option<SuspendableTask>> {
    idle_helpers::note_activity();
    let mut backoff = Backoff::new(WORTH_WAITING);
    while !construct.poll()? {
        if !backoff.spin() {
            // libomp looks up `__tgt_target_nowait_query` once, when it starts. If this library was
            // loaded later, libomp would crash on a handle. The construct then keeps its thread.
            let libomp = libomp().filter(|_| PROCESS.was_loaded_at_start());
            if let Some(task) = libomp.and_then(|libomp| libomp.suspendable_task()) {
                // Count the task before looking at the exit. Then either the exit waits for this
                // task, or this task sees the exit.
                let others = SUSPENDED.fetch_add(1, Ordering::SeqCst);
                if others < MOST_SUSPENDED && !PROCESS.is_exiting() {
                    return Ok(Some(task));
                }
                SUSPENDED.fetch_sub(1, Ordering::SeqCst);
            }
            break;
        }
    }
    construct.finish().map(|()| None)
}
