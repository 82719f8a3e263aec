//! Every C entry point of the plugin. No other module imports from here.

mod devices;
mod events;
mod images;
mod interop;
mod launch;
mod memory;

use std::ffi::c_int;

use offramp_core::Result;
use offramp_omp::Device;

use crate::state::{Plugin, log_error, plugin};

const SUCCESS: c_int = 0;
const FAILURE: c_int = -1;

/// Runs `work` on the device with this id. A failure is printed here, because LLVM can only be told
/// that there was one.
#[inline]
fn on_device<T>(
    id: c_int,
    work: impl FnOnce(&'static Plugin, &'static Device) -> Result<T>,
) -> Option<T> {
    let plugin = plugin()?;
    let result = plugin.device(id).and_then(|device| work(plugin, device));
    result.inspect_err(|error| log_error(&format_args!("device {id}: {error}"))).ok()
}

/// Like [`on_device`], for the entry points that return a status.
#[inline]
fn status(id: c_int, work: impl FnOnce(&'static Plugin, &'static Device) -> Result<()>) -> c_int {
    on_device(id, work).map_or(FAILURE, |()| SUCCESS)
}
