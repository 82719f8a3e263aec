//! The state of an open device. Its `Device` methods are in `backend.rs`.

use alloc::sync::Arc;
use core::any::Any;

use offramp_core::hal::Address;
use offramp_core::sync::Mutex;
use offramp_core::{Result, error};

use crate::context::PrimaryContext;
use crate::pins::Pins;
use crate::timer::Clock;

/// An open NVIDIA GPU.
pub(crate) struct CudaDevice {
    pub(crate) context: Arc<PrimaryContext>,
    pub(crate) pins: Arc<Pins>,
    /// One byte that stays allocated. `wait_for_foreign_work` allocates and frees a byte, which is
    /// cheap only if the driver does not have to map and unmap a page for it.
    pub(crate) keepalive: Mutex<Option<Address>>,
    /// Made together with the first timed signal.
    pub(crate) clock: Mutex<Option<Arc<Clock>>>,
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        if let Some(keepalive) = self.keepalive.get_mut().take() {
            // SAFETY: the byte's address was never given out, so nothing uses it.
            self.context.best_effort(|driver| unsafe { (driver.cuMemFree_v2)(keepalive) });
        }
    }
}

/// Recovers the concrete type of a kernel, signal or device that this back end made.
pub(crate) fn downcast<T: Any>(object: &dyn Any) -> Result<&T> {
    object
        .downcast_ref()
        .ok_or_else(|| error!(InvalidArgument, "an object is not the CUDA back end's"))
}
