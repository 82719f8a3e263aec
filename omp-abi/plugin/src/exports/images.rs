//! Checking and loading images, and looking up their kernels and variables.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::Once;

use offramp_core::Result;
use offramp_core::hal::Address;
use offramp_core::image::Image;
use offramp_omp_abi::{DeviceImage, export};

use super::{FAILURE, SUCCESS, on_device};
use crate::images::LoadedImage;
use crate::state::{Plugin, log_error, plugin};

/// Writes the address that `find` gives for `name` to `found`, and returns a status.
///
/// # Safety
/// `name` ends in a NUL.
unsafe fn look_up(
    name: *const c_char,
    found: &mut Address,
    find: impl FnOnce(&str) -> Result<Address>,
) -> c_int {
    // SAFETY: the caller's promise.
    let address = find(&unsafe { CStr::from_ptr(name) }.to_string_lossy());
    // Write zero after a failure. LLVM goes on regardless, and would otherwise use the host's
    // address on the device.
    *found = address.inspect_err(|error| log_error(error)).unwrap_or(0);
    if *found == 0 { FAILURE } else { SUCCESS }
}

export! {
    /// Whether any of the plugin's devices can run the image. The second form also gets the image's
    /// architecture, which is read from the image instead.
    fn __tgt_rtl_is_valid_binary | __tgt_rtl_is_valid_binary_info(image: &DeviceImage) -> c_int {
        static REPORTED: Once = Once::new();
        let Some(plugin) = plugin() else { return 0 };
        // SAFETY: LLVM passes on the compiler's image, whose library is loaded.
        let image = Image::parse(unsafe { image.bytes() });
        let Ok(image) = image.inspect_err(|error| REPORTED.call_once(|| log_error(error))) else { return 0 };
        plugin.runtime.known_devices().any(|device| device.info().target.runs(image.target())).into()
    }

    fn __tgt_rtl_supports_empty_images() -> c_int {
        0
    }

    /// LLVM 18 expects this to fill `handle` and return a status. Earlier releases pass no
    /// `handle`, and expect a table of entries or null.
    fn __tgt_rtl_load_binary(id: c_int, image: &DeviceImage, handle: *mut &LoadedImage) -> isize {
        let is_llvm_18 = plugin().is_some_and(Plugin::is_llvm_18);
        let result = on_device(id, |plugin, device| {
            // SAFETY: LLVM passes on the compiler's image. `handle` is written only for LLVM 18,
            // which passes a valid one.
            unsafe {
                let loaded = LoadedImage::new(plugin, device, image)?;
                if !is_llvm_18 {
                    return Ok(ptr::from_ref(loaded.table()?) as isize);
                }
                handle.write(loaded);
            }
            Ok(SUCCESS as isize)
        });
        result.unwrap_or(if is_llvm_18 { FAILURE as isize } else { 0 })
    }

    fn __tgt_rtl_get_global(loaded: &LoadedImage, size: usize, name: *const c_char, found: &mut Address) -> c_int {
        // SAFETY: LLVM passes the name of an entry, which is a C string.
        unsafe { look_up(name, found, |name| loaded.variable(name, size)) }
    }

    fn __tgt_rtl_get_function(loaded: &LoadedImage, name: *const c_char, found: &mut Address) -> c_int {
        // SAFETY: LLVM passes the name of an entry, which is a C string.
        unsafe { look_up(name, found, |name| loaded.kernel(name)) }
    }

    fn __tgt_rtl_register_lib | __tgt_rtl_unregister_lib() -> c_int {
        SUCCESS
    }
}
