//! Decides how transfers are cut into copies: small pieces are merged, and a large one is split
//! among threads.

use core::iter;
use core::sync::atomic::{AtomicUsize, Ordering};

use super::piece::Piece;
use crate::sync::Mutex;
use crate::{Result, platform};

/// The most unwanted bytes between two pieces that share a copy. Moving them costs less than
/// starting another copy.
const LARGEST_GAP: u64 = 16 << 10;
/// The most bytes that one staged copy carries.
pub(super) const LARGEST_CHUNK: usize = 2 << 20;
/// The least share of a copy for which it is worth waking another thread.
pub(super) const BYTES_PER_THREAD: usize = 1 << 20;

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

/// Shares a copy of `total` bytes among up to `threads` threads. Each calls `work`, which copies
/// chunks until there are none left.
pub(super) fn copy_in_parallel(
    total: usize,
    threads: usize,
    work: &(dyn Fn(Chunks<'_>) -> Result<()> + Sync),
) -> Result<()> {
    let threads = threads.min(total / BYTES_PER_THREAD).max(1);
    // Each thread gets several chunks, so that it can stage one while the device copies another.
    let size = (total / threads / 4).next_power_of_two().clamp(256 << 10, LARGEST_CHUNK);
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
        copy_in_parallel(total, 4, &|chunks| {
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
