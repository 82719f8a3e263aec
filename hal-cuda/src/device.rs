//! A started GPU and its memory.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::any::Any;
use core::ffi::{c_uint, c_void};

use offramp_core::hal::{
    Address, Device, DeviceInfo, MemoryKind, Module, NativeHandles, Queue, Signal,
};
use offramp_core::image::Image;
use offramp_core::{Result, Settings, error};

use crate::context::Context;
use crate::driver::call;
use crate::module::CudaModule;
use crate::queue::{CudaEvent, CudaQueue};
use crate::sys;

pub(crate) struct CudaDevice(pub(crate) Arc<Context>);

impl CudaDevice {
    pub(crate) fn new(context: Context, settings: &Settings) -> Result<Self> {
        const SMALLER: &str = "try a smaller size";
        const EARLIER: &str = "try a smaller size, or offload before any CUDA kernel calls malloc";
        for (limit, bytes, variable, remedy) in [
            (sys::LIMIT_STACK_SIZE, settings.stack_size, "LIBOMPTARGET_STACK_SIZE", SMALLER),
            (sys::LIMIT_HEAP_SIZE, settings.heap_size, "LIBOMPTARGET_HEAP_SIZE", EARLIER),
        ] {
            let Some(bytes) = bytes else { continue };
            let driver = context.enter()?;
            // SAFETY: takes plain numbers.
            unsafe { call!(driver.cuCtxSetLimit(limit, bytes)) }.map_err(|error| {
                error.context(format_args!("cannot apply {variable}={bytes}; {remedy}"))
            })?;
        }
        Ok(Self(Arc::new(context)))
    }
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address> {
        let (driver, mut address) = (self.0.enter()?, 0);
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
        self.0.memory.add(address, size);
        Ok(address)
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, _size: usize) -> Result<()> {
        let driver = self.0.enter()?;
        self.0.memory.remove(address);
        // SAFETY: the caller's promise.
        unsafe {
            match kind {
                MemoryKind::Pinned => call!(driver.cuMemFreeHost(address)),
                _ => call!(driver.cuMemFree_v2(address)),
            }
        }
    }

    fn load(&self, image: &Image<'_>) -> Result<Box<dyn Module>> {
        Ok(Box::new(CudaModule::load(&self.0, image)?))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::new(&self.0)?))
    }

    fn create_signal(&self) -> Result<Box<dyn Signal>> {
        Ok(Box::new(CudaEvent::new(&self.0, sys::EVENT_DISABLE_TIMING)?))
    }

    unsafe fn pin(&self, host: *mut u8, size: usize) -> Result<Address> {
        let (driver, mut address) = (self.0.enter()?, 0);
        // SAFETY: the caller keeps the range allocated.
        unsafe {
            call!(driver.cuMemHostRegister_v2(host, size, sys::HOST_PORTABLE_AND_MAPPED))?;
            call!(driver.cuMemHostGetDevicePointer_v2(&mut address, host, 0))
                .inspect_err(|_| _ = (driver.cuMemHostUnregister)(host))?;
        }
        Ok(address)
    }

    unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        let driver = self.0.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(driver.cuMemHostUnregister(host)) }
    }

    fn pinned_address(&self, host: *const u8, size: usize) -> Option<Address> {
        let (driver, address) = (self.0.make_current().ok()?, host as Address);
        let (mut memory, mut length): (c_uint, usize) = (0, 0);
        let (mut on_device, mut start): (Address, Address) = (0, 0);
        let which = [
            sys::POINTER_MEMORY_TYPE,
            sys::POINTER_ON_DEVICE,
            sys::POINTER_RANGE_START,
            sys::POINTER_RANGE_SIZE,
        ];
        let mut answers: [*mut c_void; 4] = [
            (&raw mut memory).cast(),
            (&raw mut on_device).cast(),
            (&raw mut start).cast(),
            (&raw mut length).cast(),
        ];
        // SAFETY: each answer has the type that its attribute is documented with.
        let status = unsafe {
            (driver.cuPointerGetAttributes)(4, which.as_ptr(), answers.as_mut_ptr(), address)
        };
        let end = address.checked_sub(start)?.checked_add(size as u64)?;
        let pinned = status == sys::SUCCESS && memory == sys::MEMORY_HOST && end <= length as u64;
        // Write-combined or registered memory may have one address for copies and another for
        // kernels, and callers use the answer for both.
        (pinned && on_device == address).then_some(address)
    }

    fn reaches(&self, peer: &dyn Device) -> bool {
        (peer as &dyn Any).is::<Self>()
    }

    fn native(&self) -> NativeHandles {
        let mut handles = NativeHandles::default();
        (handles.device, handles.context) = (self.0.device as usize, self.0.handle.0);
        handles
    }
}

/// The concrete type behind something that this back end made.
pub(crate) fn ours<T: Any>(object: &dyn Any) -> Result<&T> {
    object
        .downcast_ref()
        .ok_or_else(|| error!(InvalidArgument, "an object is not the CUDA back end's"))
}
