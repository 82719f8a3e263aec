//! Turns the four or five items that flang passes for a region's variable into two: the descriptor,
//! and the data behind its pointer. A region may have dozens of arrays, and each item costs time.
//!
//! The whole descriptor is then uploaded every time. Its pointer is attached, so the upload has the
//! device's address there. flang 22's five items are recognised before they are made, by the code
//! that decodes them.

use super::Variable;
use super::descriptor::SMALLEST;
use crate::item::Role;
use crate::map::MapList;
use crate::observe::Activity;
use crate::{Item, MapType, Name};

const UPLOADED: MapType = MapType::ALWAYS.union(MapType::TO);
/// The flags with which an item does more than provide storage and a kernel's parameter.
const ACTS: MapType = UPLOADED.union(MapType::FROM).union(MapType::POINTER_AND_OBJECT);

impl MapList {
    /// Adds a region's variable as its two items. `descriptor` is uploaded every time, and `data` is
    /// behind the pointer at its start.
    #[doc(hidden)]
    #[inline]
    pub fn push_fortran_variable(&mut self, descriptor: Item, data: Item) {
        let name = descriptor.name;
        let descriptor = Item { name: name.with_descriptor(true), ..descriptor };
        self.items.extend([descriptor, Item { name, ..data }]);
        let data = self.items.len() - 1;
        self.variables.push(Variable { data, descriptor: descriptor.begin..descriptor.end() });
    }

    /// For flang 23, merges the last two items if they are the same descriptor. In C, a structure and
    /// its member never have the same name.
    #[inline]
    pub(super) fn merge_repeated(&mut self) {
        if let [.., whole, part] = &mut self.items[..]
            && self.activity == Activity::Target
            && part.size >= SMALLEST
            && part.name == whole.name
            && part.name != Name::default()
            && (whole.begin, whole.size) == (part.begin, part.size)
            && !whole.map_type.intersects(ACTS)
            && part.map_type & (ACTS | MapType::PARAMETER) == UPLOADED
            && whole.role() == Role::Storage
            && part.role() == Role::Storage
        {
            whole.map_type |= part.map_type - MapType::MEMBER - MapType::IMPLICIT;
            self.items.pop();
        }
    }

    /// For flang 23, has the variable's data attach itself in place of the last item.
    pub(super) fn merge_attachment(&mut self, variable: &Variable) {
        let Variable { data, descriptor: ref bytes } = *variable;
        let is_plain = self.items.last().is_some_and(|it| it.role() == Role::Attach);
        if let [.., descriptor, data] = &mut self.items[..=data]
            && self.activity == Activity::Target
            && is_plain
            && (descriptor.begin, descriptor.end()) == (bytes.start, bytes.end)
            && descriptor.is(UPLOADED)
            && data.role() == Role::Storage
            && !data.map_type.intersects(MapType::PARAMETER | MapType::POINTER_AND_OBJECT)
        {
            data.base = bytes.start;
            data.map_type |= MapType::POINTER_AND_OBJECT | MapType::MEMBER;
            self.items.pop();
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    /// What is left of a region's items, each given as its start, its size and its flags.
    fn merged(items: &[(usize, usize, MapType)]) -> Vec<(usize, usize, MapType)> {
        // SAFETY: the text is static.
        let name = unsafe { Name::from_ptr(c";/a.f90;a;1;1;;".as_ptr()) };
        let mut list = MapList { activity: Activity::Target, ..MapList::default() };
        for &(begin, size, map_type) in items {
            list.push(Item { name, ..Item::new(0x1000, begin, size, map_type) });
        }
        list.items().iter().map(|it| (it.begin, it.size, it.map_type)).collect()
    }

    #[test]
    fn four_items_become_two_unless_there_is_no_data() {
        let items = |size| {
            let whole = (0x1000, 48, MapType::PARAMETER);
            let part = (0x1000, 48, MapType::MEMBER | UPLOADED);
            [whole, part, (0x9000, size, MapType::FROM), (0x9000, 48, MapType::ATTACH)]
        };
        let descriptor = (0x1000, 48, MapType::PARAMETER | UPLOADED);
        let data = MapType::FROM | MapType::MEMBER | MapType::POINTER_AND_OBJECT;
        assert_eq!(merged(&items(800)), [descriptor, (0x9000, 800, data)]);
        assert_eq!(merged(&items(0)), [descriptor, items(0)[2], items(0)[3]]);
    }
}
