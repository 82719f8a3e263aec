//! A list whose values keep their index while others are added and removed.

use alloc::vec::Vec;
use core::ops::{Index, IndexMut};

/// Removing a value leaves the default in its place until the index is reused, so an old index can
/// always be read.
#[derive(Default)]
pub(crate) struct Slab<T> {
    values: Vec<T>,
    /// The indices that can be reused.
    vacant: Vec<u32>,
}

impl<T: Default> Slab<T> {
    pub(crate) fn insert(&mut self, value: T) -> u32 {
        if let Some(index) = self.vacant.pop() {
            self.values[index as usize] = value;
            return index;
        }
        self.values.push(value);
        self.values.len() as u32 - 1
    }

    pub(crate) fn remove(&mut self, index: u32) -> T {
        self.vacant.push(index);
        core::mem::take(&mut self.values[index as usize])
    }

    pub(crate) fn get(&self, index: u32) -> Option<&T> {
        self.values.get(index as usize)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.values.iter_mut()
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    fn index(&self, index: u32) -> &T {
        &self.values[index as usize]
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.values[index as usize]
    }
}
