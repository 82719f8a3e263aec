//! Ends the task of a `nowait` construct without keeping its thread while the device works.
//!
//! A task suspends itself by leaving a handle with libomp, and returning. libomp then queues the
//! task again, and calls `__tgt_target_nowait_query` in place of its body. The task counts as done
//! only once the handle is gone. A region may also be [handed over](successors) to the next task.

mod idle_helpers;
mod successors;

use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use offramp_core::sync::Backoff;
use offramp_core::{Result, platform};
use offramp_omp::observe::Activity;
use offramp_omp::{Construct, Device};
use offramp_omp_abi::libomp::{Libomp, SuspendableTask, libomp};

use self::idle_helpers::{BusyHelper, IdleHelpers};
pub(crate) use self::successors::forget_functions;
use crate::state::PROCESS;

/// How long a construct polls before it suspends. Work that ends within this time is cheaper to
/// wait for than to have libomp queue the task again.
const WORTH_WAITING: Duration = Duration::from_micros(24);
/// How long a suspended task sleeps between polls, once it has polled for a while.
const POLL_INTERVAL: Duration = Duration::from_micros(20);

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

/// A `nowait` construct that has started, and what its task has to see to before it may end.
pub(crate) struct Pending {
    device: &'static Device,
    /// `None` once the construct has finished or has been handed over.
    construct: Option<Construct<'static>>,
    duties: Duties,
}

/// What a task inherits along with a region, and passes on along with its own.
#[derive(Default)]
pub(crate) struct Duties {
    idle_helpers: IdleHelpers,
    /// Held by a task that is suspended or part of a chain, which therefore needs a helper.
    busy: Option<BusyHelper>,
}

/// What a poll found.
#[derive(PartialEq)]
enum Progress {
    /// The task may end.
    Done,
    /// The device or a sleep task is still running.
    Running,
    /// The next region could follow, but the device has enough queued for now.
    QueueFull,
}

/// Takes what other tasks have handed over to the running one. If there is a region, the running
/// task's own construct has to [follow](Construct::follow) it, or else [`finish`] it.
pub(crate) fn inherit() -> (Option<(&'static Device, Construct<'static>)>, Duties) {
    let mut inherited = libomp().into_iter().flat_map(successors::take_all);
    let Some(Pending { device, construct, duties }) = inherited.next_back() else {
        idle_helpers::note_activity();
        return (None, Duties::default());
    };
    // A stream can continue only one chain.
    inherited.for_each(Pending::wait);
    (construct.map(|construct| (device, construct)), duties)
}

/// Finishes a construct whose work has been issued. A failure stops the program.
pub(crate) fn finish(device: &'static Device, construct: Construct<'static>, duties: Duties) {
    Pending { device, construct: Some(construct), duties }.wait();
}

/// As [`finish`], but if that would take a while, this hands the construct over or suspends the
/// running task. The caller must then return to libomp without touching the task's data.
pub(crate) fn finish_later(device: &'static Device, construct: Construct<'static>, duties: Duties) {
    let is_region = construct.site().activity == Activity::Target;
    let mut pending = Pending { device, construct: Some(construct), duties };
    // libomp looks up `__tgt_target_nowait_query` once, when it starts. If this library was loaded
    // later, libomp would crash on a handle. The construct then keeps its thread.
    let libomp = libomp().filter(|_| PROCESS.was_loaded_at_start());
    let Some((libomp, task)) = libomp.and_then(|it| Some((it, it.suspendable_task()?))) else {
        return pending.wait();
    };
    if is_region {
        // SAFETY: this thread is running the task.
        unsafe { successors::note_region(libomp, &task) };
    }
    let mut backoff = Backoff::new(WORTH_WAITING);
    loop {
        // SAFETY: this thread is running the task.
        match unsafe { pending.poll(libomp, &task) } {
            Progress::Done => return,
            Progress::Running if backoff.spin() => {}
            _ => break,
        }
    }
    // Count the task before looking at the exit. Then either the exit waits for this task, or this
    // task sees the exit.
    if SUSPENDED.fetch_add(1, Ordering::SeqCst) >= MOST_SUSPENDED || PROCESS.is_exiting() {
        SUSPENDED.fetch_sub(1, Ordering::SeqCst);
        return pending.wait();
    }
    pending.duties.busy.get_or_insert_default();
    let spin = Duration::from_micros(PROCESS.runtime().settings().spin_microseconds.into());
    let suspended = SuspendedConstruct { libomp, task, pending, backoff: Backoff::new(spin) };
    let handle = Box::into_raw(Box::new(suspended));
    // SAFETY: the handle has just been allocated, and this thread is running the task.
    unsafe { (*handle).task.suspend(handle.cast()) };
}

impl Pending {
    /// Hands the construct over if it can, or finishes it if the device has.
    ///
    /// # Safety
    /// This thread is running or polling `task`, which is the construct's.
    unsafe fn poll(&mut self, libomp: &Libomp, task: &SuspendableTask) -> Progress {
        if let Some(construct) = &mut self.construct {
            // SAFETY: the caller's promise.
            let find = || unsafe { successors::find(libomp, task) };
            // Once libomp shuts down, it may run neither the next task nor a chain's sleep tasks.
            let may_chain = !PROCESS.is_exiting() && construct.can_be_followed();
            let has_finished = match may_chain.then(find).flatten() {
                None => construct.poll(),
                Some(successor) => match construct.chain_has_room() {
                    Ok(false) => return Progress::QueueFull,
                    Ok(true) => {
                        self.duties.busy.get_or_insert_default();
                        self.duties.idle_helpers.put_to_sleep();
                        let duties = mem::take(&mut self.duties);
                        let construct = self.construct.take();
                        successors::give(
                            successor,
                            Self { device: self.device, construct, duties },
                        );
                        return Progress::Done;
                    }
                    Err(error) => Err(error),
                },
            };
            if matches!(has_finished, Ok(false)) {
                return Progress::Running;
            }
            self.finish(has_finished.map(drop));
        }
        if self.duties.idle_helpers.has_sleep_tasks() { Progress::Running } else { Progress::Done }
    }

    /// Finishes the construct, unless `polled` says that it has failed.
    fn finish(&mut self, polled: Result<()>) {
        let Some(mut construct) = self.construct.take() else { return };
        if let Err(error) = polled.and_then(|()| construct.finish()) {
            let site = *construct.site();
            drop(construct);
            PROCESS.construct_failed(self.device, &site, &error, true);
        }
        idle_helpers::note_activity();
    }

    /// Waits on this thread until the task may end. Dropping its duties waits for its sleep tasks.
    fn wait(mut self) {
        self.finish(Ok(()));
    }
}

/// The state of a suspended task, to which its handle points.
pub(crate) struct SuspendedConstruct {
    libomp: &'static Libomp,
    task: SuspendableTask,
    pending: Pending,
    backoff: Backoff,
}

impl SuspendedConstruct {
    /// Polls the construct. Once its task may end, this frees it and lets the task do so. During
    /// the exit it waits for the construct instead.
    ///
    /// # Safety
    /// `this` is a handle from [`finish_later`], and this thread polls its task.
    pub(crate) unsafe fn resume(this: *mut Self) {
        // SAFETY: the handle came from `Box::into_raw`, and only this thread has the task.
        unsafe {
            let Self { libomp, task, pending, backoff } = &mut *this;
            if PROCESS.is_exiting() {
                pending.finish(Ok(()));
            }
            let progress = pending.poll(libomp, task);
            if progress == Progress::Done {
                Box::from_raw(this).task.release();
                SUSPENDED.fetch_sub(1, Ordering::SeqCst);
            } else if pending.construct.is_some()
                && (progress == Progress::QueueFull || !backoff.spin())
            {
                // libomp polls again at once. Without a sleep, a long kernel would keep a core
                // busy.
                pending.duties.idle_helpers.put_to_sleep();
                platform::current().sleep(POLL_INTERVAL);
            }
        }
    }
}
