//! The state of an open device. Its `Device` methods are in `backend.rs`.

use alloc::sync::Arc;
use core::any::Any;

use offramp_core::hal::Address;
use offramp_core::sync::Mutex;
use offramp_core::{Result, Settings, error, platform};

use crate::context::PrimaryContext;
use crate::driver::call;
use crate::pins::Pins;
use crate::sys;

/// An open NVIDIA GPU.
pub(crate) struct CudaDevice {
    pub(crate) context: Arc<PrimaryContext>,
    pub(crate) pins: Arc<Pins>,
    /// One byte that stays allocated. `wait_for_foreign_work` allocates and frees a byte, which is
    /// cheap only if the driver does not have to map and unmap a page for it.
    pub(crate) keepalive: Mutex<Option<Address>>,
}

impl CudaDevice {
    /// Applies the stack and heap sizes from the settings. If the driver refuses one, it only
    /// warns.
    pub(crate) fn new(
        context: PrimaryContext,
        pins: Arc<Pins>,
        settings: &Settings,
    ) -> Result<Self> {
        const SMALLER: &str = "try a smaller size";
        const EARLIER: &str = "try a smaller size, or offload before any CUDA kernel calls malloc";
        for (limit, bytes, variable, remedy) in [
            (sys::LIMIT_STACK_SIZE, settings.stack_size, "LIBOMPTARGET_STACK_SIZE", SMALLER),
            (sys::LIMIT_HEAP_SIZE, settings.heap_size, "LIBOMPTARGET_HEAP_SIZE", EARLIER),
        ] {
            let Some(bytes) = bytes else { continue };
            let driver = context.enter()?;
            // SAFETY: the call takes no pointer.
            if let Err(error) = unsafe { call!(driver.cuCtxSetLimit(limit, bytes)) } {
                let text = format_args!("{variable}={bytes} is ignored: {error}; {remedy}");
                platform::current().log(platform::Level::Warning, text);
            }
        }
        Ok(Self { context: Arc::new(context), pins, keepalive: Mutex::default() })
    }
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
