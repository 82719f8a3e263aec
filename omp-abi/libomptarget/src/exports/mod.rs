//! Every C entry point of the library. No other module imports from here.

mod amd;
mod clocks;
mod data;
mod devices;
mod exit;
mod interop;
mod kernels;
mod memory;
mod nowait;
mod registration;
mod transfers;
mod unsupported;

use std::ffi::c_int;

const SUCCESS: c_int = 0;
const FAILURE: c_int = -1;
