//! Asks the dynamic loader about the libraries of the process.

use std::ffi::{CStr, c_void};
use std::mem;

/// The function at `address`, or `None` for null.
///
/// # Safety
/// `F` is the function's pointer type.
pub unsafe fn function_at<F>(address: *mut c_void) -> Option<F> {
    // SAFETY: `F` is a function pointer, for which any address but null is a valid value.
    (!address.is_null()).then(|| unsafe { mem::transmute_copy(&address) })
}

/// Looks a function up by name.
///
/// # Safety
/// `F` is the function's pointer type, and `library` is a handle that `dlsym` takes.
pub unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the name ends in a NUL, and the caller vouches for the handle and the type.
    unsafe { function_at(libc::dlsym(library, name.as_ptr())) }
}

/// The path under which the library that holds `address` was opened.
///
/// # Safety
/// That library stays loaded for `'a`.
pub unsafe fn library_at<'a>(address: *const c_void) -> Option<&'a CStr> {
    // SAFETY: all zeros is a valid `Dl_info`. On success its name is a C string that lasts as long
    // as the library.
    unsafe {
        let mut found = mem::zeroed();
        (libc::dladdr(address, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname))
    }
}
