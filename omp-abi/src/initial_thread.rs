//! Starts each region on a host device as a new initial thread.
//!
//! Host kernels share the program's libomp, which keeps the team, the task and the ICVs in each
//! thread. A caller that is outside every team and task, and has never deferred one, runs the
//! kernel itself, with the initial ICVs swapped in. Any other hands it to a worker, which libomp
//! sees as an initial thread of its own.

use std::env;
use std::ffi::c_int;
use std::sync::OnceLock;

use offramp_core::{Result, Settings};
use offramp_hal_host::{Host, Placement, Workers};

use crate::libomp::{Libomp, libomp};

/// The host back end, under OpenMP's rules if libomp is in the process.
pub(crate) fn host_backend(settings: &Settings) -> Result<Host> {
    Ok(Host::discover(settings)?.with_placement(OpenMpPlacement::default()))
}

/// Applies those rules once the process has libomp, which may come with a later library.
#[derive(Default)]
struct OpenMpPlacement(OnceLock<InitialThread>);

impl Placement for OpenMpPlacement {
    fn run(&self, kernel: &(dyn Fn() + Sync), workers: &Workers) -> Result<()> {
        let Some(libomp) = libomp() else {
            kernel();
            return Ok(());
        };
        self.0.get_or_init(|| InitialThread::new(libomp)).run(kernel, workers)
    }
}

struct InitialThread {
    libomp: &'static Libomp,
    /// What a new thread starts with, as a worker saw it.
    initial: OnceLock<Icvs>,
    /// The same, worked out from the environment where that is plain. It spares most programs a
    /// worker, whose mere presence makes libomp take the cores as oversubscribed and yield.
    presumed: OnceLock<Option<Icvs>>,
}

impl InitialThread {
    fn new(libomp: &'static Libomp) -> Self {
        Self { libomp, initial: OnceLock::new(), presumed: OnceLock::new() }
    }

    /// The initial ICVs, if they are known and a thread with `current` can take them on.
    fn initial_icvs_for(&self, current: &Icvs) -> Option<&Icvs> {
        let initial = self.initial.get().or_else(|| {
            let presumed = self.presumed.get_or_init(|| Icvs::presumed(self.libomp));
            presumed.as_ref().filter(|&presumed| presumed == current)
        })?;
        // Lowering a thread's count, there or back, lets threads of its team go.
        let lets_threads_go = initial.threads != current.threads;
        let is_unsafe = lets_threads_go && self.libomp.reuses_team_threads_as_helpers();
        (initial.thread_limit == current.thread_limit && !is_unsafe).then_some(initial)
    }

    /// Whether libomp holds nothing for this thread, ICVs apart, that a region would meet. With a
    /// task team, the region's barriers and task waits would wait for the caller's tasks.
    fn caller_is_like_initial_thread(&self) -> bool {
        let libomp = self.libomp;
        (libomp.level)() == 0
            && (libomp.num_teams)() == 1
            && !libomp.in_explicit_task()
            && !libomp.thread_has_task_team()
    }

    /// Runs `kernel` with `wanted`, and then gives this thread back the `current` ICVs.
    fn with_icvs(&self, current: &Icvs, wanted: &Icvs, kernel: impl FnOnce()) {
        let libomp = self.libomp;
        let device = (libomp.default_device)();
        wanted.apply(current, libomp);
        kernel();
        current.apply(&Icvs::read(libomp), libomp);
        (libomp.set_default_device)(device);
    }

    fn run_on_worker(&self, kernel: &(dyn Fn() + Sync), workers: &Workers) -> Result<()> {
        let libomp = self.libomp;
        // For `target thread_limit(n)`, clang sets the limit on a task around the launch.
        let limit = libomp.in_explicit_task().then(|| (libomp.thread_limit)());
        workers.run_with_stack((libomp.stack_size)(), &|| {
            let initial = self.initial.get_or_init(|| Icvs::read(libomp));
            self.with_icvs(initial, initial, || match limit {
                Some(limit) if limit < initial.thread_limit => {
                    libomp.with_thread_limit(limit, kernel)
                }
                _ => kernel(),
            });
        })
    }

    fn run(&self, kernel: &(dyn Fn() + Sync), workers: &Workers) -> Result<()> {
        let libomp = self.libomp;
        if self.caller_is_like_initial_thread() {
            let current = Icvs::read(libomp);
            if let Some(initial) = self.initial_icvs_for(&current) {
                self.with_icvs(&current, initial, kernel);
                return Ok(());
            }
        }
        self.run_on_worker(kernel, workers)
    }
}

/// The ICVs of a thread that a program can change and that shape a region.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Icvs {
    threads: c_int,
    dynamic: c_int,
    active_levels: c_int,
    schedule: (c_int, c_int),
    allocator: usize,
    /// No routine sets it.
    thread_limit: c_int,
}

impl Icvs {
    const STATIC_SCHEDULE: (c_int, c_int) = (1, 0);
    const DEFAULT_ALLOCATOR: usize = 1;
    /// Variables that give the ICVs other initial values than [`presumed`](Self::presumed) knows.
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

    fn presumed(libomp: &Libomp) -> Option<Self> {
        // A list of policies turns nesting on.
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

    /// Gives them to this thread, which has `current`.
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
