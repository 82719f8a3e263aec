//! Hashes the bytes of a copy, so that unchanged data can be recognised.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use offramp_core::platform;
use xxhash_rust::xxh3::xxh3_64;

/// Threads share a large range in parts of this size, as they share its copy.
const PART: usize = 512 << 10;

/// The hash of `bytes`. It does not depend on how many of the `threads` are used.
pub(super) fn hash(bytes: &[u8], threads: usize) -> u64 {
    if bytes.len() <= PART {
        return xxh3_64(bytes);
    }
    let (next, sum) = (AtomicUsize::new(0), AtomicU64::new(0));
    platform::current().parallel(threads.min(bytes.len() / PART), &|| {
        let offsets = std::iter::repeat_with(|| next.fetch_add(PART, Ordering::Relaxed));
        for offset in offsets.take_while(|&offset| offset < bytes.len()) {
            let part = xxh3_64(&bytes[offset..bytes.len().min(offset + PART)]);
            let placed = u128::from(part) << 64 | offset as u128;
            sum.fetch_add(xxh3_64(&placed.to_le_bytes()), Ordering::Relaxed);
        }
    });
    sum.into_inner()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_and_its_place_count_whatever_the_threads() {
        let mut bytes = vec![0; 3 * PART + 1];
        let mut seen = vec![hash(&bytes, 1)];
        for place in [0, PART, 3 * PART] {
            bytes[place] = 1;
            let changed = hash(&bytes, 3);
            assert!(changed == hash(&bytes, 1) && !seen.contains(&changed), "{place}");
            seen.push(changed);
            bytes[place] = 0;
        }
    }
}
