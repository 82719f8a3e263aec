//! Decides how transfers are cut into copies: small pieces are merged, and a large one is split
//! among threads.

use core::iter;
use core::sync::atomic::{AtomicUsize, Ordering};

use super::piece::Piece;
use super::staging;
use crate::sync::Mutex;
use crate::{Result, platform};

/// The most unwanted bytes between two pieces that share a copy. Moving them costs less than
/// starting another copy.
const LARGEST_GAP: u64 = 16 << 10;
/// The most bytes that one staged copy carries.
pub(super) const LARGEST_CHUNK: usize = staging::PAGE;
/// Below this size, the driver's cost for each chunk of a large copy outweighs the copying.
const SMALLEST_CHUNK: usize = 256 << 10;
/// The least share of a copy for which it is worth waking another thread.
const BYTES_PER_THREAD: usize = 512 << 10;
/// The least staging memory with which another thread helps more than larger chunks would.
const STAGING_PER_THREAD: usize = 1 << 20;

/// Counts the pieces at the front that can share one copy of at most `limit` bytes. Returns that
/// count and the size of the copy. The first piece is always included, whatever its size.
pub(super) fn leading_run(pieces: &[Piece], limit: usize) -> (usize, usize) {
    let Some(first) = pieces.first() else { return (0, 0) };
    let mut count = 1;
    let mut end = first.device + first.size as u64;
    for piece in &pieces[1..] {
        let piece_end = piece.device + piece.size as u64;
        let near = piece.device.checked_sub(end).is_some_and(|gap| gap <= LARGEST_GAP);
        if !piece.joined || !near || piece_end - first.device > limit as u64 {
            break;
        }
        count += 1;
        end = piece_end;
    }
    (count, (end - first.device) as usize)
}

/// Yields the offset and size of chunks of a large copy. The threads share one counter, so each
/// chunk goes to whichever thread asks first.
type Chunks<'a> = &'a mut dyn Iterator<Item = (usize, usize)>;

/// How a large copy is divided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Division {
    pub(super) threads: usize,
    pub(super) chunk: usize,
}

impl Division {
    /// Divides `total` bytes among up to `threads` threads, which have `staging` bytes of staging
    /// memory between them.
    pub(super) fn new(total: usize, threads: usize, staging: usize) -> Self {
        let useful = (total / BYTES_PER_THREAD).min(staging / STAGING_PER_THREAD);
        let threads = threads.min(useful).max(1);
        // Each thread gets several chunks, and holds two: it stages one while the device copies
        // the other.
        let wanted = (total / threads / 4).next_power_of_two().min(staging / threads / 2);
        Self { threads, chunk: 1 << wanted.clamp(SMALLEST_CHUNK, LARGEST_CHUNK).ilog2() }
    }

    /// The staging memory that the copy holds at its busiest.
    pub(super) fn staging_bytes(self) -> usize {
        self.threads * 2 * self.chunk
    }
}

/// Shares a copy of `total` bytes among threads. Each calls `work`, which copies chunks until there
/// are none left.
pub(super) fn copy_in_parallel(
    total: usize,
    Division { threads, chunk: size }: Division,
    work: &(dyn Fn(Chunks<'_>) -> Result<()> + Sync),
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let outcome = Mutex::new(Ok(()));
    platform::current().parallel(threads, &|| {
        let offsets = iter::repeat_with(|| next.fetch_add(size, Ordering::Relaxed));
        let mut chunks = offsets.take_while(|&at| at < total).map(|at| (at, size.min(total - at)));
        if let Err(error) = work(&mut chunks) {
            next.store(total, Ordering::Relaxed);
            *outcome.lock() = Err(error);
        }
    });
    outcome.into_inner()
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    fn piece(device: u64, size: usize, joined: bool) -> Piece {
        Piece { joined, ..Piece::new(core::ptr::null_mut(), device, size) }
    }

    #[test]
    fn only_joined_near_rising_pieces_share_a_copy() {
        let first = piece(1000, 8, false);
        assert_eq!(leading_run(&[first, piece(1016, 8, true)], 4096), (2, 24));
        assert_eq!(leading_run(&[first, piece(1008, 8, false)], 4096), (1, 8));
        assert_eq!(leading_run(&[first, piece(1004, 8, true)], 4096), (1, 8));
        assert_eq!(leading_run(&[first, piece(100_000, 8, true)], LARGEST_CHUNK), (1, 8));
        assert_eq!(leading_run(&[first, piece(1008, 4096, true)], 4096), (1, 8));
    }

    #[test]
    fn every_byte_of_a_shared_copy_goes_once() {
        let total = (9 << 20) + 13;
        let seen = Mutex::new(Vec::new());
        copy_in_parallel(total, Division { threads: 4, chunk: 1 << 20 }, &|chunks| {
            chunks.for_each(|chunk| seen.lock().push(chunk));
            Ok(())
        })
        .unwrap();
        let mut seen = seen.into_inner();
        seen.sort_unstable();
        let end =
            seen.iter().try_fold(0, |at, &(offset, size)| (at == offset).then_some(at + size));
        assert_eq!(end, Some(total));
    }
}
