//! Starts each region on a host device as a new initial thread.
//!
//! Host kernels share the program's libomp, which keeps the team, the task and the ICVs in each
//! thread. A caller outside every team and task runs the kernel itself, with the initial ICVs
//! swapped in. Any other hands it to a worker, which libomp sees as an initial thread of its own.

use std::env;
use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use offramp_core::{Result, Settings};
use offramp_hal_host::{Host, Placement, Workers};

use crate::Ident;

/// The host back end, under OpenMP's rules if libomp is in the process.
pub(crate) fn host_backend(settings: &Settings) -> Result<Host> {
    let host = Host::discover(settings)?;
    Ok(match Libomp::find() {
        Some(libomp) => host.with_placement(InitialThread::new(libomp)),
        None => host,
    })
}

struct InitialThread {
    libomp: Libomp,
    /// What a new thread starts with, as a worker saw it.
    initial: OnceLock<Icvs>,
    /// The same, worked out from the environment where that is plain. It spares most programs a
    /// worker, whose mere presence makes libomp take the cores as oversubscribed and yield.
    presumed: OnceLock<Option<Icvs>>,
}

impl InitialThread {
    fn new(libomp: Libomp) -> Self {
        Self { libomp, initial: OnceLock::new(), presumed: OnceLock::new() }
    }

    /// The initial ICVs, if they are known and a thread with `current` can take them on.
    fn reachable_from(&self, current: &Icvs) -> Option<&Icvs> {
        let initial = self.initial.get().or_else(|| {
            let presumed = self.presumed.get_or_init(|| Icvs::presumed(&self.libomp));
            presumed.as_ref().filter(|&presumed| presumed == current)
        })?;
        (initial.thread_limit == current.thread_limit).then_some(initial)
    }

    fn run_on_worker(&self, kernel: &(dyn Fn() + Sync), workers: &Workers) -> Result<()> {
        let libomp = &self.libomp;
        // For `target thread_limit(n)`, clang sets the limit on a task around the launch.
        let limit = libomp.in_explicit_task().then(|| (libomp.get_thread_limit)());
        workers.run(&|| {
            let initial = self.initial.get_or_init(|| Icvs::read(libomp));
            libomp.with_icvs(initial, initial, || match limit {
                Some(limit) if limit < initial.thread_limit => libomp.with_limit(limit, kernel),
                _ => kernel(),
            });
        })
    }
}

impl Placement for InitialThread {
    fn run(&self, kernel: &(dyn Fn() + Sync), workers: &Workers) -> Result<()> {
        let libomp = &self.libomp;
        if libomp.is_outermost() {
            let current = Icvs::read(libomp);
            if let Some(initial) = self.reachable_from(&current) {
                libomp.with_icvs(&current, initial, kernel);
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
        (libomp.get_schedule)(&mut schedule.0, &mut schedule.1);
        Self {
            threads: (libomp.get_max_threads)(),
            dynamic: (libomp.get_dynamic)(),
            active_levels: (libomp.get_max_active_levels)(),
            schedule,
            allocator: (libomp.get_default_allocator)(),
            thread_limit: (libomp.get_thread_limit)(),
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
                None => (libomp.get_num_procs)(),
            },
            dynamic: 0,
            active_levels: 1,
            schedule: Self::STATIC_SCHEDULE,
            allocator: Self::DEFAULT_ALLOCATOR,
            thread_limit: c_int::MAX,
        })
    }

    /// Gives them to this thread, which has `current`.
    fn replace(&self, current: &Self, libomp: &Libomp) {
        if self != current {
            (libomp.set_num_threads)(self.threads);
            (libomp.set_dynamic)(self.dynamic);
            (libomp.set_max_active_levels)(self.active_levels);
            (libomp.set_schedule)(self.schedule.0, self.schedule.1);
            (libomp.set_default_allocator)(self.allocator);
        }
    }
}

type Getter = extern "C" fn() -> c_int;
type Setter = extern "C" fn(c_int);
type TaskStep = unsafe extern "C" fn(&Ident, c_int, *mut c_void);
type TaskAlloc = unsafe extern "C" fn(&Ident, c_int, c_int, usize, usize, *const ()) -> *mut c_void;

struct Libomp {
    get_level: Getter,
    get_num_teams: Getter,
    get_num_procs: Getter,
    get_thread_limit: Getter,
    get_max_threads: Getter,
    set_num_threads: Setter,
    get_dynamic: Getter,
    set_dynamic: Setter,
    get_max_active_levels: Getter,
    set_max_active_levels: Setter,
    get_default_device: Getter,
    set_default_device: Setter,
    get_schedule: extern "C" fn(&mut c_int, &mut c_int),
    set_schedule: extern "C" fn(c_int, c_int),
    get_default_allocator: extern "C" fn() -> usize,
    set_default_allocator: extern "C" fn(usize),
    thread_number: extern "C" fn(&Ident) -> c_int,
    task_alloc: TaskAlloc,
    task_begin: TaskStep,
    task_complete: TaskStep,
    /// Older releases lack these two.
    in_explicit_task: Option<Getter>,
    set_thread_limit: Option<unsafe extern "C" fn(&Ident, c_int, c_int)>,
}

/// # Safety
/// `F` is the type of the function with this name.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name ends in a NUL, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

impl Libomp {
    fn find() -> Option<Self> {
        // SAFETY: each field has the type that `omp.h` or `kmp.h` gives its function.
        unsafe {
            Some(Self {
                get_level: function(c"omp_get_level")?,
                get_num_teams: function(c"omp_get_num_teams")?,
                get_num_procs: function(c"omp_get_num_procs")?,
                get_thread_limit: function(c"omp_get_thread_limit")?,
                get_max_threads: function(c"omp_get_max_threads")?,
                set_num_threads: function(c"omp_set_num_threads")?,
                get_dynamic: function(c"omp_get_dynamic")?,
                set_dynamic: function(c"omp_set_dynamic")?,
                get_max_active_levels: function(c"omp_get_max_active_levels")?,
                set_max_active_levels: function(c"omp_set_max_active_levels")?,
                get_default_device: function(c"omp_get_default_device")?,
                set_default_device: function(c"omp_set_default_device")?,
                get_schedule: function(c"omp_get_schedule")?,
                set_schedule: function(c"omp_set_schedule")?,
                get_default_allocator: function(c"omp_get_default_allocator")?,
                set_default_allocator: function(c"omp_set_default_allocator")?,
                thread_number: function(c"__kmpc_global_thread_num")?,
                task_alloc: function(c"__kmpc_omp_task_alloc")?,
                task_begin: function(c"__kmpc_omp_task_begin_if0")?,
                task_complete: function(c"__kmpc_omp_task_complete_if0")?,
                in_explicit_task: function(c"omp_in_explicit_task"),
                set_thread_limit: function(c"__kmpc_set_thread_limit"),
            })
        }
    }

    fn in_explicit_task(&self) -> bool {
        self.in_explicit_task.is_some_and(|ask| ask() != 0)
    }

    /// Whether this thread is in no parallel region, league or explicit task.
    fn is_outermost(&self) -> bool {
        (self.get_level)() == 0 && (self.get_num_teams)() == 1 && !self.in_explicit_task()
    }

    /// Runs `kernel` with `wanted`, and then gives this thread back the `current` ICVs.
    fn with_icvs(&self, current: &Icvs, wanted: &Icvs, kernel: impl FnOnce()) {
        let device = (self.get_default_device)();
        wanted.replace(current, self);
        kernel();
        current.replace(&Icvs::read(self), self);
        (self.set_default_device)(device);
    }

    /// Runs `kernel` under a thread limit. That takes a task, since a limit cannot be lifted.
    fn with_limit(&self, limit: c_int, kernel: impl FnOnce()) {
        const TIED: c_int = 1;
        const TASK_SIZE: usize = 40;
        let Some(set_thread_limit) = self.set_thread_limit else { return kernel() };
        let location = Ident::UNKNOWN;
        let thread = (self.thread_number)(&location);
        // SAFETY: the calls that clang emits for an undeferred task, whose entry is never used.
        unsafe {
            let task = (self.task_alloc)(&location, thread, TIED, TASK_SIZE, 0, ptr::null());
            (self.task_begin)(&location, thread, task);
            set_thread_limit(&location, thread, limit);
            kernel();
            (self.task_complete)(&location, thread, task);
        }
    }
}
