//! Starts each region on the host device as if on a new initial thread, as OpenMP requires.
//!
//! Host kernels use the program's own libomp, which keeps the team, the task and the internal
//! control variables (ICVs) for each thread. A region must not see those of its caller. If the
//! caller is outside every team and task, and has never deferred a task, it runs the kernel itself
//! with the initial ICVs swapped in. Any other caller hands the kernel to a worker thread, which
//! libomp sees as a new initial thread.

use std::env;
use std::ffi::c_int;
use std::sync::OnceLock;

use offramp_core::Result;
use offramp_hal_host::{Placement, Workers};

use crate::libomp::{Libomp, libomp};

/// Chooses the thread for each host kernel, as described above.
#[derive(Default)]
pub(crate) struct InitialThread {
    /// The ICVs that a new thread starts with, as read on a worker.
    initial: OnceLock<Icvs>,
    /// The same ICVs, predicted from the environment if that is simple enough. This saves most
    /// programs from starting a worker. A worker's mere existence makes libomp consider the cores
    /// oversubscribed, and yield them.
    presumed: OnceLock<Option<Icvs>>,
}

// SAFETY: each path calls the kernel once, on this thread or through `Workers`. The only error is
// that no worker could be started.
unsafe impl Placement for InitialThread {
    fn run(&self, kernel: &(dyn Fn() + Sync), workers: &Workers) -> Result<()> {
        // Without libomp there is no state to hide. It may arrive later with another library, so
        // each kernel checks again.
        let Some(libomp) = libomp() else {
            kernel();
            return Ok(());
        };
        if caller_is_like_initial_thread(libomp)
            && let current = Icvs::read(libomp)
            && let Some(initial) = self.initial_icvs_for(libomp, &current)
        {
            with_icvs(libomp, &current, initial, kernel);
            return Ok(());
        }
        // For `target thread_limit(n)`, clang sets the limit on a task around the launch. The
        // worker has to apply it again.
        let limit = libomp.in_explicit_task().then(|| (libomp.thread_limit)());
        workers.run_with_stack((libomp.stack_size)(), &|| {
            let initial = self.initial.get_or_init(|| Icvs::read(libomp));
            let limit = limit.filter(|&limit| limit < initial.thread_limit);
            with_icvs(libomp, initial, initial, || libomp.with_thread_limit(limit, kernel));
        })
    }
}

impl InitialThread {
    /// The initial ICVs, if they are known and a thread that has `current` can safely switch to
    /// them.
    fn initial_icvs_for(&self, libomp: &Libomp, current: &Icvs) -> Option<&Icvs> {
        let initial = self.initial.get().or_else(|| {
            let presumed = self.presumed.get_or_init(|| Icvs::presumed(libomp));
            presumed.as_ref().filter(|&presumed| presumed == current)
        })?;
        // If the thread counts differ, one of the two switches lowers the count. libomp then
        // releases threads from the caller's team.
        let lets_threads_go = initial.threads != current.threads;
        let is_unsafe = lets_threads_go && libomp.reuses_team_threads_as_helpers();
        (initial.thread_limit == current.thread_limit && !is_unsafe).then_some(initial)
    }
}

/// Whether this thread differs from a new initial thread only in its ICVs. It must not have a task
/// team, or the region's barriers and task waits would wait for the caller's tasks.
fn caller_is_like_initial_thread(libomp: &Libomp) -> bool {
    let is_outside_teams = (libomp.level)() == 0 && (libomp.num_teams)() == 1;
    is_outside_teams && !libomp.in_explicit_task() && !libomp.thread_has_task_team()
}

/// Runs `kernel` with the `wanted` ICVs, and then restores this thread's `current` ones.
fn with_icvs(libomp: &Libomp, current: &Icvs, wanted: &Icvs, kernel: impl FnOnce()) {
    let device = (libomp.default_device)();
    wanted.apply(current, libomp);
    kernel();
    current.apply(&Icvs::read(libomp), libomp);
    (libomp.set_default_device)(device);
}

/// The ICVs that a program can change for one thread, and that affect a region.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Icvs {
    threads: c_int,
    dynamic: c_int,
    active_levels: c_int,
    schedule: (c_int, c_int),
    allocator: usize,
    /// No routine can set this one, so it is compared and never swapped.
    thread_limit: c_int,
}

impl Icvs {
    const STATIC_SCHEDULE: (c_int, c_int) = (1, 0);
    const DEFAULT_ALLOCATOR: usize = 1;
    /// If any of these variables is set, [`presumed`](Self::presumed) cannot predict the ICVs.
    const CHANGED_BY: [&str; 8] = [
        "OMP_ALLOCATOR",
        "OMP_DYNAMIC",
        "OMP_MAX_ACTIVE_LEVELS",
        "OMP_NESTED",
        "OMP_SCHEDULE",
        "OMP_THREAD_LIMIT",
        "KMP_LIBRARY",
        "KMP_NESTING_MODE",
    ];

    fn read(libomp: &Libomp) -> Self {
        let mut schedule = (0, 0);
        (libomp.schedule)(&mut schedule.0, &mut schedule.1);
        Self {
            threads: (libomp.max_threads)(),
            dynamic: (libomp.dynamic)(),
            active_levels: (libomp.max_active_levels)(),
            schedule,
            allocator: (libomp.default_allocator)(),
            thread_limit: (libomp.thread_limit)(),
        }
    }

    /// Predicts the initial ICVs from the environment, or returns `None` if it cannot.
    fn presumed(libomp: &Libomp) -> Option<Self> {
        // A list of several binding policies turns nested parallelism on.
        let nests = env::var("OMP_PROC_BIND").is_ok_and(|policies| policies.contains(','));
        if nests || Self::CHANGED_BY.iter().any(|name| env::var_os(name).is_some()) {
            return None;
        }
        Some(Self {
            threads: match env::var_os("OMP_NUM_THREADS") {
                Some(text) => text.to_str()?.trim().parse().ok()?,
                None => (libomp.num_procs)(),
            },
            dynamic: 0,
            active_levels: 1,
            schedule: Self::STATIC_SCHEDULE,
            allocator: Self::DEFAULT_ALLOCATOR,
            thread_limit: c_int::MAX,
        })
    }

    /// Sets these ICVs on the calling thread, which now has `current`.
    fn apply(&self, current: &Self, libomp: &Libomp) {
        if self != current {
            (libomp.set_num_threads)(self.threads);
            (libomp.set_dynamic)(self.dynamic);
            (libomp.set_max_active_levels)(self.active_levels);
            (libomp.set_schedule)(self.schedule.0, self.schedule.1);
            (libomp.set_default_allocator)(self.allocator);
        }
    }
}
