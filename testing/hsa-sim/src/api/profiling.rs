//! The times of kernels and copies.

use std::ffi::c_int;

use super::queue::find;
use super::{Out, enter, required};
use crate::signal::Origin;
use crate::status::{Error, Status, require};
use crate::topology::Agent;

versioned!(
    hsa_amd_profiling_set_profiler_enabled,
    hsa_amd_profiling_async_copy_enable,
    hsa_amd_profiling_get_dispatch_time,
    hsa_amd_profiling_get_async_copy_time,
);

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_profiling_set_profiler_enabled(queue: usize, enable: c_int) -> Status {
    let mut state = enter()?;
    require(queue != 0, Error::INVALID_ARGUMENT)?;
    find(&mut state, queue).is_profiled = enable != 0;
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_profiling_async_copy_enable(enable: bool) -> Status {
    enter()?.engines.iter_mut().for_each(|engines| engines.are_profiled = enable);
    Ok(())
}

/// ROCr would give stale times for whatever this calls a violation.
fn read_times(handle: u64, of_copy: bool, times: Out<'_, [u64; 2]>) -> Status {
    let mut state = enter()?;
    let times = required(times)?;
    let signal = state.signals.get(handle);
    if signal.value != 0 || (signal.origin == Origin::Copy) != of_copy {
        violation!("signal {handle:#x} was asked for the times of work that has not completed it");
    }
    let unprofiled = || violation!("the work of signal {handle:#x} was not profiled");
    times.write(signal.times.unwrap_or_else(unprofiled));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_profiling_get_dispatch_time(
    agent: u64,
    signal: u64,
    times: Out<'_, [u64; 2]>,
) -> Status {
    Agent::from_handle(agent)?.gpu().ok_or(Error::INVALID_AGENT)?;
    read_times(signal, false, times)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_profiling_get_async_copy_time(
    signal: u64,
    times: Out<'_, [u64; 2]>,
) -> Status {
    read_times(signal, true, times)
}
