//! Decides which freed blocks are worth keeping. A block is one whole allocation of the driver's.
//!
//! Other libraries and processes cannot use the memory that we keep. So beyond a small reserve, a
//! block is kept only if its size is asked for repeatedly, and then only for about a second.

use alloc::vec::Vec;
use core::time::Duration;

use heapless::Deque;

use crate::hal::Address;

/// How long a block beyond the reserve may stay unused.
pub(super) const LIFETIME: Duration = Duration::from_secs(1);
/// How long the size of a block that went back to the driver is remembered.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const REMEMBERED_SIZES: usize = 64;
/// The most idle blocks that are kept. They are searched one by one, so more would be slow.
const MOST_IDLE: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub(super) start: Address,
    pub(super) size: usize,
    /// This block was asked for after one of about its size had been freed, so the size will
    /// probably be wanted again.
    pub(super) repeated: bool,
}

/// Whether a block of `size` bytes may serve a request for `wanted`, without wasting much.
fn can_serve(size: usize, wanted: usize) -> bool {
    size.checked_sub(wanted).is_some_and(|spare| spare <= wanted / 16)
}

pub(super) struct IdleBlocks {
    /// The idle blocks, each with the time at which it was freed. The oldest comes first.
    idle: Vec<(Block, Duration)>,
    /// The total size of the idle blocks.
    bytes: usize,
    /// The sizes that last went back to the driver, and when.
    returned: Deque<(usize, Duration), REMEMBERED_SIZES>,
    /// Bytes that are kept however long they stay unused.
    reserve: usize,
    /// The most bytes that are kept.
    limit: usize,
}

impl IdleBlocks {
    pub(super) fn new(reserve: usize, limit: usize) -> Self {
        Self { idle: Vec::new(), bytes: 0, returned: Deque::new(), reserve, limit }
    }

    /// Of the blocks that can serve `size`, takes the one that was freed last.
    pub(super) fn take(&mut self, size: usize) -> Option<Block> {
        let index = self.idle.iter().rposition(|(block, _)| can_serve(block.size, size))?;
        Some(Block { repeated: true, ..self.remove(index) })
    }

    /// Whether a block of about this size went back to the driver a short while ago.
    pub(super) fn was_returned(&self, size: usize, now: Duration) -> bool {
        let is_like = |other: usize| can_serve(other, size) || can_serve(size, other);
        self.returned.iter().any(|&(other, when)| is_like(other) && now < when + REMEMBERED_FOR)
    }

    /// Adds a freed block. The caller then asks [`surplus`](Self::surplus) which blocks must go.
    pub(super) fn put(&mut self, block: Block, now: Duration) {
        self.bytes += block.size;
        self.idle.push((block, now));
    }

    pub(super) fn exceeds_reserve(&self) -> bool {
        self.bytes > self.reserve
    }

    /// Whether a block beyond the reserve has been unused for too long.
    pub(super) fn has_expired(&self, now: Duration) -> bool {
        self.exceeds_reserve()
            && self.idle.first().is_some_and(|&(_, freed)| now >= freed + LIFETIME)
    }

    /// Takes out a block that should go back to the driver, if there is one.
    ///
    /// Without a timer thread, nothing would free a block later, so none is kept beyond the
    /// reserve.
    pub(super) fn surplus(&mut self, now: Duration, has_timer: bool) -> Option<Block> {
        if !self.exceeds_reserve() && self.idle.len() <= MOST_IDLE {
            return None;
        }
        let is_wanted = |&(block, freed): &(Block, Duration)| {
            has_timer && block.repeated && block.size <= self.limit && now < freed + LIFETIME
        };
        // A block that is larger than the whole reserve goes first, so that smaller ones are not
        // freed in vain to make room for it.
        let too_large = |it: &(Block, Duration)| it.0.size > self.reserve && !is_wanted(it);
        let index = (self.idle.iter().position(too_large))
            .or_else(|| self.idle.iter().position(|it| !is_wanted(it)))
            .or((self.bytes > self.limit || self.idle.len() > MOST_IDLE).then_some(0))?;
        let block = self.remove(index);
        // Remember the size. A run of equal sizes takes only one entry.
        if self.returned.iter().next_back().is_some_and(|&(size, _)| size == block.size) {
            self.returned.pop_back();
        } else if self.returned.is_full() {
            self.returned.pop_front();
        }
        let _ = self.returned.push_back((block.size, now));
        Some(block)
    }

    /// Takes out any block.
    pub(super) fn pop(&mut self) -> Option<Block> {
        self.idle.len().checked_sub(1).map(|last| self.remove(last))
    }

    fn remove(&mut self, index: usize) -> Block {
        let (block, _) = self.idle.remove(index);
        self.bytes -= block.size;
        block
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::from_secs(100);

    fn with(blocks: &[(usize, bool)]) -> IdleBlocks {
        let mut idle = IdleBlocks::new(100, 1000);
        for &(size, repeated) in blocks {
            idle.put(Block { start: 0, size, repeated }, START);
        }
        idle
    }

    fn surplus(idle: &mut IdleBlocks, now: Duration) -> Vec<usize> {
        core::iter::from_fn(|| idle.surplus(now, true)).map(|block| block.size).collect()
    }

    #[test]
    fn the_reserve_keeps_the_latest_blocks_for_good() {
        let mut idle = with(&[(60, false), (30, false), (500, false), (40, false)]);
        assert_eq!(surplus(&mut idle, START), [500, 60]);
        assert_eq!(surplus(&mut idle, START + 60 * LIFETIME), []);
    }

    #[test]
    fn a_repeated_size_stays_for_a_while_and_within_the_limit() {
        let mut idle = with(&[(400, true), (300, true), (2000, true), (500, true)]);
        assert_eq!(surplus(&mut idle, START), [2000, 400]);
        assert_eq!(surplus(&mut idle, START + LIFETIME), [300, 500]);
        assert_eq!(with(&[(400, true)]).surplus(START, false).map(|it| it.size), Some(400));
    }

    #[test]
    fn a_size_is_repeated_if_it_comes_soon_after_it_went() {
        let mut idle = with(&[(500, false)]);
        assert!(!idle.was_returned(500, START));
        surplus(&mut idle, START);
        assert!(idle.was_returned(490, START) && !idle.was_returned(400, START));
        assert!(!idle.was_returned(500, START + REMEMBERED_FOR));
    }

    #[test]
    fn a_block_serves_only_requests_of_nearly_its_size() {
        let mut idle = with(&[(170, false)]);
        assert!(idle.take(171).is_none() && idle.take(159).is_none());
        assert!(idle.take(160).is_some_and(|block| block.repeated));
    }
}
