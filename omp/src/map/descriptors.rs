//! Finds which items are the descriptor of a Fortran variable, and names them after it.
//!
//! For an allocatable, a pointer or an assumed-shape array, flang 22 passes up to five items: the
//! whole descriptor, two parts of it, the address in it, and last the data. Only the first three
//! have the variable's name. Nothing here changes what is mapped or copied.

use alloc::vec::Vec;

use super::{POINTER_SIZE, Table};
use crate::item::Role;
use crate::{Item, MapType};

/// If the last of `items` is the data of a Fortran variable, gives it the variable's name, and
/// marks the items before it as the descriptor.
#[inline]
pub(super) fn name_last_variable(items: &mut Vec<Item>) {
    let [.., bounds, address, data] = &items[..] else { return };
    let is_variable = data.is(MapType::POINTER_AND_OBJECT)
        && (address.begin, address.size) == (data.base, POINTER_SIZE)
        && (data.base..=data.base + POINTER_SIZE).contains(&bounds.begin)
        && bounds.name.has_absolute_file_first();
    if !is_variable {
        return;
    }
    let (name, bytes, bounds_type) = (bounds.name, data.base..bounds.end(), bounds.map_type);
    let last = items.len() - 1;
    items[last].name = name;
    let is_inside = |it: &&mut Item| bytes.start <= it.begin && it.end() <= bytes.end;
    for item in items[..last].iter_mut().rev().take_while(is_inside) {
        item.name = name.with_descriptor(true);
    }
    // One of the parts is empty. It takes the same reference as the other, so it only costs time.
    if let Some(index) = last.checked_sub(3)
        && (items[index].begin, items[index].size) == (bytes.start, 0)
        && items[index].map_type == bounds_type
        && !bounds_type.intersects(MapType::PARAMETER | MapType::RETURN)
    {
        items.remove(index);
    }
}

impl Table {
    /// flang passes no name for a variable that no clause names. If such a variable is mapped
    /// already, this gives its items the name under which it was mapped.
    #[cold]
    pub(crate) fn name_implicit_items(&mut self, items: &mut [Item]) {
        for item in items {
            if item.role() == Role::Storage
                && item.name.is_fortran()
                && item.name.expression().is_none()
                && let Some(id) = self.find_item(item)
            {
                let name = self.entries[id].name;
                item.name = name.with_descriptor(item.name.is_descriptor());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::{String, ToString};
    use core::ffi::CStr;

    use super::*;
    use crate::{MapList, Name};

    /// The names of the items that are left of those that flang 22 passes for a rank-1 array.
    fn names(variable: &'static CStr, unnamed: &'static CStr) -> Vec<String> {
        let mut list = MapList::default();
        let member = MapType::MEMBER | MapType::TO;
        for (begin, size, map_type, text) in [
            (0x1000, 48, MapType::PARAMETER, variable),
            (0x1000, 0, member | MapType::ALWAYS, variable),
            (0x1008, 40, member | MapType::ALWAYS, variable),
            (0x1000, 8, member, unnamed),
            (0x9000, 800, member | MapType::POINTER_AND_OBJECT, unnamed),
        ] {
            // SAFETY: the text is static.
            let name = unsafe { Name::from_ptr(text.as_ptr()) };
            list.push(Item { name, ..Item::new(0x1000, begin, size, map_type) });
        }
        list.items().iter().map(|item| item.name.to_string()).collect()
    }

    #[test]
    fn a_descriptor_and_its_data_get_one_name() {
        let descriptor = "the descriptor of 'a'";
        let found = names(c";/a.f90;a;1;1;;", c";/a.f90;unknown;1;1;;");
        assert_eq!(found, [descriptor, descriptor, descriptor, "'a'"]);
    }

    #[test]
    fn a_structure_in_c_is_left_alone() {
        let found = names(c";s;a.c;1;1;;", c";s.p;a.c;1;1;;");
        assert_eq!(found, ["'s'", "'s'", "'s'", "'s.p'", "'s.p'"]);
    }
}
