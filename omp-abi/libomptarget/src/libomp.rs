//! Dependences and deferred work, in a program that may have no libomp.

use std::ffi::c_int;

use offramp_omp_abi::libomp::Job;
pub(crate) use offramp_omp_abi::libomp::{Dependence, function, libomp};

/// Waits for the tasks that a list of dependences names.
///
/// # Safety
/// `list` has `count` dependences.
pub(crate) unsafe fn wait_for(count: c_int, list: *mut Dependence) {
    if let Some(libomp) = libomp().filter(|_| count > 0) {
        // SAFETY: the caller's promise.
        unsafe { libomp.wait_for(count, list) };
    }
}

/// Runs `job` as a deferred target task, with the dependences of `count` depend objects.
///
/// # Safety
/// `objects` has that many, and `job` may run on another thread.
pub(crate) unsafe fn defer(count: c_int, objects: *const *const Dependence, job: Job) {
    match libomp() {
        // SAFETY: the caller's promise.
        Some(libomp) => unsafe { libomp.defer(count, objects, job) },
        None => job(),
    }
}
