//! The callbacks for a device's start and end, and for the images that it loads.

use std::ffi::{CString, c_int};
use std::{mem, ptr};

use offramp_core::hal::DeviceInfo;
use offramp_core::sync::Mutex;

use super::entry_points::lookup;
use super::tool::Tool;
use super::trace::Trace;

/// `ompt_addr_none`.
const NO_ADDRESS: usize = !0;

/// The devices that the tool has been told of, and not yet of their end.
static DEVICES: Mutex<Vec<&Trace>> = Mutex::new(Vec::new());
/// Likewise the loaded images, each as its device and its id.
static MODULES: Mutex<Vec<(c_int, u64)>> = Mutex::new(Vec::new());

pub(super) fn initialize(tool: &Tool, device: c_int, info: &DeviceInfo) {
    let trace = Trace::add(device, info.compute_units);
    DEVICES.lock().push(trace);
    if let Some(initialize) = tool.device_initialize() {
        // The string is never freed, because tools keep the pointer.
        let kind = CString::new(info.target.processor.as_bytes()).unwrap_or_default().into_raw();
        initialize(device, kind, ptr::from_ref(trace).cast(), lookup, ptr::null());
    }
}

pub(super) fn load(tool: &Tool, device: c_int, module: u64, image: &[u8]) {
    MODULES.lock().push((device, module));
    if let Some(load) = tool.device_load() {
        load(device, ptr::null(), -1, NO_ADDRESS, image.len(), image.as_ptr(), NO_ADDRESS, module);
    }
}

pub(super) fn unload(tool: &Tool, device: c_int, module: u64) {
    MODULES.lock().retain(|&it| it != (device, module));
    tool.device_unload().inspect(|unload| unload(device, module));
}

/// Gives the tool its last records, and tells it that every image is unloaded and every device
/// finalized. Nothing is reported to it after this.
pub(crate) fn finalize_devices() {
    let Some(tool) = Tool::get() else { return };
    Tool::end();
    let modules = mem::take(&mut *MODULES.lock());
    let devices = mem::take(&mut *DEVICES.lock());
    devices.iter().for_each(|trace| trace.stop());
    modules.into_iter().rev().for_each(|(device, module)| unload(tool, device, module));
    if let Some(finalize) = tool.device_finalize() {
        devices.into_iter().for_each(|trace| finalize(trace.device));
    }
}
