//! A map that forgets entries, so that a long run cannot make the profiler use up the memory.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// A hash map that drops half of its entries whenever it is full.
#[derive(Default)]
pub(super) struct BoundedMap<K, V>(FxHashMap<K, V>);

impl<K: Hash + Eq, V> BoundedMap<K, V> {
    const CAPACITY: usize = 1 << 15;

    /// Stores `value`, and returns the key's previous value unless that has been dropped.
    pub(super) fn replace(&mut self, key: K, value: V) -> Option<V> {
        if self.0.len() >= Self::CAPACITY {
            // Removing entries in place would leave tombstones, and those make the table grow.
            let kept = Vec::from_iter(self.0.drain().step_by(2));
            self.0.extend(kept);
        }
        self.0.insert(key, value)
    }
}
