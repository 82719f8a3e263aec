//! A map of bounded size.

use std::collections::HashMap;
use std::hash::Hash;

/// Forgets half of its entries whenever it is full.
pub(super) struct BoundedMap<K, V>(HashMap<K, V>);

impl<K, V> Default for BoundedMap<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq, V> BoundedMap<K, V> {
    const CAPACITY: usize = 1 << 15;

    /// Returns what the key had, if that is still known.
    pub(super) fn replace(&mut self, key: K, value: V) -> Option<V> {
        if self.0.len() >= Self::CAPACITY {
            // Removing in place would leave marks behind, for which the table would grow.
            let kept = Vec::from_iter(self.0.drain().step_by(2));
            self.0.extend(kept);
        }
        self.0.insert(key, value)
    }
}
