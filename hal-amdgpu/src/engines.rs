//! Keeps ROCr's copy rings from filling.
//!
//! ROCr waits without end for room in a ring, and a fault can leave one full for good. So the wait
//! happens here instead, where it notices a fault.
//!
//! The smallest rings are two queues of 64 packets, of which a copy takes up to two. One serves
//! large copies within the GPU and the loader. Without SDMA engines, which ROCr does not report,
//! that one takes all downloads and copies within the GPU, and the other all uploads.

use alloc::collections::VecDeque;

use offramp_core::Result;
use offramp_core::hal::Direction;
use offramp_core::sync::Mutex;

use crate::tracker::{CopyHandle, Tracker};

/// The latest copies of one direction, oldest first. All earlier ones have finished.
type RecentCopies = Mutex<VecDeque<CopyHandle>>;

#[derive(Default)]
pub(crate) struct CopyEngines {
    uploads: RecentCopies,
    downloads: RecentCopies,
    within: RecentCopies,
}

impl CopyEngines {
    /// Calls `submit` once there is room for its copy.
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

    /// Calls `load` while no copy within the GPU is unfinished, since ROCr's loader would wait
    /// behind one.
    pub(crate) fn while_loading<T>(
        &self,
        tracker: &Tracker,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut recent = self.within.lock();
        wait_until_at_most(&mut recent, 0, tracker).and_then(|()| load())
    }
}

/// Waits for all but the last `length` copies. Fails once the GPU has.
fn wait_until_at_most(
    recent: &mut VecDeque<CopyHandle>,
    length: usize,
    tracker: &Tracker,
) -> Result<()> {
    while recent.len() > length {
        tracker.wait_until(|| recent[0].has_finished(tracker).then_some(()))?;
        recent.pop_front();
    }
    tracker.check()
}
