//! The process's one runtime, from the first library's registration to the exit.
//!
//! The runtime is never torn down. Static destructors and other threads may offload until the very
//! end, and the operating system frees everything faster.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};

use offramp_core::settings::Info;
use offramp_core::{Error, Settings, platform};
use offramp_omp::{Requirements, Runtime};
use offramp_omp_abi::{BinaryDescriptor, discover};

use crate::libomp::libomp;
use crate::{nowait, policy, tools};

pub(crate) struct Process {
    pub(crate) runtime: Runtime,
    /// With a malformed setting there are no devices, and this is why.
    pub(crate) bad_setting: Option<Error>,
}

pub(crate) fn process() -> &'static Process {
    static PROCESS: OnceLock<Process> = OnceLock::new();
    PROCESS.get_or_init(|| {
        // The platform notes the process's CPUs now, before libomp binds this thread to one.
        platform::current();
        let settings = Settings::from_env();
        let bad_setting = settings.as_ref().err().cloned();
        let settings = settings.unwrap_or_default();
        let observers = tools::observers(&settings);
        Process { runtime: Runtime::new(settings, discover, observers), bad_setting }
    })
}

pub(crate) fn runtime() -> &'static Runtime {
    &process().runtime
}

/// Makes the default device the one that belongs to this process's rank on its node.
fn bind_to_rank(rank: u32) {
    let Some(device) = (rank as usize).checked_rem(policy::device_count()) else { return };
    if let Some(libomp) = libomp() {
        libomp.make_default_everywhere(device as c_int);
    }
}

static EXITING: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn __cxa_atexit(
        handler: extern "C" fn(*mut c_void),
        argument: *mut c_void,
        owner: *const c_void,
    ) -> c_int;
    fn __cxa_finalize(owner: *const c_void);
}

/// Arranges for `EXITING` to be set before any library that is registered now is unregistered.
/// Exit handlers run last to first, so ours has to be moved behind each new library's.
#[inline]
pub(crate) fn watch_for_exit() {
    static MOVING: AtomicBool = AtomicBool::new(false);
    extern "C" fn note_exit(_: *mut c_void) {
        if !MOVING.load(Ordering::SeqCst) {
            EXITING.store(true, Ordering::SeqCst);
            tools::exiting();
        }
    }
    if WATCHING.load(Ordering::Relaxed) || MOVING.swap(true, Ordering::SeqCst) {
        return;
    }
    WATCHING.store(true, Ordering::Relaxed);
    let owner: *const c_void = MOVING.as_ptr().cast();
    // SAFETY: the owner is ours alone, so finalizing it only takes the earlier handler off the list.
    unsafe {
        __cxa_finalize(owner);
        MOVING.store(false, Ordering::SeqCst);
        __cxa_atexit(note_exit, ptr::null_mut(), owner);
    }
}

static WATCHING: AtomicBool = AtomicBool::new(false);

export! {
    fn __tgt_register_lib(descriptor: *const BinaryDescriptor) {
        static FIRST: Once = Once::new();
        // SAFETY: the compiler's descriptor, which lives as long as its library.
        let Some(registration) = (unsafe { descriptor.as_ref().map(|it| it.decode()) }) else { return };
        runtime().require(registration.requirements);
        runtime().register(registration.library);
        tools::library_came();
        WATCHING.store(false, Ordering::Relaxed);
        FIRST.call_once(|| {
            nowait::check_libomp_sees_us();
            runtime().settings().local_rank.inspect(|&rank| bind_to_rank(rank));
        });
    }

    fn __tgt_unregister_lib(descriptor: *const BinaryDescriptor) {
        tools::library_went();
        if EXITING.load(Ordering::SeqCst) {
            runtime().finish(descriptor as usize);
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
        process();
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
