//! Chooses which steps to time. Timing one costs a GPU and its driver some microseconds, which is
//! too much to spend on each of a great many short steps.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

/// A process's first steps are all timed, so the figures of a short run are not estimates.
const FIRST_OF_PROCESS: u64 = 1000;
/// So are the first steps of each class.
const FIRST_OF_CLASS: u64 = 16;
/// After those, a class has one timed step for about this much of the device's time.
const INTERVAL: Duration = Duration::from_millis(1);
/// But it has at least one for this many steps.
const LONGEST_PERIOD: u64 = 64;

/// What is known of the steps of one class.
#[derive(Clone, Copy, Default)]
pub(super) struct Sampler {
    timed: u64,
    nanoseconds: u64,
}

impl Sampler {
    /// Whether to time a step, which is the process's `number`th. The choice is pseudo-random,
    /// since a fixed period could fall in with a pattern of the program's.
    pub(super) fn wants(&self, number: u64) -> bool {
        if number < FIRST_OF_PROCESS || self.timed < FIRST_OF_CLASS {
            return true;
        }
        let mean = (self.nanoseconds / self.timed).max(1);
        let period = (INTERVAL.as_nanos() as u64 / mean).clamp(1, LONGEST_PERIOD);
        xxh3_64(&number.to_le_bytes()).is_multiple_of(period)
    }

    pub(super) fn add(&mut self, time: Duration) {
        self.timed += 1;
        self.nanoseconds += time.as_nanos() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 100,000 steps that each take `time` are timed.
    fn timed(time: Duration) -> u64 {
        let mut sampler = Sampler::default();
        (0..100_000).for_each(|number| _ = sampler.wants(number).then(|| sampler.add(time)));
        sampler.timed
    }

    #[test]
    fn only_short_steps_are_sampled() {
        assert_eq!(timed(Duration::from_millis(1)), 100_000);
        assert!((10_000..12_000).contains(&timed(Duration::from_micros(100))));
        assert!((2_300..2_800).contains(&timed(Duration::from_micros(2))));
    }
}
