//! A GPU's primary context and its memory.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::ffi::{c_uint, c_void};
use core::sync::atomic::{AtomicU64, Ordering};

use offramp_core::hal::{
    Address, Device, DeviceInfo, MemoryKind, Module, NativeHandles, Queue, Signal,
};
use offramp_core::image::Image;
use offramp_core::sync::Mutex;
use offramp_core::{Result, Settings, error};

use crate::copier::Copier;
use crate::driver::{Driver, call};
use crate::module::CudaModule;
use crate::queue::{CudaEvent, CudaQueue};
use crate::sys::{self, Handle};

/// A reference to a primary context, held by everything that was made in it.
pub(crate) struct Context {
    driver: Arc<Driver>,
    device: sys::Device,
    pub(crate) handle: Handle,
    pub(crate) info: DeviceInfo,
    pub(crate) use_graphs: bool,
    /// The contexts to which direct access has been asked for.
    peers: Mutex<Vec<Handle>>,
    frees: AtomicU64,
    /// Tried once.
    copier: Mutex<Option<Result<Copier>>>,
}

impl Context {
    /// Makes the context current. Other libraries change it, so this comes before every use.
    #[inline]
    pub(crate) fn enter(&self) -> Result<&Driver> {
        let driver = &*self.driver;
        // SAFETY: the context is retained.
        unsafe { call!(driver.cuCtxSetCurrent(self.handle)) }?;
        Ok(driver)
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.driver
    }

    /// Rises whenever memory that a copy may have named is freed, unpinned or unloaded.
    pub(crate) fn frees(&self) -> u64 {
        self.frees.load(Ordering::Acquire)
    }

    pub(crate) fn note_free(&self) {
        self.frees.fetch_add(1, Ordering::Release);
    }

    /// The copying kernel, if it is loaded or `load` says to try.
    pub(crate) fn copier(&self, load: bool) -> Option<Copier> {
        let mut copier = self.copier.lock();
        if load && copier.is_none() {
            // SAFETY: entering made the context current.
            *copier = Some(self.enter().and_then(|driver| unsafe { Copier::load(driver) }));
        }
        copier.as_ref()?.as_ref().ok().copied()
    }

    /// Destroys one of the context's objects. There is nothing to do about a failure.
    pub(crate) fn dispose(&self, destroy: impl FnOnce(&Driver)) {
        if let Ok(driver) = self.enter() {
            destroy(driver);
        }
    }

    /// Asks, once, for direct access to `peer`. Without it the driver copies through the host.
    pub(crate) fn befriend(&self, peer: &Self) {
        let mut peers = self.peers.lock();
        if peer.handle != self.handle && !peers.contains(&peer.handle) {
            peers.push(peer.handle);
            // SAFETY: both contexts are retained.
            let _ = self.enter().map(|d| unsafe { (d.cuCtxEnablePeerAccess)(peer.handle, 0) });
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(Copier { module, .. }) = self.copier(false) {
            // SAFETY: the graphs that used it held the context, so they are gone.
            self.dispose(|driver| _ = unsafe { (driver.cuModuleUnload)(module) });
        }
        // SAFETY: pairs with the retain in `open`, and nothing made in the context is left.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

pub(crate) struct CudaDevice(pub(crate) Arc<Context>);

impl CudaDevice {
    pub(crate) fn open(
        driver: &Arc<Driver>,
        device: sys::Device,
        info: DeviceInfo,
        settings: &Settings,
    ) -> Result<Self> {
        let mut handle = Handle::default();
        // SAFETY: the pointer is to a local of the right type.
        unsafe { call!(driver.cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        let use_graphs = settings.cuda_graphs && driver.graphs.is_some();
        let (driver, peers, frees) = (Arc::clone(driver), Mutex::default(), AtomicU64::new(0));
        let copier = Mutex::default();
        let context = Context { driver, device, handle, info, use_graphs, peers, frees, copier };
        let driver = context.enter()?;
        for (limit, bytes, variable) in [
            (sys::LIMIT_STACK_SIZE, settings.stack_size, "LIBOMPTARGET_STACK_SIZE"),
            (sys::LIMIT_HEAP_SIZE, settings.heap_size, "LIBOMPTARGET_HEAP_SIZE"),
        ] {
            let Some(bytes) = bytes else { continue };
            // SAFETY: takes plain numbers.
            unsafe { call!(driver.cuCtxSetLimit(limit, bytes)) }.map_err(|error| {
                error.context(format_args!("cannot apply {variable}={bytes}; try a smaller size"))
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
        Ok(address)
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, _size: usize) -> Result<()> {
        let driver = self.0.enter()?;
        self.0.note_free();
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
            call!(driver.cuMemHostGetDevicePointer_v2(&mut address, host, 0)).inspect_err(
                |_| {
                    (driver.cuMemHostUnregister)(host);
                },
            )?;
        }
        Ok(address)
    }

    unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        let driver = self.0.enter()?;
        self.0.note_free();
        // SAFETY: the caller's promise.
        unsafe { call!(driver.cuMemHostUnregister(host)) }
    }

    fn pinned_address(&self, host: *const u8, size: usize) -> Option<Address> {
        let (driver, address) = (self.0.enter().ok()?, host as Address);
        let (mut memory, mut start, mut length): (c_uint, Address, usize) = (0, 0, 0);
        let which = [sys::POINTER_MEMORY_TYPE, sys::POINTER_RANGE_START, sys::POINTER_RANGE_SIZE];
        let mut answers: [*mut c_void; 3] =
            [(&raw mut memory).cast(), (&raw mut start).cast(), (&raw mut length).cast()];
        // SAFETY: each answer has the type that its attribute is documented with.
        let status = unsafe {
            (driver.cuPointerGetAttributes)(3, which.as_ptr(), answers.as_mut_ptr(), address)
        };
        let end = address.checked_sub(start)?.checked_add(size as u64)?;
        (status == sys::SUCCESS && memory == sys::MEMORY_HOST && end <= length as u64)
            .then_some(address)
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
