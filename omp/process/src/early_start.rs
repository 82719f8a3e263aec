//! Starts the driver and the GPU on a thread of their own, before the program needs them.
//!
//! Starting takes over 100 ms, which can pass while the program reads its input. But a start cannot
//! be undone, and some programs first fork, or choose their GPU. So:
//!
//! - The thread begins before `main` only if the program's [imports](Imports) show that it does
//!   neither. Otherwise it begins when the program first counts the devices, unless the program may
//!   also use the GPU directly.
//! - It starts a GPU only if there is just one. With several, a `device` clause may choose any.
//! - It does not start a GPU in exclusive mode, which would then refuse every other process.
//! - It starts the driver only if the driver's exit handlers can be deferred. Otherwise an exit on
//!   another thread would run them in the middle of the start, so the driver starts at once.
//!
//! LLVM's runtime starts before `main`, so a program's own timers never include the start. To keep
//! that true here, the main thread [waits for the start](Process::before_clock_read) when it first
//! reads a clock.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use offramp_core::platform;
use offramp_core::settings::EarlyStart;
use offramp_omp::Device;

use crate::front_end::{ExitStep, FrontEnd, OffloadPolicy};
use crate::imports::Imports;
use crate::profile::{self, Profiler};
use crate::state::Process;
use crate::{gate, thread};

/// The longest wait for the thread. The waiter may hold a lock that the thread needs, such as that
/// of the program's own `malloc`, so it cannot wait for ever.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The start has begun, or has been decided against.
static IS_DECIDED: AtomicBool = AtomicBool::new(false);
static IS_RUNNING: AtomicBool = AtomicBool::new(false);
/// The program is exiting, so the thread does not go on to the GPU.
static IS_CANCELLED: AtomicBool = AtomicBool::new(false);
/// The thread is running, and the main thread has not yet read a clock.
static CLOCK_WAITS: AtomicBool = AtomicBool::new(false);
/// The imports of the program as it was loaded. They are not read if there can be no early start.
static IMPORTS: OnceLock<Imports> = OnceLock::new();

/// Whether this thread is inside the runtime, and so may hold a lock that the start needs.
fn is_in_runtime() -> bool {
    gate::is_in_call() || gate::is_starting_driver()
}

/// Waits for the thread, if it is running. It does nothing inside the runtime.
extern "C" fn wait() {
    if is_in_runtime() {
        return;
    }
    for _ in 0..LONGEST_WAIT.as_micros() / POLL_INTERVAL.as_micros() {
        if !IS_RUNNING.load(SeqCst) {
            break;
        }
        platform::current().sleep(POLL_INTERVAL);
    }
}

/// Ends the start as soon as possible, since a driver must not shut down while it is starting.
/// Returns whether it has ended.
pub(crate) fn cancel() -> bool {
    if IS_RUNNING.load(SeqCst) && !IS_CANCELLED.swap(true, SeqCst) {
        wait();
    }
    !IS_RUNNING.load(SeqCst)
}

/// Cancels the start when it is dropped.
struct CancelOnDrop;

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        cancel();
    }
}

thread_local! {
    /// `exit` destroys its thread's variables before it runs any handler or library's destructor.
    static CANCEL_AT_EXIT: CancelOnDrop = const { CancelOnDrop };
}

impl<F: FrontEnd> Process<F> {
    /// Called when the first library registers. That is before any driver is loaded, whose own
    /// imports would rule the early start out.
    pub(crate) fn read_imports(&'static self) {
        let runtime = self.runtime();
        let is_off = runtime.settings().early_start == EarlyStart::Off;
        if !is_off && self.was_loaded_at_start() && !runtime.has_cpu_images() {
            IMPORTS.get_or_init(Imports::of_process);
        }
    }

    /// Begins the start if this is the last of the libraries that the program was loaded with, and
    /// the program allows it. `count` libraries have registered. All must have, because their
    /// images and requirements decide which devices there are.
    pub(crate) fn start_early_at_load(&'static self, count: usize) {
        let Some(imports) = IMPORTS.get() else { return };
        let is_forced = self.runtime().settings().early_start == EarlyStart::On;
        let is_safe = !imports.needs_late_start && !imports.finds_code;
        let is_last = count == imports.offloading_files;
        let is_time = (is_forced || is_safe) && is_last && !IS_DECIDED.swap(true, SeqCst);
        if is_time && self.start_early() {
            CANCEL_AT_EXIT.with(|_| {});
        }
    }

    /// [`device_count`](Self::device_count), for the program's own calls. The driver has started by
    /// then, so the GPU can follow while the program goes on.
    pub fn count_devices_and_prepare(&'static self) -> usize {
        let count = self.device_count();
        let is_first_call = !IS_DECIDED.load(Relaxed) && !IS_DECIDED.swap(true, SeqCst);
        if is_first_call && count == 1 && IMPORTS.get().is_some_and(|it| !it.finds_code) {
            self.start_early();
        }
        count
    }

    /// Begins the start, unless something rules it out. Returns whether it did.
    #[cold]
    fn start_early(&'static self) -> bool {
        let runtime = self.runtime();
        // The host runtime starts the host device and calls tools, and does not know our thread.
        let is_allowed = !self.is_exiting()
            && !runtime.has_cpu_images()
            && self.offload_policy() != OffloadPolicy::Disabled
            && !self.front_end.has_tool();
        // A child must not inherit locks that the thread holds.
        // SAFETY: `wait` is a safe function, and this library is never unloaded.
        if !is_allowed || unsafe { libc::pthread_atfork(Some(wait), None, None) } != 0 {
            return false;
        }
        if !self.front_end.intercepts_exit_handlers() {
            // Counting the devices starts their drivers.
            runtime.device_count();
        }
        // This handler is newer than any of a driver's that is not deferred, so it keeps both the
        // start and the unloading of libraries away from a driver that has gone.
        self.front_end.at_exit(ExitStep::CancelStart);
        let set_running = |is_running: bool| {
            CLOCK_WAITS.store(is_running, SeqCst);
            IS_RUNNING.store(is_running, SeqCst);
        };
        let start = move || {
            profile::note_background_thread();
            if runtime.device_count() == 1 && !IS_CANCELLED.load(SeqCst) {
                // A failure is kept with the device, and reported when the program uses it.
                let _ = runtime.device(0).filter(|it| !it.info().is_exclusive).map(Device::context);
            }
            set_running(false);
        };
        set_running(true);
        let spawned = platform::current().spawn("offramp-start", Box::new(start));
        spawned.inspect_err(|_| set_running(false)).is_ok()
    }

    /// The front end calls this before the program reads a clock. The first time that the main
    /// thread does so during the start, this waits for the start to end.
    #[inline]
    pub fn before_clock_read(&self) {
        #[cold]
        fn wait_if_main_thread(profiler: Option<&Profiler>) {
            // The driver's threads read clocks too, and the start waits for them.
            if thread::current_id() == std::process::id() && !is_in_runtime() {
                CLOCK_WAITS.store(false, SeqCst);
                profiler.map_or_else(|| wait(), |profiler| profiler.time_start_up(|| wait()));
            }
        }
        if CLOCK_WAITS.load(Relaxed) {
            wait_if_main_thread(self.profiler.get());
        }
    }
}
