//! Waits for the program's own HIP work, as `hipFree` does before it frees memory.
//!
//! This module never loads HIP. If the program has not loaded it, there is no such work.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int};
use core::mem::transmute_copy;
use core::sync::atomic::{AtomicU64, Ordering};

use offramp_core::platform::{self, Library};
use offramp_core::{Result, error};

/// The start of HIP's file name. Python packages bring copies whose names continue with a hash.
const LIBRARY: &str = "libamdhip64";
const ERROR_NO_DEVICE: c_int = 100;

/// Waits for HIP's work on one GPU.
pub(crate) struct HipWork {
    /// The GPU's PCI address as HIP prints it, without the function number. HIP numbers GPUs
    /// differently from HSA, so this is how we find ours.
    pci_slot: String,
    /// How many libraries the process had loaded when we last failed to find HIP. We search again
    /// only when that number has changed.
    absent_at: AtomicU64,
    found: spin::Once<Hip>,
}

impl HipWork {
    /// `domain` is the GPU's PCI domain, and `bdf_id` its bus, device and function as HSA packs
    /// them.
    pub(crate) fn new(domain: u32, bdf_id: u32) -> Self {
        let pci_slot =
            format!("{domain:04x}:{:02x}:{:02x}.", bdf_id >> 8 & 0xff, bdf_id >> 3 & 0x1f);
        Self { pci_slot, absent_at: AtomicU64::new(0), found: spin::Once::new() }
    }

    /// Waits for all HIP work on the GPU. The thread's current HIP device stays as it was.
    pub(crate) fn wait(&self) -> Result<()> {
        self.runtime()?.map_or(Ok(()), Hip::synchronize)
    }

    /// Returns HIP's functions, if the program has loaded HIP.
    pub(crate) fn runtime(&self) -> Result<Option<&Hip>> {
        let loads = platform::current().library_loads();
        if loads == self.absent_at.load(Ordering::Relaxed) {
            return Ok(None);
        }
        if let Some(hip) = self.found.get() {
            return Ok(Some(hip));
        }
        // The search may wait for a thread that is loading a library, so it is outside `call_once`.
        let Some(library) = platform::current().loaded_library(LIBRARY) else {
            self.absent_at.store(loads, Ordering::Relaxed);
            return Ok(None);
        };
        let hip = Hip::new(&*library, &self.pci_slot)?;
        Ok(Some(self.found.call_once(|| hip)))
    }
}

/// The program's HIP runtime.
pub(crate) struct Hip {
    get_device: unsafe extern "C" fn(*mut c_int) -> c_int,
    set_device: extern "C" fn(c_int) -> c_int,
    synchronize: extern "C" fn() -> c_int,
    /// HIP's device numbers for our GPU. There is none if the GPU is hidden from HIP, and there are
    /// several if it is partitioned.
    devices: Vec<c_int>,
}

fn check(call: &'static str, status: c_int) -> Result<()> {
    let failure = || error!(Driver, "cannot wait for the program's HIP work");
    if status == 0 { Ok(()) } else { Err(failure().with_call(call, status.into())) }
}

/// Looks up one of HIP's functions.
///
/// # Safety
/// `F` is the function's pointer type, and the library is never unloaded.
unsafe fn find<F>(library: &dyn Library, name: &CStr) -> Result<F> {
    let lacks = || error!(Unsupported, "{LIBRARY} lacks {name:?}; update ROCm");
    let address = library.symbol(name).ok_or_else(lacks)?;
    // SAFETY: the caller promises that `F` is the type of a pointer to this function.
    Ok(unsafe { transmute_copy(&address) })
}

impl Hip {
    fn new(library: &dyn Library, pci_slot: &str) -> Result<Self> {
        let count_devices: unsafe extern "C" fn(*mut c_int) -> c_int;
        let pci_address: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int;
        // SAFETY: these are the types in HIP's header, and the library is never unloaded.
        let mut hip = unsafe {
            count_devices = find(library, c"hipGetDeviceCount")?;
            pci_address = find(library, c"hipDeviceGetPCIBusId")?;
            Self {
                get_device: find(library, c"hipGetDevice")?,
                set_device: find(library, c"hipSetDevice")?,
                synchronize: find(library, c"hipDeviceSynchronize")?,
                devices: Vec::new(),
            }
        };
        let mut count = 0;
        // SAFETY: HIP writes only `count`, which has the right type.
        match unsafe { count_devices(&mut count) } {
            ERROR_NO_DEVICE => return Ok(hip),
            status => check("hipGetDeviceCount", status)?,
        }
        for device in 0..count {
            let mut address = [0u8; 32];
            // SAFETY: the call is told the size of the array.
            let status = unsafe { pci_address(address.as_mut_ptr().cast(), 32, device) };
            check("hipDeviceGetPCIBusId", status)?;
            hip.devices.extend(address.starts_with(pci_slot.as_bytes()).then_some(device));
        }
        Ok(hip)
    }

    fn synchronize(&self) -> Result<()> {
        let set_device = |device| check("hipSetDevice", (self.set_device)(device));
        let synchronize = || check("hipDeviceSynchronize", (self.synchronize)());
        self.devices.iter().try_for_each(|&device| {
            let mut current = 0;
            // SAFETY: HIP writes only `current`, which has the right type.
            check("hipGetDevice", unsafe { (self.get_device)(&mut current) })?;
            if current == device {
                return synchronize();
            }
            set_device(device)?;
            synchronize().and(set_device(current))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;
    use std::process::Command;

    use super::*;

    #[test]
    fn only_this_gpus_work_is_waited_for_once_the_program_has_loaded_hip() {
        let folder = tempfile::tempdir().unwrap();
        let work = HipWork::new(0, 0xc1 << 8 | 3 << 3);
        let file = folder.path().join("libamdhip64.so.6");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hip.c");
        let built = Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&file).status();
        assert!(built.unwrap().success());
        work.wait().unwrap();
        assert!(platform::current().loaded_library(LIBRARY).is_none());

        let file = CString::new(file.to_str().unwrap()).unwrap();
        // SAFETY: the library is the test's own.
        let hip = unsafe { platform::current().open_library(&file) }.unwrap();
        let variable = |name| hip.symbol(name).unwrap().cast::<c_int>();
        // SAFETY: these are the mock's variables, and no other thread uses them.
        unsafe {
            let state =
                || (variable(c"queued").cast::<[c_int; 3]>().read(), variable(c"current").read());
            work.wait().unwrap();
            assert_eq!(state(), ([1, 0, 1], 2));
            variable(c"status").write(719);
            assert_eq!(work.wait().unwrap_err().status(), Some(719));
            assert_eq!(state().1, 2);
        }
    }
}
