//! The back end's entry points: listing the GPUs, opening one, and the methods of an open device.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::sync::atomic::{AtomicUsize, Ordering};

use offramp_core::hal::{
    Address, Backend, Device, DeviceInfo, MemoryKind, Module, NativeHandles, Queue, Signal,
};
use offramp_core::image::Image;
use offramp_core::memory::Lock;
use offramp_core::sync::Mutex;
use offramp_core::{Result, Settings, error};

use crate::context::PrimaryContext;
use crate::device::CudaDevice;
use crate::driver::{Driver, call, get};
use crate::event::CudaEvent;
use crate::module::CudaModule;
use crate::pins::{self, Pins};
use crate::queue::CudaQueue;
use crate::timer::{Clock, Timer};
use crate::{info, sys};

/// The CUDA driver and its devices.
pub struct Cuda {
    driver: Arc<Driver>,
    handles: Vec<sys::Device>,
    devices: Vec<DeviceInfo>,
    pins: Arc<Pins>,
    settings: Settings,
}

impl Cuda {
    /// Loads and starts the driver, and lists its devices without starting any of them.
    ///
    /// If there is no driver or no GPU, the error is
    /// [`Unavailable`](offramp_core::ErrorKind::Unavailable).
    pub fn discover(settings: &Settings) -> Result<Self> {
        let mut driver = Driver::load()?;
        // SAFETY: `cuInit` has no precondition.
        unsafe { call!(driver.cuInit(0)) }?;
        // SAFETY: the driver writes only the result.
        let count = unsafe { get!(driver.cuDeviceGetCount(_)) }?;
        if count == 0 {
            return Err(error!(Unavailable, "the CUDA driver reports no GPU"));
        }
        let mut handles = Vec::new();
        let mut devices = Vec::new();
        for ordinal in 0..count {
            // SAFETY: the driver writes only the result.
            let handle = unsafe { get!(driver.cuDeviceGet(_, ordinal)) }?;
            devices.push(info::describe(&driver, handle)?);
            handles.push(handle);
            driver.opened.push(AtomicUsize::new(0));
        }
        let driver = Arc::new(driver);
        Ok(Self { driver, handles, devices, pins: Arc::default(), settings: settings.clone() })
    }
}

// SAFETY: a device is opened with the description that is listed for it.
unsafe impl Backend for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn open(&self, index: usize) -> Result<Box<dyn Device>> {
        let (Some(&handle), Some(info)) = (self.handles.get(index), self.devices.get(index)) else {
            return Err(error!(InvalidArgument, "there is no CUDA device {index}"));
        };
        let context = PrimaryContext::retain(&self.driver, handle, info, &self.settings)?;
        self.driver.opened[index].store(context.handle.0, Ordering::Relaxed);
        context.set_limits(&self.settings)?;
        let pins = Arc::clone(&self.pins);
        Ok(Box::new(CudaDevice {
            context: Arc::new(context),
            pins,
            keepalive: Mutex::default(),
            clock: Mutex::default(),
        }))
    }
}

// SAFETY: the properties, memory and pins are those that the CUDA driver gives.
unsafe impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.context.info
    }

    fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address> {
        let driver = self.context.enter()?;
        // Refuse absurd sizes ourselves. The driver calls some of them invalid rather than too
        // large, and accepts others for managed memory.
        if size > isize::MAX as usize >> 16 {
            return Err(error!(OutOfMemory, "out of memory"));
        }
        // SAFETY: the driver writes only the result.
        let address = unsafe {
            match kind {
                MemoryKind::Device => get!(driver.cuMemAlloc_v2(_, size)),
                MemoryKind::Pinned => {
                    get!(driver.cuMemHostAlloc(_, size, sys::HOST_PORTABLE_AND_MAPPED))
                }
                MemoryKind::Managed => get!(driver.cuMemAllocManaged(_, size, sys::ATTACH_GLOBAL)),
                _ => Err(error!(Unsupported, "CUDA has no {kind:?} memory")),
            }
        }?;
        self.context.memory.add(address, size);
        Ok(address)
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, _size: usize) -> Result<()> {
        let driver = self.context.enter()?;
        self.context.memory.remove(address);
        // SAFETY: the caller promises that this is an allocation of this kind, which no work uses.
        unsafe {
            match kind {
                MemoryKind::Pinned => call!(driver.cuMemFreeHost(address)),
                _ => call!(driver.cuMemFree_v2(address)),
            }
        }
    }

    unsafe fn load(&self, image: &Image<'_>) -> Result<Box<dyn Module>> {
        Ok(Box::new(CudaModule::load(&self.context, image)?))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::new(&self.context)?))
    }

    fn create_signal(&self) -> Result<Box<dyn Signal>> {
        Ok(Box::new(CudaEvent::new(&self.context, sys::EVENT_DISABLE_TIMING, None)?))
    }

    fn create_timed_signal(&self) -> Result<Box<dyn Signal>> {
        let timer = match &mut *self.clock.lock() {
            Some(clock) => Timer::new(clock),
            none => Timer::new(none.insert(Arc::new(Clock::new(&self.context)?))),
        };
        Ok(Box::new(CudaEvent::new(&self.context, 0, Some(timer?))?))
    }

    unsafe fn pin(&self, host: *mut u8, size: usize) -> Result<Address> {
        // SAFETY: the caller keeps the range allocated until it is unpinned.
        let register = |_| unsafe { pins::register(&self.context, host, size) };
        self.pins.lock().pin(self.context.handle.0, host.addr(), size, register)
    }

    unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        // The table stays locked during the call, so that no new pin finds the old registration.
        let mut table = self.pins.lock();
        let ended = table.unpin(self.context.handle.0, host.addr())?;
        let Some(Lock { host, state: Some(registered_in), .. }) = ended else { return Ok(()) };
        let driver = registered_in.enter()?;
        // SAFETY: every pin of the range has been undone, each by a caller whose work had finished.
        unsafe { call!(driver.cuMemHostUnregister(host.start as *mut u8)) }
    }

    fn pinned_address(&self, host: *const u8, size: usize) -> Option<Address> {
        pins::is_pinned(&self.context, host, size).then_some(host as Address)
    }

    fn is_device_memory(&self, address: Address) -> bool {
        let memory = self.context.driver.inspect(address, [sys::POINTER_MEMORY_TYPE]);
        memory == Some([sys::MEMORY_DEVICE.into()])
    }

    fn may_have_foreign_work(&self) -> bool {
        true
    }

    /// Waits for all work in the context by allocating one byte and freeing it, since `cuMemFree`
    /// waits for that work. The obvious calls, `cuCtxSynchronize` and `cuCtxRecordEvent`, would
    /// invalidate any stream capture that the program has under way.
    fn wait_for_foreign_work(&self) -> Result<()> {
        let driver = self.context.enter()?;
        // Avoid `call!` and `get!`. On a full device they empty the pool, and we may have been
        // called by the pool while it is being emptied.
        let allocate_byte = || {
            let mut address = 0;
            // SAFETY: the driver writes only `address`, which has the right type.
            let status = unsafe { (driver.cuMemAlloc_v2)(&mut address, 1) };
            driver.check("cuMemAlloc_v2", status).map(|()| address)
        };
        let mut keepalive = self.keepalive.lock();
        if keepalive.is_none() {
            *keepalive = allocate_byte().ok();
        }
        // If the device has no room for another byte, free the keepalive byte instead.
        let spare = allocate_byte().or_else(|error| keepalive.take().ok_or(error))?;
        drop(keepalive);
        // SAFETY: the byte's address was never given out, so nothing uses it.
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
        handles.device = self.context.device as usize;
        handles.context = self.context.handle.0;
        handles
    }
}
