//! A stand-in for `libhsa-runtime64.so.1`: two simulated AMD GPUs that run real amdgcn code.
//!
//! `api` holds the exported calls. They act on one `state::State` behind one lock, which the
//! packet processors (`gpu`), the copy engines (`copy`) and the handler thread (`events`) share.
//! Kernels run in `isa`, outside that lock.

/// Reports a misuse of HSA and aborts.
macro_rules! violation {
    ($($message:tt)*) => { $crate::report::abort(format_args!($($message)*)) };
}

mod api;
mod code;
mod config;
mod copy;
mod counts;
mod events;
mod gpu;
mod isa;
mod memory;
mod pages;
mod random;
mod report;
mod signal;
mod state;
mod status;
mod topology;
