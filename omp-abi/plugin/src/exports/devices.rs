//! Starting the plugin, and counting and describing its devices.

use std::ffi::{CString, c_char, c_int};
use std::sync::atomic::Ordering;

use offramp_core::error;
use offramp_core::settings::Info;
use offramp_omp::Requirements;
use offramp_omp_abi::{describe, export};

use super::{SUCCESS, on_device, status};
use crate::state::plugin;

export! {
    /// Having no device is not a failure.
    fn __tgt_rtl_init_plugin() -> c_int {
        plugin();
        SUCCESS
    }

    /// Does nothing, because the plugin is never torn down.
    fn __tgt_rtl_deinit_plugin | __tgt_rtl_deinit_device() -> c_int {
        SUCCESS
    }

    fn __tgt_rtl_number_of_devices() -> c_int {
        plugin().map_or(0, |plugin| plugin.runtime.device_count() as c_int)
    }

    /// LLVM 18 calls this before it starts a device, and earlier releases never do.
    fn __tgt_rtl_set_device_offset(first_number: u32) -> c_int {
        plugin().map(|plugin| plugin.first_number.set(first_number as usize));
        SUCCESS
    }

    fn __tgt_rtl_init_requires(flags: i64) -> i64 {
        let requirements = Requirements::from_bits_truncate(flags as u32);
        plugin().inspect(|plugin| plugin.require(requirements));
        SUCCESS.into()
    }

    /// This only checks the id. LLVM 18 calls it for every device, even unused ones, so a device
    /// starts when it is first used instead.
    fn __tgt_rtl_init_device(id: c_int) -> c_int {
        status(id, |_, _| Ok(()))
    }

    fn __tgt_rtl_use_auto_zero_copy(id: c_int) -> c_int {
        on_device(id, |_, device| Ok(device.info().prefers_zero_copy.into())).unwrap_or(0)
    }

    fn __tgt_rtl_set_info_flag(bits: u32) {
        let is_wanted = Info::from_bits_truncate(bits).contains(Info::LAUNCHES);
        plugin().inspect(|plugin| plugin.shows_launches.store(is_wanted, Ordering::Relaxed));
    }

    fn __tgt_rtl_print_device_info(id: c_int) {
        if let Some(Ok(text)) = on_device(id, |_, device| Ok(CString::new(describe(device)))) {
            // SAFETY: the format takes one string, which ends in a NUL.
            unsafe { libc::printf(c"%s".as_ptr(), text.as_ptr()) };
        }
    }

    fn __tgt_rtl_initialize_record_replay(id: c_int) -> c_int {
        status(id, |_, _| {
            Err(error!(Unsupported, "offramp does not record or replay kernels; use LLVM's plugin"))
        })
    }

    /// LLVM's plugins have no such symbol, so it also shows that a plugin is offramp's.
    fn offramp_plugin_version() -> *const c_char {
        concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
    }
}
