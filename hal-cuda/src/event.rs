//! CUDA events as signals.

use alloc::sync::{Arc, Weak};
use core::ffi::c_uint;

use offramp_core::hal::Signal;
use offramp_core::sync::Mutex;
use offramp_core::{Error, Result, error};

use crate::context::PrimaryContext;
use crate::driver::call;
use crate::sys::Handle;

/// A queue that may hold back the recording of an event.
pub(crate) trait EventRecorder: Send + Sync {
    fn record_now(&self);
}

/// How far an event's latest use has come. Until it is issued, the driver answers for the one before.
#[derive(Clone, Default)]
pub(crate) enum Recording {
    Deferred(Weak<dyn EventRecorder>),
    #[default]
    Issued,
    Failed(Error),
}

/// An event, shared with the queue that holds back its recording and the graphs that record it.
pub(crate) struct EventState {
    context: Arc<PrimaryContext>,
    pub(crate) handle: Handle,
    pub(crate) recording: Mutex<Recording>,
}

pub(crate) struct CudaEvent(pub(crate) Arc<EventState>);

impl CudaEvent {
    pub(crate) fn new(context: &Arc<PrimaryContext>, flags: c_uint) -> Result<Self> {
        let driver = context.enter()?;
        let mut handle = Handle::default();
        // SAFETY: the pointer is to a local of the right type.
        unsafe { call!(driver.cuEventCreate(&mut handle, flags)) }?;
        let context = Arc::clone(context);
        let recording = Mutex::default();
        Ok(Self(Arc::new(EventState { context, handle, recording })))
    }

    /// The driver's handle, once the driver knows of the event's latest use.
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
        // SAFETY: the event is alive, and supplies its own context.
        driver.check_ready("cuEventQuery", unsafe { (driver.cuEventQuery)(handle) })
    }
}

impl Drop for EventState {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        self.context.best_effort(|driver| unsafe { (driver.cuEventDestroy_v2)(self.handle) });
    }
}
