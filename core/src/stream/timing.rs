//! Measures when a stream's operations ran, without making anything wait for them.
//!
//! A *measurement* covers the operations between [`start_timing`] and [`stop_timing`]. Each of
//! their commands gets a [timed signal](crate::hal::Device::create_timed_signal), which is read
//! when the stream sees the command finish. The result goes to whoever asked for it.
//!
//! [`start_timing`]: super::Stream::start_timing
//! [`stop_timing`]: super::Stream::stop_timing

use alloc::collections::VecDeque;
use core::ops::Range;
use core::time::Duration;

use crate::platform;

/// When some operations ran, on the [platform's clock](crate::platform::Platform::now).
///
/// The times are the device's own, where it has timers. The host's clock gives those of work that
/// the host does itself, such as a large copy that it stages. On a device with no timers, a command
/// counts from its submission until the stream sees that it has finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// When the first of them began.
    pub start: Duration,
    /// When the last of them ended.
    pub end: Duration,
    /// The sum of their times, which leaves out the gaps between them. It is zero if they needed no
    /// work of the device's.
    pub busy: Duration,
}

impl Timing {
    /// The timing of work that ran throughout `time`.
    pub fn new(time: Range<Duration>) -> Self {
        let end = time.end.max(time.start);
        Self { start: time.start, end, busy: end - time.start }
    }

    fn join(self, other: Self) -> Self {
        let busy = self.busy + other.busy;
        Self { start: self.start.min(other.start), end: self.end.max(other.end), busy }
    }
}

/// Is told the results of measurements.
pub trait TimeReceiver: Sync {
    /// Takes the result for the request that had this `tag`. It is called on the thread that sees
    /// the work finish, inside a method of the stream, and so must not use that stream.
    fn receive(&self, tag: u64, timing: Timing);
}

/// Asks for the result of one measurement.
#[derive(Clone, Copy)]
pub struct TimeRequest {
    receiver: &'static dyn TimeReceiver,
    tag: u64,
}

impl TimeRequest {
    /// A request whose result goes to `receiver`, together with `tag`.
    pub fn new(receiver: &'static dyn TimeReceiver, tag: u64) -> Self {
        Self { receiver, tag }
    }

    /// Gives the receiver its result.
    pub fn answer(self, timing: Timing) {
        self.receiver.receive(self.tag, timing);
    }
}

#[derive(Clone, Default)]
struct Measurement {
    /// How many of the oldest unanswered requests are for this measurement.
    requests: usize,
    /// How many of its commands have not been seen to finish.
    unfinished: usize,
    /// `None` until some of its work has finished.
    timing: Option<Timing>,
}

impl Measurement {
    fn add(&mut self, time: Range<Duration>) {
        let new = Timing::new(time);
        self.timing = Some(self.timing.map_or(new, |timing| timing.join(new)));
    }
}

/// The unanswered measurements of one stream. Its commands finish in order, so these do too.
#[derive(Clone, Default)]
pub(super) struct Measurements {
    requests: VecDeque<TimeRequest>,
    /// The oldest comes first.
    measurements: VecDeque<Measurement>,
    /// When the newest measurement was started, unless it has been stopped.
    open_since: Option<Duration>,
}

impl Measurements {
    /// Whether commands that are submitted now are to be timed.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.open_since.is_some()
    }

    /// Starts a measurement, or adds a request to the one that is open.
    pub(super) fn start(&mut self, request: TimeRequest) {
        if !self.is_open() {
            self.measurements.push_back(Measurement::default());
        }
        self.requests.push_back(request);
        self.update_open(|measurement| measurement.requests += 1);
        self.open_since = Some(platform::current().now());
    }

    fn update_open(&mut self, change: impl FnOnce(&mut Measurement)) {
        self.measurements.back_mut().map(change);
    }

    /// Notes that a timed command has been submitted.
    pub(super) fn submitted(&mut self) {
        self.update_open(|measurement| measurement.unfinished += 1);
    }

    /// Notes that the oldest timed command has finished, and when it ran.
    pub(super) fn finished(&mut self, time: Range<Duration>) {
        if let Some(oldest) = self.measurements.iter_mut().find(|it| it.unfinished > 0) {
            oldest.unfinished -= 1;
            oldest.add(time);
        }
        self.answer_finished();
    }

    /// Runs `work`, which has finished when it returns, and adds its time to any open measurement.
    pub(super) fn time_on_host<T>(&mut self, work: impl FnOnce() -> T) -> T {
        if !self.is_open() {
            return work();
        }
        let start = platform::current().now();
        let result = work();
        self.update_open(|measurement| measurement.add(start..platform::current().now()));
        result
    }

    /// Stops the open measurement, all of whose work the host has done by now.
    pub(super) fn stop_finished(&mut self) {
        if let Some(start) = self.open_since {
            self.update_open(|measurement| measurement.add(start..platform::current().now()));
        }
        self.stop();
    }

    /// Stops the open measurement, if there is one.
    pub(super) fn stop(&mut self) {
        let Some(start) = self.open_since.take() else { return };
        self.update_open(|measurement| {
            if measurement.unfinished == 0 && measurement.timing.is_none() {
                measurement.add(start..start);
            }
        });
        self.answer_finished();
    }

    fn answer_finished(&mut self) {
        while self.measurements.len() > usize::from(self.is_open())
            && let Some(finished) = self.measurements.pop_front_if(|it| it.unfinished == 0)
        {
            let timing = finished.timing.unwrap_or_default();
            self.requests.drain(..finished.requests).for_each(|request| request.answer(timing));
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;
    use crate::sync::Mutex;

    impl TimeReceiver for Mutex<Vec<(u64, Timing)>> {
        fn receive(&self, tag: u64, timing: Timing) {
            self.lock().push((tag, timing));
        }
    }

    #[test]
    fn each_request_gets_the_times_of_its_own_commands_once_all_have_finished() {
        static ANSWERS: Mutex<Vec<(u64, Timing)>> = Mutex::new(Vec::new());
        let seconds = Duration::from_secs;
        let mut measurements = Measurements::default();
        measurements.start(TimeRequest::new(&ANSWERS, 1));
        measurements.start(TimeRequest::new(&ANSWERS, 2));
        measurements.submitted();
        measurements.finished(seconds(1)..seconds(2));
        measurements.submitted();
        measurements.stop();
        measurements.start(TimeRequest::new(&ANSWERS, 3));
        measurements.submitted();
        assert!(ANSWERS.lock().is_empty());

        measurements.finished(seconds(4)..seconds(6));
        measurements.finished(seconds(7)..seconds(8));
        let first = Timing { start: seconds(1), end: seconds(6), busy: seconds(3) };
        assert_eq!(*ANSWERS.lock(), [(1, first), (2, first)]);
        measurements.stop();
        assert_eq!(ANSWERS.lock()[2..], [(3, Timing::new(seconds(7)..seconds(8)))]);
    }
}
