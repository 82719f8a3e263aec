//! A map of bounded size.

use std::collections::HashMap;
use std::hash::Hash;

/// Forgets half of its entries whenever it is full.
pub(super) struct Recent<K, V>(HashMap<K, V>);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq, V> Recent<K, V> {
    const CAPACITY: usize = 1 << 15;

    /// Returns what the key had, if that is still known.
    pub(super) fn replace(&mut self, key: K, value: V) -> Option<V> {
        if self.0.len() >= Self::CAPACITY {
            let mut keep = false;
            self.0.retain(|_, _| {
                keep = !keep;
                keep
            });
        }
        self.0.insert(key, value)
    }
}
