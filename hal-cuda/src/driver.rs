//! The driver's functions, looked up once, and what its statuses mean.

use alloc::string::String;
use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::ops::Deref;
use core::ptr::{self, NonNull};

use offramp_core::platform::{self, Library};
use offramp_core::{Error, ErrorKind, Result, error};

use crate::sys::{self, Copy2d, Copy3d, Device, DevicePointer, Handle, KernelNode, Status};

macro_rules! functions {
    ($table:ident { $($name:ident($($parameter:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub(crate) $name: unsafe extern "C" fn($($parameter),*) -> Status,)*
        }

        impl $table {
            fn load(library: &dyn Library) -> Result<Self> {
                Ok(Self {$(
                    // SAFETY: this is the function's signature in cuda.h.
                    $name: unsafe {
                        core::mem::transmute::<
                            NonNull<c_void>,
                            unsafe extern "C" fn($($parameter),*) -> Status,
                        >(find(library, concat!(stringify!($name), "\0"))?)
                    },
                )*})
            }
        }
    };
}

fn find(library: &dyn Library, name: &str) -> Result<NonNull<c_void>> {
    let name = CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default();
    library.symbol(name).ok_or_else(|| {
        error!(Unsupported, "the CUDA driver lacks {name:?}; install a driver for CUDA 11 or later")
    })
}

functions!(Required {
    cuInit(c_uint);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut Device, c_int);
    cuDeviceGetName(*mut c_char, c_int, Device);
    cuDeviceGetUuid(*mut [u8; 16], Device);
    cuDeviceGetAttribute(*mut c_int, c_int, Device);
    cuDeviceTotalMem_v2(*mut usize, Device);
    cuDevicePrimaryCtxRetain(*mut Handle, Device);
    cuDevicePrimaryCtxRelease_v2(Device);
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
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *mut *mut c_void, *mut *mut c_void
    );
});

functions!(Graphs {
    cuGraphCreate(*mut Handle, c_uint);
    cuGraphDestroy(Handle);
    cuGraphAddKernelNode(*mut Handle, Handle, *const Handle, usize, *const KernelNode);
    cuGraphAddMemcpyNode(*mut Handle, Handle, *const Handle, usize, *const Copy3d, Handle);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphExecKernelNodeSetParams(Handle, Handle, *const KernelNode);
    cuGraphExecDestroy(Handle);
    cuGraphLaunch(Handle, Handle);
});

pub(crate) struct Driver {
    required: Required,
    /// Absent before CUDA 11.4.
    pub(crate) graphs: Option<Graphs>,
}

impl Deref for Driver {
    type Target = Required;

    fn deref(&self) -> &Required {
        &self.required
    }
}

/// Calls a driver function and turns its status into a `Result`.
macro_rules! call {
    ($driver:ident . $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use call;

impl Driver {
    pub(crate) fn load() -> Result<Self> {
        let library = platform::current().open_library(c"libcuda.so.1")?;
        Ok(Self { required: Required::load(&*library)?, graphs: Graphs::load(&*library).ok() })
    }

    #[inline]
    pub(crate) fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == sys::SUCCESS { Ok(()) } else { Err(self.failure(call, status)) }
    }

    /// For the functions that ask whether work has finished.
    #[inline]
    pub(crate) fn check_ready(&self, call: &'static str, status: Status) -> Result<bool> {
        if status == sys::NOT_READY { Ok(false) } else { self.check(call, status).map(|()| true) }
    }

    #[cold]
    fn failure(&self, call: &'static str, status: Status) -> Error {
        let (kind, meaning) = explain(status);
        Error::new(kind, format_args!("{meaning} [{}]", self.status_name(status)))
            .with_call(call, status.into())
    }

    fn status_name(&self, status: Status) -> String {
        let mut name = ptr::null();
        // SAFETY: on success the driver points `name` at static text that ends in a NUL.
        unsafe {
            if (self.cuGetErrorName)(status, &mut name) != sys::SUCCESS || name.is_null() {
                return "an unknown CUDA error".into();
            }
            CStr::from_ptr(name).to_string_lossy().into_owned()
        }
    }
}

fn explain(status: Status) -> (ErrorKind, &'static str) {
    use ErrorKind::*;
    match status {
        sys::NO_DEVICE => (Unavailable, "the CUDA driver sees no GPU; check CUDA_VISIBLE_DEVICES"),
        sys::STUB_LIBRARY => (Unavailable, "libcuda.so.1 is the toolkit's stub, not a driver"),
        sys::DEINITIALIZED => (Unavailable, "the CUDA driver has already shut down"),
        sys::OUT_OF_MEMORY => (OutOfMemory, "out of memory"),
        sys::INVALID_VALUE => (InvalidArgument, "the driver refused an address, size or shape"),
        sys::NOT_FOUND => (NotFound, "the image has no such symbol"),
        sys::NOT_SUPPORTED => (Unsupported, "this GPU or driver cannot do that"),
        sys::INVALID_IMAGE | sys::INVALID_PTX | sys::INVALID_SOURCE => {
            (InvalidImage, "the device image is damaged, or too new for the driver; rebuild it")
        }
        sys::NO_BINARY_FOR_GPU | sys::UNSUPPORTED_PTX_VERSION => (
            IncompatibleImage,
            "the driver cannot run this image; rebuild it for this GPU, or update the driver",
        ),
        sys::LAUNCH_OUT_OF_RESOURCES => {
            (InvalidArgument, "a team needs more registers than there are; use fewer threads")
        }
        sys::ILLEGAL_ADDRESS => (
            DeviceFault,
            "illegal address on the device; likely a pointer to data that is not mapped, an index \
             out of bounds, or a stack overflow (see LIBOMPTARGET_STACK_SIZE)",
        ),
        sys::MISALIGNED_ADDRESS | sys::INVALID_ADDRESS_SPACE => {
            (DeviceFault, "misaligned or invalid address on the device; likely a bad pointer cast")
        }
        sys::ASSERT => (DeviceFault, "an assertion failed on the device"),
        sys::HARDWARE_STACK_ERROR => {
            (DeviceFault, "the device's stack overflowed; raise LIBOMPTARGET_STACK_SIZE")
        }
        sys::LAUNCH_FAILED | sys::ILLEGAL_INSTRUCTION | sys::INVALID_PC => (
            DeviceFault,
            "the kernel hit a trap; likely abort, a failed assertion or a bad function pointer",
        ),
        sys::LAUNCH_TIMEOUT => (DeviceFault, "the display's watchdog stopped a long kernel"),
        sys::ECC_UNCORRECTABLE => (DeviceFault, "the GPU's memory has an uncorrectable error"),
        _ => (Driver, "the CUDA driver failed"),
    }
}
