//! A strict stand-in for `libcuda.so.1`: simulated GPUs behind the CUDA driver API.
//!
//! `api` holds the exported functions. They check their arguments and queue `work` on a `stream`,
//! whose thread runs it later. `ptx` decodes kernels and `machine` runs them.
//!
//! No state has a destructor, so calls from exit handlers find everything in place.

mod api;
mod context;
mod counts;
mod heap;
mod image;
mod machine;
mod memory;
mod pages;
mod ptx;
mod settings;
mod status;
mod stream;
mod transfer;
mod work;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`. A panic ends the process, so poisoning carries no news.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
