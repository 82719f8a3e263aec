//! Adds up the references that several running regions hold.

use alloc::collections::BTreeMap;

use super::{Plan, Table};

/// For each entry, how many of its references belong to a set of regions.
#[derive(Default)]
pub(crate) struct References(BTreeMap<u32, u32>);

/// Each entry that a region has counted, with how many references it took.
fn taken_by(plan: &Plan) -> impl Iterator<Item = (u32, u32)> {
    let changes = plan.count_changes.iter();
    changes.map(|change| (change.entry, change.counted.into_iter().map(u32::from).sum()))
}

impl References {
    pub(crate) fn add(&mut self, plan: &Plan) {
        taken_by(plan).for_each(|(id, count)| *self.0.entry(id).or_default() += count);
    }

    /// Undoes [`add`](Self::add), before the region ends.
    pub(crate) fn remove(&mut self, plan: &Plan) {
        for (id, count) in taken_by(plan) {
            let held = self.0.entry(id).or_default();
            *held -= count;
            if *held == 0 {
                self.0.remove(&id);
            }
        }
    }

    /// Whether some mapping has no references but these, so that it would end with the regions.
    pub(crate) fn include_last(&self, table: &Table) -> bool {
        self.0.iter().filter(|(_, held)| **held > 0).any(|(&id, &held)| {
            let others = |counts: [u32; 2]| counts.into_iter().sum::<u32>() > held;
            table.entries.get(id).is_none_or(|it| !it.is_permanent() && !others(it.counts))
        })
    }
}

impl Plan {
    /// Whether the construct has mapped anything that was not mapped before.
    pub(crate) fn has_created_entries(&self) -> bool {
        !self.created.is_empty()
    }

    /// Whether the region has a `private` or `firstprivate` item that is not passed by value.
    pub(crate) fn has_private_copies(&self) -> bool {
        !self.privates.is_empty()
    }
}
