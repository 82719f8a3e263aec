//! The process's one runtime, and the state that the policy and the exit keep beside it.
//!
//! The runtime is never torn down. Static destructors and other threads may offload until the very
//! end, and the operating system frees everything faster than we could.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Once, OnceLock};

use offramp_core::platform;
use offramp_core::sync::Mutex;
use offramp_omp::Runtime;

use crate::check::Checker;
use crate::front_end::{ExitHandler, FrontEnd, OffloadPolicy};
use crate::gate::Gate;
use crate::profile::Profiler;

/// The offload state of a process. A front end keeps one in a `static`.
///
/// Some of the state is thread-local, so a thread must never use two of them.
pub struct Process<F> {
    pub(crate) front_end: F,
    runtime: OnceLock<Runtime>,
    /// Set when the runtime is created, if the settings ask for a profile or a timeline.
    pub(crate) profiler: OnceLock<Profiler>,
    /// Set then too, if the settings ask for a check.
    pub(crate) checker: OnceLock<Checker>,
    pub(crate) policy: OnceLock<OffloadPolicy>,
    /// The causes of the warnings that have been printed.
    pub(crate) warned: Mutex<BTreeSet<String>>,
    pub(crate) first_registration: Once,
    pub(crate) loaded_at_start: AtomicBool,
    pub(crate) library_count: AtomicUsize,
    pub(crate) gate: Gate,
    pub(crate) exiting: AtomicBool,
    /// The handler that notes the exit is newer than every library's, and so runs before them.
    pub(crate) exit_hook_is_newest: AtomicBool,
    /// A thread is replacing that handler.
    pub(crate) replacing_exit_hook: AtomicBool,
    /// The handler that will run `driver_handlers` is registered, and has not run yet.
    pub(crate) can_defer: AtomicBool,
    pub(crate) driver_handlers: Mutex<Vec<(ExitHandler, usize)>>,
}

impl<F: FrontEnd> Process<F> {
    /// A process in which nothing has started.
    pub const fn new(front_end: F) -> Self {
        Self {
            front_end,
            runtime: OnceLock::new(),
            profiler: OnceLock::new(),
            checker: OnceLock::new(),
            policy: OnceLock::new(),
            warned: Mutex::new(BTreeSet::new()),
            first_registration: Once::new(),
            loaded_at_start: AtomicBool::new(false),
            library_count: AtomicUsize::new(0),
            gate: Gate::new(),
            exiting: AtomicBool::new(false),
            exit_hook_is_newest: AtomicBool::new(false),
            replacing_exit_hook: AtomicBool::new(false),
            can_defer: AtomicBool::new(false),
            driver_handlers: Mutex::new(Vec::new()),
        }
    }

    /// The runtime, which the first call creates.
    #[inline]
    pub fn runtime(&'static self) -> &'static Runtime {
        self.runtime.get_or_init(|| {
            // The platform records the process's CPUs when it is first used. That has to happen
            // before the host runtime binds this thread to one of them.
            platform::current();
            let settings = self.front_end.settings();
            let mut observers = self.front_end.observers();
            if settings.is_profiling() {
                // The profiler is last, so that a kernel's time does not include what the other
                // observers do at its beginning.
                let start = || Profiler::new(&settings, F::parse_kernel_symbol);
                observers.push(self.profiler.get_or_init(start));
            }
            let start = || Checker::new(&settings, F::parse_kernel_symbol, F::print);
            let is_checked = settings.check || settings.check_json.is_some();
            let checker = is_checked.then(|| self.checker.get_or_init(start));
            let runtime = Runtime::new(settings, F::DISCOVER, observers);
            match checker {
                Some(checker) => runtime.with_checker(checker),
                None => runtime,
            }
        })
    }
}
