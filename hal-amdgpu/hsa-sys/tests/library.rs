//! The bindings against the real library.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use hsa_sys::{Api, MissingSymbol, SONAME, Status};

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

fn lookup(name: &CStr) -> Option<NonNull<c_void>> {
    const RTLD_NOW: c_int = 2;
    // SAFETY: both names are C strings.
    unsafe {
        let library = dlopen(SONAME.as_ptr(), RTLD_NOW);
        assert!(!library.is_null(), "the HSA runtime is missing; install libhsa-runtime-dev");
        NonNull::new(dlsym(library, name.as_ptr()))
    }
}

#[test]
fn every_function_resolves() {
    let mut text = ptr::null();
    // SAFETY: the library is an HSA runtime and stays loaded; the call needs no `hsa_init`.
    let text = unsafe {
        let api = Api::load(lookup).unwrap();
        assert_eq!((api.hsa_status_string)(Status::ERROR_EXCEPTION, &mut text), Status::SUCCESS);
        CStr::from_ptr(text).to_string_lossy()
    };
    assert!(text.starts_with("HSA_STATUS_ERROR_EXCEPTION"), "{text}");
}

#[test]
fn a_missing_function_is_named() {
    // SAFETY: as above.
    let loaded = unsafe { Api::load(|name| lookup(name).filter(|_| name != c"hsa_queue_create")) };
    assert_eq!(loaded.unwrap_err(), MissingSymbol("hsa_queue_create"));
}
