//! Keeps the time that checking takes in proportion to the run.
//!
//! A construct's first runs are always checked, and so are ever rarer later ones. Anything more is
//! optional, and is done while it fits an allowance that grows with the time since the start.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How often each construct is checked at any cost.
const FIRST_RUNS: u64 = 4;
/// What the allowances start with. A short program is checked in full within these times.
pub(super) const FOR_REPEATS: Duration = Duration::from_millis(500);
pub(super) const FOR_COMPARISONS: Duration = Duration::from_millis(250);
/// An allowance grows by the run's time divided by this.
const GROWTH_DIVISOR: u32 = 6;

/// The time for one kind of optional work.
pub(super) struct Allowance {
    /// `None` if there is no limit.
    start: Option<Instant>,
    initial: Duration,
    spent_nanoseconds: AtomicU64,
}

impl Allowance {
    pub(super) fn new(initial: Duration, is_limited: bool) -> Self {
        Self { start: is_limited.then(Instant::now), initial, spent_nanoseconds: AtomicU64::new(0) }
    }

    pub(super) fn has_time(&self) -> bool {
        let spent = Duration::from_nanos(self.spent_nanoseconds.load(Relaxed));
        self.start.is_none_or(|start| spent < self.initial + start.elapsed() / GROWTH_DIVISOR)
    }

    pub(super) fn spend(&self, time: Duration) {
        self.spent_nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
    }
}

/// Whether a construct's run with this number, from 1, is checked even if no time is left.
pub(super) fn is_due(run: u64) -> bool {
    run <= FIRST_RUNS || run.is_power_of_two()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_limited_allowance_runs_out() {
        for is_limited in [true, false] {
            let allowance = Allowance::new(FOR_REPEATS, is_limited);
            assert!(allowance.has_time());
            allowance.spend(Duration::from_secs(3600));
            assert_eq!(allowance.has_time(), !is_limited);
        }
        assert_eq!((1..=1000).filter(|&run| is_due(run)).count(), 11);
    }
}
