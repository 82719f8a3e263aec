//! Divides the time since the program began among what it was doing.

use std::time::Duration;

use offramp_core::stream::Timing;

/// Each moment up to `counted` is in exactly one of the sums.
#[derive(Clone, Default)]
pub(super) struct WallTime {
    pub(super) began: Duration,
    counted: Duration,
    /// How many constructs have begun and not ended.
    open: usize,
    has_offloaded: bool,
    /// A driver or a device was starting, and no construct was under way.
    pub(super) start_up: Duration,
    pub(super) in_constructs: Duration,
    pub(super) before_first: Duration,
    pub(super) between: Duration,
    pub(super) after_last: Duration,
}

impl WallTime {
    pub(super) fn new(began: Duration) -> Self {
        Self { began, counted: began, ..Self::default() }
    }

    /// The time from what has been counted until `time`, which the caller adds to one of the sums.
    fn advance(&mut self, time: Duration) -> Duration {
        let passed = time.saturating_sub(self.counted);
        self.counted += passed;
        passed
    }

    fn idle_until(&mut self, time: Duration) {
        let passed = self.advance(time);
        *if self.has_offloaded { &mut self.between } else { &mut self.before_first } += passed;
    }

    /// Notes the beginning of a construct. If it is chained, the device has had work since the last
    /// one ended.
    pub(super) fn begin(&mut self, time: Duration, is_chained: bool) {
        if self.open == 0 && !is_chained {
            self.idle_until(time);
        }
        self.open += 1;
        self.has_offloaded = true;
    }

    pub(super) fn end(&mut self, time: Duration) {
        self.open = self.open.saturating_sub(1);
        let passed = self.advance(time);
        self.in_constructs += passed;
    }

    pub(super) fn started(&mut self, timing: Timing) {
        if self.open == 0 {
            self.idle_until(timing.start);
            let passed = self.advance(timing.end);
            self.start_up += passed;
        }
    }

    /// Counts the rest of the time until `now`, and returns the whole.
    pub(super) fn close(&mut self, now: Duration) -> Duration {
        let passed = self.advance(now);
        *if self.open > 0 { &mut self.in_constructs } else { &mut self.after_last } += passed;
        self.counted - self.began
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_moment_counts_once() {
        let at = Duration::from_secs;
        let mut time = WallTime::new(at(100));
        // Two threads wait for the same start.
        time.started(Timing::new(at(101)..at(104)));
        time.started(Timing::new(at(102)..at(105)));
        time.begin(at(107), false);
        time.begin(at(108), false);
        time.end(at(110));
        time.end(at(111));
        time.begin(at(112), true);
        time.end(at(113));
        time.begin(at(118), false);
        time.end(at(119));
        assert_eq!(time.close(at(121)), at(21));
        let WallTime { start_up, in_constructs, before_first, between, after_last, .. } = time;
        assert_eq!(
            [start_up, in_constructs, before_first, between, after_last],
            [4, 7, 3, 5, 2].map(at)
        );
    }
}
