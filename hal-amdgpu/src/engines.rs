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

use crate::signal::{CopyTicket, Tracker};

/// The latest copies of one direction, oldest first. All earlier ones have finished.
type Recent = Mutex<VecDeque<CopyTicket>>;

#[derive(Default)]
pub(crate) struct Engines {
    uploads: Recent,
    downloads: Recent,
    within: Recent,
}

impl Engines {
    /// Calls `submit` once there is room for its copy.
    pub(crate) fn admit(
        &self,
        tracker: &Tracker,
        direction: Direction,
        submit: impl FnOnce() -> Result<CopyTicket>,
    ) -> Result<()> {
        let (mut recent, most) = match direction {
            Direction::Upload => (self.uploads.lock(), 30),
            Direction::Download => (self.downloads.lock(), 24),
            Direction::Within => (self.within.lock(), 6),
        };
        shorten(&mut recent, most - 1, tracker)?;
        submit().map(|ticket| recent.push_back(ticket))
    }

    /// Calls `load` while no copy within the GPU is unfinished, since ROCr's loader would wait
    /// behind one.
    pub(crate) fn while_loading<T>(
        &self,
        tracker: &Tracker,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut recent = self.within.lock();
        shorten(&mut recent, 0, tracker).and_then(|()| load())
    }
}

/// Waits for all but the last `length` copies. Fails once the GPU has.
fn shorten(recent: &mut VecDeque<CopyTicket>, length: usize, tracker: &Tracker) -> Result<()> {
    while recent.len() > length {
        tracker.wait_until(|| recent[0].has_finished(tracker).then_some(()))?;
        recent.pop_front();
    }
    tracker.check()
}
