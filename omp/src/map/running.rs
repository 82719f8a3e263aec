//! Lets a region give up its references while its kernel is still running.
//!
//! The table then remembers the kernel with each of the region's entries. A construct that ends one
//! of those mappings waits for the kernel before it copies the data back or frees it.

use offramp_core::Event;

use super::plan::CountChange;
use super::{Outcome, Plan, Table};
use crate::{Item, MapType};

impl Plan {
    /// Whether the region has only taken references, and its end will only give them up.
    pub(crate) fn only_takes_references(&self, items: &[Item]) -> bool {
        self.created.is_empty()
            && self.privates.is_empty()
            && self.held_blocks.is_empty()
            && self.uploads.pieces.is_empty()
            && !items.iter().any(|item| item.map_type.contains(MapType::ALWAYS | MapType::FROM))
    }

    /// A number that no other construct of the device has.
    pub(crate) fn number(&self) -> u64 {
        self.first_pass
    }

    /// Ends a region that [only takes references](Self::only_takes_references), and whose kernel
    /// completes `kernel`. That kernel follows all earlier ones of `chain`.
    ///
    /// Returns false, with nothing done, if the region holds the last reference to a mapping.
    pub(crate) fn end_while_running(
        &mut self,
        table: &mut Table,
        items: &[Item],
        chain: u64,
        kernel: &Event,
    ) -> Outcome<bool> {
        let stays_mapped = |change: &CountChange| {
            let own: u32 = change.counted.into_iter().map(u32::from).sum();
            let entry = self.surviving_entry(table, change.entry);
            entry.is_some_and(|it| it.is_permanent() || it.counts.into_iter().sum::<u32>() > own)
        };
        if !self.count_changes.iter().all(stays_mapped) {
            return Ok(false);
        }
        self.end_region(table, items)?;
        for change in &self.count_changes {
            table.running_kernels.insert((change.entry, chain), kernel.clone());
        }
        Ok(true)
    }
}

impl Table {
    /// The kernels that may still be using entry `id`, though their regions have ended.
    pub(super) fn kernels_using(&self, id: u32) -> impl Iterator<Item = Event> {
        self.running_kernels.range((id, 0)..=(id, u64::MAX)).map(|(_, kernel)| kernel.clone())
    }

    /// Forgets the kernels of a chain, once they have all ended.
    pub(crate) fn forget_chain(&mut self, chain: u64) {
        self.running_kernels.retain(|&(_, its_chain), _| its_chain != chain);
    }
}
