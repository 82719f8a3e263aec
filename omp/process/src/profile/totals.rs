//! The sums behind the report: what each construct cost, and which of its work was wasted.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::time::Duration;

use offramp_omp::observe::Range;

use super::labels::{ConstructLabel, Interned};

/// Items up to this size never count as waste. Reduction variables and flags have to be mapped and
/// sent again and again.
pub(super) const LARGEST_SCALAR: usize = 16;
/// The limit on the entries of one [`Findings`].
const MOST_FINDINGS: usize = 1 << 12;

/// The time and the bytes that some constructs took.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    pub(super) calls: u64,
    pub(super) kernel_time: Duration,
    pub(super) copy_time: Duration,
    pub(super) bytes_to: u64,
    pub(super) bytes_from: u64,
}

impl Cost {
    pub(super) fn device_time(&self) -> Duration {
        self.kernel_time + self.copy_time
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.calls += other.calls;
        self.kernel_time += other.kernel_time;
        self.copy_time += other.copy_time;
        self.bytes_to += other.bytes_to;
        self.bytes_from += other.bytes_from;
    }
}

/// Identifies the copy that one device has of a range of host memory.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Extent {
    device: usize,
    host: usize,
    pub(super) size: usize,
}

impl Extent {
    pub(super) fn new(device: usize, range: &Range) -> Self {
        Self { device, host: range.host, size: range.size }
    }
}

/// Identifies a list item by its name, or by its size if the program has no names.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Variable {
    Named(Interned),
    Unnamed(usize),
}

impl Variable {
    pub(super) fn new(name: Interned, size: usize) -> Self {
        if name.is_empty() { Self::Unnamed(size) } else { Self::Named(name) }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Occurrences {
    pub(super) times: u64,
    pub(super) bytes: u64,
}

/// How often one kind of waste happened, for each construct and variable. It is one table of the
/// report.
#[derive(Default)]
pub(super) struct Findings(pub(super) HashMap<(ConstructLabel, Variable), Occurrences>);

impl Findings {
    pub(super) fn add(&mut self, construct: ConstructLabel, variable: Variable, bytes: usize) {
        if self.0.len() < MOST_FINDINGS || self.0.contains_key(&(construct, variable)) {
            let occurrences = self.0.entry((construct, variable)).or_default();
            occurrences.times += 1;
            occurrences.bytes += bytes as u64;
        }
    }
}

/// What the report shows, for the constructs that have ended.
#[derive(Default)]
pub(super) struct Totals {
    pub(super) costs: HashMap<ConstructLabel, Cost>,
    /// Uploads of the same bytes as were last copied, in either direction.
    pub(super) resent: Findings,
    /// New mappings of data that the same construct has mapped before.
    pub(super) remapped: Findings,
    /// The construct and the variable that created each live mapping.
    pub(super) origins: HashMap<Extent, (ConstructLabel, Variable)>,
}
