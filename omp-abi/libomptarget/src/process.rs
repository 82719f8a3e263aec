//! The process's one runtime, from the first library's registration to the exit.
//!
//! The runtime is never torn down. Static destructors and other threads may offload until the very
//! end, and the operating system frees everything faster.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};

use offramp_core::Settings;
use offramp_core::image::Machine;
use offramp_core::platform::{self, Level};
use offramp_core::settings::Info;
use offramp_omp::{Discover, Requirements, Runtime};
use offramp_omp_abi::BinaryDescriptor;
use offramp_omp_abi::libomp::{self, libomp};

use crate::{exit, policy, tools};

pub(crate) fn runtime() -> &'static Runtime {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    RUNTIME.get_or_init(|| {
        // The platform notes the process's CPUs now, before libomp binds this thread to one.
        let platform = platform::current();
        let settings = Settings::from_env_with(|warning| platform.log(Level::Warning, warning));
        let observers = tools::observers(&settings);
        let discover: Discover = |machine, settings| {
            let found = exit::defer_exit_handlers(|| offramp_omp_abi::discover(machine, settings));
            if found.is_ok() && machine != Machine::X86_64 && !was_loaded_at_start() {
                exit::close_before_driver_shutdown();
            }
            found
        };
        Runtime::new(settings, discover, observers)
    })
}

static LOADED_AT_START: AtomicBool = AtomicBool::new(false);

/// Whether this library was loaded at the start, and not by `dlopen`.
pub(crate) fn was_loaded_at_start() -> bool {
    LOADED_AT_START.load(Ordering::Relaxed)
}

/// Called by the first library to register, which is when a `dlopen` would still be under way.
fn note_how_this_library_came() {
    // SAFETY: the handle of the program itself, and a name that ends in a NUL. A library that is
    // being opened is not yet in that handle's scope.
    let found = unsafe {
        let program = libc::dlopen(ptr::null(), libc::RTLD_LAZY);
        libc::dlsym(program, c"__tgt_target_nowait_query".as_ptr())
    };
    LOADED_AT_START.store(!found.is_null(), Ordering::Relaxed);
}

/// Makes the default device the one that belongs to this process's rank on its node.
fn bind_to_rank(rank: u32) {
    let Some(device) = (rank as usize).checked_rem(policy::device_count()) else { return };
    if let Some(libomp) = libomp() {
        libomp.make_default_everywhere(device as c_int);
    }
}

export! {
    fn __tgt_register_lib(descriptor: *const BinaryDescriptor) {
        static FIRST: Once = Once::new();
        // SAFETY: the compiler's descriptor, which lives as long as its library.
        let Some(registration) = (unsafe { descriptor.as_ref().map(|it| it.decode()) }) else { return };
        libomp::retry_lookup();
        runtime().require(registration.requirements);
        runtime().register(registration.library);
        tools::on_register();
        FIRST.call_once(|| {
            exit::register_driver_shutdown();
            note_how_this_library_came();
            runtime().settings().local_rank.inspect(|&rank| bind_to_rank(rank));
        });
        // After a `dlopen`, a driver's exit handlers cannot be held back. So the driver starts now,
        // before the library makes objects whose destructors may offload.
        if !was_loaded_at_start() {
            policy::device_count();
        }
        exit::on_register();
    }

    fn __tgt_unregister_lib(descriptor: *const BinaryDescriptor) {
        let was_last = tools::on_unregister();
        if exit::has_begun() {
            if !exit::is_inside() {
                runtime().run_destructors(descriptor as usize);
            }
            if was_last {
                exit::on_last_unregister();
            }
            tools::exiting();
        } else {
            runtime().unregister(descriptor as usize);
        }
    }

    fn __tgt_register_requires(flags: i64) {
        runtime().require(Requirements::from_bits_truncate(flags as u32));
    }

    /// Starts every device now, for programs that want that cost out of their timings.
    fn __tgt_init_all_rtls() {
        for device in (0..policy::device_count()).filter_map(|number| runtime().device(number)) {
            // A failure is reported when the device is used.
            let _ = device.context();
        }
    }

    fn __tgt_rtl_init() {
        runtime();
    }

    /// There is nothing to stop: see the top of this file.
    fn __tgt_rtl_deinit() {}

    fn __tgt_set_info_flag(bits: u32) {
        runtime().set_info(Info::from_bits_truncate(bits));
    }

    fn offramp_version() -> *const c_char {
        concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
    }
}
