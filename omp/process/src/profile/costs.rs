//! The sums of what each construct and each class of steps has cost.

use std::time::Duration;

use offramp_omp::observe::Activity;

use super::labels::{ConstructLabel, Interned};
use super::record::{Class, KernelFacts, Work};

pub(super) struct ConstructCost {
    pub(super) device: usize,
    pub(super) activity: Activity,
    pub(super) label: ConstructLabel,
    pub(super) calls: u64,
    /// The time from each call's beginning to its end, on the host's clock.
    pub(super) elapsed: Duration,
    /// The time that it has spent allocating and freeing, and the bytes of both.
    pub(super) allocation_time: Duration,
    pub(super) allocation_bytes: u64,
}

/// Some steps. A *unit* is a launch, or a byte of a copy.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) steps: u64,
    pub(super) units: u64,
    pub(super) time: Duration,
}

impl Tally {
    pub(super) fn add(&mut self, units: u64, time: Duration) {
        self.steps += 1;
        self.units += units;
        self.time += time;
    }
}

pub(super) struct ClassCost {
    pub(super) class: Class,
    pub(super) kernel: Option<KernelFacts>,
    /// The first few variables that its copies have had.
    pub(super) variables: Vec<Interned>,
    pub(super) has_more_variables: bool,
    /// All its steps. Their time is not filled in.
    pub(super) all: Tally,
    pub(super) timed: Tally,
    /// The timed steps since the first that was left out, which are a fair sample of the others.
    sampled: Tally,
    pub(super) is_sampling: bool,
    first: Tally,
    pub(super) least: Duration,
    pub(super) most: Duration,
}

impl ClassCost {
    /// Fewer samples than this are a worse guide than the steps before them.
    const FEWEST_SAMPLES: u64 = 4;

    pub(super) fn new(class: Class, kernel: Option<KernelFacts>) -> Self {
        let [all, timed, sampled, first] = [Tally::default(); 4];
        let (least, most) = (Duration::MAX, Duration::ZERO);
        let variables = Vec::new();
        Self {
            class,
            kernel,
            variables,
            has_more_variables: false,
            all,
            timed,
            sampled,
            is_sampling: false,
            first,
            least,
            most,
        }
    }

    pub(super) fn is_read_ahead(&self) -> bool {
        self.class.work == Work::ReadAhead
    }

    pub(super) fn add_time(&mut self, units: u64, time: Duration) {
        if self.timed.steps == 0 {
            self.first.add(units, time);
        }
        if self.is_sampling {
            self.sampled.add(units, time);
        }
        self.timed.add(units, time);
        self.least = self.least.min(time);
        self.most = self.most.max(time);
    }

    /// The seconds that all its steps took. Those that were not timed count as the sample's mean.
    pub(super) fn seconds(&self) -> f64 {
        let Self { all, timed, sampled, first, .. } = *self;
        let (time, units) = match timed.steps {
            _ if sampled.steps >= Self::FEWEST_SAMPLES => (sampled.time, sampled.units),
            // A first step is often slower than the rest.
            2.. => (timed.time - first.time, timed.units - first.units),
            _ => (timed.time, timed.units),
        };
        let each = time.as_secs_f64() / units.max(1) as f64;
        timed.time.as_secs_f64() + each * all.units.saturating_sub(timed.units) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_that_were_not_timed_count_as_the_sample_and_not_as_the_first_steps() {
        let mut cost =
            ClassCost::new(Class { construct: 0, work: Work::Kernel, size_bits: 0 }, None);
        cost.all.units = 100;
        [50, 3, 3].into_iter().for_each(|time| cost.add_time(1, Duration::from_secs(time)));
        assert_eq!(cost.seconds(), 56.0 + 97.0 * 3.0);
        cost.is_sampling = true;
        [1, 1, 3, 3].into_iter().for_each(|time| cost.add_time(1, Duration::from_secs(time)));
        assert_eq!(cost.seconds(), 64.0 + 93.0 * 2.0);
    }
}
