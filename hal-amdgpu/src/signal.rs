//! HSA signals as the HAL's signals: how one becomes pending, and how it is seen to complete.

use alloc::sync::Arc;
use core::any::Any;
use core::sync::atomic::Ordering;

use hsa_sys::{Condition, WaitState};
use offramp_core::hal::{Address, Signal};
use offramp_core::{Result, error};

use crate::fault;
use crate::packet::PacketPosition;
use crate::tracker::{CopyHandle, PendingWork, SignalState, Tracker};

/// After this many polls that find a signal pending, the other signals are checked for a failed
/// copy, which might be what holds it up.
const POLLS_PER_COPY_CHECK: u32 = 1 << 14;

pub(crate) struct AmdSignal {
    state: Arc<SignalState>,
    tracker: Arc<Tracker>,
}

impl AmdSignal {
    pub(crate) fn new(tracker: &Arc<Tracker>) -> Result<Self> {
        Ok(Self { state: tracker.take_signal()?, tracker: Arc::clone(tracker) })
    }

    pub(crate) fn of(signal: &dyn Signal) -> Result<&Self> {
        (signal as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(InvalidArgument, "the signal is not an AMD GPU's"))
    }

    pub(crate) fn handle(&self) -> hsa_sys::Signal {
        self.state.handle
    }

    /// At least `size` bytes for the arguments of the launch that this signal will track.
    pub(crate) fn argument_buffer(&self, size: usize) -> Result<Address> {
        let mut buffer = self.state.arguments.lock();
        if buffer.size < size.max(1) {
            *buffer = self.tracker.kernargs.lock().allocate(size)?;
        }
        Ok(buffer.address)
    }

    /// Makes it pending for `work`, which the caller then submits.
    pub(crate) fn mark_pending(&self, work: PendingWork) {
        let mut current = self.state.work.lock();
        *current = work;
        self.state
            .generation
            .store(self.state.generation.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        drop(current);
        self.store(1);
        if !self.state.pending.swap(true, Ordering::AcqRel) {
            self.tracker.faults.unfinished.fetch_add(1, Ordering::Release);
        }
    }

    /// For the copy that it was last armed with.
    pub(crate) fn copy_handle(&self) -> CopyHandle {
        CopyHandle {
            state: Arc::clone(&self.state),
            generation: self.state.generation.load(Ordering::Relaxed),
        }
    }

    /// Makes it complete again when its work could not be submitted.
    pub(crate) fn cancel(&self) {
        self.store(0);
        self.mark_complete();
    }

    fn store(&self, value: i64) {
        // SAFETY: the signal is alive. Submitting its work orders this before the GPU's use.
        unsafe { (self.tracker.hsa.api.hsa_signal_store_relaxed)(self.state.handle, value) }
    }

    /// Records that its work has finished.
    pub(crate) fn mark_complete(&self) {
        *self.state.work.lock() = PendingWork::None;
        if self.state.pending.swap(false, Ordering::AcqRel) {
            self.tracker.faults.unfinished.fetch_sub(1, Ordering::Release);
        }
    }

    /// Whether it is pending for a packet whose place satisfies `test`.
    pub(crate) fn position_matches(&self, test: impl FnOnce(&PacketPosition) -> bool) -> bool {
        matches!(&*self.state.work.lock(), PendingWork::Packet { position, .. } if test(position))
    }

    /// Whether it has completed. `read` is asked for its value only if that is not known.
    fn observe(&self, read: impl FnOnce() -> i64) -> Result<bool> {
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
        // Even if complete: a kernel can outlive its own memory fault.
        self.tracker.check().map(|()| complete)
    }
}

// SAFETY: it completes when the GPU has finished its command, and fails only after a fault.
unsafe impl Signal for AmdSignal {
    fn poll(&self) -> Result<bool> {
        let complete = self.observe(|| self.tracker.value(&self.state))?;
        if !complete && self.state.polls.fetch_add(1, Ordering::Relaxed) >= POLLS_PER_COPY_CHECK {
            self.state.polls.store(0, Ordering::Relaxed);
            self.tracker.check_failed_copies()?;
        }
        Ok(complete)
    }

    fn sleep(&self) -> Result<bool> {
        let Tracker { hsa, sleep_ticks, .. } = *self.tracker;
        let wait = hsa.api.hsa_signal_wait_scacquire;
        // SAFETY: the signal is alive.
        let complete = self.observe(|| unsafe {
            wait(self.state.handle, Condition::LT, 1, sleep_ticks, WaitState::BLOCKED)
        })?;
        if !complete {
            self.tracker.check_failed_copies()?;
        }
        Ok(complete)
    }
}

impl Drop for AmdSignal {
    fn drop(&mut self) {
        // One that is still pending must not be handed out again.
        if self.tracker.has_failed() || self.poll().is_ok_and(|complete| !complete) {
            core::mem::forget(Arc::clone(&self.tracker));
        } else {
            self.tracker.return_signal(Arc::clone(&self.state));
        }
    }
}
