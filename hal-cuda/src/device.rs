//! A started GPU and its memory.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::any::Any;
use core::ffi::c_uint;

use offramp_core::hal::{
    Address, Device, DeviceInfo, MemoryKind, Module, NativeHandles, Queue, Signal,
};
use offramp_core::image::Image;
use offramp_core::sync::Mutex;
use offramp_core::{Result, Settings, error, platform};

use crate::context::PrimaryContext;
use crate::driver::call;
use crate::event::CudaEvent;
use crate::module::CudaModule;
use crate::pins::{Pins, is_pinned};
use crate::queue::CudaQueue;
use crate::sys;

pub(crate) struct CudaDevice {
    pub(crate) context: Arc<PrimaryContext>,
    pins: Arc<Pins>,
    /// One byte that keeps a page of the driver's in use, so that another comes and goes cheaply.
    keepalive: Mutex<Option<Address>>,
}

impl CudaDevice {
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
            // SAFETY: takes plain numbers.
            if let Err(error) = unsafe { call!(driver.cuCtxSetLimit(limit, bytes)) } {
                let text = format_args!("{variable}={bytes} is ignored: {error}; {remedy}");
                platform::current().log(platform::Level::Warning, text);
            }
        }
        Ok(Self { context: Arc::new(context), pins, keepalive: Mutex::default() })
    }
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.context.info
    }

    fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address> {
        let (driver, mut address) = (self.context.enter()?, 0);
        // The driver calls some absurd sizes invalid, and takes others as managed memory.
        if size > isize::MAX as usize >> 16 {
            return Err(error!(OutOfMemory, "out of memory"));
        }
        // SAFETY: the pointer is to a local of the right type.
        unsafe {
            match kind {
                MemoryKind::Device => call!(driver.cuMemAlloc_v2(&mut address, size)),
                MemoryKind::Pinned => {
                    call!(driver.cuMemHostAlloc(&mut address, size, sys::HOST_PORTABLE_AND_MAPPED))
                }
                MemoryKind::Managed => {
                    call!(driver.cuMemAllocManaged(&mut address, size, sys::ATTACH_GLOBAL))
                }
                _ => Err(error!(Unsupported, "CUDA has no {kind:?} memory")),
            }
        }?;
        self.context.memory.add(address, size);
        Ok(address)
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, _size: usize) -> Result<()> {
        let driver = self.context.enter()?;
        self.context.memory.remove(address);
        // SAFETY: the caller's promise.
        unsafe {
            match kind {
                MemoryKind::Pinned => call!(driver.cuMemFreeHost(address)),
                _ => call!(driver.cuMemFree_v2(address)),
            }
        }
    }

    fn load(&self, image: &Image<'_>) -> Result<Box<dyn Module>> {
        Ok(Box::new(CudaModule::load(&self.context, image)?))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::new(&self.context)?))
    }

    fn create_signal(&self) -> Result<Box<dyn Signal>> {
        Ok(Box::new(CudaEvent::new(&self.context, sys::EVENT_DISABLE_TIMING)?))
    }

    unsafe fn pin(&self, host: *mut u8, size: usize) -> Result<Address> {
        // SAFETY: the caller's promise.
        unsafe { self.pins.add(&self.context, host, size) }
    }

    unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.pins.remove(&self.context, host) }
    }

    fn pinned_address(&self, host: *const u8, size: usize) -> Option<Address> {
        is_pinned(&self.context, host, size).then_some(host as Address)
    }

    fn is_device_memory(&self, address: Address) -> bool {
        let (driver, mut memory): (_, c_uint) = (&self.context.driver, 0);
        let (which, mut answer) = (sys::POINTER_MEMORY_TYPE, (&raw mut memory).cast());
        // SAFETY: the answer has the type that the attribute is documented with.
        let status = unsafe { (driver.cuPointerGetAttributes)(1, &which, &mut answer, address) };
        status == sys::SUCCESS && memory == sys::MEMORY_DEVICE
    }

    fn may_have_foreign_work(&self) -> bool {
        true
    }

    /// `cuCtxSynchronize` and `cuCtxRecordEvent` would spoil any stream capture that the program has
    /// under way. Freeing a byte waits for the same work, and does not.
    fn wait_for_foreign_work(&self) -> Result<()> {
        let driver = self.context.enter()?;
        // Not through `call!`, since emptying the pool is what may have led here.
        let byte = || {
            let mut address = 0;
            // SAFETY: the pointer is to a local of the right type.
            let status = unsafe { (driver.cuMemAlloc_v2)(&mut address, 1) };
            driver.check("cuMemAlloc_v2", status).map(|()| address)
        };
        let mut keepalive = self.keepalive.lock();
        if keepalive.is_none() {
            *keepalive = byte().ok();
        }
        // On a full device the anchor itself is freed.
        let spare = byte().or_else(|error| keepalive.take().ok_or(error))?;
        drop(keepalive);
        // SAFETY: nothing else knows the byte.
        driver.check("cuMemFree_v2", unsafe { (driver.cuMemFree_v2)(spare) })
    }

    fn while_idle(&self, work: &mut dyn FnMut()) {
        self.context.active_queues.run_exclusive(0, work);
    }

    fn has_other_users(&self) -> bool {
        self.context.was_active
    }

    fn on_exhaustion(&self, free_unused: Arc<dyn Fn() -> bool + Send + Sync>) {
        self.context.driver.pools.lock().push((self.context.handle, free_unused));
    }

    fn reaches(&self, peer: &dyn Device) -> bool {
        (peer as &dyn Any).is::<Self>()
    }

    fn native(&self) -> NativeHandles {
        let mut handles = NativeHandles::default();
        (handles.device, handles.context) = (self.context.device as usize, self.context.handle.0);
        handles
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        if let Some(keepalive) = self.keepalive.get_mut().take() {
            // SAFETY: nothing else knows the byte.
            self.context.best_effort(|driver| unsafe { (driver.cuMemFree_v2)(keepalive) });
        }
    }
}

/// The concrete type behind something that this back end made.
pub(crate) fn downcast<T: Any>(object: &dyn Any) -> Result<&T> {
    object
        .downcast_ref()
        .ok_or_else(|| error!(InvalidArgument, "an object is not the CUDA back end's"))
}
