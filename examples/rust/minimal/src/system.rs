//! A platform of one thread, over a few functions of the C library.

extern crate alloc;

use alloc::boxed::Box;
use core::ffi::{CStr, c_int, c_void};
use core::fmt::{self, Write};
use core::ptr::NonNull;
use core::time::Duration;

use offramp_core::platform::{Level, Library, Platform};
use offramp_core::{Result, error};

#[link(name = "c")]
unsafe extern "C" {}

pub(crate) struct System;

// SAFETY: libraries come from the dynamic loader, and the other methods that the contract names
// keep their defaults.
unsafe impl Platform for System {
    fn now(&self) -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the pointer is to a local of the right type.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    fn sleep(&self, time: Duration) {
        // SAFETY: `usleep` takes any number.
        unsafe { libc::usleep(time.as_micros().try_into().unwrap_or(u32::MAX)) };
    }

    unsafe fn open_library(&self, name: &CStr) -> Result<Box<dyn Library>> {
        // SAFETY: `name` ends in a NUL, and the caller vouches for the library's constructors.
        match NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) }) {
            Some(handle) => Ok(Box::new(Loaded(handle))),
            None => Err(error!(Unavailable, "cannot load {name:?}")),
        }
    }

    fn log(&self, level: Level, message: fmt::Arguments<'_>) {
        print_line(libc::STDERR_FILENO, format_args!("{level:?}: {message}"));
    }
}

struct Loaded(NonNull<c_void>);

// SAFETY: the dynamic loader's handles may be used from any thread.
unsafe impl Send for Loaded {}
// SAFETY: `dlsym` may be called on one handle from several threads at once.
unsafe impl Sync for Loaded {}

// SAFETY: the addresses are the dynamic loader's, and the library is never closed.
unsafe impl Library for Loaded {
    fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is never closed and `name` ends in a NUL.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }
}

/// Writes to a file descriptor without allocating, so that it can report a full arena.
pub(crate) fn print_line(descriptor: c_int, line: fmt::Arguments<'_>) {
    _ = writeln!(Descriptor(descriptor), "{line}");
}

struct Descriptor(c_int);

impl Write for Descriptor {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            // SAFETY: the call is told how many bytes there are.
            let written = unsafe { libc::write(self.0, rest.as_ptr().cast(), rest.len()) };
            rest = &rest[usize::try_from(written).map_err(|_| fmt::Error)?..];
        }
        Ok(())
    }
}
