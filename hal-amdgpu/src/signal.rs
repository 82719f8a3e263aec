//! Implements signals: how one becomes pending, and how the host sees it complete or fail.

use alloc::sync::Arc;
use core::any::Any;
use core::ops::Range;
use core::sync::atomic::Ordering;
use core::time::Duration;

use hsa_sys::{Condition, WaitState};
use offramp_core::hal::{Address, Signal};
use offramp_core::sync::Mutex;
use offramp_core::{Result, error, platform};

use crate::fault;
use crate::packet::PacketPosition;
use crate::timing::{self, TimedWork};
use crate::tracker::{CopyHandle, PendingWork, SignalState, Tracker};

/// After this many polls that find a signal pending, the other signals are checked for a failed
/// copy, which might be what holds it up.
const POLLS_PER_COPY_CHECK: u32 = 1 << 14;

/// An HSA signal that is on loan from a device's tracker.
pub(crate) struct AmdSignal {
    state: Arc<SignalState>,
    tracker: Arc<Tracker>,
    /// Present if this is a timed signal. It has the kind of its command, and when that was
    /// submitted.
    timed: Option<Mutex<Option<(TimedWork, Duration)>>>,
}

impl AmdSignal {
    pub(crate) fn new(tracker: &Arc<Tracker>) -> Result<Self> {
        Ok(Self { state: tracker.take_signal()?, tracker: Arc::clone(tracker), timed: None })
    }

    pub(crate) fn new_timed(tracker: &Arc<Tracker>) -> Result<Self> {
        timing::enable_for_copies(tracker)?;
        let mut signal = Self::new(tracker)?;
        signal.timed = Some(Mutex::default());
        Ok(signal)
    }

    pub(crate) fn is_timed(&self) -> bool {
        self.timed.is_some()
    }

    /// Recovers the concrete type of a signal that this back end made.
    pub(crate) fn of(signal: &dyn Signal) -> Result<&Self> {
        (signal as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(InvalidArgument, "the signal is not an AMD GPU's"))
    }

    pub(crate) fn handle(&self) -> hsa_sys::Signal {
        self.state.handle
    }

    /// Returns a buffer of at least `size` bytes, for the arguments of this signal's next launch.
    pub(crate) fn argument_buffer(&self, size: usize) -> Result<Address> {
        let mut buffer = self.state.arguments.lock();
        if buffer.size < size.max(1) {
            *buffer = self.tracker.kernargs.lock().allocate(size)?;
        }
        Ok(buffer.address)
    }

    /// Makes the signal pending, and records the `work` that the caller is about to submit.
    pub(crate) fn mark_pending(&self, work: PendingWork) {
        if let Some(timed) = &self.timed {
            let kind = match work {
                PendingWork::Copy { .. } => TimedWork::Copy,
                _ => TimedWork::Launch,
            };
            *timed.lock() = Some((kind, platform::current().now()));
        }
        let mut current = self.state.work.lock();
        *current = work;
        let generation = &self.state.generation;
        generation.store(generation.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        drop(current);
        self.store(1);
        if !self.state.pending.swap(true, Ordering::AcqRel) {
            self.tracker.faults.unfinished.fetch_add(1, Ordering::Release);
        }
    }

    /// A handle to the copy for which this signal was last made pending.
    pub(crate) fn copy_handle(&self) -> CopyHandle {
        let generation = self.state.generation.load(Ordering::Relaxed);
        CopyHandle { state: Arc::clone(&self.state), generation }
    }

    /// Undoes `mark_pending`, when the work could not be submitted.
    pub(crate) fn cancel(&self) {
        self.store(0);
        self.mark_complete();
    }

    fn store(&self, value: i64) {
        // SAFETY: the tracker keeps the signal alive. A relaxed store is enough, because submitting
        // the work orders it before the GPU's use.
        unsafe { (self.tracker.hsa.api.hsa_signal_store_relaxed)(self.state.handle, value) }
    }

    /// Records that the signal's work has finished.
    pub(crate) fn mark_complete(&self) {
        *self.state.work.lock() = PendingWork::None;
        if self.state.pending.swap(false, Ordering::AcqRel) {
            self.tracker.faults.unfinished.fetch_sub(1, Ordering::Release);
        }
    }

    /// Whether the signal is pending for a packet whose position satisfies `test`.
    pub(crate) fn position_matches(&self, test: impl FnOnce(&PacketPosition) -> bool) -> bool {
        matches!(&*self.state.work.lock(), PendingWork::Packet { position, .. } if test(position))
    }

    /// Returns whether the signal has completed. Unless that is known already, it gets the signal's
    /// value from `read`, and records a completion or a failed copy.
    fn update(&self, read: impl FnOnce() -> i64) -> Result<bool> {
        let mut complete = !self.state.pending.load(Ordering::Acquire);
        if !complete && !fault::is_forked() {
            match read() {
                0 => {
                    self.mark_complete();
                    complete = true;
                }
                ..0 => self.tracker.record_failed_copy(&self.state),
                1.. => {}
            }
        }
        // Check for a fault even if the signal is complete: a kernel can finish after a memory
        // fault.
        self.tracker.check().map(|()| complete)
    }
}

// SAFETY: the GPU completes the signal only when its command has finished. It fails only after a
// fault. Commands may then still be running, so this back end frees and unlocks nothing more.
unsafe impl Signal for AmdSignal {
    fn poll(&self) -> Result<bool> {
        let complete = self.update(|| self.tracker.value(&self.state))?;
        if !complete && self.state.polls.fetch_add(1, Ordering::Relaxed) >= POLLS_PER_COPY_CHECK {
            self.state.polls.store(0, Ordering::Relaxed);
            self.tracker.check_failed_copies()?;
        }
        Ok(complete)
    }

    fn sleep(&self) -> Result<bool> {
        let Tracker { hsa, sleep_ticks, .. } = *self.tracker;
        let wait = hsa.api.hsa_signal_wait_scacquire;
        // SAFETY: the tracker keeps the signal alive.
        let complete = self.update(|| unsafe {
            wait(self.state.handle, Condition::LT, 1, sleep_ticks, WaitState::BLOCKED)
        })?;
        if !complete {
            self.tracker.check_failed_copies()?;
        }
        Ok(complete)
    }

    fn times(&self) -> Option<Range<Duration>> {
        timing::read(&self.tracker, self.handle(), self.timed.as_ref()?.lock().take()?)
    }
}

impl Drop for AmdSignal {
    fn drop(&mut self) {
        // The GPU may still write to a pending signal, so it must be neither reused nor destroyed.
        // Leaking a reference to the tracker keeps it alive for good.
        if self.tracker.has_failed() || self.poll().is_ok_and(|complete| !complete) {
            core::mem::forget(Arc::clone(&self.tracker));
        } else {
            self.tracker.return_signal(Arc::clone(&self.state));
        }
    }
}
