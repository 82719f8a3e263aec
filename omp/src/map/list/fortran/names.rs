//! Finds which items are the descriptor and the data of one variable, and names them after it.
//!
//! flang 22 passes up to five items: the whole descriptor, two parts of it, the address in it, and
//! last the data. Only the first three have the variable's name. flang 23 passes the descriptor
//! twice, then the data, and further on an item that attaches the two.

use super::Variable;
use super::descriptor::SMALLEST;
use crate::item::Role;
use crate::map::{MapList, POINTER_SIZE, Table};
use crate::{Item, MapType};

impl MapList {
    /// Notes the variable that the last item completes, if it completes one.
    #[inline]
    pub(in crate::map) fn note_fortran_variable(&mut self) {
        let found = match &self.items[..] {
            // The pointers of C and C++ are smaller than any descriptor.
            [.., last] if last.is(MapType::ATTACH) && last.size >= SMALLEST => self.attached(),
            [.., last] if last.is(MapType::POINTER_AND_OBJECT) => self.behind_pointer(),
            [.., last] if last.is(MapType::MEMBER | MapType::ALWAYS) => {
                return self.merge_repeated();
            }
            _ => return,
        };
        let Some(variable) = found else { return };
        let (before, rest) = self.items.split_at_mut(variable.data);
        let name = rest[0].name.with_descriptor(true);
        let bytes = &variable.descriptor;
        let is_inside = |it: &&mut Item| bytes.start <= it.begin && it.end() <= bytes.end;
        for item in before.iter_mut().rev().take_while(is_inside) {
            item.name = name;
            // A dummy gets a new descriptor in each call, so only the data can be present.
            item.map_type.remove(MapType::PRESENT);
        }
        self.variables.push(variable);
    }

    /// The variable whose descriptor the last item attaches.
    fn attached(&mut self) -> Option<Variable> {
        let (last, before) = self.items.split_last_mut()?;
        last.name = last.name.with_descriptor(true);
        // Two variables may have the same data.
        let is_data = |it: &Item| {
            let is_its_name = it.name == last.name.with_descriptor(false);
            it.begin == last.begin && is_its_name && !it.is(MapType::ATTACH)
        };
        let has_base = |it: &Item| it.base == last.base && is_data(it);
        let data =
            before.iter().rposition(has_base).or_else(|| before.iter().rposition(is_data))?;
        let variable =
            Variable { data, descriptor: last.base..last.base.saturating_add(last.size) };
        self.merge_attachment(&variable);
        Some(variable)
    }

    /// The variable whose data is the last item, as flang 22 passes it.
    fn behind_pointer(&mut self) -> Option<Variable> {
        let [.., bounds, address, data] = &mut self.items[..] else { return None };
        let is_variable = (address.begin, address.size) == (data.base, POINTER_SIZE)
            && bounds.begin.wrapping_sub(data.base) <= POINTER_SIZE
            && bounds.size >= SMALLEST - POINTER_SIZE
            && bounds.name.has_file_first();
        if !is_variable {
            return None;
        }
        data.name = bounds.name;
        let descriptor = data.base..bounds.end();
        Some(Variable { data: self.items.len() - 1, descriptor })
    }
}

impl Table {
    /// flang passes no name for a variable that no clause names. If such a variable is mapped
    /// already, this gives its items the name under which it was mapped.
    #[cold]
    pub(crate) fn name_implicit_items(&mut self, items: &mut [Item]) {
        for item in items {
            if item.role() == Role::Storage
                && item.name.is_unnamed_fortran()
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
    use alloc::vec::Vec;
    use core::ffi::CStr;

    use super::*;
    use crate::Name;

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
        assert_eq!(found, [descriptor, descriptor, descriptor, descriptor, "'a'"]);
    }

    #[test]
    fn an_attaching_item_shows_which_items_are_the_descriptor() {
        // SAFETY: the text is static.
        let name = unsafe { Name::from_ptr(c";a;/a.f90;1;1;;".as_ptr()) };
        let mut list = MapList::default();
        for (begin, size, map_type) in [
            (0x1000, 48, MapType::PARAMETER),
            (0x1000, 48, MapType::MEMBER | MapType::TO),
            (0x9000, 800, MapType::TO),
            (0x9000, 48, MapType::ATTACH),
        ] {
            list.push(Item { name, ..Item::new(0x1000, begin, size, map_type) });
        }
        let found = Vec::from_iter(list.items().iter().map(|item| item.name.is_descriptor()));
        assert_eq!(found, [true, true, false, true]);
    }

    #[test]
    fn a_structure_in_c_is_left_alone() {
        let found = names(c";s;a.c;1;1;;", c";s.p;a.c;1;1;;");
        assert_eq!(found, ["'s'", "'s'", "'s'", "'s.p'", "'s.p'"]);
    }
}
