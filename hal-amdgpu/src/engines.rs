//! Limits the number of unfinished copies, so that ROCr's copy rings never fill.
//!
//! If a ring is full, ROCr waits for room with no timeout, and after a fault the ring may never
//! drain. So we wait before calling ROCr, in a loop that notices a fault.
//!
//! The limits come from ROCr's smallest rings: two queues of 64 packets, of which a copy takes up
//! to two. The first queue always serves the code loader and large copies within the GPU. On a GPU
//! without SDMA engines, it takes all downloads and all copies within the GPU, and the second takes
//! all uploads. ROCr does not report whether there are SDMA engines, so we assume the worst.

use alloc::collections::VecDeque;

use offramp_core::Result;
use offramp_core::hal::Direction;
use offramp_core::sync::Mutex;

use crate::tracker::{CopyHandle, Tracker};

/// The latest copies in one direction, oldest first. All copies before these have finished.
type RecentCopies = VecDeque<CopyHandle>;

/// The copies that may be unfinished on one GPU.
#[derive(Default)]
pub(crate) struct CopyEngines {
    uploads: Mutex<RecentCopies>,
    downloads: Mutex<RecentCopies>,
    within: Mutex<RecentCopies>,
}

impl CopyEngines {
    /// Waits until the ring for `direction` has room for one more copy, and calls `submit` to add
    /// it.
    pub(crate) fn submit_when_room(
        &self,
        tracker: &Tracker,
        direction: Direction,
        submit: impl FnOnce() -> Result<CopyHandle>,
    ) -> Result<()> {
        let (mut recent, limit) = match direction {
            Direction::Upload => (self.uploads.lock(), 30),
            Direction::Download => (self.downloads.lock(), 24),
            Direction::Within => (self.within.lock(), 6),
        };
        wait_until_at_most(&mut recent, limit - 1, tracker)?;
        submit().map(|copy_handle| recent.push_back(copy_handle))
    }

    /// Calls `load` while no copy within the GPU is unfinished. ROCr's loader shares a ring with
    /// those copies, and would wait behind them without noticing a fault.
    pub(crate) fn while_loading<T>(
        &self,
        tracker: &Tracker,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut recent = self.within.lock();
        wait_until_at_most(&mut recent, 0, tracker).and_then(|()| load())
    }
}

/// Waits until at most `length` of the copies are unfinished. Fails if the GPU has faulted.
fn wait_until_at_most(recent: &mut RecentCopies, length: usize, tracker: &Tracker) -> Result<()> {
    while recent.len() > length {
        tracker.wait_until(|| recent[0].has_finished(tracker).then_some(()))?;
        recent.pop_front();
    }
    tracker.check()
}
