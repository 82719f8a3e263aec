//! Implements signals with CUDA events.
//!
//! A queue may hold an event back in its batch (see `queue.rs`). Until the batch is issued, the
//! driver would answer for the event's previous use. So whoever needs the event first makes that
//! queue issue its batch.

use alloc::sync::{Arc, Weak};
use core::ffi::c_uint;
use core::ops::Range;
use core::time::Duration;

use offramp_core::hal::Signal;
use offramp_core::sync::Mutex;
use offramp_core::{Error, Result, error};

use crate::context::PrimaryContext;
use crate::driver::get;
use crate::sys::Handle;
use crate::timer::Timer;

/// A queue that may be holding an event back.
pub(crate) trait EventRecorder: Send + Sync {
    /// Issues the queue's batch, and with it the event.
    fn record_now(&self);
}

/// Whether the driver has been told of an event's latest use.
#[derive(Clone, Default)]
pub(crate) enum Recording {
    /// Not yet: the event is in this queue's batch.
    Deferred(Weak<dyn EventRecorder>),
    #[default]
    Issued,
    /// It never will be, because the batch could not be issued.
    Failed(Error),
}

/// A CUDA event. The signal shares it with any batch or graph that records it.
pub(crate) struct EventState {
    context: Arc<PrimaryContext>,
    pub(crate) handle: Handle,
    pub(crate) recording: Mutex<Recording>,
    /// Present if this is a timed signal.
    pub(crate) timer: Option<Timer>,
}

pub(crate) struct CudaEvent(pub(crate) Arc<EventState>);

impl CudaEvent {
    pub(crate) fn new(
        context: &Arc<PrimaryContext>,
        flags: c_uint,
        timer: Option<Timer>,
    ) -> Result<Self> {
        let driver = context.enter()?;
        // SAFETY: the driver writes only the result.
        let handle = unsafe { get!(driver.cuEventCreate(_, flags)) }?;
        let context = Arc::clone(context);
        Ok(Self(Arc::new(EventState { context, handle, recording: Mutex::default(), timer })))
    }

    /// Makes sure that the driver knows of the event's latest use, and returns the event's handle.
    pub(crate) fn recorded_handle(&self) -> Result<Handle> {
        loop {
            let recording = self.0.recording.lock().clone();
            match recording {
                Recording::Issued => return Ok(self.0.handle),
                Recording::Failed(error) => return Err(error),
                Recording::Deferred(queue) => match queue.upgrade() {
                    Some(queue) => queue.record_now(),
                    None => return Err(error!(Driver, "the event's queue ended before it ran")),
                },
            }
        }
    }
}

// SAFETY: the driver completes an event only after the work that was recorded before it.
unsafe impl Signal for CudaEvent {
    fn poll(&self) -> Result<bool> {
        let driver = &self.0.context.driver;
        let handle = self.recorded_handle()?;
        let _relaxed = driver.relax_capture_mode();
        // SAFETY: `self` keeps the event alive. A query of an event needs no current context.
        driver.check_ready("cuEventQuery", unsafe { (driver.cuEventQuery)(handle) })
    }

    fn times(&self) -> Option<Range<Duration>> {
        self.0.timer.as_ref()?.read(self.0.handle)
    }
}

impl Drop for EventState {
    fn drop(&mut self) {
        // SAFETY: this is the last reference to the event, so its handle is not used again.
        self.context.best_effort(|driver| unsafe { (driver.cuEventDestroy_v2)(self.handle) });
    }
}
