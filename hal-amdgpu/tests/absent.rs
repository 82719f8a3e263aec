//! Machines with no AMD GPU.

#[path = "support/child.rs"]
mod child;

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use offramp_core::platform::{self, Library, Platform};
use offramp_core::{ErrorKind, Result, Settings};
use offramp_hal_amdgpu::Amdgpu;

#[test]
fn the_real_library_without_a_driver_silently_has_no_devices() {
    if std::path::Path::new("/dev/kfd").exists() {
        return eprintln!("skipped: this machine has the amdgpu driver");
    }
    if !child::is_child() {
        return assert_eq!(String::from_utf8_lossy(&child::rerun("", |_| {}).stderr), "");
    }
    for _ in 0..2 {
        let error = Amdgpu::discover(&Settings::default()).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert_eq!(error.call(), Some("hsa_init"), "is libhsa-runtime-dev installed? {error}");
    }
}

#[test]
fn no_library_is_no_devices() {
    struct Bare;
    // SAFETY: it keeps the default of every method that the contract names.
    unsafe impl Platform for Bare {}
    platform::install(&Bare).unwrap();
    let error = Amdgpu::discover(&Settings::default()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("libhsa-runtime64.so.1"), "{error}");
}

#[test]
fn a_library_that_is_too_old_is_not_taken_for_an_absent_one() {
    struct Old;
    // SAFETY: the test only loads the table of functions, and calls none of them.
    unsafe impl Library for Old {
        fn symbol(&self, _: &CStr) -> Option<NonNull<c_void>> {
            None
        }
    }
    // SAFETY: the only library that it opens stands in for the driver.
    unsafe impl Platform for Old {
        unsafe fn open_library(&self, _: &CStr) -> Result<Box<dyn Library>> {
            Ok(Box::new(Self))
        }
    }
    if !child::is_child() {
        return drop(child::rerun("", |_| {}));
    }
    platform::install(&Old).unwrap();
    let error = Amdgpu::discover(&Settings::default()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("install ROCm 5.2"), "{error}");
}
