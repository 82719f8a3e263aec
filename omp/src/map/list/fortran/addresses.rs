//! `use_device_addr` for a variable that has a descriptor.
//!
//! flang asks for the device address of the descriptor, and then reads that descriptor on the host.
//! A GPU's memory cannot be read like that. So the program gets a copy of the descriptor in host
//! memory, which points to the device's data and lasts until the end of the `target data`.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::slice;

use offramp_core::hal::Address;

use super::descriptor::{Descriptor, LARGEST};
use crate::map::{MapList, POINTER_SIZE};
use crate::observe::Activity;
use crate::{Item, MapType};

impl MapList {
    /// At the start of `target data`, adds an item that looks up the data of each descriptor whose
    /// address the program wants. At its end, frees the copies.
    ///
    /// # Safety
    /// The descriptors among the items are readable.
    #[inline]
    pub(super) unsafe fn find_returned_descriptors(&mut self) {
        for index in 0..self.items.len() {
            let item = &self.items[index];
            if item.is(MapType::RETURN) && item.size > 0 && item.name.is_fortran() {
                // SAFETY: the caller's promise.
                unsafe { self.note_returned(index) };
            }
        }
    }

    /// # Safety
    /// If the item at `index` is as small as a descriptor, it is readable.
    unsafe fn note_returned(&mut self, index: usize) {
        let item = self.items[index];
        if item.is(MapType::POINTER_AND_OBJECT) || item.size > LARGEST {
            return;
        }
        let bytes = if self.activity == Activity::Exit {
            // The program passes back the address that it was given.
            let copies = self.table.as_ref().map(|table| table.lock());
            let Some(copy) = copies.and_then(|mut it| it.descriptor_copies.remove(&item.base))
            else {
                return;
            };
            // It has overwritten the base by which flang 22's data is recognised, too.
            let is_data = |it: &&mut Item| it.is(MapType::POINTER_AND_OBJECT | MapType::RETURN);
            if let Some(data) = self.items[index..].iter_mut().find(is_data) {
                data.name = item.name;
            }
            item.end().saturating_sub(size_of_val(&*copy))..item.end()
        } else {
            // flang 22 may pass only the part after the address.
            let bytes = item.base..item.end();
            let is_new = !self.returned_descriptors.iter().any(|it| it.start == bytes.start);
            if !is_new || item.begin.wrapping_sub(item.base) > POINTER_SIZE {
                return;
            }
            // SAFETY: the bytes are the item, and at most the descriptor's word before it.
            let Some(descriptor) = (unsafe { Descriptor::read(bytes.clone()) }) else { return };
            let lookup = Item::new(descriptor.data(), descriptor.data(), 0, MapType::RETURN);
            self.items.push(Item {
                expanded: true,
                name: item.name.with_descriptor(true),
                ..lookup
            });
            self.returned_descriptors.push(bytes.clone());
            bytes
        };
        for other in &mut self.items {
            if bytes.contains(&other.begin)
                || other.is(MapType::ATTACH) && other.base == bytes.start
            {
                other.name = item.name.with_descriptor(true);
            }
        }
    }

    /// Puts a copy's address in place of each descriptor's among `addresses`, which has an address
    /// for each [`RETURN`](MapType::RETURN) item.
    ///
    /// # Safety
    /// The descriptors among the items are readable.
    #[cold]
    pub(crate) unsafe fn return_descriptor_copies(&self, addresses: &mut Vec<Address>) {
        let Some(table) = &self.table else { return };
        // The lookups are the last items.
        let own = addresses.len() - self.returned_descriptors.len();
        for (index, bytes) in self.returned_descriptors.iter().enumerate() {
            let words = bytes.len() / POINTER_SIZE;
            // SAFETY: the caller's promise. The descriptor was found to be aligned.
            let mut copy: Box<[u64]> =
                unsafe { slice::from_raw_parts(bytes.start as _, words) }.into();
            copy[0] = addresses[own + index];
            let start = copy.as_mut_ptr() as usize;
            table.lock().descriptor_copies.insert(start, copy);
            let asking = self.items.iter().filter(|item| item.is(MapType::RETURN));
            for (item, address) in asking.zip(&mut addresses[..own]) {
                if item.base == bytes.start && !item.is(MapType::POINTER_AND_OBJECT) {
                    *address = start as Address;
                }
            }
        }
        addresses.truncate(own);
    }
}
