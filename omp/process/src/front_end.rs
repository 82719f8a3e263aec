//! What a [`Process`](crate::Process) asks of the library that it is part of.

use std::io::{self, Write};
use std::sync::Mutex;
use std::{fmt, ptr};

use offramp_core::Settings;
use offramp_core::platform::{self, Level};
use offramp_omp::Discover;
use offramp_omp::observe::Observer;

/// The value of `OMP_TARGET_OFFLOAD`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffloadPolicy {
    /// There are no devices, and everything runs on the host.
    Disabled,
    /// A construct that cannot run on a device falls back to the host, if that loses no data.
    Default,
    /// A construct that cannot run on a device stops the program.
    Mandatory,
}

/// A function that was passed to `__cxa_atexit`, to be called with the word passed beside it.
pub type ExitHandler = unsafe extern "C" fn(usize);

/// A step of the exit. The front end passes it to [`Process::run_exit_step`] from an exit handler.
///
/// [`Process::run_exit_step`]: crate::Process::run_exit_step
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitStep {
    /// Notes that the process is exiting, before any library is unregistered.
    Begin,
    /// Ends the early start, and then does as `Begin` does.
    CancelStart,
    /// Keeps other threads out, just before a driver whose shutdown could not be deferred.
    CloseBeforeDriver,
    /// Keeps other threads out, and runs the drivers' deferred exit handlers.
    ShutDownDrivers,
}

/// The library that offers a C interface to the program, and knows its host OpenMP runtime.
pub trait FrontEnd: Sync + 'static {
    /// Starts the back end for a kind of machine. It should do so within
    /// [`Process::start_driver`](crate::Process::start_driver).
    const DISCOVER: Discover;

    /// Reads the settings. It is called once.
    fn settings(&self) -> Settings {
        Settings::from_env_with(|warning| self.warn(warning))
    }

    /// The front end's own observers. The profiler is added after them.
    fn observers(&self) -> Vec<&'static dyn Observer>;

    /// Whether a tool is attached to the host runtime. Its callbacks must come on threads that the
    /// host runtime knows.
    fn has_tool(&self) -> bool {
        false
    }

    /// The function and the line of the region that a kernel's symbol names, for the profiler.
    fn parse_kernel_symbol(symbol: &str) -> Option<(&str, u32)>;

    /// The policy of the host runtime. With `None`, `OMP_TARGET_OFFLOAD` is read directly.
    fn offload_policy(&self) -> Option<OffloadPolicy>;

    /// The calling thread's default device.
    fn default_device(&self) -> i64;

    /// Sets the default device of all threads, including those that have yet to start.
    fn set_default_device(&self, device: usize);

    /// Whether the front end was loaded with the program, and not by `dlopen`. It is asked once,
    /// while the first library registers.
    fn is_loading_with_program(&self) -> bool;

    /// Whether a driver's calls of `__cxa_atexit` reach the front end. They do not if only a library
    /// links to it, because the C library then comes first.
    fn intercepts_exit_handlers(&self) -> bool {
        true
    }

    /// Adds an exit handler that runs `step`, and returns whether that worked. A handler for
    /// [`ExitStep::Begin`] replaces the earlier one, which may be run as it is removed.
    fn at_exit(&self, step: ExitStep) -> bool;

    /// Called when the exit begins, to wait for the constructs that are still running as tasks.
    fn finish_tasks(&self);

    /// Called during the exit once no library is registered, perhaps more than once. The observers
    /// should report the end of the devices.
    fn finish_observers(&self);

    /// Prints a warning.
    fn warn(&self, message: fmt::Arguments<'_>) {
        platform::current().log(Level::Warning, message);
    }

    /// Writes the checker's text to standard error. It does so in one piece, so that the lines of
    /// several ranks do not mix.
    fn print(text: &str) {
        _ = io::stderr().write_all(text.as_bytes());
    }

    /// Prints an error and ends the process. Exit handlers do not run, as they might offload again.
    fn stop(&self, message: fmt::Arguments<'_>) -> ! {
        // The lock is never released, so only one of several failing threads prints.
        static STOPPING: Mutex<()> = Mutex::new(());
        let _stopping = STOPPING.lock();
        // SAFETY: `fflush` takes null to mean all streams.
        unsafe { libc::fflush(ptr::null_mut()) };
        platform::current().log(Level::Error, message);
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(1) }
    }
}
