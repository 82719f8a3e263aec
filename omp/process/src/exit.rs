//! Registering libraries, and the order of things when the process exits.
//!
//! Exit handlers run in the reverse order of their registration. For a program that is linked to
//! the front end, the exit has these steps:
//!
//! 1. [`ExitStep::Begin`] notes the exit, and waits for constructs that are running as tasks.
//! 2. The program's static destructors run, and may still offload. Each library is unregistered,
//!    which runs its device destructors but leaves it loaded.
//! 3. After the last library, other threads are kept out, and the observers are finished.
//! 4. [`ExitStep::ShutDownDrivers`] runs the drivers' exit handlers.
//! 5. [`Process::on_unload`] prints the profile and the checker's summary.
//!
//! A driver registers its exit handlers when it starts, and drivers start on first use. Left alone,
//! those handlers would run before the destructors of older objects, which may still use the GPU.
//! So the front end intercepts them, and they are deferred to step 4.

use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{io, mem};

use offramp_core::Result;
use offramp_core::image::Machine;
use offramp_omp::{Library, Requirements};

use crate::front_end::{ExitHandler, ExitStep, FrontEnd};
use crate::gate::{self, ActiveCall, Caller};
use crate::state::Process;
use crate::{check, early_start};

impl<F: FrontEnd> Process<F> {
    /// Registers a library. The caller then adds the exit handler that unregisters it.
    pub fn on_register(&'static self, library: Library, requirements: Requirements) {
        self.runtime().require(requirements);
        self.checker.get().inspect(|checker| checker.on_register(library.identity()));
        self.runtime().register(library);
        let count = self.library_count.fetch_add(1, SeqCst) + 1;
        self.first_registration.call_once(|| {
            // The first library registers before the program's own constructors run. A handler that
            // is added now therefore runs after all of their destructors.
            self.can_defer.store(self.front_end.at_exit(ExitStep::ShutDownDrivers), Relaxed);
            self.loaded_at_start.store(self.front_end.is_loading_with_program(), Relaxed);
            self.read_imports();
            self.bind_default_device_to_rank();
        });
        // After a `dlopen`, the front end cannot intercept a driver's exit handlers. So the driver
        // starts now, before the library creates objects whose destructors may offload.
        if !self.was_loaded_at_start() {
            // Counting the devices starts their drivers.
            self.device_count();
        } else {
            self.start_early_at_load(count);
        }
        self.exit_hook_is_newest.store(false, Relaxed);
    }

    /// Unloads a library that is being closed. During the exit it only runs the library's device
    /// destructors, because other threads may still be using its kernels.
    pub fn on_unregister(&'static self, identity: usize) {
        self.profiler.get().inspect(|profiler| profiler.forget_addresses());
        self.checker.get().inspect(|checker| checker.forget_addresses());
        let was_last = self.library_count.try_update(SeqCst, SeqCst, |n| n.checked_sub(1)) == Ok(1);
        if was_last {
            early_start::cancel();
        }
        if !self.is_exiting() {
            return self.runtime().unregister(identity);
        }
        if was_last {
            self.check_devices();
        }
        if !gate::is_in_call() {
            self.runtime().run_destructors(identity);
        }
        if was_last {
            // The host runtime's own destructor may be the next thing to run.
            self.gate.close(self.runtime());
        }
        self.finish_observers_if_no_library();
    }

    /// Whether the front end was loaded with the program, and not by `dlopen`.
    pub fn was_loaded_at_start(&self) -> bool {
        self.loaded_at_start.load(Relaxed)
    }

    /// Whether the exit has begun.
    pub fn is_exiting(&self) -> bool {
        self.exiting.load(SeqCst)
    }

    /// Counts this thread as inside the runtime, until the result is dropped. Every construct and
    /// routine that uses a device begins so. Late in the exit, this blocks other threads.
    #[inline]
    pub fn enter(&'static self, caller: Caller) -> ActiveCall {
        self.gate.enter(caller)
    }

    /// Whether a deferred task has to leave out its work, because it has begun only after the exit
    /// shut the drivers down. If so, this warns. A failure would change the program's exit status.
    #[inline]
    pub fn leaves_out(&self, task: &ActiveCall) -> bool {
        static WARNED: Once = Once::new();
        if task.is_too_late {
            WARNED.call_once(|| {
                self.front_end.warn(format_args!(
                    "nowait work that had not begun when the program exited is left out; put a \
                     taskwait before the exit"
                ));
            });
        }
        task.is_too_late
    }

    /// Makes sure that the exit is noted before any library is unregistered. Otherwise an exit
    /// could not be told from a `dlclose`.
    ///
    /// Each library adds its exit handler just after it registers, so ours has to be added again
    /// later. This is therefore called before each use of a device.
    #[inline]
    pub(crate) fn ensure_exit_hook(&self) {
        let is_needed = !self.exit_hook_is_newest.load(Relaxed) && !self.gate.is_closed();
        if !is_needed || self.replacing_exit_hook.swap(true, SeqCst) {
            return;
        }
        self.exit_hook_is_newest.store(true, Relaxed);
        self.front_end.at_exit(ExitStep::Begin);
        self.replacing_exit_hook.store(false, SeqCst);
    }

    /// Calls `start`, which starts the driver for `machine`. The exit handlers that it registers
    /// are [deferred](Self::defer_exit_handler).
    pub fn start_driver<T>(
        &self,
        machine: Machine,
        start: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let started = gate::while_starting_driver(start);
        // After a `dlopen` the driver's handlers went straight to the C library. Ours is newer, so
        // it gets other threads out of the driver before they run.
        if started.is_ok() && !machine.is_cpu() && !self.was_loaded_at_start() {
            self.front_end.at_exit(ExitStep::CloseBeforeDriver);
        }
        started
    }

    /// Keeps an exit handler for [`ExitStep::ShutDownDrivers`], if this thread is starting a
    /// driver. Otherwise it returns false, and the caller passes the handler to the C library.
    ///
    /// # Safety
    /// It must be sound to call `handler` with `data` once, when the process exits.
    pub unsafe fn defer_exit_handler(&self, handler: ExitHandler, data: usize) -> bool {
        let is_deferring = gate::is_starting_driver() && self.can_defer.load(Relaxed);
        if is_deferring {
            self.driver_handlers.lock().push((handler, data));
        }
        is_deferring
    }

    /// Runs a step that was passed to [`FrontEnd::at_exit`].
    pub fn run_exit_step(&'static self, step: ExitStep) {
        match step {
            // Removing a handler from the C library's list also runs it.
            ExitStep::Begin if self.replacing_exit_hook.load(SeqCst) => {}
            ExitStep::Begin => {
                self.begin_exit();
                self.finish_observers_if_no_library();
            }
            ExitStep::CancelStart => {
                early_start::cancel();
                self.run_exit_step(ExitStep::Begin);
            }
            ExitStep::CloseBeforeDriver => {
                self.begin_exit();
                self.check_devices();
                self.gate.close(self.runtime());
            }
            ExitStep::ShutDownDrivers => self.shut_down_drivers(),
        }
    }

    /// Has the checker look at what is left on the devices, while their drivers can still be used.
    fn check_devices(&'static self) {
        // If `exit` has interrupted a construct, this thread may hold locks that the check needs.
        let can_look = !gate::is_in_call() && !self.gate.is_closed();
        if let Some(checker) = self.checker.get().filter(|_| can_look) {
            checker.check_devices(self.runtime().known_devices());
        }
    }

    fn begin_exit(&self) {
        self.exiting.store(true, SeqCst);
        self.front_end.finish_tasks();
    }

    /// Static destructors may offload until the last library is unregistered. Soon after that the
    /// host runtime ends its tool, so this is the one time to report the end of the devices.
    fn finish_observers_if_no_library(&self) {
        if self.library_count.load(SeqCst) == 0 {
            self.front_end.finish_observers();
        }
    }

    fn shut_down_drivers(&'static self) {
        let is_starting = !early_start::cancel();
        // A program from clang 16 to 18 unregisters its library only after this step.
        self.check_devices();
        self.can_defer.store(false, Relaxed);
        let handlers = mem::take(&mut *self.driver_handlers.lock());
        self.gate.close(self.runtime());
        // A thread that is still offloading may be inside a driver, or may be let in again.
        if handlers.is_empty() || is_starting || !self.gate.lets_drivers_shut_down() {
            return;
        }
        for (handler, data) in handlers.into_iter().rev() {
            // SAFETY: `defer_exit_handler` was promised that this call is sound at exit, and each
            // handler has been taken off the list.
            unsafe { handler(data) };
        }
    }

    /// The last step, which the front end runs as its ELF destructor. That comes after the
    /// destructors of everything that links to the front end, which may still offload or unmap.
    pub fn on_unload(&'static self) {
        self.gate.note_host_runtime_gone();
        if let Some(profiler) = self.profiler.get() {
            profiler.finish(gate::is_in_call(), &mut io::stderr());
        }
        if self.checker.get().is_some_and(|checker| checker.finish()) {
            check::fail_exit();
        }
    }
}
