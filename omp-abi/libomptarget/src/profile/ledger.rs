//! The sums behind the report: what each construct cost, and what it could have been spared.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::time::Duration;

use offramp_core::hal::Direction;
use offramp_omp::observe::Range;

use super::labels::{Label, Place};
use super::recent::Recent;

/// Scalars are no waste: reductions and flags have to be mapped and sent again and again.
pub(super) const LARGEST_SCALAR: usize = 16;
const MOST_FINDINGS: usize = 1 << 12;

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

/// Host bytes as one device has them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Extent {
    device: usize,
    host: usize,
    size: usize,
}

impl Extent {
    pub(super) fn new(device: usize, range: &Range) -> Self {
        Self { device, host: range.host, size: range.size }
    }
}

/// A list item: its name, or in a program that has none, its size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Variable {
    Named(Label),
    Unnamed(usize),
}

impl Variable {
    pub(super) fn new(name: Label, size: usize) -> Self {
        if name.is_empty() { Self::Unnamed(size) } else { Self::Named(name) }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) times: u64,
    pub(super) bytes: u64,
}

/// How often something happened to each variable at each place.
#[derive(Default)]
pub(super) struct Findings(pub(super) HashMap<(Place, Variable), Tally>);

impl Findings {
    pub(super) fn add(&mut self, place: Place, variable: Variable, bytes: usize) {
        if self.0.len() < MOST_FINDINGS || self.0.contains_key(&(place, variable)) {
            let tally = self.0.entry((place, variable)).or_default();
            tally.times += 1;
            tally.bytes += bytes as u64;
        }
    }
}

/// What one construct has done so far. Its place is not final until its kernel is known.
#[derive(Default)]
pub(super) struct Account {
    pub(super) place: Place,
    pub(super) cost: Cost,
    resent: Vec<(Variable, usize)>,
    mapped: Vec<(Variable, Extent)>,
}

impl Account {
    pub(super) fn at(place: Place) -> Self {
        Self { place, ..Self::default() }
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) costs: HashMap<Place, Cost>,
    pub(super) resent: Findings,
    pub(super) remapped: Findings,
    /// Where each live mapping was made.
    pub(super) origins: HashMap<Extent, (Place, Variable)>,
    /// A hash of the bytes that last travelled, either way.
    contents: Recent<Extent, u64>,
    mapped_before: Recent<(Place, Extent), ()>,
}

impl Ledger {
    pub(super) fn mapped(&mut self, account: &mut Account, extent: Extent, variable: Variable) {
        self.origins.insert(extent, (account.place, variable));
        if extent.size > LARGEST_SCALAR {
            account.mapped.push((variable, extent));
        }
    }

    pub(super) fn moved(
        &mut self,
        account: &mut Account,
        direction: Direction,
        (extent, variable, hash): (Extent, Variable, u64),
    ) {
        if self.contents.replace(extent, hash) == Some(hash) && direction == Direction::Upload {
            account.resent.push((variable, extent.size));
        }
    }

    pub(super) fn close(&mut self, account: Account) {
        let Account { place, cost, resent, mapped } = account;
        *self.costs.entry(place).or_default() += Cost { calls: 1, ..cost };
        for (variable, bytes) in resent {
            self.resent.add(place, variable, bytes);
        }
        for (variable, extent) in mapped {
            if self.mapped_before.replace((place, extent), ()).is_some() {
                self.remapped.add(place, variable, extent.size);
            }
        }
    }
}
