//! Has the GPU write down when commands run, and reads those times.
//!
//! The GPU puts them in a command's completion signal, once its queue or the copy engines have been
//! told to. Nothing is added to the queue.

use core::ops::Range;
use core::time::Duration;

use hsa_sys::{CopyTime, DispatchTime, SystemInfo};
use offramp_core::{Result, platform};

use crate::hsa::query;
use crate::tracker::Tracker;

/// The kinds of command that have times. HSA has a call for each.
#[derive(Clone, Copy)]
pub(crate) enum TimedWork {
    Launch,
    Copy,
}

/// Has the GPU time the packets that are added to `queue` from now on.
///
/// # Safety
/// `queue` is a live HSA queue.
pub(crate) unsafe fn enable_for_queue(tracker: &Tracker, queue: *mut hsa_sys::Queue) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { call!(tracker.hsa, hsa_amd_profiling_set_profiler_enabled(queue, 1)) }
}

/// Has every GPU time the copies that are submitted from now on.
pub(crate) fn enable_for_copies(tracker: &Tracker) -> Result<()> {
    // SAFETY: the call takes no pointer.
    unsafe { call!(tracker.hsa, hsa_amd_profiling_async_copy_enable(true)) }
}

/// When the command of a completed signal ran, on the platform's clock. It is `None` if the times
/// are from before `submitted`, which means that the GPU did not write them.
pub(crate) fn read(
    tracker: &Tracker,
    signal: hsa_sys::Signal,
    (work, submitted): (TimedWork, Duration),
) -> Option<Range<Duration>> {
    /// The runtime's conversion between the GPU's clock and its own is good to much less than this.
    const TOLERANCE: Duration = Duration::from_micros(100);
    let Tracker { hsa, gpu, ticks_per_second, .. } = *tracker;
    // SAFETY: the tracker keeps the signal alive, and each call writes only its result.
    let (start, end) = unsafe {
        match work {
            TimedWork::Launch => {
                let mut time = DispatchTime::default();
                call!(hsa, hsa_amd_profiling_get_dispatch_time(gpu.agent, signal, &mut time))
                    .ok()?;
                (time.start, time.end)
            }
            TimedWork::Copy => {
                let mut time = CopyTime::default();
                call!(hsa, hsa_amd_profiling_get_async_copy_time(signal, &mut time)).ok()?;
                (time.start, time.end)
            }
        }
    };
    // SAFETY: `query` supplies a buffer that is large enough for the attribute.
    let ask = |buffer| unsafe { call!(hsa, hsa_system_get_info(SystemInfo::TIMESTAMP, buffer)) };
    let ticks_now: u64 = query(ask).ok()?;
    let now = platform::current().now();
    let duration = |ticks: u64| {
        let nanoseconds = u128::from(ticks) * 1_000_000_000 / u128::from(ticks_per_second.max(1));
        Duration::from_nanos(nanoseconds as u64)
    };
    let length = duration(end.checked_sub(start)?);
    let start = now.checked_sub(duration(ticks_now.saturating_sub(end)) + length)?;
    (start + TOLERANCE >= submitted).then_some(start..start + length)
}
