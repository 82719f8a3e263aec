//! The device's times for a kernel or a group of data operations that is being traced.

use std::ops::Range;

use offramp_core::stream::{TimeReceiver, TimeRequest, Timing};
use offramp_core::sync::Mutex;

use super::record::{DeviceTime, device_time, now};
use super::trace::Trace;

/// The step that a scope has under way, if that is traced.
#[derive(Default)]
pub(super) struct Step(Mutex<Option<Traced>>);

struct Traced {
    trace: &'static Trace,
    began: DeviceTime,
    /// The device's answer. An allocation gets none, and nor does work that has failed.
    timing: Option<Timing>,
}

impl Step {
    /// Begins a step, which is traced if there is a `trace`.
    pub(super) fn begin(&self, trace: Option<&'static Trace>) {
        *self.0.lock() = trace.map(|trace| Traced { trace, began: now(), timing: None });
    }

    /// Asks for the device's times, if the step is traced.
    pub(super) fn time_request(&'static self) -> Option<TimeRequest> {
        self.0.lock().is_some().then(|| TimeRequest::new(self, 0))
    }

    /// Ends a step whose work has finished. If it is traced, this returns when the work ran.
    ///
    /// Score-P stops at times that are out of order. So work that an error between the clocks has
    /// put outside its step is moved back in, and keeps its length.
    pub(super) fn end(&self) -> Option<(&'static Trace, Range<DeviceTime>)> {
        let Traced { trace, began, timing } = self.0.lock().take()?;
        let ended = now();
        let ran = timing.map_or(began..ended, |it| device_time(it.start)..device_time(it.end));
        let length = (ran.end - ran.start).min(ended - began);
        let start = ran.start.clamp(began, ended - length);
        Some((trace, start..start + length))
    }
}

impl TimeReceiver for Step {
    fn receive(&self, _tag: u64, timing: Timing) {
        if let Some(traced) = &mut *self.0.lock() {
            traced.timing = Some(timing);
        }
    }
}
