//! offramp as `libomptarget.so`.
//!
//! Each export turns its C arguments into one call of `offramp-omp`. A panic cannot unwind out of
//! an `extern "C"` function: it ends the process with its message.

#[macro_use(export)]
extern crate offramp_omp_abi;

mod caller;
mod constructs;
mod data;
mod devices;
mod exit;
mod interop;
mod kernels;
mod memory;
mod nowait;
mod ompt;
mod policy;
mod process;
mod profile;
mod tools;
mod transfers;
mod unsupported;
