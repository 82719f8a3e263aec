//! What the table can say about the cause of a kernel's fault.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use offramp_core::hal::Address;

use super::{NONE, Plan, Table};
use crate::item::Role;
use crate::observe::Range;
use crate::{Item, MapType};

/// An address that is further than this from a block has probably nothing to do with it.
const NEAR: u64 = 1 << 30;

impl Table {
    /// Says where a device address lies in relation to the nearest mapping or freed block.
    pub(crate) fn describe_nearest(&self, address: Address) -> Option<String> {
        let mapped = self.index.values().map(|&id| (self.entries[id].range(), ""));
        let freed = self.freed.latest().map(|range| (range, ", which is no longer on the device"));
        let distance = |Range { device, size, .. }: &Range| {
            device.saturating_sub(address).max((address + 1).saturating_sub(device + *size as u64))
        };
        let (range, state) = mapped.chain(freed).min_by_key(|(range, _)| distance(range))?;
        let Range { device, size, name, .. } = range;
        let place = match distance(&range) {
            0 => format!("{} bytes into", address - device),
            NEAR.. => return None,
            bytes if address < device => format!("{bytes} bytes before"),
            bytes => format!("{} bytes past the end of", bytes - 1),
        };
        Some(format!("{address:#x} is {place} {name} ({size} bytes at {device:#x}){state}"))
    }
}

impl Plan {
    /// Names the pointers that a region's kernel was given as they are, because they matched no
    /// mapping. It leaves out null, and those for which `is_reachable` is true.
    pub(crate) fn describe_unmatched(
        &self,
        items: &[Item],
        is_reachable: impl Fn(usize) -> bool,
    ) -> Option<String> {
        let unmatched = items.iter().zip(&self.item_entries).filter(|(item, entries)| {
            let is_pointer = item.role() == Role::ZeroLength && item.is(MapType::PARAMETER);
            is_pointer && entries.data == NONE && item.begin != 0 && !is_reachable(item.begin)
        });
        let describe = |(item, _): (&Item, _)| match item.name.expression() {
            Some(_) => format!("{} ({:#x})", item.name, item.begin),
            None => format!("{:#x}", item.begin),
        };
        let pointers = Vec::from_iter(unmatched.map(describe));
        let (noun, pronoun) = match pointers.len() {
            _ if self.rules.zero_copy => return None,
            0 => return None,
            1 => ("argument", "it points"),
            _ => ("arguments", "they point"),
        };
        let list = pointers.join(", ");
        Some(format!("the pointer {noun} {list} matched no mapping, so map what {pronoun} to"))
    }
}
