//! Adds what the runtime knows about a region's data to the error of its kernel.

use offramp_core::Error;

use super::Device;
use crate::MapList;
use crate::map::Plan;

impl Device {
    /// Names the region's pointer arguments that matched no mapping and, if the driver gave the
    /// fault's address, the mapping or freed block that is nearest to it.
    pub(crate) fn add_suspects(&self, error: Error, plan: &Plan, list: &MapList) -> Error {
        let unmatched = plan.describe_unmatched(&list.items, |it| self.is_user_memory(it as u64));
        let nearest = error.address().and_then(|it| self.table.lock().describe_nearest(it));
        unmatched.into_iter().chain(nearest).fold(error, Error::with_note)
    }
}
