//! The part of the HSA runtime's C interface that offramp uses, for ROCr 5.2 and later.
//!
//! Nothing is linked: [`Api::load`] fills a table of functions from any symbol lookup.
//! Enumerations are integer newtypes, so a value from a newer runtime is never undefined behaviour.
#![no_std]

#[cfg(test)]
extern crate std;

#[macro_use]
mod declare;

mod api;
#[cfg(test)]
mod headers;
mod structs;
mod values;

pub use api::*;
pub use structs::*;
pub use values::*;

/// The name under which every ROCr release installs the library.
pub const SONAME: &core::ffi::CStr = c"libhsa-runtime64.so.1";
