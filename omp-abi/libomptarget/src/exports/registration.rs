//! Registering a program's libraries, and the other calls that set the runtime up.

use std::ffi::{c_char, c_void};

use offramp_core::settings::Info;
use offramp_omp::{Requirements, add_rpc_callback};
use offramp_omp_abi::{BinaryDescriptor, libomp};
use offramp_omp_process::Caller;

use crate::ompt::{Client, connect_plugin};
use crate::state::PROCESS;
use crate::{nowait, other_copies};

export! {
    fn __tgt_register_lib(descriptor: *const BinaryDescriptor) {
        // SAFETY: the descriptor is null or the compiler's, and lives as long as its library.
        let Some(registration) = (unsafe { descriptor.as_ref().map(|it| it.decode()) }) else { return };
        libomp::retry_lookup();
        PROCESS.on_register(registration.library, registration.requirements);
        other_copies::note_use();
    }

    fn __tgt_unregister_lib(descriptor: *const BinaryDescriptor) {
        nowait::forget_functions();
        PROCESS.on_unregister(descriptor as usize);
    }

    fn __tgt_register_requires(flags: i64) {
        PROCESS.runtime().require(Requirements::from_bits_truncate(flags as u32));
    }

    /// Starts every device now, for programs that want that cost out of their timings.
    fn __tgt_init_all_rtls() {
        let _call = PROCESS.enter(Caller::Program);
        for device in (0..PROCESS.device_count()).filter_map(|it| PROCESS.runtime().device(it)) {
            // A failure is reported when the device is used.
            let _ = device.context();
        }
    }

    fn __tgt_rtl_init() {
        PROCESS.runtime();
    }

    /// Does nothing, because the runtime is never torn down.
    fn __tgt_rtl_deinit() {}

    fn __tgt_set_info_flag(bits: u32) {
        PROCESS.runtime().set_info(Info::from_bits_truncate(bits));
    }

    fn __tgt_register_rpc_callback(callback: Option<unsafe extern "C" fn(*mut c_void, u32) -> u32>) {
        // SAFETY: the program passes a callback for LLVM 23's server, and keeps it loaded.
        if let Some(callback) = callback { unsafe { add_rpc_callback(callback) } }
    }

    /// LLVM's plugins call this to connect to an OMPT tool.
    fn ompt_libomptarget_connect(plugin: *mut Client) {
        // SAFETY: a plugin passes null or its own description, as it would to libomp.
        unsafe { connect_plugin(plugin) }
    }

    fn offramp_version() -> *const c_char {
        concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
    }
}
