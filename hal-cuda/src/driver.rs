//! Loads the driver's functions, and turns their statuses into errors.
//!
//! It is safe to look a function up by name. NVIDIA never changes the signature of an exported
//! name, and gives a later form a suffix such as `_v2`.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::ops::Deref;
use core::ptr;
use core::sync::atomic::AtomicUsize;

use offramp_core::platform::{self, Library};
use offramp_core::sync::Mutex;
use offramp_core::{Error, Result, error};

use crate::status::explain;
use crate::sys::{self, Copy2d, Copy3d, Device, DevicePointer, Handle, KernelNode, Status};

/// Declares a table of driver functions, whose `load` fails if any of them is missing.
macro_rules! functions {
    ($table:ident { $($name:ident($($parameter:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub(crate) $name: unsafe extern "C" fn($($parameter),*) -> Status,)*
        }

        impl $table {
            fn load(library: &dyn Library) -> Result<Self> {
                // SAFETY: each field's type is that function's signature in cuda.h.
                unsafe { Ok(Self { $($name: find(library, concat!(stringify!($name), "\0"))?,)* }) }
            }
        }
    };
}

/// Looks up the function `name`, which ends in a NUL.
///
/// # Safety
/// `F` is the type of a pointer to that function.
unsafe fn find<F>(library: &dyn Library, name: &str) -> Result<F> {
    let name = CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default();
    let address = library.symbol(name).ok_or_else(|| {
        error!(Unsupported, "the CUDA driver lacks {name:?}; install a driver for CUDA 11 or later")
    })?;
    // SAFETY: the caller promises that `F` is the type of a pointer to this function.
    Ok(unsafe { core::mem::transmute_copy(&address) })
}

functions!(RequiredFunctions {
    cuInit(c_uint);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut Device, c_int);
    cuDeviceGetName(*mut c_char, c_int, Device);
    cuDeviceGetUuid(*mut [u8; 16], Device);
    cuDeviceGetAttribute(*mut c_int, c_int, Device);
    cuDeviceTotalMem_v2(*mut usize, Device);
    cuDevicePrimaryCtxGetState(Device, *mut c_uint, *mut c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, Device);
    cuDevicePrimaryCtxRelease_v2(Device);
    cuCtxGetCurrent(*mut Handle);
    cuCtxSetCurrent(Handle);
    cuCtxSetLimit(c_int, usize);
    cuCtxEnablePeerAccess(Handle, c_uint);
    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleUnload(Handle);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuModuleGetGlobal_v2(*mut DevicePointer, *mut usize, Handle, *const c_char);
    cuFuncGetAttribute(*mut c_int, c_int, Handle);
    cuFuncSetAttribute(Handle, c_int, c_int);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, Handle, c_int, usize);
    cuMemAlloc_v2(*mut DevicePointer, usize);
    cuMemAllocManaged(*mut DevicePointer, usize, c_uint);
    cuMemFree_v2(DevicePointer);
    cuMemHostAlloc(*mut u64, usize, c_uint);
    cuMemFreeHost(u64);
    cuMemHostRegister_v2(*mut u8, usize, c_uint);
    cuMemHostUnregister(*mut u8);
    cuMemHostGetDevicePointer_v2(*mut DevicePointer, *mut u8, c_uint);
    cuPointerGetAttributes(c_uint, *const c_int, *mut *mut c_void, DevicePointer);
    cuMemcpyHtoDAsync_v2(DevicePointer, u64, usize, Handle);
    cuMemcpyDtoHAsync_v2(u64, DevicePointer, usize, Handle);
    cuMemcpyDtoDAsync_v2(DevicePointer, DevicePointer, usize, Handle);
    cuMemcpyPeerAsync(DevicePointer, Handle, DevicePointer, Handle, usize, Handle);
    cuMemcpy2DAsync_v2(*const Copy2d, Handle);
    cuMemsetD8Async(DevicePointer, u8, usize, Handle);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuEventCreate(*mut Handle, c_uint);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *mut *mut c_void, *mut *mut c_void
    );
});

functions!(GraphFunctions {
    cuGraphCreate(*mut Handle, c_uint);
    cuGraphDestroy(Handle);
    cuGraphAddKernelNode(*mut Handle, Handle, *const Handle, usize, *const KernelNode);
    cuGraphAddMemcpyNode(*mut Handle, Handle, *const Handle, usize, *const Copy3d, Handle);
    cuGraphAddEventRecordNode(*mut Handle, Handle, *const Handle, usize, Handle);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphExecKernelNodeSetParams(Handle, Handle, *const KernelNode);
    cuGraphExecDestroy(Handle);
    cuGraphLaunch(Handle, Handle);
});

functions!(MemoryWaitFunctions {
    cuStreamWaitValue32_v2(Handle, DevicePointer, u32, c_uint);
});

functions!(MigFunctions {
    cuDeviceGetUuid_v2(*mut [u8; 16], Device);
});

/// Frees a pool's unused memory, and returns whether there was any.
type FreeUnused = Arc<dyn Fn() -> bool + Send + Sync>;

/// The loaded CUDA driver. It dereferences to the functions that every supported driver has.
pub(crate) struct Driver {
    required: RequiredFunctions,
    /// `None` before CUDA 11.4.
    pub(crate) graphs: Option<GraphFunctions>,
    /// `None` before CUDA 11.4.
    pub(crate) mig: Option<MigFunctions>,
    /// `None` before CUDA 11.7.
    pub(crate) memory_waits: Option<MemoryWaitFunctions>,
    /// For each open device, its context and the function that empties its memory pool.
    pub(crate) pools: Mutex<Vec<(Handle, FreeUnused)>>,
    /// For each device, the handle of its primary context, or zero if we have not opened it.
    pub(crate) opened: Vec<AtomicUsize>,
}

impl Deref for Driver {
    type Target = RequiredFunctions;

    fn deref(&self) -> &RequiredFunctions {
        &self.required
    }
}

/// Calls a driver function, and turns its status into a `Result`.
///
/// Nearly any call can run out of device memory. If emptying our pool frees some, the call is made
/// once more.
macro_rules! call {
    ($driver:ident . $name:ident($($argument:expr),* $(,)?)) => {
        $driver.retrying(stringify!($name), || ($driver.$name)($($argument),*))
    };
}

/// Like `call!`, for a function that writes its result through its first parameter. That parameter
/// is given as `_`, and the result is returned.
macro_rules! get {
    ($driver:ident . $name:ident(_ $(, $argument:expr)*)) => {{
        let mut result = Default::default();
        crate::driver::call!($driver.$name(&mut result $(, $argument)*)).map(|()| result)
    }};
}
pub(crate) use {call, get};

impl Driver {
    pub(crate) fn load() -> Result<Self> {
        // SAFETY: the library of this name is NVIDIA's driver, whose constructors we trust.
        let library = unsafe { platform::current().open_library(c"libcuda.so.1") }?;
        Ok(Self {
            required: RequiredFunctions::load(&*library)?,
            graphs: GraphFunctions::load(&*library).ok(),
            mig: MigFunctions::load(&*library).ok(),
            memory_waits: MemoryWaitFunctions::load(&*library).ok(),
            pools: Mutex::default(),
            opened: Vec::new(),
        })
    }

    pub(crate) fn attribute(&self, device: Device, which: c_int) -> Result<u32> {
        // SAFETY: the driver writes only the result.
        let value: c_int = unsafe { get!(self.cuDeviceGetAttribute(_, which, device)) }?;
        Ok(value.max(0).unsigned_abs())
    }

    /// Reads three attributes: those for x, y and z.
    pub(crate) fn dimensions(&self, device: Device, which: [c_int; 3]) -> Result<[u32; 3]> {
        let [x, y, z] = which.map(|which| self.attribute(device, which));
        Ok([x?, y?, z?])
    }

    /// Reads attributes of the memory at the address `at`. An attribute of 32 bits fills the low
    /// half of its word, since CUDA runs only on little-endian hosts.
    pub(crate) fn inspect<const N: usize>(&self, at: u64, which: [c_int; N]) -> Option<[u64; N]> {
        let mut values = [0; N];
        let mut pointers = values.each_mut().map(|value| ptr::from_mut(value).cast());
        let query = self.cuPointerGetAttributes;
        // SAFETY: both arrays have `N` elements, and no attribute in `sys` has more than 64 bits.
        let status = unsafe { query(N as c_uint, which.as_ptr(), pointers.as_mut_ptr(), at) };
        (status == sys::SUCCESS).then_some(values)
    }

    /// Lets this thread allocate, query and wait until the result is dropped.
    ///
    /// While the program captures any stream into a graph, CUDA normally makes such calls fail, and
    /// invalidates the capture too. The "relaxed" capture mode turns that off for one thread.
    #[inline]
    pub(crate) fn relax_capture_mode(&self) -> RelaxedCapture<'_> {
        let mut mode = sys::CAPTURE_RELAXED;
        // SAFETY: the driver reads and writes only `mode`, which has the right type.
        let status = unsafe { (self.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        let changed = status == sys::SUCCESS && mode != sys::CAPTURE_RELAXED;
        RelaxedCapture { driver: self, previous: changed.then_some(mode) }
    }

    /// The body of `call!`, for a function that is not among the required ones.
    #[inline]
    pub(crate) fn retrying(
        &self,
        name: &'static str,
        mut call: impl FnMut() -> Status,
    ) -> Result<()> {
        match call() {
            sys::OUT_OF_MEMORY if self.free_unused() => self.check(name, call()),
            status => self.check(name, status),
        }
    }

    /// Adds a launch to `stream`.
    ///
    /// # Safety
    /// The stream's context is current, and the kernel is sound with the node's arguments.
    pub(crate) unsafe fn launch(&self, node: &KernelNode, stream: Handle) -> Result<()> {
        let KernelNode { function, shape, parameters, extra } = *node;
        let sys::Shape { groups: [x, y, z], threads: [tx, ty, tz], shared_bytes: shared } = shape;
        let driver = self;
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                driver.cuLaunchKernel(
                    function, x, y, z, tx, ty, tz, shared, stream, parameters, extra
                )
            )
        }
    }

    /// Empties the pool of the thread's current context, and returns whether that freed anything.
    #[cold]
    fn free_unused(&self) -> bool {
        let mut current = Handle::default();
        // SAFETY: the driver writes only `current`, which has the right type.
        unsafe { (self.cuCtxGetCurrent)(&mut current) };
        let pools = self.pools.lock().clone();
        pools.iter().filter(|(context, free)| *context == current && free()).count() > 0
    }

    #[inline]
    pub(crate) fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == sys::SUCCESS { Ok(()) } else { Err(self.failure(call, status)) }
    }

    /// Turns the status of a query into whether the work has finished.
    #[inline]
    pub(crate) fn check_ready(&self, call: &'static str, status: Status) -> Result<bool> {
        if status == sys::NOT_READY { Ok(false) } else { self.check(call, status).map(|()| true) }
    }

    #[cold]
    fn failure(&self, call: &'static str, status: Status) -> Error {
        let (kind, meaning) = explain(status);
        let error = match self.status_name(status) {
            Some(name) => Error::new(kind, format_args!("{meaning} [{name}]")),
            None => Error::new(kind, meaning),
        };
        error.with_call(call, status.into())
    }

    /// The driver's name for a status. The CUDA toolkit's stub library has no names.
    fn status_name(&self, status: Status) -> Option<&str> {
        let mut name = ptr::null();
        // SAFETY: on success the driver points `name` at static text that ends in a NUL.
        unsafe {
            let named = (self.cuGetErrorName)(status, &mut name) == sys::SUCCESS && !name.is_null();
            named.then(|| CStr::from_ptr(name))?.to_str().ok()
        }
    }
}

/// Restores the thread's capture mode when it is dropped.
#[must_use]
pub(crate) struct RelaxedCapture<'a> {
    driver: &'a Driver,
    previous: Option<c_int>,
}

impl Drop for RelaxedCapture<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = &mut self.previous {
            // SAFETY: `mode` holds the value that the driver returned when we changed the mode.
            unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(mode) };
        }
    }
}
